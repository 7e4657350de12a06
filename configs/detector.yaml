# yaml-language-server: $schema=schema.json
# A YOLO-style detector on letterboxed photos. Copy it beside your own model and photos.

model_parameters:
  onnx_model: detector.onnx
  output_model_file_prefix: detector
  # The nodes that decode boxes stay float by themselves. To leave them out, name the last layers:
  # output_nodes: [/model.24/m.0/Conv, /model.24/m.1/Conv, /model.24/m.2/Conv]

input_parameters:
  input_shape: 1x3x640x640
  input_type_train: rgb
  input_layout_train: NCHW
  input_type_rt: bgr  # the written model takes an OpenCV image as it is
  input_layout_rt: NHWC
  std_value: 255

# The letterbox of training: the whole photo, centred on grey.
preprocess_parameters:
  read_mode: opencv
  transformers:
    - PadResize: {target_size: [640, 640], pad_value: 114}
    - HWC2CHW
    - BGR2RGB

calibration_parameters:
  cal_data_dir: photos
  preprocess_on: true

quantization_parameters:
  min_agreement: 95  # the fastest model that keeps 95% of the float model's boxes; else exit 3
