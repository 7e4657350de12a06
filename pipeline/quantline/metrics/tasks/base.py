"""One pass over a data set, keeping a few numbers for each sample."""

from collections.abc import Container, Iterable
from itertools import chain

from quantline.config.schema import Config
from quantline.data.dataset import Inference
from quantline.data.labels import Labels
from quantline.metrics.boxes import LEAST_SCORE
from quantline.metrics.figures import Score, figure_of
from quantline.metrics.signal import Energy
from quantline.metrics.tasks.classes import Agreement, choose_metric
from quantline.report.schema import ChangedSample, Evaluation

_CHANGED_SAMPLES = 10
_FEW_SAMPLES = 30


def score(
    inferences: Iterable[Inference], config: Config, labels: Labels, calibration: Container[str]
) -> Evaluation:
    """Each inference holds the float model's outputs, and then maybe the quantized model's."""
    remaining = iter(inferences)
    first = next(remaining)
    metric, is_pair = choose_metric(config, labels, first.outputs[0]), len(first.outputs) > 1
    by_name: dict[str, list[Score]] = {}
    changed: list[tuple[float, ChangedSample]] = []
    samples, seen_before = 0, []
    for inference in chain([first], remaining):
        item, expected, actual = inference.item, inference.outputs[0], inference.outputs[-1]
        scores = list(metric.scores(item, expected, actual))
        for one in scores:
            by_name.setdefault(one.name, []).append(one)
        samples += 1
        seen_before += [item.name] * (inference.content in calibration)
        if is_pair:
            float_answer, answer = metric.answers(expected, actual)
            sample = ChangedSample(
                sample=item.name,
                sqnr_db=min(Energy.between(expected[n], actual[n]).sqnr_db for n in metric.kinds),
                label=metric.label(item),
                float_answer=float_answer,
                answer=answer,
            )
            change = abs(sum(one.loss for one in scores if one.name == scores[0].name))
            changed.append((change, sample))
            changed.sort(key=lambda pair: (-pair[0], pair[1].sqnr_db))
            del changed[_CHANGED_SAMPLES:]

    figures = [figure for scores in by_name.values() if (figure := figure_of(scores))]
    warnings = [*metric.notes, *metric.doubts(figures)]
    if isinstance(metric, Agreement) and not is_pair:
        figures = []
        warnings.append(
            "The float model ran, but there is nothing to score it against. "
            "Give labels, class folders or your own metric."
        )
    elif not figures:
        what = (
            f"a box scoring over {LEAST_SCORE}" if "boxes" in metric.kinds.values() else "anything"
        )
        warnings.append(
            f"Neither model found {what} in any sample, so nothing was measured. "
            "Use samples on which the model finds something, and check the transformers."
        )
    elif samples < _FEW_SAMPLES:
        warnings.append(f"{samples} sample(s) say little. Evaluate on a few hundred or more.")
    if seen_before:
        warnings.append(
            f"{len(seen_before)} of the {samples} evaluation samples are calibration samples too, "
            f"first {seen_before[0]}, so the figures may be optimistic. Keep the two sets apart."
        )
    return Evaluation(
        samples=samples,
        figures=figures,
        changed_most=[sample for _, sample in changed],
        warnings=warnings,
    )
