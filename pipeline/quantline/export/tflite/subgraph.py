"""The tensors and operators of a .tflite file, as plain data."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from quantline import io_quant
from quantline.quantize.plan import TensorPlan
from quantline.signature import Array

Sizes = tuple[int, ...]
_NO_ARITHMETIC = ("QUANTIZE", "DEQUANTIZE", "RESHAPE")


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: str
    shape: Sizes
    grid: TensorPlan | None = None  # of a quantized activation or operand
    data: Array | None = None
    weight_scale: Array | None = None  # of a weight or bias: one, or one for each index of `axis`
    axis: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def as_port(self) -> io_quant.Tensor:
        grids = [io_quant.Grid(g.dtype, g.scale, g.zero_point) for g in [self.grid] if g]
        return io_quant.Tensor(self.name, self.dtype, list(self.shape), grids)


@dataclass(eq=False)
class Operator:
    code: str  # as the schema's BuiltinOperator names it
    inputs: list[Tensor]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    node: str = ""  # the ONNX node that it comes from

    @property
    def is_float(self) -> bool:
        """Whether it works on floats, other than to convert or reshape them."""
        has_floats = any(t.dtype.startswith("float") for t in (*self.inputs, *self.outputs))
        return has_floats and self.code not in _NO_ARITHMETIC

    @property
    def macs(self) -> int:
        if self.code in ("CONV_2D", "FULLY_CONNECTED"):
            return self.outputs[0].size * math.prod(self.inputs[1].shape[1:])
        if self.code in ("DEPTHWISE_CONV_2D", "CONV_3D"):
            return self.outputs[0].size * math.prod(self.inputs[1].shape[:-1])
        if self.code == "TRANSPOSE_CONV":
            return self.inputs[2].size * math.prod(self.inputs[1].shape[:-1])
        if self.code == "BATCH_MATMUL":
            depth = self.inputs[0].shape[-2 if self.options.get("adjX") else -1]
            return self.outputs[0].size * depth
        return 0


@dataclass
class Subgraph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]

    @property
    def interface(self) -> io_quant.Interface:
        inputs, outputs = (list(map(Tensor.as_port, side)) for side in (self.inputs, self.outputs))
        return io_quant.Interface(inputs, outputs)

    @property
    def operator_counts(self) -> dict[str, int]:
        return dict(Counter(operator.code for operator in self.operators).most_common())

    @property
    def float_operators(self) -> list[Operator]:
        return [operator for operator in self.operators if operator.is_float]

    def layout_of(self, port: Tensor) -> str | None:
        """Tell where a 4-D port has its channels, from the convolution nearest to it."""
        is_input, tensor, is_transposed = port in self.inputs, port, False
        for operator in self.operators if is_input else reversed(self.operators):
            near, far = (operator.inputs, operator.outputs)[:: 1 if is_input else -1]
            if tensor not in near or len(tensor.shape) != 4:
                continue
            if operator.code in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
                batch, height, width, channels = tensor.shape
                if not is_transposed:
                    return "NHWC"
                return "NCHW" if port.shape == (batch, channels, height, width) else None
            is_transposed ^= operator.code in ("TRANSPOSE", "RESHAPE")
            tensor = max(far, key=lambda other: other.size)
        return None
