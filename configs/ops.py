"""The layers that a spec can list under `model.layers`, one class for each op."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from fusefleet.configs.expressions import PLAIN_ACTIVATIONS
from fusefleet.configs.fields import (
    BelowOne,
    Borders,
    Count,
    Flag,
    Fraction,
    Margins,
    NameAlone,
    NonNegative,
    Number,
    NumberAsText,
    OneOrMore,
    Positive,
    Section,
    Sides,
    expect,
)

# A name is the prefix of tensor names, which are also HDF5 names: hence no slash.
LayerName = Annotated[
    str,
    Field(max_length=200, pattern=r"^\w[\w.-]*$"),
    NumberAsText,
    expect("a name made of letters, digits, `_`, `.` and `-`"),
]
Width = Annotated[Count | Literal["classes"], expect("a whole number from 1, or `classes`")]
Padding = Annotated[
    Borders | tuple[Margins, Margins] | tuple[Margins, Margins, Margins] | Literal["same"],
    expect("a whole number from 0, one for each axis, pairs such as [[top, bottom], [left, right]], or `same`"),
]
Sync = Annotated[Flag | Literal["auto"], expect("true, false or `auto`")]
Multiples = Annotated[
    tuple[NonNegative, NonNegative],
    BeforeValidator(
        lambda given: (given, given) if isinstance(given, int | float) else given,
        json_schema_input_type=NonNegative | tuple[NonNegative, NonNegative],
    ),
    expect("a number from 0, or a pair of them: [for weights, for biases and BN]"),
]


class Init(Section):
    name: Literal["he", "xavier", "gaussian", "uniform", "constant", "identity", "whiten"]
    fan: Literal["in", "out", "mean"] | None = None  # None: `mean` for xavier, and else `in`
    std: NonNegative | None = None  # None: from the fan
    value: Number | None = None  # the constant, or the mean of the draws; None: 0

    @model_validator(mode="after")
    def _has_no_unused_keys(self) -> Self:
        if self.name in ("he", "xavier") and (self.std is not None or self.value is not None):
            raise ValueError(f"`{self.name}` takes only `fan`; for a `std` or `value`, use `gaussian` or `uniform`")
        if self.name == "constant" and (self.fan is not None or self.std is not None):
            raise ValueError("`constant` takes only `value`")
        if self.name in ("identity", "whiten") and (self.fan, self.std, self.value) != (None, None, None):
            raise ValueError(f"`{self.name}` takes no other key")
        if self.fan is not None and self.std is not None:
            raise ValueError("give either `fan` or `std`, not both")
        return self


class LayerKeys(Section):
    name: LayerName
    op: str
    inputs: Annotated[tuple[LayerName, ...], OneOrMore] | None = None  # None: the layer above
    init: Annotated[Init, NameAlone] | None = None  # None: as in `model.init`
    lr_mult: Multiples | None = None  # None: as in `model.multipliers`
    decay_mult: Multiples | None = None
    stop_gradient: Flag = False
    output: Flag = False


AnyLayer = TypeVar("AnyLayer", bound=LayerKeys)


def _without_fan(layer: AnyLayer, tensor: str) -> AnyLayer:
    if layer.init is not None and layer.init.name != "constant" and layer.init.std is None:
        raise ValueError(f"the {tensor} of `{layer.name}` has no fan; use `constant`, or give a `std`")
    return layer


class ConvKeys(LayerKeys):
    filters: Width
    kernel: Sides
    stride: Sides = (1, 1)
    padding: Padding = (0, 0)
    dilation: Sides = (1, 1)
    groups: Count = 1
    algorithm: Literal["auto", "direct", "winograd"] = "auto"


class BatchNormKeys(LayerKeys):
    eps: Positive | None = None  # None: as in `model.batch_norm`
    momentum: Fraction | None = None
    sync: Sync | None = None
    debias: Flag = False
    fix_gamma: Flag = False
    use_global_stats: Flag = False


class ConvLayer(ConvKeys):
    op: Literal["conv"] = "conv"
    bias: Flag = True


class ConvTransposeLayer(ConvKeys):
    op: Literal["conv_transpose"] = "conv_transpose"
    bias: Flag = True
    output_padding: Borders = (0, 0)


class BatchNormLayer(BatchNormKeys):
    op: Literal["batch_norm"] = "batch_norm"
    stride: Sides = (1, 1)

    @model_validator(mode="after")
    def _check_gamma_init(self) -> Self:
        if self.init is not None and self.fix_gamma:
            raise ValueError(f"`{self.name}` has `fix_gamma`, so an `init` of its gamma would do nothing")
        return _without_fan(self, "gamma")


class ConvBnLayer(BatchNormKeys, ConvKeys):
    op: Literal["conv_bn"] = "conv_bn"
    bn_stride: Sides = (1, 1)
    residual: LayerName | None = None
    relu: Flag = False


class ReluLayer(LayerKeys):
    op: Literal["relu", "relu6"] = "relu"


class ActivationLayer(LayerKeys):
    op: Literal[*PLAIN_ACTIVATIONS]  # type: ignore[valid-type]


class GeluLayer(LayerKeys):
    op: Literal["gelu"] = "gelu"
    approximate: Literal["none", "tanh"] = "none"


class LeakyReluLayer(LayerKeys):
    op: Literal["leaky_relu"] = "leaky_relu"
    slope: Annotated[Number, Field(ge=-1e6, le=1e6)] = 0.01


class PreluLayer(LayerKeys):
    op: Literal["prelu"] = "prelu"
    per_channel: Flag = False

    @model_validator(mode="after")
    def _check_slope_init(self) -> Self:
        return _without_fan(self, "slope")


class EluLayer(LayerKeys):
    op: Literal["elu"] = "elu"
    alpha: Annotated[Positive, Field(le=1e6)] = 1.0


class NormKeys(LayerKeys):
    eps: Annotated[Positive, Field(le=1e6)] = 1e-5
    affine: Flag = True

    @model_validator(mode="after")
    def _check_gamma_init(self) -> Self:
        if self.init is not None and not self.affine:
            raise ValueError(f"`{self.name}` is not `affine`, so it has no gamma for an `init`")
        return _without_fan(self, "gamma")


class InstanceNormLayer(NormKeys):
    op: Literal["instance_norm"] = "instance_norm"
    affine: Flag = False


class GroupNormLayer(NormKeys):
    op: Literal["group_norm"] = "group_norm"
    groups: Count


class LayerNormLayer(NormKeys):
    op: Literal["layer_norm"] = "layer_norm"


class MultiplyLayer(LayerKeys):
    op: Literal["multiply"] = "multiply"


class SliceLayer(LayerKeys):
    op: Literal["slice"] = "slice"
    start: Annotated[int, Field(strict=True, ge=0)] = 0
    stop: Count | None = None  # None: the last channel is kept


class AddLayer(LayerKeys):
    op: Literal["add"] = "add"


class ConcatLayer(LayerKeys):
    op: Literal["concat"] = "concat"


class PoolLayer(LayerKeys):
    op: Literal["max_pool", "avg_pool"]
    kernel: Sides
    stride: Sides
    padding: Borders = (0, 0)

    @model_validator(mode="before")
    @classmethod
    def _stride_defaults_to_kernel(cls, given: Any) -> Any:
        return {"stride": given.get("kernel", 1), **given} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _every_window_sees_a_pixel(self) -> Self:
        if any(
            2 * self.padding[-axis % len(self.padding)] > self.kernel[-axis % len(self.kernel)] for axis in (1, 2, 3)
        ):
            raise ValueError(f"the padding of `{self.name}` may be at most half its kernel")
        return self


class GlobalAvgPoolLayer(LayerKeys):
    op: Literal["global_avg_pool"] = "global_avg_pool"


class GlobalMaxPoolLayer(LayerKeys):
    op: Literal["global_max_pool"] = "global_max_pool"


class AdaptiveAvgPoolLayer(LayerKeys):
    op: Literal["adaptive_avg_pool"] = "adaptive_avg_pool"
    size: Sides = (1, 1)


class ResizeLayer(LayerKeys):
    op: Literal["resize"] = "resize"
    size: Sides | None = None
    like: LayerName | None = None
    mode: Literal["nearest", "nearest-exact", "bilinear", "trilinear", "bicubic"] = "nearest"
    align_corners: Flag = False

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if (self.size is None) == (self.like is None):
            raise ValueError(f"give `{self.name}` either a `size`, or the layer that it is to be `like`")
        if self.align_corners and self.mode.startswith("nearest"):
            raise ValueError("`align_corners` needs the `mode` bilinear, trilinear or bicubic")
        return self


class UpsampleLayer(LayerKeys):
    op: Literal["upsample"] = "upsample"
    scale: Sides = (2, 2)
    mode: Literal["nearest", "bilinear", "trilinear"] = "nearest"


class PadLayer(LayerKeys):
    op: Literal["pad"] = "pad"
    multiple: Sides


class CropLayer(LayerKeys):
    op: Literal["crop"] = "crop"
    like: LayerName


class DropoutLayer(LayerKeys):
    op: Literal["dropout"] = "dropout"
    rate: BelowOne = 0.5


class DropPathLayer(LayerKeys):
    op: Literal["drop_path"] = "drop_path"
    rate: BelowOne = 0.1


class LinearLayer(LayerKeys):
    op: Literal["linear"] = "linear"
    features: Width
    bias: Flag = True


Layer = Annotated[
    ConvLayer
    | ConvTransposeLayer
    | BatchNormLayer
    | ConvBnLayer
    | ReluLayer
    | ActivationLayer
    | GeluLayer
    | LeakyReluLayer
    | PreluLayer
    | EluLayer
    | InstanceNormLayer
    | GroupNormLayer
    | LayerNormLayer
    | AddLayer
    | MultiplyLayer
    | SliceLayer
    | ConcatLayer
    | PoolLayer
    | GlobalAvgPoolLayer
    | GlobalMaxPoolLayer
    | AdaptiveAvgPoolLayer
    | ResizeLayer
    | UpsampleLayer
    | PadLayer
    | CropLayer
    | DropoutLayer
    | DropPathLayer
    | LinearLayer,
    Field(discriminator="op"),
]
