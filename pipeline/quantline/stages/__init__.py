"""The staged runner, and one module for each stage."""
