# yaml-language-server: $schema=schema.json
# Calibrates straight from a folder of photos, and writes no sample files.
# Run it with: make convert CONFIG=resnet_images.yaml

model_parameters:
  onnx_model: ../samples/resnet/resnet18.onnx
  working_dir: ../model_output/resnet_images
  output_model_file_prefix: resnet18

input_parameters:
  input_shape: 1x3x224x224
  input_type_train: bgr
  input_layout_train: NCHW
  # The written model takes what a decoder gives: RGB bytes, channels last.
  input_type_rt: rgb
  input_layout_rt: NHWC
  mean_value: 103.53 116.28 123.675
  std_value: 57.375 57.12 58.395

# Without transformers, the photos would be stretched to 224x224.
preprocess_parameters:
  read_mode: opencv  # BGR, 0-255
  transformers:
    - ShortSideResize: {short_size: 256}
    - CenterCrop: {crop_size: 224}
    - HWC2CHW

calibration_parameters:
  cal_data_dir: ../samples/resnet/images
  preprocess_on: true
