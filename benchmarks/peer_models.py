"""The built-in ResNets in plain PyTorch, under torchvision's tensor names.

They share nothing with our layer graph, so that a mistake in it cannot appear on both sides of a comparison.
"""

from torch import Tensor, nn


def _conv(channels: int, filters: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, filters, kernel, stride, padding=kernel // 2, bias=False)


def _shortcut(channels: int, filters: int, stride: int) -> nn.Module:
    if stride == 1 and channels == filters:
        return nn.Identity()
    return nn.Sequential(_conv(channels, filters, 1, stride), nn.BatchNorm2d(filters))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(channels, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3), nn.BatchNorm2d(width)
        self.downsample = _shortcut(channels, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y))
        return y.add_(self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(channels, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        self.downsample = _shortcut(channels, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        return y.add_(self.downsample(x)).relu_()


Block = type[BasicBlock] | type[Bottleneck]


class ResNet(nn.Module):
    def __init__(self, block: Block, depths: tuple[int, ...], width: int, small: bool, channels: int, classes: int):
        """`small` is the stem for small images, which keeps their size; the other divides it by four."""
        super().__init__()
        self.conv1 = _conv(channels, width, 3) if small else _conv(channels, width, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, stride=2, padding=1)
        self.stages = []
        channels = width
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for index in range(depth):
                blocks.append(block(channels, width << stage, stride=2 if stage and not index else 1))
                channels = (width << stage) * block.expansion
            self.add_module(f"layer{stage + 1}", blocks)
            self.stages.append(blocks)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        for stage in self.stages:
            x = stage(x)
        return self.fc(self.avgpool(x).flatten(1))


_MODELS: dict[str, tuple[Block, tuple[int, ...], int, bool]] = {
    "resnet20": (BasicBlock, (3, 3, 3), 16, True),
    "resnet18": (BasicBlock, (2, 2, 2, 2), 64, False),
    "resnet34": (BasicBlock, (3, 4, 6, 3), 64, False),
    "resnet50": (Bottleneck, (3, 4, 6, 3), 64, False),
}


def build(name: str, channels: int, classes: int) -> ResNet:
    return ResNet(*_MODELS[name], channels, classes)
