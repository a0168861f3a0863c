"""Lowers `gather` and `conv` to the fused CPU handlers."""

import math
from functools import partial

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_deform._core import extensions
from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.custom_call import custom_call
from jax_deform._core.limits import MAX_IMAGES
from jax_deform._core.slabs import batch_shape
from jax_deform._core.spec import Arrays, Kernels, Spec, Types

try:
    extension = extensions.load("_cpu", "cpu")
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_deform's compiled CPU module is missing, so this is a clone that has not been built for this Python."
        " Run `pip install .` in it, or `pip install -e .` to develop."
    ) from error

_OPERANDS = ("x", "offset", "mask", "kernel", "bias")


def kernels(spec: Spec) -> Kernels:
    return Kernels(partial(_forward, spec), partial(_backward, spec))


def _forward(spec: Spec, operands: Arrays, results: Types, shards: Ints) -> Arrays:
    workspace = _workspace_bytes(spec, operands, results, shards)
    inputs = [operands.get(name) for name in _OPERANDS]
    (y,) = custom_call("jax_deform_cpu_forward", inputs, [results["y"]], shards, workspace, spec.geometry.attributes())
    return {"y": y}


def _backward(spec: Spec, operands: Arrays, results: Types, shards: Ints) -> Arrays:
    every_pixel = batch_shape(spec, operands) + spec.geometry.output_shape

    def summed_in_place(name: str, shape: Ints) -> bool:
        return name in ("kernel", "bias") or (name != "x" and shape[: len(every_pixel)] != every_pixel)

    wide = accumulation_dtype(operands["cotangent"])
    types = {n: ShapeDtypeStruct(r.shape, wide) if summed_in_place(n, r.shape) else r for n, r in results.items()}
    gradients = custom_call(
        "jax_deform_cpu_backward",
        [operands.get(name) for name in (*_OPERANDS, "cotangent")],
        [types.get(name) for name in _OPERANDS],
        shards,
        _workspace_bytes(spec, operands, results, shards),
        spec.geometry.attributes(),
    )
    return dict(zip(_OPERANDS, gradients, strict=True))


def _workspace_bytes(spec: Spec, operands: Arrays, results: Types, shards: Ints) -> int:
    image = operands["x"] if "x" in operands else results["x"]
    batch = batch_shape(spec, operands)
    images = math.prod(batch[len(shards) :])
    images = images if isinstance(images, int) else MAX_IMAGES  # The workspace stops growing long before.
    wide = accumulation_dtype(image)
    dx, unshared_dx_size = results.get("x"), 0
    # A symbolic axis may turn out to be 1, and then nothing is shared along it.
    if dx is not None and all(n == full or not isinstance(full, int) for n, full in zip(dx.shape, batch, strict=False)):
        unshared_dx_size = math.prod(dx.shape[-2:])
    return extension.workspace_bytes(
        backward="cotangent" in operands,
        float64=wide == jnp.float64,
        rank=spec.geometry.rank,
        taps=spec.geometry.taps,
        channels=image.shape[-1],
        groups=operands["offset"].shape[-3],
        features=operands.get("kernel", image).shape[-1],
        feature_groups=spec.feature_groups if "kernel" in operands else 0,
        images=images,
        pixels=images * spec.geometry.output_pixels,
        unshared_dx_size=unshared_dx_size,
        half_dx=dx is not None and dx.dtype != wide,
    )
