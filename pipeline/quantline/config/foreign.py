"""Keys of the Horizon format that are recognized but not acted on."""

ALIASES = {"layout": "input_layout_train"}
SECTIONS = ("compiler_parameters", "evaluation_parameters", "custom_op")

# These steer the vendor's compiler, so ignoring them cannot change the quantized model.
NO_EFFECT = frozenset(
    {
        "advice",
        "balance_factor",
        "cache_mode",
        "cache_path",
        "compile_mode",
        "core_num",
        "debug",
        "extra_params",
        "input_source",
        "jobs",
        "max_l2m_size",
        "max_time_per_fc",
        "optimize_level",
    }
)

# Ignoring one of these would give a model other than the one asked for.
_REMOVE = "Remove the key to convert without it."
UNSUPPORTED = {
    "caffe_model": "Export the model to ONNX and set onnx_model.",
    "prototxt": "Export the model to ONNX and set onnx_model.",
    "run_on_cpu": "List the nodes that must stay float under exclude.",
    **dict.fromkeys(
        (
            "cal_data_normalized",
            "debug_mode",
            "input_batch",
            "input_space_and_range",
            "layer_out_dump",
            "log_level",
            "march",
            "node_info",
            "optimization",
            "output_nodes",
            "per_channel",
            "quant_config",
            "remove_node_name",
            "remove_node_type",
            "run_on_bpu",
            "separate_batch",
        ),
        _REMOVE,
    ),
}
