"""Measures a compiled file in its own runtime. Its figures then stand for the conversion."""

from typing import Any

import onnx_ir as ir
from pydantic import BaseModel

from quantline.data.samples import Split
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.figures import ChangedSample, TaskFigure
from quantline.metrics.outputs import OutputErrors
from quantline.metrics.selections import find_selections
from quantline.metrics.tasks.decisions import Decisions, felt_by
from quantline.runtime.host import cpu_name
from quantline.verify.decisions import held_out_decisions
from quantline.verify.results import DeviceCheck, Latency, Measurements, OutputReport, SampleCounts
from quantline.verify.verifier import output_report, worst_db


class Accuracy(BaseModel):
    outputs: list[OutputReport]
    task: TaskFigure | None
    changed_samples: list[ChangedSample]
    samples: SampleCounts


class DeviceFindings(BaseModel):
    check: DeviceCheck
    accuracy: Accuracy | None = None
    violations: list[str] = []

    def applied_to(self, measured: Measurements) -> Measurements:
        """Put the file's accuracy, size and latency in place of the ONNX model's."""
        check = self.check.model_copy(update={"onnx_sqnr_db": worst_db(measured.outputs)})
        if (earlier := measured.device_check) and earlier.accepted is not None:
            kept = {"left_out": earlier.left_out}
            check = earlier if check.accepted is None else check.model_copy(update=kept)
        changes: dict[str, object] = {"device_check": check, **dict(self.accuracy or ())}
        if not check.left_out:  # else the parser has named these nodes already
            changes["violations"] = measured.violations + self.violations
        if check.size_bytes:
            ratio = check.size_bytes / measured.sizes.float_bytes
            update = {"quantized_bytes": check.size_bytes, "ratio": ratio}
            changes["sizes"] = measured.sizes.model_copy(update=update)
        if check.latency_ms:
            changes["latency"] = in_litert(measured.latency.float_ms, check.latency_ms)
        if check.tflite:
            changes["float_nodes"] = check.tflite.float_nodes
        return measured.model_copy(update=changes)


def in_litert(float_ms: float, own_ms: float) -> Latency:
    return Latency(
        float_ms=float_ms,
        quantized_ms=own_ms,
        speedup=float_ms / own_ms,
        runtime="LiteRT (the float model's in onnxruntime)",
        threads=1,
        cpu=cpu_name(),
        is_target=False,
    )


def measure_accuracy(
    evaluator: Evaluator,
    candidate: Candidate,
    float_model: ir.Model,
    samples: Split,
    decisions: Decisions[Any] | None,
    macs: float,
) -> Accuracy:
    metric = OutputErrors(find_selections(float_model), felt_by(decisions))
    errors = evaluator.score(candidate, samples.report, metric, f"running {candidate.label}")
    kept = decisions and held_out_decisions(evaluator, candidate, decisions, samples, macs)
    return Accuracy(
        outputs=[output_report(error, decisions) for error in errors],
        task=kept.task if kept else None,
        changed_samples=[one for one in kept.changed_most if one.is_changed] if kept else [],
        samples=SampleCounts.of(samples),
    )
