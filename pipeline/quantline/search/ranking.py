"""Sensitivity analysis of tensors and weights, and the choice of a range method for each tensor."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from quantline.calibrate.methods import METHODS
from quantline.calibrate.workload import affordable
from quantline.graph.attention import find_score_products
from quantline.graph.editing import name_of
from quantline.quantize.grid import tensor_plan
from quantline.quantize.plan import Choices
from quantline.quantize.planner import measured_range
from quantline.quantize.quantizer import Draft
from quantline.search import fake_quantization as fake
from quantline.search import thresholds
from quantline.search.changes import Change
from quantline.search.sensitivity import typical_loss
from quantline.search.techniques import keep_if_better
from quantline.search.trials import Trials
from quantline.signature import Array


def tensor_losses(trials: Trials, choices: Choices) -> dict[str, float]:
    """Return the sensitivity of each tensor that has a scale of its own."""
    draft = trials.quantizer.draft(choices)
    values = ir.convenience.create_value_mapping(draft.model.graph)
    fake_quant = fake.fake_quantizers(draft.model, draft.plan)
    changes = [fake.rounding_change(draft.plan, values[name], f) for name, f in fake_quant.items()]
    return dict(zip(fake_quant, _rank(trials, draft, changes, 1).tolist(), strict=True))


def product_losses(trials: Trials, choices: Choices) -> dict[str, float]:
    """Return the sensitivity of each integer product of queries and keys."""
    draft = trials.quantizer.draft(choices)
    products = find_score_products(draft.model)
    fake_quant = fake.fake_quantizers(draft.model, draft.plan)
    changes = [
        Change(tensor, fake_quant[tensor], frozenset([name]))
        for name in choices.integer_scores
        for tensor in map(name_of, products[name].inputs)
    ]
    losses = _rank(trials, draft, changes, thresholds.BUDGET_ATTENTION)
    return dict(zip(choices.integer_scores, losses.reshape(-1, 2).sum(1).tolist(), strict=True))


def try_mixed_ranges(
    trials: Trials, choices: Choices, tensors: Iterable[str], is_wanted: bool
) -> Choices:
    """Give each of the tensors the range method under which it harms the outputs least.

    On a model too heavy for the budget, this is done only if the config asks for it.
    """
    draft, target = trials.quantizer.draft(choices), trials.quantizer.target
    values = ir.convenience.create_value_mapping(draft.model.graph)
    methods = sorted(METHODS, key=lambda method: method != choices.range_method)
    measured = {name for name, tensor in draft.plan.tensors.items() if tensor.source == "measured"}
    names = [name for name in tensors if name in measured]
    changes = []
    for name in names:
        value = values[name]
        activations = target.activations.preferring(draft.plan.tensors[name].dtype)
        for method in methods:
            trial = choices.but(range_method=method)
            low, high = measured_range(value, draft.statistics, activations, trial)
            grid = tensor_plan(low, high, activations)
            changes.append(fake.rounding_change(draft.plan, value, partial(fake.on_grid, grid)))
    count = _runs(trials, thresholds.BUDGET_RANGES) // (len(changes) or 1)
    if not (changes and (count or is_wanted)):
        return choices
    count = max(2, count)
    samples = trials.telling[: min(count, thresholds.MAX_SENSITIVITY_SAMPLES)]
    with trials.sensitivity(draft.model, changes) as sensitivity:
        losses = typical_loss(sensitivity.each(range(len(changes)), samples))
    picked = {
        name: methods[int(row.argmin())]
        for name, row in zip(names, losses.reshape(-1, len(methods)), strict=True)
        if row.min() < thresholds.OWN_RANGE_METHOD_LOSS * row[0]
    }
    name = f"a range method of their own for {len(picked)} tensor(s)"
    candidate = choices.but(tensor_methods=choices.tensor_methods | picked)
    return keep_if_better(trials, name, choices, candidate, speculative=True)


def weight_losses(trials: Trials, choices: Choices) -> dict[str, float]:
    """Return the sensitivity of each layer's quantized weights."""
    draft = trials.quantizer.draft(choices)
    layers, rounded = draft.layers, trials.quantizer.round_weights(draft)
    changes = [fake.weight_change(layers[name], weight) for name, weight in rounded.items()]
    losses = _rank(trials, draft, changes, thresholds.BUDGET_WEIGHTS)
    found = dict(zip(rounded, losses.tolist(), strict=True))
    for group in trials.quantizer.twins:
        names = [layer.name for layer in group if layer.name in found]
        found |= dict.fromkeys(names, sum(found[name] for name in names))
    return found


def _rank(trials: Trials, draft: Draft, changes: Sequence[Change], share: float) -> Array:
    """Return each change's loss, within that share of the budget."""
    if not changes:
        return np.zeros(0)
    runs = max(_runs(trials, share), min(trials.effort.least_runs, 3 * len(changes) // 2))
    with trials.sensitivity(draft.model, changes) as sensitivity:
        return sensitivity.ranked(trials.telling[: thresholds.MAX_SENSITIVITY_SAMPLES], runs)


def _runs(trials: Trials, share: float) -> int:
    cost = trials.workload.total / 2  # on average half the model runs again
    return affordable(share * trials.effort.sensitivity, cost, 1)
