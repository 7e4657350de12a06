"""A text decoder's guesses at each next token. The text itself says which one is right."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantline.data.padding import real_positions
from quantline.data.samples import Item
from quantline.data.tokens import takes_ids, token_speller
from quantline.errors import QuantlineError
from quantline.metrics.figures import ChangedSample, Evaluation, Figure, Score
from quantline.metrics.intervals import Interval, mean_interval
from quantline.metrics.output_kinds import sums_to_one
from quantline.metrics.tasks.agreement import best_class
from quantline.metrics.tasks.base import Row, Task
from quantline.metrics.tasks.decisions import Decisions, Tally
from quantline.signature import Array, Outputs

SAME_TOKEN, DIVERGENCE, _SURPRISE = "same next token", "KL divergence", "surprise"
_LIKELY_TOKENS = 256  # at each position; they hold nearly all the probability
_SHOWN = 4


class Guesses(NamedTuple):
    log_probabilities: Array  # [positions, vocabulary]
    surprises: Array  # −ln of the right token's probability, where the text goes on


def make_metric(task: Task, name: str) -> "Perplexity":
    ids = next((spec.name for spec in task.inputs if takes_ids(spec, len(task.inputs))), None)
    scores = [n for n, kind in task.kinds.items() if kind != "labels" and task.outputs[n].ndim > 1]
    output = max(scores, key=lambda one: task.outputs[one].shape[-1], default=None)
    if ids is None or output is None:
        raise QuantlineError(
            "perplexity needs an input of token ids, and an output with a score for each token of "
            f"the vocabulary, but {task.shapes}. Set metric to the model's task."
        )
    largest, width = (
        max(item.feed[ids].max() for item, _ in task.examples),
        task.outputs[output].shape[-1],
    )
    if largest >= width:
        raise QuantlineError(
            f"perplexity needs a score for each token, but {output} has {width}, and {ids} reaches "
            f"{largest}. Export the model with its language-model head, or set another metric."
        )
    return Perplexity(task, ids, output)


class Perplexity(Decisions[Guesses]):
    name, noun, lead, decisive = "perplexity", "next tokens", SAME_TOKEN, (SAME_TOKEN,)
    default_agreement = None  # many tokens are nearly as likely as the best, so some always change
    felt_part, needs_two_models, labels_itself = "for the likely tokens", False, True

    def __init__(self, task: Task, ids: str, output: str) -> None:
        super().__init__(task, {output: "tokens"})
        self._ids, self._are_shares = ids, sums_to_one(task.outputs[output], -1)
        tokenizer = task.config.preprocess_parameters.tokenizer
        self._spell: Callable[[int], str] = token_speller(tokenizer) if tokenizer else str

    def read(self, item: Item, outputs: Outputs) -> Guesses:
        ids, logits = np.atleast_2d(item.feed[self._ids]), self._logits(item, outputs)
        real = real_positions(item.feed, "", ids[..., None])
        real = (np.ones(ids.shape, bool) if real is None else real)[:, -logits.shape[1] :]
        following = np.where(real[:, 1:], ids[:, ids.shape[1] - real.shape[1] + 1 :], -1)
        following = np.pad(following, ((0, 0), (0, 1)), constant_values=-1)[real]
        with np.errstate(all="ignore"):
            rows = logits[real]
            rows -= rows.max(axis=1, keepdims=True)
            rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
        known = np.flatnonzero(following >= 0)
        return Guesses(rows, -rows[known, following[known]].astype(np.float64))

    def _logits(self, item: Item, outputs: Outputs) -> Array:
        """Return [batch, positions, vocabulary]. A model may score only the last positions."""
        scores, batch = outputs[self.output], len(np.atleast_2d(item.feed[self._ids]))
        scores = np.asarray(scores, np.float32).reshape(batch, -1, scores.shape[-1])
        return np.log(scores + 1e-30) if self._are_shares else scores

    def agreement(self, wanted: Guesses, found: Guesses) -> Iterator[Score]:
        was, now = wanted.log_probabilities, found.log_probabilities
        yield Score(
            SAME_TOKEN, "share", len(was), int(np.sum(best_class(was, 1) == best_class(now, 1)))
        )
        with np.errstate(invalid="ignore"):
            terms = np.exp(was) * (was - now)
        divergence = float(terms.sum(dtype=np.float64, where=was > -math.inf))
        yield Score(DIVERGENCE, "errors", 0, max(divergence, 0), (len(was), len(was)))

    def answer(self, reading: Guesses) -> str:
        """Give the likeliest token at each of the first positions."""
        best = best_class(reading.log_probabilities[:_SHOWN], 1).tolist()
        return " ".join(map(self._spell, best)) + " …" * (len(reading.log_probabilities) > _SHOWN)

    def _where_changed(
        self, sample: ChangedSample, wanted: Guesses, found: Guesses
    ) -> ChangedSample:
        is_changed = best_class(wanted.log_probabilities, 1) != best_class(
            found.log_probabilities, 1
        )
        if is_changed.any():
            parts = (
                one._replace(log_probabilities=one.log_probabilities[is_changed])
                for one in (wanted, found)
            )
            sample.float_answer, sample.answer = map(self.answer, parts)
        return sample

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Row:
        wanted = found = self.read(item, expected)
        row = Row([])
        if actual is not expected:
            found = self.read(item, actual)
            row = self.row(item, wanted, found, self.sqnr_db(item, expected, actual))
            if describe := row.describe:  # a row that held the readings would hold megabytes
                sample = self._where_changed(describe(), wanted, found)
                row = replace(row, describe=lambda: sample)
        was, now = (float(one.surprises.sum()) for one in (wanted, found))
        count = len(wanted.surprises)
        surprise = Score(_SURPRISE, "errors", was, now, (count, count))
        return replace(row, scores=[surprise, *row.scores])

    def felt(self, item: Item, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs]:
        """Give each logit z as √p·(z − Σ p·z), with the float model's probabilities p.

        A shift of all logits changes nothing, and neither does an error in an unlikely token. The
        energy of this form's error is twice the KL divergence.
        """
        was, now = (self._logits(item, outputs) for outputs in (expected, actual))
        count = min(_LIKELY_TOKENS, was.shape[2])
        likely = np.argpartition(was, -count, axis=2)[..., -count:]
        was, now = (np.take_along_axis(logits, likely, 2) for logits in (was, now))
        with np.errstate(all="ignore"):
            p = np.exp(was - was.max(axis=2, keepdims=True))
            p /= p.sum(axis=2, keepdims=True)
            if (real := real_positions(item.feed, self.output, p)) is not None:
                p *= real[..., None]
            was, now = (np.where(p > 0, logits, 0) for logits in (was, now))
            was, now = (np.sqrt(p) * (z - np.sum(p * z, 2, keepdims=True)) for z in (was, now))
        return expected | {self.output: was}, actual | {self.output: now}

    def tally(self, item: Item, expected: Outputs, actual: Outputs) -> Tally:
        """A text has enough tokens to count the changes, so the error is not amplified."""
        return [list(self.agreement(self.read(item, expected), self.read(item, actual)))]

    def summarize(self, rows: Iterable[Row]) -> Evaluation:
        rows = list(rows)
        scores = [score for row in rows for score in row.scores]
        surprises, divergences = (
            [s for s in scores if s.name == n] for n in (_SURPRISE, DIVERGENCE)
        )
        figures = _perplexities(surprises, is_alone=not divergences)
        if mean := _per_token([(s.value, s.totals[1]) for s in divergences]):
            figures.append(_change(f"{DIVERGENCE} (nats a token)", *mean))
        shares = (replace(row, scores=[s for s in row.scores if s.kind == "share"]) for row in rows)
        return self.evaluation(shares, lambda: figures)


def _perplexities(surprises: list[Score], is_alone: bool) -> list[Figure]:
    """The rise comes first, as max_accuracy_drop judges that figure."""
    before = _per_token([(s.reference, s.totals[1]) for s in surprises])
    after = _per_token([(s.value, s.totals[1]) for s in surprises])
    more = _per_token([(s.value - s.reference, s.totals[1]) for s in surprises])
    if not (before and after and more):
        return []
    was, now, *bounds = np.exp(np.minimum([before[0], after[0], *after[1]], 50)).tolist()
    rise, low, high = np.expm1(np.minimum([more[0], *more[1]], 50)).tolist()
    perplexity = Figure(
        name="perplexity",
        float_value=was,
        value=now,
        interval=tuple(bounds),
        drop=now - was,
        drop_interval=(was * low, was * high),
    )
    relative = _change("rise in perplexity (%)", 100 * rise, (100 * low, 100 * high))
    return [relative, perplexity][is_alone:]


def _per_token(sums: list[tuple[float, float]]) -> tuple[float, Interval] | None:
    """Return Σ values / Σ tokens. The interval takes the texts, not the tokens, for independent."""
    values, counts = np.nan_to_num(np.reshape(sums, (-1, 2)), nan=1e9, posinf=1e9).T
    if not counts.any():
        return None
    mean = float(values.sum() / counts.sum())
    return mean, mean_interval(mean + (values - mean * counts) / counts.mean())


def _change(name: str, value: float, interval: Interval) -> Figure:
    return Figure(
        name=name,
        float_value=None,
        value=value,
        interval=interval,
        drop=value,
        drop_interval=interval,
    )
