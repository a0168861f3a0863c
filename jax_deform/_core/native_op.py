"""Makes a forward and a backward kernel behave like a JAX operation under every transformation.

Operands are `(*batch, *example)`, and batch axes broadcast all the way down to the kernel. So a shared weight, a
shared offset and an operand that `vmap` does not map are one case: a batch axis of size 1.

    forward (kernel)  --jvp-->  tangent (reference)  --transpose-->  custom_vjp  -->  backward (kernel)

Reverse mode transposes `tangent` without evaluating it, so it runs only the kernels. Forward mode evaluates it, which
a bare `custom_vjp` forbids. Higher derivatives come from the reference, so an operation defined as another's adjoint
needs a `NativeOp` of its own to train on the kernels.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, PartitionSpec, auto_axes, use_abstract_mesh

from jax_deform._core.arguments import Ints
from jax_deform._core.limits import check_batch
from jax_deform._core.shards import automatic_devices, run_in_shards
from jax_deform._core.spec import Kernels


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NativeOp:
    """An operation with one result, in its first operand's dtype. Compiled code is cached by identity."""

    label: str
    names: tuple[str, ...]
    ranks: Ints  # Of one example of each operand; the axes before those are batch axes.
    result_shape: Ints  # Of one example.
    reference: Callable[..., Array]  # Plain JAX on one example, with the operands as keywords.
    kernels: Callable[[str, Ints], Kernels | None]  # By platform and batch shape. None selects the reference.

    def __repr__(self) -> str:
        return self.label

    @partial(jax.jit, static_argnums=0)
    def __call__(self, *operands: Array) -> Array:
        # Inside shard_map, the transpose of this cast is what sums a replicated operand's gradient over devices.
        varying = [jax.typeof(a).manual_axis_type.varying for a in operands]
        everywhere = frozenset().union(*varying)
        cast = [lax.pcast(a, tuple(everywhere - v), to="varying") for a, v in zip(operands, varying, strict=True)]
        return _call(self, (), *cast)

    def batch_shape(self, operands: Sequence[Any]) -> Ints:
        return jnp.broadcast_shapes(*(a.shape[: a.ndim - rank] for a, rank in zip(operands, self.ranks, strict=False)))

    def batched_reference(self, *operands: Array) -> Array:
        batch = self.batch_shape(operands)
        if not batch:
            return self.reference(**dict(zip(self.names, operands, strict=True)))
        axes = [None if a.shape[0] == 1 else 0 for a in operands]
        examples = [a if axis == 0 else a[0] for a, axis in zip(operands, axes, strict=True)]
        if 0 not in axes:
            return self.batched_reference(*examples)[None]
        return jax.vmap(self.batched_reference, axes)(*examples)


# The three primitives in plain JAX. Each takes the operands first; `wanted` numbers those being differentiated.
def _forward(*operands: Array, op: NativeOp, wanted: Ints) -> list[Array]:
    return [op.batched_reference(*operands)]


def _tangent(*args: Array, op: NativeOp, wanted: Ints) -> list[Array]:
    function, primals = _restrict(op.batched_reference, args[: len(op.ranks)], wanted)
    return [jax.jvp(function, primals, args[len(op.ranks) :])[1]]


def _backward(*args: Array, op: NativeOp, wanted: Ints) -> list[Array]:
    function, primals = _restrict(op.batched_reference, args[:-1], wanted)
    return list(jax.vjp(function, *primals)[1](args[-1]))


def _restrict(function: Callable, args: Sequence[Array], wanted: Ints) -> tuple[Callable, tuple[Array, ...]]:
    """`function` of the wanted arguments alone, and those arguments."""

    def restricted(*values: Array) -> Any:
        return function(*(values[wanted.index(i)] if i in wanted else a for i, a in enumerate(args)))

    return restricted, tuple(args[i] for i in wanted)


def _result_type(*avals: ShapedArray, op: NativeOp, wanted: Ints) -> list[ShapedArray]:
    """On an explicit mesh, each batch axis is sharded as it is in the operands."""
    batch = op.batch_shape(avals)
    check_batch(batch, {name: a.shape for name, a in zip(op.names, avals, strict=False)})
    spec = [next(filter(None, (a.sharding.spec[axis] for a in avals)), None) for axis in range(len(batch))]
    sharding = max((a.sharding for a in avals), key=lambda s: s.mesh.size).update(spec=PartitionSpec(*spec))
    return [avals[0].update(shape=batch + op.result_shape, weak_type=False, sharding=sharding)]


def _call(op: NativeOp, wanted: Ints, *operands: Array) -> Array:
    return _forward_p.bind(*operands, op=op, wanted=())[0]


def _native_gradients(op: NativeOp, wanted: Ints, operands: Sequence[Array], cotangent: Array) -> tuple:
    gradients = dict(zip(wanted, _backward_p.bind(*operands, cotangent, op=op, wanted=wanted), strict=True))
    return tuple(gradients.get(i) for i in range(len(operands)))


# The first rule calls `_call`, not `_call_with_vjp`: jax.hessian differentiates that rule in forward mode.
_call_with_vjp = jax.custom_vjp(_call, nondiff_argnums=(0, 1))
_call_with_vjp.defvjp(lambda op, wanted, *operands: (_call(op, wanted, *operands), operands), _native_gradients)


def _moving(tangents: Sequence) -> dict[int, Array]:
    return {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}


def _forward_jvp(operands: Sequence[Array], tangents: Sequence, *, op: NativeOp, wanted: Ints) -> tuple:
    moving = _moving(tangents)
    return [_call(op, (), *operands)], _tangent_p.bind(*operands, *moving.values(), op=op, wanted=tuple(moving))


def _tangent_transpose(cotangents: Sequence, *args: Any, op: NativeOp, wanted: Ints) -> list[Array | None]:
    # This repeats the forward call, but nothing reads the result, and the jit on `__call__` removes it.
    _, pullback = jax.vjp(partial(_call_with_vjp, op, wanted), *args[: len(op.ranks)])
    gradients = pullback(ad.instantiate_zeros(cotangents[0]))
    return [None] * len(op.ranks) + [gradients[i] for i in wanted]


def _reference_jvp(primitive: Primitive, plain: Callable, args: Sequence, tangents: Sequence, **params: Any) -> tuple:
    moving = _moving(tangents)
    results = primitive.bind(*args, **params)
    function: Callable = partial(plain, **params)
    shardings = [jax.typeof(result).sharding for result in results]
    if axes := shardings[0].mesh.explicit_axes:  # Spares the reference from annotating its gathers and sums.
        function = auto_axes(function, axes=axes, out_sharding=shardings)
    return results, jax.jvp(*_restrict(function, args, tuple(moving)), tuple(moving.values()))[1]


def _batch(primitive: Primitive, axis: Any, args: Sequence, dims: Sequence, *, op: NativeOp, wanted: Ints) -> tuple:
    """The mapped axis becomes a batch axis. An unmapped operand is copied only to get one derivative per element."""
    mapped = any(dim is not None for dim in dims)
    if mapped:
        full = (axis.size, axis.explicit_mesh_axis)
        sizes = [full if i in wanted or i >= len(op.ranks) else (1, None) for i in range(len(args))]
        args = [batching.bdim_at_front(a, dim, *size) for a, dim, size in zip(args, dims, sizes, strict=True)]
    results = primitive.bind(*args, op=op, wanted=wanted)
    return results, [0 if mapped else None] * len(results)


def _lower(plain: Callable, platform: str | None, ctx: Any, *values: Any, op: NativeOp, wanted: Ints) -> Any:
    function: Callable = partial(plain, op=op, wanted=wanted)
    batch = op.batch_shape(ctx.avals_in)
    if plain is not _tangent and (kernels := op.kernels(platform or _other_platforms(ctx), batch)):
        outputs = [op.names[i] for i in wanted] or ["y"]
        results = {name: ShapeDtypeStruct(a.shape, a.dtype) for name, a in zip(outputs, ctx.avals_out, strict=True)}

        def function(*args: Array) -> list[Array]:
            kernel = kernels.backward if wanted else kernels.forward
            operands = dict(zip((*op.names, "cotangent"), args, strict=False))
            return run_in_shards(kernel, operands, results, batch, automatic_devices(ctx))

    # Types have been checked by now. Without their meshes, kernels and references need no sharding annotations.
    with use_abstract_mesh(AbstractMesh((), ())):
        bare = ctx.replace(avals_in=[ShapedArray(a.shape, a.dtype) for a in ctx.avals_in])
        return mlir.lower_fun(function)(bare, *values)


def _other_platforms(ctx: Any) -> str:
    return ", ".join(name for name in ctx.platforms or ctx.module_context.platforms if name not in _PLATFORMS)


_PLATFORMS = ("cpu", "cuda")


def _define(name: str, plain: Callable, types: Callable) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(types)
    ad.primitive_jvps[primitive] = partial(_reference_jvp, primitive, plain)
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    for platform in (None, *_PLATFORMS):
        mlir.register_lowering(primitive, partial(_lower, plain, platform), platform=platform)
    return primitive


_forward_p = _define("jax_deform_forward", _forward, _result_type)
_tangent_p = _define("jax_deform_tangent", _tangent, _result_type)
_backward_p = _define("jax_deform_backward", _backward, lambda *avals, op, wanted: [avals[i] for i in wanted])
ad.primitive_jvps[_forward_p] = _forward_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
