"""The CUDA lowering: the handlers of `gather` around XLA's matrix products, a slab at a time."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from jax_deform._core import cuda_gather
from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.cuda_products import Products
from jax_deform._core.slabs import Cost, batch_shape, run_in_slabs
from jax_deform._core.spec import Arrays, Kernel, Kernels, Spec, Types


def kernels(spec: Spec) -> Kernels:
    return Kernels(partial(_bounded, partial(_forward, spec), spec), partial(_bounded, partial(_backward, spec), spec))


def _bounded(kernel: Kernel, spec: Spec, operands: Arrays, results: Types, shards: Ints) -> Arrays:
    if 0 in batch_shape(spec, operands, results) + spec.geometry.output_shape:
        return {name: jnp.zeros_like(result) for name, result in results.items()}
    cost = Cost(0) if "y" in results else cuda_gather.gradients_cost(spec, operands, results)
    if "kernel" in operands:
        # The columns and their cotangent may be alive at once.
        count = ("y" in results or "kernel" in results) + any(name in results for name in cuda_gather.SAMPLED)
        products = Products(spec, operands["kernel"], len(shards), spec.geometry.output_shape)
        cost = Cost(cost.per_image, cost.per_pixel + products.bytes_per_pixel(count))
    return run_in_slabs(kernel, spec, operands, results, shards, cost)


def _forward(spec: Spec, operands: Arrays, results: Types, shards: Ints) -> Arrays:
    y = results["y"]
    output_shape = y.shape[-spec.rank("y") : -1]
    if "kernel" not in operands:
        return {"y": cuda_gather.columns(spec, operands, shards, output_shape, summed=True).reshape(y.shape)}
    products = Products(spec, operands["kernel"], len(shards), output_shape)
    value = products.result(cuda_gather.columns(spec, operands, shards, output_shape, products.planes))
    if "bias" in operands:
        value += jnp.expand_dims(operands["bias"], range(-spec.rank("y"), -1)).astype(value.dtype)
    return {"y": value}


def _backward(spec: Spec, operands: Arrays, results: Types, shards: Ints) -> Arrays:
    cotangent = operands["cotangent"]
    if "kernel" not in operands:
        return cuda_gather.gradients(spec, operands, results, shards, jnp.expand_dims(cotangent, (len(shards), -2)))
    output_shape = cotangent.shape[-spec.rank("y") : -1]
    products = Products(spec, operands["kernel"], len(shards), output_shape)
    gradients = {}
    if any(name in results for name in cuda_gather.SAMPLED):
        gradients = cuda_gather.gradients(spec, operands, results, shards, products.columns_cotangent(cotangent))
    if "kernel" in results:
        # Otherwise XLA would be free to gather these columns long before the cotangent exists.
        x, cotangent = lax.optimization_barrier((operands["x"], cotangent))
        columns = cuda_gather.columns(spec, {**operands, "x": x}, shards, output_shape, products.planes)
        gradients["kernel"] = products.kernel_gradient(columns, cotangent)
    if "bias" in results:
        per_image = cotangent.sum(range(-spec.rank("y"), -1), accumulation_dtype(cotangent))
        gradients["bias"] = cuda_gather.sum_to(per_image, results["bias"].shape)
    return gradients
