"""Pins itself to one core after its imports, and prints XLA's threads and a convolution's temporary bytes."""

import json
import os

import jax
from support.processes import pool_threads

import jax_deform
from jax_deform._backends import cpu


def temporary_bytes(cores=None):
    cpu.cores = cores
    jax.clear_caches()
    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(64, 64, 64), (64, 64, 1, 9, 2), (3, 3, 64, 64)])
    return jax.jit(jax_deform.deform_conv).lower(*types).compile().memory_analysis().temp_size_in_bytes


os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
found = {"bytes": temporary_bytes(), "threads": pool_threads()}
found |= {"bytes_for_those_threads": temporary_bytes(found["threads"]), "bytes_for_128": temporary_bytes(128)}
print(json.dumps(found))
