"""Runs the steps of the lowering in order."""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import Builder, name_of
from quantline.graph.qdq import grid_before, real_values
from quantline.graph.standardize import infer_shapes, with_opset
from quantline.prepare.passes.shuffles import remove_shuffles
from quantline.prepare.simplify import simplified
from quantline.prepare.unfusing.rewrite import unfuse
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel, fuse
from quantline.runtime.compilers.tvm.lowering.grids import (
    dequantize_late,
    fold_output_scales,
    quantize_early,
)
from quantline.runtime.compilers.tvm.lowering.layers import translate_layers
from quantline.runtime.compilers.tvm.lowering.layout import transpose_late
from quantline.runtime.compilers.tvm.lowering.operators import Editor
from quantline.runtime.compilers.tvm.lowering.translation import translate

_LOWEST_OPSET, _LAYER_NORM_OPSET = 13, 17


@dataclass(frozen=True)
class Lowered:
    model: ir.Model
    kernels: list[Kernel]
    float_layers: list[str]  # quantized ones that are not computed from their 8-bit operands


def lower(model: ir.Model, fuses_layer_inputs: bool) -> Lowered:
    """Lower a copy of a model whose inputs have fixed sizes."""
    model = simplified(with_opset(unfuse(model.clone()).model, _LOWEST_OPSET), _LAYER_NORM_OPSET)
    remove_shuffles(model)
    infer_shapes(model)
    graph, builder = model.graph, Builder(model)
    for index, value in enumerate(graph.outputs):  # so that no edit meets an output
        graph.outputs[index] = builder.op("Identity", [value], "output")
    editor = Editor(model)
    for edit in (translate, dequantize_late, quantize_early):
        edit(editor)
        _tidy(model)
    float_layers = list(map(name_of, translate_layers(editor)))
    for edit in (_dequantize_constants, transpose_late, fold_output_scales):
        _tidy(model)
        edit(editor)
    _tidy(model)
    return Lowered(model, fuse(graph, fuses_layer_inputs), float_layers)


def _tidy(model: ir.Model) -> None:
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)


def _dequantize_constants(editor: Editor) -> None:
    """Fold those that no layer took as integers."""
    for value in [node.outputs[0] for node in editor.graph]:
        grid = grid_before(value)
        if grid and value.dtype and (real := real_values(grid)) is not None:
            value.replace_all_uses_with(editor.constant(real, value.dtype))
