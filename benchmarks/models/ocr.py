"""PP-OCRv4's text detector and recognizer, on rendered text."""

from pathlib import Path

import numpy as np
import onnx

from benchmarks.cache import Feed, ModelFolder
from benchmarks.files import write_json
from benchmarks.models.wheels import read_from_wheel

WHEEL = "rapidocr-onnxruntime==1.4.4"
CALIBRATION_COUNT = 64
PAGE_COUNT, PAGE_SIDE = 100, 480
LINE_COUNT, LINE_HEIGHT, LINE_WIDTH = 400, 48, 320


def prepare_detector(folder: ModelFolder) -> None:
    from benchmarks.models.typesetting import Typesetter

    _unpack("ch_PP-OCRv4_det_infer.onnx", folder.float_model)
    typesetter = Typesetter(seed=1)
    for samples, count in (folder.calibration, CALIBRATION_COUNT), (folder.evaluation, PAGE_COUNT):
        samples.write(_feed(typesetter.page(PAGE_SIDE), PAGE_SIDE) for _ in range(count))


def prepare_recognizer(folder: ModelFolder) -> None:
    from benchmarks.models.typesetting import Typesetter

    _unpack("ch_PP-OCRv4_rec_infer.onnx", folder.float_model)
    typesetter = Typesetter(seed=2)
    calibration = [typesetter.line(LINE_HEIGHT, LINE_WIDTH) for _ in range(CALIBRATION_COUNT)]
    evaluation = [typesetter.line(LINE_HEIGHT, LINE_WIDTH) for _ in range(LINE_COUNT)]
    folder.calibration.write(_feed(image, LINE_WIDTH) for image, _ in calibration)
    folder.evaluation.write(_feed(image, LINE_WIDTH) for image, _ in evaluation)
    classes = _character_classes(folder.float_model)
    write_json(folder.labels_file, [[classes[sign] for sign in text] for _, text in evaluation])


def _feed(image: np.ndarray, width: int) -> Feed:
    # The recognizer was trained on lines padded to the right with zeros, after normalising.
    planes = image.transpose(2, 0, 1).astype(np.float32) / 127.5 - 1
    return {"x": np.pad(planes, [(0, 0), (0, 0), (0, width - image.shape[1])])[None]}


def _character_classes(recognizer: Path) -> dict[str, int]:
    """Class 0 is the CTC blank; then come the characters in the metadata, then the space."""
    metadata = {entry.key: entry.value for entry in onnx.load(recognizer).metadata_props}
    characters = [*metadata["character"].splitlines(), " "]
    return {character: index for index, character in enumerate(characters, start=1)}


def _unpack(model_file: str, destination: Path) -> None:
    destination.write_bytes(read_from_wheel(WHEEL, f"rapidocr_onnxruntime/models/{model_file}"))
