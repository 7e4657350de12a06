"""Scores the float and the quantized model on `data_dir`, for `evaluate` and for the report."""

from collections.abc import Sequence

from quantline.config.plugins import is_reference
from quantline.data.dataset import Dataset
from quantline.files import file_digest, shown
from quantline.graph.io import output_digest
from quantline.metrics.evaluator import Evaluator
from quantline.metrics.figures import Evaluation
from quantline.metrics.tasks.base import Task
from quantline.quantize.saved_plan import read_plan
from quantline.workflow.cache import Outcome
from quantline.workflow.evaluation_data import EvaluationData, open_evaluation_data
from quantline.workflow.export import float_reference
from quantline.workflow.prepare import Prepared
from quantline.workflow.preprocess import preprocessing_key, read_options
from quantline.workflow.request import Context, Request
from quantline.workflow.source import Source
from quantline.workflow.task import EXAMPLES, deciding_key, items_digest, metric_for, run_original
from quantline.workflow.tflite import deployed_model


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
        samples = data.dataset.samples(data.items[:EXAMPLES])
        examples = [pair for sample in samples for pair in run_original(model, sample)]
    metric = metric_for(Task(config, request.inputs, examples, data.truth, request.has_state))
    with config.blaming(deciding_key(config)):
        metric.compare(*examples[0], examples[0][1])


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

    has_own_labels = settings.metric == "map" or (data.truth.path and not data.truth.labels.by_item)
    if is_reference(settings.metric or "") or settings.decoder or has_own_labels:
        done = compute()  # the metric may read files that we know nothing of
    else:
        steps = [files.input_steps, files.output_steps] * config.removes_nodes
        models = [files.original] if float_only else [files.original, files.quantized, *steps]
        reads = (
            (list(map(output_digest, models)), request.writes_tflite and not float_only),
            items_digest(data.items),
            {name: label.words for name, label in data.truth.labels.by_item.items()},
            settings.vocabulary and file_digest(settings.vocabulary),
            (settings, config.quantization_parameters.max_accuracy_drop),
            (prepared.data.inputs, config.calibration_parameters, preprocessing_key(config)),
            [sample.digest for sample in prepared.data.samples.all()],
        )
        name = "evaluate_float" if float_only else "evaluate"
        done = context.cache.run(name, reads, (), _Record, compute)
    notes = dict.fromkeys(map(context.archives.as_named, data.notes))
    warnings = done.evaluation.warnings + [note for note in notes if note not in told]
    seen = read_plan(files.plan).candidates_seen if data.choosing and not float_only else 0
    added = {"warnings": warnings, "choosing_samples": len(data.choosing), "candidates_seen": seen}
    return done.evaluation.model_copy(update=added), done


def _score(
    context: Context, request: Request, prepared: Prepared, data: EvaluationData, float_only: bool
) -> Evaluation:
    config, dataset = request.config, data.dataset
    evaluator = Evaluator(request.runtime, float_reference(request), context.progress)
    samples = dataset.samples(data.items, config.input_parameters.input_batch)
    examples = [(item, outputs) for item, outputs, _ in evaluator.infer(None, samples[:EXAMPLES])]
    metric = metric_for(Task(config, prepared.data.inputs, examples, data.truth, request.has_state))
    candidate = None if float_only else deployed_model(request, prepared)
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
