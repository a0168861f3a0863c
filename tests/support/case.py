"""One call of a public operator, and what the oracles say it should give."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

import jax_deform
from support import analytic, loops

PARAMETERS = ("kernel", "bias")  # The arguments without batch axes.
DATA = ("x", "value", "query", *PARAMETERS)  # The arguments that decide the result's dtype.


def subsets(names):
    """All but the empty one."""
    return [subset for size in range(len(names)) for subset in itertools.combinations(names, size + 1)]


def sum_to_shape(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def public_function(operator, implementation, **options):
    """The operator as a function of a dict of arrays. Matrix products are exact unless `options` say otherwise."""
    defaults = {"precision": "highest"} if "conv" in operator else {}
    absent = {"offset": None} if operator == "deform_conv" else {}
    function = getattr(jax_deform, operator)
    return lambda arrays: function(**absent | arrays, **defaults | options, implementation=implementation)


@dataclasses.dataclass(frozen=True)
class Case:
    operator: str
    arrays: dict
    options: dict
    batch_rank: int

    def _first(self, *names):
        return next((name for name in names if name in self.arrays), None)

    @property
    def image(self):
        return self._first("x", "value")

    @property
    def coordinates(self):
        return self._first("offset", "positions", "locations", "flow")

    @property
    def weights(self):
        return self._first("mask", "weights")

    @property
    def batched(self):
        return tuple(name for name in self.arrays if name not in PARAMETERS)

    @property
    def floats(self):
        return tuple(name for name, a in self.arrays.items() if jnp.issubdtype(a.dtype, jnp.floating))

    @property
    def batch_shape(self):
        return np.broadcast_shapes(*(self.arrays[name].shape[: self.batch_rank] for name in self.batched))

    def replace(self, **arrays):
        """With these arrays, less those given as None."""
        return dataclasses.replace(self, arrays={k: a for k, a in (self.arrays | arrays).items() if a is not None})

    def with_options(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def astype(self, dtype, **exceptions):
        with np.errstate(over="ignore"):
            return self.replace(**{k: self.arrays[k].astype(jnp.dtype(exceptions.get(k, dtype))) for k in self.floats})

    def shared(self, name, *axes):
        """With these axes of one array cut to size 1."""
        array = self.arrays[name]
        return self.replace(**{name: array[tuple(slice(1 if i in axes else None) for i in range(array.ndim))]})

    def example(self, index):
        """One element of the batch, without batch axes."""
        batch = self.batch_shape
        arrays = {k: np.broadcast_to(a, batch + a.shape[len(batch) :])[index] for k, a in self._batched_items()}
        return dataclasses.replace(self.replace(**arrays), batch_rank=0)

    def _batched_items(self):
        return [(name, self.arrays[name]) for name in self.batched]

    def function(self, implementation="native"):
        return public_function(self.operator, implementation, **self.options)

    def _each_example(self, oracle):
        wide = self.astype("float64")
        if self.operator == "deform_conv" and "offset" not in self.arrays:  # No offset means zero offsets.
            *window, _, _ = self.arrays["kernel"].shape
            wide = wide.replace(offset=np.zeros((1,) * self.arrays["x"].ndim + (np.prod(window), len(window))))
        options = {k: v for k, v in self.options.items() if k not in ("precision", "reproducible")}
        function = getattr(oracle, self.operator)
        return [function(**wide.example(index).arrays, **options) for index in np.ndindex(self.batch_shape)]

    def _stack(self, arrays):
        return np.reshape(arrays, self.batch_shape + arrays[0].shape)

    def by_loops(self):
        return self._stack(self._each_example(loops))

    @np.errstate(invalid="ignore")
    def analytic(self):
        """The float64 result, and a function from its cotangent to the gradients."""
        results, pullbacks = zip(*self._each_example(analytic), strict=True)

        @np.errstate(invalid="ignore")
        def pullback(cotangent):
            indices = np.ndindex(self.batch_shape)
            parts = [pull(cotangent[i].astype(np.float64)) for i, pull in zip(indices, pullbacks, strict=True)]
            return {
                k: sum_to_shape(self._stack([part[k] for part in parts]), self.arrays[k].shape) for k in self.floats
            }

        return self._stack(results), pullback
