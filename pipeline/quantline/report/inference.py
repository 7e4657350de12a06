"""For `infer`: the files to run, a few rows about each output, and dumping the outputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantline.config.schema import Config
from quantline.data.dataset import Dataset, Inference, is_image, list_all
from quantline.data.dump import file_name
from quantline.data.listing import input_folders
from quantline.errors import QuantlineError
from quantline.files import replacing, shown
from quantline.metrics.boxes import detect, form_of
from quantline.metrics.output_kinds import answer, class_scores, kind_of, probabilities, top_classes
from quantline.metrics.outputs import is_numeric
from quantline.metrics.signal import Energy, holds_labels
from quantline.signature import Array, InputSpec, shape_text

MODELS = ("float", "quantized")
_TOP = 5


@dataclass(frozen=True)
class OutputView:
    title: str
    rows: list[tuple[str, ...]]  # a caption, then a cell for each model


def datasets_of(
    config: Config, inputs: Sequence[InputSpec], paths: Sequence[Path]
) -> list[Dataset]:
    """Images and tensors are read differently, so a mixture gives two."""
    for path in paths:
        if not path.exists():
            raise QuantlineError(
                f"{shown(path)} does not exist. Give an image, a tensor file or a folder of them."
            )
    names = [spec.name for spec in inputs]
    if len(names) > 1 and len(paths) == 1 and paths[0].is_dir():
        paths = input_folders(paths[0], names)
    columns = [list_all(path).files if path.is_dir() else [path] for path in paths]
    files = list(dict.fromkeys(file for column in columns for file in column))
    if len(names) == 1:
        groups = ([f for f in files if is_image(f)], [f for f in files if not is_image(f)])
        return [Dataset(config, inputs, [group]) for group in groups if group]
    if all(file.suffix.lower() == ".npz" for file in files):
        return [Dataset(config, inputs, [files] * len(names))]
    if len(paths) != len(names):
        raise QuantlineError(
            f"The model has {len(names)} inputs: {'; '.join(names)}. Give a file or a folder for "
            "each, in that order; or .npz files; or a folder with a subfolder named after each."
        )
    return [Dataset(config, inputs, columns)]


def views(inference: Inference) -> list[OutputView]:
    found = []
    for name, reference in inference.outputs[0].items():
        if not is_numeric(reference):
            cells = (f"{outputs[name]!s:.200}" for outputs in inference.outputs)
            found.append(OutputView(name, [("value", *cells)]))
            continue
        arrays = [outputs[name] for outputs in inference.outputs]
        columns = [_describe(name, array, reference) for array in arrays]
        rows = [
            (caption, *(column.get(caption, "") for column in columns))
            for caption in dict.fromkeys(caption for column in columns for caption in column)
        ]
        if len(arrays) > 1 and reference.size and not holds_labels(reference):
            error = Energy.between(*arrays)
            rows += [("SQNR", "", f"{error.sqnr_db:.1f} dB"), ("cosine", "", f"{error.cosine:.5f}")]
        found.append(OutputView(f"{name} {shape_text(reference.shape)}", rows))
    return found


def _describe(name: str, output: Array, reference: Array) -> dict[str, str]:
    kind = kind_of(name, reference)
    if kind == "classes" and (scores := class_scores(output)) is not None:
        shares, best = probabilities(scores), top_classes(scores, _TOP)
        if len(scores) > 1:
            return {
                f"item {n}": f"class {c} ({shares[n, c]:.1%})" for n, c in enumerate(best[:, 0])
            }
        return {f"top {n}": f"class {c} ({shares[0, c]:.1%})" for n, c in enumerate(best[0], 1)}
    if kind == "boxes" and (form := form_of(reference)):
        lines = {"found": answer(kind, output, reference)}
        boxes = detect(output, form)[0]
        for n in range(min(_TOP, len(boxes))):
            corners = " ".join(f"{value:z.0f}" for value in boxes.corners[n])
            lines[f"box {n + 1}"] = f"class {boxes.classes[n]} ({boxes.scores[n]:.0%}) at {corners}"
        return lines
    if kind == "labels":
        return {"values": answer(kind, output, reference)}
    values = output.astype(np.float64).ravel()
    lines = {"values": " ".join(f"{v:.3g}" for v in values[:3]) + " …" * (values.size > 3)}
    if values.size > 3:
        lines["range"] = f"{values.min():.4g} to {values.max():.4g}"
        lines["mean, std"] = f"{values.mean():.4g}, {values.std():.4g}"
    return lines


class Dump:
    """Writes `float/` and `quantized/` under one folder, with the same names in both."""

    def __init__(
        self, folder: Path, datasets: Sequence[Dataset], data_folders: Iterable[Path]
    ) -> None:
        self._folder = folder
        items = [item for dataset in datasets for item in dataset.items]
        self._stems = dict(zip(items, _distinct([i.name for i in items], _stem), strict=True))
        # Whatever the outputs are called, nothing that is read may lie where they go.
        read = [*(path for item in items for path in item.paths), *data_folders]
        for written in ((folder / model).resolve() for model in MODELS):
            for path in read:
                if path.resolve().is_relative_to(written) or written.is_relative_to(path.resolve()):
                    raise QuantlineError(
                        f"--dump {shown(folder)} would write among the samples at {shown(path)}. "
                        "Give a folder apart from them."
                    )

    def write(self, inference: Inference) -> None:
        for model, outputs in zip(MODELS, inference.outputs, strict=False):
            names = [name for name, output in outputs.items() if is_numeric(output)]
            for name, ending in zip(names, _distinct(names, file_name), strict=True):
                stem = self._stems[inference.item] + f".{ending}" * (len(names) > 1)
                path = self._folder / model / f"{stem}.npy"
                with replacing(path) as temporary, temporary.open("wb") as stream:
                    np.save(stream, outputs[name])


def _stem(name: str) -> str:
    return name.removesuffix(Path(name).suffix)


def _distinct(names: Sequence[str], shorten: Callable[[str], str]) -> list[str]:
    """Short names, numbered where they would collide, also where letter case is ignored."""
    taken: set[str] = set()
    found = []
    for short in map(shorten, names):
        name, number = short, 1
        while name.casefold() in taken:
            number += 1
            name = f"{short}_{number}"
        taken.add(name.casefold())
        found.append(name)
    return found
