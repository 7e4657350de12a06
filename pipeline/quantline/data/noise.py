"""Random arrays that resemble a given one, without holding its content."""

import math
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from quantline.signature import Array, Feed

_MOST_MEASURED = 2**16


class Noise(BaseModel):
    """Uniform values with an array's mean and deviation, clipped to its range."""

    dtype: str
    shape: tuple[int, ...]
    mean: float
    deviation: float
    low: float
    high: float

    @classmethod
    def like(cls, array: Array) -> "Noise":
        stride = array.size // _MOST_MEASURED | 1  # odd, or it could meet one channel only
        values = array.ravel()[::stride].astype(np.float64)
        values = values[np.isfinite(values)]
        values = values if values.size else np.zeros(1)
        return cls(
            dtype=array.dtype.name,
            shape=array.shape,
            mean=values.mean(),
            deviation=values.std(),
            low=values.min(),
            high=values.max(),
        )

    def draw(self, *seed: int) -> Array:
        """Return the same values on every machine: numpy has frozen this generator's stream."""
        unit = np.random.RandomState(seed).random_sample(self.shape)
        values = self.mean + (unit - 0.5) * (math.sqrt(12) * self.deviation)
        is_whole = np.dtype(self.dtype).kind in "biu"
        values = np.clip(np.rint(values) if is_whole else values, self.low, self.high)
        return np.asarray(values, self.dtype)


def noisy_feeds(inputs: Mapping[str, Noise], count: int) -> list[Feed]:
    return [
        {name: noise.draw(number, stream) for stream, (name, noise) in enumerate(inputs.items())}
        for number in range(count)
    ]
