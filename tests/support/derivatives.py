"""Forward-mode and second derivatives of an operator, and their values by finite differences of the oracle."""

import jax

from support.checks import both_passes, expectation, finite_difference, random_like

TOLERANCE = 3e-5  # These sum a float32 term for each argument.


def tangents_for(case, names=None):
    """By default boxes stand still: moving them changes the result, but their derivative is defined as zero."""
    names = names or [name for name in case.floats if name != "boxes"]
    return {name: random_like(case.arrays[name], seed=seed) for seed, name in enumerate(names, 100)}


def jvp(function):
    """(arrays, tangents of some of them) -> the result's tangent."""

    def derivative(arrays, tangents):
        return jax.jvp(lambda some: function(arrays | some), ({name: arrays[name] for name in tangents},), (tangents,))[
            1
        ]

    return derivative


def directional(case, tangents, cotangent=None):
    """The oracle's derivative along `tangents` of the result, and with a cotangent of the gradients too."""

    def evaluate(moved):
        y, pullback = moved.analytic()
        return y if cotangent is None else (y, pullback(cotangent))

    return finite_difference(evaluate, case, tangents)


def _grad_of_grad(function, names, arrays, tangents, cotangent):
    gradients = both_passes(function, tuple(tangents))
    return both_passes(lambda a: gradients(a, cotangent)[1], names)(arrays, tangents)[1]


def _grad_of_jvp(function, names, arrays, tangents, cotangent):
    return both_passes(lambda a: jvp(function)(a, tangents), names)(arrays, cotangent)[1]


def _jvp_of_grad(function, names, arrays, tangents, cotangent):
    return jvp(lambda a: both_passes(function, names)(a, cotangent)[1])(arrays, tangents)


# Three ways to the same product of a Hessian and a vector.
SECOND_ORDER = {"grad_of_grad": _grad_of_grad, "grad_of_jvp": _grad_of_jvp, "jvp_of_grad": _jvp_of_grad}


def second_order(case, function, order="grad_of_grad"):
    """A second derivative of `function`, which computes the case's operator; its arguments; and its true value."""
    tangents, (cotangent, _) = tangents_for(case), expectation(case)

    def derivative(*arguments):
        return SECOND_ORDER[order](function, case.floats, *arguments)

    return derivative, (case.arrays, tangents, cotangent), directional(case, tangents, cotangent)[1]
