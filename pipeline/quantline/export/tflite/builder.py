"""Adds tensors and operators to a subgraph. It folds constants, and does no work twice."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantline.export.tflite.subgraph import Operator, Sizes, Subgraph, Tensor
from quantline.quantize.grid import dequantize, quantize
from quantline.quantize.plan import TensorPlan
from quantline.signature import Array

Pads = Sequence[tuple[int, int]]
_IN_PLACE = ("ADD", "DIV", "MUL", "SOFTMAX", "SUB")
_SHORT_RUN = 64
_SMALL_CONSTANT = 1024  # values; a larger quantized one stays so in the file


class Builder:
    def __init__(self, reserved_names: Sequence[str], for_npu: bool) -> None:
        self.for_npu = for_npu  # else the forms that LiteRT runs fastest on a CPU are chosen
        self.node = ""  # the ONNX node that is being translated
        self.producers: dict[Tensor, Operator] = {}
        self._taken, self._made = set(reserved_names), dict[object, Tensor]()

    def add(
        self,
        code: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int] | None = None,
        kind: TensorPlan | str | None = None,
        /,
        **options: Any,
    ) -> Tensor:
        """Add an operator. Its result has the shape and the grid or type of its first input,
        unless others are given."""
        shape = inputs[0].shape if shape is None else shape
        return self.add_with_results(code, inputs, [shape], kind or kind_of(inputs[0]), **options)[
            0
        ]

    def add_with_results(
        self,
        code: str,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        kind: TensorPlan | str,
        **options: Any,
    ) -> list[Tensor]:
        results = [self._tensor(self.node, shape, kind) for shape in shapes]
        operator = Operator(code, list(inputs), results, options, self.node)
        self.producers.update(dict.fromkeys(results, operator))
        return results

    def constant(self, array: Array, grid: TensorPlan | None = None) -> Tensor:
        """Store the array as it is. With a grid, it holds that grid's integers."""
        tensor = self._tensor(f"{self.node}_constant", array.shape, grid or array.dtype.name)
        tensor.data = array
        return tensor

    def constant_like(self, values: ArrayLike, other: Tensor) -> Tensor:
        array = np.asarray(values)
        stored = quantize(array, other.grid) if other.grid else array.astype(other.dtype)
        return self.constant(stored, other.grid)

    def weight(self, integers: Array, scale: Array, axis: int) -> Tensor:
        tensor = self.constant(integers)
        tensor.weight_scale, tensor.axis = scale, axis
        return tensor

    def ints(self, values: ArrayLike) -> Tensor:
        return self.constant(np.asarray(values, np.int32))

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        while (maker := self.producers.get(tensor)) and maker.code == "RESHAPE":
            if tensor.shape == tuple(shape):
                break
            tensor = maker.inputs[0]
        if tensor.shape == tuple(shape):
            return tensor
        if tensor.data is not None:
            return self.constant(tensor.data.reshape(shape), tensor.grid)
        return self._once((tensor, "RESHAPE", *shape), lambda: self.copy(tensor, shape))

    def copy(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return self.add("RESHAPE", [tensor, self.ints(shape)], shape, newShape=list(shape))

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple(tensor.shape[axis] for axis in order)
        if tensor.data is not None:
            return self.constant(tensor.data.transpose(order), tensor.grid)
        runs = _runs(tensor.shape, order)
        if len(runs) < 2:  # only axes of size 1 move
            return self.reshape(tensor, shape)
        if len(shape) > 4:  # NPUs take four axes, so neighbours that stay together are merged
            stored = sorted(runs)
            sizes = [math.prod(tensor.shape[axis] for axis in run) for run in stored]
            tensor, order = self.reshape(tensor, sizes), [stored.index(run) for run in runs]
        moved = [tensor.shape[axis] for axis in order]
        result = self._once(
            (tensor, "TRANSPOSE", *order),
            lambda: self.add("TRANSPOSE", [tensor, self.ints(order)], moved),
        )
        return self.reshape(result, shape)

    def converted(self, tensor: Tensor, grid: TensorPlan | None) -> Tensor:
        """Return the same real values on the grid or, with none, not quantized."""
        if _same(tensor.grid, grid):
            return tensor
        if tensor.data is not None and (grid or tensor.size <= _SMALL_CONSTANT):
            real = dequantize(tensor.data, tensor.grid) if tensor.grid else tensor.data
            return self.constant(quantize(real, grid) if grid else real, grid)
        code, kind = ("QUANTIZE", grid) if grid else ("DEQUANTIZE", "float32")
        return self._once((tensor, kind), lambda: self.add(code, [tensor], None, kind))

    def padded(self, tensor: Tensor, pads: Pads, fill: float = 0.0) -> Tensor:
        if not np.any(pads):
            return tensor
        shape = [size + sum(ends) for size, ends in zip(tensor.shape, pads, strict=True)]
        *lead, width, channels = tensor.shape if len(shape) > 2 else (0, 0)
        if lead and 1 < channels < _SHORT_RUN and not (any(pads[-1]) or self.for_npu):
            # XNNPACK pads one innermost run at a time, so whole rows are far faster than pixels.
            rows = self.reshape(tensor, (*lead, width * channels))
            ends = (pads[-2][0] * channels, pads[-2][1] * channels)
            return self.reshape(self._padded(rows, [*pads[:-2], ends], fill), shape)
        return self._padded(tensor, pads, fill)

    def _padded(self, tensor: Tensor, pads: Pads, fill: float) -> Tensor:
        shape = [size + sum(ends) for size, ends in zip(tensor.shape, pads, strict=True)]
        value, zero = (self.constant_like([one], tensor) for one in (fill, 0))
        if np.array_equal(np.asarray(value.data), np.asarray(zero.data)):
            return self.add("PAD", [tensor, self.ints(pads)], shape)
        return self.add("PADV2", [tensor, self.ints(pads), value], shape)

    def sliced(self, tensor: Tensor, ranges: dict[int, range]) -> Tensor:
        """Keep these indices along these axes."""
        kept = [ranges.get(axis, range(size)) for axis, size in enumerate(tensor.shape)]
        if kept == list(map(range, tensor.shape)):
            return tensor
        shape, starts = list(map(len, kept)), self.ints([one.start for one in kept])
        if all(one.step == 1 for one in kept):
            return self.add("SLICE", [tensor, starts, self.ints(shape)], shape)
        ends, steps = self.ints([one.stop for one in kept]), self.ints([one.step for one in kept])
        to_first = sum(1 << axis for axis, one in enumerate(kept) if one.stop < 0)
        return self.add("STRIDED_SLICE", [tensor, starts, ends, steps], shape, endMask=to_first)

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("CONCATENATION", parts, shape, axis=axis)

    def gathered(self, tensor: Tensor, axis: int, indices: Array) -> Tensor:
        """Pick along an axis. A few runs of neighbours become slices, which NPUs can do."""
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        if len(runs) <= 4:
            parts = [self.sliced(tensor, {axis: range(run[0], run[-1] + 1)}) for run in runs]
            return self.joined(parts, axis)
        shape = with_size(tensor.shape, axis, len(indices))
        return self.add("GATHER", [tensor, self.ints(indices)], shape, axis=axis)

    def finish(self, inputs: list[Tensor], outputs: list[Tensor]) -> Subgraph:
        """Return the subgraph of the operators that the outputs need."""
        needed, kept = set(outputs), []
        for operator in reversed(dict.fromkeys(self.producers.values())):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        return Subgraph(inputs, outputs, list(self._safe_from_sharing(kept[::-1], outputs)))

    def _safe_from_sharing(
        self, operators: list[Operator], outputs: list[Tensor]
    ) -> Iterator[Operator]:
        """Copy a tensor that LiteRT's own kernels would overwrite while it is still needed.

        They work in place, and a RESHAPE shares its input's memory. Along a chain of both, the
        memory planner overlooks the other readers of the tensors in the middle.
        """
        readers = Counter([*outputs, *(tensor for one in operators for tensor in one.inputs)])
        overwritten = {t for one in operators if one.code in _IN_PLACE for t in one.inputs}
        for operator in operators:
            source = operator.inputs[0]
            maker = self.producers.get(source)
            is_chain = operator.code == "RESHAPE" and operator.outputs[0] in overwritten
            if is_chain and maker and maker.code in _IN_PLACE and readers[source] > 1:
                self.node, whole = operator.node, [[0] * len(source.shape), source.shape]
                operator.inputs[0] = self.add("SLICE", [source, *map(self.ints, whole)])
                yield self.producers[operator.inputs[0]]
            yield operator

    def _once(self, key: object, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _tensor(self, wanted: str, shape: Sequence[int], kind: TensorPlan | str) -> Tensor:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        dtype, grid = (kind, None) if isinstance(kind, str) else (kind.dtype, kind)
        return Tensor(name, dtype, tuple(map(int, shape)), grid)


def kind_of(tensor: Tensor) -> TensorPlan | str:
    return tensor.grid or tensor.dtype


def with_size(shape: Sizes, axis: int, size: int) -> Sizes:
    return *shape[:axis], size, *shape[axis + 1 :]


def _same(one: TensorPlan | None, other: TensorPlan | None) -> bool:
    if one is None or other is None:
        return one is other
    same_scale = math.isclose(one.scale, other.scale, rel_tol=1e-7)
    return same_scale and (one.dtype, one.zero_point) == (other.dtype, other.zero_point)


def _runs(shape: Sizes, order: Sequence[int]) -> list[list[int]]:
    """Group the axes longer than 1, in their new order, into runs that were neighbours before."""
    long, runs = [axis for axis, size in enumerate(shape) if size > 1], list[list[int]]()
    for axis in (axis for axis in order if axis in long):
        if runs and long.index(axis) == long.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs
