"""Writes activations and means as the NPU of Ryzen AI computes them, by Quark's XINT8 scheme.

Its compiler knows these forms, and onnxruntime then gives the NPU's results for them.
"""

import math

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, attribute, operand, take_over
from quantline.graph.qdq import known
from quantline.targets.schema import Target
from quantline.targets.shifts import is_standard_gate

_GATE = {"alpha": 1 / 6, "beta": 0.5}
_GATE_FACTOR = 6 * 2731 / 2**14  # it multiplies by 2731 / 2¹⁴ in place of 1/6
_LEAK_STEPS = 256
# What stands for 1 / side² in a square pool. Other sides take the nearest fraction.
_POOL_FRACTIONS = {3: 7 / 64, 5: 10 / 256, 6: 7 / 256, 7: 21 / 1024, 14: 21 / 4096}
_LARGEST_SIDE = 255


def approximate(node: ir.Node, builder: Builder, target: Target) -> None:
    """Rewrite one integer node, whose inputs and result have their pairs already."""
    if node.op_type == "Sigmoid":
        node.op_type = "HardSigmoid"
        node.attributes.update({name: ir.AttrFloat32(name, value) for name, value in _GATE.items()})
    if node.op_type == "HardSwish":
        _as_gated_product(node, builder, target)
    elif node.op_type == "LeakyRelu":
        slope = round(_LEAK_STEPS * attribute(node, "alpha", 0.01)) / _LEAK_STEPS
        node.attributes.add(ir.AttrFloat32("alpha", slope))
    elif (factor := _factor(node)) != 1:
        _scale_result(node, factor, builder)


def _as_gated_product(node: ir.Node, builder: Builder, target: Target) -> None:
    source, dtype, name = node.inputs[0], target.activations.dtype, f"{node.name}_gate"
    gate = builder.node("HardSigmoid", [source], name, **_GATE)
    fixed = target.operators["HardSigmoid"].fixed[dtype]
    parameters = [
        builder.float32(f"{name}_scale", fixed.scale),
        builder.constant(f"{name}_zero_point", np.array(fixed.zero_point, dtype)),
    ]
    integer = builder.op("QuantizeLinear", [gate.outputs[0], *parameters], f"{name}_quantized")
    _scale_result(gate, _GATE_FACTOR, builder)
    node.op_type = "Mul"
    node.resize_inputs(2)
    real = builder.op("DequantizeLinear", [integer, *parameters], f"{name}_dequantized")
    node.replace_input_with(1, real)


def _scale_result(node: ir.Node, factor: float, builder: Builder) -> None:
    result, number = node.outputs[0], builder.float32(f"{node.name}_factor", factor)
    product = builder.node("Mul", [None, number], f"{result.name}_exact")
    take_over(result, product.outputs[0])
    product.replace_input_with(0, result)


def _factor(node: ir.Node) -> float:
    """Return the NPU's result over the exact one."""
    if is_standard_gate(node):
        return _GATE_FACTOR
    sizes = _averaged_sizes(node)
    if not sizes or (count := math.prod(sizes)) == 0:
        return 1
    if node.op_type == "ReduceMean":
        return count * _nearest_fraction(count)
    if len(sizes) != 2 or sizes[0] != sizes[1] or sizes[0] > _LARGEST_SIDE:
        return 1
    return count * (_POOL_FRACTIONS.get(sizes[0]) or _nearest_fraction(count))


def _averaged_sizes(node: ir.Node) -> list[int]:
    """Return the sides of what a mean is taken over, or nothing if those are not fixed."""
    if node.op_type == "AveragePool":
        return list(attribute(node, "kernel_shape"))
    real = node.inputs[0].producer() if node.inputs[0] else None
    quantizer = real.inputs[0].producer() if real and real.inputs[0] else None
    shape = quantizer.inputs[0].shape if quantizer and quantizer.inputs[0] else None
    if shape is None or node.op_type not in ("GlobalAveragePool", "ReduceMean"):
        return []
    axes = list(range(2, len(shape)))
    if node.op_type == "ReduceMean":
        given = known(operand(node, 1))
        axes = attribute(node, "axes", ()) if given is None else given.ravel().tolist()
    sizes = [size for axis in axes if isinstance(size := shape[axis], int)]
    return sizes if len(sizes) == len(axes) else []


def _nearest_fraction(count: int) -> float:
    """Return the k / 2ⁿ nearest to 1 / count, for n < 7 + ⌈log₂ count⌉."""
    denominator = 2.0 ** (6 + math.ceil(math.log2(count)))
    return round(denominator / count) / denominator
