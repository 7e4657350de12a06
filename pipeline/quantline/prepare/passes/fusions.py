"""Replaces spelled-out operators with the standard ones, raising the opset only if that pays."""

import logging
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.errors import QuantlineError
from quantline.graph.editing import Builder, is_op
from quantline.graph.standardize import opset_of, with_opset
from quantline.prepare.passes import activations
from quantline.prepare.passes.layer_norm import match_layer_norm
from quantline.prepare.passes.matching import Match

_LOG = logging.getLogger(__name__)
Matcher = Callable[[ir.Node], Match | None]

# Each with the opset that its operator needs.
_FUSIONS: list[tuple[Matcher, int]] = [
    (activations.match_times_one, 1),
    (activations.match_hard_swish, 14),
    (activations.match_hard_sigmoid, 6),
    (match_layer_norm, 17),
    (activations.match_gelu, 20),
]


def with_fusions(model: ir.Model, max_opset: int) -> ir.Model:
    useful = {opset for matcher, opset in _FUSIONS if any(_match(matcher, n) for n in model.graph)}
    for opset in sorted((opset for opset in useful if opset <= max_opset), reverse=True):
        try:
            model = with_opset(model, opset)
            break
        except QuantlineError as error:
            _LOG.info("Some fusions are left out: %s", error)
    builder = Builder(model)
    for matcher, opset in _FUSIONS:
        # From the end, so that a match takes in all the factors behind it.
        for node in list(reversed(model.graph)) if opset <= opset_of(model) else ():
            if match := _match(matcher, node):
                match.apply(builder)
        model.graph.sort()
        passes.IdentityEliminationPass()(model)
    return model


def _match(matcher: Matcher, node: ir.Node) -> Match | None:
    match = matcher(node) if node.graph is not None and is_op(node, "Mul", "Div") else None
    return match if match and match.is_self_contained else None
