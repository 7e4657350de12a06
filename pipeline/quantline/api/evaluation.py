"""Running a config's models on the user's data."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantline.config.load import load_config
from quantline.config.plugins import is_reference
from quantline.config.schema import TASK_BUDGETS
from quantline.data.dataset import datasets_of
from quantline.data.samples import Item
from quantline.data.tokens import token_speller
from quantline.errors import QuantlineError
from quantline.files import write_atomically
from quantline.metrics.evaluator import Evaluator
from quantline.metrics.figures import Evaluation
from quantline.progress import Progress
from quantline.report.output_dump import Dump
from quantline.signature import Outputs
from quantline.verify.limits import missed_budgets
from quantline.workflow.evaluate import evaluate
from quantline.workflow.export import float_reference
from quantline.workflow.preprocess import read_options
from quantline.workflow.runner import Run, new_run
from quantline.workflow.tflite import deployed_model

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EvaluationResult:
    evaluation: Evaluation
    path: Path
    missed_limits: list[str]
    warnings: list[str]


def evaluate_config(
    path: Path, overrides: Iterable[str], float_only: bool, progress: Progress
) -> EvaluationResult:
    config, warnings = load_config(path, overrides)
    if not config.evaluation_parameters.data_dir:
        message = (
            "missing, so there is nothing to evaluate on. Add it under evaluation_parameters, "
            "or pass --set data_dir=FOLDER."
        )
        raise QuantlineError(config.about("data_dir", message))
    with new_run(config, warnings, progress) as run:
        _convert_first(run, float_only, progress)
        evaluation = run.stage(
            "evaluate", evaluate, run.request, run.prepared, run.warnings, float_only
        )
    files = run.request.files
    missed = [] if float_only else list(missed_budgets(evaluation.task, evaluation, config))
    record = {
        "format_version": FORMAT_VERSION,
        "model": (files.original if float_only else files.quantized).name,
        "float_only": float_only,
        "missed_limits": missed,
        **evaluation.model_dump(mode="json"),
    }
    write_atomically(files.evaluation, json.dumps(record, indent=1))
    warnings = run.warnings + evaluation.warnings
    return EvaluationResult(evaluation, files.evaluation, missed, warnings)


def next_token_speller(path: Path, overrides: Iterable[str]) -> Callable[[int], str] | None:
    """Return what spells a token, if the config is that of a text decoder."""
    config = load_config(path, overrides)[0]
    tokenizer, metric = config.preprocess_parameters.tokenizer, config.evaluation_parameters.metric
    return token_speller(tokenizer) if tokenizer and metric == "perplexity" else None


def infer_files(
    path: Path,
    overrides: Iterable[str],
    files: Sequence[Path],
    float_only: bool,
    dump_dir: Path | None,
    progress: Progress,
) -> Iterator[tuple[Item, list[Outputs]]]:
    """Yield each item with the outputs of the float model and of the quantized one."""
    config, warnings = load_config(path, overrides)
    data_folders = [
        *filter(Path.is_dir, files),
        *config.calibration_parameters.cal_data_dir,
        *config.evaluation_parameters.data_dir,
    ]
    written, is_own = config, is_reference(config.evaluation_parameters.metric or "")
    if not is_own and set(TASK_BUDGETS).isdisjoint(config.budgets):
        config = config.but(data_dir=())  # the model does not depend on it
    with new_run(config, warnings, progress, as_written=written) as run:
        # The files are opened before a conversion, which may take minutes.
        with new_run(config, warnings, Progress()) as silent:
            silent.validate("check")
        request, archives = silent.request, run.context.archives
        # Sentences and sounds must be padded to the length that such a target fixes.
        inputs = run.preprocessed.inputs if request.target.static_graph else request.inputs
        datasets = datasets_of(inputs, files, read_options(request), archives)
        dump = Dump(dump_dir, datasets, data_folders) if dump_dir else None
        _convert_first(run, float_only, progress)
        evaluator = Evaluator(request.runtime, float_reference(request), progress)
        candidate = None if float_only else deployed_model(request, run.prepared)
        for dataset in datasets:
            samples = dataset.samples(dataset.items, config.input_parameters.input_batch)
            for item, expected, actual in evaluator.infer(candidate, samples):
                by_model = [expected] if float_only else [expected, actual]
                if dump:
                    dump.write(item, by_model)
                yield item, by_model
            for note in dict.fromkeys([*dataset.notes, *dataset.brightness_warnings()]):
                progress.note(archives.as_named(note))


def _convert_first(run: Run, float_only: bool, progress: Progress) -> None:
    was_there = run.files.quantized.is_file()
    if not (float_only or was_there):
        progress.note("There is no quantized model yet, so it is converted first.")
    run.until("prepare" if float_only else "quantize")
    if was_there and not float_only and not run.times["quantize"].cached:
        progress.note(
            "The quantized model was out of date, so it was converted first. "
            "Run `quantline convert` to renew its report."
        )
