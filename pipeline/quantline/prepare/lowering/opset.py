"""Rewrites a model for an older opset, without changing what it computes."""

import onnx
import onnx_ir as ir
from onnx.inliner import inline_selected_functions
from onnx_ir.passes import common as passes

from quantline.errors import QuantlineError
from quantline.graph.editing import Builder, name_of
from quantline.graph.large import put_back, without_weights
from quantline.graph.operands import FLOAT, formal_at, schema_of
from quantline.graph.standardize import infer_shapes, opset_of, standardize
from quantline.graph.versions import declare_least
from quantline.prepare.lowering.formulas import ARITHMETIC, FORMULAS
from quantline.prepare.lowering.older_forms import OLDER_FORMS, NoOlderForm
from quantline.prepare.passes.constants import fold_constants
from quantline.prepare.passes.formula import Formula

# They concern only types that older opsets lack.
_WITHOUT_EFFECT = ("round_mode", "saturate")


class CannotLower(QuantlineError):
    """A node has no form at the older opset."""


def lowered(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy of any model at `opset` or below, with the lowest IR version that allows."""
    model = model.clone()
    if opset_of(model) > opset:
        infer_shapes(model)
        model = _with_definitions(model, opset)
    lower(model, opset)
    return model


def lower(model: ir.Model, opset: int) -> None:
    """Do the same in place, for a model whose shapes are inferred."""
    if (old := opset_of(model)) > opset:
        builder = Builder(model)
        for node in [node for node in model.graph.all_nodes() if node.domain == ""]:
            assert node.graph is not None
            label = f"{node.name} ({node.op_type})"
            try:
                _lower_node(Formula(builder.within(node.graph), node, opset), old)
            except NoOlderForm as error:
                message = f"the node {label} cannot be written at opset {opset}: {error}."
                raise CannotLower(message) from error
        model.opset_imports[""] = opset
        model.graph.sort()
        passes.RemoveUnusedNodesPass()(model)
    declare_least(model)


def _lower_node(f: Formula, old: int) -> None:
    node = f.node
    given, wanted = schema_of(node, old), schema_of(node, f.opset)
    if given is None or (wanted and wanted.since_version == given.since_version):
        return
    if _is_missing(node, f.opset):
        _spell_out(f)
        return
    for changed_in, undo in OLDER_FORMS.get(node.op_type, {}).items():
        if f.opset < changed_in <= old and node.graph is not None and node.op_type == given.name:
            undo(f)
    if node.graph is not None and (wanted := schema_of(node, f.opset)):
        _require_form(node, given, wanted)


def _is_missing(node: ir.Node, opset: int) -> bool:
    schema = schema_of(node, opset)
    return node.domain == "" and (schema is None or schema.deprecated)


def _spell_out(f: Formula) -> None:
    node, formula = f.node, FORMULAS.get(f.node.op_type)
    if formula is None or any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
        raise NoOlderForm("that opset has no such operator")
    dtype = (f.x and f.x.dtype) or node.outputs[0].dtype or FLOAT
    is_cast = dtype != FLOAT and node.op_type in ARITHMETIC  # squares would overflow float16
    for position, value in enumerate(node.inputs) if is_cast else ():
        node.replace_input_with(position, value and f("Cast", value, to=FLOAT))
    f.x = node.inputs[0]
    if (result := formula(f)) is None:
        raise NoOlderForm("the rank or the type of its input is unknown")
    f.replace_node(f("Cast", result, to=dtype) if is_cast else result)


def _require_form(node: ir.Node, given: onnx.defs.OpSchema, wanted: onnx.defs.OpSchema) -> None:
    """Drop the newer attributes that have their default values. Raise for what else is new."""
    for name in [name for name in node.attributes if name not in wanted.attributes]:
        default, value = given.attributes[name].default_value, node.attributes.pop(name).value
        is_default = default.name and ir.serde.deserialize_attribute(default).value == value
        if not (is_default or name in _WITHOUT_EFFECT):
            raise NoOlderForm(f"that opset has no {name} = {value}")
    for values, formal, most in (
        (node.inputs, wanted.inputs, wanted.max_input),
        (node.outputs, wanted.outputs, wanted.max_output),
    ):
        for position, value in ((p, v) for p, v in enumerate(values) if name_of(v)):
            if position >= most:
                raise NoOlderForm(f"that opset has no place for {name_of(value)}")
            if value and isinstance(value.type, ir.TensorType):
                kind = value.type.dtype.name.lower()
                if f"tensor({kind})" not in formal_at(formal, position).types:
                    raise NoOlderForm(f"it does not take {kind} there")


def _with_definitions(model: ir.Model, opset: int) -> ir.Model:
    """Replace the other operators that `opset` lacks, such as Attention, by ONNX's definitions."""
    nodes = [n for n in model.graph.all_nodes() if _is_missing(n, opset)]
    defined = [
        ("", schema.name)
        for node in nodes
        if node.op_type not in FORMULAS and (schema := schema_of(node, opset_of(model)))
        if schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    ]
    if not defined:
        return model
    with without_weights(model) as weights:
        proto = inline_selected_functions(ir.to_proto(model), defined, inline_schema_functions=True)
    model = ir.from_proto(proto)
    put_back(model, weights)
    standardize(model)
    fold_constants(model)
    infer_shapes(model)
    return model
