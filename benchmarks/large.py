"""The memory that XLA plans for the plain-JAX path on real image sizes, and the time to compile. Nothing runs."""

import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_deform
from jax_deform import compat

_LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))  # Deformable DETR's feature pyramid.
_PIXELS = sum(map(math.prod, _LEVELS))


class Plan(NamedTuple):
    """Of forward+backward."""

    own_bytes: int  # The inputs and the result.
    temporary_bytes: int
    compile_seconds: float


def _compile_here(function: Callable, *arguments: Any) -> jax.stages.Compiled:
    return jax.jit(function).lower(*arguments).compile()


@dataclasses.dataclass(frozen=True)
class Large:
    name: str
    subject: str
    function: Callable[..., jax.Array]
    shapes: tuple[tuple[int, ...], ...]  # Of the float32 inputs, each of which gets its gradient.

    def plan(self, compiler: Callable[..., jax.stages.Compiled] = _compile_here) -> Plan:
        function = partial(self.function, implementation="xla")

        def passes(inputs: list[jax.Array], cotangent: jax.Array) -> tuple:
            y, pullback = jax.vjp(function, *inputs)
            return y, pullback(cotangent)

        inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes]
        start = time.perf_counter()
        result = jax.eval_shape(function, *inputs)
        memory: Any = compiler(passes, inputs, result).memory_analysis()
        own_bytes = 4 * sum(map(math.prod, (*self.shapes, result.shape)))
        return Plan(own_bytes, memory.temp_size_in_bytes, time.perf_counter() - start)


def _masked_conv(x: jax.Array, offset: jax.Array, mask: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
    return jax_deform.deform_conv(x, offset, kernel, mask=mask, **options)


def _attention(value: jax.Array, locations: jax.Array, weights: jax.Array, **options: Any) -> jax.Array:
    return jax_deform.multi_scale_deform_attention(value, _LEVELS, locations, weights, **options)


def _conv(name: str, size: tuple[int, ...], channels: int) -> Large:
    window, taps = (3,) * len(size), (1, *size, 1, 3 ** len(size))
    subject = f"A {'×'.join(map(str, window))} convolution of {'×'.join(map(str, (*size, channels)))}"
    shapes = (1, *size, channels), (*taps, len(size)), taps, (*window, channels, channels)
    return Large(name, subject, _masked_conv, shapes)


LARGE: tuple[Large, ...] = (
    _conv("large-frame", (1080, 1920), 64),
    _conv("large-volume", (96, 96, 96), 32),
    Large(
        "large-attention",
        "Attention, in a batch of 2",
        _attention,
        ((2, _PIXELS, 8, 32), (2, _PIXELS, 8, 4, 4, 2), (2, _PIXELS, 8, 4, 4)),
    ),
    Large(
        "large-correlation",
        "`deform_correlate`, 81 points a pixel on 55×128×256",
        jax_deform.deform_correlate,
        ((1, 55, 128, 256), (1, 55 * 128, 1, 81, 2), (1, 55 * 128, 256)),
    ),
    Large(
        "large-roi-align",
        "`compat.roi_align`, 8,192 boxes on 16×256×200×304",
        partial(compat.roi_align, output_size=7),
        ((16, 256, 200, 304), (8192, 5)),
    ),
    Large(
        "large-psroi",
        "PS-RoI pooling, 81 classes, 2,000 boxes",
        partial(jax_deform.deform_psroi_pool, output_size=7, group_size=7),
        ((1, 38, 63, 81 * 49), (1, 2000, 4), (1, 2000, 7, 7, 81, 2)),
    ),
    Large(
        "large-warp",
        "A cubic `warp` of 160×160×160×1",
        partial(jax_deform.warp, method="cubic"),
        ((1, 160, 160, 160, 1), (1, 160, 160, 160, 3)),
    ),
    Large("large-splat", "`splat`, 1080×1920×64", jax_deform.splat, ((1, 1080, 1920, 64), (1, 1080, 1920, 2))),
)
