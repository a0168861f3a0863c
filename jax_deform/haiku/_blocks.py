"""The Haiku layers that wrap an operator in plain sublayers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import haiku as hk
import jax
from jax import lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts
from jax_deform._layers import attention, dcn, pooling
from jax_deform._layers.definition import as_image
from jax_deform.haiku._sublayers import runner


class _Block(hk.Module):
    _definition_class: ClassVar[Any]

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(name=arguments["name"])
        self._definition = self._definition_class.from_options(arguments)

    @hk.transparent
    def _apply(self, x: jax.Array, *inputs: Any, precision: Any) -> jax.Array:
        definition = dataclasses.replace(self._definition, precision=precision)
        return definition.apply(runner(definition, x.shape[-1]), x, *inputs)


class _DCN(_Block):
    def __call__(self, x: ArrayLike, *, precision: lax.PrecisionLike = None) -> jax.Array:
        """From `(*batch, H, W, C)` to `(*batch, H, W, features)`."""
        return self._apply(as_image("x", x, 2), precision=precision)


class DCNv3(_DCN):
    """`jax_deform.nnx.DCNv3` for Haiku: `(*batch, H, W, C)` to `(*batch, H, W, features)`."""

    _definition_class = dcn.DCNv3

    def __init__(
        self,
        features: int,
        kernel_size: IntOrInts = 3,
        *,
        groups: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: IntOrInts | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        name: str | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DCNv4(_DCN):
    """`jax_deform.nnx.DCNv4` for Haiku: `(*batch, H, W, C)` to `(*batch, H, W, features)`."""

    _definition_class = dcn.DCNv4

    def __init__(
        self,
        features: int,
        kernel_size: IntOrInts = 3,
        *,
        groups: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: IntOrInts | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        name: str | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class MultiScaleDeformAttention(_Block):
    """`jax_deform.nnx.MultiScaleDeformAttention` for Haiku: queries of `(*batch, Q, C)` to `(*batch, Q, features)`."""

    _definition_class = attention.MultiScaleDeformAttention

    def __init__(
        self,
        features: int = 256,
        *,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        name: str | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())

    def __call__(
        self,
        query: ArrayLike,
        value: ArrayLike,
        reference: ArrayLike,
        spatial_shapes: Sequence[Sequence[int]],
        *,
        mask: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """As in NNX: `value` is `(*batch, sum of H * W, C)` and `reference` is `(*batch, Q, L or 1, 2 or 4)`."""
        query, value = attention.queries_and_values(query, value)
        return self._apply(query, value, reference, spatial_shapes, mask, precision=precision)


class _RegionPooling(_Block):
    def __call__(self, x: ArrayLike, boxes: ArrayLike, *, precision: lax.PrecisionLike = None) -> jax.Array:
        """Pools `x`, `(*batch, H, W, C)`, in `boxes`, `(*batch, R, 4)` as (x1, y1, x2, y2)."""
        return self._apply(as_image("x", x, 2), boxes, precision=precision)


class DeformPSRoIPool(_RegionPooling):
    """`jax_deform.nnx.DeformPSRoIPool` for Haiku: `(*batch, H, W, D * group_size**2)` to `(*batch, R, Ph, Pw, D)`."""

    _definition_class = pooling.DeformPSRoIPool

    def __init__(
        self,
        *,
        output_size: IntOrInts,
        group_size: int,
        spatial_scale: float = 1.0,
        samples_per_bin: int = 4,
        offset_scale: float = 0.1,
        hidden_features: int = 1024,
        modulated: bool = False,
        name: str | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DeformRoIAlign(_RegionPooling):
    """`jax_deform.nnx.DeformRoIAlign` for Haiku: `(*batch, H, W, C)` to `(*batch, R, Ph, Pw, C)`."""

    _definition_class = pooling.DeformRoIAlign

    def __init__(
        self,
        *,
        output_size: IntOrInts,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 2,
        offset_scale: float = 0.1,
        hidden_features: int = 1024,
        modulated: bool = False,
        name: str | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())
