"""Makes the detector and its samples, and checks that it detects."""

import numpy as np

from benchmarks.cache import ModelFolder
from benchmarks.errors import BenchmarkError
from benchmarks.models.yolo.detections import Detections, detect, share_found
from benchmarks.models.yolo.scenes import Scene, draw_scene
from benchmarks.runtime import Model

INPUT_NAME = "images"
SIDE = 320
CALIBRATION_COUNT = 64
EVALUATION_COUNT = 400
LEAST_RECALL_AND_PRECISION = 0.8


def prepare(folder: ModelFolder, shuffles: bool = False) -> None:
    from benchmarks.models.yolo.network import Detector  # these load PyTorch
    from benchmarks.models.yolo.shufflenet import ShuffleDetector
    from benchmarks.models.yolo.training import export, train

    network, steps = (ShuffleDetector, 2400) if shuffles else (Detector, 900)
    export(train(network, steps, seed=0), SIDE, INPUT_NAME, folder.float_model)
    random = np.random.default_rng(1)
    calibration = [draw_scene(random, SIDE) for _ in range(CALIBRATION_COUNT)]
    evaluation = [draw_scene(random, SIDE) for _ in range(EVALUATION_COUNT)]
    folder.calibration.write({INPUT_NAME: scene.image[None]} for scene in calibration)
    folder.evaluation.write({INPUT_NAME: scene.image[None]} for scene in evaluation)
    _check_detects(folder, evaluation)


def _check_detects(folder: ModelFolder, scenes: list[Scene]) -> None:
    model = Model(folder.float_model)
    found = [detect(model.run(feed)[0]) for feed in folder.evaluation]
    drawn = [Detections(scene.boxes, scene.classes) for scene in scenes]
    recall, precision = share_found(drawn, found), share_found(found, drawn)
    quality = f"recall {recall:.1%}, precision {precision:.1%}"
    if min(recall, precision) < LEAST_RECALL_AND_PRECISION:
        raise BenchmarkError(f"The detector trained badly ({quality}); give it more steps.")
    print(f"  on unseen scenes: {quality}", flush=True)
