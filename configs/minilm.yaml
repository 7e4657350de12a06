# yaml-language-server: $schema=schema.json
# A text encoder with three inputs, from samples/minilm. Run it with:
#   make convert CONFIG=minilm.yaml
# Relative paths start at this file's folder. docs/reference/config.md lists every key.

model_parameters:
  onnx_model: ../samples/minilm/model.onnx
  target: cpu
  working_dir: ../model_output/minilm
  output_model_file_prefix: minilm

# The tokenizer feeds input_ids, attention_mask and token_type_ids. With no input_shape, the
# quantized model keeps its dynamic batch and length.
preprocess_parameters:
  tokenizer: ../samples/minilm/tokenizer.json

# One sentence a line. A .csv, .tsv or .jsonl file works too.
calibration_parameters:
  cal_data_dir: ../samples/minilm/sentences.txt

# Judge by each sentence's nearest neighbours, in which padding plays no part.
evaluation_parameters:
  metric: embedding
