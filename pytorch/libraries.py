"""Builds the module that a name such as `timm:efficientnet_b0` or `my_package.models:build` stands for."""

import importlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from fusefleet.checkpoints.format import Preprocessing
from fusefleet.checkpoints.model_file import origin_of
from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest


def picture_rule(
    size: tuple[int, ...], mean: Any, std: Any, crop_fraction: float | None = None, interpolation: str = "bilinear"
) -> Preprocessing:
    """Preprocessing for a model that was trained on pixels in 0..1, and with `crop_fraction` on centre crops."""
    return Preprocessing(
        input_shape=(len(mean), size[-2], size[-1]),
        scale=1 / 255,
        mean=tuple(map(float, mean)),
        std=tuple(map(float, std)),
        resize="crop" if crop_fraction else "whole",
        crop_fraction=min(crop_fraction or 1.0, 1.0),
        interpolation="bilinear" if interpolation == "bilinear" else "bicubic",
    )


def timm_rule(config: dict[str, Any]) -> Preprocessing:
    crop_fraction = config.get("crop_pct") or 0.875
    return picture_rule(config["input_size"], config["mean"], config["std"], crop_fraction, config["interpolation"])


class ModuleFactory:
    """Builds a module. The constructor only checks the model's name, and `build` does the work."""

    rule: Preprocessing | None = None  # the preprocessing that the pretrained weights expect
    size: tuple[int, int] = (224, 224)  # the image size that the model was designed for
    multiple = 1  # an image's height and width must be multiples of this

    def __init__(self, reference: str, pretrained: bool) -> None:
        self.name, self.pretrained = reference.partition(":")[2], pretrained
        self.origin = origin_of(reference, pretrained)

    def build(self, channels: int, classes: int | None) -> nn.Module:
        raise NotImplementedError


class Timm(ModuleFactory):
    def __init__(self, reference: str, pretrained: bool) -> None:
        super().__init__(reference, pretrained)
        name = self.name
        self._timm = timm = _library("timm", "timm")
        if not timm.is_model(name):
            raise InputError(f"timm has no model `{name}`; {suggest(name, timm.list_models())}")
        config = timm.get_pretrained_cfg(name)
        if pretrained and not (config and config.has_weights):
            raise InputError(f"timm has no pretrained weights for `{name}`; choose another, or leave --pretrained out")
        if config:
            self.size = config.input_size[1:]
            self.rule = timm_rule(config.to_dict()) if pretrained else None

    def build(self, channels: int, classes: int | None) -> nn.Module:
        return self._timm.create_model(self.name, pretrained=self.pretrained, in_chans=channels, num_classes=classes)


class Torchvision(ModuleFactory):
    def __init__(self, reference: str, pretrained: bool) -> None:
        super().__init__(reference, pretrained)
        name = self.name
        self._models = models = _library("torchvision.models", "torchvision")
        segmenters = models.list_models(models.segmentation)
        if name not in (names := models.list_models(models) + segmenters):
            raise InputError(f"torchvision has no classifier or segmenter `{name}`; {suggest(name, names)}")
        self._weights, self._per_pixel = models.get_model_weights(name).DEFAULT, name in segmenters
        preset, crop_fraction = self._weights.transforms(), None
        if not self._per_pixel:
            self.size, crop_fraction = (preset.crop_size[0],) * 2, preset.crop_size[0] / preset.resize_size[0]
        if pretrained:
            self.rule = picture_rule(self.size, preset.mean, preset.std, crop_fraction, preset.interpolation.value)

    def build(self, channels: int, classes: int | None) -> nn.Module:
        if channels not in (1, 3):
            raise InputError(
                f"torchvision's models take grey images or 3 channels, not {channels}; timm's take any number"
            )
        keys: dict[str, Any] = {"weights_backbone": None} if self._per_pixel else {}
        if self.name in ("googlenet", "inception_v3"):  # their weights expect another normalisation
            keys = {"transform_input": self.pretrained, "init_weights": not self.pretrained}
        module = self._models.get_model(self.name, **keys, **({"num_classes": classes} if classes else {}))
        if self.pretrained:  # torchvision itself loads weights only for the classes that they were trained on
            own, trained = module.state_dict(), self._models.get_model(self.name, weights=self._weights).state_dict()
            fitting = {name: one for name, one in trained.items() if name in own and one.shape == own[name].shape}
            module.load_state_dict(own | fitting)
        if channels == 1:
            module.register_forward_pre_hook(lambda _, images: images[0].expand(-1, 3, -1, -1))
        return module


class Smp(ModuleFactory):
    multiple = 32

    def __init__(self, reference: str, pretrained: bool) -> None:
        super().__init__(reference, pretrained)
        name = self.name
        self._smp = smp = _library("segmentation_models_pytorch", "segmentation-models-pytorch")
        self._arch, _, self._encoder = name.partition("/")
        if self._arch.lower() not in (known := smp.MODEL_ARCHITECTURES_MAPPING) or not self._encoder:
            names = ", ".join(kind.__name__ for kind in known.values())
            raise InputError(f"write smp:ARCH/ENCODER, such as smp:Unet/resnet18; ARCH is one of {names}")
        if self._encoder not in (encoders := smp.encoders.get_encoder_names()) and not self._encoder.startswith("tu-"):
            raise InputError(f"smp has no encoder `{self._encoder}`; {suggest(self._encoder, encoders)}")
        if pretrained:
            found = smp.encoders.get_preprocessing_params(self._encoder)
            self.rule = picture_rule(self.size, found["mean"], found["std"])

    def build(self, channels: int, classes: int | None) -> nn.Module:
        if classes is None:
            raise InputError("smp's models need --classes")
        weights = "imagenet" if self.pretrained else None
        return self._smp.create_model(self._arch, self._encoder, weights, channels, classes)


class OwnCode(ModuleFactory):
    """A module, or a class or function that makes one, in code that is installed or lies in the present folder."""

    def __init__(self, reference: str, pretrained: bool) -> None:
        super().__init__(reference, pretrained)
        where, _, attribute = reference.rpartition(":")
        if not (where and attribute):
            raise InputError(f"write timm:NAME, torchvision:NAME, smp:ARCH/ENCODER or MODULE:FUNCTION, not {reference}")
        if pretrained:
            raise InputError("--pretrained is for timm, torchvision and smp; your function can load its own weights")
        is_file = where.endswith(".py")
        sys.path.insert(0, str(Path(where).absolute().parent if is_file else Path.cwd()))
        self._maker = getattr(importlib.import_module(Path(where).stem if is_file else where), attribute)

    def build(self, channels: int, classes: int | None) -> nn.Module:
        if isinstance(self._maker, nn.Module):
            return self._maker
        keys = [key for key in ("num_classes", "classes") if key in inspect.signature(self._maker).parameters]
        module = self._maker(**({keys[0]: classes} if keys and classes else {}))
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.origin} gives a {type(module).__name__}; it must return a torch.nn.Module")
        return module


def find_source(reference: str, pretrained: bool) -> ModuleFactory:
    kinds = {"timm": Timm, "torchvision": Torchvision, "smp": Smp}
    return kinds.get(reference.partition(":")[0], OwnCode)(reference, pretrained)


def _library(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"this model needs {package} ({error}); install it with: pip install {package}") from None
