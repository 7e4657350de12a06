"""`bench.npz`: what `quantline bench` needs on a machine that has only the folder.

It holds neither the float weights nor a sample. Both are drawn at random when it is read.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from pydantic import BaseModel

from quantline.data.noise import Noise, noisy_feeds
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.editing import all_initializers
from quantline.graph.io import serialize
from quantline.graph.standardize import standardize
from quantline.runtime.compilers.manifest import BENCH_FILE
from quantline.signature import Array, Feed, Outputs

_KEPT_VALUES = 1024  # of each output
_SMALL_WEIGHT, _SMALL_VECTOR = 64, 4096  # up to these sizes a constant is stored as it is
_WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)


class _Index(BaseModel):
    inputs: dict[str, Noise]
    output_sizes: list[dict[str, int]]  # for each feed
    weights: dict[int, Noise]  # by position among the initializers, as subgraphs may share names


@dataclass(frozen=True)
class BenchFile:
    feeds: list[Feed]
    expected: list[Outputs]  # cut as `excerpts` does
    float_model: ir.Model | None  # with random weights
    output_sizes: list[dict[str, int]]

    def excerpts(self, results: Sequence[Outputs]) -> list[Outputs]:
        """Cut the outputs for `feeds` down to the values that `expected` has."""
        return [
            {name: _excerpt(outputs[name], size) for name, size in sizes.items()}
            for outputs, sizes in zip(results, self.output_sizes, strict=True)
        ]


def write_bench_file(
    folder: Path, inputs: dict[str, Noise], expected: Sequence[Outputs], model: ir.Model | None
) -> None:
    """Save the outputs that `noisy_feeds(inputs)` should give, and the float model's graph."""
    arrays = {
        f"expected_{number}_{position}": _excerpt(output, output.size)
        for number, outputs in enumerate(expected)
        for position, output in enumerate(outputs.values())
    }
    sizes = [{name: output.size for name, output in outputs.items()} for outputs in expected]
    index = _Index(inputs=inputs, output_sizes=sizes, weights={})
    if model is not None:
        graph, index.weights = _without_weights(model)
        arrays["graph"] = np.frombuffer(graph, np.uint8)
    arrays["index"] = np.frombuffer(index.model_dump_json().encode(), np.uint8)
    np.savez_compressed(folder / BENCH_FILE, allow_pickle=False, **arrays)


def read_bench_file(folder: Path) -> BenchFile:
    try:
        with np.load(folder / BENCH_FILE) as arrays:
            index = _Index.model_validate_json(arrays["index"].tobytes())
            expected = [
                {name: arrays[f"expected_{number}_{n}"] for n, name in enumerate(sizes)}
                for number, sizes in enumerate(index.output_sizes)
            ]
            graph = arrays["graph"].tobytes() if "graph" in arrays else None
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise QuantlineError(
            f"Cannot read {shown(folder / BENCH_FILE)}: {error}. Compile the model again."
        ) from error
    model = _with_weights(graph, index.weights) if graph else None
    return BenchFile(noisy_feeds(index.inputs, len(expected)), expected, model, index.output_sizes)


def _excerpt(output: Array, size: int) -> Array:
    """Pick the same places from any output that should have `size` values. What it lacks is 0."""
    values = output.ravel()
    if size <= _KEPT_VALUES:
        return values
    values = np.pad(values, (0, max(0, size - values.size)))
    return values[np.random.RandomState(0).randint(size, size=_KEPT_VALUES, dtype=np.int64)]


def _without_weights(model: ir.Model) -> tuple[bytes, dict[int, Noise]]:
    model, weights = model.clone(), {}
    standardize(model)  # a Constant node may hold a weight
    for position, value in enumerate(all_initializers(model)):
        tensor = value.const_value
        if tensor is None or tensor.dtype not in _WEIGHT_TYPES:
            continue
        is_vector = tensor.size == max(tensor.shape.numpy(), default=1)
        if tensor.size > (_SMALL_VECTOR if is_vector else _SMALL_WEIGHT):
            weights[position] = Noise.like(tensor.numpy())
            value.const_value = ir.tensor(np.zeros(0, tensor.dtype.numpy()), name=value.name)
    return serialize(model), weights


def _with_weights(graph: bytes, weights: dict[int, Noise]) -> ir.Model:
    model = ir.from_proto(onnx.load_model_from_string(graph))
    values = all_initializers(model)
    for position, noise in weights.items():
        value = values[position]
        value.const_value = ir.tensor(noise.draw(position), name=value.name)
        value.shape = ir.Shape(noise.shape)
    return model
