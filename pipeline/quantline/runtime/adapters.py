"""Lets a model with other inputs or outputs stand in for the float model that it was made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from quantline import io_quant
from quantline.errors import QuantlineError
from quantline.export.tflite.subgraph import Subgraph
from quantline.files import shown
from quantline.runtime.protocol import Runtime, Session
from quantline.signature import Array, Feed, Outputs


class Adapter(Protocol):
    def to_inputs(self, feed: Feed) -> Feed:
        """Turn the float model's inputs into this model's."""

    def from_outputs(self, outputs: Outputs) -> Outputs:
        """Turn this model's outputs into the float model's."""


class RemovedNodes:
    """Runs the nodes that the config removed from the model's inputs and outputs."""

    def __init__(
        self,
        runtime: Runtime,
        inputs: Sequence[str],
        outputs: Sequence[str],
        before: Path,
        after: Path,
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._before, self._after = (
            runtime.open(path, shown(path), is_ours=True) for path in (before, after)
        )

    def to_inputs(self, feed: Feed) -> Feed:
        return _through(self._before, [feed[name] for name in self._inputs], self._inputs)

    def from_outputs(self, outputs: Outputs) -> Outputs:
        arrays = list(outputs.values())[
            : len(self._after.input_names)
        ]  # dumped layers follow these
        return _through(self._after, arrays, self._outputs)


class QuantizedPorts:
    """Renames, quantizes and dequantizes at the inputs and outputs of another tool's model."""

    def __init__(
        self,
        path: Path,
        inputs: list[str],
        outputs: list[str],
        interface: io_quant.Interface | None = None,
    ) -> None:
        interface = interface or io_quant.read(path)
        self._inputs = _paired(inputs, interface.inputs, "input", path)
        self._outputs = _paired(outputs, interface.outputs, "output", path)

    def to_inputs(self, feed: Feed) -> Feed:
        return {port.name: as_taken(port, feed[name]) for name, port in self._inputs.items()}

    def from_outputs(self, outputs: Outputs) -> Outputs:
        return {
            name: port.dequantize(outputs[port.name]) if port.grids else outputs[port.name]
            for name, port in self._outputs.items()
        }


class TflitePorts:
    """Lets our .tflite file stand in for its ONNX model. They differ only in signed pixels."""

    def __init__(self, subgraph: Subgraph, inner: Adapter | None) -> None:
        self._inputs, self._inner = subgraph.interface.inputs, inner

    def to_inputs(self, feed: Feed) -> Feed:
        feed = self._inner.to_inputs(feed) if self._inner else feed
        return {port.name: as_taken(port, feed[port.name]) for port in self._inputs}

    def from_outputs(self, outputs: Outputs) -> Outputs:
        return self._inner.from_outputs(outputs) if self._inner else outputs


class ForeignTflitePorts(QuantizedPorts):
    """Also moves the channels last, where that gives the shape that the file's port has."""

    def __init__(self, subgraph: Subgraph, feed: Feed, expected: Outputs, path: Path) -> None:
        super().__init__(path, list(feed), list(expected), subgraph.interface)
        self._orders: dict[str, list[int]] = {}
        self.notes: list[str] = []
        for name, port in (self._inputs | self._outputs).items():
            shape, rank = (feed | expected)[name].shape, len(port.shape or ())
            order = [0, *range(2, rank), 1]
            if list(shape) == port.shape:
                continue
            if len(shape) != rank or rank < 3 or [shape[axis] for axis in order] != port.shape:
                raise QuantlineError(
                    f"{port.name!r} has the shape {port.shape} in {shown(path)}, and the float "
                    f"model's {name!r} has {list(shape)}. Give the float model that it was made "
                    "from, and samples of that size."
                )
            self._orders[name] = order
            self.notes.append(f"{port.name!r} was taken to have its channels last, by its shape.")

    def to_inputs(self, feed: Feed) -> Feed:
        return super().to_inputs({n: x.transpose(self._order(n, x)) for n, x in feed.items()})

    def from_outputs(self, outputs: Outputs) -> Outputs:
        real = super().from_outputs(outputs)
        return {name: y.transpose(np.argsort(self._order(name, y))) for name, y in real.items()}

    def _order(self, name: str, array: Array) -> list[int]:
        return self._orders.get(name, list(range(array.ndim)))


def as_taken(port: io_quant.Tensor, array: Array) -> Array:
    return array if array.dtype.name == port.dtype else port.quantize(array)


def _through(steps: Session, arrays: Sequence[Array], names: Sequence[str]) -> Feed:
    results = steps.run(dict(zip(steps.input_names, arrays, strict=True)))
    return dict(zip(names, results.values(), strict=True))


def _paired(
    names: list[str], ports: list[io_quant.Tensor], kind: str, path: Path
) -> dict[str, io_quant.Tensor]:
    by_name = {port.name: port for port in ports}
    if set(names) <= by_name.keys():
        return {name: by_name[name] for name in names}
    if len(names) != len(ports) or (len(names) > 1 and not by_name.keys().isdisjoint(names)):
        raise QuantlineError(
            f"{shown(path)} has the {kind}s {', '.join(by_name)}, and the float model has "
            f"{', '.join(names)}. Give the float model that it was made from."
        )
    return dict(zip(names, ports, strict=True))
