"""Techniques that add element-wise nodes. They cost time, so only as many stay as the aim needs."""

from collections.abc import Mapping

from quantline.graph.editing import name_of
from quantline.graph.layers import find_layers
from quantline.quantize.equalization.factors import Equalization
from quantline.quantize.placement import place
from quantline.quantize.plan import Choices
from quantline.search.bisection import first_that, quarters
from quantline.search.techniques import keep_if_better
from quantline.search.trials import Trials

_MIN_ROW_GAIN_DB = 0.5


def try_row_ranges(
    trials: Trials, choices: Choices, losses: Mapping[str, float], aim_db: float
) -> Choices:
    """A range for each row keeps one token's outliers from coarsening all the other tokens."""
    draft = trials.quantizer.draft(choices)
    workload = trials.workload.extended_to(draft.model)
    nodes = place(draft.model, trials.quantizer.target, choices.but(dynamic=True)).nodes
    readers: dict[str, list[str]] = {}
    for name, layer in find_layers(draft.model).items():
        tensor = name_of(layer.input)
        if nodes[name].precision == "dynamic" and workload.size(tensor) > layer.input_channels:
            readers.setdefault(tensor, []).append(name)
    ranked = sorted(readers, key=lambda tensor: -losses.get(tensor, 0) / workload.size(tensor))

    def with_rows(count: int) -> Choices:
        return choices.but(per_row=[name for tensor in ranked[:count] for name in readers[tensor]])

    count = first_that(quarters(len(ranked)), lambda n: trials.sqnr_db(with_rows(n)) >= aim_db)
    name = f"a range for each row of {count} tensor(s)"
    return keep_if_better(trials, name, choices, with_rows(count), _MIN_ROW_GAIN_DB)


def drop_spare_equalizers(
    trials: Trials,
    choices: Choices,
    equalizations: Mapping[str, Equalization],
    losses: Mapping[str, float],
    aim_db: float,
) -> Choices:
    quantizer = trials.quantizer

    def worth(tensor: str) -> float:
        loss = sum(losses.get(name, 0) for name in quantizer.changed_with(tensor))
        return loss * (equalizations[tensor].gain - 1) / (trials.workload.size(tensor) or 1)

    paid = [tensor for tensor in choices.equalized if not quantizer.chains[tensor].is_free]
    paid.sort(key=worth, reverse=True)

    def keeping(count: int) -> Choices:
        spare = paid[count:]
        return choices.but(equalized={t: f for t, f in choices.equalized.items() if t not in spare})

    counts = [0, *quarters(len(paid))]
    count = first_that(counts, lambda count: trials.sqnr_db(keeping(count)) >= aim_db)
    if count < len(paid):
        name = f"no equalizing Mul for {len(paid) - count} tensor(s)"
        score = trials.score(keeping(count), trials.all)
        trials.record(name, True, f"{aim_db:.1f} dB holds without them", score, "equalized")
    return keeping(count)
