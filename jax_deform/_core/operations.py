"""The three operations that every operator reduces to: `gather`, `conv` and the adjoint of `conv`."""

import functools
import math
from functools import partial
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

from jax_deform._core import platforms, reference, slabs
from jax_deform._core.arguments import Ints, choice, flag, matmul_precision
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import MAX_COLUMN, check_limit
from jax_deform._core.native_op import NativeOp
from jax_deform._core.spec import AdjointSpec, Arrays, Kernel, Kernels, Spec, Types


def run(
    geometry: Geometry,
    operands: dict[str, Array | None],
    *,
    implementation: str | None,
    reproducible: bool,
    feature_groups: int = 1,
    precision: Any = None,
    transposed: bool = False,
) -> Array:
    """Runs `conv`, or `gather` if there is no kernel, on operands laid out as `Spec` says and with equal batch ranks.

    When `transposed`, x has the shape of `conv`'s result, the result has that of its x, and there is no bias.
    """
    arrays = {name: array for name, array in operands.items() if array is not None}
    if implementation is not None:
        implementation = choice("implementation", implementation, ("native", "xla"))
    channels = features = arrays["x"].shape[-1]
    if "kernel" in arrays:
        channels, features = arrays["kernel"].shape[-2] * feature_groups, arrays["kernel"].shape[-1]
        precision = matmul_precision(precision)
    check_limit("the number of taps or points times the channels", geometry.taps * max(channels, features), MAX_COLUMN)
    spec = Spec(geometry, feature_groups, precision, flag("reproducible", reproducible))
    result_shape = (geometry.input_pixels, channels) if transposed else (*geometry.output_shape, features)
    column_bytes = geometry.output_pixels * geometry.taps * channels * accumulation_dtype(arrays["x"]).itemsize
    return native_op(spec, tuple(arrays), result_shape, column_bytes, implementation, transposed)(*arrays.values())


@functools.cache
def native_op(
    spec: Spec,
    names: tuple[str, ...],
    result_shape: Ints,
    column_bytes: int,
    implementation: str | None,
    transposed: bool,
) -> NativeOp:
    """One operation per configuration, so that eager calls compile once."""

    layout = AdjointSpec(spec.geometry) if transposed else spec
    cost = slabs.Cost(per_image=2**spec.geometry.rank * column_bytes)  # The reference holds each corner's samples.

    def kernels(platform: str, batch: Ints) -> Kernels | None:
        if found := platforms.kernels(platform, spec, implementation):
            return _adjoint(spec, found) if transposed else found
        images = math.prod(batch)
        too_large = isinstance(images, int) and images > 1 and images * cost.per_image > slabs.BUDGET_BYTES
        return _reference_in_slabs(op, layout, cost) if too_large else None

    label = "conv_transpose" if transposed else "conv" if "kernel" in names else "gather"
    plain = partial(reference.scatter if transposed else reference.sample, spec)
    op = NativeOp(label, names, tuple(map(layout.rank, names)), result_shape, plain, kernels)
    return op


def _reference_in_slabs(op: NativeOp, layout: Spec, cost: slabs.Cost) -> Kernels:
    """The reference on a few whole images at a time."""

    def forward(operands: Arrays, results: Types, shards: Ints) -> Arrays:
        return {"y": op.batched_reference(*(operands[name] for name in op.names))}

    def backward(operands: Arrays, results: Types, shards: Ints) -> Arrays:
        wanted = {name: operands[name] for name in results}
        _, pullback = jax.vjp(lambda wanted: forward({**operands, **wanted}, results, shards)["y"], wanted)
        return pullback(operands["cotangent"])[0]

    def bounded(kernel: Kernel) -> Kernel:
        return partial(slabs.run_in_slabs, kernel, layout, cost=cost)

    return Kernels(bounded(forward), bounded(backward))


def _adjoint(spec: Spec, conv: Kernels) -> Kernels:
    """The transposed convolution is `conv` with the image and the cotangent exchanged."""

    def without(arrays: Any, name: str) -> dict[str, Any]:
        return {key: value for key, value in arrays.items() if key != name}

    def forward(operands: Arrays, results: Types, shards: Ints) -> Arrays:
        exchanged = without(operands, "x") | {"cotangent": operands["x"]}
        return {"y": conv.backward(exchanged, {"x": results["y"]}, shards)["x"]}

    def backward(operands: Arrays, results: Types, shards: Ints) -> Arrays:
        exchanged = {**operands, "x": operands["cotangent"], "cotangent": operands["x"]}
        others = without(results, "x")
        gradients = dict(conv.backward(exchanged, others, shards)) if others else {}
        if (wanted := results.get("x")) is not None:
            batch = exchanged["x"].shape[: -spec.rank("x")]
            full = ShapeDtypeStruct(batch + wanted.shape[len(batch) :], wanted.dtype)
            y = conv.forward(without(exchanged, "cotangent"), {"y": full}, shards)["y"]
            shared = [axis for axis, size in enumerate(batch) if wanted.shape[axis] != size]
            gradients["x"] = y.sum(shared, keepdims=True) if shared else y
        return gradients

    return Kernels(forward, backward)
