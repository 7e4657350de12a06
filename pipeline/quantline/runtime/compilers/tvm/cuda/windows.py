"""Where a window's tap falls in an input that has no padding in memory."""

from collections.abc import Sequence

from tvm import tirx

from quantline.graph.windows import Window
from quantline.runtime.compilers.tvm.elements import Index
from quantline.runtime.compilers.tvm.tir import Expr


def tap_places(pixel: Index, taps: Index, windows: Sequence[Window]) -> tuple[Index, Expr]:
    """Return the places along the windows' axes, and the condition that all are in the input."""
    places, conditions = [], [tirx.const(True, "bool")]
    for start, tap, window in zip(pixel, taps, windows, strict=True):
        places.append(place := start * window.stride + tap * window.dilation - window.before)
        if any(window.pads):
            conditions += [tirx.convert(place) >= 0, tirx.convert(place) < window.size]
    return places, tirx.all(*conditions)
