"""Translates a model with fixed sizes, node by node."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.export.tflite import (
    activations,
    convolutions,
    elementwise,
    movement,
    pools,
    products,
    resize,
)
from quantline.export.tflite.builder import Builder
from quantline.export.tflite.layout import View, arranged
from quantline.export.tflite.subgraph import Subgraph, Tensor
from quantline.export.tflite.translation import STORED_TYPES, Translation, Unwritable, plan_of
from quantline.graph.editing import name_of
from quantline.graph.qdq import grid_of, is_dequantizer, is_quantizer
from quantline.graph.selection import cut_advice
from quantline.graph.standardize import infer_shapes, with_opset
from quantline.prepare.passes.fusions import with_fusions
from quantline.prepare.passes.primitives import spell_out
from quantline.quantize.plan import TensorPlan

_LEAST_OPSET = 13  # from here on, Softmax works along one axis
_FUSED_OPSET = 20  # has Gelu, for which TFLite has a kernel
_PIXELS = TensorPlan(dtype="uint8", scale=1, zero_point=0)
_SIGNED_PIXELS = TensorPlan(dtype="int8", scale=1, zero_point=-128)
_TRANSLATORS: dict[str, Callable[[Translation, ir.Node], View | list[View]]] = {
    **dict.fromkeys(activations.FUNCTIONS, activations.function),
    **dict.fromkeys(elementwise.ARITHMETIC, elementwise.arithmetic),
    **dict.fromkeys(elementwise.EXTREMES, elementwise.extreme),
    **dict.fromkeys(elementwise.PREDICATES, elementwise.predicate),
    **dict.fromkeys(pools.REDUCTIONS, pools.reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), pools.position_of_extreme),
    **dict.fromkeys(("AveragePool", "MaxPool"), pools.pool),
    **dict.fromkeys(("Clip", "Relu"), activations.clamp),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), movement.depth_and_space),
    **dict.fromkeys(("Dropout", "Identity"), movement.identity),
    **dict.fromkeys(("Expand", "Tile"), movement.tile),
    **dict.fromkeys(("LogSoftmax", "Softmax"), activations.softmax),
    "Cast": elementwise.cast,
    "Concat": movement.concat,
    "Conv": convolutions.conv,
    "ConvTranspose": convolutions.conv_transpose,
    "Flatten": movement.flatten,
    "Gather": movement.gather,
    "Gemm": products.gemm,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hard_swish,
    "MatMul": products.matmul,
    "PRelu": activations.prelu,
    "Pad": movement.pad,
    "Pow": elementwise.power,
    "Reshape": movement.reshape,
    "Resize": resize.resize,
    "Slice": movement.slice_,
    "Split": movement.split,
    "Squeeze": movement.squeeze,
    "TopK": pools.top_k,
    "Transpose": movement.transpose,
    "Unsqueeze": movement.unsqueeze,
    "Where": elementwise.where,
}


def translate(
    model: ir.Model, signed_pixels: Collection[str] = (), for_npu: bool = False
) -> Subgraph:
    """Translate a model whose inputs have fixed sizes. This changes the model.

    The uint8 inputs in `signed_pixels` become int8 ones, which take each value less 128.
    """
    model = with_fusions(with_opset(model, _LEAST_OPSET), _FUSED_OPSET)
    infer_shapes(model)
    spell_out(model)
    t = Translation(model, for_npu)
    inputs = [_input(t, value, value.name in signed_pixels) for value in model.graph.inputs]
    for node in model.graph:
        t.builder.node = name_of(node)
        try:
            if node.outputs[0] not in t.views:  # a MatMul takes in the Add behind it
                t.views.update(zip(node.outputs, _translated(t, node), strict=False))
        except Unwritable as error:
            raise QuantlineError(
                f"The node {node.name} ({node.op_type}) cannot be written to a .tflite file: "
                f"{error}. {cut_advice(node)}"
            ) from error
    outputs = list[Tensor]()
    for value in model.graph.outputs:
        outputs.append(_output(t, value, [*inputs, *outputs]))
    return t.builder.finish(inputs, outputs)


def _translated(t: Translation, node: ir.Node) -> list[View]:
    if is_quantizer(node) or is_dequantizer(node):
        return _pair(t, node)
    if node.domain != "" or node.op_type not in _TRANSLATORS:
        raise Unwritable("Quantline has no TFLite form of this operator")
    found = _TRANSLATORS[node.op_type](t, node)
    views = found if isinstance(found, list) else [found]
    if not all(view.tensor.size for view in views):
        raise Unwritable("its result is empty")
    return views


def _pair(t: Translation, node: ir.Node) -> list[View]:
    grid = grid_of(node)
    if grid.values is not None:  # each reader takes a constant in the form that it needs
        return []
    if (plan := plan_of(grid)) is None:
        raise Unwritable("an activation needs one constant scale, and int8 or int16")
    x = t.view(node.inputs[0])
    if is_quantizer(node):
        return [t.converted(x, plan)]
    _give_grid(t.builder, x.tensor, plan)
    if x.tensor.grid != plan:
        raise Unwritable("it reads integers with another scale than they were written with")
    return [x]


def _give_grid(builder: Builder, tensor: Tensor, grid: TensorPlan) -> None:
    """Say what an integer input stands for, and with it the tensors that it was moved into."""
    if tensor.grid is None and tensor.dtype == grid.dtype:
        tensor.grid, maker = grid, builder.producers.get(tensor)
        for other in (*maker.inputs, *maker.outputs) if maker else ():
            _give_grid(builder, other, grid)


def _input(t: Translation, value: ir.Value, is_signed: bool) -> Tensor:
    dtype, name = value.dtype.numpy().name if value.dtype else "float32", name_of(value)
    if dtype not in STORED_TYPES:
        raise QuantlineError(
            f"The input {name!r} is {dtype}, which is not written to a .tflite file. "
            "Export the model with float32 inputs."
        )
    assert value.shape is not None
    tensor = Tensor(name, dtype, value.shape.numpy())
    if dtype == "uint8" and _is_cast_to_float(value):
        tensor.grid = _SIGNED_PIXELS if is_signed else _PIXELS
        tensor.dtype = tensor.grid.dtype
    t.views[value] = View.plain(tensor)
    return tensor


def _is_cast_to_float(value: ir.Value) -> bool:
    """Tell whether all of an input's values end up as floats, perhaps after being moved about."""
    return bool(value.uses()) and all(
        node.outputs[0].dtype == ir.DataType.FLOAT
        if node.op_type == "Cast"
        else node.op_type in ("Gather", "Reshape", "Slice", "Transpose")
        and position == 0
        and _is_cast_to_float(node.outputs[0])
        for node, position in value.uses()
    )


def _output(t: Translation, value: ir.Value, ports: list[Tensor]) -> Tensor:
    builder = t.builder
    builder.node = name_of(value.producer() or value)
    try:
        tensor = arranged(builder, t.view(value)).tensor
    except Unwritable as error:
        raise QuantlineError(
            f"The output {value.name!r} cannot be written to a .tflite file: {error}. "
            "Leave it out with output_nodes."
        ) from error
    if value.dtype is None or value.dtype.is_floating_point():
        tensor = builder.converted(tensor, None)
    if tensor in ports or tensor.data is not None:
        tensor = builder.copy(tensor, tensor.shape)
    tensor.name = name_of(value)
    return tensor
