import pickle

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import sokolstat as ss
from sokolstat.sde import SDE, CompoundPoisson, Diagonal, EulerDAG, Gamma, Stable
from tests.sde.test_ornstein_uhlenbeck import DRIFT, MEAN, SIGMA
from tests.test_contract import compilations

KEY = jax.random.key(0)


def pulled(x):
    return DRIFT @ (x - MEAN)


def linear(**options):
    return SDE(pulled, SIGMA, names="xyz", **options)


def test_simulation_reproduces_the_exact_intervention():
    paths = linear().do({"x": 3.0}).simulate([0, 2], MEAN, step=0.005, paths=20_000, key=KEY)
    ends = np.asarray(paths.values)[:, -1]
    assert_allclose(ends.mean(axis=0), [3, 1.383464, -0.104949], atol=0.009)
    assert_allclose(ends.var(axis=0), [0, 0.098168, 0.147074], rtol=0.03)


def test_effects_on_common_noise_have_honest_errors():
    def effect(key):
        return linear().effect({"x": 3.0}, [1, 2], MEAN, step=0.1, paths=100, key=key)

    found = jax.vmap(effect)(jax.random.split(KEY, 1000))
    step = np.eye(3) + 0.1 * DRIFT * [[0], [1], [1]]
    truth = np.linalg.matrix_power(step, 20) @ [2, 0, 0]
    covered = (found.lower[:, 1] < truth) & (truth < found.upper[:, 1])
    assert_allclose(np.mean(covered, axis=0), 0.947, atol=0.02)
    assert found.se[:, 1, 2].mean() < 0.6 * np.sqrt(2 * 0.147 / 100)  # independent arms


def test_a_gene_that_only_correlates_with_growth_has_no_effect():
    def rates(g):
        drive = {"B": g.A, "D": g.A + g.C, "E": g.B + g.D, "growth": jnp.tanh(g.B + g.D)}
        return {name: drive.get(name, 0) - level for name, level in g.items()}

    plant = SDE(rates, Diagonal(0.3), names=[*"ABCDE", "growth"])
    ends = plant.simulate([0, 8], 0, step=0.05, paths=2000, key=KEY)
    assert np.corrcoef(ends["E"][:, 1], ends["growth"][:, 1])[0, 1] > 0.5
    options = {"step": 0.05, "paths": 2000, "key": KEY, "outcome": "growth"}
    effects = {gene: plant.effect({gene: 0.4}, 8, 0, **options) for gene in "ABCDE"}
    assert effects["E"].estimate == 0 and effects["E"].se == 0
    assert all(effects[gene].lower > 0.2 for gene in "ABCD")
    assert max(effects, key=lambda gene: effects[gene].estimate) == "A"
    assert plant.graph().ancestors("growth") == (*"ABCD", "growth")


def _skewed(key):
    return jax.random.exponential(key) * 0.5


@pytest.mark.parametrize(
    ("process", "law"),
    [
        (Gamma(1.5), stats.gamma(3.0).cdf),
        (Stable(1.0), stats.cauchy(0, 2).cdf),
        (Stable(1.5), stats.levy_stable(1.5, 0, scale=2 ** (2 / 3)).cdf),
        (
            CompoundPoisson(9.0, _skewed),
            lambda x: (
                stats.poisson(18).pmf(k := np.arange(1, 70)) @ stats.gamma.cdf(2 * x, k[:, None])
            ),
        ),
    ],
    ids=["gamma", "cauchy", "stable", "poisson"],
)
@pytest.mark.slow
def test_levy_noise_has_its_law_and_independent_copies(process, law):
    model = SDE([0, 0], jumps=[(Diagonal(1), process)], names=2)
    ends = np.asarray(model.simulate([0, 2], 0, step=0.3, paths=4000, key=KEY).values)[:, 1]
    levels = np.linspace(0.02, 0.98, 25)
    assert_allclose(law(np.quantile(ends, levels)), levels, atol=0.02)
    assert abs(stats.spearmanr(np.abs(ends)).statistic) < 0.05


def test_brownian_increments_are_normal():
    model = SDE([0, 0, 0], Diagonal(1), names=3)
    draws = np.asarray(model.simulate([0, 1], 0, step=1, paths=333_333, key=KEY).values)[:, 1]
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(np.c_[draws[1:], draws[:-1]].T ** 2) - np.eye(6)).max() < 0.007


def test_a_vector_of_jumps_strikes_its_columns_together():
    jumps = [(np.eye(2), CompoundPoisson(1.0, lambda key: jnp.array([1, -2])))]
    ends = SDE([0, 0], jumps=jumps, names=2).simulate([0, 3], 0, step=0.1, paths=5000, key=KEY)
    assert_array_equal(ends[1], -2 * ends[0])
    assert_allclose([ends[0][:, 1].mean(), ends[0][:, 1].var()], 3, rtol=0.05)


@pytest.mark.parametrize(
    "solver", [None, diffrax.ItoMilstein(), diffrax.EulerHeun(), diffrax.SlowRK()], ids=repr
)
def test_every_solver_reaches_itos_solution(solver):
    model = SDE(lambda x: 0.2 * x, lambda x: 0.6 * x, names=1)
    paths = model.simulate([0, 1], 1.0, step=0.02, paths=6000, key=KEY, solver=solver)
    assert stats.kstest(np.log(paths[0][:, 1]), stats.norm(0.02, 0.6).cdf).pvalue > 0.01


def test_a_higher_order_solver_needs_few_steps():
    options = {"step": 0.25, "paths": 2, "key": KEY, "solver": diffrax.ShARK()}
    effect = linear().effect({"x": 3.0}, 2.0, MEAN, against={"x": 1.0}, **options)
    assert_allclose(effect.estimate[0], [2, 1.383464, 0.895051], atol=0.01)


def _rich(theta):
    def spread(x):
        return theta[1] * jnp.sqrt(1 + x**2)

    def sample(key):
        return theta[2] * jax.random.normal(key)

    jumps = [(lambda x: [[0.0], [jnp.cos(x[0])]], CompoundPoisson(3.0, sample))]
    return SDE(lambda x: jnp.sin(theta[0] * x[::-1]) - x, Diagonal(spread), jumps=jumps, names=2)


@pytest.mark.slow
def test_derivatives_match_finite_differences():
    def value(theta):
        effect = _rich(theta).effect({0: theta[3]}, [0.3, 1], theta[4], step=0.07, paths=9, key=KEY)
        return (effect.estimate**2).sum() + effect.se.sum()

    theta, way, h = np.array([0.7, 0.4, 0.5, 1.2, 0.3]), np.array([1, -2, 3, 1, 2.0]), 1e-5
    both = jax.jit(lambda at: jax.jvp(jax.value_and_grad(value), (at,), (way,)))
    (_, reverse), (forward, second) = both(theta)
    slopes = [(value(theta + h * e) - value(theta - h * e)) / (2 * h) for e in np.eye(5)]
    assert_allclose([*reverse, forward], [*slopes, slopes @ way], rtol=1e-6)
    bends = (both(theta + h * way)[0][1] - both(theta - h * way)[0][1]) / (2 * h)
    assert_allclose(second, bends, rtol=1e-5)


def test_the_gradient_in_a_level_is_the_effect_per_unit():
    def end(level, times):
        return linear().do({"x": level}).simulate(times, MEAN, step=0.002, key=KEY)["y"][-1]

    gradient = jax.jit(jax.grad(end))
    assert_allclose(gradient(3.0, np.array([0, 2.0])), 1.383464 / 2, rtol=1e-3)
    assert np.isnan(gradient(3.0, np.array([0, 3.0])))  # past the limit for traced times


def test_a_derivative_in_the_jump_rate_is_refused():
    def end(rate):
        model = SDE(0, jumps=[(1, CompoundPoisson(rate, _skewed))], names=1)
        return model.simulate([0, 1], 0, step=0.1, key=KEY).values.sum()

    with pytest.raises(ValueError, match="no derivative in the rate"):
        jax.grad(end)(2.0)


@pytest.mark.slow
def test_the_euler_dag_agrees_with_the_intervened_sde():
    model, times = _rich([0.7, 0.4, 0.5]), np.linspace(0, 1, 9)
    dag = EulerDAG(model, times)
    expected = model.do({0: 2.0}).simulate(times, 0.3, step=1, paths=50, key=KEY).values
    assert_array_equal(dag.do({0: 2.0}).simulate(0.3, paths=50, key=KEY).values, expected)
    coarse = model.do({0: 2.0}).simulate([0, 1], 0.3, step=1 / 8, paths=50, key=KEY).values
    assert_allclose(coarse[:, -1], expected[:, -1], rtol=1e-12)


def test_a_pulse_moves_exactly_its_descendants():
    dag = EulerDAG(linear(), np.arange(5) / 4)
    pulse = dag.do({("x", 1): 5.0})
    moved = pulse.simulate(MEAN, key=KEY).values != dag.simulate(MEAN, key=KEY).values
    nodes = {("xyz"[j], k) for k, j in np.argwhere(moved).tolist()}
    assert nodes == {("x", 1), *pulse.graph().descendants(("x", 1))}
    assert dag.graph().parents(("z", 2)) == (("y", 1), ("z", 1))
    assert not pulse.graph().parents(("x", 1))


def test_the_graph_reads_drift_diffusion_and_jumps():
    model = SDE(
        lambda x: {"a": jnp.where(x.b > 1e9, 1, 0), "b": 0 * x.c, "c": 1, "d": 0},
        Diagonal(lambda x: {"c": x.a}),
        jumps=[(lambda x: {"d": [x.d, jnp.floor(x.c)]}, Gamma(1))],
        names="abcd",
    )
    assert {x["source"] + x["target"] for x in model.graph().edges()} == {"ba", "ac", "cd", "dd"}
    assert model.do({"c": 0}).graph().descendants("b") == ("a",)
    assert_array_equal(linear().graph().matrix, DRIFT != 0)


def test_memory_does_not_grow_with_unsaved_steps():
    def memory(step, transform=lambda f: f):
        def ends(x0):
            return linear().simulate([0, 1], x0, step=step, paths=1000, key=KEY).values.sum()

        return jax.jit(transform(ends)).lower(MEAN).compile().memory_analysis().temp_size_in_bytes

    assert memory(1e-6) <= memory(0.01)
    assert memory(1e-4, jax.grad) < 500 * 3000 * 8


def test_new_values_neither_recompile_nor_go_stale():
    def end(rate, step):
        model = SDE(lambda x: -rate * x, names=1)
        return np.asarray(model.simulate([0, 1], 1.0, step=step, key=KEY).values)[-1, 0]

    end(1.0, 0.1)
    with compilations() as seen:
        assert_allclose(end(2.0, 0.01), 0.98**100)
    assert not seen


def test_starts_and_results_as_users_hold_them():
    model, options = pickle.loads(pickle.dumps(linear())), {"step": 0.5, "paths": 2, "key": KEY}
    frame = pd.DataFrame({"z": [3, 6], "y": [2, 5], "x": [1, 4]})
    paths = model.simulate([0, 1], frame, **options)
    assert_array_equal(paths.values[:, 0], [[1, 2, 3], [4, 5, 6]])
    assert_array_equal(model.simulate([0, 1], frame.iloc[0], **options).values[0], paths.values[0])
    assert list(paths.to_frame()) == ["path", "time", *"xyz"]
    outcome = {"outcome": lambda x: {"high": x["y"] > 9, "double": 2 * x["x"]}}
    effect = model.effect({"x": 3}, 1, frame, **options, **outcome)
    assert effect.names == ("high", "double") and effect.intervened.tolist() == [[0, 6]]


def test_a_name_beats_an_attribute_of_the_vector():
    model = SDE(
        lambda x: {"size": -x.size, "T": x.size}, lambda x: jnp.diag(x), names=["size", "T"]
    )
    assert model.graph().parents("T") == ("size", "T")


def test_float32_on_request():
    with jax.enable_x64(False):
        model = linear(jumps=[(Diagonal(1), CompoundPoisson(1, _skewed))], dtype=np.float32)
        assert model.simulate([0, 1], 0, step=0.1, key=KEY).values.dtype == np.float32


def test_an_explosion_is_reported():
    with pytest.raises(ss.FitError, match="explodes"):
        SDE(lambda x: x**2, names=1).simulate([0, 2], 1.0, step=0.01, key=KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SDE(pulled, [1, 1, 1], names=3), "Diagonal for independent noise"),
        (lambda: SDE(pulled, lambda x: x, names=3), "Diagonal for independent noise"),
        (lambda: SDE(pulled, 0.5, names=3), "Diagonal for independent noise"),
        (lambda: linear(jumps=[({"x": 1}, Gamma(1))]), "Diagonal for independent noise"),
        (lambda: linear(jumps=[Gamma(1)]), "pairs"),
        (lambda: linear(jumps=[(SIGMA, CompoundPoisson(1, lambda k: [1, 2]))]), "3 columns"),
        (lambda: SDE(lambda x: x[:2], names=3), r"shape \(3,\)"),
        (lambda: SDE(lambda x: {"a": x["c"]}, names="a"), "reads 'c'"),
        (lambda: SDE(lambda x: {"a": 1}, names="ab"), "lacks"),
        (lambda: SDE(lambda t, x: x, names=1), "one argument"),
        (lambda: SDE(lambda x: [x[1], x[2]], names=2), "count from zero"),
        (lambda: SDE([0, 0], names=[1, 2]), "must be text"),
        (lambda: SDE([0, 0], Diagonal(pd.Series({"b": 1, "A": 0})), names="ab"), "'A'"),
        (
            lambda: SDE(0, jumps=[(1, CompoundPoisson(1, lambda k: np.random.rand()))], names=1),
            "key",
        ),
        (lambda: linear().do({"x": 1, 0: 2}), "twice"),
        (lambda: Stable(2), "between 0 and 2"),
        (lambda: linear().do({"w": 1}), "'w'"),
        (lambda: linear().simulate([0, 1], 0, step=0, key=KEY), "step"),
        (lambda: linear().simulate([0, 1], 0, step=1, key=0), "key"),
        (lambda: linear().simulate([0, 1], 0, step=1, key=KEY, paths=10**9), "limit"),
        (lambda: linear().simulate([0, 1], 0, step=1, key=KEY, solver=diffrax.Tsit5()), "SDEs"),
        (
            lambda: linear(jumps=[(SIGMA, Stable(1))]).effect({0: 1}, 1, 0, step=1, key=KEY),
            "bounded",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_gradients_in_a_gamma_process_are_unbiased():
    def second_moment(shape):
        model = SDE(0, jumps=[(1, Gamma(shape))], names=1)
        return (model.simulate([0, 1], 0, step=0.5, paths=20_000, key=KEY)[0][:, 1] ** 2).mean()

    assert_allclose(jax.jit(jax.grad(second_moment))(2.0), 5, rtol=0.03)
