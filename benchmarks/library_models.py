"""The models of other libraries that are raced: PyTorch runs them as they are, and we run them converted.

python -m benchmarks.library_models NAME SIZE FILE    converts one; SIZE is as 224x224 or 40x56x40
"""

import sys
from typing import Any

from fusefleet.cli.bench.contestant import Workload

USUAL = {
    case.model: case
    for case in (
        Workload("efficientnet_b0", 224, 32),
        Workload("mobilenet_v3_small", 224, 32),
        Workload("densenet121", 224, 16),
        Workload("smp_unet", 224, 16, classes=4),
        Workload("nnunet", 256, 8, classes=3, channels=1),
        Workload("convnext_tiny", 224, 16),
        Workload("nnunet3d", (40, 56, 40), 2, classes=3, channels=1),
        Workload("segresnet", (64, 64, 64), 2, classes=3, channels=1),
    )
}


def build(name: str, channels: int, classes: int) -> Any:
    if name == "smp_unet":
        import segmentation_models_pytorch as smp

        return smp.Unet("resnet18", encoder_weights=None, in_channels=channels, classes=classes)
    if name == "segresnet":
        from monai.networks.nets import SegResNet

        return SegResNet(3, in_channels=channels, out_channels=classes)
    if name in ("nnunet", "nnunet3d"):
        from dynamic_network_architectures.architectures.unet import PlainConvUNet
        from torch import nn

        return PlainConvUNet(
            input_channels=channels,
            n_stages=4,
            features_per_stage=(32, 64, 128, 256),
            conv_op=nn.Conv2d if name == "nnunet" else nn.Conv3d,
            kernel_sizes=3,
            strides=(1, 2, 2, 2),
            n_conv_per_stage=2,
            num_classes=classes,
            n_conv_per_stage_decoder=2,
            conv_bias=True,
            norm_op=nn.InstanceNorm2d if name == "nnunet" else nn.InstanceNorm3d,
            norm_op_kwargs={"affine": True},
            nonlin=nn.LeakyReLU,
            nonlin_kwargs={"inplace": True},
        )
    import torchvision

    return torchvision.models.get_model(name, num_classes=classes)


if __name__ == "__main__":
    from fusefleet.pytorch import convert

    case, sides = USUAL[sys.argv[1]], map(int, sys.argv[2].split("x"))
    convert(build(case.model, case.channels, case.classes), (case.channels, *sides), sys.argv[3])
