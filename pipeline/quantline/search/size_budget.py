"""`max_size_mb`: float32 weights as far as there is room, and 4-bit ones if there is too little."""

from quantline.quantize.plan import Choices
from quantline.quantize.tied import could_be_narrow
from quantline.search.bisection import first_that
from quantline.search.mixed_precision import PrecisionSearch, with_float_weights
from quantline.search.ranking import weight_losses
from quantline.search.trials import Trials


def fill_size(precision: PrecisionSearch, choices: Choices) -> Choices:
    """Give float32 weights to the layers that compute in float, by their loss for each byte."""
    trials = precision.trials
    if (spare := trials.spare_bytes(choices)) <= 0:
        return choices
    names = precision.weights_by_worth(choices, spare / 3)  # 4 bytes in place of 1

    def raised(count: int) -> Choices:
        return with_float_weights(choices, names[:count])

    count = len(names)
    if trials.spare_bytes(raised(count)) < 0:
        count = first_that(range(count, -1, -1), lambda n: trials.spare_bytes(raised(n)) >= 0)
    if count:
        name, reason = f"float32 weights for {count} layer(s)", "max_size_mb leaves room for them"
        trials.record(name, True, reason, trials.score(raised(count), trials.all))
    return raised(count)


def shrink_to_size(trials: Trials, choices: Choices) -> Choices:
    """Give 4 bits to the fewest layers that make the file fit, by their sensitivity per weight."""
    quantizer = trials.quantizer
    if trials.spare_bytes(choices) >= 0 or "int4" not in quantizer.target.weights.others:
        return choices

    def narrowed(names: list[str]) -> Choices:
        return choices.but(
            weight_bits=choices.weight_bits | dict.fromkeys(names, 4),
            per_row=[name for name in choices.per_row if name not in names],
        )

    taken = {*choices.forced, *choices.widths, *choices.weight_bits}
    names = could_be_narrow(quantizer.layers, quantizer.target)
    nodes = quantizer.place(narrowed(names))
    names = [
        name for name in names if nodes[name].precision == "int4_weights" and name not in taken
    ]
    if not names or trials.size_bytes(narrowed(names)) >= trials.size_bytes(choices):
        return choices
    losses = weight_losses(trials, narrowed(names))
    names.sort(key=lambda name: losses[name] / quantizer.layers[name].weight.size)
    count = first_that(
        range(1, len(names) + 1), lambda n: trials.spare_bytes(narrowed(names[:n])) >= 0
    )
    choices = narrowed(names[:count])
    reason = "the fewest that max_size_mb needs"
    if trials.spare_bytes(choices) < 0:
        reason = "all that can have them, which is still too few for max_size_mb"
    score = trials.score(choices, trials.held_out)
    trials.record(f"int4 weights for {count} layer(s)", True, reason, score, "weight_bits")
    return choices
