import jax.numpy as jnp
import numpy as np
import pytest

from sokolstat.ou.charge import Charge, degrees

P = 6
OFF_DIAGONAL = np.flatnonzero(1 - np.eye(P))
CHARGE = Charge(jnp.full((P, P), 5.0), jnp.linspace(4, 0, P * P + 1), jnp.full((2, P), 0.5))


def flipped(edges, *positions):
    edges = edges.copy()
    edges.flat[list(positions)] ^= True
    return edges


def test_a_hub_costs_less_than_a_chain_of_its_size():
    chain, hub = np.eye(P, k=-1, dtype=bool), flipped(np.zeros((P, P), bool), *range(1, P))
    assert CHARGE(hub) < CHARGE(chain) - 2
    assert CHARGE(hub.T) == pytest.approx(CHARGE(hub))


@pytest.mark.parametrize("seed", range(3))
def test_margins_never_flatter_a_move_and_stay_close(seed):
    rng = np.random.default_rng(seed)
    edges = flipped(np.zeros((P, P), bool), *rng.choice(OFF_DIAGONAL, 7, replace=False))
    present = edges.flat[OFF_DIAGONAL]
    single, swap = map(np.asarray, CHARGE.margins(degrees(edges), OFF_DIAGONAL, present))
    out = present.argmax()
    moves = [(single[k], flipped(edges, x)) for k, x in enumerate(OFF_DIAGONAL)]
    moves += [
        (swap[out, k], flipped(edges, OFF_DIAGONAL[out], OFF_DIAGONAL[k]))
        for k in np.flatnonzero(~present)
    ]
    slack = np.array([margin - (CHARGE(moved) - CHARGE(edges)) for margin, moved in moves])
    assert slack.min() > -1e-9 and slack.max() < 1
