"""One model through every tool: convert, score, then time all side by side."""

from dataclasses import dataclass

from benchmarks.cache import ModelFolder
from benchmarks.errors import BenchmarkError
from benchmarks.files import remove
from benchmarks.folders import FolderResult, compare_folders
from benchmarks.latency import measure_milliseconds
from benchmarks.machine import Machine
from benchmarks.models.catalog import Benchmark
from benchmarks.records import Record
from benchmarks.results import ModelResult, ToolResult
from benchmarks.runtime import MODELS, Model
from benchmarks.scoring import Score, Scorer
from benchmarks.tools.catalog import Tool
from benchmarks.tools.conversion import Limits, convert
from benchmarks.tools.tflite_files import as_tflite, float_tflite

FLOAT, DEFAULT = "float", "quantline"


@dataclass(frozen=True)
class Settings:
    machine: Machine
    limits: Limits
    sample_limit: int | None
    reuse_peers: bool
    compiles: bool


class Comparison:
    def __init__(self, benchmark: Benchmark, folder: ModelFolder, settings: Settings) -> None:
        self._benchmark, self._folder, self._settings = benchmark, folder, settings
        self._announce("running the float model")
        decision, limit = benchmark.decision, settings.sample_limit
        self._scorer = Scorer(folder, folder.evaluation, decision, limit)
        self._other_scorer = None
        if benchmark.other_shape:
            samples = folder.evaluation_at(benchmark.other_shape)
            self._other_scorer = Scorer(folder, samples, decision, limit)
        self._models = {FLOAT: Model(folder.float_model)}

    def run(self, tools: list[Tool]) -> ModelResult:
        results = [ToolResult(FLOAT, score=self._scorer.float_score(), size_ratio=1.0)]
        baselines = {tool.name: _baseline(tool.runtime) for tool in tools}
        for runtime in sorted({tool.runtime for tool in tools} - {"onnxruntime"}):
            path = float_tflite(self._folder) if runtime == "litert" else self._folder.float_model
            model = self._models[_baseline(runtime)] = MODELS[runtime](path)
            score = self._scorer.score(model)
            results.append(ToolResult(_baseline(runtime), score=score, size_ratio=1.0))
        results += [self._try(tool) for tool in tools]
        self._announce("timing")
        milliseconds = measure_milliseconds(self._models, self._folder.evaluation[0])
        for result in results:
            if result.tool in milliseconds:
                result.milliseconds = milliseconds[result.tool]
                baseline = baselines.get(result.tool, FLOAT)
                result.speed_up = milliseconds[baseline] / result.milliseconds
        return ModelResult(
            model=self._benchmark.name,
            decision=self._benchmark.decision.description,
            calibration_samples=len(self._folder.calibration),
            evaluation_samples=self._scorer.count,
            other_shape=self._benchmark.other_shape,
            float_bytes=self._folder.float_model.stat().st_size,
            tools=results,
            folders=self._folders(),
        )

    def _folders(self) -> list[FolderResult]:
        if not self._settings.compiles or DEFAULT not in self._models:
            return []
        self._announce("compiling with TVM")
        models = {FLOAT: self._folder.float_model, DEFAULT: self._folder.quantized_model(DEFAULT)}
        return compare_folders(self._folder, models, self._scorer)

    def _try(self, tool: Tool) -> ToolResult:
        earlier = self._reusable(tool)
        record = earlier or self._convert(tool)
        result = ToolResult(tool.name, record.conversion, earlier is not None)
        result.failure = record.conversion.failure
        if not result.failure:
            try:
                self._evaluate(result, record, tool)
            except BenchmarkError as error:
                result.failure = str(error)
        record.save(self._folder.record(tool.name))
        return result

    def _reusable(self, tool: Tool) -> Record | None:
        if not (self._settings.reuse_peers and tool.is_peer):
            return None
        conditions = self._settings.machine.peer_conditions()
        record = Record.load(self._folder.record(tool.name), conditions)
        has_model = tool.output(self._folder).exists()
        return record if record and (has_model or record.conversion.failure) else None

    def _convert(self, tool: Tool) -> Record:
        self._announce(f"converting with {tool.name}")
        remove(self._folder.record(tool.name))  # it describes the model about to be replaced
        limits = self._settings.limits
        conversion = convert(tool, self._folder, self._benchmark, limits)
        return Record(self._settings.machine.peer_conditions(), conversion)

    def _evaluate(self, result: ToolResult, record: Record, tool: Tool) -> None:
        path = tool.output(self._folder)
        if tool.runtime == "litert" and not tool.is_peer:
            path = as_tflite(self._folder, path, path.with_suffix(".tflite"))
        model = MODELS[tool.runtime](path)

        def score(scorer: Scorer) -> Score:
            if scorer.key not in record.scores:
                self._announce(f"scoring {result.tool} on {scorer.key}")
                record.scores[scorer.key] = scorer.score(model)
            return record.scores[scorer.key]

        result.score = score(self._scorer)
        result.size_ratio = path.stat().st_size / self._folder.float_model.stat().st_size
        self._models[result.tool] = model
        if self._other_scorer and tool.runtime != "litert":  # its sizes are fixed
            try:
                result.other_shape_score = score(self._other_scorer)
            except BenchmarkError as error:
                result.other_shape_failure = str(error)

    def _announce(self, step: str) -> None:
        print(f"{self._benchmark.name}: {step}", flush=True)


def _baseline(runtime: str) -> str:
    return FLOAT if runtime == "onnxruntime" else f"{FLOAT}-{runtime}"
