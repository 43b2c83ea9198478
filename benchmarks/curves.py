"""Curve fits and likelihoods beside their peers, through the public calls, with standard errors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import curve_fit

import sokolstat as ss
from benchmarks.timing import seconds, side_by_side

TRUTH, START = np.array([3.0, 0.5, 1.2, 1.0]), np.array([2.0, 0.0, 1.0, 0.5])


def peak(b, x, xp=jnp):
    return b[0] * xp.exp(-0.5 * ((x - b[1]) / b[2]) ** 2) + b[3]


def sample(*shape):
    x = np.linspace(-5, 5, shape[-1])
    return x, peak(TRUTH, x, np) + 0.1 * np.random.default_rng(0).standard_normal(shape)


def scipy_fit(x, y, **options):
    params, cov = curve_fit(lambda x, *b: peak(b, x, np), x, y, START, **options)
    return params, np.sqrt(np.diag(cov))


def our_fit(x, y):
    fit = ss.nls(peak, x, y, START)
    return fit.params, fit.se


def optimistix_fit(x, y):
    import optimistix as optx

    def residuals(b, _):
        return peak(b, x) - y

    solver = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    params = optx.least_squares(residuals, solver, jnp.asarray(START), throw=False).value
    slopes = jax.jacfwd(residuals)(params, None)
    variance = (residuals(params, None) ** 2).sum() / (len(y) - len(params))
    return params, jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(slopes.T @ slopes)))


def report(task, calls, peers, budget=4.0, per=None):
    first, later = side_by_side(calls, budget)
    later = {name: time * (per or {}).get(name, 1) for name, time in later.items()}
    for name, time in later.items():
        ratios = (f"{later[peer] / time:.1f}x {peer}" for peer in peers if name not in peers)
        print(
            f"| {task} | {name} | {1e3 * time:.4g} ms | {', '.join(ratios)} | {first[name]:.2f} s |"
        )


def accuracy(x, y):
    """The error of each against Gauss-Newton steps run to rounding, in standard errors."""
    best, se = scipy_fit(x, y)
    for _ in range(20):
        best = best + np.linalg.lstsq(jax.jacfwd(peak)(best, x), y - peak(best, x, np))[0]
    errors = (np.abs((fit(x, y)[0] - best) / se).max() for fit in (scipy_fit, our_fit))
    print("Error in standard errors, curve_fit and ours:", *(f"{error:.0e}" for error in errors))


def small():
    x, y = sample(100)
    jitted, rival = jax.jit(our_fit), jax.jit(optimistix_fit)
    import optimistix  # noqa: F401  (its import is not part of its first call)

    jax.block_until_ready(jax.jit(jnp.sin)(x))
    calls = {
        "curve_fit": lambda: scipy_fit(x, y),
        "optimistix": lambda: rival(x, y),
        "nls": lambda: our_fit(x, y),
        "jit(nls)": lambda: jitted(x, y),
    }
    report("100 rows", calls, ("curve_fit", "optimistix"))
    accuracy(x, y)


def long():
    x, y = sample(1_000_000)
    report(
        "10^6 rows",
        {"curve_fit": lambda: scipy_fit(x, y), "nls": lambda: our_fit(x, y)},
        ("curve_fit",),
    )
    accuracy(x, y)


def many():
    x, ys = sample(10_000, 100)
    ours, rival = (jax.jit(jax.vmap(fit, (None, 0))) for fit in (our_fit, optimistix_fit))
    calls = {
        "curve_fit": lambda: [scipy_fit(x, y) for y in ys[:1000]],
        "optimistix": lambda: rival(x, ys),
        "vmap(nls)": lambda: ours(x, ys),
    }
    report("10,000 fits", calls, ("curve_fit", "optimistix"), per={"curve_fit": 10})
    assert np.isfinite(ours(x, ys)).all()


def logit():
    import statsmodels.api as sm
    from delicatessen import MEstimator
    from delicatessen.estimating_equations import ee_regression

    rng = np.random.default_rng(0)
    x = np.c_[np.ones(1_000_000), rng.standard_normal((1_000_000, 9))]
    y = 1.0 * (rng.logistic(size=len(x)) < x @ rng.normal(0, 0.5, 10))

    def logpdf(b, row):
        z = row[0] @ b
        return row[1] * z - jnp.logaddexp(0, z)

    def with_delicatessen():
        fit = MEstimator(
            lambda theta: ee_regression(theta, X=x, y=y, model="logistic"), init=[0.0] * 10
        )
        fit.estimate()
        return np.sqrt(np.diag(fit.variance))

    calls = {
        "statsmodels": lambda: sm.Logit(y, x).fit(disp=0, cov_type="HC0").bse,
        "mle": lambda: ss.mle(logpdf, (x, y), np.zeros(10)).robust().se,
    }
    report("logit, 10^6 x 10", calls, ("statsmodels",))
    np.testing.assert_allclose(calls["mle"](), calls["statsmodels"](), rtol=1e-6)
    print(f"delicatessen: {seconds(with_delicatessen):.1f} s")


PARTS = {part.__name__: part for part in (small, long, many, logit)}

if __name__ == "__main__":
    ss.enable_x64()
    if len(sys.argv) > 1:
        PARTS[sys.argv[1]]()
    else:  # a process each, so that first calls are their own
        for name in PARTS:
            subprocess.run([sys.executable, "-m", "benchmarks.curves", name], check=True)
