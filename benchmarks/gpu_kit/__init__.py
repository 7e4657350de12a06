"""Builds, with no GPU, a folder that checks and times the CUDA kernels where there is one."""
