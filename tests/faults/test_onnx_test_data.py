"""The models in the onnx package's test data, against the outputs that come with them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from projects import cli

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
REFUSALS = {"gradient": "Gradient, which onnxruntime does not know", "strnorm": "is not a numeric"}


def tensor(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


@pytest.mark.parametrize("name", sorted(path.name for path in (DATA / "simple").iterdir()))
def test_a_small_model_converts_or_is_refused_for_its_cause(tmp_path, name):
    folder, output = DATA / "simple" / name, tmp_path / "quantized.onnx"
    graph, options, feed = onnx.load(folder / "model.onnx").graph, [], {}
    constants = {weight.name for weight in graph.initializer}
    for number, value in enumerate(v for v in graph.input if v.name not in constants):
        feed[value.name] = tensor(folder / "test_data_set_0" / f"input_{number}.pb")
        (tmp_path / value.name).mkdir()
        np.save(tmp_path / value.name / "0.npy", feed[value.name])
        options += ["-c", f"{value.name};{tmp_path / value.name}"]
    result = cli("quantize", folder / "model.onnx", "-o", output, *options)
    if cause := REFUSALS.get(name.split("_")[1]):
        assert result.exit_code == 2
        assert cause in " ".join(result.output.split())
        return
    assert result.exit_code == 0, result.output
    for number, found in enumerate(onnxruntime.InferenceSession(output).run(None, feed)):
        expected = tensor(folder / "test_data_set_0" / f"output_{number}.pb")
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_weights_that_an_old_model_computes_become_8_bit(tmp_path, name):
    model, output = DATA / "light" / f"light_{name}.onnx", tmp_path / "quantized.onnx"
    assert cli("quantize", model, "-u", "-o", output, "--set", "effort=fast").exit_code == 0
    stored = onnx.load(output).graph.initializer
    assert max(stored, key=lambda weight: np.prod(weight.dims)).data_type == onnx.TensorProto.INT8
    session = onnxruntime.InferenceSession(output)
    ramp = np.linspace(0, 1, 3 * 224 * 224, dtype=np.float32).reshape(1, 3, 224, 224)
    (found,) = session.run(None, {session.get_inputs()[0].name: ramp})
    np.testing.assert_allclose(found, tensor(model.with_name(f"{model.stem}_output_0.pb")), 0.01)
