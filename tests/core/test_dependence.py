import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sokolstat.core.dependence import dependence

LINKS = np.array([[1, 0, 0, 2], [0, 0, 0, 0], [-1, 1, 0, 0], [0, 0, 3, 1.0]])
X = np.array([0.3, 1.1, 0.7, 1.9])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: LINKS @ jnp.tanh(x),
        lambda x: jnp.einsum("ij,j->i", LINKS, x) / jnp.exp(LINKS[0, 0]),
        lambda x: (LINKS * x).sum(axis=1) + 5 * jnp.roll(x, 1),
        lambda x: jnp.prod(x**LINKS, axis=1),
        lambda x: x.at[1].set(x[0]).at[np.array([2, 2])].add(x[:2]),
        lambda x: jnp.diag(jnp.diag(x) @ LINKS) + jnp.cumsum(x)[::-1],
        lambda x: jnp.where(LINKS[0] > 0, x[np.array([3, 2, 1, 0])], 1.0),
        lambda x: jnp.array([jax.nn.softplus(x[1]), x[2:].max() + x[2], 0, jax.nn.relu(x[3])]),
        lambda x: jnp.concatenate([jnp.diff(x), jnp.pad(x[:1], (1, 0))[1:]]),
    ],
)
def test_it_finds_the_pattern_of_the_jacobian(function):
    assert np.array_equal(dependence(function, X)[0], jax.jacfwd(function)(X) != 0)


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: x[jnp.argmax(x)] * jnp.ones(4),
        lambda x: jax.lax.cond(x[0] > 9, jnp.flip, jnp.sin, x),
        lambda x: jnp.linalg.solve(LINKS + jnp.diag(x), x),
    ],
)
def test_what_it_cannot_follow_misses_nothing(function):
    assert dependence(function, X)[0].all()
