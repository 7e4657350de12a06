"""One random graph from a seed."""

from dataclasses import dataclass, replace

import numpy as np
import onnx

from generated.arithmetic import ARITHMETIC
from generated.control import CONTROL
from generated.draft import Draft, Feed, Step, Tensor, graphs_of, sample
from generated.einsums import EINSUMS
from generated.integers import INTEGERS, looked_up
from generated.layers import LAYERS
from generated.movement import MOVEMENT
from generated.quirks import add_quirks
from generated.recurrent import RECURRENT

STEPWISE = (CONTROL, CONTROL, CONTROL, RECURRENT, RECURRENT, INTEGERS, EINSUMS)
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


def generate(seed: int, stepwise: bool = False) -> Generated:
    """With `stepwise`, it has integer inputs, recurrent layers, Einsum or control flow."""
    random = np.random.default_rng(seed)
    draft, steps = _stepwise(random) if stepwise else _feed_forward(random)
    model = _finished(draft, _outputs(draft))
    add_quirks(model, random)
    return Generated(model, draft.inputs, [step for step in steps if step])


def _feed_forward(random: np.random.Generator) -> tuple[Draft, list[str | None]]:
    draft = Draft(random, int(random.integers(7, 24)), [], [])
    draft.inputs += _inputs(draft)
    draft.tensors += draft.inputs
    kinds = [LAYERS] * draft.between(1, 4)
    kinds += [draft.pick(ARITHMETIC, ARITHMETIC, MOVEMENT) for _ in range(draft.between(1, 8))]
    return draft, [_grow(draft, kinds[index]) for index in random.permutation(len(kinds))]


def _stepwise(random: np.random.Generator) -> tuple[Draft, list[str | None]]:
    d = Draft(random, int(random.integers(11, 24)), [], [], probes=12)
    shape = (d.pick(1, 1, 2, 3), d.pick(1, 4, 7, 12), d.pick(8, 16, 32))
    sequence = Tensor("x0", shape, frozenset(d.pick((), (0,), (1,), (0, 1))))
    if d.chance(0.2):
        d.tensors.append(replace(sequence, name=looked_up(d, sequence)[0]))
    else:
        d.inputs += [sequence] if d.chance(0.5) else _inputs(d)
        d.tensors += d.inputs
    kinds = [d.pick(*STEPWISE) for _ in range(d.pick(1, 1, 2, 3))] + [LAYERS] * d.between(0, 2)
    kinds += [d.pick(ARITHMETIC, ARITHMETIC, MOVEMENT) for _ in range(d.between(0, 4))]
    steps = [_grow(d, kinds[index]) for index in random.permutation(len(kinds))]
    while not {step.__name__ for kind in STEPWISE for step in kind} & set(steps):
        steps.append(_grow(d, d.pick(*STEPWISE)))
    return d, steps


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
    read = {name for g in graphs_of(d.model([]).graph) for node in g.node for name in node.input}
    loose = [t for t in d.tensors if t not in d.inputs and t.name not in read and d.chance(0.9)]
    inner = [t for t in d.tensors if d.chance(0.06)]
    return list(dict.fromkeys([d.tensors[-1], *loose, *inner]))
