"""`Goal`: how accurate a candidate must be, in SQNR and in the decisions of the user's task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantline.metrics.amplification import Estimate, estimate_drop, estimate_share_lost
from quantline.metrics.tasks.decisions import Tally
from quantline.search.thresholds import MAX_HEADROOM_DB, STRICT_BUDGET_ERRORS


@dataclass(frozen=True)
class Limit:
    """The most that some of the task's scores may lose."""

    scores: tuple[str, ...]
    most: float  # a share; or with `is_drop`, a mean in the score's own unit
    noun: str
    is_drop: bool = False  # then gains make up for losses
    margin: float = STRICT_BUDGET_ERRORS  # in standard errors of the estimate

    def estimate(self, tallies: Sequence[Tally]) -> Estimate | None:
        if self.is_drop:
            return estimate_drop(tallies, self.scores[0])
        return estimate_share_lost(tallies, self.scores)

    def headroom_db(self, found: Estimate | None) -> float | None:
        """Return how much more error would be allowed; losses grow with its amplitude."""
        if found is None:
            return None
        if not (likely := found.value + self.margin * found.error):
            return MAX_HEADROOM_DB
        return min(20 * math.log10(max(self.most, 1e-6) / likely), MAX_HEADROOM_DB)

    def __str__(self) -> str:
        if self.is_drop:
            return f"a drop of {self.most:.3g} in {self.noun}"
        return f"{100 * max(0, 1 - self.most):.3g}% of the {self.noun}"


@dataclass(frozen=True)
class Goal:
    sqnr_db: float  # of the worst slice, over the values that the task reads
    limits: tuple[Limit, ...] = ()
    plenty_db: float | None = None  # with this SQNR over all values, the limits need not hold
    is_required: bool = False  # the config sets it, so it comes before the file's size

    @property
    def is_budget_on_decisions(self) -> bool:
        return self.is_required and bool(self.limits)

    def shifted(self, db: float) -> "Goal":
        """Return the goal that allows so many dB less error."""
        limits = tuple(replace(one, most=one.most * 10 ** (-db / 20)) for one in self.limits)
        plenty_db = None if self.plenty_db is None else self.plenty_db + db
        return Goal(self.sqnr_db + db, limits, plenty_db, self.is_required)

    def __str__(self) -> str:
        limits = " and ".join(map(str, self.limits))
        if self.plenty_db is not None:
            return f"{self.plenty_db:.1f} dB or {limits}"
        return limits or f"{self.sqnr_db:.1f} dB"
