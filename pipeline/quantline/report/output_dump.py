"""Saving the outputs of `infer --dump` as .npy files."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from quantline.data.dataset import Dataset
from quantline.data.dump import file_name, save_array
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.metrics.outputs import is_numeric
from quantline.signature import Outputs

MODELS = ("float", "quantized")


class Dump:
    """A folder of outputs, with the same file names under `float/` and `quantized/`."""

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

    def write(self, item: Item, by_model: Sequence[Outputs]) -> None:
        for model, outputs in zip(MODELS, by_model, strict=False):
            names = [name for name, output in outputs.items() if is_numeric(output)]
            for name, ending in zip(names, _distinct(names, file_name), strict=True):
                stem = self._stems[item] + f".{ending}" * (len(names) > 1)
                save_array(self._folder / model / f"{stem}.npy", outputs[name])


def _stem(name: str) -> str:
    """Drop the file's suffix, and keep a sentence's line number, as in `texts.txt:12`."""
    suffix, _, line = Path(name).suffix.partition(":")
    return name.removesuffix(Path(name).suffix) + f"_{line}" * bool(suffix and line)


def _distinct(names: Sequence[str], shorten: Callable[[str], str]) -> list[str]:
    """Shorten the names, and number those that would collide in any letter case."""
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
