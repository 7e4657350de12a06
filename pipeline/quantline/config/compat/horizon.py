"""Keys of the Horizon format that are renamed, ignored or refused."""

ALIASES = {"layout": "input_layout_train"}
SECTIONS = ("custom_op",)

# These steer the vendor's compiler, so ignoring them cannot change the quantized model.
COMPILER_KEYS = (
    *("advice", "balance_factor", "cache_mode", "cache_path", "compile_mode", "core_num", "debug"),
    *("extra_params", "input_source", "jobs", "max_l2m_size", "max_time_per_fc", "optimize_level"),
)
NO_EFFECT = frozenset({*COMPILER_KEYS, "custom_op_dir", "custom_op_method"})

# Ignoring one of these would give a model other than the one asked for.
_EXPORT = "Export the model to ONNX and set onnx_model."
_PLUGINS = "Give a library for onnxruntime as custom_op_library, and remove this key."
UNSUPPORTED = {
    "caffe_model": _EXPORT,
    "prototxt": _EXPORT,
    "separate_batch": "The written model takes a batch as one tensor. Set it to false.",
    "op_register_files": _PLUGINS,
}
