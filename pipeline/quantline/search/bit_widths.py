"""Other widths than 8 bits: 16 for the tensors that need it, 4 for the weights that bear it."""

from collections.abc import Mapping, Sequence

from quantline.graph.editing import name_of
from quantline.graph.selection import leading_to
from quantline.quantize.plan import Choices
from quantline.search import thresholds
from quantline.search.bisection import first_that
from quantline.search.equalization import Found, with_factors
from quantline.search.goal import Goal
from quantline.search.ranking import weight_losses
from quantline.search.techniques import keep_if_better
from quantline.search.trials import Trials
from quantline.targets.schema import bits_of


def widening_order(trials: Trials, choices: Choices, losses: Mapping[str, float]) -> list[str]:
    """List the tensors that may get 16 bits, by their sensitivity over their cost."""
    draft = trials.quantizer.draft(choices)
    plan = draft.plan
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
    costs = _widening_costs(trials, choices, narrow)
    return sorted(narrow, key=lambda name: -losses[name] / costs[name])


def _widening_costs(trials: Trials, choices: Choices, names: Sequence[str]) -> dict[str, float]:
    """Count each tensor's values. In TFLite, add the work of the layers on both its sides."""
    draft = trials.quantizer.draft(choices)
    workload = trials.workload.extended_to(draft.model)
    costs = {name: float(workload.size(name) or 1) for name in names}
    for layer in draft.layers.values() if trials.quantizer.target.is_for_tflite else ():
        for owner in {draft.plan.scale_owner(name_of(end)) for end in (layer.input, layer.output)}:
            if owner in costs:
                costs[owner] += workload.macs.get(layer.name, 0) / thresholds.WIDE_MACS_PER_VALUE
    return costs


def widen_for_litert(
    trials: Trials, choices: Choices, losses: Mapping[str, float], goal: Goal
) -> Choices:
    """Widen as usual, but only offer it if LiteRT would then be slower than in float.

    A model that would otherwise be `broken` is widened at any cost.
    """
    first, wide = len(trials.steps), widen_tensors(trials, choices, losses, goal)
    cost = sum(_widening_costs(trials, choices, wide.widened).values())
    float_cost = sum(trials.workload.macs.values()) / thresholds.FLOAT_MACS_PER_VALUE
    is_cheap = cost <= max(float_cost, thresholds.FEW_WIDE_VALUES)
    if is_cheap or trials.sqnr_db(choices) < thresholds.LEAST_BUDGET_DB:
        return wide
    del trials.steps[first:]
    trials.offer(wide, choices, "LiteRT's 16-bit kernels make it slower than float")
    return choices


def widen_tensors(
    trials: Trials, choices: Choices, losses: Mapping[str, float], goal: Goal
) -> Choices:
    """Give 16 bits to the fewest tensors that reach the goal."""
    narrow = widening_order(trials, choices, losses)

    def widened(count: int) -> Choices:
        return choices.but(widened=narrow[:count])

    if (best := trials.headroom(widened(len(narrow)), goal)) < 0:
        goal = goal.shifted(best - thresholds.NEAR_BEST_16_BIT_DB)
    count = trials.first_to_reach(goal, range(len(narrow) + 1), widened)
    if not count:
        return widened(0)
    wide, reason = widened(count), f"the fewest to reach {goal}"
    tail = _cheap_tail(trials, choices, narrow) if trials.quantizer.target.integer_only else []
    if set(wide.widened) & set(tail) and (rest := [n for n in tail if n not in wide.widened]):
        wide = wide.but(widened=wide.widened + rest)
        reason += ", and the rest behind the last layer"
    score = trials.score(wide, trials.all)
    trials.record(f"16 bits for {len(wide.widened)} tensor(s)", True, reason, score, "widened")
    return wide


def _cheap_tail(trials: Trials, choices: Choices, names: Sequence[str]) -> list[str]:
    """Return the tensors behind all layers, as in box decoding, if they cost next to nothing."""
    draft = trials.quantizer.draft(choices)
    nodes = draft.plan.nodes
    fused = (name for name, node in nodes.items() if node.fused_into)
    body = leading_to(draft.model, {*draft.layers, *fused})
    inner = {name_of(v) for node in draft.model.graph if node.name in body for v in node.outputs}
    inner |= set(map(name_of, draft.model.graph.inputs))
    tail = [name for name in names if name not in inner]
    cost = sum(_widening_costs(trials, choices, tail).values())
    return tail if cost <= thresholds.FEW_WIDE_VALUES else []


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


def integers_for_the_rest(
    trials: Trials, choices: Choices, layers: Sequence[str], found: Found, goal: Goal
) -> Choices:
    """Let those of a decoder's layers that keep 8 bits compute in integers, if that costs little.

    A token's time goes to reading the weights, and a float kernel holds them in 32 bits.
    """
    nodes, chains = trials.quantizer.place(choices), trials.quantizer.chains
    rest = [name for name in layers if nodes[name].precision == "int8_weights"]
    tensors = [t for t in found if all(layer.name in rest for layer in chains[t].readers)]
    chosen = {name: choice for name, choice in choices.nodes.items() if name not in rest}
    candidate = with_factors(choices.but(nodes=chosen, dynamic=True, per_row=rest), found, tensors)
    if not (rest and trials.quantizer.target.layers["MatMul"].dynamic):
        return choices
    gain = trials.gain(candidate, choices).db
    is_clean = trials.score(candidate, trials.held_out).sqnr_db >= goal.sqnr_db
    kept = is_clean and (not goal.limits or trials.meets(candidate, goal))
    kept |= not goal.is_required and gain > -thresholds.NEAR_BEST_DB
    name = f"integers for the {len(rest)} layer(s) with 8 bits"
    trials.record(
        name, kept, f"{gain:+.2f} dB", trials.score(candidate, trials.held_out), "per_row"
    )
    return candidate if kept else choices
