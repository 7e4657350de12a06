"""A small detector for phones: a ShuffleNetV2 0.5× backbone, and depthwise heads."""

import torch
from torch import Tensor, nn

from benchmarks.models.yolo.network import DISTANCE_BINS, Decoder, join_upsampled

STEM_WIDTH, STAGE_WIDTHS, STAGE_DEPTHS = 24, (48, 96, 192), (4, 8, 4)
NECK_WIDTH = 72


def pointwise(inputs: int, outputs: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def depthwise(width: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(width, width, kernel, stride, kernel // 2, groups=width, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width))


class ShuffleUnit(nn.Module):
    """Works on half of the channels and interleaves both halves, as Ma et al. (2018) describe."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half, self.shrinks = outputs // 2, inputs != outputs
        self.side = (
            nn.Sequential(depthwise(inputs, 3, 2), pointwise(inputs, half))
            if self.shrinks
            else nn.Identity()
        )
        self.main = nn.Sequential(
            pointwise(inputs if self.shrinks else half, half),
            depthwise(half, 3, 2 if self.shrinks else 1),
            pointwise(half, half),
        )

    def forward(self, features: Tensor) -> Tensor:
        side, main = (features, features) if self.shrinks else features.chunk(2, dim=1)
        joined = torch.cat([self.side(side), self.main(main)], dim=1)
        batch, channels, height, width = joined.shape
        pairs = joined.reshape(batch, 2, channels // 2, height, width).transpose(1, 2)
        return pairs.reshape(batch, channels, height, width)


def _stage(inputs: int, outputs: int, depth: int) -> nn.Sequential:
    rest = (ShuffleUnit(outputs, outputs) for _ in range(depth - 1))
    return nn.Sequential(ShuffleUnit(inputs, outputs), *rest)


def _head(classes: int) -> nn.Sequential:
    last = nn.Conv2d(NECK_WIDTH, 4 * DISTANCE_BINS + classes, 1)
    last.bias.data[-classes:] = -4.5  # nearly every anchor is background
    return nn.Sequential(
        depthwise(NECK_WIDTH, 5), pointwise(NECK_WIDTH, NECK_WIDTH), last, nn.Flatten(2)
    )


class ShuffleDetector(Decoder):
    def __init__(self, classes: int, side: int) -> None:
        super().__init__(classes, side)
        self.stem = nn.Sequential(
            nn.Conv2d(3, STEM_WIDTH, 3, 2, 1, bias=False),
            nn.BatchNorm2d(STEM_WIDTH),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        inputs = (STEM_WIDTH, *STAGE_WIDTHS[:-1])
        self.stages = nn.ModuleList(map(_stage, inputs, STAGE_WIDTHS, STAGE_DEPTHS))
        widths = (STAGE_WIDTHS[0] + NECK_WIDTH, STAGE_WIDTHS[1] + NECK_WIDTH, STAGE_WIDTHS[2])
        self.necks = nn.ModuleList(pointwise(width, NECK_WIDTH) for width in widths)
        self.heads = nn.ModuleList(_head(classes) for _ in widths)

    def predictions(self, images: Tensor) -> Tensor:
        fine = self.stages[0](self.stem(images))
        middle = self.stages[1](fine)
        coarse = self.necks[2](self.stages[2](middle))
        middle = self.necks[1](join_upsampled(coarse, middle))
        fine = self.necks[0](join_upsampled(middle, fine))
        levels = zip(self.heads, (fine, middle, coarse), strict=True)
        return torch.cat([head(features) for head, features in levels], dim=2)
