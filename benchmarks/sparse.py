"""fit_sparse: selection, intervals, and speed beside numpyro's NUTS."""

import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import in_fresh_process, report, run_parts, timed
from numpyro.diagnostics import effective_sample_size
from scipy import stats
from sklearn.linear_model import LassoCV

import vebjax as vb

SETTINGS = {
    "independent": (100, 500, 0, 3),
    "equicorrelated": (100, 500, 0.5, 3),
    "ten effects": (200, 2000, 0, 10),
    "noise": (100, 500, 0, 0),
}


def simulate(n, p, rho, size, seed):
    random = np.random.default_rng(seed)
    X = np.sqrt(1 - rho) * random.standard_normal((n, p)) + np.sqrt(rho) * random.standard_normal((n, 1))
    beta = np.append(np.resize([1, 1.5, 2], size), np.zeros(p - size))
    return X, X @ beta + random.standard_normal(n), beta


def one_run(n, p, rho, size, seed, **options):
    X, y, beta = simulate(n, p, rho, size, seed)
    seconds, fit = timed(lambda: vb.fit_sparse(X, y, **options))
    row = {
        "found": fit.selected[:size].sum(),
        "false": fit.selected[size:].sum(),
        "converged": fit.converged,
        "seconds": seconds,
    }
    if not size:
        return row | {"selects nothing": not fit.selected.any()}
    low, high = np.array(fit.coef_interval())[:, :size]
    design = np.column_stack([X[:, :size], np.ones(n)])
    errors = np.sqrt(np.linalg.lstsq(design, y)[1] / (n - size - 1) * np.diag(np.linalg.inv(design.T @ design))[:size])
    row |= {"L1": np.abs(fit.coef - beta).sum(), "coverage": np.mean((low <= beta[:size]) & (beta[:size] <= high))}
    row["width over least squares"] = np.median((high - low) / (2 * stats.t.ppf(0.975, n - size - 1) * errors))
    return row | ({"lasso L1": np.abs(LassoCV().fit(X, y).coef_ - beta).sum()} if seed < 20 and not options else {})


def summarize(label, runs):
    averages = {
        key: (np.median if key.startswith(("width", "seconds")) else np.mean)([run[key] for run in runs if key in run])
        for key in runs[0]
    }
    print(
        f"{label}, {len(runs)} runs: " + ", ".join(f"{key} {value:.3g}" for key, value in averages.items()), flush=True
    )


def selection(_):
    """Targets: found ≥ 2.8 or 9.3, false ≤ 0.2, L1 ≤ a third of the lasso's, coverage ≥ 0.9, width within 25%."""
    for label, setting in SETTINGS.items():
        summarize(label, [one_run(*setting, seed) for seed in range(100)])


def scales(_):
    """The measurement behind the default λ."""
    theory = 1 / np.sqrt(99 * 500 * np.log(500))
    for lam in (theory / 2, theory, theory * 2, theory * 4, "learn"):
        summarize(
            f"equicorrelated, lam = {lam}",
            [one_run(*SETTINGS["equicorrelated"], seed, lam=lam) for seed in range(1000, 1030)],
        )


def against_nuts(_):
    X, y, _ = simulate(*SETTINGS["independent"], 0)
    vb.fit_sparse(X, y)
    seconds, fit = timed(lambda: vb.fit_sparse(X, y))
    posterior = fit.parts[0].posterior
    ours = (
        effective_sample_size(
            np.column_stack([posterior.beta_draws[0, :, :3], posterior.sigma2_draws[0]]).reshape(4, -1, 4)
        ).min()
        / seconds
    )
    design, response = (X - X.mean(axis=0)) / X.std(axis=0), y - y.mean()

    def model():
        # The non-centred form, in which NUTS does best: a t is a normal over the root of a gamma.
        sigma = numpyro.sample("sigma2", dist.InverseGamma(0.01, 0.01)) ** 0.5
        local = numpyro.sample("local", dist.Gamma(1.5, 1.5).expand([500])) ** -0.5
        beta = numpyro.deterministic(
            "beta", sigma * fit.prior.lam * local * numpyro.sample("z", dist.Normal().expand([500]))
        )
        numpyro.sample("y", dist.Normal(design @ beta, sigma), obs=response)

    nuts = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=300, num_samples=500, progress_bar=False)
    nuts.run(jax.random.key(0))
    seconds, samples = timed(lambda: (nuts.run(jax.random.key(1)), jax.device_get(nuts.get_samples()))[1])
    # One chain, credited with both cores.
    theirs = (
        2 * effective_sample_size(np.column_stack([samples["beta"][:, :3], samples["sigma2"]])[None]).min() / seconds
    )
    report(f"effective samples a second: {ours:.0f} against NUTS's {theirs:.1f}; times", ours / theirs, 10)


def sweep_seconds(p):
    warnings.simplefilter("ignore", vb.ConvergenceWarning)
    X, y, _ = simulate(100, p, 0, 3, 0)
    vb.fit_sparse(X, y, max_sweeps=20)
    seconds, fit = timed(lambda: vb.fit_sparse(X, y, max_sweeps=128))
    return seconds / fit.steps / 4


def growth(_):
    for p in (2000, 20_000):
        seconds, peak = in_fresh_process(sweep_seconds, p)
        report(f"p = {p}: {1e6 * seconds / p:.2f} µs a coordinate a sweep; GB", peak, most=2)


def real_data(options):
    for name in ("eyedata", "riboflavin"):
        data = np.load(options.data / f"{name}.npz")
        seconds, fit = timed(lambda data=data: vb.fit_sparse(data["X"], data["y"]))
        selected = data.get("names", np.arange(len(fit.coef)))[fit.selected]
        print(
            f"{name}: {selected} selected, converged {fit.converged}, "
            f"{fit.variance_explained().estimate:.2f} explained, {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    run_parts(__doc__, selection, scales, against_nuts, growth, real_data)
