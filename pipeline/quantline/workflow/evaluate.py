"""Evaluation on `data_dir`, for `evaluate` and for a conversion's report."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import copy

from quantline.config.plugins import is_reference, source_digest
from quantline.config.schema import Config
from quantline.data.archive import Archives
from quantline.data.dataset import Dataset, list_inputs
from quantline.data.labels import Labels, folder_labels, loose_files, read_labels
from quantline.errors import QuantlineError
from quantline.files import file_digest, shown
from quantline.graph.io import output_digest
from quantline.metrics.tasks.base import score
from quantline.metrics.tasks.classes import choose_metric
from quantline.report.schema import Evaluation
from quantline.runtime.onnxruntime import Runner, Session
from quantline.workflow.cache import Outcome
from quantline.workflow.interface import changes_interface
from quantline.workflow.preprocess import list_folders
from quantline.workflow.request import Job
from quantline.workflow.source import load_source
from quantline.workflow.verify import float_model, written_model


class Evaluated(Outcome):
    evaluation: Evaluation


def check_evaluation(job: Job) -> None:
    """Scores one sample with the user's own model. Errors name their key already."""
    config = job.config
    if not config.evaluation_parameters.data_dir:
        return
    with unpacking() as archives:
        dataset, labels = _open(job, archives)
        model = Session(load_source(config).runnable, shown(config.model_parameters.onnx_model))
        with _about(config, "data_dir"):
            outputs = dataset.first_outputs(model)
        with _about(config, _deciding_key(config)):
            metric = choose_metric(config, labels, outputs)
            list(metric.scores(dataset.items[0], outputs, outputs))


def evaluate_job(job: Job) -> Evaluation | None:
    """It needs the stages up to quantize."""
    return evaluated(job).evaluation if job.config.evaluation_parameters.data_dir else None


def evaluated(job: Job, float_only: bool = False) -> Evaluated:
    config = job.config
    with unpacking() as archives:
        dataset, labels = _open(job, archives)

        def compute() -> Evaluated:
            calibration = set() if float_only else _calibration_contents(job, archives)
            inferences = dataset.run(open_models(job, float_only))
            tracked = job.progress.track(inferences, len(dataset.items), "evaluating")
            evaluation = score(tracked, config, labels, calibration)
            notes = map(archives.as_named, dict.fromkeys(dataset.notes))
            evaluation.warnings += [note for note in notes if note not in job.warnings]
            folders = "; ".join(map(shown, config.evaluation_parameters.data_dir))
            summary = f"{evaluation.samples} samples in {folders}"
            return Evaluated(summary=summary, evaluation=evaluation)

        if is_reference(config.evaluation_parameters.metric or ""):
            return compute()  # the user's function may read files that we know nothing of
        reads = (
            _model_digests(job, float_only),
            [(item.name, *map(file_digest, item.paths)) for item in dataset.items],
            list(map(archives.as_named, dataset.notes)),
            {name: label.words for name, label in labels.by_item.items()},
            (config.evaluation_parameters, config.quantization_parameters.max_accuracy_drop),
            (job.inputs, config.calibration_parameters, _preprocessing(config)),
            [s.digest for s in (*job.samples.fit, *job.samples.choose, *job.samples.report)],
        )
        name = "evaluate_float" if float_only else "evaluate"
        return job.cache.run(name, reads, (), Evaluated, compute)


def _model_digests(job: Job, float_only: bool) -> list[str]:
    files = job.files
    steps = [files.input_steps, files.output_steps] * changes_interface(job.config)
    written = [] if float_only else [files.quantized, *steps]
    return [output_digest(path) for path in (files.original, *written)]


def _preprocessing(config: Config) -> object:
    images = config.preprocess_parameters
    own = [step.name for step in images.transformers if is_reference(step.name)]
    return images.model_dump(mode="json"), [source_digest(name, config.folder) for name in own]


def missed_drop(evaluation: Evaluation | None, config: Config) -> list[str]:
    limit = config.quantization_parameters.max_accuracy_drop
    if limit is None or evaluation is None:
        return []
    if not evaluation.figures:
        return [f"max_accuracy_drop is {limit:g}, but the evaluation could measure nothing."]
    figure = evaluation.figures[0]
    if figure.drop <= limit + 1e-9:  # 1 of 100 must meet a limit of 1
        return []
    low, high = figure.drop_interval
    return [
        f"max_accuracy_drop is {limit:g}, but {figure.name} drops by {figure.drop:.3g} "
        f"(95% interval {low:.3g} to {high:.3g})."
    ]


def open_models(job: Job, float_only: bool) -> list[Runner]:
    return [float_model(job)] if float_only else [float_model(job), written_model(job)]


@contextmanager
def unpacking() -> Iterator[Archives]:
    """A job's own archives are closed with its last stage, so these are apart from them."""
    with closing(Archives()) as archives:
        try:
            yield archives
        except QuantlineError as error:
            raise QuantlineError(archives.as_named(str(error))) from error


@contextmanager
def _about(config: Config, key: str) -> Iterator[None]:
    try:
        yield
    except QuantlineError as error:
        raise QuantlineError(config.about(key, str(error))) from error


def _deciding_key(config: Config) -> str:
    metric = config.evaluation_parameters.metric
    keys = ("labels", "metric") if metric in ("top1", "top5") else ("metric", "labels")
    return next((key for key in keys if config.value(key)), "data_dir")


def _open(job: Job, archives: Archives) -> tuple[Dataset, Labels]:
    config, settings = job.config, job.config.evaluation_parameters
    with _about(config, "data_dir"):
        listings = list_inputs(list(map(archives.folder, settings.data_dir)), job.inputs)
        dataset = Dataset(config, job.inputs, [listing.files for listing in listings])
    dataset.notes += [note for listing in listings for note in listing.notes]
    if not settings.labels or settings.metric == "detections":
        if settings.metric != "detections":
            dataset.notes += loose_files(dataset.items)
        return dataset, folder_labels(dataset.items)
    with _about(config, "labels"):
        labels = read_labels(archives.folder(settings.labels), dataset.items)
    if missing := [item.name for item in dataset.items if item.name not in labels.by_item]:
        dataset.notes.append(
            f"{len(missing)} of {len(dataset.items)} files have no label in "
            f"{shown(settings.labels)} and are left out, first {missing[0]}."
        )
        dataset.items = [item for item in dataset.items if item.name in labels.by_item]
    return dataset, labels


def _calibration_contents(job: Job, archives: Archives) -> set[str]:
    if job.config.uses_random_data:
        return set()
    reopened = copy(job)
    reopened.archives = archives
    listings = list_folders(reopened)
    return Dataset(job.config, job.inputs, [listing.files for listing in listings]).contents()
