"""Converts a generated graph for `tflite`, and compares the file with the QDQ model."""

import json
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import quantline
from generated.draft import open_session
from generated.graph import generate
from generated.trial import Fault, Outcome, convert, sqnr_of, unnamed, write_project
from quantline.api.compiling import compile_model
from quantline.runtime.litert import TfliteSession

FRESH_SEEDS = range(1000, 1016)
MARGIN_DB, PLENTY_DB = 3.0, 40.0


@dataclass
class TfliteOutcome:
    seed: int
    refusal: str | None = None
    fault: str | None = None
    detail: str = ""
    float_nodes: int = 0


def run_tflite_trial(seed: int, folder: Path, integer_only: bool = False) -> TfliteOutcome:
    outcome = TfliteOutcome(seed)
    try:
        _judge(seed, folder, integer_only, outcome)
    except Fault as fault:
        outcome.fault, outcome.detail = fault.args
    except quantline.QuantlineError as error:
        if "output_nodes" in str(error):
            outcome.refusal = str(error)
        else:
            outcome.fault, outcome.detail = "does not run", str(error)
    except Exception:
        outcome.fault, outcome.detail = "crash", traceback.format_exc(limit=-4)
    return outcome


def _judge(seed: int, folder: Path, integer_only: bool, outcome: TfliteOutcome) -> None:
    case, effort = generate(seed), ("fast", "default")[seed % 2]
    config = write_project(case, folder, Outcome(seed, "tflite", effort), vary_sizes=False)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"integer_only": integer_only}))
    model = convert(config, "quantize").files.quantized
    feeds = [case.feed(seed, False) for seed in FRESH_SEEDS]
    shapes = {name: array.shape for name, array in feeds[0].items()}
    compiled = compile_model(model, "tflite", folder / "compiled", shapes=shapes)
    outcome.float_nodes = len(compiled.tflite.float_nodes)
    if integer_only and outcome.float_nodes:
        raise Fault("not all integer", ", ".join(compiled.tflite.float_nodes))
    names = [value.name for value in case.model.graph.output]
    original, written = open_session(unnamed(case.model)), open_session(str(model))
    expected, in_onnx = ([s.run(names, feed) for feed in feeds] for s in (original, written))
    for uses_xnnpack in (True, False):
        session = TfliteSession(compiled.path / "model.tflite", uses_xnnpack)
        if (session.input_names, session.output_names) != (list(shapes), names):
            raise Fault("invalid", "the inputs or outputs were renamed")
        in_litert = [list(session.run(feed).values()) for feed in feeds]
        for index, name in enumerate(names):
            truth, qdq, own = ([one[index] for one in x] for x in (expected, in_onnx, in_litert))
            qdq_db, own_db = sqnr_of(truth, qdq), sqnr_of(truth, own)
            if own_db < np.minimum(qdq_db - MARGIN_DB, PLENTY_DB):
                kernels = "with" if uses_xnnpack else "without"
                detail = f"{name}: {own_db:.1f} dB {kernels} XNNPACK; {qdq_db:.1f} dB as ONNX"
                raise Fault("less accurate", detail)
