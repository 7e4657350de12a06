"""Tensor files as users save them give the samples that one file for each would."""

import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from graphs import build, normal, run, weight
from projects import cli, photo
from quantline import QuantlineError
from quantline.data.checks import check_samples
from quantline.data.dataset import Dataset, ReadOptions
from quantline.data.decoding import read_rgb
from quantline.data.listing import list_images, list_inputs
from quantline.progress import Progress
from quantline.signature import InputSpec

ITEMS = normal(12, 3, 4, 4)
PIXELS = np.random.default_rng(0).integers(0, 256, ITEMS.shape, np.uint8)


def opened(path, **shapes):
    inputs = [InputSpec(name, np.dtype("float32"), shape) for name, shape in shapes.items()]
    columns = [listing.files for listing in list_inputs([path], inputs)]
    return Dataset(inputs, columns, ReadOptions("", list, [None] * len(inputs)))


def fed(dataset, name="x"):
    return np.stack([sample.feed()[name] for sample in dataset.calibration_samples()])


def each(arrays, save=np.save, suffix=".npy"):
    return lambda to: [save(to / f"s{n}{suffix}", array) for n, array in enumerate(arrays)]


def raw(path, array):
    array.tofile(path)


FORMS = {
    "npy": lambda to: np.save(to / "all.npy", ITEMS),
    "with a batch axis": lambda to: np.save(to / "all.npy", ITEMS[:, None]),
    "Fortran": lambda to: np.save(to / "all.npy", np.asfortranarray(ITEMS.astype(">f8"))),
    "npz": lambda to: np.savez(to / "all.npz", ITEMS),
    "npz with labels": lambda to: np.savez_compressed(to / "a.npz", data=ITEMS, y=np.arange(12)),
    "single": each(ITEMS),
    "single with a batch axis": each(ITEMS[:, None]),
    "raw": each(ITEMS, raw, ".bin"),
}


@pytest.mark.parametrize("batch", [1, 4, None])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batches(tmp_path, form, batch):
    FORMS[form](tmp_path)
    expected = ITEMS.reshape(-1, batch or 1, 3, 4, 4)
    files = list(tmp_path.iterdir())
    for path in [tmp_path, *files * (len(files) == 1)]:
        dataset = opened(path, x=(batch, 3, 4, 4))
        np.testing.assert_array_equal(fed(dataset), expected, strict=True)
        assert len(dataset.items) == len(dataset.contents()) == 12


@pytest.mark.parametrize("batch", [1, 4])
def test_a_loaders_batches_are_regrouped(tmp_path, batch):
    each([ITEMS[:5], ITEMS[5:9], ITEMS[9:]], np.savez, ".npz")(tmp_path)
    expected = ITEMS.reshape(-1, batch, 3, 4, 4)
    np.testing.assert_array_equal(fed(opened(tmp_path, x=(batch, 3, 4, 4))), expected)


def test_raw_batches_of_bytes_are_not_taken_for_single_floats(tmp_path):
    each(PIXELS.reshape(3, 4, 3, 4, 4), raw, ".bin")(tmp_path)
    dataset = opened(tmp_path, x=(4, 3, 4, 4))
    np.testing.assert_array_equal(fed(dataset).reshape(PIXELS.shape), PIXELS)
    assert "read as uint8" in dataset.notes[0]


@pytest.mark.parametrize("batch", [1, 4, None])
def test_several_inputs_keep_their_rows_together(tmp_path, batch):
    arrays = {"x": ITEMS, "y": np.arange(12.0)}
    np.savez(tmp_path / "all.npz", **arrays)
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    for path in (tmp_path / "all.npz", tmp_path):
        dataset = opened(path, x=(batch, 3, 4, 4), y=(batch,))
        for name, array in arrays.items():
            np.testing.assert_array_equal(fed(dataset, name).reshape(array.shape), array)


def test_a_first_axis_that_may_be_time_is_named_and_the_remedy_works(tmp_path):
    np.save(tmp_path / "a.npy", frames := normal(9, 5))
    assert "read as 9 samples" in opened(tmp_path, x=(None, 5)).notes[0]
    np.save(tmp_path / "a.npy", frames[None])
    dataset = opened(tmp_path, x=(None, 5))
    assert (fed(dataset).shape, dataset.notes) == ((1, 9, 5), [])


def test_errors_name_the_row_or_the_file_at_fault(tmp_path):
    spoiled = ITEMS.copy()
    spoiled[6, 0] = np.nan
    np.save(path := tmp_path / "all.npy", spoiled)
    with pytest.raises(QuantlineError, match=r"all.npy:6 holds NaN"):
        check_samples(opened(path, x=(4, 3, 4, 4)).calibration_samples(), Progress())
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(QuantlineError, match="cut short"):
        opened(path, x=(4, 3, 4, 4))
    np.save(path, ITEMS[0, :1])  # a gray image is no third of a coloured one
    with pytest.raises(QuantlineError, match="is 1x4x4, but 'x' takes 3x4x4"):
        fed(opened(path, x=(3, 4, 4)))
    ITEMS.tofile(path.rename(tmp_path / "all.bin"))
    with pytest.raises(QuantlineError, match="fits 12 samples"):
        opened(tmp_path, x=(1, 3, 4, 4))


def test_strays_are_skipped(tmp_path):
    each(ITEMS)(tmp_path)
    for name in (
        *("README.rst", "labels.tsv", "labels.npy", "val_labels.npy", "NOTES", "plot.eps"),
        *("s0.npy:Zone.Identifier", "s1.npy\uf03aZone.Identifier", "s2.npy~", "s3.npy.bak"),
        *("@eaDir/s0.npy/SYNOPHOTO_THUMB_M.jpg", "#recycle/old.npy", "$RECYCLE.BIN/old.npy"),
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"stray")
    np.testing.assert_array_equal(fed(opened(tmp_path, x=(1, 3, 4, 4)))[:, 0], ITEMS)
    with pytest.raises(QuantlineError, match="holds no images"):
        list_images(tmp_path, 100)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize(("dtype", "white"), [("u2", 65535), ("i4", 65535), ("f4", 255)])
@pytest.mark.parametrize("order", "<>")
def test_deep_tiffs_give_their_pixels(tmp_path, order, dtype, white, photometric, compression):
    gray = photo(0)[:, :, 0]
    stored = (255 - gray if photometric == "miniswhite" else gray).astype(dtype) * (white // 255)
    options = {"byteorder": order, "photometric": photometric, "compression": compression}
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.tif")[:, :, 0], gray)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_twelve_bits_in_sixteen_are_pointed_out(tmp_path, suffix):
    twelve = photo(0)[:, :, 0].astype(np.uint16) * 16
    for pixels, count in ((twelve, 1), (twelve * 16, 0), (np.uint8(twelve // 256), 0)):
        Image.fromarray(pixels).save(tmp_path / f"a{suffix}")
        assert ["12 or 14 bits" in note for note in list_images(tmp_path, 9).notes] == [
            True
        ] * count


def classifier():
    return build("(float[4, 8] x) => (float[4, 3] y) { y = MatMul(x, w) }", w=weight(8, 3))


def test_init_refuses_what_check_would(project):
    job = project(classifier(), count=0)
    config = job.folder / "new.yaml"
    for name, cause in (("a.pt", "1 .pt file"), ("a.bin", "holds 5 bytes"), ("a.npy", "readable")):
        (data := job.folder / name[2:]).mkdir()
        (data / name).write_bytes(b"12345")
        result = cli("init", job.model_path, "--data", data, "-o", config)
        assert (result.exit_code, config.exists()) == (2, False)
        assert cause in " ".join(result.output.split())
    np.save(data / name, normal(30, 8))
    assert cli("init", job.model_path, "--data", data / name, "-o", config).exit_code == 0
    assert cli("check", config).exit_code == 0


def test_a_stack_under_a_legacy_name_is_scored_row_by_row(project):
    job = project(classifier(), count=2, data_dir="val", labels="y.npy")
    rows = normal(12, 8)
    (job.folder / "val").mkdir()
    np.save(job.folder / "val" / os.fsdecode(b"M\xfcller.npy"), rows)
    labels = np.concatenate([run(job.model, {"x": x})[0] for x in np.split(rows, 3)]).argmax(1)
    labels[:3] = (labels[:3] + 1) % 3
    np.save(job.folder / "y.npy", labels)
    assert cli("evaluate", job.config, "--float").exit_code == 0
    found = job.read("evaluation")
    assert (found["samples"], found["figures"][0]["float_value"]) == (12, 75)
