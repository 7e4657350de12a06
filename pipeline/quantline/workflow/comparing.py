"""How near a compiled folder's outputs come to onnxruntime's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from quantline.export.tflite.flatbuffer import read_subgraph
from quantline.metrics.outputs import judged_outputs
from quantline.metrics.signal import DEGRADED_DB, GOOD_DB, Energy
from quantline.runtime.adapters import TflitePorts
from quantline.runtime.compilers.loading import CompiledModel
from quantline.runtime.compilers.manifest import Comparison, Manifest, Tensor
from quantline.signature import Feed, Outputs

SAMPLES = 4  # that a build is checked on


def as_folder_takes(feeds: Sequence[Feed], folder: Path, manifest: Manifest) -> list[Feed]:
    """Convert the ONNX model's inputs, since a .tflite file may take its pixels signed."""
    if not manifest.tflite:
        return list(feeds)
    ports = TflitePorts(read_subgraph(folder / manifest.steps[0].file), None)
    return list(map(ports.to_inputs, feeds))


def outputs_of(compiled: CompiledModel, feed: Feed) -> Outputs:
    return dict(zip(compiled.output_names, compiled.run(feed), strict=True))


def compare(
    ports: Sequence[Tensor],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    ran: Literal["compiled", "parts"],
    is_sample: bool,
) -> tuple[Comparison, list[str]]:
    """Pool each output's error over the samples. Also return any note for the user."""
    energies = dict.fromkeys((port.name for port in ports), Energy())
    for pair in zip(expected, actual, strict=True):
        for port in ports:
            energies[port.name] += Energy.between(*(port.real(one[port.name]) for one in pair))
    sqnr_db = {name: energy.sqnr_db for name, energy in energies.items()}
    judged = judged_outputs({name: expected[0][name] for name in sqnr_db})
    worst = min(judged or sqnr_db, key=sqnr_db.__getitem__)
    comparison = Comparison(
        ran=ran,
        input="sample" if is_sample else "random",
        samples=len(expected),
        sqnr_db={name: round(value, 1) for name, value in sqnr_db.items()},
        matches=sqnr_db[worst] >= DEGRADED_DB,
    )
    note = (
        f"The output {worst} differs from onnxruntime's ({sqnr_db[worst]:.1f} dB). "
        "Check it on your own data before you deploy it, or use another back end."
    )
    return comparison, [note] * (sqnr_db[worst] < GOOD_DB)
