"""Sound files as a model's samples, against the wave module and scipy."""

import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from graphs import run, sqnr
from projects import Project, cli
from quantline.config.load import load_config
from quantline.data.dataset import Dataset, ReadOptions
from quantline.errors import QuantlineError
from quantline.signature import InputSpec
from sequences import listener, write_wav


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(24):
        write_wav(Path("sounds", f"{seed}.wav"), 400 + 16 * seed, seed=seed)
    return Project(tmp_path, listener(), lambda seed: {}, cal_data_dir="sounds", sample_rate=8000)


def read(files, *specs):
    inputs = [InputSpec(name, np.dtype(dtype), shape) for name, dtype, shape in specs]
    dataset = Dataset(inputs, [files] * len(inputs), ReadOptions("", list, [], sample_rate=8000))
    return dataset.samples(dataset.items)[0].feed(), dataset.notes


def said(result):
    return " ".join(result.output.split())


def test_stereo_is_mixed_down_and_resampled(tmp_path):
    values = write_wav(tmp_path / "a.WAV", 4410, rate=44100, channels=2)
    feed, notes = read([tmp_path / "a.WAV"], ("x", "float32", (None,)))
    expected = resample_poly(values.mean(axis=1) / 32768, 80, 441)
    np.testing.assert_allclose(feed["x"], expected, atol=1e-6)
    assert (feed["x"].shape, notes) == ((800,), [])


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ((800,), (800,)),
        ((None, None), (1, 800)),
        ((1, 1, None), (1, 1, 800)),
        ((None, 800, 1), (1, 800, 1)),
        ((None, None, None), (1, 1, 800)),
        (None, (1, 800)),
    ],
)
def test_the_waveform_takes_the_inputs_shape(tmp_path, declared, shape):
    values = write_wav(tmp_path / "a.wav")
    feed, _ = read([tmp_path / "a.wav"], ("x", "float32", declared))
    assert feed["x"].tolist() == (values / 32768).reshape(shape).tolist()


@pytest.mark.parametrize(("name", "subtype"), [("b.flac", "PCM_16"), ("b.wav", "PCM_24")])
def test_an_integer_input_gets_the_files_own_values(tmp_path, name, subtype):
    values = write_wav(tmp_path / "a.wav")[:, 0]
    soundfile.write(tmp_path / name, values, 8000, subtype)
    assert read([tmp_path / name], ("x", "int16", (800,)))[0]["x"].tolist() == values.tolist()
    unsigned = read([tmp_path / name], ("x", "uint8", (800,)))[0]["x"]
    assert np.abs(unsigned - (values / 256 + 128)).max() <= 0.5


def test_a_fixed_length_crops_and_pads_and_tells_the_model(tmp_path):
    files = [tmp_path / "long.wav", tmp_path / "short.wav"]
    long, short = write_wav(files[0], 900)[:, 0], write_wav(files[1], 300, seed=1)[:, 0]
    specs = ("x", "int16", (2, 500)), ("x_lens", "int64", (2,)), ("mask", "bool", (2, 500))
    feed, (note,) = read(files, *specs)
    assert feed["x"].tolist() == [long[:500].tolist(), short.tolist() + [0] * 200]
    assert feed["x_lens"].tolist() == [500, 300]
    assert feed["mask"].tolist() == [[True] * 500, [True] * 300 + [False] * 200]
    assert "1 sound file(s) are cropped to their start, and 1 are padded" in note


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([("x", "float32", (1, 80, 3000))], "own feature extractor"),
        ([("x", "float32", (None, None, 80))], "own feature extractor"),
        ([("input_features", "float32", (None, None, None))], "own feature extractor"),
        ([("ids", "int64", (1, None))], "takes no waveform"),
        ([("x", "float32", (1, None)), ("state", "float32", (1, 64))], "inputs x; state"),
    ],
)
def test_a_model_that_takes_no_waveform_is_refused(tmp_path, specs, message):
    write_wav(tmp_path / "a.wav")
    with pytest.raises(QuantlineError, match=message):
        read([tmp_path / "a.wav"], *specs)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"RIFF"), "is not a readable sound file"),
        (lambda path: write_wav(path, 0), "holds no sound"),
        (lambda path: soundfile.write(path, [np.nan], 8000, "FLOAT"), "holds NaN"),
        (lambda path: soundfile.write(path, [9000.0], 8000, "FLOAT"), "holds floats up to 9000"),
    ],
)
def test_a_bad_file_is_named(job, write, message):
    write(Path("sounds/bad.wav"))
    result = cli("check", job.config)
    assert (result.exit_code, f"bad.wav {message}" in said(result)) == (2, True), result.output


def test_a_missing_key_or_extra_gives_the_remedy(job, monkeypatch):
    result = cli("check", job.config, "--set", "sample_rate=")
    assert (result.exit_code, "needs the key sample_rate" in said(result)) == (2, True)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    result = cli("check", job.config)
    assert (result.exit_code, 'pip install ".[audio]"' in said(result)) == (2, True)


def test_the_rate_has_no_effect_on_tensors(job):
    Path("tensors").mkdir()
    np.save("tensors/0.npy", np.ones((1, 1, 64), np.float32))
    result = cli("check", job.config, "--set", "cal_data_dir=tensors")
    assert (result.exit_code, "sample_rate: no effect" in said(result)) == (0, True)


def test_sounds_convert_and_their_folders_are_classes(job):
    right = 0
    for seed in range(100, 110):
        values = write_wav(Path("test", str(seed % 2), f"{seed}.wav"), seed=seed)
        feed = {"audio": np.float32(values / 32768).reshape(1, 1, -1)}
        right += run(job.model, feed)[0].argmax() == seed % 2
    job.configure(data_dir="test", metric="top1", max_samples=20)
    assert "20 samples in sounds" in said(cli("convert", job.config))
    assert sqnr(run(job.model, feed), run(job.quantized, feed)) > 20
    assert cli("evaluate", job.config).exit_code == 0
    assert job.read("evaluation")["figures"][0]["float_value"] == 10 * right
    result = cli("infer", job.config, "test/0/100.wav", "test/1")
    assert (result.exit_code, said(result).count(".wav")) == (0, 6)


def test_init_writes_the_rate_of_most_files(job):
    write_wav(Path("sounds/0.wav"), rate=44100)
    assert cli("init", "model.onnx", "--data", "sounds").exit_code == 0
    config, warnings = load_config(Path("model.yaml"))
    assert (config.preprocess_parameters.sample_rate, warnings) == (8000, [])
    assert cli("check", "model.yaml").exit_code == 0
