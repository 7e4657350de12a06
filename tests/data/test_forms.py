"""Data sets as people have them, and the checks on what is in them."""

import shutil
import zipfile

import numpy as np
import pytest

from graphs import build, normal, residual_net, run, sqnr, two_inputs, weight
from projects import cli, photo, write_photos, zipped
from quantline import QuantlineError

NORM = {"mean_value": "120 110 100", "std_value": 58}


def statistics(job):
    with np.load(job.output / "model_statistics.npz") as arrays:
        return arrays["header"].tobytes()


@pytest.mark.parametrize(
    "form", ["npz", "subfolders", "zip", "zip with a top folder", "into a zip"]
)
def test_all_forms_of_one_data_set_calibrate_alike(project, form):
    job = project(two_inputs())
    job.convert(until="calibrate")
    expected = statistics(job)
    folder = "data.zip" if "zip" in form else "data"
    if form == "npz":
        (job.folder / "data").mkdir()
        for seed in range(36):
            feed = {name: array[0].astype(np.float64) for name, array in job.feed(seed).items()}
            np.savez_compressed(job.folder / "data" / f"s{seed}.npz", **feed)
    elif form == "subfolders":
        for name in "ab":
            shutil.copytree(job.folder / name, job.folder / "data" / name)
    else:
        zipped(job, "a", "b", top="set/" * ("top" in form))
    job.configure(cal_data_dir="data.zip/a; data.zip/b" if form == "into a zip" else folder)
    job.convert(until="calibrate", force=True)
    assert statistics(job) == expected


def test_problems_in_archives_name_the_file(project):
    job = project(two_inputs(), cal_data_dir="a")
    with pytest.raises(QuantlineError, match="one folder is given for the model's 2 inputs"):
        job.convert()
    np.save(job.folder / "a" / "7.npy", np.zeros(3))
    zipped(job, "a", "b")
    job.configure(cal_data_dir="data.zip")
    with pytest.raises(QuantlineError, match=r"data.zip.a.7.npy is 3, but"):
        job.convert()

    (job.folder / "npz").mkdir()
    job.configure(cal_data_dir="npz")
    np.savez(job.folder / "npz" / "0.npz", a=np.zeros((1, 8)), c=np.zeros(1))
    with pytest.raises(QuantlineError, match="has no array 'b', only: a, c"):
        job.convert()
    np.savez(job.folder / "npz" / "0.npz", a=np.array([{}]), b=np.zeros(1))
    with pytest.raises(QuantlineError, match="pickled objects are refused"):
        job.convert()


@pytest.mark.parametrize(
    "entry",
    ["../outside.npy", "x/../../outside.npy", "..\\outside.npy", "/outside.npy", "C:/outside.npy"],
)
def test_a_zip_that_leaves_its_folder_is_refused(project, entry):
    job = project(residual_net(), count=0, cal_data_dir="data.zip")
    with zipfile.ZipFile(job.folder / "data.zip", "w") as archive:
        archive.writestr(entry, b"1")
    with pytest.raises(QuantlineError, match="leads out of its folder"):
        job.convert()
    (job.folder / "data.zip").write_bytes(b"not a zip")
    with pytest.raises(QuantlineError, match="Cannot unpack"):
        job.convert()


def test_random_calibration_is_unverified_and_keeps_indices_in_their_tables(project):
    model = build(
        """(int64[1, T] ids, int64[1, T] kinds) => (float[1, T, 4] y) {
            words = Gather(vocabulary, ids)
            segments = Gather(two_rows, kinds)
            sum = Add(words, segments)
            y = MatMul(sum, w)
        }""",
        vocabulary=normal(40, 8),
        two_rows=normal(2, 8),
        w=weight(8, 4),
    )
    job = project(model, count=0, cal_data_dir=None, calibration_type="skip")
    result = job.convert()
    assert (result.verdict, result.ok, result.report.samples.total) == ("unverified", True, 10)
    assert any("random samples are 1x16" in warning for warning in result.warnings)
    first = job.quantized.read_bytes()
    job.convert(force=True)
    assert job.quantized.read_bytes() == first


def pixels(seed):
    return photo(seed, 16, 16).transpose(2, 0, 1)[None].astype(np.float32)


def normalized(seed):
    return (pixels(seed) - np.float32([120, 110, 100]).reshape(3, 1, 1)) / 58


@pytest.mark.parametrize("kind", ["rgb", "featuremap"])
def test_normalized_samples_give_the_same_ranges_as_pixels(project, kind):
    job = project(
        residual_net(), lambda s: {"x": pixels(s)}, count=20, input_type_train=kind, **NORM
    )
    job.convert(until="quantize")
    expected = job.read("plan")["tensors"]
    for keys in ({"cal_data_normalized": True}, {"march": "nash-e", "activation_dtype": "int8"}):
        job = project(
            residual_net(),
            lambda s: {"x": normalized(s)},
            count=20,
            input_type_train=kind,
            **NORM,
            **keys,
        )
        job.convert()
        feed = {"x": pixels(99).astype(np.uint8 if kind == "rgb" else np.float32)}
        assert sqnr(run(job.model, {"x": normalized(99)})[0], run(job.quantized, feed)[0]) > 25
        if "march" not in keys:
            scales = {name: t["scale"] for name, t in job.read("plan")["tensors"].items()}
            assert scales == pytest.approx(
                {name: t["scale"] for name, t in expected.items()}, rel=0.05
            )


@pytest.mark.parametrize("kind", ["rgb", "featuremap"])
@pytest.mark.parametrize(
    ("make", "keys", "remedy"),
    [
        (normalized, {}, "cal_data_normalized: true"),
        (pixels, {"cal_data_normalized": True}, "cal_data_normalized: false"),
        (pixels, {"march": "nash-m"}, "cal_data_normalized: false"),
    ],
)
def test_data_that_contradicts_the_config_names_the_key(project, kind, make, keys, remedy):
    job = project(
        residual_net(), lambda s: {"x": make(s)}, count=4, input_type_train=kind, **NORM, **keys
    )
    with pytest.raises(QuantlineError, match=remedy):
        job.convert()


@pytest.mark.parametrize(
    ("make", "keys", "finding"),
    [
        (pixels, {"input_type_train": "rgb"}, "looks not normalized"),
        (lambda seed: pixels(seed) / 255, {"std_value": 255}, "looks normalized twice"),
        (lambda seed: pixels(seed) / 255, {}, None),
        (pixels, {"input_type_train": "rgb", **NORM}, None),
    ],
)
def test_a_wrong_normalization_shows_in_the_first_layer(project, make, keys, finding):
    job = project(residual_net(), lambda seed: {"x": make(seed)}, count=4, **keys)
    found = [w for w in job.convert(until="calibrate").warnings if w.startswith("The input looks")]
    assert [finding in warning for warning in found] == ([True] if finding else [])


def test_single_coloured_samples_are_named(project):
    job = project(residual_net(), lambda seed: {"x": pixels(seed)}, input_type_train="rgb", **NORM)
    np.save(
        job.folder / "x" / "blank.npy",
        np.broadcast_to(np.float32([9, 0, 200]).reshape(3, 1, 1), (3, 16, 16)),
    )
    (warning,) = job.convert(until="preprocess").warnings
    assert warning.startswith("1 sample(s) are single-coloured")
    assert "blank.npy" in warning


def test_batched_samples_are_written_whole_and_another_type_is_refused(project):
    job = project(residual_net(), count=0, input_shape="8x3x16x16", input_type_train="rgb", **NORM)
    write_photos(job.folder / "photos", 20)
    job.configure(src_dir="photos", cal_data_dir="data", cal_data_type="uint8")
    assert job.convert().verdict == "good"
    assert [path.stat().st_size for path in (job.folder / "data").glob("*.bin")] == [8 * 768] * 3
    pixels(0).tofile(job.folder / "data" / "one.bin")
    job.configure(src_dir=None)
    with pytest.raises(QuantlineError, match=r"one.bin holds 3,072 bytes.*it fits float32"):
        job.convert()


OWN_CLASS = """
from pathlib import Path
from quantline.transformers import Transformer
Path(__file__).with_name("imported").touch()

class Level(Transformer):
    def __init__(self, value, flip=False):
        self.value, self.flip = value, flip

    def run_transform(self, data):
        data = data.copy()
        data[0, 0, 0] = self.value + {offset} if self.flip is True else -1
        return data
"""


def test_a_users_class_is_loaded_only_when_it_runs_and_again_after_an_edit(project):
    chain = [
        {"Resize": {"target_size": 16}},
        "HWC2CHW",
        {"my_steps:Level": {"value": 0.5, "flip": True}},
    ]
    job = project(
        residual_net(), count=0, src_dir="photos", cal_data_dir="data", transformers=chain
    )
    write_photos(job.folder / "photos", 2)
    for offset in (1, 2):
        (job.folder / "my_steps.py").write_text(OWN_CLASS.format(offset=offset))
        if offset == 1:
            assert cli("check", job.config, "--config-only").exit_code == 0
            assert not (job.folder / "imported").exists()
        job.convert(until="preprocess")
        assert np.fromfile(job.folder / "data" / "0000_0.bin", np.float32)[0] == 0.5 + offset
    for name, cause in (
        ("my_steps:Absent", "Cannot load"),
        ("my_steps:Path", "no subclass"),
        ("my_steps:Level", "could not be made"),
    ):
        job.configure(transformers=[name])
        with pytest.raises(QuantlineError, match=cause):
            job.convert()


def test_linked_folders_are_followed_once_and_our_outputs_are_no_samples(project):
    job = project(residual_net(), count=10, cal_data_dir=".")
    (job.folder / "x").rename(job.folder / "own")
    elsewhere = job.folder / ".elsewhere"
    elsewhere.mkdir()
    np.save(elsewhere / "0.npy", job.feed(99)["x"])
    (job.folder / "linked").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(job.folder)
    for _ in range(2):
        report = job.convert().report
        assert report.samples.total == 11
        assert not any("repeat" in warning for warning in report.warnings)


def test_samples_of_unlike_lengths_cannot_be_batched(project):
    text = "(float[batch, steps, 8] x) => (float[batch, steps, 4] y) { y = MatMul(x, w) }"
    job = project(
        build(text, w=weight(8, 4)),
        lambda seed: {"x": normal(1, 2 + seed % 2, 8, seed=seed)},
        input_batch=4,
    )
    with pytest.raises(QuantlineError, match=r"differs in size between them: 2x. and 3x.\. Pad"):
        job.convert()


def test_nv12_needs_even_sides_in_each_sample(project):
    text = "(float[1, 3, h, w] x) => (float[1, 4, h, w] y) { y = Conv(x, k) }"
    job = project(
        build(text, k=weight(4, 3, 1, 1)),
        lambda seed: {"x": photo(seed, 25, 32).transpose(2, 0, 1)[None]},
        input_type_train="rgb",
        input_type_rt="nv12",
    )
    with pytest.raises(QuantlineError, match=r"npy gives 25x32 pixels, but nv12 needs even"):
        job.convert(until="preprocess")
