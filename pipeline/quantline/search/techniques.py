"""Techniques that recover accuracy without leaving integers. Each stays only if it gains."""

from collections.abc import Iterable

from quantline.graph.editing import name_of
from quantline.quantize.equalization.factors import Equalization, choose_factors
from quantline.quantize.placement import place
from quantline.quantize.plan import INTEGER_PRECISIONS, Choices, NodeChoice
from quantline.quantize.quantizer import Quantizer
from quantline.search.trials import Trials

MIN_GAIN_DB = 0.05
# Dynamic ranges make a sample's result depend on its batch, so they must gain clearly.
_MIN_DYNAMIC_GAIN_DB = 0.5
# Equalizing takes headroom from quiet channels, which new data may need.
_MIN_EQUALIZING_GAIN_DB = 0.75
STRONG_GAIN = 4
_THIN = 20_000  # values seen of a tensor


def keep_if_better(
    trials: Trials,
    name: str,
    current: Choices,
    candidate: Choices,
    needed: float = MIN_GAIN_DB,
    doubted: bool = False,
) -> Choices:
    """A `doubted` candidate has no theory behind it, so its gain must exceed the error too."""
    if candidate == current:
        return current
    gain, error, samples = trials.gain(candidate, current)
    kept = gain >= needed + error * doubted
    changed = next(key for key, value in candidate if getattr(current, key) != value)
    reason = f"{gain:+.2f} ± {error:.2f} dB"
    if len(samples) > len(trials.held_out):
        reason += f", on {len(samples)} samples"
    trials.record(name, kept, reason, trials.score(candidate, samples), changed)
    return candidate if kept else current


def find_equalizations(quantizer: Quantizer, choices: Choices) -> dict[str, Equalization]:
    """Factors for each tensor where they promise a gain."""
    nodes = place(quantizer.model, quantizer.target, choices).nodes
    equalizations = {}
    for tensor, chain in quantizer.chains.items():
        producer = nodes.get(name_of(chain.tensor.producer()))
        # Dividing what an integer kernel has rounded already would restore nothing.
        too_late = chain.source is None and producer is not None and producer.integer_output
        quantized = all(
            nodes[layer.name].precision in INTEGER_PRECISIONS for layer in chain.readers
        )
        touched = (chain.start, *(node.outputs[0] for node in chain.path))
        excluded = any(layer.name in choices.nodes for layer in chain.layers) or any(
            value.name in choices.rounded for value in touched
        )
        if (
            quantized
            and not (too_late or excluded)
            and (found := choose_factors(chain, quantizer.statistics))
        ):
            equalizations[tensor] = found
    return equalizations


def with_factors(
    choices: Choices, equalizations: dict[str, Equalization], tensors: Iterable[str]
) -> Choices:
    added = {tensor: equalizations[tensor].factors for tensor in tensors}
    return choices.but(equalized=choices.equalized | added)


def equalize_all(quantizer: Quantizer, choices: Choices) -> Choices:
    """Wherever it promises a gain and needs no further node, without a trial."""
    equalizations = find_equalizations(quantizer, choices)
    return with_factors(
        choices, equalizations, (t for t in equalizations if quantizer.chains[t].is_free)
    )


def try_equalizing(
    trials: Trials, choices: Choices, equalizations: dict[str, Equalization], free: bool
) -> Choices:
    """Those with a strong promise first, so that they do not fall with the doubtful ones."""
    chains = trials.quantizer.chains
    for strong in (True, False):
        tensors = [
            tensor
            for tensor, found in equalizations.items()
            if chains[tensor].is_free == free and (found.gain >= STRONG_GAIN) == strong
        ]
        kind = f"{len(tensors)} {'very' if strong else 'mildly'} uneven tensor(s)"
        name = f"equalize {kind}{'' if free else ', with a Mul each'}"
        candidate = with_factors(choices, equalizations, tensors)
        choices = keep_if_better(trials, name, choices, candidate, _MIN_EQUALIZING_GAIN_DB)
    return choices


def thin_tensors(trials: Trials, choices: Choices) -> set[str]:
    """For these, a tighter range wins on a few held-out samples, and clips on many."""
    count, tensors = len(trials.quantizer.samples), trials.quantizer.draft(choices).plan.tensors
    return {name for name in tensors if 0 < trials.workload.size(name) * count < _THIN}


def try_range_methods(trials: Trials, choices: Choices) -> Choices:
    spared = dict.fromkeys(sorted(thin_tensors(trials, choices)), choices.range_method)
    if len(spared) < len(trials.quantizer.draft(choices).plan.tensors):
        for method in trials.effort.range_methods:
            candidate = choices.but(range_method=method, tensor_methods=spared)
            choices = keep_if_better(trials, f"{method} ranges", choices, candidate, doubted=True)
    return choices


def try_dynamic_ranges(trials: Trials, choices: Choices) -> Choices:
    quantizer, candidate = trials.quantizer, choices.but(dynamic=True)
    nodes = place(quantizer.model, quantizer.target, candidate).nodes
    macs = trials.workload.macs
    share = sum(macs[name] for name, node in nodes.items() if node.precision == "dynamic")
    if share < 0.01 * sum(macs.values()):  # so little can as well go to float
        return choices
    return keep_if_better(trials, "dynamic ranges", choices, candidate, _MIN_DYNAMIC_GAIN_DB)


def try_rounding(trials: Trials, choices: Choices, choose_correction: bool) -> Choices:
    """Compensated rounding corrects the bias too, so that is tried alone only if it fails."""
    name, candidate = "compensated rounding", choices.but(compensate=True)
    gain, error, _ = trials.gain(candidate, choices)
    if gain < MIN_GAIN_DB < gain + 2 * error:
        # The activations' noise hides the answer, so ask with the weights alone rounded.
        alone = NodeChoice(precision="int8_weights", reason="")
        plain = choices.but(nodes=dict.fromkeys(trials.quantizer.layers, alone) | choices.nodes)
        name += ", judged on the weights alone"
        better = keep_if_better(trials, name, plain, plain.but(compensate=True), doubted=True)
        choices = candidate if better.compensate else choices
    else:
        choices = keep_if_better(trials, name, choices, candidate)
    if choose_correction and not choices.compensate:
        plain = choices.but(correct_bias=False)
        choices = keep_if_better(trials, "bias correction", plain, choices)
    trials.quantizer.forget_other_roundings(choices)
    return choices
