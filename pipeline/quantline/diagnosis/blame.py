"""Each node's own error: what the outputs would lose if it alone were quantized."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quantline.analysis.metrics import LIMIT_DB
from quantline.analysis.objective import Objective
from quantline.analysis.rounding import Rounder, rounding_change
from quantline.analysis.selections import find_selections
from quantline.analysis.sensitivity import Change, measure_changes
from quantline.diagnosis.subject import Subject
from quantline.diagnosis.survey import Seen, suspicion
from quantline.diagnosis.weights import Written
from quantline.graph.editing import name_of
from quantline.graph.io import runnable
from quantline.quantize.plan import INTEGER_PRECISIONS, Plan
from quantline.runtime.session import Session
from quantline.tune.effort import affordable

_LEAST_CHANGES = 12


@dataclass
class Blame:
    """Noise is that of the worst slice, relative to its signal."""

    node: str
    weight_noise: float = 0
    tensor_noise: dict[str, float] = field(default_factory=dict)

    @property
    def noise(self) -> float:
        return self.weight_noise + sum(self.tensor_noise.values())

    @property
    def sqnr_db(self) -> float:
        return min(-10 * math.log10(self.noise), LIMIT_DB) if self.noise else LIMIT_DB


def assign_blame(
    subject: Subject,
    rounders: Mapping[str, Rounder],
    seen: Mapping[str, Seen],
    weights: Mapping[str, Written],
    budget: float,
) -> tuple[list[Blame], bool]:
    """The worst first, and whether all roundings were measured or only the coarsest."""
    model, plan = subject.float_model, subject.plan
    values = ir.convenience.create_value_mapping(model.graph)
    suspects = [
        (
            suspicion(seen[name].values, seen[name].rounded),
            owner_of(values[name], plan),
            name,
            rounding_change(plan, values[name], rounder),
        )
        for name, rounder in rounders.items()
    ]
    for name, written in weights.items():
        change = Change(name_of(written.layer.output), weights=written.constants)
        suspects.append((suspicion(written.layer.rows(), written.rows()), name, "", change))
    cost = subject.workload.total / 2  # on average half the model runs again
    suspects.sort(key=lambda suspect: -suspect[0])
    is_complete = len(suspects) <= (count := affordable(budget, cost, _LEAST_CHANGES))
    suspects = suspects[:count]
    if not suspects:
        return [], True
    samples = subject.samples[: affordable(budget, cost * len(suspects), 1)]
    session = Session(runnable(model), "the float model")
    objective = Objective(
        [session.run(sample.feed()) for sample in samples], find_selections(model)
    )
    del session
    changes = [change for *_, change in suspects]
    noises = measure_changes(
        model, changes, samples, objective, subject.progress, lambda noise: float(noise[:, 0].max())
    )
    blames: dict[str, Blame] = {}
    for (_, node, tensor, _), noise in zip(suspects, np.mean(noises, axis=1).tolist(), strict=True):
        blame = blames.setdefault(node, Blame(node))
        if tensor:
            blame.tensor_noise[tensor] = noise
        else:
            blame.weight_noise = noise
    return sorted(blames.values(), key=lambda blame: -blame.noise), is_complete


def owner_of(value: ir.Value, plan: Plan) -> str:
    """The integer node that makes the tensor; if a float one does, the first that reads it."""
    name = name_of(value.producer())
    if not (name and plan.nodes[name].integer_output):
        name = next(iter(_integer_readers(value, plan)), name)
    while name and (host := plan.nodes[name].fused_into):
        name = host
    return name


def nodes_to_float(blame: Blame, model: ir.Model, plan: Plan) -> list[str]:
    """A tensor stays exact only if all its readers leave integers too."""
    values = ir.convenience.create_value_mapping(model.graph)
    harmful = {name for name, noise in blame.tensor_noise.items() if noise > 0.1 * blame.noise}
    harmful |= {name for name, tensor in plan.tensors.items() if tensor.derived_from in harmful}
    readers = [r for name in sorted(harmful) for r in _integer_readers(values[name], plan)]
    return list(dict.fromkeys([blame.node, *(r for r in readers if not plan.nodes[r].fused_into)]))


def _integer_readers(value: ir.Value, plan: Plan) -> list[str]:
    readers = (name_of(node) for node in value.consumers())
    return [n for n in readers if n in plan.nodes and plan.nodes[n].precision in INTEGER_PRECISIONS]
