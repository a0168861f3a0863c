"""Where each tap of each output pixel lies before it is displaced."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jax_deform._core import interpolation
from jax_deform._core.arguments import IntOrInts, Ints, choice, integer, is_sequence, is_static, per_axis
from jax_deform._core.arrays import constant
from jax_deform._core.limits import MAX_COORDINATE, MAX_LEVELS, MAX_PIXELS, check_column, check_limit

Padding = str | int | Sequence[int | Sequence[int]]
Boundary = str | Sequence[str]
Pads = tuple[tuple[int, int], ...]

BOUNDARIES = ("zeros", "edge", "wrap", "reflect", "symmetric")  # As `Boundary` in csrc/common/geometry.h.
_FOREIGN_BOUNDARIES = {
    "border": "edge",
    "replicate": "edge",
    "nearest": "edge",
    "circular": "wrap",
    "mirror": "reflect",
    "constant": "zeros",
}


def dilated(kernel_size: Ints, dilation: Ints) -> Ints:
    """How many pixels the dilated kernel covers along each axis."""
    return tuple((size - 1) * step + 1 for size, step in zip(kernel_size, dilation, strict=True))


def explicit_padding(padding: Any, rank: int) -> Pads:
    """An int, or per axis an int or a pair, as a (low, high) pair per axis."""
    sides = padding if is_sequence(padding) else [padding] * rank
    if len(sides) != rank or any(is_sequence(side) and len(side) != 2 for side in sides):
        raise ValueError(f"padding must hold an int or a (low, high) pair for each of {rank} axes, got {padding!r}")
    pairs = (side if is_sequence(side) else (side, side) for side in sides)
    return tuple((integer("padding", low, None), integer("padding", high, None)) for low, high in pairs)


def boundaries(boundary: Any, rank: int) -> tuple[str, ...]:
    """One string, or one per axis, as one per axis."""
    names = boundary if is_sequence(boundary) else [boundary] * rank
    if len(names) != rank:
        raise ValueError(f"boundary must be a string or {rank} strings, one per spatial axis, got {boundary!r}")
    return tuple(map(_boundary, names))


def _boundary(name: Any) -> str:
    try:
        return choice("boundary", name, BOUNDARIES)
    except ValueError as error:
        word = str(name).lower()
        if word == "reflection":
            raise ValueError(f"{error}. Use 'reflect' for align_corners=True, and 'symmetric' for False") from None
        if word in _FOREIGN_BOUNDARIES:
            raise ValueError(f"{error}. Here that is called {_FOREIGN_BOUNDARIES[word]!r}") from None
        raise


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Tap k of output pixel q lies at `q * strides - pad_low + k * dilation`.

    The image is its levels' pixels end to end, and each level in turn has `level_taps` of the taps.
    Only attention has more than one level.
    """

    levels: tuple[Ints, ...]
    level_taps: Ints
    output_shape: Ints
    kernel_shape: Ints
    strides: Ints
    pad_low: Ints
    dilation: Ints
    boundary: tuple[str, ...]
    # A sample is the interpolation's derivative of this order along each axis. Tangents are made of such samples.
    derivatives: Ints
    method: str = "linear"  # A key of `interpolation.FILTERS`.
    pad_high: Ints = ()  # Of a moving window. The kernels need only `output_shape`, but XLA's convolution needs this.

    def __post_init__(self) -> None:
        for what, size, limit in self.limits():
            check_limit(what, size, limit)
        check_column(self.taps, 1)

    def limits(self) -> Iterator[tuple[str, int, int]]:
        """Each limited quantity's description, its size, which may be symbolic, and its limit."""
        yield "the number of levels", len(self.levels), MAX_LEVELS
        for size in itertools.chain(*self.levels):
            yield "the longest spatial axis of the input", size, MAX_COORDINATE
        yield "the number of pixels in one input image", self.input_pixels, MAX_PIXELS
        yield "the number of output pixels or queries of one image", self.output_pixels, MAX_PIXELS
        for outputs, stride, pad, taps, dilation in zip(
            self.output_shape, self.strides, self.pad_low, self.kernel_shape, self.dilation, strict=True
        ):
            what = "the distance that strides, padding and kernel_dilation cover along one axis"
            span = (taps - 1) * dilation
            yield what, max_dim(outputs - 1, 0) * stride + max_dim(pad, -pad) + span, MAX_COORDINATE
            yield what, max(span, stride, dilation), MAX_COORDINATE

    @classmethod
    def window(
        cls,
        input_shape: Ints,
        kernel_size: IntOrInts,
        strides: IntOrInts = 1,
        padding: Padding = "SAME",
        kernel_dilation: IntOrInts = 1,
        boundary: Boundary = "zeros",
    ) -> Self:
        """The moving window of a convolution, from the user's arguments."""
        rank = len(input_shape)
        kernel_shape = per_axis("kernel_size", kernel_size, rank)
        strides = per_axis("strides", strides, rank)
        dilation = per_axis("kernel_dilation", kernel_dilation, rank)
        spans = dilated(kernel_shape, dilation)
        if isinstance(padding, str):
            mode = choice("padding", padding, ("SAME", "SAME_LOWER", "VALID"))
            pads = tuple(lax.padtype_to_pads(input_shape, spans, strides, mode))
        else:
            pads = explicit_padding(padding, rank)
        padded = [size + low + high for size, (low, high) in zip(input_shape, pads, strict=True)]
        if any(is_static(size) and size < 0 for size in padded):
            raise ValueError(f"padding {pads} removes more than the whole input of spatial shape {input_shape}")
        output_shape = tuple(max_dim((n - span) // s + 1, 0) for n, span, s in zip(padded, spans, strides, strict=True))
        pad_low, pad_high = zip(*pads, strict=True)
        names, taps = boundaries(boundary, rank), (math.prod(kernel_shape),)
        window = kernel_shape, strides, pad_low, dilation
        return cls((input_shape,), taps, output_shape, *window, names, (0,) * rank, pad_high=pad_high)

    @classmethod
    def points(cls, levels: Sequence[Ints], queries: int, points: Ints, boundary: Boundary = "zeros") -> Self:
        """A window that neither moves nor spreads, so that offsets are positions. Its output is one row.

        `points` has a count for each level.
        """
        rank = len(levels[0])
        ones, zeros = (1,) * (rank - 1), (0,) * rank
        names = boundaries(boundary, rank)
        return cls(tuple(levels), points, (*ones, queries), (*ones, sum(points)), zeros, zeros, zeros, names, zeros)

    @property
    def rank(self) -> int:
        return len(self.output_shape)

    @property
    def filter(self) -> interpolation.Filter:
        return interpolation.FILTERS[self.method]

    @property
    def degree(self) -> int:
        """The degree of the filter's polynomials."""
        return self.filter.support - 1

    @property
    def corners(self) -> int:
        """How many pixels one sample reads."""
        return self.filter.support**self.rank

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def spans(self) -> Ints:
        return dilated(self.kernel_shape, self.dilation)

    @property
    def input_pixels(self) -> int:
        return sum(map(math.prod, self.levels))

    @property
    def output_pixels(self) -> int:
        return math.prod(self.output_shape)

    def undisplaced(self, axis: int, pixel: Array, tap: Array) -> Array:
        """Along one axis, the position of the window's `tap` at the output's `pixel`. All three are int32."""
        return pixel * self.strides[axis] - constant(self.pad_low[axis], jnp.int32) + tap * self.dilation[axis]

    def tap_coordinates(self, axis: int) -> Array:
        """Each tap's undisplaced position along one axis, as int32 that broadcasts to (*output_shape, G, K)."""
        shape = [size if other == axis else 1 for other, size in enumerate(self.output_shape)]
        pixels = lax.broadcasted_iota(jnp.int32, (*shape, 1, 1), axis)
        taps = lax.broadcasted_iota(jnp.int32, self.kernel_shape, axis).reshape(*[1] * self.rank, 1, self.taps)
        return self.undisplaced(axis, pixels, taps)

    def attributes(self) -> dict[str, np.ndarray]:
        """The geometry as the native handlers read it."""
        if not is_static(self.input_pixels, self.output_pixels):
            raise ValueError(
                f"the native kernels need static sizes, but for the batch's, got an input of {self.levels[0]} and an"
                f" output of {self.output_shape}: pass implementation=None to export with these symbolic sizes"
            )
        names = ("levels", "level_taps", "output_shape", "kernel_shape", "strides", "pad_low", "dilation")
        fields = {name: getattr(self, name) for name in names} | {
            "boundary": [BOUNDARIES.index(name) for name in self.boundary],
            "filters": [self.filter.derivative(order).rows for order in self.derivatives],
            "never_negative": [self.filter.derivative(order).never_negative for order in self.derivatives],
            "filter_denominator": self.filter.denominator,
        }
        return {name: np.array(value, np.int64).ravel() for name, value in fields.items()}
