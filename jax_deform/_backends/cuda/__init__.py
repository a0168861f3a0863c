"""The CUDA back end: the handlers of `gather` around XLA's matrix products, a slab at a time."""

from functools import partial
from typing import cast

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._backends import extensions, pool_by_points, slabs
from jax_deform._backends.cuda import handlers, missing
from jax_deform._backends.cuda.products import CudaProducts
from jax_deform._backends.slabs import Cost, Slab, SlabGradients
from jax_deform._backends.xla import plain
from jax_deform._core.arrays import accumulation_dtype, sum_to
from jax_deform._core.call import Call, ConvOperands, GatherOperands, Gradients

# Temporary memory for each shard. A loop costs launches and copies, so the layers of common models must fit whole.
# With XLA's own temporaries, the total must stay under 1 GB.
BUDGET_BYTES = 768 * 2**20

makes_custom_calls = True
has_plain_conv_kernels = False
problem: str | None = None
try:
    extensions.load("_cuda", "CUDA")
except ImportError as error:
    problem = missing.explain(error)


def gather(call: Call, operands: GatherOperands, y: ShapeDtypeStruct) -> Array:
    return slabs.forward(_gather, call, operands, y, Cost(), BUDGET_BYTES)


def gather_gradients(
    call: Call, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    cost = handlers.gradients_cost(call, operands, cotangent, wanted)
    return slabs.gradients(_gather_gradients, call, operands, cotangent, wanted, cost, BUDGET_BYTES)


plain_conv, plain_conv_gradients = plain.conv, plain.conv_gradients
pool = partial(pool_by_points.pool, gather)
pool_gradients = partial(pool_by_points.pool_gradients, gather_gradients)


def conv(call: Call, operands: ConvOperands, y: ShapeDtypeStruct) -> Array:
    cost = Cost(per_pixel=CudaProducts(call, operands.kernel).bytes_per_pixel(forward=True))
    return slabs.forward(_conv, call, operands, y, cost, BUDGET_BYTES)


def conv_gradients(
    call: Call, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    per_image, per_pixel = handlers.gradients_cost(call, operands.sampled, cotangent, wanted)
    if wanted.kernel is not None or _any_sampled(wanted):
        per_pixel += CudaProducts(call, operands.kernel).bytes_per_pixel(forward=False)
    return slabs.gradients(_conv_gradients, call, operands, cotangent, wanted, Cost(per_image, per_pixel), BUDGET_BYTES)


def _any_sampled(wanted: Gradients[ShapeDtypeStruct]) -> bool:
    return any(gradient is not None for gradient in (wanted.x, wanted.offset, wanted.mask))


def _gather(call: Call, operands: GatherOperands, y: ShapeDtypeStruct, slab: Slab) -> Array:
    return handlers.columns(call, operands, slab, summed=True).reshape(y.shape)


def _gather_gradients(
    call: Call, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct], slab: Slab
) -> SlabGradients:
    of_sums = jnp.expand_dims(cotangent, (len(call.shards), -2))
    return handlers.gradients(call, operands, of_sums, wanted, slab)[0]


def _conv(call: Call, operands: ConvOperands, y: ShapeDtypeStruct, slab: Slab) -> Array:
    products = CudaProducts(call, operands.kernel)
    value = products.result(handlers.columns(call, operands.sampled, slab, products.planes))
    if operands.bias is None:
        return value
    return value + jnp.expand_dims(operands.bias, range(-1 - call.geometry.rank, -1)).astype(value.dtype)


def _conv_gradients(
    call: Call, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct], slab: Slab
) -> SlabGradients:
    products = CudaProducts(call, operands.kernel)
    gradients: SlabGradients = Gradients()
    columns = None
    # XLA would fuse a slab's slice of the cotangent into the products, and can then fail to tile them.
    cotangent = lax.optimization_barrier(cotangent)
    if _any_sampled(wanted):
        of_columns = products.columns_cotangent(cotangent)
        overwrite = wanted.kernel is not None and handlers.can_overwrite(call, operands.sampled, of_columns)
        gradients, columns = handlers.gradients(call, operands.sampled, of_columns, wanted, slab, overwrite=overwrite)
    if wanted.kernel is not None:
        if columns is None:
            # The columns reuse the memory of their cotangent, so XLA must not gather them until that is freed.
            x, cotangent, gradients = lax.optimization_barrier((operands.x, cotangent, gradients))
            columns = handlers.columns(
                call, operands.sampled._replace(x=x), slab, products.planes, in_backward_pass=True
            )
        elif wanted.x is not None and slab.dx_so_far is None:
            # Rounding dx first frees its float32 sums, whose memory the product's partial sums can then take.
            dx, columns = lax.optimization_barrier(
                (lax.convert_element_type(cast(Array, gradients.x), wanted.x.dtype), columns)
            )
            gradients = gradients._replace(x=dx)
        gradients = gradients._replace(kernel=products.kernel_gradient(columns, cotangent))
    if wanted.bias is not None:
        per_image = cotangent.sum(range(-1 - call.geometry.rank, -1), accumulation_dtype(cotangent))
        gradients = gradients._replace(bias=sum_to(per_image, wanted.bias.shape))
    return gradients
