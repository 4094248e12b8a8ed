"""The layers that a spec can list under `model.layers`, one class for each op."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fusefleet.configs.fields import (
    Count,
    Flag,
    Fraction,
    Margins,
    NumberAsText,
    OneOrMore,
    Positive,
    Section,
    Size,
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
    Margins | tuple[Margins, Margins] | Literal["same"],
    expect("a whole number from 0, [height, width], [[top, bottom], [left, right]] or `same`"),
]


class _Layer(Section):
    name: LayerName
    op: str
    inputs: Annotated[tuple[LayerName, ...], OneOrMore] | None = None  # None: the layer above


class _Convolving(_Layer):
    filters: Width
    kernel: Size
    stride: Size = (1, 1)
    padding: Padding = (0, 0)
    dilation: Size = (1, 1)
    algorithm: Literal["auto", "direct", "winograd"] = "auto"


class _Normalising(_Layer):
    eps: Positive | None = None  # None: as in `model.batch_norm`
    momentum: Fraction | None = None


class ConvLayer(_Convolving):
    op: Literal["conv"] = "conv"
    bias: Flag = True


class BatchNormLayer(_Normalising):
    op: Literal["batch_norm"] = "batch_norm"


class ConvBnLayer(_Normalising, _Convolving):
    op: Literal["conv_bn"] = "conv_bn"
    residual: LayerName | None = None
    relu: Flag = False


class ReluLayer(_Layer):
    op: Literal["relu"] = "relu"


class AddLayer(_Layer):
    op: Literal["add"] = "add"


class PoolLayer(_Layer):
    op: Literal["max_pool", "avg_pool"]
    kernel: Size
    stride: Size
    padding: Margins = (0, 0)

    @model_validator(mode="before")
    @classmethod
    def _stride_defaults_to_kernel(cls, given: Any) -> Any:
        return {"stride": given.get("kernel", 1), **given} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _every_window_sees_a_pixel(self) -> Self:
        if any(2 * padding > kernel for padding, kernel in zip(self.padding, self.kernel, strict=True)):
            raise ValueError(f"the padding of `{self.name}` may be at most half its kernel")
        return self


class GlobalAvgPoolLayer(_Layer):
    op: Literal["global_avg_pool"] = "global_avg_pool"


class LinearLayer(_Layer):
    op: Literal["linear"] = "linear"
    features: Width
    bias: Flag = True


Layer = Annotated[
    ConvLayer | BatchNormLayer | ConvBnLayer | ReluLayer | AddLayer | PoolLayer | GlobalAvgPoolLayer | LinearLayer,
    Field(discriminator="op"),
]
