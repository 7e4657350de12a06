"""Opens `data_dir`, with the labels of its items."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantline.config.schema import Config
from quantline.data.dataset import Dataset
from quantline.data.labels import Labels, column_labels, folder_labels, loose_files, read_labels
from quantline.data.listing import list_inputs
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import InputSpec
from quantline.workflow.preprocess import read_options
from quantline.workflow.request import Context, Request


@dataclass(frozen=True)
class EvaluationData:
    dataset: Dataset
    items: Sequence[Item]  # those to score
    labels: Labels
    notes: Sequence[str]


def open_evaluation_data(
    context: Context, request: Request, inputs: Sequence[InputSpec]
) -> EvaluationData:
    config, settings = request.config, request.config.evaluation_parameters
    with config.blaming("data_dir"):
        listings = list_inputs(list(map(context.archives.folder, settings.data_dir)), inputs)
        dataset = Dataset(inputs, [listing.files for listing in listings], read_options(request))
    items, notes = dataset.items, dataset.notes + [n for listing in listings for n in listing.notes]
    if dataset.sentences:
        return _with_column_labels(config, dataset, notes)
    if settings.metric in ("detections", "map"):  # boxes are no labels of this kind
        return EvaluationData(dataset, items, Labels(), notes)
    if not settings.labels:
        return EvaluationData(dataset, items, folder_labels(items), notes + loose_files(items))
    with config.blaming("labels"):
        labels = read_labels(context.archives.folder(settings.labels), items)
    if missing := [item.name for item in items if item.name not in labels.by_item]:
        notes.append(
            f"{len(missing)} of {len(items)} files have no label in {shown(settings.labels)} and "
            f"are left out, first {missing[0]}."
        )
    return EvaluationData(dataset, [i for i in items if i.name in labels.by_item], labels, notes)


def _with_column_labels(config: Config, dataset: Dataset, notes: list[str]) -> EvaluationData:
    if config.evaluation_parameters.labels:
        message = "sentences take theirs from a column or field named `label`. Remove this key."
        raise QuantlineError(config.about("labels", message))
    items = dataset.items
    labels = column_labels({item.name: dataset.sentence_of(item) for item in items})
    if labels.by_item and (missing := [i.name for i in items if i.name not in labels.by_item]):
        note = f"{len(missing)} of {len(items)} sentences have no label and are left out"
        notes = [*notes, f"{note}, first {missing[0]}."]
        items = [item for item in items if item.name in labels.by_item]
    return EvaluationData(dataset, items, labels, notes)
