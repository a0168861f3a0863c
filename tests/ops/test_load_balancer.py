"""The loop that sums adaptive bins on the back ends without a pooling kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_close

from jax_deform._backends.load_balancer import Slots
from jax_deform._backends.total import Total


def test_the_example_in_the_docstring():
    slots = Slots.share_out(jnp.array([1, 7, 2, 2]), spare=4)
    assert slots.starts.tolist() == [0, 1, 3, 4]
    assert slots.owner.tolist() == [0, 1, 1, 2, 3, 3, 3, 3]
    assert slots.first_term[:5].tolist() == [0, 0, 4, 0, 0]
    assert slots.rounds.tolist() == [1, 4, 3, 2, 2, 0, 0, 0]
    assert slots.followers[:5].tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("spare", [1, 3, 200])
def test_every_term_is_added_once_and_long_sums_do_not_drift(spare):
    terms = np.int32([[1, 100_000, 5], [33, 1, 1], [7, 7, 7]])

    @jax.jit
    def totals(terms):
        slots = Slots.share_out(terms, spare)
        zeros = Total.zeros(jax.ShapeDtypeStruct(slots.owner.shape, np.float32), np.inf)
        return slots.merged(slots.summed(lambda number, idle: jnp.where(idle, 0, 0.1 + number % 3), zeros))

    expected = np.vectorize(lambda count: (0.1 + np.arange(count) % 3).sum())(terms)
    assert_close(totals(terms) / expected, np.ones(terms.shape), 1e-6)
