"""The `Request`, one module for each stage, and the runner with its cache."""
