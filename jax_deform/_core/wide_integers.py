"""Refuses 64-bit integers that JAX would silently cut to their low 32 bits."""

from typing import Any

import jax
import numpy as np


def check_integers_fit(name: str, value: Any) -> None:
    """`value` is an argument as the user gave it: an array of any library, a number, or lists of those."""
    if isinstance(value, jax.Array):
        return
    if isinstance(value, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        for item in value:
            check_integers_fit(name, item)
        return
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):  # Converting it for JAX fails too, with the error that names the argument.
        return
    kept_as = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else array.dtype
    if kept_as == array.dtype or array.size == 0:
        return
    limits = np.iinfo(kept_as)
    for extreme in (int(array.max()), int(array.min())):
        if not limits.min <= extreme <= limits.max:
            raise ValueError(
                f"{name} holds {extreme:,}, but without x64 JAX keeps it as {kept_as}, which holds {limits.min:,} to"
                f' {limits.max:,}: call jax.config.update("jax_enable_x64", True) first, or pass floats if they may be'
                " rounded"
            )
