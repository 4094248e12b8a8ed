"""The built-in models, as the layer lists that a user could have written. Tensor names are torchvision's."""

from collections.abc import Iterator, Sequence

from fusefleet.configs.ops import (
    AddLayer,
    BatchNormLayer,
    ConvLayer,
    GlobalAvgPoolLayer,
    Layer,
    LinearLayer,
    PoolLayer,
    ReluLayer,
)

# The side of the images that each model was designed for. Any other size works too.
IMAGE_SIZES = {"resnet20": 32, "resnet18": 224, "resnet34": 224, "resnet50": 224}


def builtin_layers(arch: str) -> tuple[Layer, ...]:
    match arch:
        case "resnet20":
            return _resnet(_small_stem(), widths=(16, 32, 64), depths=(3, 3, 3), bottleneck=False)
        case "resnet18":
            return _resnet(_imagenet_stem(), widths=(64, 128, 256, 512), depths=(2, 2, 2, 2), bottleneck=False)
        case "resnet34":
            return _resnet(_imagenet_stem(), widths=(64, 128, 256, 512), depths=(3, 4, 6, 3), bottleneck=False)
        case "resnet50":
            return _resnet(_imagenet_stem(), widths=(64, 128, 256, 512), depths=(3, 4, 6, 3), bottleneck=True)
    raise ValueError(f"no built-in model is called {arch}")


def _conv(name: str, filters: int, kernel: int, stride: int, source: str | None = None) -> ConvLayer:
    return ConvLayer(
        name=name,
        inputs=(source,) if source else None,
        filters=filters,
        kernel=(kernel, kernel),
        stride=(stride, stride),
        padding=(kernel // 2, kernel // 2),
        bias=False,
    )


def _small_stem() -> list[Layer]:
    return [_conv("conv1", 16, 3, 1), BatchNormLayer(name="bn1"), ReluLayer(name="relu")]


def _imagenet_stem() -> list[Layer]:
    pool = PoolLayer(name="maxpool", op="max_pool", kernel=(3, 3), stride=(2, 2), padding=(1, 1))
    return [_conv("conv1", 64, 7, 2), BatchNormLayer(name="bn1"), ReluLayer(name="relu"), pool]


def _resnet(stem: list[Layer], *, widths: Sequence[int], depths: Sequence[int], bottleneck: bool) -> tuple[Layer, ...]:
    layers, channels = list(stem), widths[0]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True), start=1):
        for index in range(depth):
            stride = 2 if stage > 1 and index == 0 else 1
            # (filters, kernel, stride) along the main branch
            convs = (
                [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                if bottleneck
                else [(width, 3, stride), (width, 3, 1)]
            )
            layers += _block(f"layer{stage}.{index}", layers[-1].name, channels, convs, stride)
            channels = convs[-1][0]
    return (*layers, GlobalAvgPoolLayer(name="avgpool"), LinearLayer(name="fc", features="classes"))


def _block(name: str, source: str, channels: int, convs: list[tuple[int, int, int]], stride: int) -> Iterator[Layer]:
    for number, conv in enumerate(convs, start=1):
        yield _conv(f"{name}.conv{number}", *conv)
        yield BatchNormLayer(name=f"{name}.bn{number}")
        if number < len(convs):
            yield ReluLayer(name=f"{name}.relu{number}")
    shortcut, filters = source, convs[-1][0]
    if stride != 1 or filters != channels:
        shortcut = f"{name}.downsample.1"
        yield _conv(f"{name}.downsample.0", filters, 1, stride, source)
        yield BatchNormLayer(name=shortcut)
    yield AddLayer(name=f"{name}.add", inputs=(f"{name}.bn{len(convs)}", shortcut))
    yield ReluLayer(name=f"{name}.relu{len(convs)}")
