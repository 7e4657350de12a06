"""Random samples, for trying a model's speed and size without any data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantline.data.limits import require_affordable
from quantline.data.samples import Sample, Sources
from quantline.signature import Array, InputSpec, Shapes, layout_of

COUNT, SEED = 10, 42
_MAX_INDEX = 1000
_TRIED_SIDES = (64, 48, 224)  # for an image's dynamic height and width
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
        require_affordable(spec.name, shape)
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


def trial_samples(specs: Sequence[InputSpec], shapes: Shapes) -> Iterator[Sample]:
    """Yield a random sample for each image size that is worth trying, as models differ in that."""
    for side in _TRIED_SIDES:
        yield Sample([random_sources([_sized(spec, shapes, side) for spec in specs])[0]])


def _sized(spec: InputSpec, shapes: Shapes, side: int) -> InputSpec:
    if spec.name in shapes:
        given = tuple(shapes[spec.name])
        if spec.shape is not None and len(spec.shape) == len(given):
            given = tuple(size or own for size, own in zip(given, spec.shape, strict=True))
        spec = replace(spec, shape=given)
    if spec.shape is None or len(spec.shape) != 4:
        return spec
    defaults = (1, side, side, 3) if layout_of(spec.shape) == "NHWC" else (1, 3, side, side)
    shape = tuple(own or size for own, size in zip(spec.shape, defaults, strict=True))
    return replace(spec, shape=shape)
