"""What every converter does around its own change: load, check, measure and write."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from quantline.data.random import trial_samples
from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.export.float_functions import PAIR_NAMES
from quantline.export.stamp import stamp
from quantline.files import naming_paths, printable, shown
from quantline.graph.editing import name_of
from quantline.graph.interface import declared_inputs
from quantline.graph.io import (
    data_file,
    load_attribute_tensors,
    load_model,
    model_bytes,
    open_model,
    serialize,
    staged_model,
    weight_files,
)
from quantline.graph.standardize import inline_functions
from quantline.io_quant import STAMP_KEY
from quantline.memory import within_memory
from quantline.metrics.outputs import is_numeric
from quantline.metrics.slices import OutputError
from quantline.runtime.registry import get_runtime
from quantline.signature import Array, Detached, Feed, Outputs, Shapes

PathLike = str | os.PathLike[str]
_INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_MAX_PROBED_BYTES = 2**30  # all tensors of a run are held at once


@dataclass(frozen=True)
class Drift:
    """How far one output moved, on random inputs."""

    output: str
    cosine: float
    sqnr_db: float
    finite: bool


@dataclass(frozen=True)
class Converted:
    path: Path
    changes: tuple[str, ...]
    drift: tuple[Drift, ...]  # empty if it could not be measured; a note says why
    notes: tuple[str, ...]


def run_converted(model: Path | bytes | Detached, feed: Feed) -> Outputs:
    return get_runtime().open(model, "the converted model").run(feed)


@dataclass
class Change:
    """What a converter did. `model` may be the one that it was given, changed in place."""

    model: ir.Model
    changes: list[str]
    notes: list[str] = field(default_factory=list)
    # For the comparison, where the interface changed: to the new inputs, and from the new outputs.
    to_input: Callable[[str, Array], Array] = lambda name, array: array
    from_output: Callable[[str, Array], Array] = lambda name, array: array
    run: Callable[[Path, Feed], Outputs] = run_converted  # another, if onnxruntime cannot


@naming_paths()
@within_memory()
def convert_file(
    source: PathLike,
    output: PathLike,
    change: Callable[[ir.Model], Change],
    save_as_external_data: bool,
    shapes: Shapes | None,
) -> Converted:
    """Load a model, apply `change`, compare the outputs, and write the result.

    `change` gets the model with its functions inlined, and may raise `QuantlineError`.
    """
    source, output = Path(source), Path(output)
    model = open_model(source)
    require_apart(source, output)
    is_external = save_as_external_data or bool(weight_files(source))
    expected, notes = _reference(model, source, shapes or {})
    inlined = _inline(model)
    load_attribute_tensors(model)
    done = change(model)
    if STAMP_KEY in done.model.metadata_props:
        stamp(done.model)
    with staged_model(done.model, output, is_external) as staged:
        _require_valid(staged, source)
        drift = _drift(staged, done, *expected) if expected else []
    return Converted(output, (*inlined, *done.changes), tuple(drift), (*done.notes, *notes))


@naming_paths()
def require_apart(source: Path, output: Path) -> None:
    """Refuse an output that would replace `source`."""
    if os.path.isdir(output):  # noqa: PTH112 (never raises)
        raise QuantlineError(f"{shown(output)} is a folder. Give the name of the model to write.")
    own_files = {path.resolve() for path in (source, *weight_files(source))}
    if own_files & {output.resolve(), data_file(output).resolve()}:
        raise QuantlineError(f"{shown(output)} would replace the input. Choose another output.")


def random_peaks(source: Path, shapes: Shapes) -> dict[str, float]:
    """Return each float32 tensor's finite absmax on a random input, if the model can be run."""
    reference, _ = _reference(open_model(source), source, shapes)
    if reference is None or model_bytes(source) > _MAX_PROBED_BYTES:
        return {}
    model = load_model(source)
    names = [name_of(value) for node in model.graph for value in node.outputs if value.name]
    session = get_runtime().open(serialize(model, names), shown(source), optimize=False)
    return {
        name: float(np.abs(array[np.isfinite(array)]).max(initial=0))
        for name, array in session.run(reference[0]).items()
        if isinstance(array, np.ndarray) and array.dtype == np.float32
    }


def _inline(model: ir.Model) -> list[str]:
    if any(function.domain in PAIR_NAMES for function in model.functions.values()):
        return []  # these stand for a vendor's operators, which must keep their names
    count = len(model.functions)
    inline_functions(model)
    return [f"Inlined {count} local function(s)."] * bool(count)


def _reference(
    model: ir.Model, source: Path, shapes: Shapes
) -> tuple[tuple[Feed, Outputs] | None, list[str]]:
    """Return a random input that the model takes, with its outputs; or else why there is none."""
    try:
        specs = declared_inputs(model, source)
        session = get_runtime().open(source, shown(source))
    except QuantlineError as error:
        return None, [f"The outputs were not compared. {error}"]
    if unknown := shapes.keys() - {spec.name for spec in specs}:
        listed = ", ".join(spec.name for spec in specs)
        raise QuantlineError(f"The model has no input {min(unknown)!r}. It has: {listed}.")
    for sample in trial_samples(specs, shapes):
        feed = sample.feed()
        try:
            return (feed, session.run(feed)), []
        except RuntimeRefusal:
            continue
    return None, [
        "The outputs were not compared, as the model refused a random input. Set its shape with -m."
    ]


def _checkable(path: Path) -> Path | bytes:
    """onnx takes no path that is not UTF-8."""
    return path if printable(str(path)) == str(path) else serialize(load_model(path))


def _require_valid(staged: Path, source: Path) -> None:
    try:
        onnx.checker.check_model(_checkable(staged), full_check=True)
    except _INVALID as error:
        try:
            onnx.checker.check_model(_checkable(source), full_check=True)
        except _INVALID as own:
            raise QuantlineError(
                f"{shown(source)} is not valid ONNX, so neither is the result: "
                f"{' '.join(str(own).split())} Export it again."
            ) from error
        raise  # the input was valid, so the fault is ours


def _drift(staged: Path, done: Change, feed: Feed, expected: Outputs) -> list[Drift]:
    types = {value.name: value.dtype.numpy() for value in done.model.graph.inputs if value.dtype}
    fed = {name: done.to_input(name, array).astype(types[name]) for name, array in feed.items()}
    actual = done.run(staged, fed)
    drift = []
    for name, reference in expected.items():
        if is_numeric(reference):
            error, result = OutputError(name), done.from_output(name, actual[name])
            error.add(reference, result)
            worst = error.worst()
            finite = bool(np.isfinite(result).all())
            drift.append(Drift(worst.label, worst.energy.cosine, worst.energy.sqnr_db, finite))
    return drift
