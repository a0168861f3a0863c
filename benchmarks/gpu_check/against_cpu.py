"""Small cases that between them launch every compiled form of every CUDA kernel.

csrc/cuda/dispatch.h chooses a form by the dtype, the rank, and whether a thread reads 16 bytes of channels or one
channel. A convolution stores its samples, and an aggregation sums them. `reproducible=True` sorts, and at these widths
the default uses atomics. In a crowded case, all the samples of an image fall in one cell.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_deform
from benchmarks.cases import Conv
from benchmarks.gpu_check.comparison import TOLERANCES, Problem, compare, cuda_kernels, results
from benchmarks.gpu_check.records import Record
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.worker import Cases

BATCH = GROUPS = 2
WIDE_GROUP, NARROW_GROUP = 16, 3  # In channels.
# Each has several blocks of threads, and more samples than CUB sorts in one block.
SHAPES = ((13, 11), (430,), (3, 4, 4))
# Each has over 2^14 samples in an image's group, from which on the kernels look for crowded pixels.
CROWDED_SHAPES = ((45, 41), (5500,), (9, 9, 8))
CROWDED_TOLERANCE = 1e-3  # What the manual promises of a crowded pixel's gradient.


class Form(NamedTuple):
    shape: tuple[int, ...]
    width: int
    dtype: str
    operator: str  # "conv" or "aggregate"
    reproducible: bool

    @property
    def crowded(self) -> bool:
        return self.shape in CROWDED_SHAPES

    @property
    def name(self) -> str:
        words = [self.operator, f"{len(self.shape)}-D", self.dtype, f"width-{self.width}"]
        return " ".join(words + ["crowded"] * self.crowded + ["reproducible"] * self.reproducible)


def _problem(form: Form) -> Problem:
    layer = Conv("", BATCH, BATCH, form.shape, GROUPS * form.width, features=8, offset_groups=GROUPS)
    x, offset, mask, kernel = layer.inputs(BATCH)
    if form.crowded:
        offset = 3.5 - np.asarray(jax_deform.sampling_positions(np.zeros_like(offset), layer.size, layer.shape))
    options: dict[str, Any] = {"implementation": "native", "reproducible": form.reproducible}
    if form.operator == "conv":
        return Problem.of(partial(layer, precision="highest", **options), [x, offset, mask, kernel], form.dtype)
    aggregate = partial(jax_deform.deform_aggregate, kernel_size=layer.size, **options)
    return Problem.of(aggregate, [x, offset, mask], form.dtype)


def _check(form: Form, rehearsal: bool, details: Record) -> None:
    problem, tolerance = _problem(form), CROWDED_TOLERANCE if form.crowded else TOLERANCES[form.dtype]
    with jax.enable_x64(form.dtype == "float64"):
        expected = problem.on_the_cpu()
        with cuda_kernels(rehearsal):
            compare(results(problem.compile()), expected, tolerance, details)


def cases(settings: Settings) -> Cases:
    """The common ones first."""
    dtypes, both_paths = ("bfloat16", "float32", "float16", "float64"), (False, True)
    plain = itertools.product(SHAPES, (WIDE_GROUP, NARROW_GROUP), dtypes, ("conv", "aggregate"), both_paths)
    crowded = itertools.product(CROWDED_SHAPES, [4], ["float32"], ["aggregate"], both_paths)
    return {
        form.name: partial(_check, form, settings.rehearsal)
        for form in itertools.starmap(Form, [*plain, *crowded])
        if (form.dtype, form.width) != ("float64", WIDE_GROUP)  # In float64, a thread always reads one channel.
    }
