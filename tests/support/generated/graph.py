"""One random graph from a seed."""

from dataclasses import dataclass, replace

import numpy as np
import onnx

from generated.arithmetic import ARITHMETIC
from generated.draft import Draft, Feed, Step, Tensor, sample
from generated.layers import LAYERS
from generated.movement import MOVEMENT
from generated.quirks import add_quirks

_ATTEMPTS = 20


@dataclass(frozen=True)
class Generated:
    model: onnx.ModelProto
    inputs: list[Tensor]
    steps: list[str]

    def feed(self, seed: int, vary_sizes: bool) -> Feed:
        arrays = sample(self.inputs, seed, seed % 3 * vary_sizes).values()
        # Initializers that are listed as inputs come last.
        return {value.name: a for value, a in zip(self.model.graph.input, arrays, strict=False)}


def generate(seed: int) -> Generated:
    random = np.random.default_rng(seed)
    draft = Draft(random, int(random.integers(7, 24)), [], [])
    draft.inputs += _inputs(draft)
    draft.tensors += draft.inputs
    kinds = [LAYERS] * draft.between(1, 4)
    kinds += [draft.pick(ARITHMETIC, ARITHMETIC, MOVEMENT) for _ in range(draft.between(1, 8))]
    steps = [_grow(draft, kinds[index]) for index in random.permutation(len(kinds))]
    model = _finished(draft, _outputs(draft))
    add_quirks(model, random)
    return Generated(model, draft.inputs, [step for step in steps if step])


def _finished(d: Draft, outputs: list[Tensor]) -> onnx.ModelProto:
    """onnx and onnxruntime can disagree on a pool's size. The outputs' axes are then left open."""
    model = d.model([tensor.declared() for tensor in outputs])
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return d.model([replace(t, dynamic=frozenset(range(t.rank))).declared() for t in outputs])
    return model


def _inputs(d: Draft) -> list[Tensor]:
    rank = d.pick(2, 3, 3, 4, 4, 4, 4, 5)
    channels = d.pick(8, 24, 64) if rank == 2 else d.pick(1, 3, 4, 6, 8, 16)
    sides = [d.between(4, {3: 24, 4: 10, 5: 5}[rank]) for _ in range(rank - 2)]
    dynamic = frozenset(d.pick((), (), (0,), (0,), (0, *range(2, rank)), range(2, min(3, rank))))
    shape = (d.pick(1, 1, 2, 3), channels, *sides)
    return [
        Tensor(f"x{index}", shape, dynamic, d.pick(1.0, 1.0, 1.0, 0.05, 50.0))
        for index in range(d.pick(1, 1, 1, 2))
    ]


def _grow(d: Draft, steps: tuple[Step, ...]) -> str | None:
    for _ in range(_ATTEMPTS):
        step = d.pick(*steps)
        if d.attempt(step, d.tensors[-1] if d.chance(0.75) else d.pick(*d.tensors)):
            return step.__name__
    return None


def _outputs(d: Draft) -> list[Tensor]:
    """The last result, most loose ends, and now and then an inner tensor or an input."""
    read = {name for node in d.nodes for name in node.input}
    loose = [t for t in d.tensors[len(d.inputs) :] if t.name not in read and d.chance(0.9)]
    inner = [t for t in d.tensors if d.chance(0.06)]
    return list(dict.fromkeys([d.tensors[-1], *loose, *inner]))
