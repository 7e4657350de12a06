"""What the search must reach, and which decisions the config leaves to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantline.config.overrides import Overrides
from quantline.config.schema import Config
from quantline.metrics.signal import GOOD_AGREEMENT, LIMIT_DB
from quantline.metrics.tasks.decisions import Decisions
from quantline.search import thresholds
from quantline.search.goal import Goal, Limit
from quantline.search.thresholds import DEFAULT_AIM_DB, LIMIT_MARGIN_DB, MIN_COSINE_AIM


@dataclass(frozen=True)
class Aim:
    sqnr_db: float  # of the worst slice
    is_required: bool  # the config sets it, so it comes before the file's size
    choose_method: bool
    mix_ranges: bool
    choose_dynamic: bool
    allows_dynamic: bool
    choose_bias_correction: bool
    must_equalize: bool
    min_speedup: float | None
    max_bytes: float | None
    accumulates_errors: bool = False  # in its state

    def goal(self, decisions: Decisions[Any] | None, limits: Sequence[Limit]) -> Goal:
        """Join the config's limits on SQNR and on decisions. With none, it is the default."""
        if not (self.is_required or limits):
            margin_db = thresholds.STATE_MARGIN_DB * self.accumulates_errors
            return default_goal(decisions).shifted(margin_db)
        sqnr_db = self.sqnr_db if self.is_required else thresholds.LEAST_BUDGET_DB
        return Goal(sqnr_db, tuple(limits), is_required=True)


def default_goal(decisions: Decisions[Any] | None) -> Goal:
    if not (decisions and decisions.is_known and decisions.default_agreement):
        return Goal(DEFAULT_AIM_DB)
    limit = agreement_limit(decisions, decisions.default_agreement)
    return Goal(thresholds.LEAST_DEFAULT_DB, (limit,), plenty_db=DEFAULT_AIM_DB)


def accelerator_goal(decisions: Decisions[Any] | None) -> Goal:
    """Return what it takes to be `good`, for which alone a node may leave an accelerator."""
    if not (decisions and decisions.is_known and decisions.default_agreement):
        return Goal(thresholds.ON_ACCELERATOR_DB)
    limit = agreement_limit(decisions, GOOD_AGREEMENT)
    return Goal(thresholds.ON_ACCELERATOR_DB, (limit,), plenty_db=thresholds.ON_ACCELERATOR_DB)


def agreement_limit(decisions: Decisions[Any], percent: float, is_strict: bool = False) -> Limit:
    margin = thresholds.STRICT_BUDGET_ERRORS if is_strict else thresholds.BUDGET_ERRORS
    return Limit(decisions.decisive, 1 - percent / 100, decisions.noun, margin=margin)


def drop_limit(decisions: Decisions[Any], points: float, samples: int, wrong: float) -> Limit:
    """Turn `max_accuracy_drop` on so many samples into a limit that needs no labels.

    If a share s of the decisions changes, accuracy is likely to drop by WORSE_SHARE · s, since many
    changes are for the better. But only the share that the float model gets `wrong` can get better.
    The drop that the samples show is that, give or take √(s / samples).
    """
    drop = share = points / 100
    luck = thresholds.DROP_ERRORS / math.sqrt(samples)

    def share_for(worse: float, most: float) -> float:  # solves worse · s + luck · √s = most
        return ((math.sqrt(luck**2 + 4 * worse * most) - luck) / (2 * worse)) ** 2

    if decisions.has_labels:
        likely = min(share_for(thresholds.WORSE_SHARE, drop), share_for(1, drop + wrong))
        share = max(likely, drop / 2)  # the formula overstates the luck of very few changes
    noun = decisions.noun if decisions.lead in decisions.decisive else f"score {decisions.lead!r}"
    return Limit((decisions.lead,), share, noun)


def aim_of(config: Config, overrides: Overrides, accumulates_errors: bool = False) -> Aim:
    settings = config.quantization_parameters
    method = config.calibration_parameters.calibration_type
    limits = [] if settings.min_sqnr_db is None else [settings.min_sqnr_db]
    if settings.min_cosine is not None and settings.min_cosine > MIN_COSINE_AIM:
        # For noise unrelated to the signal, cosine² = signal / (signal + noise).
        noise = 1 / settings.min_cosine**2 - 1
        limits.append(-10 * math.log10(noise) if noise > 0 else LIMIT_DB)
    sqnr_db = max(limits, default=-math.inf) + LIMIT_MARGIN_DB
    is_required = settings.min_sqnr_db is not None or sqnr_db > DEFAULT_AIM_DB
    return Aim(
        sqnr_db=sqnr_db if is_required else DEFAULT_AIM_DB,
        is_required=is_required,
        choose_method=method in ("default", "mix"),
        mix_ranges=method == "mix" or (method == "default" and settings.effort == "max"),
        choose_dynamic=settings.quant_type is None,
        allows_dynamic=settings.quant_type != "static",
        choose_bias_correction=overrides.correct_bias is None,
        must_equalize=overrides.equalize,
        min_speedup=settings.min_speedup,
        max_bytes=settings.max_size_mb and settings.max_size_mb * 1e6,
        accumulates_errors=accumulates_errors,
    )
