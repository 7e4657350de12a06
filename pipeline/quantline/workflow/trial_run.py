"""The trial of a folder that has just been built: its accuracy, its speed, and its bench file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from quantline.data.noise import Noise, noisy_feeds
from quantline.errors import RuntimeRefusal
from quantline.files import file_digest
from quantline.graph.io import serialize
from quantline.metrics.outputs import is_numeric
from quantline.metrics.signal import DEGRADED_DB
from quantline.parallel import CORES
from quantline.runtime.compilers.base import Built, NotRunnableHere, Recipe
from quantline.runtime.compilers.bench_file import write_bench_file
from quantline.runtime.compilers.cpus import host_arch
from quantline.runtime.compilers.loading import CompiledModel
from quantline.runtime.compilers.manifest import BENCH_FILE, Manifest
from quantline.runtime.host import cpu_name
from quantline.runtime.protocol import Runtime, Session
from quantline.runtime.wall_timing import Run
from quantline.signature import Feed, Outputs
from quantline.verify.micro import check_micro
from quantline.workflow.comparing import SAMPLES, as_folder_takes, compare, outputs_of
from quantline.workflow.speed import measure_speed

_SECONDS = 0.5  # of timing


@dataclass(frozen=True)
class TrialRun:
    """Each method records what it finds in `manifest`."""

    folder: Path
    manifest: Manifest
    recipe: Recipe
    built: Built
    runtime: Runtime
    as_written: Session  # the model with no fused kernels, which may saturate on this CPU
    open_optimized: Callable[[], Session]  # the model as onnxruntime would deploy it
    float_model: ir.Model | None

    def run(self, samples: Sequence[Feed], example: Feed) -> None:
        """Without `samples`, use random inputs that resemble `example`."""
        inputs = {name: Noise.like(array) for name, array in example.items()}
        probes = noisy_feeds(inputs, SAMPLES)
        try:
            expected = list(map(self.as_written.run, probes))
        except RuntimeRefusal:
            expected = []
        if expected and all(map(is_numeric, expected[0].values())):
            write_bench_file(self.folder, inputs, expected, self.float_model)
            self.manifest.files[BENCH_FILE] = file_digest(self.folder / BENCH_FILE)
        if not (samples or expected):
            self.manifest.notes.append("Not run here: the model does not take random inputs.")
            return
        feeds = samples or probes
        if self._is_onnxruntime:  # it would saturate just as the folder does
            expected = list(map(self.open_optimized().run, feeds))
        elif samples:
            expected = list(map(self.as_written.run, feeds))
        self._check(feeds, expected, bool(samples))

    @property
    def _is_onnxruntime(self) -> bool:
        return (self.recipe.backend, self.recipe.device) == ("onnxruntime", "cpu")

    def _check(self, feeds: Sequence[Feed], expected: list[Outputs], is_sample: bool) -> None:
        manifest, fed = self.manifest, as_folder_takes(feeds, self.folder, self.manifest)
        try:
            compiled = CompiledModel(self.folder, manifest, CORES)
            actual = [outputs_of(compiled, feed) for feed in fed]
        except NotRunnableHere as error:
            manifest.notes.append(f"Not run here. {error}")
            if self.built.parts:
                actual = self._run_parts(fed)
                manifest.comparison, notes = compare(
                    manifest.outputs, expected, actual, "parts", is_sample
                )
                manifest.notes += notes
            return
        self._check_micro(fed[0], actual[0])
        found, notes = compare(manifest.outputs, expected, actual, "compiled", is_sample)
        found.threads, found.cpu, found.is_target = CORES, cpu_name(), self._is_for_this_machine()
        float_run = self._float_run(feeds[0])
        speed = measure_speed(
            manifest,
            partial(compiled.run, fed[0]),
            float_run,
            CORES,
            _SECONDS,
            warns=found.is_target,
            open_quantized=partial(self._quantized_run, feeds[0], expected[0]),
        )
        found.latency_ms, found.float_latency_ms = speed.latency_ms, speed.float_latency_ms
        manifest.comparison, found.warning = found, speed.warning
        manifest.notes += [*notes, *filter(None, [speed.warning])]
        if float_run is None:
            manifest.notes.append(
                "No float model was timed, as none can be made from this one. To compare them, "
                "give yours to `quantline bench` with --model."
            )

    def _run_parts(self, feeds: Sequence[Feed]) -> list[Outputs]:
        results = [dict(feed) for feed in feeds]
        for part in self.built.parts:
            session = self.runtime.open(serialize(part), "a part of the model", optimize=False)
            for tensors in results:
                tensors |= session.run({name: tensors[name] for name in session.input_names})
        return results

    def _check_micro(self, feed: Feed, outputs: Outputs) -> None:
        if not (facts := self.manifest.tflite):
            return
        facts.micro = check_micro(self.folder / self.manifest.steps[0].file, feed, outputs)
        if (micro_db := facts.micro.sqnr_db) is not None and micro_db < DEGRADED_DB:
            self.manifest.notes.append(
                f"TFLite Micro gives other results than LiteRT ({micro_db:.1f} dB). "
                "Check the file on your board before you deploy it."
            )

    def _is_for_this_machine(self) -> bool:
        """Tell whether the timing says anything about where the folder will run."""
        recipe, arch = self.recipe, self.manifest.arch
        if self.manifest.tflite or recipe.target.backend is None:
            return False
        if not self._is_onnxruntime:
            return True  # its code has been made for a machine like this one
        return arch in (None, host_arch()) and bool(recipe.target.runs_here or recipe.target.host)

    def _float_run(self, feed: Feed) -> Run | None:
        if self.float_model is None:
            return None
        try:
            session = self.runtime.open(self.float_model, "the float model", threads=CORES)
            session.run(feed)
        except RuntimeRefusal:
            return None
        return partial(session.run, feed)

    def _quantized_run(self, feed: Feed, expected: Outputs) -> Run | None:
        """Offer the quantized model in onnxruntime, unless its results are poor there."""
        if self._is_onnxruntime or not self.manifest.quantized:
            return None
        try:
            session = self.open_optimized()
            actual = session.run(feed)
        except RuntimeRefusal:
            return None
        _, doubts = compare(self.manifest.outputs, [expected], [actual], "compiled", False)
        return None if doubts else partial(session.run, feed)
