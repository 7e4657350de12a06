"""The nodes that turn YUV444 or NV12 bytes into the colours that a model was trained on.

They are element-wise, so they are not taken for a layer and stay exact when the rest is quantized.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder
from quantline.signature import Array, InputSpec

_END = np.iinfo(np.int64).max


def decode_yuv(spec: InputSpec, value: ir.Value, builder: Builder) -> ir.Value:
    """Build clip(M⁻¹ · (yuv − offset), 0, 255), in the training layout and element type."""
    assert spec.to_yuv
    matrix, offset = spec.to_yuv
    inverse, nodes = np.linalg.inv(matrix), _Nodes(spec.name, builder)
    is_nv12 = spec.runtime_type == "nv12"
    planes = _nv12_planes(value, nodes) if is_nv12 else _planes(spec, value, nodes)
    luma, u, v = (
        nodes.op("Mul", nodes.op("Cast", plane, to=ir.DataType.FLOAT), _column(inverse[:, index]))
        for index, plane in enumerate(planes)
    )
    chroma = nodes.op("Sub", nodes.op("Add", u, v), _column(inverse @ offset))
    if is_nv12:
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        doubled = np.array([1, 1, 2, 2], np.float32)
        chroma = nodes.op("Resize", chroma, None, doubled, mode="nearest", **nearest)
    darkest, brightest = np.array(0, np.float32), np.array(255, np.float32)
    pixels = nodes.op("Clip", nodes.op("Add", luma, chroma), darkest, brightest)
    if spec.train_layout == "NHWC":
        pixels = nodes.op("Transpose", pixels, perm=[0, 2, 3, 1])
    if spec.dtype != np.float32:
        pixels = nodes.op("Cast", nodes.op("Round", pixels), to=ir.DataType.from_numpy(spec.dtype))
    return pixels


class _Nodes:
    def __init__(self, name: str, builder: Builder) -> None:
        self.name, self.builder = name, builder

    def op(self, op_type: str, *inputs: ir.Value | Array | None, **attributes: object) -> ir.Value:
        constant = partial(self.builder.constant, f"{self.name}_yuv_constant")
        values = [constant(item) if isinstance(item, np.ndarray) else item for item in inputs]
        return self.builder.op(op_type, values, f"{self.name}_yuv", **attributes)

    def slice(self, value: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        return self.op("Slice", value, *map(_integers, (start, stop, axis, step)))


def _planes(spec: InputSpec, value: ir.Value, nodes: _Nodes) -> list[ir.Value]:
    if spec.runtime_layout == "NHWC":
        value = nodes.op("Transpose", value, perm=[0, 3, 1, 2])
    return [nodes.slice(value, 1, channel, channel + 1) for channel in range(3)]


def _nv12_planes(value: ir.Value, nodes: _Nodes) -> list[ir.Value]:
    """Split off the luma, two thirds of the rows, by a Reshape, which needs no fixed size."""
    thirds = nodes.op("Reshape", nodes.op("Unsqueeze", value, _integers(1)), _integers(0, 3, -1, 0))
    luma = nodes.op("Reshape", nodes.slice(thirds, 1, 0, 2), _integers(0, 1, -1, 0))
    chroma = nodes.slice(thirds, 1, 2, 3)
    return [luma, *(nodes.slice(chroma, 3, first, _END, step=2) for first in (0, 1))]


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


def _column(values: Array) -> Array:
    return values.astype(np.float32).reshape(3, 1, 1)
