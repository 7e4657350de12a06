"""Finds the outputs that a model takes back as inputs on its next step."""

import re
from collections.abc import Collection, Iterator
from difflib import SequenceMatcher

import onnx_ir as ir

from quantline.graph.editing import name_of

_PRESENT = re.compile(r"present(_key_values)?(?=[._]\d)")
_STATE_NAME = re.compile(r"state|hidden|cell|cache|mem|past|^[hc](_?\d*|_?in)$", re.IGNORECASE)
_GROWING_AXIS = re.compile(r"past|seq|len|time|cache|frame|token", re.IGNORECASE)
_ALIKE_NAMES = 0.6


def cache_pairs(model: ir.Model) -> dict[str, str | None]:
    """Return each `present` output of a decoder, and its `past_key_values` input if it has one."""
    inputs, pairs = set(map(name_of, model.graph.inputs)), dict[str, str | None]()
    for output in filter(_PRESENT.match, map(name_of, model.graph.outputs)):
        names = (_PRESENT.sub(start, output, count=1) for start in ("past_key_values", "past"))
        pairs[output] = next((name for name in names if name in inputs), None)
    return pairs if len(pairs) < len(model.graph.outputs) else {}


def likely_state(model: ir.Model) -> dict[str, str]:
    """Pair the outputs and inputs that have one form, and names that are alike or tell of state."""
    graph, pairs = model.graph, dict[str, str]()
    for _, output, source in sorted(_matches(graph), reverse=True):
        if output not in pairs and source not in pairs.values():
            pairs[output] = source
    leaves_data = len(pairs) < min(len(graph.inputs), len(graph.outputs))
    return {
        name: pairs[name] for name in map(name_of, graph.outputs) if name in pairs and leaves_data
    }


def _matches(graph: ir.Graph) -> Iterator[tuple[float, str, str]]:
    for source in graph.inputs[1:] if len(graph.inputs) > 1 else ():
        for output in graph.outputs[1:]:
            likeness = SequenceMatcher(None, name_of(source), name_of(output)).ratio()
            is_named = likeness > _ALIKE_NAMES or _STATE_NAME.search(name_of(source))
            if is_named and output is not source and source.shape and could_take(source, output):
                yield likeness, name_of(output), name_of(source)


def could_take(source: ir.Value, output: ir.Value) -> bool:
    if None not in (source.dtype, output.dtype) and source.dtype != output.dtype:
        return False
    if source.shape is None or output.shape is None:
        return True
    sizes = zip(_fixed_sizes(source.shape), _fixed_sizes(output.shape), strict=False)
    return len(source.shape) == len(output.shape) and all(a == b or not a * b for a, b in sizes)


def empty_shape(state: ir.Value, is_cache: bool) -> tuple[int | None, ...]:
    """Return the shape before the first step: None for the batch, and 0 for an axis that grows."""
    shape, sizes = state.shape or ir.Shape([]), list[int | None]()
    for axis, (size, dimension) in enumerate(zip(_fixed_sizes(shape), shape, strict=True)):
        name = str(dimension)
        grows = (is_cache and axis == len(shape) - 2) or _GROWING_AXIS.search(name)
        is_batch = "batch" in name.lower() or not (grows or None in sizes)
        sizes.append(size or (None if is_batch else 0))
    return tuple(sizes)


def batch_axis(value: ir.Value, states: Collection[ir.Value]) -> int | None:
    """Return the input's axis that is the state's batch. A recurrent layer puts time before it."""
    shape = value.shape or ir.Shape([])
    batches = {
        str(dimension)
        for state in states
        for dimension, size in zip(state.shape or (), empty_shape(state, False), strict=True)
        if size is None
    }
    if batches or len(shape) < 2 or not all(state.shape is not None for state in states):
        names = [None if isinstance(size, int) else size.value for size in shape]
        return next((axis for axis, name in enumerate(names) if name in batches), 0)
    return next((axis for axis in (0, 1) if shape[axis] == 1), None)


def _fixed_sizes(shape: ir.Shape) -> list[int]:
    return [max(size, 0) if isinstance(size, int) else 0 for size in shape]
