"""How much the search may compute. Budgets count multiply-accumulates, never seconds."""

from dataclasses import dataclass, replace

from quantline.data.samples import Split

# What the search gives up speed for, unless the config sets a limit of its own. The search stops
# at the first plan that passes, so new samples tend to score a little below it.
DEFAULT_AIM_DB = 25.5
INT4_AIM_DB = 21.5  # 4-bit weights were asked for, so it is enough to stay `good`
MAX_SIZE_RATIO = 0.38  # of the float weights; the default aim does not go past it
TIMING_NOISE = 1.05  # timings closer than this are a tie
MIN_RANKING_RUNS = 256  # however heavy the model; a ranking of more tensors groups them


@dataclass(frozen=True)
class Effort:
    trial: float  # for scoring one plan
    sensitivity: float  # for ranking all tensors
    range_methods: tuple[str, ...]
    mixed_tensors: int  # the most sensitive, each of which gets its own range method


EFFORTS = {
    "default": Effort(8e10, 4e11, ("minmax", "percentile"), 4),
    "max": Effort(4e11, 2e12, ("minmax", "percentile", "average", "kl"), 24),
}


def thinned(split: Split, run_cost: float) -> Split:
    """For `effort: fast`: a heavy model sees only some of the samples."""
    fit, report = affordable(1.8e11, run_cost, 32), affordable(4.5e10, run_cost, 8)
    return replace(split, fit=split.fit[:fit], report=split.report[:report])


def affordable(budget: float, cost: float, least: int) -> int:
    return max(least, int(budget / max(cost, 1)))
