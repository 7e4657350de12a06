"""Float formats other than float32: rewriting a graph to and from them."""
