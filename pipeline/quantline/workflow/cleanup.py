"""Graph clean-up, of which a pass is kept only if the outputs stay the same. Every door uses it."""

import logging
import math
import textwrap
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from quantline.data.random import trial_samples
from quantline.data.samples import Sample
from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.graph.interface import declared_inputs
from quantline.graph.outputs import with_logits
from quantline.graph.standardize import opset_of
from quantline.metrics.outputs import OutputErrors, is_numeric
from quantline.metrics.signal import LIMIT_DB
from quantline.parallel import CORES
from quantline.prepare.simplify import passes_for, simplified
from quantline.runtime.protocol import Loadable, Runtime
from quantline.signature import Feed, Outputs

_LOG = logging.getLogger(__name__)
SAME_DB = 60.0  # folding reorders float32 sums, which costs far less than this
_CAUSE_LENGTH = 400
_CHECKED_SAMPLES = 2  # a wrong rewrite is wrong on nearly every input


class ExpectedOutputs:
    """What the user's own model gives on a few samples, which numpy has normalized for it."""

    def __init__(
        self,
        runtime: Runtime,
        model: Loadable,
        label: str,
        samples: Sequence[Sample],
        has_adapter: bool = True,
    ) -> None:
        self._runtime, self._samples = runtime, samples[:_CHECKED_SAMPLES]
        self._has_adapter = has_adapter  # whether the models to compare have the input adapter
        session = runtime.open(model, label, threads=CORES)
        self.last_step: Outputs = {}  # with any state

        def run(feed: Feed) -> Outputs:
            self.last_step = session.run(feed)
            return self.last_step

        *self.outputs, again = (one.run_original(run) for one in (*self._samples, samples[0]))
        if not any(map(is_numeric, again.values())):
            raise QuantlineError(
                f"{label} has no numeric tensor among its outputs, so nothing could be "
                "verified. Export it with its scores as a plain tensor."
            )
        self.repeat_db = _worst_db(self.outputs, [again])  # how well two runs on one sample agree
        self.is_random = self.repeat_db < SAME_DB

    def agreement(self, model: ir.Model, is_ours: bool = False) -> float:
        """Return the SQNR of the model's worst slice. Of a random model, only that it runs."""
        actual = self._run(model, is_ours)
        return LIMIT_DB if self.is_random else _worst_db(self.outputs, actual)

    def logit_agreement(self, model: ir.Model, other: ir.Model) -> float:
        """Compare before the last Sigmoid, whose result is only rounding noise if it is near 0."""
        if (first := with_logits(model)) and (second := with_logits(other)):
            return _worst_db(self._run(first, True), self._run(second, True))
        return -math.inf

    def _run(self, model: ir.Model, is_ours: bool) -> list[Outputs]:
        session = self._runtime.open(model, "the prepared model", threads=CORES, is_ours=is_ours)
        return [
            sample.run(session.run) if self._has_adapter else sample.run_original(session.run)
            for sample in self._samples
        ]


def _worst_db(expected: Sequence[Outputs], actual: Sequence[Outputs]) -> float:
    errors = OutputErrors().summarize(zip(expected, actual, strict=False))
    return min(error.worst().energy.sqnr_db for error in errors)


def cleaned_up(
    model: ir.Model,
    max_opset: int,
    expected: ExpectedOutputs,
    keep: Collection[str] = (),
    rearranges_channels: bool = False,
    integer_operators: Collection[str] | None = None,
    reaches_all_layers: bool = True,
) -> tuple[ir.Model, float, list[str]]:
    """Return the model after its sound passes, its agreement in dB, and a warning for the rest."""

    def attempt(start: ir.Model, only: str | None) -> tuple[ir.Model, float] | str:
        """Return the result and its agreement, or what went wrong."""
        try:
            result = simplified(
                start,
                max_opset,
                keep,
                rearranges_channels,
                integer_operators,
                only,
                reaches_all_layers,
            )
            agreement = expected.agreement(result, is_ours=True)
            if not agreement >= SAME_DB and expected.agreement(model) >= SAME_DB:
                agreement = max(agreement, expected.logit_agreement(model, result))
        except Exception as error:  # no clean-up is worth a failed conversion
            _LOG.info("Clean-up failed", exc_info=True)
            return textwrap.shorten(f"{type(error).__name__}: {error}", _CAUSE_LENGTH)
        if agreement >= SAME_DB:
            return result, agreement
        return f"they agreed to only {agreement:z.0f} dB"

    if not isinstance(outcome := attempt(model, None), str):
        return *outcome, []
    agreement, warnings = expected.agreement(model), []
    names = passes_for(max_opset, rearranges_channels, integer_operators, reaches_all_layers)
    for name in names if agreement >= SAME_DB else ():  # otherwise no pass is to blame
        if isinstance(outcome := attempt(model, name), str):
            warnings.append(
                f'Graph clean-up failed or changed the outputs in the pass "{name}", which alone '
                f"was left out: {outcome.rstrip('.')}."
            )
        else:
            model, agreement = outcome
    return model, agreement, warnings


def cleaned_up_alone(
    model: ir.Model, runtime: Runtime, samples: Sequence[Sample] = ()
) -> tuple[ir.Model, list[str]]:
    """Clean up a model outside a conversion, at its own opset. Without samples, draw one."""
    try:
        expected = _first_that_runs(model, runtime, samples)
        cleaned, _, warnings = cleaned_up(model, opset_of(model), expected)
    except QuantlineError as error:
        return model, [f"Graph clean-up was skipped, as it could not be checked. {error}"]
    return cleaned, warnings


def _first_that_runs(
    model: ir.Model, runtime: Runtime, samples: Sequence[Sample]
) -> ExpectedOutputs:
    if samples:
        return ExpectedOutputs(runtime, model, "the model", samples)
    runtime.open(model, "the model", optimize=False)  # a model that does not load says why
    for sample in trial_samples(declared_inputs(model, Path("the model")), {}):
        with suppress(RuntimeRefusal):
            return ExpectedOutputs(runtime, model, "the model", [sample])
    raise QuantlineError("The model refuses a random input. Call calibrate(dataset) first.")
