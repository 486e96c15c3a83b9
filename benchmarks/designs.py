"""Default fits beyond the paper's regime: simulated designs, real genotypes and real traits, beside BGLR and glmnet."""

import functools
import json
import warnings
from collections import Counter

import numpy as np
from harness import HERE, call_r, in_fresh_process, report, run_parts, timed, warm
from matplotlib import pyplot as plt
from scipy.stats import gmean

import vebjax as vb

PEERS = json.loads((HERE.parent / "tests/reference/peers.json").read_text())
TRUTH = vb.SpikeSlab(0.9, 4.0)
ORACLE = {"prior": TRUTH, "fixed": True, "sigma2": 1.0, "method": "gibbs", "intercept": False}


def simulate(n, p, rho, count):
    random = np.random.default_rng(n + p)
    rows = vb.simulate.Autoregressive(rho).matrix(random, n + 50, p) * np.sqrt((n + 50) / n)
    beta = 4 * random.standard_normal((count, p)) * (random.random((count, p)) < 0.1)
    return rows[:n], rows[:n] @ beta.T + random.standard_normal((n, count)), beta, rows[n:]


def peer(options, name, X, Y):
    table = call_r(options, name, X=X, Y=Y).reshape(Y.shape[1], -1)
    return table[:, 0], table[:, 1:]


def coverage(_):
    for n, p, rho, count in [
        (8000, 400, 0, 400),
        (800, 400, 0, 400),
        (200, 400, 0, 400),
        (800, 400, 0.9, 400),
        (100, 50, 0, 200),
        (50, 25, 0, 200),
    ]:
        X, Y, beta, new = simulate(n, p, rho, count)
        fit, oracle = vb.fit(X, Y), vb.fit(X, Y[:, :50], **ORACLE)
        q = np.vstack([np.ones(p), np.where(np.arange(p) < p // 2, 1, -1), new])
        (low, high), intervals = fit.interval(q, 0.9), fit.conf_int(0.9)
        covered = (low <= beta @ q.T) & (beta @ q.T <= high)
        theta = [
            np.mean((intervals[name][0] <= value) & (value <= intervals[name][1]))
            for name, value in TRUTH.parameters().items()
        ]
        bands = [(fit.pip > a) & (fit.pip <= b) for a, b in ((0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1))]
        print(
            f"| n = {n}, p = {p}, AR({rho}) | {dict(Counter(fit.method.tolist()))} | {fit.converged.mean():.3f} "
            f"| {np.mean((fit.coef - beta)[:50] ** 2) / np.mean((oracle.coef - beta[:50]) ** 2):.3f} "
            f"| {np.median(1 - fit.prior.null_weight):.3f} "
            f"| {covered[:, 0].mean():.3f} | {covered[:, 1].mean():.3f} | {covered[:, 2:].mean():.3f} "
            f"| {theta[0]:.3f}, {theta[1]:.3f} "
            f"| {max(abs(fit.pip[band].mean() - np.mean(beta[band] != 0)) for band in bands):.3f} |",
            flush=True,
        )


def noise(_):
    for n, p, rho in [(2500, 50, 0), (200, 400, 0), (300, 100, 0.9)]:
        fit = vb.fit(simulate(n, p, rho, 1)[0], np.random.default_rng(0).standard_normal((n, 200)))
        report(
            f"n = {n}, p = {p}, AR({rho}): noise runs that select nothing", np.mean(fit.pip.max(axis=1) <= 0.5), 0.95
        )


def responses(_):
    X, Y, *_ = simulate(2000, 1000, 0, 100)
    first, one = timed(lambda: vb.fit(X, Y[:, 0]).coef)[0], warm(lambda: vb.fit(X, Y[:, 0]).coef, 3)[0]
    report(
        f"one response: {first:.1f} s first, {one:.2f} s warm; 100 over one",
        warm(lambda: vb.fit(X, Y).coef, 1)[0] / one,
        most=15,
    )


def genotypes(options):
    traits, ratios, speeds = np.load(options.data / "simulated_traits.npz"), [], []
    for case, recorded in PEERS["simulated_traits"].items():
        X = np.load(options.data / f"{case.split('/')[0]}.npz")["X"].astype(float)
        Y, beta = traits[f"{case}/y"], traits[f"{case}/beta"]
        # The length of a run varies severalfold with its seed.
        Y, beta, seeds = np.tile(Y, (3, 1)), np.tile(beta, (3, 1)), np.repeat(range(3), len(Y))
        runs = [timed(lambda y=y, X=X, k=k: vb.fit(X, y, seed=k).coef) for y, k in zip(Y, seeds, strict=True)]
        results = {"vebjax": zip(*runs, strict=True)} | {
            name: peer(options, name, X, Y.T) for name in ("bayes_c", "lasso")
        }
        rows = [
            (np.median(seconds), np.mean(((coef - beta) @ (X - X.mean(axis=0)).T) ** 2) / recorded["oracle"]["risk"])
            for seconds, coef in results.values()
        ]
        print(
            f"| {case} | "
            + " | ".join(f"{risk:.2f} in {seconds:.2f} s" for seconds, risk in rows)
            + f" | first call {runs[0][0]:.1f} s",
            flush=True,
        )
        ratios.append(rows[0][1])
        speeds.append([seconds / rows[0][0] for seconds, _ in rows[1:]])
    report("worst risk over the oracle's", max(ratios), most=1.05)
    report("geometric mean", gmean(ratios), most=1.05)
    for name, speed, least in zip(("BGLR", "cv.glmnet"), gmean(speeds), (1.5, 2), strict=True):
        report(f"times {name}", speed, least)


def real_traits(options):
    for name, recorded in PEERS["real_traits"].items():
        data = np.load(options.data / f"{name}.npz")
        X, y = data["X"].astype(float), data["y"]
        folds, cells = np.arange(len(y)) % 5, []
        for method in ("auto", "mean_field"):
            errors, converged, seconds = 0, 0, []
            for k in range(5):
                took, fit = timed(
                    lambda k=k, X=X, y=y, folds=folds, method=method: vb.fit(
                        X[folds != k], y[folds != k], method=method
                    )
                )
                errors += np.sum((y[folds == k] - fit.predict(X[folds == k])) ** 2)
                converged, seconds = converged + fit.converged, [*seconds, took]
            cells.append(f"{1 - errors / len(y) / y.var():.4f} ({converged}/5, {np.median(seconds):.1f} s)")
        print(
            f"| {name} | " + " | ".join(cells + [f"{value['r2']:.3f}" for value in recorded.values()]) + " |",
            flush=True,
        )


def fit_mice(folder):
    data = np.load(folder / "mice.npz")
    X = data["X"]

    def run(seed):
        fit = vb.fit(X, data["y"], covariates=data["male"], seed=seed)
        return fit.coef, fit.converged, fit.steps

    runs = [timed(functools.partial(run, seed)) for seed in range(4)]
    return [(round(seconds, 1), converged, steps) for seconds, (_, converged, steps) in runs]


def mice(options):
    runs, peak = in_fresh_process(fit_mice, options.data)
    report(f"mice (seconds, converged, passes) {runs}: warm median", np.median([run[0] for run in runs[1:]]), most=10)
    report("GB", peak, most=3)


def picture(options):
    warnings.simplefilter("ignore", vb.VebjaxWarning)
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained", sharey=True)
    sweeps = {
        "p/n": {200 / n: (n, 0) for n in (2000, 400, 200, 100)},
        "correlation of neighbours, at p/n = 0.5": {rho: (400, rho) for rho in (0, 0.5, 0.8, 0.95)},
    }
    for axes, (label, settings) in zip(panels, sweeps.items(), strict=True):
        errors = {}
        for n, rho in settings.values():
            X, Y, beta, _ = simulate(n, 200, rho, 8)
            estimates = {
                method: vb.fit(X, Y, method=method).coef
                for method in ("veb", "debiased", "mean_field", "tap", "gibbs", "auto")
            }
            estimates |= {
                "BGLR BayesC": peer(options, "bayes_c", X, Y)[1],
                "cv.glmnet": peer(options, "lasso", X, Y)[1],
            }
            floor = np.mean((vb.fit(X, Y, **ORACLE).coef - beta) ** 2)
            for name, coef in estimates.items():
                errors.setdefault(name, []).append(np.mean((coef - beta) ** 2) / floor)
        for name, values in errors.items():
            style = {"auto": "ko:", "BGLR BayesC": "s--", "cv.glmnet": "s--"}.get(name, "o-")
            axes.plot(list(settings), values, style, label=name, markersize=4)
        axes.set(xlabel=label, ylim=(0.9, 3))
    panels[0].set(xscale="log", ylabel="squared error of β̂ over the true prior's")
    panels[0].legend(frameon=False, ncols=2)
    figure.savefig(options.figures / "methods.png", dpi=90)


if __name__ == "__main__":
    run_parts(__doc__, coverage, noise, responses, genotypes, real_traits, mice, picture)
