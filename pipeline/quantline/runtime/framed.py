"""A model whose boundary nodes were removed, run together with them."""

from pathlib import Path

from quantline.runtime.onnxruntime import Session
from quantline.signature import Array, Feed


class Framed:
    """Takes and gives what the model did before it was peeled."""

    def __init__(self, model: Session, input_steps: Path, output_steps: Path) -> None:
        self.model = model
        self._before, self._after = (Session(p, model.label) for p in (input_steps, output_steps))

    def model_feed(self, feed: Feed) -> Feed:
        return _through(self._before, {name: feed[name] for name in self.model.input_names})

    def run(self, feed: Feed) -> dict[str, Array]:
        names = self.model.output_names[: len(self._after.input_names)]  # dumped layers follow
        return _through(self._after, self.model.run(self.model_feed(feed), names))


def _through(steps: Session, tensors: Feed) -> Feed:
    results = steps.run(dict(zip(steps.input_names, tensors.values(), strict=True)))
    return dict(zip(tensors, results.values(), strict=True))
