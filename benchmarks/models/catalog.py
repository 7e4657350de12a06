"""The table of models, and preparing one in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cache import ModelFolder
from benchmarks.files import atomic
from benchmarks.models import classifiers, decisions, families, minilm, ocr
from benchmarks.models.photos import Photos
from benchmarks.models.yolo import preparation as yolo

PHOTOS_STAMP = "photos.txt"


@dataclass(frozen=True)
class Benchmark:
    name: str
    # Fills an empty folder. Takes the photos as well, if `needs_photos`.
    build: Callable[..., None]
    decision: decisions.Decision[Any]
    metric: str  # the same decision, as a config names it
    needs_photos: bool = False
    is_transformer: bool = False
    other_shape: str | None = None


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark(
            "resnet18", classifiers.prepare_resnet18, decisions.TOP_CLASS, "top1", needs_photos=True
        ),
        Benchmark(
            "resnet50", classifiers.prepare_resnet50, decisions.TOP_CLASS, "top1", needs_photos=True
        ),
        *(
            Benchmark(
                name,
                partial(classifiers.prepare_mobilenet, weights),
                decisions.TOP_CLASS,
                "top1",
                needs_photos=True,
            )
            for name, weights in (
                ("mobilenetv2", "timm/mobilenetv2_100.ra_in1k"),
                ("mobilenetv3", "timm/mobilenetv3_large_100.ra_in1k"),
            )
        ),
        Benchmark(
            "vit",
            classifiers.prepare_vit,
            decisions.TOP_CLASS,
            "top1",
            needs_photos=True,
            is_transformer=True,
        ),
        Benchmark(
            "minilm",
            minilm.prepare,
            decisions.NEAREST_SENTENCE,
            "embedding",
            is_transformer=True,
            other_shape=minilm.OTHER_SHAPE,
        ),
        Benchmark("ocr-det", ocr.prepare_detector, decisions.TEXT_MASK, "masks"),
        Benchmark("ocr-rec", ocr.prepare_recognizer, decisions.DECODED_LINE, "ctc"),
        Benchmark("yolo", yolo.prepare, decisions.DETECTED_OBJECT, "detections"),
        Benchmark(
            "shufflenet",
            partial(yolo.prepare, shuffles=True),
            decisions.DETECTED_OBJECT,
            "detections",
        ),
        Benchmark(
            "distilbert",
            families.prepare_distilbert,
            decisions.NEAREST_SENTENCE,
            "embedding",
            is_transformer=True,
        ),
        Benchmark(
            "whisper",
            families.prepare_whisper,
            decisions.NEAREST_SAMPLE,
            "embedding",
            is_transformer=True,
        ),
        Benchmark(
            "detr",
            families.prepare_detr,
            decisions.QUERY_OBJECT,
            "detections",
            needs_photos=True,
            is_transformer=True,
        ),
        Benchmark(
            "dinov2",
            families.prepare_dinov2,
            decisions.NEAREST_SAMPLE,
            "embedding",
            needs_photos=True,
            is_transformer=True,
        ),
    )
}


def prepare(benchmark: Benchmark, cache: Path, photos: Photos | None) -> ModelFolder:
    """Builds the model's folder, unless it is there already and was made from these photos."""
    folder = ModelFolder(cache / benchmark.name)
    photos = photos if benchmark.needs_photos else None
    stamp = folder.root / PHOTOS_STAMP
    same_photos = not photos or (stamp.exists() and stamp.read_text() == photos.fingerprint())
    if folder.float_model.exists() and same_photos:
        return folder

    print(f"{benchmark.name}: preparing the model and its samples", flush=True)
    with atomic(folder.root) as partial:
        partial.mkdir()
        if photos:
            benchmark.build(ModelFolder(partial), photos)
            (partial / PHOTOS_STAMP).write_text(photos.fingerprint())
        else:
            benchmark.build(ModelFolder(partial))
    return folder
