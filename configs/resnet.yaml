# yaml-language-server: $schema=schema.json
# ResNet-18 from samples/resnet. Run it with: make convert CONFIG=resnet.yaml
# Relative paths start at this file's folder. docs/reference/config.md lists every key.

model_parameters:
  onnx_model: ../samples/resnet/resnet18.onnx
  target: cpu
  working_dir: ../model_output/resnet
  output_model_file_prefix: resnet18

# How the model was trained, and what it is given at run time. The quantized model takes
# uint8 pixels and computes (x - mean_value) * scale_value itself.
input_parameters:
  input_shape: 1x3x224x224
  input_type_train: bgr
  input_layout_train: NCHW
  input_type_rt: bgr
  norm_type: data_mean_and_scale
  mean_value: 103.53 116.28 123.675
  scale_value: 0.017429 0.017507 0.017125

# From photos to samples: 0-255 pixels in the training colour order and layout.
preprocess_parameters:
  src_dir: ../samples/resnet/images
  read_mode: skimage  # RGB, 0-1
  transformers:
    - ShortSideResize: {short_size: 256}
    - CenterCrop: {crop_size: 224}
    - HWC2CHW
    - RGB2BGR
    - Scale: {scale_value: 255}

calibration_parameters:
  cal_data_dir: ../samples/resnet/calibration_data_bgr_f32
  preprocess_on: false  # the folder holds tensors, written from src_dir
