"""Finds the user's task, and turns the config's budgets on it into limits for the search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from quantline.config.plugins import is_reference, source_digest
from quantline.config.schema import TASK_BUDGETS, Config
from quantline.data.samples import Item, Sample
from quantline.errors import QuantlineError
from quantline.files import digest, file_digest, shown
from quantline.metrics.tasks import find_decisions
from quantline.metrics.tasks.agreement import Agreement
from quantline.metrics.tasks.base import GroundTruth, Task, TaskMetric
from quantline.metrics.tasks.decisions import Decisions
from quantline.metrics.tasks.perplexity import DIVERGENCE, Perplexity
from quantline.metrics.tasks.user import UserMetric
from quantline.parallel import CORES
from quantline.runtime.protocol import Session
from quantline.search.aim import agreement_limit, drop_limit
from quantline.search.goal import Limit
from quantline.search.thresholds import PERPLEXITY_SHARE
from quantline.signature import Outputs
from quantline.workflow.cache import Outcome
from quantline.workflow.evaluation_data import (
    EvaluationData,
    needs_labelled_samples,
    open_evaluation_data,
)
from quantline.workflow.preprocess import Preprocessed, preprocess, preprocessing_key
from quantline.workflow.request import Context, Request

EXAMPLES = 4  # samples; enough to see what the outputs hold
_MORE_EXAMPLES = 32  # to find a decision, where the first few hold none
_LABELLED_EXAMPLES = 100  # to see how often the float model is wrong
_TOO_FEW = (
    "it has too few samples to set some aside, so your function cannot steer the search, and the "
    "budget is only checked. Give 20 samples or more."
)


@dataclass(frozen=True)
class KnownTask:
    decisions: Decisions[Any] | None = None
    limits: Sequence[Limit] = ()
    labelled: Sequence[Sample] = ()  # the part of `data_dir` on which the user's function steers
    warnings: Sequence[str] = ()

    @property
    def for_calibration_samples(self) -> Decisions[Any] | None:
        """The decisions, unless they can be read only with the labels of `data_dir`."""
        return None if self.labelled else self.decisions


@dataclass(frozen=True)
class TaskFinder:
    """Runs the user's model when the task is first asked for, which a cached run never does."""

    context: Context
    request: Request
    data: Preprocessed

    @cached_property
    def key(self) -> str:
        """A hash of all that the task and its limits depend on, but the model and its samples."""
        config = self.request.config
        budgets = list(map(config.value, TASK_BUDGETS)), _is_counted(config)
        return digest(self.key_without_budgets, not self._is_for_data_dir_alone and budgets)

    @cached_property
    def key_without_budgets(self) -> str:
        config = self.request.config
        settings = config.evaluation_parameters
        named = [name for name in (settings.metric, settings.decoder) if name]
        if self._is_for_data_dir_alone:
            return digest("SQNR")
        own = [source_digest(name, config.folder) for name in named if is_reference(name)]
        if (data := self._evaluation_data) is None:
            return digest(named, own, settings.score_threshold)
        items = data.choosing or data.items
        labels = [data.truth.labels.by_item.get(item.name) for item in items]
        read = items_digest(items), preprocessing_key(config), config.value("cal_data_type")
        return digest(settings, own, len(data.items), read, labels)

    @cached_property
    def task(self) -> KnownTask:
        config = self.request.config
        if config.uses_random_data or self._is_for_data_dir_alone:
            return KnownTask()
        try:
            return self._find()
        except QuantlineError as error:
            if _budgets(config):
                raise
            # Nothing depends on the task, and an evaluation says for itself what is wrong.
            told = bool(config.evaluation_parameters.data_dir)
            return KnownTask(warnings=[f"{error} Until then, it has no effect."] * (not told))

    def _find(self) -> KnownTask:
        config, data = self.request.config, self._evaluation_data
        samples, labelled = self.data.samples.fit, list[Sample]()
        if data and data.choosing:
            batches = data.dataset.samples(data.choosing, config.input_parameters.input_batch)
            samples = labelled = [replace(s, digest=digest(s.items)) for s in batches]
        elif needs_labelled_samples(config):
            return KnownTask(warnings=[config.about("data_dir", _TOO_FEW)])
        path = config.model_parameters.onnx_model
        model = self.request.runtime.open(self.request.model_to_run(), shown(path), threads=CORES)
        for count in (EXAMPLES, _MORE_EXAMPLES):
            examples = [pair for sample in samples[:count] for pair in run_original(model, sample)]
            task = Task(config, self.data.inputs, examples, self._truth, self.request.has_state)
            if not isinstance(decisions := metric_for(task), Decisions):
                return KnownTask()
            limits = _limits(config, decisions, model, data)
            decisions = decisions if labelled else decisions.without_labels()
            if not limits or _finds_something(decisions, task, limits[0]):
                return KnownTask(decisions, limits, labelled)
        message = (
            f"the float model gives no {limits[0].noun} on the first {len(examples)} samples, so "
            "there is nothing to keep. Use samples on which it finds something, and check the "
            "transformers and score_threshold."
        )
        raise QuantlineError(config.about(_budgets(config)[0], message))

    @property
    def _is_for_data_dir_alone(self) -> bool:
        """The user's function may need labels or files of `data_dir`, so only a budget calls it."""
        config, settings = self.request.config, self.request.config.evaluation_parameters
        steers = bool(_budgets(config)) and config.searches
        return is_reference(settings.metric or "") and bool(settings.data_dir) and not steers

    @cached_property
    def _evaluation_data(self) -> EvaluationData | None:
        """`data_dir`, if a limit depends on it."""
        config = self.request.config
        if "max_accuracy_drop" in config.budgets or needs_labelled_samples(config):
            return open_evaluation_data(self.context, self.request, self.data.inputs)
        return None

    @property
    def _truth(self) -> GroundTruth:
        data, metric = self._evaluation_data, self.request.config.evaluation_parameters.metric
        is_label_free = is_reference(metric or "") and not (data and data.choosing)
        return data.truth if data and not is_label_free else GroundTruth()


def preprocess_for_task(context: Context, request: Request) -> tuple[TaskFinder, Outcome]:
    """Run the preprocess stage. A task that the config names is tried at once, to fail early."""
    data, outcome = preprocess(context, request)
    finder, config = TaskFinder(context, request, data), request.config
    if _budgets(config) or config.value("metric") or config.value("decoder"):
        outcome.warnings += finder.task.warnings
    return finder, outcome


def metric_for(task: Task) -> TaskMetric:
    """Return the task's decisions. If they cannot be read, a budget on them is an error."""
    config = task.config
    with config.blaming(deciding_key(config)):
        decisions = find_decisions(task)
    if decisions is None and (budgets := _budgets(config)):
        message = (
            f"the outputs do not tell what the model decides: {task.shapes}. Set metric to its "
            "task or to your own module:function; for a detector's raw grids, set decoder. To "
            "limit the error alone, use min_sqnr_db."
        )
        raise QuantlineError(config.about(budgets[0], message))
    return decisions or Agreement(task.kinds)


def run_original(model: Session, sample: Sample) -> list[tuple[Item, Outputs]]:
    """Run the user's own model on each part of the sample, and return its items' outputs."""
    return sample.by_item(sample.feed(), sample.run_original(model.run))


def deciding_key(config: Config) -> str:
    """Name the key to blame if the task does not fit the model."""
    metric = config.evaluation_parameters.metric
    keys = ("labels", "metric") if metric in ("top1", "top5") else ("decoder", "metric", "labels")
    return next((key for key in keys if config.value(key)), "data_dir")


def items_digest(items: Sequence[Item]) -> str:
    hashed = cache(file_digest)  # all sentences share one file
    return digest([(item.name, *map(hashed, item.paths)) for item in items])


def _budgets(config: Config) -> list[str]:
    return [key for key in TASK_BUDGETS if key in config.budgets]


def _is_counted(config: Config) -> bool:
    """Tell whether `min_agreement` will be held against a count on `data_dir`."""
    return "min_agreement" in config.budgets and bool(config.evaluation_parameters.data_dir)


def _limits(
    config: Config, decisions: Decisions[Any], model: Session, data: EvaluationData | None
) -> list[Limit]:
    settings, limits = config.quantization_parameters, []
    if settings.min_agreement is not None:
        limits.append(agreement_limit(decisions, settings.min_agreement, _is_counted(config)))
    if (drop := settings.max_accuracy_drop) is not None and isinstance(decisions, UserMetric):
        limits.append(Limit((decisions.lead,), drop / decisions.unit, decisions.lead, is_drop=True))
    elif drop is not None and isinstance(decisions, Perplexity):
        # The mean surprise rises by about the divergence, which varies far less between texts.
        most = math.log1p(drop / 100) * PERPLEXITY_SHARE
        limits.append(Limit((DIVERGENCE,), most, "nats of KL divergence", is_drop=True))
    elif drop is not None and data:
        wrong = _share_wrong(config, decisions, model, data) if decisions.has_labels else 0
        limits.append(drop_limit(decisions, drop, len(data.items), wrong))
    return limits


def _share_wrong(
    config: Config, decisions: Decisions[Any], model: Session, data: EvaluationData
) -> float:
    """Estimate how much of its first figure the float model loses on the labelled samples."""
    items = data.items[:: math.ceil(len(data.items) / _LABELLED_EXAMPLES)]
    samples = data.dataset.samples(items, config.input_parameters.input_batch)
    pairs = (pair for sample in samples for pair in run_original(model, sample))
    scores = [score for item, out in pairs for score in decisions.compare(item, out, out).scores]
    right = [s.reference for s in scores if s.kind == "correct" and s.name == scores[0].name]
    return 1 - sum(right) / len(right) if right else 1


def _finds_something(decisions: Decisions[Any], task: Task, limit: Limit) -> bool:
    rows = [decisions.tally(item, outputs, outputs) for item, outputs in task.examples]
    return limit.estimate(decisions.tallies(rows)) is not None
