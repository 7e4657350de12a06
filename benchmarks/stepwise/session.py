"""An onnxruntime session for models whose outputs are fed back."""

from pathlib import Path

import numpy as np

from benchmarks.cache import Feed
from benchmarks.errors import BenchmarkError
from benchmarks.runtime import Model


class Session(Model):
    """Takes from a feed only the inputs that the model has, and always computes every output."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._inputs = [port.name for port in self._session.get_inputs()]

    def step(self, feed: Feed) -> Feed:
        try:
            outputs = self._session.run(self._outputs, {name: feed[name] for name in self._inputs})
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise BenchmarkError(f"{self._file_name} does not run: {error}") from error
        return dict(zip(self._outputs, outputs, strict=True))

    def run(self, feed: Feed, outputs: int = 1) -> np.ndarray:
        return self.step(feed)[self._outputs[0]]
