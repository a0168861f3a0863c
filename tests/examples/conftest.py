from layers.harness import highest_precision  # noqa: F401
