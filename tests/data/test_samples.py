import cv2
import numpy as np
import pytest
import skimage.io
from PIL import Image

from graphs import build, normal, residual_net
from projects import cli, photo, snapshot, write_photos
from quantline.data.decoding import read_image
from quantline.data.listing import list_images, pair_up

CHAIN = [
    {"ShortSideResize": {"short_size": 18}},
    {"CenterCropTransformer": {"crop_size": 16}},
    "HWC2CHW",
    "RGB2BGR",
    {"Scale": {"scale_value": 255}},
]


@pytest.fixture
def images(project):
    job = project(residual_net(), count=0, input_type_train="bgr", scale_value=0.01)
    write_photos(job.folder / "photos", 6)
    job.configure(src_dir="photos", transformers=CHAIN)
    return job


def plan_after(job, **keys):
    job.configure(**keys)
    job.convert(until="quantize")
    return job.read("plan")["tensors"]


def test_read_modes_match_their_libraries(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(photo(0)).save(path)
    np.testing.assert_array_equal(read_image(path, "opencv"), cv2.imread(str(path)), strict=True)
    np.testing.assert_allclose(
        read_image(path, "skimage"), skimage.io.imread(path) / 255, atol=1e-7
    )


def test_gray_deep_transparent_and_rotated_images(tmp_path):
    rgb, path = photo(0), tmp_path / "图.png"
    gray = np.repeat(rgb[:, :, :1], 3, axis=2)
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned; rotate clockwise
    for array, options, expected in [
        (rgb[:, :, 0], {}, gray),
        (rgb[:, :, 0].astype(np.uint16) * 257, {}, gray),
        (np.dstack([rgb, rgb[:, :, 0]]), {}, rgb),
        (rgb, {"exif": exif}, np.rot90(rgb, -1)),
    ]:
        Image.fromarray(array).save(path, **options)
        np.testing.assert_array_equal(read_image(path, "opencv")[:, :, ::-1], expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("uint8", 0.501)])
def test_written_samples_match_an_opencv_script(images, dtype, tolerance):
    images.configure(cal_data_type=dtype)
    assert cli("preprocess", images.config).exit_code == 0
    assert not images.output.exists()
    bgr = cv2.imread(str(images.folder / "photos" / "2.png")).astype(np.float32)
    expected = cv2.resize(bgr, (24, 18))[1:17, 4:20].transpose(2, 0, 1)
    written = np.fromfile(images.folder / "x" / "0002_2.bin", dtype)
    np.testing.assert_allclose(written, expected.ravel(), atol=tolerance)


def test_images_and_the_samples_written_from_them_calibrate_alike(images):
    written = plan_after(images)
    assert plan_after(images, src_dir=None, transformers=None) == written
    assert (
        plan_after(images, cal_data_dir="photos", preprocess_on=True, transformers=CHAIN) == written
    )


def test_images_without_a_chain_are_stretched_in_the_training_colour_order(images):
    stretch = {"Resize": {"target_size": [16, 16], "mode": "opencv", "interpolation": "area"}}
    chain = [stretch, "HWC2CHW"]
    listed = plan_after(images, transformers=chain, read_mode="opencv")
    images.configure(src_dir=None, transformers=None, cal_data_dir="photos", preprocess_on=True)
    assert any("stretched" in warning for warning in images.convert(until="quantize").warnings)
    assert images.read("plan")["tensors"] == listed


def test_a_batched_shape_puts_several_images_in_a_file(images):
    images.configure(input_shape="4x3x16x16")
    assert images.convert().report.samples.total == 2
    assert {path.stat().st_size for path in (images.folder / "x").glob("*.bin")} == {4 * 4 * 768}


def test_the_writer_replaces_its_own_files_and_no_others(images):
    folder = images.folder / "x"
    cli("preprocess", images.config)
    (folder / "mine.bin").write_bytes(b"mine")
    assert "kept, but not used" in cli("preprocess", images.config, "--set", "max_samples=2").output
    assert {path.name for path in folder.glob("*.bin")} == {"0000_0.bin", "0001_3.bin", "mine.bin"}

    (folder / "0000_0.bin").write_bytes(b"edited")
    before = snapshot(folder)
    result = cli("preprocess", images.config)
    assert (result.exit_code, snapshot(folder)) == (2, before)
    assert "0000_0.bin was not written by Quantline" in result.output


@pytest.mark.parametrize("content", [b"not an image", None], ids=["garbage", "truncated"])
def test_an_unreadable_image_leaves_earlier_samples_whole(images, content):
    images.convert()
    path = images.folder / "photos" / "4.png"
    path.write_bytes(content or path.read_bytes()[:200])
    before = snapshot(images.folder)
    for command in ("check", "convert"):
        result = cli(command, images.config)
        assert (result.exit_code, snapshot(images.folder)) == (2, before)
        assert "4.png is not a readable image" in result.output


@pytest.mark.parametrize(
    ("chain", "remedy"), [(CHAIN[:-1], "Scale: {scale_value: 255}"), (CHAIN[:2], "add HWC2CHW")]
)
def test_a_chain_that_does_not_fit_the_model_is_refused(images, chain, remedy):
    images.configure(transformers=chain)
    result = cli("convert", images.config)
    assert result.exit_code == 2
    assert remedy in result.output
    assert not list((images.folder / "x").glob("*.bin"))


def test_every_tensor_format_gives_the_same_ranges(project):
    def feed(seed):
        return {"x": np.float32(photo(seed, 16, 16).transpose(2, 0, 1))[None]}

    job = project(residual_net(), feed, count=8)
    expected = plan_after(job)
    forms = {
        "raw": lambda array, path: array.tofile(path.with_suffix(".bgr")),
        "bytes_f32": lambda array, path: array.astype(np.uint8).tofile(path),
        "doubles": lambda array, path: array.astype(np.float64).tofile(path),
        "unbatched": lambda array, path: np.save(path, array[0].astype(np.float64)),
    }
    for name, save in forms.items():
        (job.folder / name).mkdir()
        (job.folder / name / "README.md").write_text("notes")
        for seed in range(8):
            save(feed(seed)["x"], job.folder / name / f"{99 - seed}")
        assert plan_after(job, cal_data_dir=name) == expected


def test_report_samples_are_held_out_when_there_are_enough(project):
    def feed(seed):
        return {"x": normal(1, 3, 16, 16, seed=seed)}

    samples = project(residual_net(), feed, count=60).convert().report.samples
    assert samples.held_out
    assert samples.fit + samples.report <= samples.total == 60


def test_too_few_or_repeated_samples_are_reported(project):
    job = project(residual_net(), lambda seed: {"x": normal(1, 3, 16, 16, seed=seed % 5)}, count=8)
    report = job.convert().report
    assert not report.samples.held_out
    for phrase in ("3 sample(s) repeat", "Only 5 distinct", "may be optimistic"):
        assert phrase in " ".join(report.warnings)


def test_listing_is_natural_spread_and_paired_by_stem(tmp_path):
    write_photos(tmp_path / "sub", 12)
    assert [path.stem for path in list_images(tmp_path, 4).files] == ["0", "3", "6", "9"]
    a, b = ([tmp_path / name for name in names] for names in (["p.x", "q.x"], ["q.y", "p.y"]))
    assert pair_up([a, b]) == [(a[0], b[1]), (a[1], b[0])]


@pytest.mark.parametrize("source", ["tensors", "images"])
def test_the_advised_count_of_samples_suffices_for_a_fixed_batch(project, source):
    model = build("(float[4, 3, 8, 8] x) => (float[4, 3, 8, 8] y) { y = Relu(x) }")

    def report(count, **keys):
        if source == "tensors":
            job = project(model, lambda seed: {"x": normal(3, 8, 8, seed=seed)}, count)
        else:
            job = project(model, count=0, input_type_train="rgb", src_dir="photos", **keys)
            write_photos(job.folder / "photos", count)
        return job.convert().report

    (advice,) = [warning for warning in report(40).warnings if "too few" in warning]
    assert "Use 120 or more" in advice
    assert ("max_samples: 120" in advice) == (source != "tensors")
    assert report(120, max_samples=120).samples.held_out
