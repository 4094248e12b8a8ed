"""The built-in models, as the layer lists that a user could have written. Tensor names are torchvision's."""

from collections.abc import Iterator, Sequence

from fusefleet.configs.errors import InputError
from fusefleet.configs.fields import suggest
from fusefleet.configs.ops import (
    AddLayer,
    BatchNormLayer,
    ConcatLayer,
    ConvBnLayer,
    ConvLayer,
    ConvTransposeLayer,
    CropLayer,
    DropoutLayer,
    GeluLayer,
    GlobalAvgPoolLayer,
    GlobalMaxPoolLayer,
    Init,
    Layer,
    LinearLayer,
    PadLayer,
    PoolLayer,
    ReluLayer,
)

# The side of the images that each model was designed for. Any other size works too.
IMAGE_SIZES = {
    "resnet20": 32,
    "resnet18": 224,
    "resnet34": 224,
    "resnet50": 224,
    "resnet101": 224,
    "resnext50_32x4d": 224,
    "mobilenet_v2": 224,
    "unet": 128,
    "airnet_s": 32,
    "airnet_m": 32,
    "airnet_l": 32,
}
AIRNETS = {"airnet_s": (32, 64, 128), "airnet_m": (48, 128, 192), "airnet_l": (64, 256, 256)}  # the blocks' widths


def builtin_layers(arch: str, channels: int = 3) -> tuple[Layer, ...]:
    """The layers of a built-in model, for images with that many channels."""
    if arch in AIRNETS:
        return tuple(_airnet(AIRNETS[arch], channels))
    match arch:
        case "resnet20":
            return _resnet(_small_stem(), 16, (3, 3, 3))
        case "resnet18":
            return _resnet(_imagenet_stem(), 64, (2, 2, 2, 2))
        case "resnet34":
            return _resnet(_imagenet_stem(), 64, (3, 4, 6, 3))
        case "resnet50":
            return _resnet(_imagenet_stem(), 64, (3, 4, 6, 3), bottleneck=64)
        case "resnet101":
            return _resnet(_imagenet_stem(), 64, (3, 4, 23, 3), bottleneck=64)
        case "resnext50_32x4d":
            return _resnet(_imagenet_stem(), 64, (3, 4, 6, 3), bottleneck=128, groups=32)
        case "mobilenet_v2":
            return _mobilenet_v2()
        case "unet":
            return tuple(_unet())
    raise InputError(f"no built-in model is called `{arch}`; {suggest(arch, IMAGE_SIZES)}")


def _conv(name: str, filters: int, kernel: int, stride: int, groups: int = 1, source: str | None = None) -> ConvLayer:
    return ConvLayer(
        name=name,
        inputs=(source,) if source else None,
        filters=filters,
        kernel=(kernel, kernel),
        stride=(stride, stride),
        padding=(kernel // 2, kernel // 2),
        groups=groups,
        bias=False,
    )


def _small_stem() -> list[Layer]:
    return [_conv("conv1", 16, 3, 1), BatchNormLayer(name="bn1"), ReluLayer(name="relu")]


def _imagenet_stem() -> list[Layer]:
    pool = PoolLayer(name="maxpool", op="max_pool", kernel=(3, 3), stride=(2, 2), padding=(1, 1))
    return [_conv("conv1", 64, 7, 2), BatchNormLayer(name="bn1"), ReluLayer(name="relu"), pool]


def _resnet(
    stem: list[Layer], width: int, depths: Sequence[int], *, bottleneck: int = 0, groups: int = 1
) -> tuple[Layer, ...]:
    """`width` and `bottleneck` (the filters inside a block; 0 for basic blocks) double from stage to stage."""
    layers, channels = list(stem), width
    for stage, depth in enumerate(depths):
        outer, inner = width << stage, bottleneck << stage
        for index in range(depth):
            stride = 2 if stage and not index else 1
            # (filters, kernel, stride, groups) along the main branch
            convs = (
                [(inner, 1, 1, 1), (inner, 3, stride, groups), (4 * outer, 1, 1, 1)]
                if bottleneck
                else [(outer, 3, stride, 1), (outer, 3, 1, 1)]
            )
            layers += _block(f"layer{stage + 1}.{index}", layers[-1].name, channels, convs, stride)
            channels = convs[-1][0]
    return (*layers, GlobalAvgPoolLayer(name="avgpool"), LinearLayer(name="fc", features="classes"))


def _block(
    name: str, source: str, channels: int, convs: list[tuple[int, int, int, int]], stride: int
) -> Iterator[Layer]:
    for number, conv in enumerate(convs, start=1):
        yield _conv(f"{name}.conv{number}", *conv)
        yield BatchNormLayer(name=f"{name}.bn{number}")
        if number < len(convs):
            yield ReluLayer(name=f"{name}.relu{number}")
    shortcut, filters = source, convs[-1][0]
    if stride != 1 or filters != channels:
        shortcut = f"{name}.downsample.1"
        yield _conv(f"{name}.downsample.0", filters, 1, stride, source=source)
        yield BatchNormLayer(name=shortcut)
    yield AddLayer(name=f"{name}.add", inputs=(f"{name}.bn{len(convs)}", shortcut))
    yield ReluLayer(name=f"{name}.relu{len(convs)}")


def _conv_bn_relu6(name: str, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Layer]:
    conv = _conv(f"{name}.0", filters, kernel, stride, groups)
    return [conv, BatchNormLayer(name=f"{name}.1"), ReluLayer(name=f"{name}.2", op="relu6")]


def _mobilenet_v2() -> tuple[Layer, ...]:
    # (expansion, filters, blocks, the first block's stride)
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    blocks = [(grow, filters, 1 if i else stride) for grow, filters, count, stride in stages for i in range(count)]
    layers, channels = _conv_bn_relu6("features.0", 32, 3, stride=2), 32
    for number, (grow, filters, stride) in enumerate(blocks, start=1):
        name, source, hidden = f"features.{number}", layers[-1].name, grow * channels
        parts = (f"{name}.conv.{index}" for index in range(4))
        if grow > 1:
            layers += _conv_bn_relu6(next(parts), hidden, 1)
        layers += _conv_bn_relu6(next(parts), hidden, 3, stride, groups=hidden)
        layers += [_conv(next(parts), filters, 1, 1), BatchNormLayer(name=next(parts))]
        if stride == 1 and filters == channels:
            layers.append(AddLayer(name=f"{name}.add", inputs=(layers[-1].name, source)))
        channels = filters
    return (
        *layers,
        *_conv_bn_relu6(f"features.{len(blocks) + 1}", 1280, 1),
        GlobalAvgPoolLayer(name="avgpool"),
        DropoutLayer(name="classifier.0", rate=0.2),
        LinearLayer(name="classifier.1", features="classes"),
    )


def _airnet(widths: Sequence[int], channels: int) -> Iterator[Layer]:
    """After Keller Jordan's airbench (arXiv 2404.00498): a few wide layers that learn in a few epochs.

    The stem has a filter and its negative for each principal component of a patch, so that GELU loses neither sign.
    """
    side, filters = (3, 16) if channels == 1 else (2, min(8 * channels, widths[0]))
    whiten, identity = Init(name="whiten"), Init(name="identity")
    yield ConvLayer(name="whiten", filters=filters, kernel=(side, side), padding="same", bias=False, init=whiten)
    yield GeluLayer(name="gelu")
    for number, width in enumerate(widths, start=1):
        name = f"block{number}"
        for half in (1, 2):
            yield _conv(f"{name}.conv{half}", width, 3, 1).model_copy(update={"init": identity})
            if half == 1:
                yield PoolLayer(name=f"{name}.pool", op="max_pool", kernel=(2, 2), stride=(2, 2))
            yield BatchNormLayer(name=f"{name}.bn{half}", fix_gamma=True)
            yield GeluLayer(name=f"{name}.gelu{half}")
    yield GlobalMaxPoolLayer(name="pool")
    yield LinearLayer(name="fc", features="classes")


def _two_convs(name: str, filters: int) -> Iterator[Layer]:
    for index in range(2):
        yield ConvBnLayer(name=f"{name}.{index}", filters=filters, kernel=(3, 3), padding=(1, 1), relu=True)


def _unet() -> Iterator[Layer]:
    steps, width = 4, 32
    yield PadLayer(name="pad", multiple=(2**steps, 2**steps))
    for level in range(steps):
        yield from _two_convs(f"encoder.{level}", width << level)
        yield PoolLayer(name=f"pool.{level}", op="max_pool", kernel=(2, 2), stride=(2, 2))
    yield from _two_convs(f"encoder.{steps}", width << steps)
    for level in reversed(range(steps)):
        yield ConvTransposeLayer(name=f"up.{level}", filters=width << level, kernel=(2, 2), stride=(2, 2))
        yield ConcatLayer(name=f"join.{level}", inputs=(f"encoder.{level}.1", f"up.{level}"))
        yield from _two_convs(f"decoder.{level}", width << level)
    yield ConvLayer(name="head", filters="classes", kernel=(1, 1))
    yield CropLayer(name="crop", like="input")
