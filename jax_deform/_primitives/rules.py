"""Makes an operation behave like one of JAX's own under every transformation.

Batch axes broadcast all the way down to the back end. So a shared weight, a shared offset and an operand that `vmap`
does not map are one case: a batch axis of size 1.

    forward   --jvp-->  forward_tangent   --transpose-->  custom_vjp  -->  backward
    backward  --jvp-->  backward_tangent  --transpose-->  backward_tangent and forward_tangent

`forward` and `backward` are the passes, which a back end runs. The other two primitives are the passes' tangents.
Reverse mode transposes a tangent without evaluating it, so one backward call gives all the gradients. Forward mode,
which a bare `custom_vjp` forbids, evaluates the tangent as the sum of passes that `derivatives` writes for it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, PartitionSpec, use_abstract_mesh
from jax.tree_util import PyTreeDef

from jax_deform._backends import registry
from jax_deform._core.arguments import Ints
from jax_deform._core.call import Gradients, Operands, OperandsT
from jax_deform._core.limits import check_batch
from jax_deform._primitives import derivatives, folding, symbolic_limits
from jax_deform._primitives.operation import Operation
from jax_deform._primitives.shards import automatic_devices, run_in_shards


@partial(jax.jit, static_argnums=0)
def apply(operation: Operation[OperandsT], operands: OperandsT) -> Array:
    # Inside shard_map, the transpose of this cast is what sums a replicated operand's gradient over devices.
    def varying(array: Array) -> frozenset:
        return jax.typeof(array).manual_axis_type.varying

    everywhere = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    cast = jax.tree.map(lambda array: lax.pcast(array, tuple(everywhere - varying(array)), to="varying"), operands)
    return _forward(operation, cast)


class _Inputs(NamedTuple):
    """The inputs of any of the four primitives. A tangent has the type of its primal."""

    operands: Any
    cotangent: Any = None
    tangents: Gradients = Gradients()
    cotangent_tangent: Any = None


@dataclasses.dataclass(frozen=True, repr=False)
class _Pass:
    """A primitive's one parameter."""

    operation: Operation
    structure: PyTreeDef  # Of the primitive's `_Inputs`.
    wanted: tuple[str, ...]  # The operands whose gradients a backward pass gives. Empty for a forward pass.

    def __repr__(self) -> str:
        return " ".join([repr(self.operation), *self.wanted])

    def inputs(self, leaves: Sequence) -> _Inputs:
        return self.structure.unflatten(leaves)

    @property
    def input_names(self) -> list[folding.Name]:
        """For each leaf. An operand and its tangent have one name, and cotangents have none."""
        paths = jax.tree.leaves_with_path(self.inputs(range(self.structure.num_leaves)))
        return [path[1].name if len(path) > 1 else None for path, _ in paths]


def _bind(primitive: Primitive, operation: Operation, inputs: _Inputs, wanted: tuple[str, ...] = ()) -> list[Array]:
    leaves, structure = jax.tree.flatten(inputs)
    return primitive.bind(*leaves, of=_Pass(operation, structure, wanted))


def _leaves(names: Sequence[str], arrays: Any) -> list:
    """The named operands, or gradients, as a primitive's results. Each is one array, unless it is a `Pyramid`."""
    return jax.tree.leaves([getattr(arrays, name) for name in names])


def _named(names: Sequence[str], operands: Operands, leaves: Sequence) -> Gradients:
    """The inverse of `_leaves`."""
    values = jax.tree.unflatten(jax.tree.structure([getattr(operands, name) for name in names]), leaves)
    return Gradients(**dict(zip(names, values, strict=True)))


def _completed(tangents: Gradients, operands: Operands) -> Gradients:
    """With zeros for those maps of a `Pyramid` that have no tangent, if another of its maps has one."""

    def complete(operand: Array, tangent: Array | None) -> Array:
        return jnp.zeros_like(operand) if tangent is None else tangent

    return Gradients(
        **{name: jax.tree.map(complete, getattr(operands, name), getattr(tangents, name)) for name in tangents.names}
    )


def _forward(operation: Operation, operands: Operands) -> Array:
    return _bind(_forward_p, operation, _Inputs(operands))[0]


def _backward(operation: Operation, operands: Operands, cotangent: Array, wanted: tuple[str, ...]) -> Gradients[Array]:
    return _named(wanted, operands, _bind(_backward_p, operation, _Inputs(operands, cotangent), wanted))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_vjp(operation: Operation, wanted: tuple[str, ...], operands: Operands) -> Array:
    return _forward(operation, operands)


def _pull_back(operation: Operation, wanted: tuple[str, ...], operands: Operands, cotangent: Array) -> tuple:
    gradients = _backward(operation, operands, cotangent, wanted)
    arrays: Any = {name: getattr(gradients, name, None) for name in operands._fields}
    return (type(operands)(**arrays),)


# The forward rule calls `_forward` and not `_with_vjp`, because jax.hessian differentiates the rule in forward mode.
_with_vjp.defvjp(lambda operation, wanted, operands: (_forward(operation, operands), operands), _pull_back)


def _expanded(*leaves: Array, of: _Pass) -> list[Array]:
    """A tangent primitive as a sum of forward or backward passes."""
    operands, cotangent, tangents, cotangent_tangent = of.inputs(leaves)
    if not of.wanted:
        return [derivatives.of_result(_forward, of.operation, operands, tangents)]
    return jax.tree.leaves(
        derivatives.of_gradients(_backward, of.operation, operands, cotangent, tangents, cotangent_tangent, of.wanted)
    )


def _expanded_with(leaves: Sequence[Array], of: _Pass, replaced: dict[int, Array]) -> list[Array]:
    return _expanded(*(replaced.get(i, leaf) for i, leaf in enumerate(leaves)), of=of)


def _result_types(*avals: ShapedArray, of: _Pass) -> list[ShapedArray]:
    """On an explicit mesh, each batch axis of the operation's result is sharded as it is in the operands."""
    operands = of.inputs(avals).operands
    if of.wanted:
        return _leaves(of.wanted, operands)
    batch = of.operation.call.batch_shape(operands)
    check_batch(batch, {path[0].name: a.shape for path, a in jax.tree.leaves_with_path(operands)})
    spec = [next(filter(None, (a.sharding.spec[axis] for a in avals)), None) for axis in range(len(batch))]
    sharding = max((a.sharding for a in avals), key=lambda s: s.mesh.size).update(spec=PartitionSpec(*spec))
    x, *_ = jax.tree.leaves(operands.x)
    return [x.update(shape=batch + of.operation.result_shape(operands), weak_type=False, sharding=sharding)]


def _without_zeros(values: Sequence) -> list:
    return [None if isinstance(value, ad.Zero) else value for value in values]


def _pass_jvp(primitive: Primitive, leaves: Sequence[Array], tangents: Sequence, *, of: _Pass) -> tuple:
    moving = of.inputs(_without_zeros(tangents))
    operands, cotangent, *_ = of.inputs(leaves)
    inputs = _Inputs(operands, cotangent, _completed(Gradients.of(moving.operands), operands), moving.cotangent)
    tangent_p = _backward_tangent_p if of.wanted else _forward_tangent_p
    return primitive.bind(*leaves, of=of), _bind(tangent_p, of.operation, inputs, of.wanted)


def _tangent_jvp(primitive: Primitive, leaves: Sequence[Array], tangents: Sequence, *, of: _Pass) -> tuple:
    moving = {i: tangent for i, tangent in enumerate(_without_zeros(tangents)) if tangent is not None}
    of_moving = partial(_expanded_with, leaves, of)
    return primitive.bind(*leaves, of=of), jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _transposed(of: _Pass, at: _Inputs, linear: _Inputs, cotangents: Sequence) -> tuple[Gradients[Array], Array | None]:
    """The transpose of a pass's derivative at `at`, in the operands and the cotangent that are not None in `linear`."""
    names = Gradients.of(linear.operands).names
    if not of.wanted:
        # This repeats the forward call, but nothing reads the result, so the jit on `apply` removes the call.
        _, pullback = jax.vjp(partial(_with_vjp, of.operation, names), at.operands)
        return Gradients.of(pullback(ad.instantiate_zeros(cotangents[0]))[0]), None
    # Second derivatives are symmetric, so the backward pass's derivative is its own transpose.
    direction = _completed(_named(of.wanted, at.operands, _without_zeros(cotangents)), at.operands)
    gradients = _bind(_backward_tangent_p, of.operation, _Inputs(*at[:2], direction), names) if names else []
    if linear.cotangent is None:
        return _named(names, at.operands, gradients), None
    (y,) = _bind(_forward_tangent_p, of.operation, _Inputs(at.operands, tangents=direction))
    return _named(names, at.operands, gradients), y


def _transpose(cotangents: Sequence, *leaves: Any, of: _Pass) -> list[Array | None]:
    """The transpose rule of all four primitives.

    A pass is linear in any one factor (x, mask, kernel or the cotangent), so in that factor it equals its derivative.
    A tangent primitive is linear in one factor too, and also in all its tangents together.
    """
    undefined = [ad.is_undefined_primal(leaf) for leaf in leaves]
    linear = of.inputs([is_linear or None for is_linear in undefined])
    at = of.inputs([ad.zeros_like_aval(a.aval) if zero else a for a, zero in zip(leaves, undefined, strict=True)])
    _check_linear(of, Gradients.of(linear.operands).names, linear.cotangent is not None)
    if jax.tree.leaves((at.tangents, at.cotangent_tangent)):
        if jax.tree.leaves((linear.operands, linear.cotangent)):
            return _transpose_expanded(cotangents, jax.tree.leaves(at), undefined, of)
        linear = _Inputs(linear.tangents, linear.cotangent_tangent)
    gradients, cotangent = _transposed(of, at, linear, cotangents)
    results, of_operands = [], dict(jax.tree.leaves_with_path(gradients))
    for (path, _), is_linear in zip(jax.tree.leaves_with_path(at), undefined, strict=True):
        value = of_operands.get(path[1:]) if len(path) > 1 else cotangent
        results.append(value if is_linear else None)
    return results


def _transpose_expanded(cotangents: Sequence, leaves: Sequence[Array], linear: Sequence[bool], of: _Pass) -> list:
    """A tangent primitive's transpose in a factor. Several of the passes that it expands to may hold the factor."""
    factors = {i: leaf for i, leaf in enumerate(leaves) if linear[i]}
    transposed = jax.linear_transpose(partial(_expanded_with, leaves, of), factors)
    (results,) = transposed([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    return [results.get(i) for i in range(len(leaves))]


def _check_linear(of: _Pass, names: tuple[str, ...], in_cotangent: bool) -> None:
    if {"offset", "grid"} & set(names) or len(set(names) - {"bias"}) + in_cotangent > 1:
        raise ValueError(
            f"{of.operation} is linear in one of x, kernel and the mask or weights at a time, and not in the"
            f" coordinates, so it has no transpose in {' and '.join(names)}"
        )


def _batch(primitive: Primitive, axis: Any, leaves: Sequence, dims: Sequence, *, of: _Pass) -> tuple:
    """The mapped axis becomes a batch axis, or else folds into the channels.

    An unmapped operand is copied only to get one derivative per element, or to keep the shape of its mapped tangent.
    """
    if all(dim is None for dim in dims):
        results = primitive.bind(*leaves, of=of)
        return results, [None] * len(results)
    inputs = list(zip(of.input_names, leaves, dims, strict=True))
    varying = {None, *of.wanted, *(name for name, _, dim in inputs if dim is not None)}
    examples = of.inputs([folding.type_without(leaf, dim) for _, leaf, dim in inputs]).operands
    is_last = any(name == "x" and dim == leaf.ndim - 1 for name, leaf, dim in inputs)
    if operation := folding.folded(of.operation, examples, varying, axis, is_last):
        leaves = [folding.at_back(leaf, dim, axis.size) if name in varying else leaf for name, leaf, dim in inputs]
        results = primitive.bind(*leaves, of=dataclasses.replace(of, operation=operation))
        return results, [result.ndim - 1 for result in results]
    sizes = dict.fromkeys(varying, (axis.size, axis.explicit_mesh_axis))
    leaves = [batching.bdim_at_front(leaf, dim, *sizes.get(name, (1, None))) for name, leaf, dim in inputs]
    results = primitive.bind(*leaves, of=of)
    return results, [0] * len(results)


def _lower_with(function: Callable[..., Sequence[Array]], ctx: Any, *values: Any) -> Any:
    # Types have been checked by now. Dropping their meshes spares the back ends from annotating shardings.
    with use_abstract_mesh(AbstractMesh((), ())):
        bare = ctx.replace(avals_in=[ShapedArray(a.shape, a.dtype) for a in ctx.avals_in])
        return mlir.lower_fun(function)(bare, *values)


def _lower_pass(platform: str | None, ctx: Any, *values: Any, of: _Pass) -> Any:
    others = (name for name in ctx.platforms or ctx.module_context.platforms if name not in registry.NATIVE)
    exporting = ctx.module_context.lowering_parameters.for_export
    backend = registry.choose(platform or ", ".join(others), of.operation.implementation, exporting)
    types = [ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]
    devices = automatic_devices(ctx)

    def on_shards(shards: Ints, leaves: Sequence[Array], types: Sequence[ShapeDtypeStruct]) -> list[Array]:
        operation = dataclasses.replace(of.operation, call=dataclasses.replace(of.operation.call, shards=shards))
        inputs = of.inputs(leaves)
        if not of.wanted:
            return [operation.forward(backend, inputs.operands, types[0])]
        wanted = _named(of.wanted, inputs.operands, types)
        return _leaves(of.wanted, operation.gradients(backend, inputs.operands, inputs.cotangent, wanted))

    def on_batch(leaves: Sequence[Array], types: Sequence[ShapeDtypeStruct]) -> list[Array]:
        batch = of.operation.call.batch_shape(*of.inputs(leaves))
        copies = backend.makes_custom_calls or bool(of.wanted)
        sharing_devices = devices if of.operation.needs_shard_axes(backend) else 1
        return run_in_shards(on_shards, leaves, types, batch, sharing_devices, copies)

    def whole(first: Array, *others: Array) -> list[Array]:
        leaves = [symbolic_limits.checked(of.operation.call.geometry, first), *others]
        inputs = list(zip(of.input_names, leaves, strict=True))
        results = list(zip(_leaves(of.wanted, of.inputs(of.input_names).operands) or [None], types, strict=True))
        return folding.run_unfolded_if_divisible(on_batch, of.operation, inputs, results, devices)

    return _lower_with(whole, ctx, *values)


def _define(name: str, jvp: Callable) -> Primitive:
    primitive = Primitive(f"jax_deform_{name}")
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_result_types)
    ad.primitive_jvps[primitive] = partial(jvp, primitive)
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    return primitive


def _define_pass(name: str) -> Primitive:
    primitive = _define(name, _pass_jvp)
    for platform in (None, *registry.NATIVE):
        mlir.register_lowering(primitive, partial(_lower_pass, platform), platform=platform)
    return primitive


def _define_tangent(name: str) -> Primitive:
    primitive = _define(name, _tangent_jvp)
    mlir.register_lowering(primitive, lambda ctx, *values, of: _lower_with(partial(_expanded, of=of), ctx, *values))
    return primitive


_forward_p, _backward_p = _define_pass("forward"), _define_pass("backward")
_forward_tangent_p, _backward_tangent_p = _define_tangent("forward_tangent"), _define_tangent("backward_tangent")
