"""What the rest of Quantline may ask of a runtime. Packages of any layer may import this."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from quantline.signature import Detached, Feed, Outputs

Loadable = ir.Model | Path | bytes | Detached


class Runner(Protocol):
    def run(self, feed: Feed) -> Outputs: ...


class Session(Runner, Protocol):
    """A model that a runtime has opened. `run` may be called from several threads at once."""

    input_names: list[str]
    output_names: list[str]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> Outputs:
        """Return the named outputs, or all of them."""


class Runtime(Protocol):
    """Opens models, runs them, exposes their inner tensors and times them."""

    name: str

    def open(
        self,
        model: Loadable,
        label: str,
        *,
        expose: Iterable[str] = (),
        threads: int | None = None,
        optimize: bool = True,
        pool_memory: bool = True,
        is_ours: bool = False,
    ) -> Session:
        """Load a model, by default on one worker's share of the cores.

        `expose` makes inner tensors of an `ir.Model` further outputs. Without `optimize`, the
        graph runs as it is written, with no fused kernels. A failure to load or run raises
        `RuntimeRefusal`, which calls the model `label`. If the model `is_ours`, that failure is
        a bug of ours, and raises `RuntimeError`.
        """

    def latencies(self, runs: Sequence[tuple[Session, Feed]]) -> list[list[float]]:
        """Run the sessions on their feeds in turns. Return each one's milliseconds by round."""

    def integer_kernels(self, model: Loadable, label: str) -> set[str]:
        """Return the names of the products that really run in integers, and of their operands."""
