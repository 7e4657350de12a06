"""Converts a generated graph, and gives the file to the other side's own tool."""

import json
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import quantline
from emulated_gpu import run_emulated
from generated.draft import open_session
from generated.graph import Generated, generate
from generated.trial import Fault, Outcome, convert, sqnr_of, unnamed, write_project
from graphs import run as run_model
from other_side import loose_qnn_nodes, run_in_openvino, tensorrt_errors
from quantline.api.compiling import compile_model
from quantline.errors import RuntimeRefusal
from quantline.signature import sizes_of
from quantline.verify.verdict import judge
from quantline.verify.verifier import worst_db

MARGIN_DB, EXACT_DB = 3.0, 60.0
CHECKS = ("tensorrt", "openvino", "qnn", "bpu", "opset", "llvm", "cuda")


@dataclass
class HandoffOutcome:
    seed: int
    result: str = "taken"  # or "told", if the report or an error says what was not
    fault: str | None = None
    detail: str = ""


def run_handoff_trial(check: str, seed: int, folder: Path) -> HandoffOutcome:
    outcome, case = HandoffOutcome(seed), generate(seed)
    effort = ("fast", "default")[seed % 2]
    targets = {"opset": "arm", "llvm": ("arm", "cpu", "cpu-avx2")[seed % 3]}
    settings = Outcome(seed, targets.get(check, check), effort)
    config = write_project(case, folder, settings, vary_sizes=check in ("openvino", "opset"))
    try:
        if told := _CHECKS[check](case, config, seed):
            outcome.result, outcome.detail = "told", told
    except Fault as fault:
        outcome.fault, outcome.detail = fault.args
    except quantline.QuantlineError as error:
        outcome.result, outcome.detail = "told", str(error)
        outcome.fault = None if check == "opset" and "the node" in str(error) else "refused"
    except Exception:
        outcome.fault, outcome.detail = "crash", traceback.format_exc(limit=-4)
    return outcome


def _tensorrt(case: Generated, config: Path, seed: int) -> str:
    run = convert(config)
    told, errors = " ".join(run.measured.violations), tensorrt_errors(run.files.quantized)
    if unnamed_nodes := [name for name in errors if name not in told]:
        raise Fault("refused in silence", f"{unnamed_nodes[0]}: {errors[unnamed_nodes[0]]}")
    if told and not errors:
        raise Fault("false alarm", told)
    return told


def _openvino(case: Generated, config: Path, seed: int) -> str:
    run = convert(config)
    measured = run.measured
    if not measured.device_check.ran:
        if judge(measured, None, run.request.config, False, False).verdict != "broken":
            raise Fault("refused in silence", measured.device_check.reason)
        return measured.device_check.reason
    feeds = [sample.feed() for sample in run.prepared.samples.report]
    original = open_session(unnamed(case.model))
    expected = [original.run(None, feed) for feed in feeds]
    actual = run_in_openvino(run.files.quantized, feeds)
    for index, output in enumerate(measured.outputs):
        found = sqnr_of([e[index] for e in expected], [a[index] for a in actual])
        if (
            output.compared
            and abs(min(found, EXACT_DB) - min(output.sqnr_db, EXACT_DB)) > MARGIN_DB
        ):
            raise Fault("misreported", f"{output.name}: {found:.1f} dB, not {output.sqnr_db:.1f}")
    return ""


def _qnn(case: Generated, config: Path, seed: int) -> str:
    run = convert(config)
    onnx.checker.check_model(run.files.quantized, full_check=True)
    told, loose = " ".join(run.measured.violations), loose_qnn_nodes(run.files.quantized)
    if unnamed_nodes := [name for name in loose if name not in told]:
        raise Fault("refused in silence", f"{unnamed_nodes[0]}: {loose[unnamed_nodes[0]]}")
    return told


def _bpu(case: Generated, config: Path, seed: int) -> str:
    run = convert(config, "compile")
    if run.compiled:
        return " ".join(run.compiled.violations)
    path = run.files.compiled / "model.onnx"
    model, feed = onnx.load(path), case.feed(1000, vary_sizes=False)
    onnx.checker.check_model(model)
    if model.opset_import[0].version > 11 or model.ir_version > 7:
        raise Fault("too new", str(model.opset_import))
    expected, actual = (open_session(m).run(None, feed) for m in (unnamed(case.model), str(path)))
    if (found := min(sqnr_of([e], [a]) for e, a in zip(expected, actual, strict=True))) < 50:
        raise Fault("other outputs", f"{found:.1f} dB")
    convert(run.files.compiled / "config.yaml", "preprocess")
    return ""


def _opset(case: Generated, config: Path, seed: int) -> str:
    """Every file must keep the model's own opset, or 13, and stay within a cap."""
    cap = (None, 11, 13, 17)[seed // 2 % 4]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_opset": cap}))
    run = convert(config, "compile")
    most = min(cap or np.inf, max(case.model.opset_import[0].version, 13))
    for path in run.files.quantized.parent.rglob("*.onnx"):
        opsets = {entry.domain: entry.version for entry in onnx.load(path).opset_import}
        if opsets.get("", 0) > most:
            raise Fault("too new", f"{path.name}: {opsets}")
    if (found := worst_db(run.measured.outputs)) < 10:
        raise Fault("other outputs", f"{found:.1f} dB")
    return ""


def _tvm(case: Generated, config: Path, seed: int) -> str:
    """Compiles the float and the quantized model. A folder for `cuda` runs on an emulated GPU."""
    run, feed, told = convert(config, "quantize"), case.feed(1000, vary_sizes=False), []
    is_gpu, arch = run.request.target.name == "cuda", ("sm_80", "sm_80", "sm_75")[seed % 3]
    options = {"arch": arch if is_gpu else None, "shapes": sizes_of(feed), "force": True}
    for path, least_db in ((config.with_name("model.onnx"), EXACT_DB), (run.files.quantized, 25)):
        folder = config.with_name("compiled")
        try:
            compiled = compile_model(path, "cuda" if is_gpu else "llvm", folder, **options)
        except RuntimeRefusal as error:
            if not re.search("its importer fails|operators are not supported", str(error)):
                raise
            told.append(str(error))
            continue
        actual = run_emulated(folder, feed, arch) if is_gpu else quantline.load(folder).run(feed)
        expected = run_model(onnx.load_from_string(unnamed(onnx.load(path))), feed, optimize=False)
        found = min(sqnr_of([e], [a]) for e, a in zip(expected, actual, strict=True))
        if doubts := [note for note in compiled.notes if "differs from" in note]:
            told += doubts
        elif found < least_db:
            raise Fault("other outputs", f"{path.name}: {found:.1f} dB; {compiled.check}")
    return " ".join(told)


_CHECKS = dict(zip(CHECKS, (_tensorrt, _openvino, _qnn, _bpu, _opset, _tvm, _tvm), strict=True))
