"""Converts a generated graph, and judges the result without trusting its report."""

import json
import re
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import quantline
from generated.draft import Array, graphs_of, open_session
from generated.graph import Generated, generate
from quantline.config.load import load_config
from quantline.graph.layers import find_layers
from quantline.progress import Progress
from quantline.targets.conformance import violations
from quantline.targets.schema import built_in_targets, load_target
from quantline.verify.verdict import judge
from quantline.workflow.runner import Run, new_run

# Every pair of target and effort; `arm` at default effort more often, as it has an aim of its own.
SETTINGS = [(target, effort) for effort in ("fast", "default") for target in built_in_targets()]
SETTINGS += [("arm", "default")] * 3
SAMPLES = 48
FRESH_SEEDS = range(1000, 1032)
# A verdict is silently wrong if an output is this far below the verdict's floor on fresh samples.
FLOORS_DB = {"good": 20.0, "degraded": 10.0}
MARGIN_DB = 6.0
# Some targets have no form of these at all. That is no fault if the user is told.
_LACKING = "(If|Loop|Scan|LSTM|GRU|RNN|Einsum)"


@dataclass
class Outcome:
    seed: int
    target: str
    effort: str
    verdict: str = "none"
    fault: str | None = None
    detail: str = ""
    is_foretold: bool = False
    fresh_db: float | None = None
    float_weights: list[str] = field(default_factory=list)  # layers that kept wider weights


class Fault(Exception):
    """Its arguments are the kind of fault and the detail."""


def run_trial(
    seed: int, folder: Path, setting: tuple[str, str] | None = None, stepwise: bool = False
) -> Outcome:
    outcome = Outcome(seed, *(setting or SETTINGS[seed % len(SETTINGS)]))
    try:
        case = generate(seed, stepwise)
        onnx.checker.check_model(case.model, full_check=True)
        _judge(case, folder, outcome)
    except Fault as fault:
        outcome.fault, outcome.detail = fault.args
    except quantline.QuantlineError as error:
        is_expected = load_target(outcome.target).integer_only and "output_nodes" in str(error)
        is_expected |= bool(re.search(rf"\({_LACKING}\) cannot be written to a .tfl", str(error)))
        outcome.fault, outcome.detail = None if is_expected else "refused", str(error)
        outcome.verdict = "refused"
    except Exception:
        outcome.fault, outcome.detail = "crash", traceback.format_exc(limit=-4)
    return outcome


def _judge(case: Generated, folder: Path, outcome: Outcome) -> None:
    target = load_target(outcome.target)
    vary_sizes = not target.static_graph
    config = write_project(case, folder, outcome, vary_sizes)
    run = convert(config)
    judgement = judge(run.measured, None, run.request.config, False, run.prepared.is_random)
    outcome.verdict = judgement.verdict
    try:
        onnx.checker.check_model(run.files.quantized, full_check=True)
        written = open_session(str(run.files.quantized))
    except Exception as error:
        raise Fault("invalid", str(error)) from error
    model = ir.load(run.files.quantized)
    broken = violations(model, target.but(prefers_integers=False))
    if outcome.verdict != "good":
        broken = [text for text in broken if not re.search(rf"has no {_LACKING}\.$", text)]
    if broken:
        raise Fault("violates its target", " ".join(broken))
    # Some operators have no integer form on `qnn`. That is no fault if the verdict tells of it.
    if outcome.verdict == "good" and (in_float := violations(model, target)):
        raise Fault("silently in float", " ".join(in_float))
    names = [value.name for value in case.model.graph.output]
    if [value.name for value in written.get_outputs()] != names:
        raise Fault("invalid", "the outputs were renamed")
    if skipped := [warning for warning in run.warnings if "clean-up failed" in warning]:
        raise Fault("clean-up dropped", skipped[0])
    layers = find_layers(run.prepared.model)
    outcome.float_weights = [
        node.name
        for node in run.measured.nodes
        if node.precision == "float32" and node.name in layers
    ]
    feeds = [case.feed(seed, vary_sizes) for seed in FRESH_SEEDS]
    original = open_session(unnamed(case.model))
    expected, actual = ([s.run(names, feed) for feed in feeds] for s in (original, written))
    outcome.fresh_db = min(
        sqnr_of([e[index] for e in expected], [a[index] for a in actual])
        for index in range(len(names))
    )
    if outcome.fresh_db < FLOORS_DB.get(outcome.verdict, -np.inf) - MARGIN_DB:
        outcome.detail = f"{outcome.verdict}, but {outcome.fresh_db:.1f} dB"
        # No figure can show what only other samples would do, but a warning can foretell it.
        outcome.is_foretold = any("large row(s) of the table" in text for text in run.warnings)
        if not outcome.is_foretold:
            raise Fault("silently wrong", outcome.detail)


def convert(config: Path, last: str = "verify") -> Run:
    """Up to the measurements: compiling and drawing the report would only cost time."""
    with new_run(*load_config(config), Progress()) as run:
        run.until(last)
    return run


def write_project(case: Generated, folder: Path, outcome: Outcome, vary_sizes: bool) -> Path:
    folders = [f"input{index}" for index in range(len(case.inputs))]
    for name in folders:
        (folder / name).mkdir(parents=True)
    for seed in range(SAMPLES):
        for name, array in zip(folders, case.feed(seed, vary_sizes).values(), strict=True):
            np.save(folder / name / f"{seed}.npy", array)
    onnx.save(case.model, folder / "model.onnx")
    keys = {"onnx_model": "model.onnx", "cal_data_dir": folders}
    config = folder / "config.yaml"
    config.write_text(json.dumps(keys | {"target": outcome.target, "effort": outcome.effort}))
    return config


def unnamed(model: onnx.ModelProto) -> bytes:
    """onnxruntime refuses repeated node names."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for graph in graphs_of(copy.graph):
        for node in graph.node:
            node.name = ""
    return copy.SerializeToString()


def sqnr_of(expected: list[Array], actual: list[Array]) -> float:
    if [e.shape for e in expected] != [a.shape for a in actual]:
        raise Fault("invalid", "an output changed its shape")
    signal, other = (
        np.concatenate([a.ravel() for a in x], dtype=float) for x in (expected, actual)
    )
    noise = np.sum((signal - other) ** 2)
    if not np.isfinite(noise):
        return -np.inf
    return float(10 * np.log10(np.sum(signal**2) / noise)) if noise else np.inf
