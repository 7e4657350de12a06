"""The clean-up passes, in order."""

from collections.abc import Collection, Iterable

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.outputs import expose
from quantline.graph.standardize import infer_shapes
from quantline.prepare.passes.affine import fold_affine
from quantline.prepare.passes.attention import bound_masks, drop_needless_masking
from quantline.prepare.passes.channels import widen_depthwise
from quantline.prepare.passes.constants import fold_constants
from quantline.prepare.passes.fusions import with_fusions
from quantline.prepare.passes.padding import fold_padding
from quantline.prepare.passes.primitives import spell_out, tables_as_operands
from quantline.prepare.passes.shuffles import remove_shuffles


def simplified(
    model: ir.Model,
    max_opset: int,
    keep: Iterable[str] = (),
    rearranges_channels: bool = False,
    integer_operators: Collection[str] | None = None,
) -> ir.Model:
    """Return a cleaned-up copy. A fused node keeps the name of its main part.

    The tensors in `keep` hold the same values under the same names afterwards. With
    `rearranges_channels`, others may get more channels or another order, as suits onnxruntime.
    With `integer_operators`, the composite operators that are not among them are spelled out.
    """
    model, output_count = model.clone(), len(model.graph.outputs)
    expose(model, keep)
    fold_constants(model)
    infer_shapes(model)
    model = with_fusions(model, max_opset)
    infer_shapes(model)
    fold_padding(model)
    drop_needless_masking(model)
    passes.RemoveUnusedNodesPass()(model)
    fold_affine(model)
    if integer_operators is not None:
        spell_out(model, keep={*integer_operators} - {"MatMul", "Pow"})
        tables_as_operands(model)
        bound_masks(model)
    if rearranges_channels and any([remove_shuffles(model), widen_depthwise(model)]):
        passes.RemoveUnusedNodesPass()(model)
        infer_shapes(model)
    del model.graph.outputs[output_count:]
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    return model
