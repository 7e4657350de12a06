"""The float model's outputs in the memo, where a later stage or run finds them."""

from collections.abc import Sequence

import numpy as np

from quantline.data.samples import Sample
from quantline.memo import Memo
from quantline.metrics.evaluator import Evaluator


def recall_outputs(memo: Memo, evaluator: Evaluator, samples: Sequence[Sample]) -> None:
    """Tell the evaluator those that are kept, so that it need not run the float model for them."""
    for sample in samples:
        if sample.digest not in evaluator.expected and (kept := memo.get(_key(sample))):
            names = kept.pop("names").tolist()
            evaluator.expected[sample.digest] = dict(zip(names, kept.values(), strict=True))


def keep_outputs(memo: Memo, evaluator: Evaluator, samples: Sequence[Sample]) -> None:
    for sample in samples:
        outputs = evaluator.expected.get(sample.digest, {})
        are_plain = all(
            isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in outputs.values()
        )
        if outputs and are_plain and _key(sample) not in memo:
            arrays = {str(position): array for position, array in enumerate(outputs.values())}
            memo.put(_key(sample), {"names": np.array(list(outputs)), **arrays})


def _key(sample: Sample) -> object:
    return "float outputs", sample.digest
