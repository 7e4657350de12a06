"""Integer arithmetic for recurrent layers, where it is faster and the outputs stay accurate."""

from collections.abc import Sequence

from quantline.graph.recurrent import find_recurrent
from quantline.quantize.plan import Choices, Step
from quantline.search import thresholds
from quantline.search.goal import Goal
from quantline.search.trials import Trials


def try_integer_recurrence(trials: Trials, choices: Choices, goal: Goal) -> Choices:
    """Try all layers of one type at once. If that costs too much, try each, the largest first."""
    layers, macs = find_recurrent(trials.quantizer.model), trials.workload.macs
    nodes = trials.quantizer.place(choices.but(integer_recurrent=list(layers)))
    by_type: dict[str, list[str]] = {}
    for name in sorted(layers, key=lambda name: -macs[name]):
        needs_folder = layers[name].node.op_type == "LSTM" and not trials.task.has_own_operators
        is_open = name not in choices.integer_recurrent and not needs_folder
        if nodes[name].is_integer and macs[name] and is_open:
            by_type.setdefault(layers[name].node.op_type, []).append(name)
    if not (by_type and trials.quantizer.target.runs_here):
        return choices
    if (short := trials.headroom(choices, goal)) < 0:
        goal = goal.shifted(short - thresholds.NEAR_BEST_WEIGHTS_DB * (not goal.is_required))
    for op_type, names in by_type.items():
        title = f"integers for {len(names)} {op_type} layer(s)"
        everywhere = choices.but(integer_recurrent=[*choices.integer_recurrent, *names])
        is_faster, reason = trials.timings.is_faster(everywhere, choices)
        if not is_faster:
            trials.record(title, False, f"they take {reason}", choice="integer_recurrent")
            continue
        kept = (
            everywhere if trials.meets(everywhere, goal) else _singly(trials, choices, names, goal)
        )
        count = len(kept.integer_recurrent) - len(choices.integer_recurrent)
        if kept is not everywhere:
            reason = f"with all, {trials.standing(everywhere, goal)} is left, so {count} stay"
        score = trials.score(kept if count else everywhere, trials.held_out)
        trials.record(title, bool(count), reason, score, "integer_recurrent")
        choices = kept
    return choices


def outcome_for(op_type: str, steps: Sequence[Step]) -> str | None:
    """Say why the search left a layer of this type in float, if it tried integers for them."""
    for step in reversed(steps):
        if step.choice == "integer_recurrent" and op_type in step.name.split():
            if step.sqnr_db is None:  # only a faster candidate is scored
                return f"integers were not clearly faster: {step.reason}"
            return f"integers cost too much accuracy: {step.reason}"
    return None


def _singly(trials: Trials, choices: Choices, names: list[str], goal: Goal) -> Choices:
    for name in names[: thresholds.MOST_SINGLE_RECURRENT] if len(names) > 1 else ():
        candidate = choices.but(integer_recurrent=[*choices.integer_recurrent, name])
        if trials.meets(candidate, goal) and trials.timings.is_faster(candidate, choices)[0]:
            choices = candidate
    return choices
