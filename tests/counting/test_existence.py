import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sokolstat as ss
from sokolstat.counting import CountingProcess, Hawkes, cohort_model, existence, local_independence
from tests.counting.test_processes import written

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("intensity", "state"),
    [
        (lambda t, n: 2 + jnp.sin(t * n**3), "proved"),
        (lambda t, n: 1 + 3 * n, "proved"),
        (lambda t, n: jnp.exp(t) * jnp.exp(-n) + t * jnp.sqrt(n), "proved"),
        (lambda t, n: n**2 / (1 + n), "proved"),
        (lambda t, n: jnp.minimum((1 + n) ** 2, 50), "proved"),
        (lambda t, n: jnp.where(n > 5, jnp.log1p(n), n), "proved"),
        (lambda t, n: (1 + n) ** 2, "refuted"),
        (lambda t, n: 0.1 + n**1.5, "refuted"),
        (lambda t, n: n**2, "unknown"),  # it never starts
        (lambda t, n: (1 + n) ** 2 * (n < 9), "unknown"),
        (lambda t, n: (1 + n) * jnp.log(2 + n), "unknown"),
        (lambda t, n: (1 + n) * jnp.log(2 + n) ** 2, "unknown"),  # it explodes
        (lambda t, n: jnp.exp(n), "unknown"),
        (lambda t, n: 1 / jnp.maximum(-jnp.minimum(1 - t, 0), (1 + n) ** -2), "unknown"),
        (lambda t, n: 1 / jnp.abs(1 - t), "unknown"),
        (lambda t, n: 1 / (1e-3 + 1 / (1 + n) ** 2) + 1 / jnp.exp(-n), "unknown"),
    ],
)
def test_certificates_from_an_intensitys_code(intensity, state):
    assert existence.certify(CountingProcess(intensity)).state == state


def test_analytic_certificates():
    ou = ss.sde.OrnsteinUhlenbeck([[1.0]], sigma=[[1.0]])
    proved = [
        existence.certify(Hawkes(1, 5.0, 1)),
        existence.certify(cohort_model()),
        existence.affine(1, 3),
        existence.linear_in(ou, 1, 2),
        existence.randomised_trial(least_observed=0.1, most_trial=1.2),
        existence.integrability(lambda span: span + existence.affine_log_moment(1, 3, span)),
        existence.novikov(lambda c: -jnp.log(0.4 - c), 1.0),
        existence.krylov(lambda e: 3 * (1 - e) / e - jnp.log(e)),
    ]
    unknown = [
        existence.certify(written({"baseline": 1.0, "branching": 0.5, "decay": 1.0})),
        existence.affine(np.inf),
        existence.randomised_trial(least_observed=0, most_trial=1),
        existence.integrability(lambda span: np.inf),
        existence.novikov(lambda c: -jnp.log(0.4 - c), 0.0),
        existence.novikov(lambda c: 0.0, -1.0, optional=True),
        existence.krylov(lambda e: e**-1.1),
    ]
    assert {x.state for x in proved} == {"proved"} and {x.state for x in unknown} == {"unknown"}
    assert_allclose(np.exp(existence.affine_log_moment(1, 3, 0.3)), 1.596044, atol=1e-6)
    with pytest.raises(TypeError, match="unknown"):
        bool(unknown[0])


@pytest.mark.slow
def test_the_explosive_example():
    explosive = CountingProcess(lambda t, n: (1 + n) ** 2)
    assert not existence.certify(explosive).proved
    [row] = existence.non_explosion(explosive, 1.0, key=KEY, paths=30_000, caps=[1000])
    assert abs(row["share"] - 0.6994) < 3 * row["se"] < 0.01
    affine = CountingProcess(lambda t, n: 1 + 3 * n)
    assert existence.non_explosion(affine, 1.0, key=KEY, paths=2000)["share"][-1] == 1


def test_novikov_constants():
    alpha, beta = existence.novikov_constants([-1, -0.5, 0, 1, 1e-12, 0.0999])
    plain = (1.0999 * np.log1p(0.0999) - 0.0999) / 0.0999**2
    assert_allclose(alpha[:4], [1, 0.613706, 0.5, 0.386294], atol=1e-6)
    assert_allclose(alpha[4:], [0.5 - 1e-12 / 6, plain], rtol=1e-13)
    assert_allclose(beta[:4], [np.inf, 1.227411, 0.5, 0.193147], atol=1e-6)


def _delta_separated(matrix, a, b, given):
    """Didelez's criterion, by the moral graph of the ancestors, less the arrows out of b."""
    arrows = matrix & (np.arange(len(matrix)) != b)
    reach = np.linalg.matrix_power(arrows | np.eye(len(matrix), dtype=bool), len(matrix))
    kept = reach[[a, b, *given]].any(axis=0)
    family = (arrows | np.eye(len(matrix), dtype=bool)) & kept & kept[:, None]
    free = ~np.isin(np.arange(len(matrix)), given)
    return not np.linalg.matrix_power((family.T @ family) & free & free[:, None], len(matrix))[a, b]


def test_separation_agrees_with_the_moral_graph():
    rng = np.random.default_rng(0)
    for _ in range(60):
        matrix = rng.random((6, 6)) < 0.2
        graph = local_independence(np.argwhere(matrix.T).tolist(), names=6)
        for a, b in itertools.permutations(range(3), 2):
            given = [j for j in range(6) if j not in (a, b) and rng.random() < 0.4]
            assert graph.separated(a, b, [*given, b]) == _delta_separated(matrix, a, b, given)


def test_graphs_are_read_from_models():
    branching = np.array([[0.3, 0, 0], [0.2, 0, 0], [0, 0.4, 0.1]])
    params = {"baseline": np.ones(3), "branching": branching, "decay": 2.0}
    for model in (Hawkes(**params), written(params)):
        assert np.array_equal(local_independence(model).matrix, branching > 0)
    graph = local_independence(cohort_model())
    assert graph.parents("censored") == ("ill", "censored")
    roles = {"treatment": "treated", "censoring": "censored", "event": "event"}
    assert graph.reweighting(**roles, observed="ill").proved
    assert graph.reweighting(**roles).state == "refuted"


def test_an_uncertain_arrow_settles_nothing():
    counted = {"state": np.zeros(3), "update": lambda n, t, mark: n.at[mark].add(1)}
    rare = CountingProcess(lambda t, n: jnp.ones(3) + (n[0] > 1000), names="UAD", **counted)
    apart = CountingProcess(lambda t, n: jnp.arange(3)[(n > 0) * 1], names="UAD")
    for model in (rare, apart):
        assert local_independence(model).reweighting(treatment="A", event="D").state == "unknown"


def test_hidden_causes_that_do_and_may_matter():
    base, roles = (
        [("L", "A"), ("L", "D"), ("A", "D")],
        {"treatment": "A", "event": "D", "observed": "L"},
    )
    for arrows, state in (
        ([("U", "L"), ("U", "D"), ("V", "A")], "proved"),
        ([("U", "A"), ("U", "L")], "unknown"),
        ([("U", "A"), ("U", "V"), ("V", "D")], "refuted"),
    ):
        assert local_independence(base + arrows).reweighting(**roles).state == state
