"""Opens `data_dir`, with the labels of its items."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantline.config.plugins import is_reference
from quantline.config.schema import TASK_BUDGETS, Config
from quantline.data.dataset import Dataset
from quantline.data.labels import Labels, column_labels, folder_labels, loose_files, read_labels
from quantline.data.listing import list_inputs
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.files import printable, shown
from quantline.metrics.tasks.base import GroundTruth
from quantline.metrics.tasks.user import compares_models
from quantline.signature import InputSpec
from quantline.workflow.preprocess import read_options
from quantline.workflow.request import Context, Request

_LEAST_TO_SPLIT, _MOST_CHOOSING = 20, 256  # items
_OWN_LABELS = ("detections", "map", "masks")  # tasks whose labels are no lines of text


@dataclass(frozen=True)
class EvaluationData:
    dataset: Dataset
    items: Sequence[Item]  # those to score
    truth: GroundTruth
    notes: Sequence[str]
    choosing: Sequence[Item] = ()  # those set aside for the search


def open_evaluation_data(
    context: Context, request: Request, inputs: Sequence[InputSpec]
) -> EvaluationData:
    config, settings = request.config, request.config.evaluation_parameters
    with config.blaming("data_dir"):
        listings = list_inputs(list(map(context.archives.folder, settings.data_dir)), inputs)
        dataset = Dataset(inputs, [listing.files for listing in listings], read_options(request))
    path = settings.labels if settings.metric != "detections" else None
    path = path and context.archives.folder(path)
    labels, remarks = _labels(config, dataset, path)
    items = [item for item in dataset.items if not labels.by_item or item.name in labels.by_item]
    if missing := [
        item.name for item in dataset.items if labels.by_item and item.name not in labels.by_item
    ]:
        what, where = (
            ("files", f" in {shown(settings.labels)}") if settings.labels else ("sentences", "")
        )
        remarks.append(
            f"{len(missing)} of {len(dataset.items)} {what} have no label{where} and are left "
            f"out, first {missing[0]}."
        )
    notes = [*dataset.notes, *(note for listing in listings for note in listing.notes), *remarks]
    notes = list(map(printable, notes))
    truth, choosing = GroundTruth(items, labels, path, dataset.image_reader), list[Item]()
    if needs_labelled_samples(config) and len(items) >= _LEAST_TO_SPLIT:
        count = min(len(items) // 2, _MOST_CHOOSING)
        choosing = [items[number * len(items) // count] for number in range(count)]
    taken = set(choosing)
    return EvaluationData(dataset, [i for i in items if i not in taken], truth, notes, choosing)


def needs_labelled_samples(config: Config) -> bool:
    """Tell whether a budget is on the user's own function, which only `data_dir` can satisfy."""
    settings = config.evaluation_parameters
    has_budget = not set(TASK_BUDGETS).isdisjoint(config.budgets)
    if not (has_budget and config.searches and settings.data_dir):
        return False
    with config.blaming("metric"):
        is_own = is_reference(settings.metric or "")
        return is_own and (settings.labels is not None or not compares_models(config))


def _labels(config: Config, dataset: Dataset, path: Path | None) -> tuple[Labels, list[str]]:
    items, settings = dataset.items, config.evaluation_parameters
    if dataset.sentences and settings.labels:
        message = "sentences take theirs from a column or field named `label`. Remove this key."
        raise QuantlineError(config.about("labels", message))
    if dataset.sentences:
        return column_labels({item.name: dataset.sentence_of(item) for item in items}), []
    is_annotation = path is not None and (path.is_dir() or path.suffix.lower() == ".json")
    if settings.metric in _OWN_LABELS or (is_annotation and not settings.metric):
        return Labels(), []
    if path is None:
        return folder_labels(items), loose_files(items)
    with config.blaming("labels"):
        labels = read_labels(path, items, joins_words=is_reference(settings.metric or ""))
        # A classifier knows its count of classes, and then says for itself what is doubtful.
        is_classifier = settings.metric in (None, "top1", "top5")
        return labels, labels.notes + ([] if is_classifier else labels.for_classes(None)[1])
