"""Why a quantized model is as accurate and as fast as it is, and what would change that."""
