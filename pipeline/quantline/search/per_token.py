"""Per-token quantization, which keeps one token's outliers from coarsening the others."""

import math
from collections.abc import Mapping

from quantline.graph.editing import name_of
from quantline.graph.layers import find_layers
from quantline.quantize.placement import place
from quantline.quantize.plan import Choices
from quantline.search.bisection import quarters
from quantline.search.goal import Goal
from quantline.search.techniques import keep_if_better
from quantline.search.thresholds import MIN_PER_TOKEN_GAIN_DB
from quantline.search.trials import Trials


def with_token_ranges(
    trials: Trials, choices: Choices, losses: Mapping[str, float]
) -> list[Choices]:
    """Return the choices with per-token ranges for more and more layers, the neediest first."""
    draft = trials.quantizer.draft(choices)
    workload = trials.workload.extended_to(draft.model)
    nodes = place(draft.model, trials.quantizer.target, choices.but(dynamic=True)).nodes
    readers: dict[str, list[str]] = {}
    for name, layer in find_layers(draft.model).items():
        tensor = name_of(layer.input)
        has_rows = math.prod(workload.shapes.get(tensor, ())) > layer.input_channels
        if nodes[name].precision == "dynamic" and has_rows:
            readers.setdefault(tensor, []).append(name)
    ranked = sorted(readers, key=lambda tensor: -losses.get(tensor, 0) / workload.size(tensor))
    return [
        choices.but(per_row=[name for tensor in ranked[:count] for name in readers[tensor]])
        for count in quarters(len(ranked))
        if count
    ]


def try_per_token(
    trials: Trials, choices: Choices, losses: Mapping[str, float], goal: Goal
) -> Choices:
    """Try it on as few layer inputs as the goal needs, since the added nodes cost time."""
    if not (steps := with_token_ranges(trials, choices, losses)):
        return choices
    step = steps[trials.first_to_reach(goal, range(len(steps)), steps.__getitem__)]
    name = f"per-token ranges for {len(step.per_row)} layer(s)"
    return keep_if_better(trials, name, choices, step, MIN_PER_TOKEN_GAIN_DB)
