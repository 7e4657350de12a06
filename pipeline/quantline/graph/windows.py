"""The geometry of a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantline.graph.editing import attribute


@dataclass(frozen=True)
class Window:
    """Along one axis. `before` and `after` are ONNX's padding."""

    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    rounds_up: bool = False

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        room = self.size + self.before + self.after - self.reach
        if not self.rounds_up:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        return count - ((count - 1) * self.stride >= self.size + self.before)

    @property
    def pads(self) -> tuple[int, int]:
        """The padding that the windows really touch."""
        end = (self.count - 1) * self.stride + self.reach
        return self.before, max(0, end - self.before - self.size)

    @property
    def is_same(self) -> bool:
        """Whether this is TFLite's SAME padding, which puts an odd pixel at the end."""
        total = _same_total(self.size, self.reach, self.stride)
        return self.count == -(-self.size // self.stride) and self.before == total // 2


def _same_total(size: int, reach: int, stride: int) -> int:
    return max(0, (-(-size // stride) - 1) * stride + reach - size)


def windows_of(node: ir.Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[Window]:
    rank, mode, found = len(sizes), attribute(node, "auto_pad", "NOTSET"), []
    strides, dilations = (attribute(node, key, [1] * rank) for key in ("strides", "dilations"))
    pads, rounds_up = attribute(node, "pads", [0] * 2 * rank), bool(attribute(node, "ceil_mode"))
    for axis, size in enumerate(sizes):
        ends = pads[axis], pads[axis + rank]
        if mode.startswith("SAME"):
            total = _same_total(size, (kernel[axis] - 1) * dilations[axis] + 1, strides[axis])
            before = (total + (mode == "SAME_LOWER")) // 2
            ends = before, total - before
        found.append(Window(size, kernel[axis], strides[axis], dilations[axis], *ends, rounds_up))
    return found
