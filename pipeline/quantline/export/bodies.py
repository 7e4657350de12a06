"""What the bodies of If, Loop and Scan need, so that runtimes read them as they are meant."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from quantline.graph.control_flow import is_flat, is_owner, scopes_of
from quantline.graph.editing import Builder, attribute, constant, is_op, made_by, name_of
from quantline.graph.qdq import grid_before


@contextmanager
def keeping_result_shapes(model: ir.Model) -> Iterator[None]:
    """A Loop that makes no turn shapes its empty results as its body declares them."""
    loops = (node for node in model.graph if is_owner(node) and node.op_type == "Loop")
    shapes = {loop: [v.shape if v else None for v in loop.inputs] for loop in loops}
    yield
    for loop, declared in shapes.items():
        for value, shape in zip(loop.inputs, declared, strict=False):
            if value and value.shape is None and shape is not None:
                value.shape = shape.copy()


def unshare_packed_weights(builder: Builder, model: ir.Model) -> None:
    """Give each body its own copy of an 8-bit weight that onnxruntime packs for MatMulNBits.

    It does so unless the other operand has 8 bits, and fails if the weight is in an outer graph.
    """
    if not is_flat(model):
        return
    scopes, copies = scopes_of(model), dict[object, ir.Value]()
    for node in [node for node in model.graph if is_op(node, "MatMul", "Gemm") and scopes[node]]:
        source, weight = grid_before(node.inputs[0]), made_by(node.inputs[1], "DequantizeLinear")
        if weight is None or (array := constant(stored := weight.inputs[0])) is None:
            continue
        assert stored is not None
        if array.dtype.name == "int4" or (source and source.dtype in ("int8", "uint8")):
            continue
        if any(scopes[reader] is not scopes[node] for reader in stored.consumers()):
            if (key := (stored, scopes[node])) not in copies:
                copies[key] = builder.constant(name_of(stored), array)
            weight.replace_input_with(0, copies[key])


def copy_blocks_into_bodies(model: ir.Model) -> None:
    """Put a Transpose that moves nothing before each 4-bit weight that a body takes from outside.

    onnxruntime fails to load the model unless such a weight and its scales lie in their layer's
    own graph. It folds the Transpose into a copy there, so the file still holds them once.
    """
    builder = Builder(model)
    for body in list(model.graph.subgraphs()):
        blocks = [n for n in body if is_op(n, "DequantizeLinear") and attribute(n, "block_size")]
        for node in blocks:
            for position, value in enumerate(node.inputs):
                if value and (array := constant(value)) is not None and value.graph is not body:
                    name, axes = f"{value.name}_copy", list(range(array.ndim))
                    copy = builder.within(body).op("Transpose", [value], name, perm=axes)
                    node.replace_input_with(position, copy)
        if blocks:
            body.sort()
