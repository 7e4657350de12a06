"""A preprocessing script as people already have it, with only its import line changed."""

import runpy

import cv2
import numpy as np

from graphs import residual_net, run, sqnr
from projects import photo, write_photos

SCRIPT = """
import os

import numpy as np
import skimage
import skimage.io

from quantline.transformers import *

here = os.path.dirname(__file__)
photos, samples = os.path.join(here, "photos"), os.path.join(here, "calibration_data_bgr_f32")
steps = [
    ShortSideResizeTransformer(short_size=18),
    CenterCropTransformer(crop_size=16),
    HWC2CHWTransformer(),
    RGB2BGRTransformer(data_format="CHW"),
    ScaleTransformer(scale_value=255),
]

os.makedirs(samples, exist_ok=True)
for name in sorted(os.listdir(photos)):
    pixels = skimage.io.imread(os.path.join(photos, name))
    images = [skimage.img_as_float(pixels).astype(np.float32)]
    for step in steps:
        images = step(images)
    images[0].astype(np.uint8).tofile(os.path.join(samples, name + ".bgr"))
"""
COUNT = 32


def by_opencv(seed):
    bgr = np.float32(photo(seed)[:, :, ::-1])
    return cv2.resize(bgr, (24, 18))[1:17, 4:20].transpose(2, 0, 1)


def test_the_script_runs_and_its_folder_converts(project):
    job = project(
        residual_net(),
        count=0,
        cal_data_dir="calibration_data_bgr_f32",  # uint8, whatever the name says
        input_shape="1x3x16x16",
        input_type_train="bgr",
        input_layout_train="NCHW",
        input_type_rt="bgr",
        norm_type="data_mean_and_scale",
        mean_value="60 100 128",
        scale_value=0.02,
    )
    write_photos(job.folder / "photos", COUNT)
    script = job.folder / "preprocess.py"
    script.write_text(SCRIPT)
    runpy.run_path(str(script), run_name="__main__")

    for seed in range(COUNT):
        written = np.fromfile(job.folder / "calibration_data_bgr_f32" / f"{seed}.png.bgr", np.uint8)
        np.testing.assert_allclose(written, by_opencv(seed).ravel(), atol=1.001)  # astype truncates

    assert job.convert().ok
    unseen = [np.uint8(by_opencv(seed))[None] for seed in range(1000, 1008)]
    means = np.float32([60, 100, 128])[:, None, None]
    expected = [run(job.model, {"x": (pixels - means) * 0.02})[0] for pixels in unseen]
    actual = [run(job.quantized, {"x": pixels})[0] for pixels in unseen]
    assert sqnr(expected, actual) > 25
