"""Running the float and the quantized model on the user's own data, and scoring them."""
