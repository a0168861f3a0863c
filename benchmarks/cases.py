"""What is timed: the deformable layers of published models, with stride 1, "SAME" padding and a mask."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import numpy as np
from flax import nnx
from jax import Array, lax

import jax_deform
from jax_deform._ops.conv import convolve
from jax_deform.nnx import DeformConv2D


def noise(*shape: int) -> np.ndarray:
    """Standard normal values, the same for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    gpu_batch: int
    cpu_batch: int

    def inputs(self, batch: int, spread: float = 2.0) -> list[np.ndarray]:
        """The differentiated arguments. Offsets are `spread` times a normal variable."""
        raise NotImplementedError

    def __call__(self, *inputs: Array, **options: Any) -> Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Conv(Case):
    shape: tuple[int, ...]
    channels: int
    features: int
    offset_groups: int = 1
    feature_groups: int = 1
    size: int = 3

    def inputs(self, batch: int, spread: float = 2.0) -> list[np.ndarray]:
        rng, rank = np.random.default_rng(0), len(self.shape)
        samples = (batch, *self.shape, self.offset_groups, self.size**rank)
        kernel = _normal(rng, *[self.size] * rank, self.channels // self.feature_groups, self.features)
        x, offset = _normal(rng, batch, *self.shape, self.channels), spread * _normal(rng, *samples, rank)
        return [x, offset, rng.random(samples, np.float32), kernel / math.sqrt(kernel[..., 0].size)]

    def __call__(self, *inputs: Array, **options: Any) -> Array:
        x, offset, mask, kernel = inputs
        return jax_deform.deform_conv(x, offset, kernel, mask=mask, feature_group_count=self.feature_groups, **options)

    def plain(self, x: Array, kernel: Array) -> Array:
        axes = "DHW"[-len(self.shape) :]
        layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        return lax.conv_general_dilated(
            x, kernel, (1,) * len(axes), "SAME", dimension_numbers=layout, feature_group_count=self.feature_groups
        )

    def as_predictor(self, x: Array, kernel: Array) -> Array:
        """The plain convolution as a layer runs its predictor."""
        options = {"precision": None, "implementation": "native", "reproducible": False, "accuracy": "offsets"}
        return convolve(x, None, kernel, None, None, (1, "SAME"), 1, **options)

    @property
    def predictor(self) -> Self:
        """The plain convolution that gives this one's offsets and masks."""
        rank = len(self.shape)
        return dataclasses.replace(self, features=self.offset_groups * self.size**rank * (rank + 1), feature_groups=1)

    def layer(self) -> nnx.Module:
        groups: dict[str, Any] = {"offset_groups": self.offset_groups, "feature_group_count": self.feature_groups}
        return DeformConv2D(self.channels, self.features, self.size, use_bias=False, **groups, rngs=nnx.Rngs(0))


@dataclasses.dataclass(frozen=True)
class Panorama(Case):
    layer: Conv

    def inputs(self, batch: int, spread: float = 2.0) -> list[np.ndarray]:
        x, _, _, kernel = self.layer.inputs(batch)
        return [x, kernel]

    def __call__(self, *inputs: Array, **options: Any) -> Array:
        return jax_deform.equi_conv(*inputs, **options)


@dataclasses.dataclass(frozen=True)
class Aggregation(Case):
    layer: ClassVar[Conv] = Conv("", 0, 0, (56, 56), 128, 128, offset_groups=4)

    def inputs(self, batch: int, spread: float = 2.0) -> list[np.ndarray]:
        return self.layer.inputs(batch, spread)[:3]

    def __call__(self, *inputs: Array, **options: Any) -> Array:
        x, offset, weights = inputs
        return jax_deform.deform_aggregate(x, offset, weights, self.layer.size, **options)


@dataclasses.dataclass(frozen=True)
class Attention(Case):
    """Deformable DETR's encoder: every pixel of every level is a query, and samples around its own place."""

    levels: tuple[tuple[int, int], ...] = ((100, 167), (50, 84), (25, 42), (13, 21))
    heads: int = 8
    width: int = 32
    points: int = 4

    def inputs(self, batch: int, spread: float = 2.0) -> list[np.ndarray]:
        rng, sizes = np.random.default_rng(0), np.array(self.levels)[:, ::-1]
        centres = np.concatenate(
            [(np.indices((h, w)).reshape(2, -1).T[:, ::-1] + 0.5) / (w, h) for h, w in self.levels]
        )
        samples = (batch, len(centres), self.heads, len(self.levels), self.points)
        locations = centres[:, None, None, None] + spread * _normal(rng, *samples, 2) / sizes[:, None]
        value = _normal(rng, batch, len(centres), self.heads, self.width)
        return [value, locations.astype(np.float32), rng.random(samples, np.float32) / 8]

    def __call__(self, *inputs: Array, **options: Any) -> Array:
        value, locations, weights = inputs
        return jax_deform.multi_scale_deform_attention(value, self.levels, locations, weights, **options)


LAYERS: tuple[Case, ...] = (
    Conv("resnet-c3", 8, 1, (100, 168), 128, 128),
    Conv("resnet-c4", 8, 1, (50, 84), 256, 256),
    Conv("resnet-c5", 8, 1, (25, 42), 512, 512),
    Conv("centernet", 16, 1, (128, 128), 64, 64),
    Conv("edvr", 32, 2, (64, 64), 64, 64, offset_groups=8),
    Conv("basicvsr++", 8, 1, (64, 64), 128, 64, offset_groups=16),
    Conv("resnext-c4", 4, 1, (50, 84), 512, 512, feature_groups=32),
    Conv("birefnet-7x7", 4, 1, (64, 64), 64, 256, size=7),
)

FAMILY: tuple[Case, ...] = (
    Aggregation("aggregation", 64, 2),
    Attention("attention", 2, 1),
    Conv("depthwise", 8, 1, (56, 56), 256, 256, feature_groups=256),
    Conv("3-d", 2, 1, (32, 32, 32), 32, 32),
    Panorama("equiconv", 8, 1, Conv("", 0, 0, (128, 256), 64, 64)),
)
