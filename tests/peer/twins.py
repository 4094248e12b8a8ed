"""Small networks in PyTorch, each the twin of a spec's layers in these tests."""

import torch
from torch import nn
from torch.nn import functional


class ConvBn(nn.Module):
    def __init__(self, *sizes, **options):
        super().__init__()
        self.conv = nn.Conv2d(*sizes, bias=False, **options)
        self.bn = nn.BatchNorm2d(self.conv.out_channels)

    def forward(self, x):
        return self.bn(self.conv(x))


class Block(nn.Module):
    stops = False

    def __init__(self, classes):
        super().__init__()
        self.stem, self.block, self.fc = ConvBn(3, 6, 3, padding=1), ConvBn(6, 6, 3, padding=1), nn.Linear(12, classes)

    def forward(self, x):
        x = self.stem(x).relu()
        inner = x.detach() if self.stops else x
        return self.fc(torch.cat([(self.block(inner) + inner).relu(), x], 1).mean((2, 3)))


class EveryOp(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem, self.norm = ConvBn(3, 8, 3, padding=1), nn.BatchNorm2d(8, eps=1e-3, momentum=0.3)
        self.grouped = nn.Conv2d(8, 12, 3, dilation=2, groups=2)
        self.up = nn.ConvTranspose2d(12, 6, 3, stride=2, padding=1, output_padding=1, groups=3)
        self.head = nn.Conv2d(26, classes, 1)

    def forward(self, image):
        x = functional.pad(image, (0, -image.shape[3] % 4, 0, -image.shape[2] % 4))
        stem = functional.relu6(self.stem(x))
        half = self.norm(stem)[:, :, ::2, ::2] + functional.avg_pool2d(stem, 3, 2, 1)
        grouped = self.grouped(functional.pad(half, (3, 1, 2, 2)))
        near = functional.interpolate(functional.max_pool2d(grouped, 2), scale_factor=4)
        smooth = functional.interpolate(half, scale_factor=2, mode="bilinear")
        return self.head(torch.cat([self.up(grouped), near, smooth], 1))[:, :, : image.shape[2], : image.shape[3]]
