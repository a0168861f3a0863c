"""The stages of scripts/gpu-check.sh, which docs/maintainers/gpu-check.md describes."""
