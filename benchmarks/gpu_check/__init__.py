"""The stages of scripts/gpu-check.sh, which docs/cuda.md describes."""
