"""An FFI call that XLA can partition. `jax.ffi.ffi_call` has no way to attach the sharding rule."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_deform._core.arguments import Ints


def custom_call(
    target: str,
    operands: Sequence[Array | None],
    results: Sequence[ShapeDtypeStruct | None],
    shards: Ints,
    workspace_bytes: int,
    attributes: Mapping[str, Any],
    aliases: Mapping[int, int] | None = None,
) -> list[Array | None]:
    """Calls a handler whose last result is a workspace, with `workspace_bytes` for each shard.

    To the handler, shard axes are more batch axes, and None is an empty uint8 buffer. `aliases` maps an operand's
    index to the index of the result that overwrites the operand.
    """
    absent = ShapeDtypeStruct((*shards, 0), jnp.uint8)
    types = [*(absent if r is None else r for r in results), ShapeDtypeStruct((*shards, workspace_bytes), jnp.uint8)]

    def lower(ctx: Any, *values: Any) -> Any:
        # Shardy reads the rule to decide on shardings; the partitioner then reads `num_batch_dims` to apply them.
        extra = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(shards))})}
        if math.prod(shards) > 1:
            extra["sdy.sharding_rule"] = mlir.ir.Attribute.parse(_sharding_rule(shards, ctx.avals_in, ctx.avals_out))
        rule = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases, extra_attributes=extra)
        return rule(ctx, *values, **attributes)

    arrays = [jnp.zeros_like(absent) if operand is None else operand for operand in operands]
    written = _custom_call_p.bind(*arrays, avals=tuple(ShapedArray(t.shape, t.dtype) for t in types), lower=lower)
    return [None if result is None else array for result, array in zip(results, written, strict=False)]


def _sharding_rule(shards: Ints, operands: Sequence[ShapedArray], results: Sequence[ShapedArray]) -> str:
    """A rule for Shardy, XLA's sharding pass. Like an einsum it names each axis by a factor, and equal factors are
    sharded alike. All buffers share the factors of the shard axes, and every other axis has a factor of its own.
    """
    sizes = list(shards)

    def name(factor: int) -> str:  # Shardy's own numbering.
        return "ijklmnopqrstuvwxyz"[factor] if factor < 18 else f"z_{factor - 17}"

    def factors(aval: ShapedArray) -> str:
        start = len(sizes)
        sizes.extend(aval.shape[len(shards) :])
        return f"[{', '.join(map(name, [*range(len(shards)), *range(start, len(sizes))]))}]"

    mapping = "->".join(f"({', '.join(map(factors, avals))})" for avals in (operands, results))
    table = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return f"#sdy.op_sharding_rule<{mapping} {{{table}}}, custom>"


# Back ends are traced only while lowering, so this primitive needs no transformation rules.
_custom_call_p = Primitive("jax_deform_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, avals, lower: avals)
mlir.register_lowering(_custom_call_p, lambda ctx, *values, avals, lower: lower(ctx, *values))
