import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from compilers import _needs
from graphs import normal
from projects import cli, photo
from quantline.tools.evaluate import evaluate

needs_av = _needs("the av extra", find_spec("av"))
GAUSSIAN = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}


@pytest.fixture
def folders(tmp_path):
    return tmp_path / "a", tmp_path / "b"


def put(folders, name, *arrays):
    for folder, array in zip(folders, arrays, strict=True):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(array, bytes):
            path.write_bytes(array)
        elif array is not None:
            np.save(path, array) if path.suffix == ".npy" else Image.fromarray(array).save(path)


def compared(folders):
    result = cli("compare", "--folder2", folders[1], "--folder1", folders[0], "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.output, parse_constant=pytest.fail)


def textured(height=96, width=128):
    grain = normal(height, width, 1, scale=12)
    return np.clip(photo(0, height, width) + grain, 0, 255).astype(np.uint8)


def blurred(image, sigma):
    return ndimage.gaussian_filter(image, (sigma, sigma, 0))


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.JPEG"])
def test_images_agree_with_scikit_image(folders, name):
    put(folders, name, textured(), blurred(textured(), 1))
    a, b = (np.asarray(Image.open(folder / name)).astype(float) for folder in folders)
    scores = compared(folders)["files"][0]
    assert scores["cosine"] == pytest.approx((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()))
    assert scores["l2"] == pytest.approx(np.sqrt(((a - b) ** 2).sum()))
    assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(a, b, data_range=255))
    expected = structural_similarity(a, b, data_range=255, channel_axis=2, **GAUSSIAN)
    assert scores["ssim"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "channels"), [((20, 30), None), ((1, 5, 20, 30), 0), ((1, 20, 30, 3), 2)]
)
def test_arrays_are_measured_against_the_baselines_range(folders, shape, channels):
    a = normal(*shape).astype(float) - 5
    b = a + normal(*shape, seed=1, scale=0.3)
    put(folders, "x.npy", a, b)
    scores, span = compared(folders)["files"][0], np.ptp(a)
    assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(a, b, data_range=span))
    options = GAUSSIAN | {"data_range": span, "channel_axis": channels}
    expected = structural_similarity(a.squeeze(), b.squeeze(), **options)
    assert scores["ssim"] == pytest.approx(expected)
    assert scores["vmaf"] is None and "uint8" in scores["absent"]["vmaf"]


def test_identical_files_and_zeros_give_valid_json(folders):
    put(folders, "zeros.npy", np.zeros((12, 12)), np.zeros((12, 12)))
    assert compared(folders)["mean"] == {"cosine": 1, "l2": 0, "psnr": 999, "ssim": 1, "vmaf": None}
    put(folders, "ones.npy", np.zeros(4), np.full(4, 0.1))
    result = compared(folders)
    assert result["mean"] == pytest.approx(
        {"cosine": 0.5, "l2": 0.1, "psnr": 20, "ssim": 1, "vmaf": None}
    )
    assert result["worst"] == pytest.approx(
        {"cosine": 0, "l2": 0.2, "psnr": 20, "ssim": 1, "vmaf": None}
    )
    assert "leaves out 1 identical" in cli("compare", *folders).output


def test_extreme_values_give_valid_json(folders):
    put(folders, "huge.npy", np.array([1e308, -1e308]), np.array([-1e308, 1e308]))
    put(folders, "scalar.npy", np.float32(2), np.float32(1))
    huge, scalar = compared(folders)["files"]
    assert huge["cosine"] == pytest.approx(-1) and "overflow" in huge["absent"]["l2"]
    assert scalar["l2"] == 1


def test_what_cannot_be_compared_is_listed(folders):
    put(folders, "deep/[red]\x1b.npy", np.ones(3), np.ones(3))
    put(folders, "left.png", photo(0), None)
    put(folders, "deep/left.png", None, photo(0))
    put(folders, "cut.png", photo(0), b"\x89PNG")
    put(folders, "cut.npy", b"\x93NUMPY", np.ones(3))
    put(folders, "nan.npy", np.ones(1), np.array([np.nan]))
    put(folders, "objects.npy", np.array([{}]), np.ones(1))
    put(folders, "shape.npy", np.ones((2, 3)), np.ones((3, 2)))
    put(folders, "notes.txt", b"", None)
    result = compared(folders)
    assert [file["name"] for file in result["files"]] == ["deep/[red]\x1b.npy"]
    assert result["only_in_folder1"] == ["left.png"]
    assert result["only_in_folder2"] == ["deep/left.png"]
    skipped = [file["name"] for file in result["skipped"]]
    assert skipped == ["cut.npy", "cut.png", "nan.npy", "objects.npy", "shape.npy"]
    text = cli("compare", *folders).output
    assert all(part in text for part in (r"[red]\x1b.npy", "(2, 3) and (3, 2)", *skipped))


def test_nothing_to_compare_is_bad_input(folders):
    def error(*arguments):
        result = cli("compare", *arguments)
        assert result.exit_code == 2
        return result.output

    assert "two paths" in error(folders[0])
    assert "does not exist" in error(*folders)
    put(folders, "a.npy", np.ones(1), None)
    assert "holds no JPG" in error(*folders)
    put(folders, "b.npy", None, np.ones(1))
    assert "same name" in error(*folders)
    put(folders, "a.npy", None, np.ones(2))
    assert "shapes" in error(*folders)


def test_every_door_gives_the_same_result(folders):
    put(folders, "x.npy", normal(9), 2 * normal(9))
    expected = compared(folders)
    module = [sys.executable, "-m", "quantline.tools.evaluate", *folders, "--json"]
    assert json.loads(subprocess.check_output(module)) == expected
    assert json.loads(cli("tools", "evaluate", *folders, "--json").output) == expected
    assert evaluate(*map(str, folders)).mean == expected["mean"]


@needs_av
def test_vmaf_falls_with_blur(folders):
    image = textured()
    for sigma in range(3):
        put(folders, f"{sigma}.png", image, blurred(image, sigma))
    put(folders, "3.npy", *(i.transpose(2, 0, 1)[None] for i in (image, blurred(image, 1))))
    same, soft, softer, array = (file["vmaf"] for file in compared(folders)["files"])
    assert same == pytest.approx(97.43, abs=0.05)  # libvmaf's score for a still frame
    assert 85 > soft > softer  # with the frames swapped, sharpening would score near 100
    assert array == soft


@needs_av
@pytest.mark.parametrize("size", [(32, 32), (33, 47), (32, 47), (32, 301), (301, 32)])
def test_vmaf_of_the_smallest_and_odd_frames(folders, size):
    put(folders, "x.png", textured(*size), blurred(textured(*size), 1))
    scores = {compared(folders)["mean"]["vmaf"] for _ in range(3)}
    assert len(scores) == 1
    assert 45 < scores.pop() < 97


def test_an_absent_vmaf_is_explained(folders, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    put(folders, "large.png", textured(), textured())
    put(folders, "small.png", textured(16, 64), textured(16, 64))
    text = cli("compare", *folders).output
    assert "quantline[av]" in text and "32×32" in text
    assert compared(folders)["mean"]["vmaf"] is None
