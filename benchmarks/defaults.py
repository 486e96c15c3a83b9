"""Default fits of data that bend the model: mixed units, few coefficients, and effects of other forms."""

import itertools
import warnings

import numpy as np
from harness import report, run_parts, timed

import vebjax as vb


def covers(interval, truth):
    return np.mean((interval[0] <= truth) & (truth <= interval[1]))


def units(_):
    """Squared error of Xβ̂ and of β̂, over that of the better of `standardize=True` and `False`."""
    warnings.simplefilter("ignore", vb.ConvergenceWarning)
    random, (n, p) = np.random.default_rng(11), (250, 40)
    settings = {
        "own units, six decades": (lambda: 10 ** random.uniform(-2, 4, p), 1),
        "one unit, spreads over a decade": (lambda: 10 ** random.uniform(-0.5, 0.5, p), 0),
        "one unit, spreads over two decades": (lambda: 10 ** random.uniform(-1, 1, p), 0),
    }
    for (name, (draw_spread, exponent)), share in itertools.product(settings.items(), (1, 0.25)):
        errors = np.zeros((3, 2))
        for _ in range(30):
            spread = draw_spread()
            beta = random.standard_normal(p) * (random.random(p) < share) / spread**exponent
            beta *= np.sqrt(3 / np.sum((beta * spread) ** 2))
            X = random.standard_normal((n, p)) * spread
            y = X @ beta + random.standard_normal(n)
            for k, standardize in enumerate(("auto", True, False)):
                gap = vb.fit(X, y, standardize=standardize, max_sweeps=2000).coef - beta
                errors[k] += np.sum((gap * spread) ** 2), np.sum((gap * spread**exponent) ** 2)
        for what, ratio in zip(("predictions", "effects"), errors[0] / errors[1:].min(axis=0), strict=True):
            report(f"{name}, {share:.0%} non-zero: {what}", ratio, most=1.1)


def rescaling(options):
    from statsmodels.datasets import longley

    diabetes, economy = np.load(options.data / "diabetes.npz"), longley.load()
    for name, X, y in (("diabetes", diabetes["X"], diabetes["y"]), ("Longley", economy.exog, economy.endog)):
        X, y = np.array(X), np.array(y)
        base, columns = vb.fit(X, y).pip, np.arange(X.shape[1])
        moves = [vb.fit(X * np.where(columns == j, by, 1), y).pip - base for j in columns for by in (1e3, 1e-3)]
        report(f"{name}: the largest move of an inclusion probability", np.abs(moves).max(), most=0.15)


def few_coefficients(_):
    """Effects of two or three standard errors, or normal with an SD of three; the worst of the settings."""
    warnings.simplefilter("ignore", vb.ConvergenceWarning)
    random, worst = np.random.default_rng(12), {}
    for p, share, size in itertools.product((5, 10, 20), (0.2, 0.4, 0.6), (2, 3, None)):
        sizes = 3 * random.standard_normal((400, p)) if size is None else size * random.choice([-1, 1], (400, p))
        beta = sizes * (np.arange(p) < share * p)
        fits = {"normal means": vb.fit_normal_means((beta + random.standard_normal(beta.shape)).T, 1.0)}
        for n, count in ((2000, 400), (60, 100)):
            X = random.standard_normal((n, p)) / np.sqrt(n)
            fits[f"fit, n = {n}"] = vb.fit(X, X @ beta[:count].T + random.standard_normal((n, count)))
        for name, fit in fits.items():
            chosen = fit.select(0.05)
            rate = np.mean((chosen & (beta[: len(chosen)] == 0)).sum(axis=1) / np.maximum(chosen.sum(axis=1), 1))
            worst[name] = max(worst.get(name, (0,)), (rate, p, share, size or 0))
    for name, (rate, *setting) in worst.items():
        report(f"{name}: false discovery rate at p, share, size = {setting}", rate, most=0.06)


def few_means(_):
    random = np.random.default_rng(13)
    truths = [vb.Normal(0, scale) for scale in (0.5, 1, 2)]
    truths += [vb.SpikeSlab(weight, scale) for weight, scale in itertools.product((0.5, 0.8), (1, 2, 3))]
    for truth, p in itertools.product(truths, (15, 20)):
        beta = truth.scale * random.standard_normal((1000, p))
        beta *= random.random(beta.shape) > getattr(truth, "null_weight", 0)
        fit = vb.fit_normal_means((beta + random.standard_normal(beta.shape)).T, 1.0, type(truth))
        report(f"{p} means from {truth}: coverage", covers(fit.coef_interval(), beta), 0.9 if truth.has_null else 0.92)


def other_forms(options):
    random, errors = np.random.default_rng(14), np.zeros((2, 2))
    for _ in range(20):
        beta, se = random.normal(0.3, 0.03, 700), random.uniform(0.02, 0.2, 700)
        x = beta + se * random.standard_normal(700)
        errors[0] += [np.sum((vb.fit_normal_means(x, se, prior).coef - beta) ** 2) for prior in (None, vb.Normal)]
        se = np.exp(random.normal(0, 0.8, 700))
        beta = 2 * se * random.standard_normal(700)
        x = beta + se * random.standard_normal(700)
        errors[1] += [np.sum((coef - beta) ** 2) for coef in (vb.fit_normal_means(x, se).coef, 0.8 * x)]
    report("off-centre means: error over Normal's", errors[0, 0] / errors[0, 1], most=1.1)
    report("effects proportional to their errors: error over the oracle's", errors[1, 0] / errors[1, 1], most=1.1)
    for name in ("woba", "neighbourhoods"):
        data = np.load(options.data / f"normalmeans_{name}.npz")
        fits = [vb.fit_normal_means(data["x"], data["s"], prior) for prior in (None, vb.SpikeSlab, vb.Normal)]
        print(f"{name}: {fits[0].prior}; log-likelihoods of it, SpikeSlab and Normal:", end=" ")
        print(*(f"{fit.log_likelihood:.2f}" for fit in fits), flush=True)


def real_data(options):
    for name in (
        "diabetes",
        "eyedata",
        "wheat",
        "mice_chr19",
        "N3finemapping",
        "riboflavin",
        "leukemia",
        "breast_cancer",
    ):
        data = np.load(options.data / f"{name}.npz")
        seconds, fit = timed(lambda data=data: vb.fit(data["X"], data["y"]))
        print(f"{name}: {fit}, {fit.status} in {seconds:.1f} s, spread exponent {fit.spread_exponent}")
        print(*(f"    {line[:100]}" for line in fit.summary().lines[3:]), sep="\n", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, units, rescaling, few_coefficients, few_means, other_forms, real_data)
