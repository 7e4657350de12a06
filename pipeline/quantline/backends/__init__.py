"""Compiling a model into a deployable folder, and loading one. One file for each compiler."""
