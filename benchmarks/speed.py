"""Start-up, throughput, and every public entry point: first call, warm, and peak memory."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
from harness import in_fresh_process, report, run_parts, timed

import vebjax as vb
from vebjax.priors.families import FAMILIES


def seconds_of(setup, statement):
    code = f"import time; {setup}; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return np.median([float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)])


def start_up(_):
    report("import beyond jax, seconds", seconds_of("import jax", "import vebjax"), most=0.3)


def run_million():
    return timed(
        lambda: vb.simulate.study(vb.SpikeSlab(0.5, 1.0), [(40_000, 200)], replications=10**6).table["failed"][0]
    )


def million(_):
    (seconds, failed), peak = in_fresh_process(run_million)
    report(f"a million veb replications, {failed} failed: seconds", seconds, most=60)
    report("GB", peak, most=2)


def entry_points(p):
    from vebjax.sklearn import EBRegressor

    warnings.simplefilter("ignore", vb.VebjaxWarning)
    X, y, beta = vb.simulate.dataset(vb.SpikeSlab(0.9, 4.0), 2 * p, p)
    x, fit = beta + np.random.default_rng(0).standard_normal(p), vb.fit(X, y)
    calls = {
        f"means, {name}": lambda family=family: vb.fit_normal_means(x, 1.0, family).coef
        for name, family in FAMILIES.items()
    }
    calls |= {
        f"fit, {name}": lambda name=name: vb.fit(X, y, method=name).coef
        for name in ("veb", "debiased", "mean_field", "tap", "gibbs", "moments")
    }
    calls |= {
        "fit, langevin": lambda: vb.fit(X, y, vb.Normal, method="langevin").coef,
        "fit_sparse": lambda: vb.fit_sparse(X, y).coef,
        "fit_summary": lambda: vb.fit_summary(X.T @ y / y.std(), None, 2 * p, np.corrcoef(X.T)).coef,
        "EBRegressor": lambda: EBRegressor().fit(X, y),
        "fit and summary": lambda: str(vb.fit(X, y).summary()),
        "coef_interval": fit.coef_interval,
        "sample": lambda: fit.sample(100),
        "interval": lambda: fit.interval(np.ones(p)),
        "plot": fit.plot,
    }
    return pd.DataFrame({name: [timed(call)[0] for _ in range(2)] for name, call in calls.items()}, ["first", "warm"]).T


def every_entry(_):
    for p in (20, 200, 2000):
        table, peak = in_fresh_process(entry_points, p)
        print(f"p = {p}, n = {2 * p}: seconds, with a peak of {peak:.1f} GB\n{table.round(3)}", flush=True)


if __name__ == "__main__":
    os.environ["VEBJAX_CACHE_MB"] = "0"  # a first call is then one that compiles
    run_parts(__doc__, start_up, million, every_entry)
