"""Random samples, for trying a model's speed and size without any data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantline.data.samples import Sources
from quantline.signature import Array, InputSpec

COUNT, SEED = 10, 42
_MAX_INDEX = 1000
_SIZES = {2: (1, 16), 4: (1, 3, 32, 32)}  # for dynamic axes, by rank; otherwise 1


def random_sources(specs: Sequence[InputSpec]) -> list[Sources]:
    readers = [
        RandomReader(replace(spec, samples_are_normalized=False), stream)
        for stream, spec in enumerate(specs)
    ]
    return [[(reader, [Path(f"random-{n}")]) for reader in readers] for n in range(COUNT)]


def random_shape(spec: InputSpec) -> tuple[int, ...]:
    shape = spec.shape if spec.shape is not None else (1,)
    sizes = _SIZES.get(len(shape), (1,) * len(shape))
    if len(shape) == 4 and spec.train_layout == "NHWC":
        sizes = (sizes[0], *sizes[2:], sizes[1])
    return tuple(size or default for size, default in zip(shape, sizes, strict=True))


@dataclass(frozen=True)
class RandomReader:
    spec: InputSpec
    stream: int

    def read(self, paths: Sequence[Path]) -> Array:
        spec, shape = self.spec, random_shape(self.spec)
        number = int(paths[0].name.rpartition("-")[2])
        random = np.random.default_rng([SEED, self.stream, number])
        if spec.is_image:
            return random.integers(0, 256, shape, np.uint8)
        if spec.dtype.kind == "f":  # 0–1 after the config's normalization, if it has one
            values = np.asarray(random.random(shape), spec.dtype)
            return replace(spec, samples_are_normalized=True).unnormalized(values)
        if spec.dtype.kind == "b":
            return np.asarray(random.random(shape) < 0.5)
        if spec.table_rows or spec.dtype.itemsize < 4:
            end = min(spec.table_rows or _MAX_INDEX, _MAX_INDEX, np.iinfo(spec.dtype).max + 1)
            return np.asarray(random.integers(0, end, shape), spec.dtype)
        return np.ones(shape, spec.dtype)  # masks and lengths break on large numbers
