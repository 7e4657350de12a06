"""The detector: a backbone, a two-way neck, three heads, and decoding inside the graph."""

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (8, 16, 32)
DISTANCE_BINS = 8
HEAD_WIDTH = 32


def conv_unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitBlock(nn.Module):
    """Half the channels pass through a residual pair; both halves and its result are joined."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.half_width = half = outputs // 2
        self.enter = conv_unit(inputs, outputs)
        self.residual = nn.Sequential(conv_unit(half, half, 3), conv_unit(half, half, 3))
        self.leave = conv_unit(3 * half, outputs)

    def forward(self, features: Tensor) -> Tensor:
        kept, worked = self.enter(features).split([self.half_width] * 2, dim=1)
        return self.leave(torch.cat([kept, worked, worked + self.residual(worked)], dim=1))


class PoolingPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = conv_unit(width, width // 2)
        self.leave = conv_unit(2 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        levels = [self.enter(features)]
        for _ in range(3):
            levels.append(functional.max_pool2d(levels[-1], 5, stride=1, padding=2))
        return self.leave(torch.cat(levels, dim=1))


class Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.distances = nn.Sequential(
            conv_unit(width, HEAD_WIDTH, 3), nn.Conv2d(HEAD_WIDTH, 4 * DISTANCE_BINS, 1)
        )
        logits = nn.Conv2d(HEAD_WIDTH, classes, 1)
        logits.bias.data.fill_(-4.5)  # nearly every anchor is background
        self.classes = nn.Sequential(conv_unit(width, HEAD_WIDTH, 3), logits)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.distances(features), self.classes(features)], dim=1).flatten(2)


def anchor_grid(side: int) -> tuple[Tensor, Tensor]:
    """Centres [2, anchors] as (x, y) in units of their stride, and strides [anchors]."""
    centres, strides = [], []
    for stride in STRIDES:
        steps = torch.arange(side // stride) + 0.5
        centres.append(torch.cartesian_prod(steps, steps).flip(1).T)
        strides.append(torch.full([len(steps) ** 2], float(stride)))
    return torch.cat(centres, dim=1), torch.cat(strides)


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv_unit(inputs, outputs, 3, 2), SplitBlock(outputs, outputs))


def join_upsampled(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], dim=1)


class Decoder(nn.Module):
    """Gives [batch, 4 + classes, anchors]: centre x, y, width, height in pixels, then scores."""

    def __init__(self, classes: int, side: int) -> None:
        super().__init__()
        self.classes = classes
        self.bin_values = torch.arange(float(DISTANCE_BINS)).view(1, -1, 1, 1)
        self.set_image_side(side)

    def set_image_side(self, side: int) -> None:
        self.centres, self.strides = anchor_grid(side)

    def predictions(self, images: Tensor) -> Tensor:
        """Each anchor's bins for the four distances, then its class logits."""
        raise NotImplementedError

    def corners_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Top-left and bottom-right corners in units of the anchor's stride, and class logits."""
        bins, logits = self.predictions(images).split([4 * DISTANCE_BINS, self.classes], dim=1)

        # The distance to each edge is the mean of a distribution over whole numbers of strides.
        bins = bins.reshape(-1, 4, DISTANCE_BINS, len(self.strides)).transpose(1, 2)
        distances = functional.conv2d(bins.softmax(dim=1), self.bin_values).squeeze(1)
        before, after = distances.split([2, 2], dim=1)
        return self.centres - before, self.centres + after, logits

    def forward(self, images: Tensor) -> Tensor:
        first, last, logits = self.corners_and_logits(images)
        boxes = torch.cat([(first + last) / 2, last - first], dim=1) * self.strides
        return torch.cat([boxes, logits.sigmoid()], dim=1)


class Detector(Decoder):
    def __init__(self, classes: int, side: int) -> None:
        super().__init__(classes, side)
        self.to_stride8 = nn.Sequential(conv_unit(3, 16, 3, 2), _stage(16, 32), _stage(32, 64))
        self.to_stride16 = _stage(64, 96)
        self.to_stride32 = nn.Sequential(_stage(96, 128), PoolingPyramid(128))
        self.up16, self.up8 = SplitBlock(128 + 96, 96), SplitBlock(96 + 64, 64)
        self.reduce8, self.down16 = conv_unit(64, 64, 3, 2), SplitBlock(64 + 96, 96)
        self.reduce16, self.down32 = conv_unit(96, 96, 3, 2), SplitBlock(96 + 128, 128)
        self.heads = nn.ModuleList(Head(width, classes) for width in (64, 96, 128))

    def predictions(self, images: Tensor) -> Tensor:
        fine = self.to_stride8(images)
        middle = self.to_stride16(fine)
        coarse = self.to_stride32(middle)
        middle = self.up16(join_upsampled(coarse, middle))
        fine = self.up8(join_upsampled(middle, fine))
        middle = self.down16(torch.cat([self.reduce8(fine), middle], dim=1))
        coarse = self.down32(torch.cat([self.reduce16(middle), coarse], dim=1))
        levels = zip(self.heads, (fine, middle, coarse), strict=True)
        return torch.cat([head(features) for head, features in levels], dim=2)
