"""The clean-up passes, in order."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.control_flow import flattened, nested
from quantline.graph.outputs import expose
from quantline.graph.standardize import infer_shapes
from quantline.prepare.passes.affine import fold_affine
from quantline.prepare.passes.attention import bound_masks, drop_needless_masking
from quantline.prepare.passes.channels import widen_depthwise
from quantline.prepare.passes.constants import fold_constants
from quantline.prepare.passes.einsum import einsums_as_products
from quantline.prepare.passes.fusions import with_fusions
from quantline.prepare.passes.padding import fold_padding
from quantline.prepare.passes.primitives import spell_out, tables_as_operands
from quantline.prepare.passes.products import weights_as_matrices
from quantline.prepare.passes.reshapes import simplify_reshapes
from quantline.prepare.passes.shuffles import remove_shuffles
from quantline.prepare.unfusing.rewrite import unfuse

# It returns a new model, or changes the given one. Then it may return whether shapes went stale.
Pass = Callable[[ir.Model], ir.Model | bool | None]


_ON_NESTED = ("spelling out onnxruntime's operators", "folding constants")


def passes_for(
    max_opset: int,
    rearranges_channels: bool,
    integer_operators: Collection[str] | None,
    reaches_all_layers: bool = True,
) -> dict[str, Pass]:
    """Return the passes in order, by the names that a warning gives them."""
    chosen: dict[str, Pass] = {
        _ON_NESTED[0]: lambda model: unfuse(model).model,
        _ON_NESTED[1]: _fold_constants,
    }
    if reaches_all_layers:
        chosen["making Einsums matrix products"] = einsums_as_products
        chosen["simplifying reshapes"] = simplify_reshapes
    chosen |= {
        "fusing activations and norms": partial(_fused, max_opset=max_opset),
        "folding padding": fold_padding,
        "removing needless masks": drop_needless_masking,
        "making weights matrices": weights_as_matrices,
        "folding factors and shifts": _fold_affine,
    }
    if integer_operators is not None:
        keep = {*integer_operators} - {"MatMul", "Pow"}
        chosen["spelling out composite operators"] = partial(spell_out, keep=keep)
        chosen["making tables operands"] = tables_as_operands
        chosen["bounding masks"] = bound_masks
    if rearranges_channels:
        chosen["removing channel shuffles"] = remove_shuffles
        chosen["widening depthwise layers"] = widen_depthwise
    return chosen


def simplified(
    model: ir.Model,
    max_opset: int,
    keep: Iterable[str] = (),
    rearranges_channels: bool = False,
    integer_operators: Collection[str] | None = None,
    only: str | None = None,
    reaches_all_layers: bool = True,
) -> ir.Model:
    """Return a cleaned-up copy. A fused node keeps the name of its main part.

    The tensors in `keep` hold the same values under the same names afterwards. With
    `rearranges_channels`, others may get more channels or another order, as suits onnxruntime.
    With `integer_operators`, the composite operators that are not among them are spelled out.
    `only` names the one pass to run. Without `reaches_all_layers`, the graph is the one that the
    plans of earlier releases were made for.
    """
    model, output_count = model.clone(), len(model.graph.outputs)
    expose(model, keep)
    if only:
        infer_shapes(model)
    is_stale = False
    chosen = passes_for(max_opset, rearranges_channels, integer_operators, reaches_all_layers)
    for name, run in chosen.items():
        if reaches_all_layers and name not in _ON_NESTED:  # so that it sees into bodies
            model = flattened(model)
        result = run(model) if only in (None, name) else None
        if isinstance(result, ir.Model):
            model = result
        is_stale = is_stale or result is True
    if is_stale:
        passes.RemoveUnusedNodesPass()(model)
        infer_shapes(model)
    del model.graph.outputs[output_count:]
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    return nested(model)


def _fold_constants(model: ir.Model) -> None:
    fold_constants(model)
    infer_shapes(model)


def _fused(model: ir.Model, max_opset: int) -> ir.Model:
    model = with_fusions(model, max_opset)
    infer_shapes(model)
    return model


def _fold_affine(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)  # an unused reader would keep a layer from folding
    fold_affine(model)
