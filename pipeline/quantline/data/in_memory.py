"""Samples that a program holds in memory, saved as the files that the stages read."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quantline.data.dump import save_array
from quantline.errors import QuantlineError
from quantline.signature import Array, Feed, InputSpec, fits, shape_text


def save_dataset(
    dataset: object, inputs: Sequence[InputSpec], folder: Path, limit: int, label: str
) -> None:
    """Save a data set as `<input position>/<label>_<item>_<row>.npy` under `folder`."""
    count = 0
    for index, item in _items(dataset, limit):
        for row, feed in enumerate(_unbatched(_as_feed(item, inputs, index), inputs, index)):
            for position, array in enumerate(feed.values()):
                save_array(folder / str(position) / f"{label}_{index}_{row}.npy", array)
            count += 1
            if count == limit:
                return
    if not count:
        raise QuantlineError("The data set is empty. Give 20 to 100 real inputs of the model.")


def _items(dataset: Any, limit: int) -> Iterator[tuple[int, object]]:
    """Pick items evenly if indexable, as data is often sorted by class; else the first ones."""
    if isinstance(dataset, str | bytes | Path | Mapping):
        raise QuantlineError(
            f"A {type(dataset).__name__} is no data set. Give an iterable or indexable one, whose "
            "items are arrays, tuples or dicts. For a folder of files, use quantline.convert."
        )
    is_stream = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not is_stream:
        total = len(dataset)
        count = min(total, limit)
        return ((index, dataset[index]) for index in (n * total // count for n in range(count)))
    try:
        return enumerate(islice(dataset, limit))
    except TypeError as error:
        raise QuantlineError(
            f"A {type(dataset).__name__} is neither iterable nor indexable. Give a list of inputs, "
            "a generator, a Dataset or a DataLoader."
        ) from error


def _as_feed(item: Any, inputs: Sequence[InputSpec], index: int) -> Feed:
    """Match an item's arrays to the model's inputs, and leave out the rest, such as a label."""
    names = [spec.name for spec in inputs]
    if isinstance(item, Mapping):
        if missing := [name for name in names if name not in item]:
            raise QuantlineError(
                f"Item {index} has no {missing[0]!r}, only: {', '.join(map(str, item))}. "
                f"Key it by the model's inputs: {', '.join(names)}."
            )
        return {name: _as_array(item[name], index) for name in names}
    is_numbers = isinstance(item, list) and len(names) == 1 and not _holds_array(item)
    parts = item if isinstance(item, tuple | list) and not is_numbers else (item,)
    if parts and (isinstance(parts[0], Mapping | tuple) or _holds_array(parts[0])):
        return _as_feed(parts[0], inputs, index)  # as in (inputs, label)
    if len(parts) < len(names):
        raise QuantlineError(
            f"Item {index} holds {len(parts)} array(s), but the model takes {len(names)}: "
            f"{', '.join(names)}. Give a tuple in that order, or a dict."
        )
    return {name: _as_array(part, index) for name, part in zip(names, parts, strict=False)}


def _holds_array(item: object) -> bool:
    """Tell a list of inputs, as a loader makes of a tuple, from a list of numbers."""
    if not (isinstance(item, list) and item):
        return False
    is_array = hasattr(item[0], "__array__") and not isinstance(item[0], np.generic)
    return is_array or isinstance(item[0], Mapping) or _holds_array(item[0])


def _as_array(value: Any, index: int) -> Array:
    for method in ("detach", "cpu"):  # a PyTorch tensor may track gradients, or live on a GPU
        value = getattr(value, method)() if hasattr(value, method) else value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise QuantlineError(f"Item {index} does not convert to an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise QuantlineError(f"Item {index} holds {array.dtype}. Give the model's numeric inputs.")
    return array


def _unbatched(feed: Feed, inputs: Sequence[InputSpec], index: int) -> list[Feed]:
    """Cut a loader's batch into single samples, wherever the model takes those."""
    pairs = list(zip(feed.values(), inputs, strict=True))
    sizes = {len(array) if array.ndim else 0 for array, _ in pairs}
    takes_one = all(s.shape and fits((1, *array.shape[1:]), s.shape) for array, s in pairs)
    if len(sizes) == 1 and takes_one and all(array.ndim > 1 for array, _ in pairs):
        return [{n: array[row : row + 1] for n, array in feed.items()} for row in range(min(sizes))]
    for array, spec in pairs:
        shapes = (array.shape, (1, *array.shape))
        if spec.shape is not None and not any(fits(shape, spec.shape) for shape in shapes):
            raise QuantlineError(
                f"Item {index} is {shape_text(array.shape)}, but {spec.name!r} takes "
                f"{shape_text(spec.shape)}. Give each item that shape, with or without the batch."
            )
    return [feed]
