"""The static description of one call, and the contract between the transformation rules and a platform's kernels."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jax import Array, ShapeDtypeStruct, lax

from jax_deform._core.arguments import Ints
from jax_deform._core.geometry import Geometry


@dataclasses.dataclass(frozen=True)
class Spec:
    """With a kernel among the operands this is `conv`; without, it is `gather`, which sums each channel's samples.

    One example of each operand, where `out` is `geometry.output_shape`:

        x (pixels, C)   offset (*out, G, K, n)   mask (*out, G, K)   kernel (K, C / feature_groups, O)   bias (O,)
        y and its cotangent (*out, O), with O = C for `gather`

    Mask, kernel and bias are optional. Each axis of `out` may be 1 in offset and mask. x, kernel, bias and the
    cotangent have one dtype; offset and mask each have their own.
    """

    geometry: Geometry
    feature_groups: int = 1
    precision: lax.PrecisionLike = None
    reproducible: bool = False

    def rank(self, name: str) -> int:
        """The rank of one example of an operand, or of the result."""
        n = self.geometry.rank
        return {"x": 2, "offset": n + 3, "mask": n + 2, "kernel": 3, "bias": 1, "y": n + 1, "cotangent": n + 1}[name]


class AdjointSpec(Spec):
    """The ranks of the transposed convolution, whose x and y have each other's shapes."""

    def rank(self, name: str) -> int:
        return super().rank({"x": "y", "y": "x", "cotangent": "x"}.get(name, name))


Arrays = Mapping[str, Array]
Types = Mapping[str, ShapeDtypeStruct]

Kernel = Callable[[Arrays, Types, Ints], Arrays]
"""`kernel(operands, results, shards)` is any JAX function that returns an array for each entry of `results`.

A forward kernel is asked for "y". A backward kernel also gets "cotangent", and is asked for gradients by their
operands' names; it may get no "x" when that gradient alone is wanted. A gradient has its operand's shape, so it is
summed over the axes that broadcast. A result has the dtype asked for, or a wider one.

Every array is `(*shards, *batch, *example)`. Any operand's batch axes may be 1, the cotangent's too. Devices divide
the `shards` axes, which are never broadcast: do not slice, merge or reduce those.
"""


class Kernels(NamedTuple):
    forward: Kernel
    backward: Kernel
