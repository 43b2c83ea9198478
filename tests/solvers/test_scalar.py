import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from sokolstat.solvers.scalar import Look, falling_root


def search(function, inside, start):
    """The root, and how often the function was evaluated."""
    seen = []

    def look(x, memory):
        jax.debug.callback(seen.append, x)
        return Look(function(x), jnp.array(-1.0), jnp.array(1e-12), memory)

    root = falling_root(look, jnp.array(inside), jnp.array(start), None)
    jax.effects_barrier()
    return root, len(seen)


def test_it_retreats_into_the_domain():
    root = search(lambda x: jnp.log(3 - x), 0.0, 1e6)[0]
    assert root.found
    assert_allclose(root.x, 2, rtol=1e-10)


@pytest.mark.parametrize(("inside", "most"), [(2.0, 1), (0.0, 54)])
def test_without_a_domain_it_soon_gives_up(inside, most):
    root, looks = search(lambda x: x * jnp.nan, inside, 2.0)
    assert not root.found and looks <= most
