"""Lets a model with other inputs or outputs stand in for the float model that it was made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from quantline import io_quant
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.runtime.protocol import Runtime, Session
from quantline.signature import Feed, Outputs


class Adapter(Protocol):
    def to_inputs(self, feed: Feed) -> Feed:
        """Turn the float model's inputs into this model's."""

    def from_outputs(self, outputs: Outputs) -> Outputs:
        """Turn this model's outputs into the float model's."""


class RemovedNodes:
    """Runs the nodes that the config removed from the model's inputs and outputs."""

    def __init__(self, runtime: Runtime, inputs: Sequence[str], before: Path, after: Path) -> None:
        self._inputs = inputs
        self._before, self._after = (
            runtime.open(path, shown(path), is_ours=True) for path in (before, after)
        )

    def to_inputs(self, feed: Feed) -> Feed:
        return _through(self._before, {name: feed[name] for name in self._inputs})

    def from_outputs(self, outputs: Outputs) -> Outputs:
        names = list(outputs)[: len(self._after.input_names)]  # dumped layers follow these
        return _through(self._after, {name: outputs[name] for name in names})


class QuantizedPorts:
    """Renames, quantizes and dequantizes at the inputs and outputs of another tool's model."""

    def __init__(self, path: Path, inputs: list[str], outputs: list[str]) -> None:
        interface = io_quant.read(path)
        self._inputs = _paired(inputs, interface.inputs, "input", path)
        self._outputs = _paired(outputs, interface.outputs, "output", path)

    def to_inputs(self, feed: Feed) -> Feed:
        return {
            port.name: feed[n] if feed[n].dtype.name == port.dtype else port.quantize(feed[n])
            for n, port in self._inputs.items()
        }

    def from_outputs(self, outputs: Outputs) -> Outputs:
        return {
            name: port.dequantize(outputs[port.name]) if port.grids else outputs[port.name]
            for name, port in self._outputs.items()
        }


def _through(steps: Session, tensors: Feed) -> Feed:
    results = steps.run(dict(zip(steps.input_names, tensors.values(), strict=True)))
    return dict(zip(tensors, results.values(), strict=True))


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
