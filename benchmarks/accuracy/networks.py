"""How well networks are recovered, beside a lasso VAR. The slow tests assert on these figures."""

from itertools import product

import numpy as np
from scipy.linalg import expm, solve_continuous_lyapunov
from sklearn.linear_model import LassoCV, lasso_path
from sklearn.metrics import average_precision_score, roc_auc_score

import sokolstat as ss
from tests import data
from tests.simulate import chain_drift, edges, f1, hub_drift, random_drift, simulate

P = 10
SETTINGS = ((0.2, 1000), (0.5, 500), (1.0, 2000))
DESIGNS = {
    "random": random_drift,
    "unequal": random_drift,
    "chain": chain_drift,
    "hub": hub_drift,
    "sink": lambda rng, p: hub_drift(rng, p).T,
    "independent": lambda rng, p: -np.diag(rng.uniform(0.3, 2, p)),
}


def samples(design, dt, n, runs):
    """Drifts and series. "unequal" varies units 10,000-fold, noise variances 4-fold, and means."""
    for seed in range(1000, 1000 + runs):
        rng = np.random.default_rng(seed)
        drift, unequal = DESIGNS[design](rng, P), design == "unequal"
        noise = np.diag(2 ** rng.uniform(-1, 1, P)) if unequal else None
        series = simulate(rng, drift, np.full(n, dt), noise)
        if unequal:
            series = (series + rng.normal(0, 20, P)) * 10 ** rng.uniform(-2, 2, P)
        yield drift, series


def ours(series, dt):
    return ss.ou.fit(series, dt).drift


def lasso_var(series, dt):
    series = series / series.std(axis=0)
    return np.array([LassoCV().fit(series[:-1], column).coef_ for column in series[1:].T])


def mean_f1(design, dt, n, runs=100, method=ours):
    return np.mean(
        [f1(method(series, dt), drift) for drift, series in samples(design, dt, n, runs)]
    )


def false_edges(dt, n, runs=100):
    return np.mean([edges(ours(x, dt)).sum() for _, x in samples("independent", dt, n, runs)])


def sure_excess(dt, n, runs=100):
    """The mean excess prediction error of SURE's choice, over that of the path's best point."""
    chosen = best = 0
    for drift, series in samples("random", dt, n, runs):
        net = ss.ou.fit(series, dt, select="sure")
        miss = expm(dt * np.concatenate([net.drift[None], net.path.drifts])) - expm(dt * drift)
        errors = (miss @ solve_continuous_lyapunov(drift, -np.eye(P)) * miss).sum(axis=(1, 2))
        chosen, best = chosen + errors[0], best + errors[1:].min()
    return chosen / best


def tcell_edges(shuffle=None):
    """With a seed, each gene's replicates are shuffled in each experiment, which uncouples them."""
    table = data.read("tcell").sort_values(["experiment", "replicate", "time"])
    if shuffle is not None:
        rng, genes = np.random.default_rng(shuffle), table.columns[3:]
        for _, rows in table.groupby("experiment"):
            cube = rows[genes].to_numpy().reshape(-1, 10, len(genes))
            cube = np.stack([rng.permutation(gene) for gene in np.moveaxis(cube, 2, 0)], axis=2)
            table.loc[rows.index, genes] = cube.reshape(-1, len(genes))
    return len(ss.ou.fit(table, times="time", groups=["experiment", "replicate"]).edges())


def our_scores(table, shared_course):
    net = ss.ou.fit(table, times="time", groups="series", shared_course=shared_course)
    return np.asarray(net.scores)


def lasso_var_scores(table, shared_course):
    """The mean absolute coefficient over 12 penalties; the intercept and own lag are free."""
    values = table.drop(columns=["series", "time"])
    values = (values - shared_course * values.groupby(table["time"]).transform("mean")).to_numpy()
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    joined = np.diff(table["series"]) == 0
    before, after, scores = values[:-1][joined], values[1:][joined], []
    for i in range(values.shape[1]):
        free = np.c_[np.ones(len(before)), before[:, i]]
        x, y = (v - free @ np.linalg.lstsq(free, v)[0] for v in (before, after[:, i]))
        scores.append(np.abs(lasso_path(x, y, alphas=np.geomspace(0.5, 0.02, 12))[1]).mean(axis=1))
    return np.array(scores)


def dream4(size, score, shared_course):
    """The mean AUROC and AUPR over the five networks."""
    gold, results = data.read(f"dream4_size{size}_edges"), []
    for network, table in data.read(f"dream4_size{size}_timeseries").groupby("network"):
        table, truth = table.drop(columns="network"), np.zeros((size, size), bool)
        genes, true = table.columns[2:], gold[gold.network == network]
        truth[genes.get_indexer(true.target), genes.get_indexer(true.regulator)] = True
        pairs = ~np.eye(size, dtype=bool)
        scored = truth[pairs], score(table, shared_course)[pairs]
        results.append((roc_auc_score(*scored), average_precision_score(*scored)))
    return np.mean(results, axis=0)


def row(label, figures):
    print(f"| {label} |", *(f"{figure:.3f} |" for figure in figures), flush=True)


def simulated():
    print("| |", *(f"dt {dt:g}, n {n:,} |" for dt, n in SETTINGS))
    row("lasso VAR", (mean_f1("random", *setting, 20, lasso_var) for setting in SETTINGS))
    for design in ("random", "unequal", "chain", "hub", "sink"):
        row(design, (mean_f1(design, *setting) for setting in SETTINGS))
    row("false edges", (false_edges(*setting) for setting in SETTINGS))
    row("SURE's excess", (sure_excess(*setting) for setting in SETTINGS))


def measured():
    for size, course, score in product((10, 100), (False, True), (lasso_var_scores, our_scores)):
        row(f"DREAM4 {size}, shared_course={course}, {score.__name__}", dream4(size, score, course))
    print("T cells:", tcell_edges(), "edges; shuffled:", tcell_edges(shuffle=0))


if __name__ == "__main__":
    ss.enable_x64()
    simulated()
    if data.FOLDER.is_dir():
        measured()
