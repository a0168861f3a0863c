"""For each of our mends, models without any operator of ours that jax2onnx alone refuses or gets wrong.

As a program, it prints the names of the cases that jax2onnx alone gets right.
"""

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
    return x.reshape(-1, 1) + jnp.flip(y.reshape(x.shape[0] * x.shape[1], 2), 1)


def pooled_plus_height(module, name, x):
    """The function is looked up late, because jax2onnx replaces it only while it traces."""
    pooled = getattr(module, name)(x, window_shape=(2, 2), strides=(2, 2), padding="SAME")
    return pooled + jnp.array(x.shape[1], np.float32)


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


HALF = IMAGE.astype(np.float16)
# Named "mend/case". Each gives a function, its arguments, and their dynamic axes.
CASES = {
    "flax_conv/lower": lambda: nnx_conv(padding="SAME_LOWER"),
    "flax_conv/negative": lambda: in_linen(linen.Conv(3, (2, 3), padding=((-1, 0), (0, -1))), IMAGE),
    "flax_conv/dilated": lambda: nnx_conv(axes=["b, h, w"], kernel_dilation=2),
    "flax_conv/float16": lambda: nnx_conv(HALF, param_dtype=jnp.float16),
    "lax_conv/volume": lambda: lax_conv(normal(1, 4, 5, 6, 2), "SAME"),
    "lax_conv/negative": lambda: lax_conv(IMAGE, ((-1, 0), (0, -1))),
    "lax_conv/dynamic": lambda: lax_conv(IMAGE, "SAME", ["b, h, w"]),
    "flax_max_pool/padding": lambda: (
        lambda x: nnx.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=PADS),
        [IMAGE - 9],
        (),
    ),
    "flax_max_pool/lower": lambda: (
        lambda x: linen.max_pool(x, window_shape=(2, 2), padding="SAME_LOWER"),
        [IMAGE],
        (),
    ),
    "flax_max_pool/dynamic": lambda: (partial(pooled_plus_height, nnx, "max_pool"), [IMAGE - 9], ["b, h, w"]),
    "pooled_size/mean": lambda: (partial(pooled_plus_height, nnx, "avg_pool"), [normal(2, 16, 14, 2)], ["b, h, w"]),
    "pooled_size/minimum": lambda: (partial(pooled_plus_height, linen.pooling, "min_pool"), [IMAGE], ["b, h, w"]),
    "lax_max_pool/image": lambda: (
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME"),
        [IMAGE],
        (),
    ),
    "size_arithmetic/division": lambda: with_size(lambda h: -h // 3, "b, h"),
    "size_arithmetic/shifted": lambda: with_size(lambda h: 2 * h, "b, h + 8"),
    "reshape_pairs/exchanged": lambda: (
        lambda x: x.reshape(x.size).reshape(x.shape[::-1]),
        [normal(3, 4)],
        ["h, w"],
    ),
    "crop/dynamic": lambda: (lambda x: lax.slice_in_dim(x, 1, x.shape[1] - 2, axis=1), [IMAGE], ["b, h + 3"]),
    "reshape/empty": lambda: (lambda x: x.reshape(x.shape[0], 1, x.shape[1], 2), [normal(3, 0, 2)], ["b, q"]),
    "dense/empty": lambda: (nnx.Linear(2, 3, rngs=nnx.Rngs(0)), [normal(2, 0, 2)], ["b, q"]),
    "elementwise_shapes/rows": lambda: (as_rows, [normal(3, 4), normal(3, 4, 2)], ["b, q"] * 2),
    "broadcast/mapped": lambda: (
        jax.vmap(lambda x: jnp.concatenate([x, jnp.arange(3.0)[:, None] + np.ones((3, 2), np.float32)], 1)),
        [normal(2, 3, 4)],
        ["b"],
    ),
    "stale_constants/registered": lambda: after_freed_constants(register_constant),
    "stale_constants/literal": lambda: after_freed_constants(evaluate_literal),
    "round_halves/away": lambda: (lax.round, [np.float32([-2.5, -0.5, 0.4, 0.5, 1.5, 2.5])], ()),
    "clamp/dynamic": lambda: (lambda x: lax.clamp(-1.0, x, 0.5), [IMAGE], ["b"]),
    "platform_branch/default": lambda: (
        lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
        [IMAGE],
        (),
    ),
    "mixed_precision/nnx-linear": lambda: (nnx.Linear(2, 3, dtype=jnp.float16, rngs=nnx.Rngs(0)), [IMAGE], ()),
    "mixed_precision/nnx-norm": lambda: (nnx.LayerNorm(15, dtype=jnp.float16, rngs=nnx.Rngs(0)), [IMAGE[..., 0]], ()),
    "mixed_precision/linen-dense": lambda: in_linen(linen.Dense(3), HALF),
    "mixed_precision/linen-norm": lambda: in_linen(linen.LayerNorm(dtype=jnp.float16), IMAGE[..., 0]),
}


def check(name):
    function, arrays, axes = CASES[name]()
    in_float16 = "float16" in name or "precision" in name
    Exported(function, arrays, axes).check(arrays, 1e-2 if in_float16 else 1e-5)


def is_right(name):
    try:
        check(name)
    except Exception:
        return False
    return True


if __name__ == "__main__":
    Exported(jnp.sin, [IMAGE]).check([IMAGE])  # So that no case fails only because nothing can be exported.
    print(*filter(is_right, CASES))
