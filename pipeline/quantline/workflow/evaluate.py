"""Scores the float and the quantized model on `data_dir`, for `evaluate` and for the report."""

from collections.abc import Sequence

from quantline.config.plugins import is_reference, source_digest
from quantline.config.schema import Config
from quantline.data.dataset import Dataset
from quantline.files import file_digest, shown
from quantline.graph.io import output_digest
from quantline.metrics.evaluator import Evaluator
from quantline.metrics.figures import Evaluation
from quantline.metrics.tasks import choose_metric
from quantline.workflow.cache import Outcome
from quantline.workflow.evaluation_data import EvaluationData, open_evaluation_data
from quantline.workflow.export import float_reference, shipped_model
from quantline.workflow.prepare import Prepared
from quantline.workflow.preprocess import read_options
from quantline.workflow.request import Context, Request
from quantline.workflow.source import Source


class _Record(Outcome):
    evaluation: Evaluation


def check_evaluation(context: Context, request: Request, source: Source) -> None:
    """Score one item with the user's own model, so that a bad setting shows before any work."""
    config = request.config
    if not config.evaluation_parameters.data_dir:
        return
    data = open_evaluation_data(context, request, request.inputs)
    model = request.runtime.open(source.runnable, shown(config.model_parameters.onnx_model))
    with config.blaming("data_dir"):
        sample = data.dataset.samples(data.items)[0]
        (feed,) = sample.original_feeds()
        item, outputs = sample.by_item(feed, model.run(feed))[0]
    with config.blaming(_deciding_key(config)):
        choose_metric(config, data.labels, outputs).compare(item, outputs, outputs)


def evaluate(
    context: Context,
    request: Request,
    prepared: Prepared,
    told: Sequence[str],
    float_only: bool = False,
) -> tuple[Evaluation, Outcome]:
    """Unless `float_only`, the model must be quantized. Warnings in `told` are not repeated."""
    config, files, settings = request.config, request.files, request.config.evaluation_parameters
    data = open_evaluation_data(context, request, prepared.data.inputs)

    def compute() -> _Record:
        evaluation = _score(context, request, prepared, data, float_only)
        folders = "; ".join(map(shown, settings.data_dir))
        return _Record(summary=f"{evaluation.samples} samples in {folders}", evaluation=evaluation)

    if is_reference(settings.metric or ""):
        done = compute()  # the user's function may read files that we know nothing of
    else:
        steps = [files.input_steps, files.output_steps] * config.removes_nodes
        models = [files.original] if float_only else [files.original, files.quantized, *steps]
        reads = (
            list(map(output_digest, models)),
            [(item.name, *map(file_digest, item.paths)) for item in data.items],
            {name: label.words for name, label in data.labels.by_item.items()},
            (settings, config.quantization_parameters.max_accuracy_drop),
            (prepared.data.inputs, config.calibration_parameters, _preprocessing(config)),
            [sample.digest for sample in prepared.data.samples.all()],
        )
        name = "evaluate_float" if float_only else "evaluate"
        done = context.cache.run(name, reads, (), _Record, compute)
    notes = dict.fromkeys(map(context.archives.as_named, data.notes))
    warnings = done.evaluation.warnings + [note for note in notes if note not in told]
    return done.evaluation.model_copy(update={"warnings": warnings}), done


def _score(
    context: Context, request: Request, prepared: Prepared, data: EvaluationData, float_only: bool
) -> Evaluation:
    config, dataset = request.config, data.dataset
    evaluator = Evaluator(request.runtime, float_reference(request), context.progress)
    samples = dataset.samples(data.items, config.input_parameters.input_batch)
    first, *_ = evaluator.infer(None, samples[:1])
    metric = choose_metric(config, data.labels, first.expected)
    candidate = None if float_only else shipped_model(request, prepared)
    evaluation = evaluator.score(candidate, samples, metric, "evaluating")
    if request.sample_files and not float_only:
        columns = [listing.files for listing in request.sample_files]
        calibrated = Dataset(prepared.data.inputs, columns, read_options(request)).contents()
        if shared := [item.name for item in data.items if dataset.content_of(item) in calibrated]:
            evaluation.warnings.append(
                f"{len(shared)} of the {evaluation.samples} evaluation samples are calibration "
                f"samples too, first {shared[0]}, so the figures may be optimistic. Keep the two "
                "sets apart."
            )
    evaluation.warnings += map(context.archives.as_named, dataset.brightness_warnings())
    return evaluation


def missed_drop(evaluation: Evaluation | None, config: Config) -> list[str]:
    """Return a line for the report if the evaluation misses `max_accuracy_drop`."""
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


def _deciding_key(config: Config) -> str:
    metric = config.evaluation_parameters.metric
    keys = ("labels", "metric") if metric in ("top1", "top5") else ("metric", "labels")
    return next((key for key in keys if config.value(key)), "data_dir")


def _preprocessing(config: Config) -> object:
    images = config.preprocess_parameters
    own = [step.name for step in images.transformers if is_reference(step.name)]
    return images.model_dump(mode="json"), [source_digest(name, config.folder) for name in own]
