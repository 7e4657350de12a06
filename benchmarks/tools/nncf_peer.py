"""Quantize with NNCF's post-training defaults, or in its accuracy-aware mode."""

import argparse
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import nncf
import onnx
import onnxruntime

from benchmarks.cache import Feed, SampleSet
from benchmarks.machine import this_machine
from benchmarks.models.catalog import BENCHMARKS
from benchmarks.models.decisions import Decision
from benchmarks.runtime import joined

Validation = Callable[[onnx.ModelProto, Iterable[int]], tuple[float, None]]


def agreement_with(original: Path, samples: SampleSet, decision: Decision[Any]) -> Validation:
    """Make the function that NNCF asks its user for: the share of float's decisions kept."""
    reference = onnxruntime.InferenceSession(original)

    def read(session: onnxruntime.InferenceSession, feed: Feed) -> Any:
        return decision.read(joined(session.run(None, feed)[: decision.outputs]), feed)

    expected = cache(lambda index: read(reference, samples[index]))

    def validate(model: onnx.ModelProto, indices: Iterable[int]) -> tuple[float, None]:
        session, chosen = onnxruntime.InferenceSession(model.SerializeToString()), list(indices)
        found = [read(session, samples[index]) for index in chosen]
        return decision.share_kept(list(map(expected, chosen)), found), None

    return validate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("model", "calibration", "output"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--transformer", action="store_true")
    parser.add_argument("--7bit", dest="seven_bits", action="store_true", help="7-bit weights")
    parser.add_argument("--min-agreement", type=float, help="in percent, on these samples")
    parser.add_argument("--benchmark", choices=BENCHMARKS, help="whose decisions are kept")
    arguments = parser.parse_args()

    # A user who asks for accuracy would follow NNCF's advice for a CPU that saturates.
    is_careful = arguments.min_agreement and this_machine().int8_kernels_saturate
    overflow_fix = nncf.OverflowFix.ENABLE if arguments.seven_bits or is_careful else None
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix)
    model, samples = onnx.load(arguments.model), SampleSet(arguments.calibration)
    dataset = nncf.Dataset(range(len(samples)), samples.__getitem__)
    options = {
        "subset_size": len(samples),
        "model_type": nncf.ModelType.TRANSFORMER if arguments.transformer else None,
    }
    if arguments.min_agreement:
        quantized = nncf.quantize_with_accuracy_control(
            model,
            dataset,
            dataset,
            agreement_with(arguments.model, samples, BENCHMARKS[arguments.benchmark].decision),
            max_drop=1 - arguments.min_agreement / 100,
            advanced_quantization_parameters=advanced,
            **options,
        )
    else:
        quantized = nncf.quantize(model, dataset, advanced_parameters=advanced, **options)
    onnx.save(quantized, arguments.output)


if __name__ == "__main__":
    main()
