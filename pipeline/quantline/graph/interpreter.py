"""Runs a model's pieces in order, and does the work of If, Loop and Scan between them.

A runtime shows only the main graph's tensors. This way, those in a body can be seen and changed.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from quantline.graph.control_flow import Body
from quantline.graph.editing import attribute, constant, name_of
from quantline.graph.segments import Block, Pieces, Segment
from quantline.signature import Array, Feed, Outputs

_Operands = Sequence[Array | None]


class Interpreter(ABC):
    """One run. `tensors` holds the latest value of each tensor that has crossed a cut."""

    def __init__(self, feed: Feed) -> None:
        self.tensors = dict(feed)

    @abstractmethod
    def run_segment(self, segment: Segment, inputs: Feed) -> Outputs: ...

    def read(self, value: ir.Value, readers: Sequence[ir.Node]) -> Array:
        array = constant(value)
        return self.tensors[name_of(value)] if array is None else array

    def write(self, tensors: Outputs) -> None:
        self.tensors |= tensors

    def run(self, pieces: Pieces) -> None:
        for piece in pieces:
            if isinstance(piece, Segment):
                inputs = {name_of(value): self.read(value, piece.nodes) for value in piece.inputs}
                self.write(self.run_segment(piece, inputs))
            else:
                body = piece.bodies[0][0]
                operands = [self.read(v, [body.entry]) if v else None for v in body.operands]
                run = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[piece.owner.op_type]
                names = map(name_of, piece.owner.outputs)
                self.write(dict(zip(names, run(piece, operands), strict=False)))

    def _body(self, body: Body, pieces: Pieces, inputs: Sequence[Array]) -> list[Array]:
        self.write(dict(zip(map(name_of, body.inputs), inputs, strict=True)))
        self.write({name_of(own): self.read(v, [body.entry]) for own, v in body.captured.items()})
        self.run(pieces)
        return [self.read(value, ()) for value in body.results]

    def _if(self, block: Block, operands: _Operands) -> list[Array]:
        taken = "then_branch" if np.all(operands[0]) else "else_branch"
        return self._body(*next(one for one in block.bodies if one[0].attribute_name == taken), [])

    def _loop(self, block: Block, operands: _Operands) -> list[Array]:
        ((body, pieces),), (limit, condition, *given) = block.bodies, operands
        carried, turns = [array for array in given if array is not None], []
        ranks = [len(value.shape or ()) for value in body.inputs[:2]]
        goes_on = condition is None or bool(condition.all())
        for turn in itertools.count() if limit is None else range(limit.item()):
            if not goes_on:
                break
            counters = np.full([1] * ranks[0], turn, np.int64), np.ones([1] * ranks[1], bool)
            verdict, *results = self._body(body, pieces, [*counters, *carried])
            goes_on, carried = bool(verdict.all()), results[: len(carried)]
            turns.append(results[len(carried) :])
        return carried + _stacked(turns, body.results[1 + len(carried) :])

    def _scan(self, block: Block, operands: _Operands) -> list[Array]:
        ((body, pieces),), given = block.bodies, [array for array in operands if array is not None]
        count = len(given) - attribute(block.owner, "num_scan_inputs")

        def settings(side: str) -> Iterator[tuple[int, int]]:
            keys = (f"scan_{side}_{key}" for key in ("axes", "directions"))
            axes, backward = (attribute(block.owner, key, itertools.repeat(0)) for key in keys)
            return zip(axes, (-1 if flag else 1 for flag in backward), strict=False)

        scanned = zip(given[count:], settings("input"), strict=False)
        rows = [np.moveaxis(array, axis, 0)[::step] for array, (axis, step) in scanned]
        carried, turns = given[:count], []
        for parts in zip(*rows, strict=True):
            results = self._body(body, pieces, [*carried, *(np.array(p, order="C") for p in parts)])
            carried = results[:count]
            turns.append(results[count:])
        stacks = zip(_stacked(turns, body.results[count:]), settings("output"), strict=False)
        return carried + [np.moveaxis(a[::step], 0, axis).copy() for a, (axis, step) in stacks]


def _stacked(turns: Sequence[Sequence[Array]], values: Sequence[ir.Value]) -> list[Array]:
    """Stack each value's turns. With no turn, an axis of unknown size is empty, as in a runtime."""
    if turns:
        return [np.stack(arrays) for arrays in zip(*turns, strict=True)]
    shapes = ([0, *(n if isinstance(n, int) else 0 for n in v.shape or ())] for v in values)
    dtypes = ((value.dtype or ir.DataType.FLOAT).numpy() for value in values)
    return list(map(np.zeros, shapes, dtypes))
