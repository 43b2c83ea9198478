from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sokolstat.core.status import Status, first_failure, guarded


class Root(NamedTuple):
    value: jax.Array
    status: jax.Array


def root(x):
    return Root(jnp.sqrt(x), first_failure((x > 0, Status.BAD_INPUT)))


@pytest.mark.parametrize(("outer", "inner"), list(product([jax.jacfwd, jax.jacrev], repeat=2)))
def test_a_failure_in_a_chain_spoils_second_derivatives_unless_it_is_masked(outer, inner):
    def total(x, masked):
        roots = jax.vmap(lambda x: guarded(root, guarded(root, x).value))(x * np.array([1, -1]))
        return jnp.where((roots.status == 0) | ~masked, roots.value, 0).sum()

    second = jax.jit(outer(inner(total)))
    assert_allclose(second(2.0, True), -3 / 16 * 2**-1.75)
    assert np.isnan(second(2.0, False))


def test_moves_of_two_inputs_do_not_cancel_a_failure():
    def first_root(pair):
        return root(pair[0])

    def value(x):
        return guarded(first_root, (x, 1 - x)).value

    assert np.isnan(jax.jvp(value, (-1.0,), (1.0,))).all()
