"""PyTorch modules as ONNX files."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.cache import Feed


def export(
    module: Any,
    example: Feed,
    outputs: Sequence[str],
    destination: Path,
    dynamic: dict[str, dict[int, str]] | None = None,
    dynamo: bool = False,
) -> None:
    """The module takes the example's names as keywords, and its result has the outputs' names."""
    import torch  # takes seconds to load, and a run from the cache does not need it

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            result = self.model(**dict(zip(example, tensors, strict=True)))
            return tuple(result[name] for name in outputs)

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Positional().eval(),
            tuple(map(torch.from_numpy, example.values())),
            str(destination),
            input_names=list(example),
            output_names=list(outputs),
            dynamic_axes=dynamic,
            opset_version=None if dynamo else 17,
            dynamo=dynamo,
            external_data=False,
        )
