"""`quantline infer`, against onnxruntime run directly."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from graphs import build, residual_net, run, weight
from projects import cli, photo, snapshot, write_photos


@pytest.fixture
def pictures(project):
    keys = {"input_type_train": "rgb", "std_value": 255, "preprocess_on": True}
    made = project(residual_net("N, 3, 24, 32"), count=0, cal_data_dir="cal", **keys)
    write_photos(made.folder / "cal", 4)
    return made


@pytest.fixture
def two_inputs(project):
    return project(
        build(
            "(float[1, 32] x, float[1, 8] z) => (float[1, 8] a, float[1, 8] hidden) "
            "{ a = Gemm<transB = 1>(x, w) hidden = Add(a, z) }",
            w=weight(8, 32),
        )
    )


def pixels(seed):
    return photo(seed).transpose(2, 0, 1)[None]


def test_float_prints_the_top_classes_without_quantizing(pictures):
    path = pictures.folder / "[red]cat.png"
    Image.fromarray(photo(9)).save(path)
    output = cli("infer", pictures.config, path, "--float").output
    shares = softmax(run(pictures.model, {"x": pixels(9) / np.float32(255)})[0][0])
    places = [output.index(f"class {c} ({shares[c]:.1%})") for c in np.argsort(-shares)[:5]]
    assert places == sorted(places) and "[red]cat.png" in output
    assert "Quantized" not in output and not pictures.quantized.exists()


def test_dumps_hold_each_models_outputs_and_compare_pairs_them(pictures):
    pictures.configure(input_batch=2)
    write_photos(pictures.folder / "new", 3)
    np.save(pictures.folder / "0.npy", pixels(7))
    dump = pictures.folder / "dump"
    files = (pictures.folder / "new", pictures.folder / "0.npy")
    result = cli("infer", pictures.config, *files, "--dump", dump)
    assert result.exit_code == 0 and "converted first" in result.output
    for name, seed in (("0", 0), ("2", 2), ("0_2", 7)):
        expected = run(pictures.model, {"x": pixels(seed) / np.float32(255)})[0]
        np.testing.assert_allclose(np.load(dump / "float" / f"{name}.npy"), expected, atol=1e-4)
        quantized = run(pictures.quantized, {"x": np.concatenate([pixels(seed)] * 2)})[0][:1]
        np.testing.assert_allclose(np.load(dump / "quantized" / f"{name}.npy"), quantized, 1e-5)
    folders = ("--folder1", dump / "float", "--folder2", dump / "quantized")
    compared = json.loads(cli("compare", *folders, "--json").stdout)
    assert len(compared["files"]) == 4 and compared["mean"]["cosine"] > 0.99


def test_items_of_a_zip_beside_a_folder_are_named_after_the_zip(pictures):
    folder, dump = pictures.folder, pictures.folder / "dump"
    write_photos(folder / "new", 1)
    shutil.make_archive(folder / "more", "zip", folder / "new")
    cli("infer", pictures.config, folder / "new", folder / "more.zip", "--float", "--dump", dump)
    written = {path.relative_to(dump).as_posix() for path in dump.rglob("*.npy")}
    assert written == {"float/new/0.npy", "float/more.zip/0.npy"}


def test_a_dump_never_replaces_an_input(pictures):
    (pictures.folder / "dump" / "float").mkdir(parents=True)
    path = pictures.folder / "dump" / "float" / "0.npy"
    np.save(path, pixels(0))
    before = snapshot(pictures.folder)
    for dump in (pictures.folder / "dump", pictures.folder / "cal"):
        result = cli("infer", pictures.config, path, "--dump", dump)
        assert result.exit_code == 2 and "among the samples" in result.output
    assert snapshot(pictures.folder) == before


@pytest.mark.parametrize("files", [("x/1.npy", "z/1.npy"), ("1.npz",)])
def test_several_inputs_and_outputs(two_inputs, files):
    folder, feed = two_inputs.folder, two_inputs.feed(1)
    np.savez(folder / "1.npz", **feed)
    result = cli("infer", two_inputs.config, *(folder / f for f in files), "--dump", folder / "out")
    hidden = run(two_inputs.model, feed)[1]
    assert f"{hidden.min():.4g} to {hidden.max():.4g}" in result.output
    np.testing.assert_allclose(np.load(folder / "out/float/1.hidden.npy"), hidden, atol=1e-5)
    assert (folder / "out/quantized/1.a.npy").is_file()


@pytest.mark.parametrize(("file", "cause"), [("x/1.npy", "has 2 inputs"), ("no", "does not exist")])
def test_wrong_files_are_told_before_converting(two_inputs, file, cause):
    result = cli("infer", two_inputs.config, two_inputs.folder / file)
    assert result.exit_code == 2 and cause in result.output
    assert not two_inputs.quantized.exists()
