"""For each of our patches, models without any operator of ours that jax2onnx refuses or gets wrong without it."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import lax
from jax2onnx.converter.ir_constants import ConstantFolder

from support.onnx_export import Exported, normal

IMAGE, PADS = normal(2, 16, 15, 2), ((1, 1), (1, 1))


def nnx_conv(x=IMAGE, axes=(), **options):
    return nnx.Conv(2, 3, (2, 3), **options, rngs=nnx.Rngs(0)), [x], axes


def in_linen(module, x):
    return partial(module.apply, module.init(jax.random.key(0), x)), [x], ()


def lax_conv(x, padding, axes=()):
    space = "DHW"[5 - x.ndim :]
    layout, kernel = (f"N{space}C", f"{space}IO", f"N{space}C"), normal(*[3] * len(space), 2, 3)
    return lambda x: lax.conv_general_dilated(x, kernel, [2] * len(space), padding, None, None, layout), [x], axes


def with_size(size, axes):
    return lambda x: x + jnp.array(size(x.shape[1]), np.float32), [IMAGE], [axes]


def as_rows(x, y):
    return x.reshape(-1, 1) + lax.reshape(y, (x.size, 2), (1, 0, 2))


def pooled_plus_height(module, name, x):
    """The function is looked up late, because jax2onnx replaces it only while it traces."""
    pooled = getattr(module, name)(x, window_shape=(2, 2), strides=(2, 2), padding="SAME")
    return pooled + jnp.array(x.shape[1], np.float32)


def with_wide_strides(module, name, axes=(), **options):
    return lambda x: getattr(module, name)(x, (2, 3), (4, 8), "SAME", **options), [IMAGE], axes


def lax_pool(identity, reduce, axes=()):
    return lambda x: lax.reduce_window(x, identity, reduce, (1, 3, 2, 1), (1, 2, 2, 1), "SAME"), [IMAGE], axes


def register_constant(folder):
    folder.register_const(SimpleNamespace(), np.ones(1))


def evaluate_literal(folder):
    program = SimpleNamespace(eqns=[], literal=SimpleNamespace(val=np.ones(1)))
    folder.install_producers(program)
    folder.try_evaluate(program.literal)


def after_freed_constants(record_and_free):
    """A model meets a freed address only by chance, so this asks jax2onnx's record of constants directly."""
    folder = ConstantFolder()
    for _ in range(100):
        record_and_free(folder)
        assert all(folder.try_evaluate(variable) is None for variable in (SimpleNamespace(), SimpleNamespace()))
    return lambda x: x[:, np.array([2, 0])], [IMAGE], ()


# Named "patch/case". Each gives a function, its arguments, and their dynamic axes.
CASES = {
    "flax_conv/lower": lambda: nnx_conv(padding="SAME_LOWER"),
    "flax_conv/negative": lambda: in_linen(linen.Conv(3, (2, 3), padding=((-1, 0), (0, -1))), IMAGE),
    "flax_conv/dilated": lambda: nnx_conv(axes=["b, h, w"], kernel_dilation=2),
    "flax_conv/wide-strides": lambda: nnx_conv(strides=(4, 8)),
    "lax_conv/volume": lambda: lax_conv(normal(1, 4, 5, 6, 2), "SAME"),
    "lax_conv/negative": lambda: lax_conv(IMAGE, ((-1, 0), (0, -1))),
    "lax_conv/dynamic": lambda: lax_conv(IMAGE, "SAME", ["b, h, w"]),
    "flax_pool/padding": lambda: (
        lambda x: nnx.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=PADS),
        [IMAGE - 9],
        (),
    ),
    "flax_pool/lower": lambda: (
        lambda x: linen.max_pool(x, window_shape=(2, 2), padding="SAME_LOWER"),
        [IMAGE],
        (),
    ),
    "flax_pool/dynamic": lambda: (partial(pooled_plus_height, nnx, "max_pool"), [IMAGE - 9], ["b, h, w"]),
    "flax_pool/mean": lambda: (partial(pooled_plus_height, nnx, "avg_pool"), [normal(2, 16, 14, 2)], ["b, h, w"]),
    "flax_pool/minimum": lambda: (partial(pooled_plus_height, linen.pooling, "min_pool"), [IMAGE], ["b, h, w"]),
    "flax_pool/wide-mean": lambda: with_wide_strides(linen, "avg_pool", count_include_pad=False),
    "flax_pool/wide-minimum": lambda: with_wide_strides(linen.pooling, "min_pool", ["b, h, w"]),
    "lax_pool/maximum": lambda: lax_pool(-np.inf, lax.max),
    "lax_pool/minimum": lambda: lax_pool(np.inf, lax.min, ["b, h, w"]),
    "lax_pool/sum": lambda: lax_pool(0.0, lax.add, ["b, h, w"]),
    "size_arithmetic/division": lambda: with_size(lambda h: -h // 3, "b, h"),
    "size_arithmetic/shifted": lambda: with_size(lambda h: 2 * h, "b, h + 8"),
    "reshape_pairs/exchanged": lambda: (
        lambda x: x.reshape(x.size).reshape(x.shape[::-1]),
        [normal(3, 4)],
        ["h, w"],
    ),
    "reshape/batch": lambda: (lambda x: x.reshape(x.shape[0], 16, 5, 6), [IMAGE], ["b"]),
    "dense/empty": lambda: (nnx.Linear(2, 3, rngs=nnx.Rngs(0)), [normal(2, 0, 2)], ["b, q"]),
    "reshape/rows": lambda: (as_rows, [normal(3, 4), normal(3, 4, 2)], ["b, q"] * 2),
    "broadcast/mapped": lambda: (
        jax.vmap(lambda x: jnp.concatenate([x, jnp.arange(3.0)[:, None] + np.ones((3, 2), np.float32)], 1)),
        [normal(2, 3, 4)],
        ["b"],
    ),
    "stale_constants/registered": lambda: after_freed_constants(register_constant),
    "stale_constants/literal": lambda: after_freed_constants(evaluate_literal),
    "symbolic_shapes/clamp": lambda: (lambda x: lax.clamp(-1.0, x, 0.5), [IMAGE], ["b"]),
    "symbolic_shapes/remainder": lambda: (lambda x: lax.rem(x, np.int32(3)), [np.int32(9 * IMAGE)], ["b"]),
    "clamped_indices/points": lambda: (lambda x, i: x[i, i], [normal(4, 5), np.int32([-9, -1, 0, 4, 7])], ["h", "q"]),
    "saturating_cast/far": lambda: (
        lambda x: lax.convert_element_type(x, np.int32),
        [np.float32([-3e38, -2.5, 2**31 - 128, 2**31, 1e19, np.nan])],
        (),
    ),
    "where/bool": lambda: (lambda x: jnp.where(x > 0, x > 1, x < -1), [IMAGE], ()),
    "where/int16": lambda: (lambda x: jnp.where(x > 0, x, np.int16(-300)), [np.int16(999 * IMAGE)], ()),
    "where/select": lambda: (lambda x, y: lax.select(x > 0, y, y + y), [IMAGE, np.uint16(999 * abs(IMAGE))], ()),
    "mixed_precision/nnx-norm": lambda: (nnx.LayerNorm(15, dtype=jnp.float16, rngs=nnx.Rngs(0)), [IMAGE[..., 0]], ()),
    "mixed_precision/linen-norm": lambda: in_linen(linen.LayerNorm(dtype=jnp.float16), IMAGE[..., 0]),
}


def check(name):
    function, arrays, axes = CASES[name]()
    patch, exported = name.split("/")[0], Exported(function, arrays, axes)
    exported.check(arrays, {"mixed_precision": 1e-2, "saturating_cast": 0}.get(patch, 1e-5))
    if name == "reshape/batch":
        assert [node.op_type for node in exported.model.graph.node] == ["Reshape"]
