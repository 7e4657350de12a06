# yaml-language-server: $schema=schema.json
# A camera's NV12 frames as the input, under the rules of a Horizon BPU.
# Run it with: make convert CONFIG=resnet_nv12.yaml

model_parameters:
  onnx_model: ../samples/resnet/resnet18.onnx
  march: bayes-e  # remove this line to target the CPU
  working_dir: ../model_output/resnet_nv12
  output_model_file_prefix: resnet18

input_parameters:
  input_shape: 1x3x224x224
  input_type_train: bgr
  input_layout_train: NCHW
  # The written model takes uint8 [1, 336, 224]: 224 rows of luma, then U and V in turns.
  input_type_rt: nv12
  input_space_and_range: bt601_video  # 16-235, as from most cameras; regular is 0-255
  norm_type: data_mean_and_scale
  mean_value: 103.53 116.28 123.675
  scale_value: 0.017429 0.017507 0.017125

# Samples stay in the training colours. Quantline makes NV12 from them.
preprocess_parameters:
  src_dir: ../samples/resnet/images
  read_mode: opencv
  transformers:
    - ShortSideResize: {short_size: 256}
    - CenterCrop: {crop_size: 224}
    - HWC2CHW

calibration_parameters:
  cal_data_dir: ../samples/resnet/calibration_data_bgr_u8
  cal_data_type: uint8
