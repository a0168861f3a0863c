"""The plain-JAX back end. It runs on any platform, TPUs included, a slab of output pixels at a time."""

import dataclasses
import functools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._backends import pool_by_points, slabs
from jax_deform._backends.products import Products
from jax_deform._backends.slabs import DxSoFar, Slab, SlabGradients
from jax_deform._backends.xla import crowds, indexing, plain
from jax_deform._backends.xla.samples import Samples, stacked_corners
from jax_deform._core.arguments import is_static
from jax_deform._core.arrays import accumulation_dtype, sum_to
from jax_deform._core.call import Call, ConvOperands, GatherOperands, Gradients
from jax_deform._core.regions import PoolOperands

_Operands = TypeVar("_Operands", GatherOperands, ConvOperands)


@dataclasses.dataclass(frozen=True)
class PlainJax:
    # The temporary memory of one slab in each pass, for each shard.
    forward_bytes: int
    backward_bytes: int
    on_cpu: bool

    makes_custom_calls = False
    has_plain_conv_kernels = False
    problem = None

    def gather(self, call: Call, operands: GatherOperands, y: ShapeDtypeStruct) -> Array:
        if self.on_cpu and call.geometry.taps * stacked_corners(call.geometry) == 1:
            # A warp stores only its positions, which are twice the size of its offsets, so a loop would only slow it.
            return slabs.forward(self._gather_slab, call, operands, y, slabs.Cost(), self.forward_bytes)
        return slabs.forward(self._gather_slab, call, operands, y, *self._cost_and_budget(call, operands, forward=True))

    def conv(self, call: Call, operands: ConvOperands, y: ShapeDtypeStruct) -> Array:
        return slabs.forward(self._conv_slab, call, operands, y, *self._cost_and_budget(call, operands, forward=True))

    def gather_gradients(
        self, call: Call, operands: _Operands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        geometry, batch, dx = call.geometry, call.batch_shape(operands, cotangent), wanted.x
        cost, budget = self._cost_and_budget(call, operands, forward=False)

        def run(wanted: Gradients[ShapeDtypeStruct], directory: Array | None = None) -> Gradients[Array]:
            found = slabs.gradients(self._slab_gradients, call, operands, cotangent, wanted, cost, budget, directory)
            return jax.tree.map(lambda gradient, goal: gradient.astype(goal.dtype), found, wanted)

        if dx is None or 0 in batch or (spares := crowds.Spares.poll(call, operands.offset, batch, dx)) is None:
            return run(wanted)

        def with_spares(dx: ShapeDtypeStruct) -> Gradients[Array]:
            longer = (*dx.shape[:-2], spares.pixels + spares.count, dx.shape[-1])
            found = run(wanted._replace(x=ShapeDtypeStruct(longer, accumulation_dtype(dx))), spares.directory())
            assert found.x is not None
            return found._replace(x=spares.added_to_owners(found.x).astype(dx.dtype))

        # Spare pixels cost a few passes over the whole image. A few samples in a large image would not repay those, so
        # such a call looks for a crowd first. One crowd gives the whole batch its spares, on every device.
        terms = math.prod(batch) * geometry.output_pixels * geometry.taps * geometry.corners
        pixels = math.prod(dx.shape[:-1])
        if is_static(terms, pixels) and terms < pixels:
            return lax.cond(spares.any_crowd(), functools.partial(with_spares, dx), functools.partial(run, wanted))
        return with_spares(dx)

    conv_gradients = gather_gradients
    plain_conv, plain_conv_gradients = staticmethod(plain.conv), staticmethod(plain.conv_gradients)

    def pool(self, call: Call, operands: PoolOperands, y: ShapeDtypeStruct) -> Array:
        return pool_by_points.pool(self.gather, call, operands, y)

    def pool_gradients(
        self, call: Call, operands: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return pool_by_points.pool_gradients(self.gather_gradients, call, operands, cotangent, wanted)

    def _cost_and_budget(self, call: Call, operands: _Operands, *, forward: bool) -> tuple[slabs.Cost, int]:
        geometry, itemsize = call.geometry, accumulation_dtype(operands.x).itemsize
        channels, groups = operands.x.shape[-1], operands.offset.shape[-3]
        budget = self.forward_bytes if forward else self.backward_bytes
        # A forward pass on the CPU sums the listed corners as it reads them. Any other pass may store every corner.
        stored_corners = stacked_corners(geometry) if forward and self.on_cpu else geometry.corners
        per_pixel = geometry.taps * (stored_corners * (channels + groups) + 2 * geometry.rank * groups)
        if isinstance(operands, ConvOperands):
            per_pixel += operands.kernel.shape[-1]
            # Each slab goes through the whole kernel, so a slab's columns should be no smaller than the kernel.
            budget = max(budget, stored_corners * math.prod(operands.kernel.shape[-3:]) * itemsize)
        images = math.prod(call.batch_shape(operands)[len(call.shards) :])
        if is_static(images, geometry.input_pixels, channels) and images > 1:
            # A slab then has a copy of its image and of the image's gradient, which must not crowd out its samples.
            budget += 2 * geometry.input_pixels * channels * itemsize
        return slabs.Cost(per_pixel=per_pixel * itemsize), budget

    def _sum(self, array: Array, axis: int) -> Array:
        """On the CPU, adding the two halves until one element is left is several times faster than XLA's own sum."""
        if not (self.on_cpu and is_static(array.shape[axis])):
            return array.sum(axis)
        part, odd_ones = functools.partial(lax.slice_in_dim, axis=axis % array.ndim), []
        while (size := array.shape[axis]) > 1:
            odd_ones += [part(array, size - 1, size)] * (size % 2)
            array = part(array, 0, size // 2) + part(array, size // 2, size - size % 2)
        return functools.reduce(jnp.add, odd_ones, array).squeeze(axis)

    def _gather_slab(self, call: Call, operands: GatherOperands, y: ShapeDtypeStruct, slab: Slab) -> Array:
        samples = Samples(call, operands, slab.origin, self._sum)
        return self._sum(samples.masked(samples.interpolated()), -3).reshape(y.shape)

    def _conv_slab(self, call: Call, operands: ConvOperands, y: ShapeDtypeStruct, slab: Slab) -> Array:
        products = Products(call, operands.kernel, self._sum)
        columns = _columns(Samples(call, operands.sampled, slab.origin, self._sum), products)
        one_matrix = call.feature_groups == 1 and all(size == 1 for size in operands.kernel.shape[:-3])
        if self.on_cpu and one_matrix and operands.kernel.dtype == jnp.float32:
            # Zero offsets then give the very bits of the plain convolution.
            value = plain.of_columns(call, columns.squeeze(len(call.shards)), operands.kernel)
        else:
            value = products.result(columns)
        if operands.bias is not None:
            value += jnp.expand_dims(operands.bias, range(-1 - call.geometry.rank, -1)).astype(value.dtype)
        return value

    def _slab_gradients(
        self, call: Call, operands: _Operands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct], slab: Slab
    ) -> SlabGradients:
        samples = Samples(call, GatherOperands(*operands[:3]), slab.origin, self._sum)
        found: dict[str, Array] = {}
        if isinstance(operands, ConvOperands):
            products = Products(call, operands.kernel, self._sum)
            if wanted.kernel is not None:
                found["kernel"] = products.kernel_gradient(_columns(samples, products), cotangent)
            if wanted.bias is not None:
                found["bias"] = cotangent.sum(range(-1 - call.geometry.rank, -1), samples.dtype)
            of_samples = products.columns_cotangent(cotangent).squeeze(len(call.shards))
        else:
            of_samples = cotangent[..., None, :]
        groups = operands.offset.shape[-3]
        of_samples = of_samples.astype(samples.dtype).reshape(*of_samples.shape[:-1], groups, -1)
        if wanted.offset is not None or wanted.mask is not None:
            found["offset"], found["mask"] = samples.coordinate_gradients(of_samples)
        summed = {name: sum_to(found[name], getattr(wanted, name).shape) for name in wanted.names if name != "x"}
        if wanted.x is None:
            return Gradients(**summed)
        pixels, terms = samples.image_terms(of_samples)
        if slab.beside_x is not None:
            pixels = crowds.redirected(slab.beside_x, jnp.broadcast_to(pixels, terms.shape[:-1]), slab.origin)
        dx = jnp.zeros(wanted.x.shape, samples.dtype) if slab.dx_so_far is None else slab.dx_so_far.value
        dx = indexing.added(dx.reshape(*dx.shape[:-1], groups, dx.shape[-1] // groups), pixels, terms).reshape(dx.shape)
        return Gradients(dx if slab.dx_so_far is None else DxSoFar(dx), **summed)


def _columns(samples: Samples, products: Products) -> Array:
    """The masked samples, laid out as `products` takes them."""
    columns = samples.masked(samples.interpolated()).astype(products.kernel.dtype)
    if not products.depthwise:
        # A product may transpose the columns, and XLA would then sample the pixels in that far slower order.
        columns = lax.optimization_barrier(columns)
    return jnp.expand_dims(lax.collapse(columns, columns.ndim - 2), len(products.call.shards))


# A CPU is fastest on slabs that fit its cache. An accelerator needs large slabs to keep busy.
FOR_CPU = PlainJax(forward_bytes=24 * 2**20, backward_bytes=8 * 2**20, on_cpu=True)
FOR_ACCELERATORS = PlainJax(forward_bytes=128 * 2**20, backward_bytes=128 * 2**20, on_cpu=False)
