"""The table of step-by-step models, and preparing one in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks.cache import ModelFolder
from benchmarks.files import atomic
from benchmarks.stepwise import gpt2, keywords, speech
from benchmarks.stepwise.tasks import Classification, Decoding, Task, VoiceDetection

CONFIG_FILE, WORKING_DIR = "config.yaml", "model_output"


@dataclass(frozen=True)
class Stepwise:
    name: str
    build: Callable[[ModelFolder], None]  # fills an empty folder
    config: dict[str, Any]
    task: Task
    peers: tuple[str, ...] = ("ort-dynamic",)  # times are compared with the last one's


def _link_to_distilgpt2(folder: ModelFolder) -> None:
    source = prepare(STEPWISE["distilgpt2"], folder.root.parent)
    for name in source.float_model.name, gpt2.TOKENIZER, *gpt2.COUNTS:
        (folder.root / name).symlink_to(Path("..", source.root.name, name))


STEPWISE = {
    benchmark.name: benchmark
    for benchmark in (
        Stepwise("silero", speech.prepare, speech.CONFIG, VoiceDetection()),
        Stepwise("lstm", partial(keywords.prepare, "LSTM"), keywords.CONFIG, Classification()),
        Stepwise("gru", partial(keywords.prepare, "GRU"), keywords.CONFIG, Classification()),
        Stepwise("distilgpt2", gpt2.prepare, gpt2.CONFIG, Decoding()),
        Stepwise("distilgpt2-merged", gpt2.prepare_merged, gpt2.CONFIG, Decoding()),
        Stepwise(
            "distilgpt2-int4",
            _link_to_distilgpt2,
            gpt2.CONFIG | {"weight_dtype": "int4"},
            Decoding(),
            ("ort-nbits", "ort-nbits-level4"),
        ),
    )
}


def prepare(benchmark: Stepwise, cache: Path) -> ModelFolder:
    """Builds the model's folder, unless it is there already."""
    folder = ModelFolder(cache / benchmark.name)
    if not folder.float_model.exists():
        print(f"{benchmark.name}: preparing the model and its samples", flush=True)
        config = {"onnx_model": folder.float_model.name, "working_dir": WORKING_DIR}
        with atomic(folder.root) as root:
            root.mkdir()
            benchmark.build(ModelFolder(root))
            text = yaml.safe_dump(config | benchmark.config, sort_keys=False)
            (root / CONFIG_FILE).write_text(text, encoding="utf-8")
    return folder
