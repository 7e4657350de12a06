"""The steps that the converters between float formats share."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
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
from quantline.signature import Feed, Outputs, Shapes
from quantline.tools._converter import Change, Converted, PathLike, convert_file, run_converted

FLOAT16 = ir.DataType.FLOAT16
_LOG = logging.getLogger(__name__)
_TYPES = {"fp32": FLOAT, "fp16": FLOAT16}
_FORMS = {form: form for form in get_args(Form) if form != "stored"}
_CAST_OPSET, _KERNEL_OPSET = 13, 22  # the first where Cast, and where Conv, take bfloat16


def convert_to_bfloat16(
    input: PathLike, output: PathLike, source: str, form: str, external: bool, shapes: Shapes | None
) -> Converted:
    known = [*_FORMS, "bf16"]
    if form.lower() not in known:
        raise QuantlineError(
            f"There is no format {form!r}.{did_you_mean(form, known)} Use {', '.join(known)}."
        )
    change = partial(_to_bfloat16, source=source, form=form.lower())
    return convert_file(input, output, change, external, shapes)


def convert_to_bfp16(
    input: PathLike, output: PathLike, source: str, external: bool, shapes: Shapes | None
) -> Converted:
    return convert_file(input, output, partial(_to_bfp16, source=source), external, shapes)


def require_format(model: ir.Model, source: str, goal: str) -> None:
    """Standardize the model, and refuse it unless it is in `source`: fp32 or fp16."""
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
    own = "fp16" if FLOAT16 in found else "fp32" if found else None
    if own != source or _TYPES[source] not in found:
        has_tool = own and own != goal
        remedy = f"Use convert_{own}_to_{goal}." if has_tool else "There is nothing to convert."
        raise QuantlineError(f"The model is {own or 'not float'}, not {source}. {remedy}")


def _to_bfloat16(model: ir.Model, source: str, form: str) -> Change:
    opset = _KERNEL_OPSET if form == "bf16" else _CAST_OPSET
    model, changes = _as_float32(model, source, "bf16", opset, clean=form != "bf16")
    if form == "bf16":
        done = retype(model, FLOAT, BFLOAT16, size_arithmetic(model))
        note = (
            "onnxruntime has no CPU kernels for most bfloat16 operators, so the outputs were "
            "compared with the written weights in float32 and every tensor rounded to bfloat16."
        )
        changes += retyped_lines(done, "bfloat16", "float32", {})
        return Change(model, changes, [note], run=_simulated)
    _, count = round_to_bfloat16(model, _FORMS[form])
    return Change(model, [*changes, f"Rounded {count} tensor(s) to bfloat16, as {form}."])


def _to_bfp16(model: ir.Model, source: str) -> Change:
    model, changes = _as_float32(model, source, "bfp16", BFP_OPSET, clean=True)
    _, count = round_to_blocks(model)
    if not count:
        raise QuantlineError("The model has no layer, arithmetic or activation to round.")
    changes.append(f"Rounded {count} tensor(s) to BFP16. The file does not shrink.")
    return Change(model, changes)


def retyped_lines(done: Retyped, new: str, old: str, reasons: Mapping[ir.Node, str]) -> list[str]:
    lines = [
        f"{len(done.changed)} node(s), {done.constants} constant(s) to {new}; {done.casts} Cast(s)."
    ]
    usual = f"they work on sizes, or have no {new} form"
    groups = Counter(reasons.get(node, usual) for node in done.kept)
    first = {reasons.get(node, usual): node.name for node in reversed(done.kept)}
    return lines + [
        f"{count} node(s) stay {old}, first {first[why]}: {why}." for why, count in groups.items()
    ]


def _as_float32(
    model: ir.Model, source: str, goal: str, opset: int, clean: bool
) -> tuple[ir.Model, list[str]]:
    require_format(model, source, goal)
    changes = []
    if source == "fp16":
        retype(model, FLOAT16, FLOAT)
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


def _simulated(path: Path, feed: Feed) -> Outputs:
    model = load_model(path)
    retype(model, BFLOAT16, FLOAT)
    round_to_bfloat16(model, "with_cast")
    return run_converted(serialize(model), feed)
