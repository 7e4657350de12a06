"""Changes to a config that might help. Each is built and run before it is suggested."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import yaml

from quantline.config.schema import SECTION_OF, Config
from quantline.metrics.signal import DEGRADED_DB, GOOD_DB
from quantline.quantize.plan import Choices, NodeChoice

_MIN_GAIN_DB = 2.0  # less may be noise, on so few samples
_STEPS = (1, 2, 4, 8, 16)  # numbers of nodes to exclude; doubling keeps the trials few
_FEWEST_STEPS = (3, 16)  # for a model too heavy for those


def least_db(config: Config) -> float:
    """Return the SQNR below which a remedy is due. Under a budget, the user has given some up."""
    least = DEGRADED_DB if config.budgets else GOOD_DB
    return max(least, config.quantization_parameters.min_sqnr_db or 0)


@dataclass(frozen=True)
class Trial:
    sqnr_db: float  # of the worst slice, on the report's samples
    integer_share: Callable[[], float | None]  # counted, like the speed, only if it is shown
    speedup: Callable[[], float] | None  # timed only for the remedy that is shown


@dataclass(frozen=True)
class Remedy:
    snippet: str
    measured: str


@dataclass(frozen=True)
class Remedies:
    config: Config
    choices: Choices
    now: Trial
    attempt: Callable[[Choices], Trial]
    nameable: frozenset[str]  # the nodes of the user's own file
    attempts: int  # that the budget allows
    allows_float: bool
    has_16_bits: bool

    @property
    def goal_db(self) -> float:
        return least_db(self.config)

    def float_nodes(self, groups: Sequence[Sequence[str]]) -> Remedy | None:
        """Suggest excluding as few groups as reach the goal, or else as many as still gain."""
        if not self.allows_float:
            return None
        best: tuple[list[str], Trial] | None = None
        for names in self._growing(groups):
            floats = dict.fromkeys(names, NodeChoice(precision="float32", reason=""))
            trial = self.attempt(self.choices.but(nodes=self.choices.nodes | floats))
            if (
                trial.sqnr_db >= (best[1] if best else self.now).sqnr_db + _MIN_GAIN_DB
                or trial.sqnr_db >= self.goal_db + 1
            ):
                best = names, trial
            if trial.sqnr_db >= self.goal_db + 1:
                break
        if best is None:
            return None
        return self._remedy(
            "exclude", [*self.config.quantization_parameters.exclude, *best[0]], best[1]
        )

    def wider_ranges(self) -> Remedy | None:
        method = "mse" if self.choices.range_method == "minmax" else "minmax"
        trial = self.attempt(self.choices.but(range_method=method, tensor_methods={}))
        return self._remedy("calibration_type", method, trial) if self._gains(trial) else None

    def float_outputs(self, outputs: Sequence[str]) -> Remedy | None:
        if self.config.quantization_parameters.output_dtype == "float32":
            return None
        rounded = {name: bits for name, bits in self.choices.rounded.items() if name not in outputs}
        if rounded == self.choices.rounded:
            return None
        dtype = "float32"
        if not self.allows_float and self.has_16_bits:
            dtype, rounded = "int16", rounded | dict.fromkeys(outputs, 16)
        trial = self.attempt(self.choices.but(rounded=rounded))
        return self._remedy("output_dtype", dtype, trial) if self._gains(trial) else None

    def _growing(self, groups: Sequence[Sequence[str]]) -> Iterator[list[str]]:
        last: list[str] = []
        for count in _STEPS if self.attempts >= len(_STEPS) else _FEWEST_STEPS:
            names = list(dict.fromkeys(n for g in groups[:count] for n in g if n in self.nameable))
            if names != last:
                yield names
            last = names

    def _gains(self, trial: Trial) -> bool:
        return trial.sqnr_db >= self.now.sqnr_db + _MIN_GAIN_DB

    def _remedy(self, key: str, value: object, trial: Trial) -> Remedy:
        snippet = yaml.safe_dump({SECTION_OF[key]: {key: value}}, allow_unicode=True, width=1 << 20)
        now, verb = self.now, "Replace" if self.config.is_set(key) else "Add"
        work = speed = ""
        if None not in (shares := (now.integer_share(), trial.integer_share())):
            work = ", {:.0%} to {:.0%} of the work in integers".format(*shares)
        if now.speedup and trial.speedup:
            speed = f", {now.speedup():.2f}× to {trial.speedup():.2f}× as fast as float"
        measured = (
            f"With the other choices unchanged, this went from {now.sqnr_db:.1f} to "
            f"{trial.sqnr_db:.1f} dB{work}{speed}. {verb} {key}:"
        )
        return Remedy(snippet.rstrip(), measured)
