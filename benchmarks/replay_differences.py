"""Says how the files of two conversions differ."""

import filecmp
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.replay_doors import PLAN, REPORT, read_json

_SHOWN_PARTS, _SHOWN_PATHS, _SHOWN_CHARACTERS = 2, 8, 160
_ABSENT = "(absent)"


def differences(old: Path, new: Path, with_json: bool) -> Iterator[str]:
    """Lines to print; none if the models are the same bytes, and the JSON says the same."""
    patterns = ("*.onnx", "*.data", *(PLAN, REPORT) * with_json)
    names = {path.name for side in (old, new) for each in patterns for path in side.glob(each)}
    for name in sorted(names):
        before, after, label = old / name, new / name, name.removeprefix("model_")
        if not (before.exists() and after.exists()):
            yield f"{label}: {'not written' if before.exists() else 'not in the record'}"
        elif name in (PLAN, REPORT):
            paths = list(_json_differences(_steady(before), _steady(after), ""))
            yield from (f"{label}: {line}" for line in _first(paths, _SHOWN_PATHS))
        elif filecmp.cmp(before, after, shallow=False):
            continue
        elif before.suffix == ".onnx":
            models = onnx.load(before), onnx.load(after)
            same = _computation(models[0]) == _computation(models[1])
            yield f"{label}: differs, {'but' if same else 'not'} equal up to names and order"
            yield from (f"  {line}" for line in _model_differences(*models))
        else:
            yield f"{label}: differs"


def _first(lines: list[str], count: int) -> list[str]:
    return lines[:count] + [f"… and {len(lines) - count} more"] * (len(lines) > count)


def _change(old: object, new: object) -> str:
    texts = (" ".join(str(value).split())[:_SHOWN_CHARACTERS] for value in (old, new))
    return " → ".join(texts)


def _steady(path: Path) -> Any:
    """A plan or a report, without what changes from run to run."""
    content = read_json(path)
    # `job` hashes the source code, among other things.
    for key in ("job", "stages", "versions"):
        content.pop(key, None)
    for step in (*content.get("steps", ()), *content.get("search", ())):
        step.pop("relative_time", None)
    latency = content.get("latency", {})
    for key in ("float_ms", "quantized_ms", "speedup", "cpu"):
        latency.pop(key, None)
    if latency.get("is_target"):
        findings = content.get("findings", ())
        content["findings"] = [each for each in findings if each["kind"] != "no_speedup"]
        for finding in content["findings"]:
            finding.pop("measured", None)  # it quotes speed-ups
            if finding["kind"] == "float_nodes":
                finding.pop("snippet", None)  # offered only if it was faster
    for key in ("onnx_model", "working_dir"):
        content.get("config", {}).get("model_parameters", {}).pop(key, None)
    content.get("config", {}).get("calibration_parameters", {}).pop("cal_data_dir", None)
    return content


def _json_differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _json_differences(
                old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}"
            )
    elif isinstance(old, list) and isinstance(new, list):
        for index, (before, after) in enumerate(zip_longest(old, new, fillvalue=_ABSENT)):
            yield from _json_differences(before, after, f"{path}[{index}]")
    elif old != new:
        yield f"{path}: {_change(old, new)}"


def _model_differences(old: onnx.ModelProto, new: onnx.ModelProto) -> Iterator[str]:
    before, after = _parts(old), _parts(new)
    for kind in before:
        lines = list(_part_differences(kind, before[kind], after[kind]))
        yield from _first(lines, _SHOWN_PARTS)


def _parts(model: onnx.ModelProto) -> dict[str, dict[str, Any]]:
    graph = model.graph
    holders = {"model": model, "graph": graph}
    listed = ("graph", "metadata_props", "node", "initializer", "input", "output", "value_info")
    return {
        "node": {f"{node.name or index}": node for index, node in enumerate(graph.node)},
        "initializer": {tensor.name: tensor for tensor in graph.initializer},
        "input": {value.name: value for value in graph.input},
        "output": {value.name: value for value in graph.output},
        "value_info": {value.name: value for value in graph.value_info},
        "metadata": {entry.key: entry.value for entry in model.metadata_props},
        "field": {
            f"{name}.{field.name}": str(value)
            for name, holder in holders.items()
            for field, value in holder.ListFields()
            if field.name not in listed
        },
    }


def _part_differences(kind: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before is None or after is None:
            yield f"{kind} {name[-80:]!r}: {'added' if before is None else 'removed'}"
        elif before != after:
            yield f"{kind} {name[-80:]!r}: {_part_change(before, after)}"
    if old.keys() == new.keys() and list(old) != list(new):
        yield f"{kind}: another order"


def _part_change(old: Any, new: Any) -> str:
    if isinstance(old, onnx.TensorProto):
        before, after = numpy_helper.to_array(old), numpy_helper.to_array(new)
        if (before.dtype, before.shape) != (after.dtype, after.shape):
            return _change(f"{before.dtype}{before.shape}", f"{after.dtype}{after.shape}")
        gaps = np.abs(before.astype(float) - after.astype(float))
        return f"{np.count_nonzero(gaps)} of {gaps.size} values, by up to {gaps.max(initial=0):.3g}"
    # The first line that differs; a field of a message has a line of its own.
    pairs = zip_longest(str(old).splitlines(), str(new).splitlines(), fillvalue=_ABSENT)
    return _change(*next((pair for pair in pairs if pair[0] != pair[1]), (old, new)))


def _computation(model: onnx.ModelProto) -> tuple[object, ...]:
    """Equal for two models whose outputs come from the same operators and constants."""
    opsets = sorted((opset.domain, opset.version) for opset in model.opset_import)
    return opsets, _output_hashes(model.graph, {}, depth=0)


def _output_hashes(graph: onnx.GraphProto, outer: Mapping[str, str], depth: int) -> list[str]:
    known = {**outer, "": ""}
    for index, value in enumerate(graph.input):
        known[value.name] = _hash(("input", depth, index, value.type.tensor_type.elem_type))
    known |= {tensor.name: _tensor_hash(tensor) for tensor in graph.initializer}
    for node in graph.node:
        attributes = sorted((a.name, _attribute_hash(a, known, depth)) for a in node.attribute)
        call = _hash((node.domain, node.op_type, attributes, list(map(known.get, node.input))))
        known |= {name: f"{call}:{index}" for index, name in enumerate(node.output) if name}
    return [known.get(value.name, "") for value in graph.output]


def _attribute_hash(attribute: onnx.AttributeProto, known: Mapping[str, str], depth: int) -> str:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.GraphProto):
        return _hash(_output_hashes(value, known, depth + 1))
    return _tensor_hash(value) if isinstance(value, onnx.TensorProto) else _hash([value])


def _tensor_hash(tensor: onnx.TensorProto) -> str:
    array = numpy_helper.to_array(tensor)
    content = array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
    return _hash((tensor.data_type, array.shape, content))


def _hash(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()
