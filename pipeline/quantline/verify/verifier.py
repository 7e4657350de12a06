"""The one verifier: measures a quantized model against the float one, whichever tool wrote it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from quantline.config.schema import Config
from quantline.graph.editing import name_of
from quantline.graph.io import load_model, model_bytes, open_model
from quantline.graph.large import is_large
from quantline.graph.standardize import opset_of
from quantline.graph.versions import oldest_onnxruntime
from quantline.memory import release_memory
from quantline.metrics.evaluator import Candidate
from quantline.metrics.outputs import OutputErrors
from quantline.metrics.selections import find_selections
from quantline.metrics.signal import sqnr_interval
from quantline.metrics.slices import OutputError
from quantline.metrics.step_errors import ErrorBySteps, StepErrors
from quantline.metrics.tasks.decisions import Decisions
from quantline.quantize.float_nodes import float_nodes
from quantline.runtime.host import cpu_name, saturates
from quantline.signature import Feed, sizes_of
from quantline.targets.conformance import violations
from quantline.targets.schema import Target
from quantline.verify.decisions import held_out_decisions
from quantline.verify.findings import Case, find
from quantline.verify.model_pair import ModelPair
from quantline.verify.nodes import Examination, examine
from quantline.verify.parsers import ask_tensorrt
from quantline.verify.ports import ports, thumbnails
from quantline.verify.remedies import Remedies
from quantline.verify.results import (
    DeviceCheck,
    Latency,
    Measurements,
    OutputReport,
    Prefill,
    SampleCounts,
    Sizes,
    SliceReport,
    StatePort,
)
from quantline.verify.unquantized import nearly_nothing
from quantline.verify.verdict import verdict_of

_SHARE_IF_GOOD = 0.2  # of the budget for tracing the error, which then explains no fault


@dataclass(frozen=True)
class Verifier:
    pair: ModelPair
    config: Config
    target: Target
    timed_float: Candidate  # the baseline for latency
    refusal: DeviceCheck | None = None  # by the target's own runtime, so that another stands in

    def measure(self, budget: float) -> tuple[Measurements, Examination]:
        """Measure the shipped model. `budget` is the MACs for tracing its error to nodes."""
        pair, samples = self.pair, self.pair.samples
        outputs, latency = self.outputs(pair.shipped), self.latency(pair.shipped)
        kept = pair.decisions and held_out_decisions(
            pair.evaluator, pair.shipped, pair.decisions, samples, pair.workload.total
        )
        prefill, step_errors = self._prefill(), self._step_errors(outputs)
        pair.evaluator.close()
        if is_large(pair.float_model):
            release_memory()
        is_good = verdict_of(outputs, kept.task if kept else None)[0] == "good"
        examination = examine(pair, budget * _SHARE_IF_GOOD**is_good, worst_db(outputs))
        float_bytes, quantized_bytes = model_bytes(pair.float_path), model_bytes(pair.path)
        model_inputs, model_outputs = ports(pair.path, pair.inputs, self.config.removes_nodes)
        shown = () if self.config.uses_random_data else samples.fit or samples.report
        ours = pair.float_model if pair.is_ours else None
        unquantized = nearly_nothing(pair.work, examination.nodes, ours)
        written = open_model(pair.path)
        check, left_out = self._device_check(written, worst_db(outputs))
        measured = Measurements(
            task=kept.task if kept else None,
            changed_samples=[s for s in kept.changed_most if s.is_changed] if kept else [],
            outputs=outputs,
            integer_mac_share=pair.work.integer_share,
            integer_weight_share=pair.work.weight_share(8),
            uncounted_nodes=pair.work.uncounted,
            findings=unquantized if self.config.is_integer else [],
            sizes=Sizes(
                float_bytes=float_bytes,
                quantized_bytes=quantized_bytes,
                ratio=quantized_bytes / float_bytes,
            ),
            latency=latency,
            prefill=prefill,
            state=[
                StatePort(
                    output=s.output,
                    input=s.input,
                    empty_shape=[1 if n is None else n for n in s.shape],
                )
                for s in samples.report[0].stepping.states
                if s.input
            ],
            step_errors=step_errors,
            figures=kept.figures
            if kept and pair.decisions and pair.decisions.labels_itself
            else [],
            samples=SampleCounts.of(samples),
            float_nodes=self._float_nodes() if self.target.float_is_costly else None,
            device_check=check,
            opset=opset_of(written),
            ir_version=written.ir_version,
            oldest_onnxruntime=oldest_onnxruntime(written),
            violations=violations(written, self.target) + left_out,
            search=pair.plan.steps,
            nodes=examination.nodes,
            tensors=examination.tensors,
            thumbnails=list(thumbnails(pair.inputs, shown)),
            model_inputs=model_inputs,
            model_outputs=model_outputs,
        )
        return measured, examination

    def beside_standard_file(self, measured: Measurements) -> Measurements:
        """Where the folder's model was measured, add what the standard ONNX file gives."""
        path = self.pair.path
        standard = replace(self.pair.shipped, load=lambda: path, key=None)
        sqnr_db, speedup = worst_db(self.outputs(standard)), self.latency(standard).speedup
        reason = (
            "The figures are those of the compiled folder, whose LSTM layers use onnxruntime's own "
            f"integer operator. {path.name} is standard ONNX, and computes them in float: it is "
            f"{speedup:.2f}× as fast as the float model."
        )
        changes = {"reason": reason, "onnx_sqnr_db": sqnr_db, "file": "compiled/model.onnx"}
        check = measured.device_check and measured.device_check.model_copy(update=changes)
        return measured.model_copy(update={"device_check": check})

    def _prefill(self) -> Prefill | None:
        if (feed := self.pair.workload.prefill) is None:
            return None
        tokens = self.pair.samples.report[0].stepping.length(feed)
        return Prefill(tokens=tokens, latency=self.latency(self.pair.shipped, feed))

    def _step_errors(self, outputs: Sequence[OutputReport]) -> StepErrors | None:
        pair, samples = self.pair, self.pair.samples.report
        if not samples[0].stepping.is_sequence:
            return None
        worst = min((one for one in outputs if one.judged), key=lambda one: one.worst_slice.sqnr_db)
        metric = ErrorBySteps(worst.name, samples[0].stepping, pair.felt)
        return pair.evaluator.score(pair.shipped, samples, metric)

    def _device_check(self, written: ir.Model, sqnr_db: float) -> tuple[DeviceCheck, list[str]]:
        """Say whether the target's own runtime has just run the file. Else ask its parser."""
        target, shipped, feed = self.target, self.pair.shipped, self.pair.workload.feed
        backend = self.config.compiler_parameters.backend or target.backend
        if self.refusal:
            return self.refusal, []
        if backend == "tensorrt" and not is_large(written):
            fed = shipped.adapter.to_inputs(feed) if shipped.adapter else feed
            return ask_tensorrt(load_model(self.pair.path), sizes_of(fed))
        is_for_cpu = target.runs_in_onnxruntime or target.backend == "openvino"
        if not (shipped.runtime or (backend == "onnxruntime" and is_for_cpu)):
            return DeviceCheck.by_nobody(_why_unchecked(target, backend)), []
        is_elsewhere = target.host == "arm" and not target.runs_here
        return DeviceCheck(
            runtime=self._runtime_of(shipped),
            ran=True,
            accepted=True,
            sqnr_db=sqnr_db,
            reason="That was on this machine's CPU, which is no Arm." if is_elsewhere else None,
            file=self.pair.path.name,
        ), []

    def _runtime_of(self, candidate: Candidate) -> str:
        return (candidate.runtime or self.pair.evaluator.runtime).name

    def _float_nodes(self) -> list[str]:
        pair = self.pair
        nodes = float_nodes(pair.float_model, pair.plan.nodes, self.target, pair.removed)
        return list(map(name_of, nodes))

    def explain(
        self, measured: Measurements, examination: Examination, remedies: Remedies | None
    ) -> Measurements:
        """Add the findings, each with a remedy if one is measured to help."""
        unfused_db, choices = None, self.pair.plan.choices
        is_safe = (choices.limit_pairs or choices.unsigned_weights) and not choices.loaded_weights
        has_integers = self.pair.expects_integers or self.pair.integer_nodes
        if has_integers and not is_safe and saturates():
            unfused_db = worst_db(
                self.outputs(replace(self.pair.shipped, optimize=False, runtime=None))
            )
        case = Case(self.pair, examination, measured, remedies, unfused_db)
        return measured.model_copy(update={"findings": [*measured.findings, *find(case)]})

    def outputs(self, candidate: Candidate) -> list[OutputReport]:
        """Compare a model's outputs with the float model's, on the report's samples."""
        pair = self.pair
        metric = OutputErrors(find_selections(pair.float_model), pair.felt)
        errors = pair.evaluator.score(candidate, pair.samples.report, metric)
        return [output_report(error, pair.decisions) for error in errors]

    def latency(self, candidate: Candidate, feed: Feed | None = None) -> Latency:
        feed = feed or self.pair.workload.feed
        timing = self.pair.evaluator.timing(candidate, self.timed_float, feed)
        return Latency(
            float_ms=timing.other_ms,
            quantized_ms=timing.own_ms,
            speedup=timing.speedup,
            speedup_spread=timing.spread,
            runtime=self._runtime_of(candidate),
            threads=1,
            cpu=cpu_name(),
            is_target=self.target.runs_here and not self.refusal,
        )


def _why_unchecked(target: Target, backend: str | None) -> str:
    if target.backend is None:
        return (
            f"The tools for {target.name} are the vendor's, so only published rules were applied."
        )
    if backend == "openvino":
        return 'OpenVINO is not installed, or the model is over 1 GB. The extra is "openvino".'
    return f"Nothing was compiled with {backend}. `quantline convert` and `compile` do that."


def worst_db(outputs: Sequence[OutputReport]) -> float:
    return min(output.worst_slice.sqnr_db for output in outputs if output.judged)


def output_report(error: OutputError, decisions: Decisions[Any] | None) -> OutputReport:
    worst = (error.felt or error).worst()
    part = decisions.felt_part if decisions and decisions.is_known else Decisions.felt_part
    name = f"{worst.label} {part}" if error.felt else worst.label
    return OutputReport(
        name=error.name,
        cosine=error.total.cosine,
        sqnr_db=error.total.sqnr_db,
        sqnr_interval_db=sqnr_interval(error.by_sample),
        read_interval_db=sqnr_interval(error.felt.by_sample) if error.felt else None,
        compared=bool(error.total.signal or error.total.noise),
        judged=error.judged,
        finite=math.isfinite(error.total.candidate),
        worst_slice=SliceReport(
            name=name, cosine=worst.energy.cosine, sqnr_db=worst.energy.sqnr_db
        ),
    )
