"""Techniques that recover accuracy without leaving integers. Each stays only if it gains."""

from collections.abc import Iterable

from quantline.graph.editing import name_of
from quantline.quantize.balance import Balance, balance
from quantline.quantize.placement import place
from quantline.quantize.plan import INTEGER_PRECISIONS, Choices, NodeChoice
from quantline.tune.trials import Trials
from quantline.tune.workshop import Workshop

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


def find_balances(workshop: Workshop, choices: Choices) -> dict[str, Balance]:
    """Factors for each tensor where they promise a gain."""
    nodes = place(workshop.model, workshop.target, choices).nodes
    balances = {}
    for tensor, chain in workshop.chains.items():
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
            and (found := balance(chain, workshop.statistics))
        ):
            balances[tensor] = found
    return balances


def with_factors(choices: Choices, balances: dict[str, Balance], tensors: Iterable[str]) -> Choices:
    added = {tensor: balances[tensor].factors for tensor in tensors}
    return choices.but(equalized=choices.equalized | added)


def equalize_all(workshop: Workshop, choices: Choices) -> Choices:
    """Wherever it promises a gain and needs no further node, without a trial."""
    balances = find_balances(workshop, choices)
    return with_factors(choices, balances, (t for t in balances if workshop.chains[t].is_free))


def try_equalizing(
    trials: Trials, choices: Choices, balances: dict[str, Balance], free: bool
) -> Choices:
    """Those with a strong promise first, so that they do not fall with the doubtful ones."""
    chains = trials.workshop.chains
    for strong in (True, False):
        tensors = [
            tensor
            for tensor, found in balances.items()
            if chains[tensor].is_free == free and (found.gain >= STRONG_GAIN) == strong
        ]
        kind = f"{len(tensors)} {'very' if strong else 'mildly'} uneven tensor(s)"
        name = f"equalize {kind}{'' if free else ', with a Mul each'}"
        candidate = with_factors(choices, balances, tensors)
        choices = keep_if_better(trials, name, choices, candidate, _MIN_EQUALIZING_GAIN_DB)
    return choices


def thin_tensors(trials: Trials, choices: Choices) -> set[str]:
    """For these, a tighter range wins on a few held-out samples, and clips on many."""
    count, tensors = len(trials.workshop.samples), trials.workshop.draft(choices).plan.tensors
    return {name for name in tensors if 0 < trials.workload.size(name) * count < _THIN}


def try_range_methods(trials: Trials, choices: Choices) -> Choices:
    spared = dict.fromkeys(sorted(thin_tensors(trials, choices)), choices.range_method)
    if len(spared) < len(trials.workshop.draft(choices).plan.tensors):
        for method in trials.effort.range_methods:
            candidate = choices.but(range_method=method, tensor_methods=spared)
            choices = keep_if_better(trials, f"{method} ranges", choices, candidate, doubted=True)
    return choices


def try_dynamic_ranges(trials: Trials, choices: Choices) -> Choices:
    workshop, candidate = trials.workshop, choices.but(dynamic=True)
    nodes = place(workshop.model, workshop.target, candidate).nodes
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
        plain = choices.but(nodes=dict.fromkeys(trials.workshop.layers, alone) | choices.nodes)
        name += ", judged on the weights alone"
        better = keep_if_better(trials, name, plain, plain.but(compensate=True), doubted=True)
        choices = candidate if better.compensate else choices
    else:
        choices = keep_if_better(trials, name, choices, candidate)
    if choose_correction and not choices.compensate:
        plain = choices.but(correct_bias=False)
        choices = keep_if_better(trials, "bias correction", plain, choices)
    trials.workshop.forget_other_roundings(choices)
    return choices
