"""Padding for a sliding window, and running a 1-D operator as a 2-D one."""

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.subgraph import Tensor
from quantline.graph.windows import Window


def padding_for(
    builder: Builder,
    tensor: Tensor,
    windows: list[Window],
    fill: float = 0.0,
    may_be_same: bool = True,
) -> tuple[Tensor, str]:
    """Return a tensor with channels last, padded if neither SAME nor VALID fits, and the mode."""
    pads = [window.pads for window in windows]
    if may_be_same and any(map(any, pads)) and all(window.is_same for window in windows):
        return tensor, "SAME"
    return builder.padded(tensor, [(0, 0), *pads, (0, 0)], fill), "VALID"


def as_image(builder: Builder, tensor: Tensor) -> Tensor:
    """Give [batch, width, channels] a height of 1."""
    shape = tensor.shape
    return builder.reshape(tensor, (shape[0], 1, *shape[1:])) if len(shape) == 3 else tensor


def as_rank(builder: Builder, image: Tensor, rank: int) -> Tensor:
    """Undo `as_image`."""
    return builder.reshape(image, (image.shape[0], *image.shape[2:])) if rank == 3 else image
