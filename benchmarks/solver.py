"""The θ-solver beside R's optim, SciPy and ashr."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import call_r, in_fresh_process, report, run_parts, timed, warm
from scipy import optimize, stats

import vebjax as vb

SPIKE = vb.SpikeSlab(0.5, 1.0), {"bounds": {"scale": (0.2, 5)}}
MIXTURE = (
    vb.NormalMixture([0.5, 0.5], [-1, 1], [1, 0.5]),
    {"fixed": ("weights", "scales"), "bounds": {"means": (-2, 2)}},
)


def scipy_spike(t, d):
    square = t * t

    def loss(x):
        share = 1 / (1 + d * x[1] ** 2)
        inverse = np.exp(-square * x[1] ** 2 * share / 2)
        slab = np.sqrt(share)
        total = x[0] * inverse + (1 - x[0]) * slab
        gradient = (
            np.sum((inverse - slab) / total),
            (1 - x[0]) * x[1] * np.sum(slab / total * share * (square * share - d)),
        )
        return -np.log(total).sum() - x[1] ** 2 * (square @ share) / 2, -np.array(gradient)

    return -optimize.minimize(loss, [0.5, 1], jac=True, method="L-BFGS-B", bounds=[(0, 1 - 1e-12), (0.2, 5)]).fun


def scipy_mixture(t, d):
    variances = np.array([[1], [0.25]])
    share = 1 / (1 + d * variances)
    constant = (t * t * variances * share + np.log(share)) / 2 - np.log(2)

    def loss(x):
        heights = np.exp(constant + x[:, None] * (t - d * x[:, None] / 2) * share)
        total = heights.sum(axis=0)
        return -np.log(total).sum(), -((t - d * x[:, None]) * share * heights) @ (1 / total)

    return -optimize.minimize(loss, [-1, 1], jac=True, method="L-BFGS-B", bounds=[(-2, 2)] * 2).fun


def replications(options):
    for (prior, search), peer in ((SPIKE, scipy_spike), (MIXTURE, scipy_mixture)):
        XtX, t, *_ = vb.simulate.replicate(prior, 40_000, 200, 4000)
        d, rows = np.diag(XtX), np.ascontiguousarray(t.T)

        def front_door(prior=prior, search=search, x=t / d[:, None], se=d**-0.5):
            fit = vb.fit_normal_means(x, se, prior, **search)
            return fit.stderr, fit.coef

        solve = vb.batch(lambda t, prior=prior, search=search, d=d: vb.estimate(prior, t, d, **search))
        with jax.enable_x64(True):
            ours, found = warm(lambda solve=solve, rows=rows: solve(rows), 9)
        theirs, values = timed(lambda peer=peer, rows=rows, d=d: [peer(row, d) for row in rows])
        in_r = call_r(options, "optim_loop", t=t, d=d, mixture=peer is scipy_mixture)
        report(f"{prior.name}: µs a fit", ours / 4000 * 1e6)
        report("  share at or above both peers' maxima", np.mean(found.objective > np.maximum(values, in_r[1:]) - 1e-6))
        report("  times R's optim", in_r[0] / ours, 30)
        report("  times SciPy", theirs / ours, 25)
        report("  fit_normal_means with errors and means, times SciPy", theirs / warm(front_door, 9)[0], 15)


def global_maximum(_):
    random, p = np.random.default_rng(1), 200
    se = random.uniform(0.5, 1.5, (500, p))
    effects = (
        random.standard_normal((500, p))
        * random.uniform(0.2, 2, (500, 1))
        * (random.random((500, p)) < random.uniform(0, 0.2, (500, 1)))
    )
    x = effects + se * random.standard_normal((500, p))
    shares, scales, best = (
        np.append(0, np.geomspace(1e-3, 1, 100))[:, None, None],
        np.geomspace(0.01, 10, 100)[:, None],
        [],
    )
    for row, errors in zip(x, se, strict=True):
        spike, slab = stats.norm.pdf(row, 0, errors), stats.norm.pdf(row, 0, np.hypot(errors, scales))
        best.append(np.log((1 - shares) * spike + shares * slab).sum(-1).max())
    report(
        "share within 1e-6 of a grid search",
        np.mean(vb.fit_normal_means(x.T, se.T).log_likelihood > np.array(best) - 1e-6),
        0.99,
    )


def means(p):
    random = np.random.default_rng(0)
    se = random.uniform(0.5, 1.5, p)
    return 2 * random.laplace(size=p) * (random.random(p) < 0.2) + se * random.standard_normal(p), se


def time_means(name, p):
    own = vb.from_log_density(lambda b, scale: -(jnp.abs(b / scale) ** 1.5), {"scale": 1.0}, null_weight=0.5)
    prior, (x, se) = {"start": SPIKE[0], "own": own}.get(name) or getattr(vb, name), means(p)
    first, fit = timed(lambda: vb.fit_normal_means(x, se, prior))
    seconds = [timed(lambda: vb.fit_normal_means(x, se, prior))[0] for _ in range(1 if name == "own" else 3)]
    return first, np.median(seconds), fit.log_likelihood


def million(_):
    (first, ours, _), peak = in_fresh_process(time_means, "start", 10**6)
    x, se = means(10**6)
    report("a million means, seconds", ours)
    report("  times SciPy", timed(lambda: scipy_spike(x / se**2, se**-2))[0] / ours, 2)
    report("  first call, seconds", first, most=5)
    report("  GB", peak, most=1)


def families(options):
    for p in (10**5, 10**6):
        names = ["SpikeSlab", "SpikeLaplace", "ScaleMixture"] + ["own"] * (p == 10**5)
        runs = {name: in_fresh_process(time_means, name, p) for name in names}
        seconds = {name: run[0][1] for name, run in runs.items()}
        print(f"p = {p}: seconds", {name: round(float(value), 3) for name, value in seconds.items()})
        report("  SpikeLaplace over SpikeSlab", seconds["SpikeLaplace"] / seconds["SpikeSlab"], most=3)
        if "own" in seconds:
            report("  own density over SpikeSlab", seconds["own"] / seconds["SpikeSlab"], most=100)
        report("  GB", max(run[1] for run in runs.values()), most=2)
        x, se = means(p)
        theirs, log_likelihood = call_r(options, "ash", x=x, se=se)
        report("  ScaleMixture, times ashr", theirs / seconds["ScaleMixture"], 10)
        report("  log-likelihood above ashr's", runs["ScaleMixture"][0][2] - log_likelihood, 0)


if __name__ == "__main__":
    run_parts(__doc__, replications, global_maximum, million, families)
