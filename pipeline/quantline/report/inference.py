"""The few rows that `infer` prints about each output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantline.metrics.boxes import detect, form_of
from quantline.metrics.output_kinds import answer, class_scores, kind_of, probabilities, top_classes
from quantline.metrics.outputs import is_numeric
from quantline.metrics.signal import Energy, holds_labels
from quantline.signature import Array, Outputs, shape_text

_TOP = 5


@dataclass(frozen=True)
class OutputView:
    title: str
    rows: list[tuple[str, ...]]  # a caption, then a cell for each model


def views(
    by_model: Sequence[Outputs], spell: Callable[[int], str] | None = None
) -> list[OutputView]:
    """With `spell`, the scores of a decoder are shown as the tokens that could come next."""
    found = []
    for name, reference in by_model[0].items():
        if not is_numeric(reference):
            cells = (f"{outputs[name]!s:.200}" for outputs in by_model)
            found.append(OutputView(name, [("value", *cells)]))
            continue
        arrays = [outputs[name] for outputs in by_model]
        columns = [
            _next_tokens(array, spell)
            if spell and array.ndim == 3 and array.size
            else _describe(name, array, reference)
            for array in arrays
        ]
        rows = [
            (caption, *(column.get(caption, "") for column in columns))
            for caption in dict.fromkeys(caption for column in columns for caption in column)
        ]
        if len(arrays) > 1 and reference.size and not holds_labels(reference):
            error = Energy.between(*arrays)
            rows += [("SQNR", "", f"{error.sqnr_db:.1f} dB"), ("cosine", "", f"{error.cosine:.5f}")]
        found.append(OutputView(f"{name} {shape_text(reference.shape)}", rows))
    return found


def _next_tokens(output: Array, spell: Callable[[int], str]) -> dict[str, str]:
    shares, (best,) = probabilities(output[:1, -1]), top_classes(output[:1, -1], _TOP)
    return {f"next {n}": f"{spell(c)} ({shares[0, c]:.1%})" for n, c in enumerate(best.tolist(), 1)}


def _describe(name: str, output: Array, reference: Array) -> dict[str, str]:
    kind = kind_of(name, reference)
    if kind == "classes" and (scores := class_scores(output)) is not None:
        shares, best = probabilities(scores), top_classes(scores, _TOP)
        if len(scores) > 1:
            return {
                f"item {n}": f"class {c} ({shares[n, c]:.1%})" for n, c in enumerate(best[:, 0])
            }
        return {f"top {n}": f"class {c} ({shares[0, c]:.1%})" for n, c in enumerate(best[0], 1)}
    if kind == "boxes" and (form := form_of(reference)):
        lines = {"found": answer(kind, output, reference)}
        boxes = detect(output, form)[0]
        for n in range(min(_TOP, len(boxes))):
            corners = " ".join(f"{value:z.0f}" for value in boxes.corners[n])
            lines[f"box {n + 1}"] = f"class {boxes.classes[n]} ({boxes.scores[n]:.0%}) at {corners}"
        return lines
    if kind == "labels":
        return {"values": answer(kind, output, reference)}
    values = output.astype(np.float64).ravel()
    lines = {"values": " ".join(f"{v:.3g}" for v in values[:3]) + " …" * (values.size > 3)}
    if values.size > 3:
        lines["range"] = f"{values.min():.4g} to {values.max():.4g}"
        lines["mean, std"] = f"{values.mean():.4g}, {values.std():.4g}"
    return lines
