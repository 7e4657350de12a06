"""Replaces each fused node that has a rule, and says why any other stays."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.editing import Builder, name_of, take_over
from quantline.graph.operands import FLOAT
from quantline.graph.standardize import infer_shapes, opset_of, with_opset
from quantline.prepare.unfusing import attention, layers, norms
from quantline.prepare.unfusing.parts import NoStandardForm, Parts, Results, UnknownShape

_OWN = "com.microsoft"
_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_LAYER_NORM_OPSET = 17  # below it, the operator of that name is onnxruntime's own
_ERF_OPSET, _RANGE_OPSET = 9, 11


class _Rule(NamedTuple):
    spell: Callable[[Parts], Results]
    inputs: int
    attributes: str  # those that it accounts for
    opset: int = 1


_WINDOW = "auto_pad dilations group kernel_shape pads strides"
_GEMM = "alpha beta transA transB activation activation_alpha activation_beta activation_gamma"
_SCORES = "num_heads scale unidirectional mask_filter_value"
_PROJECTIONS = "qkv_hidden_sizes do_rotary rotary_embedding_dim past_present_share_buffer"
_ROTATION = "interleaved is_packed_batching num_heads rotary_embedding_dim scale"
_RULES = {
    "Attention": _Rule(attention.attention, 6, f"{_SCORES} {_PROJECTIONS}", _RANGE_OPSET),
    "BiasGelu": _Rule(layers.exact_gelu, 2, "", _ERF_OPSET),
    "EmbedLayerNormalization": _Rule(
        norms.embed_layer_norm, 9, "epsilon mask_index_type", _RANGE_OPSET
    ),
    "FastGelu": _Rule(layers.fast_gelu, 2, ""),
    "FusedConv": _Rule(layers.conv, 4, f"{_WINDOW} activation activation_params"),
    "FusedGemm": _Rule(layers.gemm, 3, _GEMM),
    "FusedMatMul": _Rule(layers.matmul, 2, "alpha transA transB transBatchA transBatchB"),
    "Gelu": _Rule(layers.exact_gelu, 1, "", _ERF_OPSET),
    "LayerNormalization": _Rule(norms.layer_norm, 3, "axis epsilon stash_type"),
    "MultiHeadAttention": _Rule(attention.multi_head_attention, 10, _SCORES, _RANGE_OPSET),
    "QuickGelu": _Rule(layers.quick_gelu, 1, "alpha"),
    "RotaryEmbedding": _Rule(attention.rotary_embedding, 4, _ROTATION, _RANGE_OPSET),
    "SimplifiedLayerNormalization": _Rule(norms.rms_norm, 2, "axis epsilon stash_type"),
    "SkipLayerNormalization": _Rule(norms.skip_layer_norm, 5, "epsilon"),
    "SkipSimplifiedLayerNormalization": _Rule(norms.skip_rms_norm, 4, "epsilon"),
    "TransposeMatMul": _Rule(layers.matmul, 2, "alpha transA transB"),
}


@dataclass(frozen=True)
class Unfused:
    model: ir.Model
    wholes: dict[str, str]  # for each new node, the name of the fused one
    warnings: list[str]


def require_plain_layout(model: ir.Model, path: Path) -> None:
    """The file does not say how wide the blocks of channels are, so they cannot be undone."""
    for node in model.graph.all_nodes():
        if node.domain in _LAYOUT_DOMAINS or (
            node.domain == _OWN and node.op_type.startswith("Nhwc")
        ):
            raise QuantlineError(
                f"{shown(path)} was saved by onnxruntime with its tensors laid out for one kind of "
                f"processor: it has the operator {node.domain}:{node.op_type}. Give the model from "
                "before that, or save that one with graph_optimization_level = "
                "ORT_ENABLE_EXTENDED in place of ORT_ENABLE_ALL, which is the default."
            )


def unfuse(model: ir.Model) -> Unfused:
    """Rewrite a standardized model. It is changed in place, unless its opset has to rise."""
    if not _fused_nodes(model):
        return Unfused(model, {}, [])
    wholes: dict[str, str] = {}
    stays = _rewrite(model, wholes)
    needed = max((_RULES[n.op_type].opset for n in stays if n.op_type in _RULES), default=0)
    if needed > opset_of(model):  # only now, as onnx's converter stops at onnxruntime's norms
        model = with_opset(model, needed)
        stays = _rewrite(model, wholes)
    passes.RemoveUnusedOpsetsPass()(model)
    return Unfused(model, wholes, _warnings(stays))


def _fused_nodes(model: ir.Model) -> list[ir.Node]:
    strays = {"SimplifiedLayerNormalization"}
    if opset_of(model) < _LAYER_NORM_OPSET:
        strays.add("LayerNormalization")
    nodes = model.graph.all_nodes()
    return [n for n in nodes if n.domain == _OWN or (not n.domain and n.op_type in strays)]


def _rewrite(model: ir.Model, wholes: dict[str, str]) -> dict[ir.Node, NoStandardForm]:
    """Go round until no more shapes become known, and return the nodes that stay."""
    model.opset_imports.setdefault("", _LAYER_NORM_OPSET - 1)
    builder = Builder(model)
    while True:
        infer_shapes(model)
        nodes, stays = _fused_nodes(model), {}
        for node in nodes:
            assert node.graph is not None
            f, before = Parts(builder.within(node.graph), node, opset_of(model)), len(node.graph)
            try:
                _replace(f, _results(f), before, wholes)
            except NoStandardForm as reason:
                stays[node] = reason
        model.graph.sort()
        passes.RemoveUnusedNodesPass()(model)
        if len(stays) == len(nodes) or not any(isinstance(r, UnknownShape) for r in stays.values()):
            return stays


def _results(f: Parts) -> dict[ir.Value, ir.Value]:
    """Add the standard nodes, and return what stands for each output that is read."""
    node, rule = f.node, _RULES.get(f.node.op_type)
    if rule is None:
        raise NoStandardForm("Quantline knows no standard form of it")
    if f.opset < rule.opset:
        raise NoStandardForm(f"its standard form needs opset {rule.opset}")
    if unknown := sorted({*node.attributes} - {*rule.attributes.split()}):
        raise NoStandardForm(f"it has the attribute {unknown[0]}")
    if extra := [value for value in node.inputs[rule.inputs :] if value is not None]:
        raise NoStandardForm(f"it has the further input {extra[0].name}")
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype}
    if any(dtype.is_floating_point() and dtype != FLOAT for dtype in types):
        raise NoStandardForm("it does not compute in float32")
    try:
        given = dict(zip(node.outputs, rule.spell(f), strict=False))
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:  # loading will say more
        raise NoStandardForm("its inputs and attributes do not fit together") from error
    results = {}
    for output in (v for v in node.outputs if v.uses() or v.is_graph_output()):
        if (result := given.get(output)) is None:
            raise NoStandardForm(f"its output {output.name} is used")
        results[output] = result
    return results


def _replace(
    f: Parts, results: dict[ir.Value, ir.Value], node_count: int, wholes: dict[str, str]
) -> None:
    graph, name = f.builder.graph, name_of(f.node)
    parts = [graph[index] for index in range(node_count - len(graph), 0)]
    for old, new in results.items():
        take_over(old, new)
    graph.remove(f.node, safe=True)
    if (main := f.main or results.get(f.node.outputs[0])) and (heir := main.producer()):
        heir.name = name
    wholes.update({name_of(part): name for part in parts if part.name != name})


def _warnings(stays: dict[ir.Node, NoStandardForm]) -> list[str]:
    kinds: dict[tuple[str, str], list[ir.Node]] = {}
    for node, reason in stays.items():
        kinds.setdefault((node.op_type, str(reason)), []).append(node)
    return [
        f"{len(nodes)} {op_type} node(s), the first {nodes[0].name}, stay in float as an operator "
        f"that only onnxruntime has, since {reason}. If an optimizer of onnxruntime wrote this "
        "model, give the one from before that."
        for (op_type, reason), nodes in kinds.items()
    ]
