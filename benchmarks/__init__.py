"""Times jax_deform beside its peers. Run `python -m benchmarks --help`."""
