"""Techniques that recover accuracy without leaving integers. Each stays only if it gains."""

from quantline.quantize.plan import Choices, NodeChoice
from quantline.search import thresholds
from quantline.search.trials import Trials


def keep_if_better(
    trials: Trials,
    name: str,
    current: Choices,
    candidate: Choices,
    needed: float = thresholds.MIN_GAIN_DB,
    speculative: bool = False,
) -> Choices:
    """Return the candidate if it gains `needed` dB, else `current`, and record the step.

    A `speculative` one has no theory behind it, so it must gain a standard error more.
    """
    if candidate == current:
        return current
    gain, error, samples = trials.gain(candidate, current)
    kept = gain >= needed + error * speculative
    changed = next(key for key, value in candidate if getattr(current, key) != value)
    reason = f"{gain:+.2f} ± {error:.2f} dB"
    if len(samples) > len(trials.held_out):
        reason += f", on {len(samples)} samples"
    trials.record(name, kept, reason, trials.score(candidate, samples), changed)
    return candidate if kept else current


def thin_tensors(trials: Trials, choices: Choices) -> set[str]:
    """Return the tensors with so few values seen that a tighter range would clip new data."""
    count, tensors = len(trials.quantizer.samples), trials.quantizer.draft(choices).plan.tensors
    return {
        name
        for name in tensors
        if 0 < trials.workload.size(name) * count < thresholds.MIN_VALUES_SEEN
    }


def try_range_methods(trials: Trials, choices: Choices) -> Choices:
    spared = dict.fromkeys(sorted(thin_tensors(trials, choices)), choices.range_method)
    if len(spared) < len(trials.quantizer.draft(choices).plan.tensors):
        for method in trials.effort.range_methods:
            candidate = choices.but(range_method=method, tensor_methods=spared)
            name = f"{method} ranges"
            choices = keep_if_better(trials, name, choices, candidate, speculative=True)
    return choices


def try_dynamic_ranges(trials: Trials, choices: Choices) -> Choices:
    candidate = choices.but(dynamic=True)
    nodes, macs = trials.quantizer.place(candidate), trials.workload.macs
    share = sum(macs[name] for name, node in nodes.items() if node.precision == "dynamic")
    if share < thresholds.MIN_DYNAMIC_SHARE * sum(macs.values()):
        return choices
    needed = thresholds.MIN_DYNAMIC_GAIN_DB
    return keep_if_better(trials, "dynamic ranges", choices, candidate, needed)


def try_rounding(
    trials: Trials, choices: Choices, choose_correction: bool, is_short: bool
) -> Choices:
    """Try GPTQ, which corrects the bias too; if it fails, try bias correction alone.

    It nearly always gains, so it stays unless it loses by more than a standard error.
    `is_short` says that nodes will go to float, which leaves the weights' share of the error.
    """
    name, candidate = "GPTQ", choices.but(compensate=True)
    gain, error, _ = trials.gain(candidate, choices)
    may_gain = gain + thresholds.HIDDEN_GAIN_ERRORS * error > thresholds.MIN_GAIN_DB
    is_doubtful = gain < (thresholds.MIN_GAIN_DB if trials.effort.is_thorough else -error)
    if is_doubtful and (may_gain or is_short):
        # The activations' noise hides the answer, so ask with the weights alone rounded.
        alone = NodeChoice(precision="int8_weights", reason="")
        plain = choices.but(nodes=dict.fromkeys(trials.quantizer.layers, alone) | choices.nodes)
        name += ", judged on the weights alone"
        better = keep_if_better(trials, name, plain, plain.but(compensate=True), speculative=True)
        choices = candidate if better.compensate else choices
    else:
        choices = keep_if_better(trials, name, choices, candidate, -error)
    if choose_correction and not choices.compensate:
        plain = choices.but(correct_bias=False)
        choices = keep_if_better(trials, "bias correction", plain, choices)
    trials.quantizer.rounder.forget_other_methods(choices)
    return choices
