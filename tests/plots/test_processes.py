import jax
import numpy as np
import pytest
from matplotlib import pyplot

import sokolstat as ss

KEY = jax.random.key(0)
NAMES = [r"$\notmath$", "_b"]
OU = ss.sde.OrnsteinUhlenbeck([[-1, 0], [2, -1]], noise_cov=np.eye(2), names=NAMES)


@pytest.mark.parametrize(
    "result",
    [
        lambda: OU.simulate(np.arange(9), key=KEY),
        lambda: OU.simulate(np.arange(9), key=KEY, paths=30),
        lambda: OU.effect({0: 1}, [0, 1, np.inf]),
        lambda: OU.effect({0: 1}),
        lambda: OU.total_effects(),
        lambda: OU.graph(),
        lambda: ss.sde.EulerDAG(OU, range(4)).graph(),
    ],
)
@pytest.mark.slow
def test_results_are_drawn_with_plain_names(result):
    figure = ss.plot(result())
    figure.canvas.draw()
    assert set(NAMES) <= {x.get_text() for x in figure.findobj(pyplot.Text)}
    pyplot.close(figure)
