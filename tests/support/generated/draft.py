"""A graph under construction. It is run after each step, so its shapes and sizes are known."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Feed = dict[str, Array]
Item = TypeVar("Item")
MAX_VALUES = 20_000


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # at the smallest size of each dynamic axis
    dynamic: frozenset[int] = frozenset()
    rms: float = 1.0
    values: range | None = None  # what an input holds, unless it is float
    dtype: type = np.float32

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def fixed_axes(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.dynamic]

    def declared(self) -> onnx.ValueInfoProto:
        sizes = [
            f"{self.name}_{axis}" if axis in self.dynamic else size
            for axis, size in enumerate(self.shape)
        ]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        return helper.make_tensor_value_info(self.name, kind, sizes)

    def drawn(self, random: np.random.Generator, growth: int) -> Array:
        shape = [n + growth * (axis in self.dynamic) for axis, n in enumerate(self.shape)]
        if self.values is None:
            return np.asarray(self.rms * random.standard_normal(shape), self.dtype)
        return np.asarray(random.choice(self.values, shape), self.dtype)


def sample(inputs: Sequence[Tensor], seed: int, growth: int) -> Feed:
    """Random values, with each dynamic axis longer by `growth`."""
    random = np.random.default_rng(seed)
    return {x.name: x.drawn(random, growth) for x in inputs}


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and its bodies at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_of(attribute.g)


def open_session(model: bytes | str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


class Unsuitable(Exception):
    """The step does not apply to this tensor."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuitable


@dataclass
class Draft:
    random: np.random.Generator
    opset: int
    inputs: list[Tensor]
    tensors: list[Tensor]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    weights: list[str] = field(default_factory=list)
    scope: str = ""  # begins the names within a body
    probes: int = 3  # how many samples a step is tried on

    def pick(self, *items: Item) -> Item:
        return items[self.random.integers(len(items))]

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def signed(self, axis: int, rank: int) -> int:
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return np.asarray(self.random.standard_normal(shape) * scale, np.float32)

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"{self.scope}c{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def input(
        self,
        shape: tuple[int, ...],
        dynamic: frozenset[int] = frozenset(),
        values: range | None = None,
        dtype: type = np.int64,
    ) -> str:
        """A new input of the model: one of these `values`, or else a float."""
        kind = np.float32 if values is None else dtype
        self.inputs.append(Tensor(f"x{len(self.inputs)}", shape, dynamic, 0.5, values, kind))
        return self.inputs[-1].name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def weight(self, *shape: int, scale: float) -> str:
        """Often one that another layer has, if any has this shape."""
        alike = [name for name in self.weights if self.constants[name].shape == shape]
        if alike and self.chance(0.5):
            return self.pick(*alike)
        values = self.normal(*shape, scale=scale)
        if values.ndim > 1 and self.chance(0.15):
            values *= np.exp(self.normal(shape[0], *[1] * (len(shape) - 1)))
        if values.ndim > 1 and shape[0] > 2 and self.chance(0.1):
            values[self.between(0, shape[0] - 1)] = 0
        self.weights.append(self.constant(values))
        return self.weights[-1]

    def node(self, op_type: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [f"{self.scope}t{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.node(op_type, inputs, 1, **attributes)[0]

    def with_axes(self, op_type: str, x: str, axes: list[int], since: int, **others: Any) -> str:
        """`axes` is an input from opset `since`, and an attribute before."""
        if self.opset >= since:
            return self.op(op_type, x, self.integers(*axes), **others)
        return self.op(op_type, x, axes=axes, **others)

    def model(self, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        stored = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        inputs = [x.declared() for x in self.inputs]
        graph = helper.make_graph(self.nodes, "generated", inputs, outputs, stored)
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(4, helper.find_min_ir_version_for(opsets))
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def attempt(self, step: "Step", x: Tensor) -> Tensor | None:
        """Keeps the step if the float graph then runs and gives a result that varies."""
        saved = list(self.nodes), dict(self.constants), list(self.weights), list(self.inputs)
        try:
            self.tensors.append(self._measured(step(self, x)))
        except Unsuitable:
            self.nodes, self.constants, self.weights, self.inputs = saved
            return None
        return self.tensors[-1]

    def results(self, name: str) -> list[Array]:
        model = self.model([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)])
        try:
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
            session = open_session(model.SerializeToString())
            return [session.run(None, sample(self.inputs, n, n % 3))[0] for n in range(self.probes)]
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise Unsuitable from error

    def _measured(self, name: str) -> Tensor:
        results = self.results(name)
        first = results[0]
        require(first.ndim and 1 < first.size <= MAX_VALUES)
        require(all(r.ndim == first.ndim and np.isfinite(r).all() and r.std() > 0 for r in results))
        dynamic = {a for a in range(first.ndim) if len({r.shape[a] for r in results}) > 1}
        rms = np.sqrt(np.mean([np.square(r, dtype=float).mean() for r in results]))
        require(1e-4 < rms < 1e4)
        return Tensor(name, first.shape, frozenset(dynamic), float(rms))


Step = Callable[[Draft, Tensor], str]
