# yaml-language-server: $schema=schema.json
# A text encoder with three inputs, from samples/minilm. Run it with:
#   make convert CONFIG=minilm.yaml
# Relative paths start at this file's folder. docs/reference/config.md lists every key.

model_parameters:
  onnx_model: ../samples/minilm/model.onnx
  target: cpu
  working_dir: ../model_output/minilm
  output_model_file_prefix: minilm

# Token inputs are featuremaps: they are fed as they are, and stay int64. With no input_shape,
# the quantized model keeps its dynamic batch and length.
input_parameters:
  input_name: [input_ids, attention_mask, token_type_ids]
  input_type_train: featuremap

# One folder for each input, in the order of input_name. Files with the same stem make one
# sample, and each .npy file gives its own type and shape: here int64, 1x64.
calibration_parameters:
  cal_data_dir:
    - ../samples/minilm/calibration_data/input_ids
    - ../samples/minilm/calibration_data/attention_mask
    - ../samples/minilm/calibration_data/token_type_ids
