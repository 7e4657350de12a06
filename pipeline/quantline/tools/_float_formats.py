"""The steps that the converters between float formats share."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import get_args

import onnx_ir as ir

from quantline.errors import QuantlineError, did_you_mean
from quantline.export.float_functions import BFP_OPSET, PAIR_NAMES
from quantline.export.float_simulation import BFLOAT16, Form, round_to_bfloat16, round_to_blocks
from quantline.graph.interface import quantized_node
from quantline.graph.io import load_model, serialize
from quantline.graph.operands import FLOAT, float_types, size_arithmetic
from quantline.graph.retype import Retyped, retype
from quantline.graph.standardize import opset_of, standardize, with_opset
from quantline.prepare.simplify import simplified
from quantline.runtime.registry import get_runtime
from quantline.signature import Array, Feed
from quantline.tools._converter import Change

FLOAT16 = ir.DataType.FLOAT16
_LOG = logging.getLogger(__name__)
_SHORT = {FLOAT: "fp32", FLOAT16: "fp16", BFLOAT16: "bf16"}
_FORMS = {form: form for form in get_args(Form) if form != "stored"}
_CAST_OPSET, _KERNEL_OPSET = 13, 22  # the first where Cast, and where Conv, take bfloat16


def require_kind(model: ir.Model, dtype: ir.DataType, goal: str) -> None:
    """Also standardizes the model."""
    if node := quantized_node(model):
        raise QuantlineError(
            f"The model is quantized: it has a {node.op_type} node. Give the float model."
        )
    is_converted = any(domain in PAIR_NAMES for domain in model.opset_imports) or any(
        node.op_type == "Cast" and node.attributes.get_int("to") == BFLOAT16
        for node in model.graph.all_nodes()
    )
    standardize(model)
    found = float_types(model)
    if is_converted or found == {BFLOAT16}:
        raise QuantlineError(
            "The model is in bfloat16 or BFP16 already. Give the one that it was made from."
        )
    if dtype not in found or (dtype == FLOAT and FLOAT16 in found):
        own = _SHORT[FLOAT16 if FLOAT16 in found else FLOAT] if found else None
        remedy = (
            f"Use convert_{own}_to_{goal}."
            if own and own != goal
            else "There is nothing to convert."
        )
        raise QuantlineError(f"The model is {own or 'not float'}, not {_SHORT[dtype]}. {remedy}")


def to_bfloat16(model: ir.Model, source: ir.DataType, form: str) -> Change:
    model, changes = _as_float32(
        model, source, "bf16", _KERNEL_OPSET if form == "bf16" else _CAST_OPSET, form != "bf16"
    )
    if form == "bf16":
        done = retype(model, FLOAT, BFLOAT16, size_arithmetic(model))
        note = (
            "onnxruntime has no CPU kernels for most bfloat16 operators, so the outputs were "
            "compared with the written weights in float32 and every tensor rounded to bfloat16."
        )
        return Change(
            model, changes + retyped_lines(done, "bfloat16", "float32"), [note], run=_simulated
        )
    _, count = round_to_bfloat16(model, _FORMS[form])
    return Change(model, [*changes, f"Rounded {count} tensor(s) to bfloat16, as {form}."])


def check_form(form: str) -> str:
    known = [*_FORMS, "bf16"]
    if form.lower() not in known:
        raise QuantlineError(
            f"There is no format {form!r}.{did_you_mean(form, known)} Use {', '.join(known)}."
        )
    return form.lower()


def to_blocks(model: ir.Model, source: ir.DataType) -> Change:
    model, changes = _as_float32(model, source, "bfp16", BFP_OPSET, clean=True)
    _, count = round_to_blocks(model)
    if not count:
        raise QuantlineError("The model has no layer, arithmetic or activation to round.")
    return Change(
        model, [*changes, f"Rounded {count} tensor(s) to BFP16. The file does not shrink."]
    )


def retyped_lines(
    done: Retyped, new: str, old: str, reasons: Mapping[ir.Node, str] | None = None
) -> list[str]:
    lines = [
        f"{len(done.changed)} node(s), {done.constants} constant(s) to {new}; {done.casts} Cast(s)."
    ]
    usual = f"they work on sizes, or have no {new} form"
    groups = Counter((reasons or {}).get(node, usual) for node in done.kept)
    first = {(reasons or {}).get(node, usual): node.name for node in reversed(done.kept)}
    return lines + [
        f"{count} node(s) stay {old}, first {first[why]}: {why}." for why, count in groups.items()
    ]


def _as_float32(
    model: ir.Model, source: ir.DataType, goal: str, opset: int, clean: bool
) -> tuple[ir.Model, list[str]]:
    require_kind(model, source, goal)
    changes = []
    if source != FLOAT:
        retype(model, source, FLOAT)
        changes.append("Widened to float32 first. The inputs and outputs stay float16.")
    if opset_of(model) < opset:
        changes.append(f"Raised the opset from {opset_of(model)} to {opset}.")
        model = with_opset(model, opset)
    if clean:
        count = len(model.graph)
        try:
            model = simplified(model, opset_of(model))
        except Exception:  # the conversion is right without it
            _LOG.debug("Clean-up failed", exc_info=True)
        if len(model.graph) != count:
            changes.append(
                f"Folded constants and batch norms: {count} nodes to {len(model.graph)}."
            )
    return model, changes


def _simulated(path: Path, feed: Feed) -> dict[str, Array]:
    model = load_model(path)
    retype(model, BFLOAT16, FLOAT)
    round_to_bfloat16(model, "with_cast")
    return get_runtime().open(serialize(model), "the converted model").run(feed)
