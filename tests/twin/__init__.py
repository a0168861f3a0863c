"""Runs the CUDA kernels, handlers and lowering on the CPU. docs/maintainers/cuda-kernels.md gives its limits."""
