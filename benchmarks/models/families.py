"""Models of other families and exporters: DETR, Whisper's encoder, DistilBERT, and dynamo."""

import re
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks.cache import Feed, ModelFolder
from benchmarks.errors import BenchmarkError
from benchmarks.models.classifiers import EXPORTED_INPUT, Preprocessing
from benchmarks.models.english import sentences
from benchmarks.models.exporting import export
from benchmarks.models.minilm import token_feeds
from benchmarks.models.photos import Photos

CALIBRATION_COUNT, EVALUATION_COUNT = 48, 64
DETR_SIDE = 448
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
VOICE_RATE, WHISPER_RATE = 22050, 16000


def prepare_distilbert(folder: ModelFolder) -> None:
    from huggingface_hub import hf_hub_download

    from transformers import AutoModel

    repository = "distilbert/distilbert-base-uncased"
    texts = sentences(seed=0)[: CALIBRATION_COUNT + EVALUATION_COUNT]
    feeds = list(token_feeds(hf_hub_download(repository, "tokenizer.json"), texts, 1, 64))
    for feed in feeds:
        del feed["token_type_ids"]
    model = AutoModel.from_pretrained(repository, attn_implementation="eager")
    dynamic = {name: {0: "batch", 1: "tokens"} for name in (*feeds[0], "last_hidden_state")}
    export(model, feeds[0], ["last_hidden_state"], folder.float_model, dynamic)
    _write(folder, feeds)


def prepare_whisper(folder: ModelFolder) -> None:
    from transformers import AutoFeatureExtractor, WhisperModel

    repository = "openai/whisper-tiny"
    extract = AutoFeatureExtractor.from_pretrained(repository)
    feeds = [
        {"input_features": extract(sound, sampling_rate=WHISPER_RATE).input_features[0][None]}
        for sound in babble(CALIBRATION_COUNT + EVALUATION_COUNT)
    ]
    encoder = WhisperModel.from_pretrained(repository, attn_implementation="eager").encoder
    export(encoder, feeds[0], ["last_hidden_state"], folder.float_model)
    _write(folder, feeds)


def babble(count: int) -> Iterator[np.ndarray]:
    """A piper voice speaks random phonemes, with its own noise turned off."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from scipy.signal import resample_poly

    voice, random = onnxruntime.InferenceSession(hf_hub_download(*VOICE)), np.random.default_rng(0)
    for _ in range(count):
        ids = np.zeros(2 * random.integers(20, 60) + 1, np.int64)  # 0 stands between phonemes
        ids[1::2] = random.integers(14, 60, ids.size // 2)
        feed = {"input": ids[None], "input_lengths": np.array([ids.size])}
        (sound,) = voice.run(None, feed | {"scales": np.float32([0, 1, 0])})
        yield resample_poly(sound.ravel(), WHISPER_RATE, VOICE_RATE)


def prepare_detr(folder: ModelFolder, photos: Photos) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    # The published backbone needs timm and torchvision. Its weights fit the built-in ResNet too.
    repository = "facebook/detr-resnet-50"
    config = DetrConfig.from_pretrained(repository)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    model = DetrForObjectDetection.from_pretrained(
        repository, config=config, attn_implementation="eager"
    )
    stored = load_file(hf_hub_download(repository, "model.safetensors"))
    renamed = {_built_in_name(name): value for name, value in stored.items() if "backbone" in name}
    for name, tensor in model.model.backbone.state_dict().items():
        key = re.sub(r"^.*?(embedder\.embedder|encoder\.stages)", r"\1", name)
        if key not in renamed:
            raise BenchmarkError(f"{repository} has no weight for {name}.")
        with torch.no_grad():
            tensor.copy_(renamed[key])
    paths = [*photos.calibration[:CALIBRATION_COUNT], *photos.evaluation[:EVALUATION_COUNT]]
    feeds = list(map(_detr_feed, paths))
    export(model, feeds[0], ["logits", "pred_boxes"], folder.float_model)
    _write(folder, feeds)


def _built_in_name(name: str) -> str:
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    name = name.rpartition("model.")[2]
    if stem := re.fullmatch(r"(conv|bn)1\.(\w+)", name):
        return f"embedder.embedder.{parts[stem[1]]}.{stem[2]}"
    stage, block, *part, kind = name.removeprefix("layer").split(".")
    if part[0] == "downsample":
        inner = f"shortcut.{parts[part[1]]}"
    else:
        inner = f"layer.{int(part[0][-1]) - 1}.{parts[part[0][:-1]]}"
    return f"encoder.stages.{int(stage) - 1}.layers.{block}.{inner}.{kind}"


def _detr_feed(path: Path) -> Feed:
    usual = Preprocessing(EXPORTED_INPUT)
    image = cv2.resize(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), (DETR_SIDE, DETR_SIDE)) / 255
    planes = ((image - usual.rgb_mean) / usual.rgb_deviation).transpose(2, 0, 1)
    return {EXPORTED_INPUT: planes[None].astype(np.float32)}


def prepare_dinov2(folder: ModelFolder, photos: Photos) -> None:
    """Through PyTorch's dynamo exporter."""
    from transformers import AutoModel

    paths = [*photos.calibration[:CALIBRATION_COUNT], *photos.evaluation[:EVALUATION_COUNT]]
    feeds = list(map(Preprocessing(EXPORTED_INPUT).feed, paths))
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    export(model, feeds[0], ["pooler_output"], folder.float_model, dynamo=True)
    _write(folder, feeds)


def _write(folder: ModelFolder, feeds: list[Feed]) -> None:
    folder.calibration.write(feeds[:CALIBRATION_COUNT])
    folder.evaluation.write(feeds[CALIBRATION_COUNT:])
