"""Other widths than 8 bits: 16 for the tensors that need it, 4 for the weights that bear it."""

from collections.abc import Mapping, Sequence

from quantline.quantize.plan import Choices
from quantline.search.bisection import first_that
from quantline.search.goal import Goal
from quantline.search.ranking import weight_losses
from quantline.search.techniques import keep_if_better
from quantline.search.thresholds import NEAR_BEST_16_BIT_DB
from quantline.search.trials import Trials
from quantline.targets.schema import bits_of


def widening_order(trials: Trials, choices: Choices, losses: Mapping[str, float]) -> list[str]:
    """List the tensors that may get 16 bits, by their sensitivity per value."""
    draft = trials.quantizer.draft(choices)
    workload, plan = trials.workload.extended_to(draft.model), draft.plan
    held = {  # the config's own widths stand
        plan.scale_owner(value.name)
        for node in draft.model.graph
        if node.name in choices.widths
        for value in (*node.inputs, *node.outputs)
        if value is not None and value.name in plan.tensors
    }
    narrow = [
        name
        for name, tensor in plan.tensors.items()
        if name in losses and bits_of(tensor.dtype) == 8 and name not in {*held, *choices.rounded}
    ]
    return sorted(narrow, key=lambda name: -losses[name] / (workload.size(name) or 1))


def widen_tensors(
    trials: Trials, choices: Choices, losses: Mapping[str, float], goal: Goal
) -> Choices:
    """Give 16 bits to the fewest tensors that reach the goal."""
    narrow = widening_order(trials, choices, losses)

    def widened(count: int) -> Choices:
        return choices.but(widened=narrow[:count])

    if (best := trials.headroom(widened(len(narrow)), goal)) < 0:
        goal = goal.shifted(best - NEAR_BEST_16_BIT_DB)
    count = trials.first_to_reach(goal, range(len(narrow) + 1), widened)
    if count:
        score = trials.score(widened(count), trials.all)
        reason = f"the fewest to reach {goal}"
        trials.record(f"16 bits for {count} tensor(s)", True, reason, score, "widened")
    return widened(count)


def narrow_weights(trials: Trials, choices: Choices, layers: Sequence[str], goal: Goal) -> Choices:
    """Give 4 bits to as many layers as the aim allows, by their sensitivity per weight."""
    known = trials.quantizer.layers
    names = [name for name in layers if choices.nodes[name].precision == "int8_weights"]

    def narrowed(count: int) -> Choices:
        return choices.but(weight_bits=choices.weight_bits | dict.fromkeys(names[:count], 4))

    def holds(count: int) -> bool:
        # Not on the fit samples, which GPTQ overfits where the errors are this large.
        is_clean = trials.score(narrowed(count), trials.held_out).sqnr_db >= goal.sqnr_db
        return is_clean and (not goal.limits or trials.meets(narrowed(count), goal))

    count = len(names)
    plain = narrowed(count).but(compensate=False)
    name = "GPTQ for 4-bit weights"
    best = keep_if_better(trials, name, plain, plain.but(compensate=True))
    choices = choices.but(compensate=best.compensate)
    if not holds(count):
        losses = weight_losses(trials, narrowed(count))
        names.sort(key=lambda name: losses[name] / known[name].weight.size)
        count = first_that(range(count, -1, -1), holds)
    name = f"int4 weights for {count} of {len(layers)} layer(s)"
    score = trials.score(narrowed(count), trials.held_out)
    trials.record(name, True, f"as many as keep {goal}", score, "weight_bits")
    return narrowed(count)
