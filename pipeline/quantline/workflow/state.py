"""Works out from the config and the model which inputs the steps feed, and not the samples."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantline.config.inputs import resolve_inputs
from quantline.config.schema import Config
from quantline.data.sentences import is_text
from quantline.data.steps import State
from quantline.data.tokens import is_cache_flag
from quantline.errors import QuantlineError, did_you_mean
from quantline.graph.editing import name_of
from quantline.graph.state import batch_axis, cache_pairs, could_take, empty_shape, likely_state
from quantline.signature import InputSpec
from quantline.workflow.source import Source


@dataclass(frozen=True)
class Ports:
    inputs: Sequence[InputSpec] = ()  # those that the samples feed
    states: tuple[State, ...] = ()
    others: Sequence[InputSpec] = ()  # the inputs of the state, and a merged decoder's flag
    unequal_steps: str | None = None  # why the steps differ in size, and what to do about it


def resolve_ports(config: Config, source: Source) -> Ports:
    model, keys = source.model, config.input_parameters
    caches, reads_text = cache_pairs(model), _reads_text(config)
    with config.blaming("state"):
        _check_pairs(model, keys.state)
    # Samples of tensors hold a decoder's cache themselves, unless the config names it as state.
    pairs = {output: name if reads_text else None for output, name in caches.items()} | keys.state
    fed = set(filter(None, pairs.values()))
    flags = {spec.name for spec in source.inputs if fed and reads_text and is_cache_flag(spec)}
    specs = resolve_inputs(config, source.inputs, {*fed, *flags, *keys.input_values})
    by_name, values = {s.name: s for s in specs}, {name_of(v): v for v in model.graph.inputs}
    others = [spec for spec in specs if spec.name in fed | flags and spec.name in values]
    inputs = [spec for spec in specs if spec.name in values and spec not in others]
    if fed and not reads_text:
        inputs = with_batch_axes(model, inputs, fed)
    batched = (s for s in inputs if s.batch_axis and s.shape)
    batch_from, states = next(((s.name, s.batch_axis or 0) for s in batched), None), []
    for output, name in pairs.items():
        if name is None:
            states.append(State(output))
            continue
        if (shape := by_name[name].shape) is None:
            message = f"the model does not give the shape of {name!r}. Set it in input_shape."
            raise QuantlineError(config.about("state", message))
        empty = empty_shape(values[name], output in caches) if values[name].shape else ()
        sizes = (size or own for size, own in zip(shape, empty or shape, strict=True))
        states.append(State(output, name, by_name[name].dtype, tuple(sizes), batch_from))
    if not inputs:
        message = "no input is left for the samples. Name only those that carry state."
        raise QuantlineError(config.about("state", message))
    if fed and keys.input_batch > 1:
        message = "a model with state takes one sequence at a time. Remove this key."
        raise QuantlineError(config.about("input_batch", message))
    unequal = _unequal_steps(inputs if fed and reads_text else (), states)
    return Ports(tuple(inputs), tuple(states), tuple(others), unequal)


def with_batch_axes(
    model: ir.Model, inputs: Sequence[InputSpec], state_inputs: Collection[str]
) -> list[InputSpec]:
    values = {name_of(value): value for value in model.graph.inputs}
    states = [values[name] for name in state_inputs]
    return [replace(spec, batch_axis=batch_axis(values[spec.name], states)) for spec in inputs]


def require_equal_steps(ports: Ports, taker: str) -> None:
    """Refuse a model whose steps differ in size, for something that takes only fixed sizes."""
    if ports.unequal_steps:
        raise QuantlineError(
            f"{taker} takes fixed sizes, but {ports.unequal_steps}, or use the target cpu, arm or "
            "openvino with its own back end."
        )


def _unequal_steps(token_inputs: Sequence[InputSpec], states: Sequence[State]) -> str | None:
    if growing := next((state.input for state in states if 0 in state.shape), None):
        return (
            f"the state {growing!r} grows with each step. Export the model with a state of one size"
        )
    if loose := next((s.name for s in token_inputs if not (s.shape and s.shape[-1])), None):
        return f"{loose!r} takes a prompt and then single tokens. Fix its length in input_shape"
    return None


def state_advice(config: Config, model: ir.Model) -> list[str]:
    """Say what the config could tell of state that it does not."""
    if config.input_parameters.state or config.uses_random_data:
        return []
    if caches := cache_pairs(model):
        return [
            "The samples give the decoder's cache, so each is run as one step, and the error that "
            "builds up in the cache is not measured. To measure it, set tokenizer, and give a text "
            "file as cal_data_dir."
        ] * (any(caches.values()) and not _reads_text(config))
    if not (pairs := likely_state(model)):
        return []
    output, name = next(iter(pairs.items()))
    return [
        f"The output {output!r} matches the input {name!r}. If each step takes it from the step "
        f"before, set `state: {json.dumps(pairs, ensure_ascii=False)}` and give sequences as "
        "samples. Otherwise the error that builds up over the steps is not measured."
    ]


def _reads_text(config: Config) -> bool:
    paths = config.calibration_parameters.cal_data_dir
    return not config.uses_random_data and any(is_text(p) and not p.is_dir() for p in paths)


def _check_pairs(model: ir.Model, pairs: dict[str, str]) -> None:
    inputs, outputs = (
        {name_of(v): v for v in side} for side in (model.graph.inputs, model.graph.outputs)
    )
    for output, name in pairs.items():
        if output in inputs and name in outputs and output not in outputs:
            raise QuantlineError(
                f"write the output first, and then its input: {{{name}: {output}}}."
            )
        for kind, given, known in (("output", output, outputs), ("input", name, inputs)):
            if given not in known:
                raise QuantlineError(
                    f"the model has no {kind} {given!r}.{did_you_mean(given, known)} "
                    f"Its {kind}s are: {'; '.join(known)}."
                )
        if not could_take(inputs[name], outputs[output]):
            raise QuantlineError(
                f"the input {name!r} cannot take {output!r}, as their types or shapes differ. "
                "Pair each output with the input that it feeds."
            )
    if len(set(pairs.values())) < len(pairs):
        raise QuantlineError("two outputs feed one input. Give each its own.")
    if pairs and len(pairs) == len(outputs):
        raise QuantlineError(
            "every output is state, so nothing is left to judge. Export the model with its result "
            "as a further output, even if that is a copy of the state."
        )
