"""The scale and zero point of an ONNX model's inputs and outputs.

This file needs only numpy, and may be copied to a device on its own:

    io = io_quant.read(session)  # or the path of an .onnx file
    x, y = io.inputs[0], io.outputs[0]
    scores = y.dequantize(session.run([y.name], {x.name: x.quantize(image)})[0])

It has three parts: the results and `read`; the tracing; a protobuf reader.
Part of Quantline, under the Apache License 2.0.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["Grid", "Interface", "ModelError", "Tensor", "read"]

STAMP_KEY = "quantline.io_quantization"
_STAMP_VERSION = 1
_TYPE_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 "
    "uint64 complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz "
    "uint4 int4 float4e2m1 float8e8m0 uint2 int2"
)
TYPES = dict(enumerate(_TYPE_NAMES.split()))  # by ONNX's number
_FLOATS = ("float16", "float32", "float64")
_NARROW = ("int8", "uint8", "int16", "uint16")
_WIDE = ("int32", "uint32", "int64", "uint64", "bool")


class ModelError(ValueError):
    """A model or values that cannot be used. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Grid:
    """A quantization: real = (q − zero_point) × scale, with numbers, or lists along `axis`."""

    dtype: str  # of q
    scale: Any  # None at ConvInteger and MatMulInteger, which have none
    zero_point: Any
    axis: int | None = None  # None beside lists: no one axis of the tensor matches them
    block_size: int | None = None


@dataclass(frozen=True)
class Tensor:
    """An input or output. It has several `grids` where the model's branches disagree."""

    name: str
    dtype: str
    shape: list[int | str | None] | None
    grids: list[Grid]

    @property
    def scale(self) -> Any:
        return self.grids[0].scale if len(self.grids) == 1 else None

    @property
    def zero_point(self) -> Any:
        return self.grids[0].zero_point if len(self.grids) == 1 else None

    @property
    def axis(self) -> int | None:
        return self.grids[0].axis if len(self.grids) == 1 else None

    def quantize(self, real: ArrayLike) -> NDArray[Any]:
        """Convert real values to what this input takes. A float input takes them as they are."""
        values = np.asarray(real)
        is_plain = not self.grids and (self.dtype in _WIDE or values.dtype.name == self.dtype)
        if self.dtype in _FLOATS or is_plain:
            return values.astype(self.dtype, copy=False)
        scale, zero_point = self._broadcast(values.shape)
        if np.isnan(values).any():
            raise ModelError(f"The values for {self.name} hold NaN. Replace it with a number.")
        with np.errstate(over="ignore"):  # in float32, so that ties fall as in QuantizeLinear
            steps = np.rint(values.astype(np.float32) / scale).astype(np.float64)
        limits = np.iinfo(self.dtype)
        return np.asarray(np.clip(steps + zero_point, limits.min, limits.max), self.dtype)

    def dequantize(self, result: ArrayLike) -> NDArray[Any]:
        """Convert this output to real values. Floats, and plain integers like classes, stay."""
        values = np.asarray(result)
        if self.dtype in _FLOATS or (not self.grids and self.dtype in _WIDE):
            return values
        scale, zero_point = self._broadcast(values.shape)
        return np.asarray((values.astype(np.int64) - zero_point).astype(np.float32) * scale)

    def _broadcast(self, shape: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
        if len(self.grids) > 1:
            raise ModelError(
                f"{self.name} has {len(self.grids)} different scales or zero points, on different "
                "branches. Choose from its `grids`, and convert the values yourself."
            )
        if self.scale is None or not np.all(self.scale):
            raise ModelError(
                f"The model holds no fixed scale for {self.name}. Use its {self.dtype} values as "
                "they are, or get the scale from the model's author."
            )
        if self.dtype not in (*_NARROW, "int32"):
            raise ModelError(f"numpy has no {self.dtype}. Convert {self.name} by its `grids`.")
        scale, zero_point = np.asarray(self.scale, np.float32), np.asarray(self.zero_point)
        axis, block = self.axis, self.grids[0].block_size
        if not scale.ndim:
            return scale, zero_point
        if axis is None:
            raise ModelError(
                f"The scales of {self.name} belong to an axis that the model rearranges. "
                "Convert the values yourself, by its `grids`."
            )
        if -len(shape) <= axis < len(shape):
            wanted = list(shape) if block else [1] * len(shape)
            wanted[axis] = -(-shape[axis] // (block or 1))
            if block and list(scale.shape) == wanted:
                blocks = np.arange(shape[axis]) // block
                return scale.take(blocks, axis), zero_point.take(blocks, axis)
            if not block and scale.size == shape[axis]:
                return scale.reshape(wanted), zero_point.reshape(wanted)
        raise ModelError(
            f"Values of shape {shape} do not fit the scales of {self.name} on axis {axis}. "
            f"Give them the shape {self.shape}."
        )


@dataclass(frozen=True)
class Interface:
    """A model's inputs and outputs, in its own order."""

    inputs: list[Tensor]
    outputs: list[Tensor]


def read(source: Any) -> Interface:
    """Read the scales from an .onnx file's path or bytes, a ModelProto, or an ORT session."""
    return _from_session(source) if hasattr(source, "get_modelmeta") else survey(source).interface


@dataclass(frozen=True)
class Survey:
    interface: Interface  # always from the graph, never from the stamp
    operators: dict[str, int]
    stamp: str | None


def survey(source: Any) -> Survey:
    """Read a model's inputs and outputs, its operator counts and its stamp."""
    if hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    if isinstance(source, bytes):
        return _survey(source, "The model", None)
    if not isinstance(source, (str, os.PathLike)):
        raise ModelError(
            f"A {type(source).__name__} is no model. Give the path of an .onnx file, "
            "a ModelProto or an onnxruntime session."
        )
    path = Path(source)
    try:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:  # which cannot be mapped
                return _survey(b"", str(path), None)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _survey(data, str(path), path.parent)
    except OSError as error:
        raise ModelError(
            f"Cannot read the model {path}: {error.strerror}. Give the path of an .onnx file."
        ) from error


def stamp_text(interface: Interface) -> str:
    """Return the stamp: the interface as JSON, for the model's metadata under STAMP_KEY."""
    return json.dumps({"format_version": _STAMP_VERSION, **asdict(interface)})


def _from_session(session: Any) -> Interface:
    stamp = session.get_modelmeta().custom_metadata_map.get(STAMP_KEY)
    # onnxruntime keeps what it was opened from, though not in its public interface.
    source = getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)
    try:
        found = survey(source)
    except ModelError:
        found = None
    # With another stamp or other tensors, the file was replaced after the session opened it.
    if found and found.stamp == stamp and (traced := _fitted(found.interface, session)):
        return traced
    remedy = "Run `quantline inspect MODEL --stamp` on the .onnx file, before any .ort conversion."
    if stamp is None:
        raise ModelError(f"The session has no stamp, and its graph cannot be read. {remedy}")
    with _as_model_error(f"The session's stamp is damaged, or of a later format. {remedy}"):
        stored = json.loads(stamp)
        if stored["format_version"] != _STAMP_VERSION:
            raise ValueError
        inputs, outputs = (
            [Tensor(**{**t, "grids": [Grid(**grid) for grid in t["grids"]]}) for t in stored[side]]
            for side in ("inputs", "outputs")
        )
        stamped = _fitted(Interface(inputs, outputs), session)
    if stamped is None:
        raise ModelError(f"The session's stamp describes other inputs or outputs. {remedy}")
    return stamped


def _fitted(interface: Interface, session: Any) -> Interface | None:
    """Give the interface the session's order and shapes. Return None if names or types differ."""
    spelling = {"float32": "float", "float64": "double"}
    sides = []
    for tensors, actual in (
        (interface.inputs, session.get_inputs()),
        (interface.outputs, session.get_outputs()),
    ):
        by_name, side = {tensor.name: tensor for tensor in tensors}, []
        for value in actual:
            tensor = by_name.get(value.name)
            if tensor is None:
                return None
            expected = f"tensor({spelling.get(tensor.dtype, tensor.dtype)})"
            if tensor.dtype != "undefined" and value.type != expected:
                return None
            side.append(replace(tensor, shape=value.shape or tensor.shape))
        sides.append(side)
    return Interface(*sides)


@contextmanager
def _as_model_error(message: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(message) from error


# Tracing


@dataclass
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]  # integers, and lists of them
    graphs: list[Graph] = field(default_factory=list)

    def operand(self, position: int) -> str:
        return self.inputs[position] if 0 <= position < len(self.inputs) else ""


@dataclass
class Graph:
    """As much of a graph as tracing needs. Constant nodes count as constants too."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, list[int | str | None]] = field(default_factory=dict)
    constants: dict[str, Callable[[], NDArray[Any]]] = field(default_factory=dict)


_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVES = (
    *_RESHAPES,
    *("Identity", "Transpose", "Expand", "Slice", "Gather", "Split", "Concat", "Tile"),
    *("DepthToSpace", "SpaceToDepth"),
)
_BINARY = ("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm")
_INTEGER = ("ConvInteger", "MatMulInteger")
_RESULT = -1


def _operands(node: Node) -> dict[int, tuple[int, int]]:
    """Map each quantized operand, and the result, to the positions of its scale and zero point."""
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        return {0: (1, 2), _RESULT: (1, 2)}
    if node.op in _BINARY:
        return {0: (1, 2), 3: (4, 5), _RESULT: (7, 8) if node.op == "QGemm" else (6, 7)}
    if node.op in _INTEGER:
        return {0: (-1, 2), 1: (-1, 3), _RESULT: (-1, -1)}
    if node.op == "MatMulIntegerToFloat":
        return {0: (2, 4), 1: (3, 5)}
    if node.op == "QLinearConcat":
        return {_RESULT: (0, 1), **{i: (i + 1, i + 2) for i in range(2, len(node.inputs), 3)}}
    if node.op == "QLinearWhere":
        return {1: (2, 3), 4: (5, 6), _RESULT: (7, 8)}
    return {0: (1, 2), _RESULT: (3, 4)} if node.op.startswith("QLinear") else {}


def _scale_axis(node: Node, position: int) -> int:
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        return int(node.attributes.get("axis", 1))
    if "Conv" in node.op or (node.op == "QGemm" and node.attributes.get("transB")):
        return 0
    return -2 if position == 0 else -1  # a product's rows; its columns


def trace(graph: Graph) -> Interface:
    tracer = _Tracer(graph)

    def described(name: str, grids: list[Grid]) -> Tensor:
        dtype, shape = graph.dtypes.get(name, "undefined"), graph.shapes.get(name)
        if dtype not in (*_FLOATS, "bfloat16", "undefined"):
            # An int32 input may be the real side of a QuantizeLinear, whose grid is not its own.
            grids = [replace(g, dtype=dtype) for g in grids if g.dtype in (dtype, "undefined")]
        if shape:
            grids = [g if g.axis is None else replace(g, axis=g.axis % len(shape)) for g in grids]
        return Tensor(name, dtype, shape, _distinct(grids))

    return Interface(
        [described(n, tracer.after(n)) for n in graph.inputs if n not in graph.constants],
        [described(name, tracer.before(name)) for name in graph.outputs],
    )


def _distinct(grids: list[Grid]) -> list[Grid]:
    return [grid for position, grid in enumerate(grids) if grid not in grids[:position]]


class _Tracer:
    """A search for the grids nearest `after` or `before` a tensor, in that tensor's own axes."""

    def __init__(self, graph: Graph) -> None:
        self._flat = Graph()
        self._makers: dict[str, Node] = {}
        self._readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        self._branches: dict[str, list[str]] = defaultdict(list)
        self._after: dict[str, list[Grid]] = {}
        self._before: dict[str, list[Grid]] = {}
        self._scopes = 0
        self._add(graph, {})

    def _add(self, graph: Graph, renamed: dict[str, str]) -> None:
        def full(name: str) -> str:
            return renamed.get(name, name)

        self._flat.dtypes.update({full(n): dtype for n, dtype in graph.dtypes.items()})
        self._flat.shapes.update({full(n): shape for n, shape in graph.shapes.items()})
        self._flat.constants.update({full(n): load for n, load in graph.constants.items()})
        for node in graph.nodes:
            node = replace(node, inputs=[*map(full, node.inputs)])
            node.outputs = [*map(full, node.outputs)]
            self._makers.update({name: node for name in node.outputs if name})
            for position, name in enumerate(node.inputs):
                self._readers[name].append((node, position))
            for inner in node.graphs:
                self._scopes += 1  # sibling branches may use the same names
                own = [*inner.inputs, *inner.constants]
                own += [name for made in inner.nodes for name in made.outputs]
                names = {**renamed, **{name: f"{self._scopes}\0{name}" for name in own if name}}
                self._add(inner, names)
                for position, name in enumerate(inner.outputs if node.op == "If" else ()):
                    self._branches[node.outputs[position]].append(names.get(name, name))

    def after(self, name: str) -> list[Grid]:
        if name not in self._after:
            found = []
            for node, position in self._readers[name]:
                if position in _operands(node):
                    found += self._grid(node, position)
                elif self._moves(node) and (position == 0 or node.op == "Concat"):
                    for result in filter(None, node.outputs):
                        found += [self._moved(g, node, result, name) for g in self.after(result)]
                elif node.op == "Cast" and self._dtype(name) in _NARROW:
                    found += [grid for _, grid in self._arithmetic(node)]
            self._after[name] = _distinct(found)
        return self._after[name]

    def before(self, name: str) -> list[Grid]:
        node = self._makers.get(name)
        if node and name not in self._before:
            found = [grid for branch in self._branches[name] for grid in self.before(branch)]
            if _RESULT in _operands(node):
                found += self._grid(node, _RESULT)
            elif self._moves(node):
                for source in node.inputs if node.op == "Concat" else node.inputs[:1]:
                    found += [self._moved(g, node, source, name) for g in self.before(source)]
            elif node.op == "Mul":
                for cast in self._casts_behind(node):
                    found += [grid for result, grid in self._arithmetic(cast) if result == name]
            self._before[name] = _distinct(found)
        return self._before.get(name, [])

    def _moves(self, node: Node) -> bool:
        if node.op == "Cast":  # from one float type to another
            return {self._dtype(node.operand(0)), self._dtype(node.outputs[0])} <= {*_FLOATS}
        return node.op in _MOVES

    def _grid(self, node: Node, position: int) -> list[Grid]:
        """Return an operand's grid, or nothing if its parameters are computed at run time."""
        scale_name, zero_name = map(node.operand, _operands(node)[position])
        scale, zero_point = self._constant(scale_name), self._constant(zero_name)
        if (scale is None and node.op not in _INTEGER) or (zero_name and zero_point is None):
            return []
        if zero_point is not None and zero_point.size:
            dtype = self._dtype(zero_name)
        else:
            zero_point = np.zeros((), np.int64)
            if node.op == "QuantizeLinear":
                dtype = TYPES[node.attributes.get("output_dtype") or 2]
            elif node.op in _INTEGER and position == _RESULT:
                dtype = "int32"
            else:
                dtype = self._dtype(node.operand(max(position, 0)))
        block_size = node.attributes.get("block_size") or None
        return [_made_grid(dtype, scale, zero_point, _scale_axis(node, position), block_size)]

    def _arithmetic(self, cast: Node) -> Iterator[tuple[str, Grid]]:
        """Yield the result and grid of each Cast, optional Sub(zero point), Mul(scale) chain."""
        dtype, start = self._dtype(cast.operand(0)), cast.outputs[0]
        shifted: list[tuple[str, NDArray[Any]]] = [(start, np.zeros(()))]
        for node, position in self._readers[start]:
            zero = self._constant(node.operand(1)) if (node.op, position) == ("Sub", 0) else None
            if zero is not None and np.array_equal(zero, np.clip(np.rint(zero), -32768, 65535)):
                shifted.append((node.outputs[0], zero))
        for name, zero in shifted if dtype in _NARROW else ():
            for node, position in self._readers[name]:
                scale = self._constant(node.operand(1 - position)) if node.op == "Mul" else None
                if scale is None or scale.dtype.kind != "f" or not np.all(scale > 0):
                    continue
                scales, zeros = np.broadcast_arrays(scale, zero)
                axes = [a - scales.ndim for a, size in enumerate(scales.shape) if size > 1]
                sizes = self._flat.shapes.get(start) or self._flat.shapes.get(cast.operand(0))
                # A product that makes more values of each, as a colour matrix does, is no scale.
                spreads = sizes and any(-a > len(sizes) or sizes[a] == 1 for a in axes)
                if len(axes) <= 1 and not spreads:
                    grid = _made_grid(dtype, scales, zeros, axes[0] if axes else 0, None)
                    yield node.outputs[0], grid

    def _casts_behind(self, product: Node) -> Iterator[Node]:
        for name in product.inputs:
            node = self._makers.get(name)
            if node and node.op == "Sub":
                node = self._makers.get(node.operand(0))
            if node and node.op == "Cast":
                yield node

    def _constant(self, name: str) -> NDArray[Any] | None:
        if name and name in self._flat.constants:
            return self._flat.constants[name]()
        node = self._makers.get(name)
        if node is None or node.op not in ("Identity", "Cast"):
            return None
        values, dtype = self._constant(node.operand(0)), self._dtype(name)
        if values is None or dtype not in (*_FLOATS, *_NARROW, *_WIDE):
            return values
        with np.errstate(all="ignore"):
            return values.astype(dtype)

    def _dtype(self, name: str) -> str:
        node, declared = self._makers.get(name), self._flat.dtypes.get(name, "undefined")
        if declared != "undefined" or node is None:
            return declared
        if node.op == "Cast":
            return TYPES.get(node.attributes["to"], "undefined")
        if node.op in _MOVES:
            return self._dtype(node.operand(0))
        if node.op == "DequantizeLinear":
            return self._dtype(node.operand(1))
        grids = self._grid(node, _RESULT) if _RESULT in _operands(node) else []
        return grids[0].dtype if grids else "undefined"

    def _moved(self, grid: Grid, node: Node, start: str, end: str) -> Grid:
        """Express the grid of `start` in the axes of `end`, at the node's other side."""
        if grid.axis is None or node.op in ("Identity", "Cast"):
            return grid
        if node.op != "Transpose":
            axis = None if grid.block_size else self._moved_axis(grid.axis, node, start, end)
            return replace(grid, axis=axis)
        order = node.attributes.get("perm")  # absent: reversed
        if order and start in node.outputs:
            order = np.argsort(order).tolist()
        if grid.block_size:
            scale, zero = (np.transpose(v, order).tolist() for v in (grid.scale, grid.zero_point))
            grid = replace(grid, scale=scale, zero_point=zero)
        axis = grid.axis or 0
        return replace(grid, axis=order.index(axis % len(order)) if order else -1 - axis)

    def _moved_axis(self, axis: int, node: Node, start: str, end: str) -> int | None:
        old, new = self._flat.shapes.get(start), self._flat.shapes.get(end)
        listed = self._constant(node.operand(3 if node.op == "Slice" else 1))
        axes = node.attributes.get("axes") if listed is None else listed.ravel().tolist()
        if node.op in ("Squeeze", "Unsqueeze") and axes:
            grows = (node.op == "Unsqueeze") != (start in node.outputs)
            change = len(axes) if grows else -len(axes)
            rank = len(old) if old is not None else len(new) - change if new is not None else None
            if rank is None and min(axis, *axes) < 0:
                return None
            longer = max(rank, rank + change) if rank else max(axis, *axes) + len(axes) + 1
            kept = [a for a in range(longer) if a not in [unit % longer for unit in axes]]
            return kept[axis] if grows else kept.index(axis % longer)
        if node.op in _RESHAPES:
            if node.op == "Reshape" and axes:
                target = [size if size > 0 else None for size in axes]
                old, new = (old or target, new) if start in node.outputs else (old, new or target)
            return _reshaped_axis(axis % len(old), old, new) if old and new else None
        shape = old or new
        if not shape or (old and new and len(old) != len(new)):
            return None
        if node.op in ("Concat", "Split") or (node.op == "Gather" and old and new):
            touched = [node.attributes.get("axis", 0)]
        elif node.op == "Slice" and axes:
            touched = axes
        elif node.op in ("Tile", "Expand") and old and new:
            touched = [a for a, size in enumerate(old) if size is None or size != new[a]]
        else:
            return None
        return None if axis % len(shape) in [a % len(shape) for a in touched] else axis


def _reshaped_axis(axis: int, old: list[Any], new: list[Any]) -> int | None:
    """Find an axis after a reshape: one of its size, with as many elements on one side of it."""

    def counts(shape: list[Any], a: int) -> list[int | None]:
        sides = shape[:a], shape[a + 1 :]
        return [math.prod(s) if all(isinstance(n, int) for n in s) else None for s in sides]

    before, after = counts(old, axis)
    for candidate, size in enumerate(new):
        ahead, behind = counts(new, candidate)
        if size and size == old[axis] and ((ahead or -1) == before or (behind or -1) == after):
            return candidate
    return None


def _made_grid(
    dtype: str, scale: NDArray[Any] | None, zero: NDArray[Any], axis: int, block_size: int | None
) -> Grid:
    if scale is not None and not np.isfinite(scale).all():
        raise ModelError("A scale at the model's boundary is not finite. Quantize the model again.")
    size = max(zero.size, 1 if scale is None else scale.size)
    if not size or (scale is not None and not scale.size):
        raise ValueError("an empty scale")
    blocked = block_size and scale is not None and size > 1
    shape = scale.shape if blocked and scale is not None else (size,) if size > 1 else ()

    def listed(values: NDArray[Any], kind: type) -> Any:
        values = values.astype(kind).reshape(shape if values.size > 1 else ())
        return np.broadcast_to(values, shape).tolist()

    return Grid(
        dtype,
        None if scale is None else listed(scale, np.float64),
        listed(zero, np.int64),
        axis if size > 1 else None,
        block_size if blocked else None,
    )


# Protobuf. The field numbers are those of onnx.proto.


class _Message:
    """A span of the file. Nested messages and weights are not touched until they are asked for."""

    def __init__(self, data: bytes | mmap.mmap, start: int, end: int) -> None:
        self._data = data
        self._fields: dict[int, list[tuple[int, int]]] = defaultdict(list)
        while start < end:
            key, start = _varint(data, start)
            if key & 7 == 2:
                length, start = _varint(data, start)
            else:
                length = _varint(data, start)[1] - start if key & 7 == 0 else {1: 8, 5: 4}[key & 7]
            if start + length > end or key < 8:
                raise ValueError("a field runs past its message")
            self._fields[key >> 3].append((start, start + length))
            start += length

    def has(self, number: int) -> bool:
        return bool(self._fields.get(number))

    def children(self, number: int) -> list[_Message]:
        return [_Message(self._data, *span) for span in self._fields[number]]

    def child(self, number: int) -> _Message:
        return _Message(self._data, *(self._fields[number] or [(0, 0)])[-1])

    def content(self, number: int) -> bytes:
        """Join a field's bytes, so that a repeated number reads the same, packed or not."""
        return b"".join(self._data[start:end] for start, end in self._fields[number])

    def texts(self, number: int) -> list[str]:
        return [self._data[start:end].decode() for start, end in self._fields[number]]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def integers(self, number: int) -> list[int]:
        content, position, values = self.content(number), 0, []
        while position < len(content):
            value, position = _varint(content, position)
            values.append(value - (value >> 63 << 64))  # two's complement
        return values

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def pairs(self, number: int) -> dict[bytes, bytes]:
        return {entry.content(1): entry.content(2) for entry in self.children(number)}


def _varint(data: bytes | mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[position] & 127) << shift
        position += 1
        if data[position - 1] < 128:
            return value & (2**64 - 1), position
    raise ValueError("an integer of over ten bytes")


def _survey(data: bytes | mmap.mmap, label: str, folder: Path | None) -> Survey:
    if data[4:8] == b"ORTM":
        raise ModelError(
            f"{label} is in the .ort format. Give the .onnx file that it was made from; "
            "or in Python, an onnxruntime session of it."
        )
    remedy = "Export the model to ONNX again, or copy it again if it was cut short."
    with _as_model_error(f"{label} is not a valid ONNX model. {remedy}"):
        model = _Message(data, 0, len(data))
        graph = _graph(model.child(7), folder)
        if not graph.outputs or (model.integer(1) >= 3 and not model.has(8)):
            raise ValueError("no outputs, or no operator set")
        stamp = model.pairs(14).get(STAMP_KEY.encode())
        operators = dict(Counter(_operators(graph)).most_common())
        text = None if stamp is None else stamp.decode(errors="replace")
        return Survey(trace(graph), operators, text)


def _operators(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield node.op
        for inner in node.graphs:
            yield from _operators(inner)


def _graph(message: _Message, folder: Path | None) -> Graph:
    graph = Graph()

    def add_constant(name: str, tensor: _Message) -> None:
        graph.dtypes[name] = TYPES.get(tensor.integer(2), "undefined")
        graph.constants[name] = partial(_values, tensor, folder)

    for number, names in ((13, []), (11, graph.inputs), (12, graph.outputs)):
        for value in message.children(number):
            name, tensor_type = value.text(1), value.child(2).child(1)
            names.append(name)
            graph.dtypes[name] = TYPES.get(tensor_type.integer(1), "undefined")
            if tensor_type.has(2):
                axes = tensor_type.child(2).children(1)
                graph.shapes[name] = [a.integer(1) if a.has(1) else a.text(2) or None for a in axes]
    for tensor in message.children(5):
        add_constant(tensor.text(8), tensor)
    for entry in message.children(1):
        node = Node(entry.text(4), entry.texts(1), entry.texts(2), {})
        graph.nodes.append(node)
        for attribute in entry.children(5):
            name = attribute.text(1)
            if attribute.has(6):
                node.graphs.append(_graph(attribute.child(6), folder))
            elif node.op != "Constant":
                node.attributes[name] = attribute.integers(8) or attribute.integer(3)
            elif name == "value":
                add_constant(node.outputs[0], attribute.child(5))
            elif name.startswith(("value_float", "value_int")):
                graph.constants[node.outputs[0]] = partial(_attribute_values, attribute)
    return graph


def _attribute_values(attribute: _Message) -> NDArray[Any]:
    name = attribute.text(1)
    if name == "value_float":
        return np.frombuffer(attribute.content(2) or bytes(4), "<f4").reshape(())
    if name == "value_floats":
        return np.frombuffer(attribute.content(7), "<f4")
    return np.array(attribute.integer(3) if name == "value_int" else attribute.integers(8))


def _values(tensor: _Message, folder: Path | None) -> NDArray[Any]:
    dtype, shape = TYPES[tensor.integer(2)], tensor.integers(1)
    count, bits = math.prod(shape), int(dtype[-1]) if dtype[-4:] in ("int2", "int4") else 8
    is_native = dtype in (*_FLOATS, *_NARROW, *_WIDE)
    stored = np.dtype(dtype if is_native else "uint16" if dtype == "bfloat16" else "uint8")
    stored = stored.newbyteorder("<")
    if tensor.integer(14):
        raw = _external(tensor, folder, -(-count * bits // 8) * stored.itemsize)
    else:
        raw = tensor.content(9) or tensor.content(4) or tensor.content(10)
    if not raw:  # then integers, or the bit patterns of small floats
        integers = tensor.integers(5) or tensor.integers(7) or tensor.integers(11)
        raw = np.array(integers, np.int64).astype(f"<u{stored.itemsize}").tobytes()
    values: NDArray[Any] = np.frombuffer(raw, stored)
    if bits < 8:
        values = (values[:, None] >> np.arange(0, 8, bits)).ravel()[:count] & (2**bits - 1)
        values = values - (values >> (bits - 1) << bits) * dtype.startswith("int")
    elif dtype == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    elif dtype == "float8e8m0":
        values = np.exp2(values - 127.0)
    elif not is_native:  # the other small floats occur here only as zero points, which must be 0
        values = np.zeros_like(values)
    return values.reshape(shape)


def _external(tensor: _Message, folder: Path | None, length: int) -> bytes:
    entries = tensor.pairs(13)
    location, offset = entries[b"location"].decode(), int(entries.get(b"offset", 0))
    if folder is None:
        raise ModelError(f"{tensor.text(8)} is in the file {location}. Give the model's path.")
    path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(
            f"The model's data file {location} is outside its folder, and is not read. "
            "Save the model again with its data beside it."
        )
    if not path.is_file() or not 0 <= offset <= offset + length <= path.stat().st_size:
        raise ModelError(
            f"The model's data file {location} is missing or cut short. "
            "Copy it into the model's folder."
        )
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
