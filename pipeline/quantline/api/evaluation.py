"""Running a config's models on the user's data."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantline.api.conversion import output_files
from quantline.config.load import load_config
from quantline.config.schema import Config
from quantline.data.dataset import Inference
from quantline.errors import QuantlineError
from quantline.files import write_atomically
from quantline.progress import Progress
from quantline.report.inference import MODELS, Dump, datasets_of
from quantline.report.schema import Evaluation
from quantline.runtime.onnxruntime import operator_libraries
from quantline.workflow.evaluate import evaluated, missed_drop, open_models, unpacking
from quantline.workflow.request import Job
from quantline.workflow.runner import run_stages

FORMAT_VERSION = 1
Tell = Callable[[str], None]


@dataclass(frozen=True)
class EvaluationResult:
    evaluation: Evaluation
    path: Path
    missed_limits: list[str]
    warnings: list[str]


def evaluate_config(
    path: Path, overrides: Iterable[str], float_only: bool, progress: Progress, tell: Tell
) -> EvaluationResult:
    config, warnings = load_config(path, overrides)
    if not config.evaluation_parameters.data_dir:
        message = (
            "missing, so there is nothing to evaluate on. Add it under evaluation_parameters, "
            "or pass --set data_dir=FOLDER."
        )
        raise QuantlineError(config.about("data_dir", message))
    job = _built(config, warnings, float_only, progress, tell)
    progress.stage_started("evaluate")
    start = time.perf_counter()
    with operator_libraries(config.model_parameters.custom_op_library):
        outcome = evaluated(job, float_only)
    progress.stage_finished(
        "evaluate", time.perf_counter() - start, outcome.summary, outcome.cached
    )

    evaluation = outcome.evaluation
    missed = [] if float_only else missed_drop(evaluation, config)
    record = {
        "format_version": FORMAT_VERSION,
        "model": (job.files.original if float_only else job.files.quantized).name,
        "float_only": float_only,
        "missed_limits": missed,
        **evaluation.model_dump(mode="json"),
    }
    written = job.files.evaluation
    write_atomically(written, json.dumps(record, indent=1))
    return EvaluationResult(evaluation, written, missed, job.warnings + evaluation.warnings)


def infer_files(
    path: Path,
    overrides: Iterable[str],
    files: Sequence[Path],
    float_only: bool,
    dump_dir: Path | None,
    progress: Progress,
    tell: Tell,
) -> Iterator[Inference]:
    """Each sample's outputs, as they come. `tell` gets what the user should know."""
    config, warnings = load_config(path, overrides)
    data_folders = [
        *filter(Path.is_dir, files),
        *config.calibration_parameters.cal_data_dir,
        *config.evaluation_parameters.data_dir,
    ]
    config = config.but(data_dir=(), max_accuracy_drop=None)
    with unpacking() as archives, operator_libraries(config.model_parameters.custom_op_library):
        paths = list(map(archives.folder, files))
        # Before a conversion, which may take minutes.
        inputs = run_stages(config, warnings, output_files(config), Progress(), "check").inputs
        datasets = datasets_of(config, inputs, paths)
        dump = Dump(dump_dir, datasets, data_folders) if dump_dir else None
        models = open_models(_built(config, warnings, float_only, progress, tell), float_only)
        for dataset in datasets:
            for inference in dataset.run(models):
                if dump:
                    dump.write(inference)
                yield inference
            for note in dict.fromkeys(dataset.notes):
                tell(archives.as_named(note))


def dump_folders(dump_dir: Path, float_only: bool) -> list[Path]:
    return [dump_dir / model for model in MODELS[: 1 if float_only else None]]


def _built(
    config: Config, warnings: list[str], float_only: bool, progress: Progress, tell: Tell
) -> Job:
    files = output_files(config)
    was_there = files.quantized.is_file()
    if not (float_only or was_there):
        tell("There is no quantized model yet, so it is converted first.")
    job = run_stages(config, warnings, files, progress, "prepare" if float_only else "quantize")
    if was_there and not float_only and not job.times[-1].cached:
        tell(
            "The quantized model was out of date, so it was converted first. "
            "Run `quantline convert` to renew its report."
        )
    return job
