"""Sees which of the CPU kernels' algorithms a function plans to run, and which do run."""

import contextlib
from unittest import mock

import jax

from jax_deform._backends import cpu


def planned(function, *arguments):
    """{result: (algorithm, product)} over all calls of the kernels. The first algorithm to give a result counts."""
    plans, plan = [], cpu.extension.plan

    def spy(*description):
        plans.append(plan(*description))
        return plans[-1]

    with mock.patch.object(cpu.extension, "plan", spy):
        jax.jit(lambda *arguments: function(*arguments)).lower(*arguments)
    steps = [step for _, steps in plans for step in steps]
    return {result: (name, product) for name, product, results in reversed(steps) for result in results}


@contextlib.contextmanager
def observed(threads=1):
    """Divides the work as for so many threads. Gives a list, which at the end names each algorithm that finished."""
    names = []
    cpu.extension.observe(threads)
    try:
        yield names
    finally:
        names += [name for name, *_ in cpu.extension.observe(0)]
