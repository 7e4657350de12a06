# yaml-language-server: $schema=schema.json
# ResNet-18 from samples/resnet, for a microcontroller with an Ethos-U55. It needs the ethos-u extra.
# Run it with: make compilers convert CONFIG=resnet_ethos.yaml
# docs/guides/microcontroller.md explains it.

model_parameters:
  onnx_model: ../samples/resnet/resnet18.onnx
  target: ethos-u  # or tflite, for a board with no NPU
  working_dir: ../model_output/resnet_ethos
  output_model_file_prefix: resnet18

# The file takes a camera's pixels, and computes (x - mean_value) * scale_value itself.
input_parameters:
  input_shape: 1x3x224x224
  input_type_train: bgr
  input_type_rt: bgr
  input_layout_rt: NHWC
  mean_value: 103.53 116.28 123.675
  scale_value: 0.017429 0.017507 0.017125

preprocess_parameters:
  read_mode: opencv  # BGR, 0-255
  transformers:
    - ShortSideResize: {short_size: 256}
    - CenterCrop: {crop_size: 224}
    - HWC2CHW

calibration_parameters:
  cal_data_dir: ../samples/resnet/images
  preprocess_on: true  # the folder holds photos

quantization_parameters:
  input_dtype: int8  # each pixel less 128
  output_dtype: int8

compiler_parameters:
  arch: ethos-u55-128
  c_array: false  # true also writes the file as C source
