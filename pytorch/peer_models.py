"""The built-in models in plain PyTorch, under torchvision's tensor names.

They share nothing with our layer graph, so that a mistake in it cannot appear on both sides of a comparison.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def _conv(channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, filters, kernel, stride, padding=kernel // 2, groups=groups, bias=False)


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
    expansion, widening, groups = 4, 1, 1

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        inner = width * self.widening
        self.conv1, self.bn1 = _conv(channels, inner, 1), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = _conv(inner, inner, 3, stride, self.groups), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = _conv(inner, 4 * width, 1), nn.BatchNorm2d(4 * width)
        self.downsample = _shortcut(channels, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        return y.add_(self.downsample(x)).relu_()


class GroupedBottleneck(Bottleneck):
    widening, groups = 2, 32


Block = type[BasicBlock] | type[Bottleneck]


class ResNet(nn.Module):
    def __init__(
        self, block: Block, depths: tuple[int, ...], width: int, small: bool, channels: int, classes: int
    ) -> None:
        """`small` selects the stem for small images, which keeps their size. The usual stem divides it by four."""
        super().__init__()
        self.conv1 = _conv(channels, width, 3) if small else _conv(channels, width, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, stride=2, padding=1)
        self.stages: list[nn.Module] = []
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


def _conv_bn_relu6(channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        _conv(channels, filters, kernel, stride, groups), nn.BatchNorm2d(filters), nn.ReLU6(inplace=True)
    )


class InvertedResidual(nn.Module):
    def __init__(self, channels: int, filters: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = channels * expansion
        self.skips = stride == 1 and channels == filters
        self.conv = nn.Sequential(
            *([_conv_bn_relu6(channels, hidden, 1)] if expansion > 1 else []),
            _conv_bn_relu6(hidden, hidden, 3, stride, groups=hidden),
            _conv(hidden, filters, 1),
            nn.BatchNorm2d(filters),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).add_(x) if self.skips else self.conv(x)


class MobileNetV2(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(_conv_bn_relu6(channels, 32, 3, stride=2), InvertedResidual(32, 16, 1, 1))
        channels = 16
        for filters, depth, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
            for index in range(depth):
                self.features.append(InvertedResidual(channels, filters, 1 if index else stride, 6))
                channels = filters
        self.features.append(_conv_bn_relu6(channels, 1280, 1))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


class ConvBnRelu(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.conv, self.bn = _conv(channels, filters, 3), nn.BatchNorm2d(filters)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x)).relu_()


def _two_convs(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(ConvBnRelu(channels, filters), ConvBnRelu(filters, filters))


class UNet(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        widths = [32, 64, 128, 256, 512]
        self.encoder = nn.ModuleList(map(_two_convs, [channels, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in widths[:-1])
        self.decoder = nn.ModuleList(_two_convs(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        padded = height % 16 or width % 16
        if padded:
            x = nn.functional.pad(x, (0, -width % 16, 0, -height % 16))
        skips = []
        for convs in self.encoder[:-1]:
            skips.append(convs(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.encoder[-1](x)
        for level in reversed(range(len(skips))):
            x = self.decoder[level](torch.cat([skips[level], self.up[level](x)], dim=1))
        return self.head(x)[:, :, :height, :width] if padded else self.head(x)


_MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet20": partial(ResNet, BasicBlock, (3, 3, 3), 16, True),
    "resnet18": partial(ResNet, BasicBlock, (2, 2, 2, 2), 64, False),
    "resnet34": partial(ResNet, BasicBlock, (3, 4, 6, 3), 64, False),
    "resnet50": partial(ResNet, Bottleneck, (3, 4, 6, 3), 64, False),
    "resnet101": partial(ResNet, Bottleneck, (3, 4, 23, 3), 64, False),
    "resnext50_32x4d": partial(ResNet, GroupedBottleneck, (3, 4, 6, 3), 64, False),
    "mobilenet_v2": MobileNetV2,
    "unet": UNet,
}


def build(name: str, channels: int, classes: int) -> nn.Module:
    return _MODELS[name](channels, classes)
