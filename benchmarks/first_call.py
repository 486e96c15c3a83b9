"""What a first call costs. Each figure is from a fresh process, after `import vebjax`, with a temporary cache."""

import builtins
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import jax.numpy as jnp
import numpy as np
import psutil
from harness import in_fresh_process, report, run_parts, timed

import vebjax as vb
from vebjax.priors.families import FAMILIES

METHODS = "auto", "veb", "debiased", "moments", "mean_field", "tap", "gibbs", "langevin"
CLOSED_FORMS = [name for name in FAMILIES if name not in ("Cauchy", "StudentT", "Horseshoe")]
SHAPES = {"tap": (500, 1000), "auto": (500, 1000), "mean_field": (500, 1000), "gibbs": (500, 1000)}
TALL = 20_000, 100  # for the paper's estimators


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, VEBJAX_CACHE_DIR=folder):
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ.pop("VEBJAX_CACHE_MB", None)
        yield folder


def effects(p, random):
    return 4 * random.standard_normal(p) * (random.random(p) < 0.1)


def means_fit(prior=None, p=1000, fewer=0):
    random = np.random.default_rng(0)
    x = effects(p, random) + random.standard_normal(p)
    return functools.partial(vb.fit_normal_means, x[fewer:], 1.0, prior)


def regression_fit(method="auto", shape=None, fewer=0):
    random, (n, p) = np.random.default_rng(0), shape or SHAPES.get(method, TALL)
    X = random.standard_normal((n, p)) / np.sqrt(n)
    y = X @ effects(p, random) + random.standard_normal(n)
    prior = vb.Normal if method == "langevin" else None
    return functools.partial(vb.fit, X[fewer:, fewer:], y[fewer:], prior, method=method)


def own_density_fit():
    return means_fit(vb.from_log_density(lambda b, scale: -(jnp.abs(b / scale) ** 1.5), {"scale": 1.0}))


def with_summary(fit):
    with warnings.catch_warnings(action="ignore", category=vb.VebjaxWarning):
        result = fit()
    result.summary()
    return result.method


@contextlib.contextmanager
def import_times():
    """A list of the seconds of each import statement, bar those within another. pandas and SciPy come on first use."""
    spans, real = [], builtins.__import__

    def timed_import(*arguments, **options):
        earlier = len(spans)
        seconds, module = timed(lambda: real(*arguments, **options))
        spans[earlier:] = [seconds]
        return module

    with mock.patch("builtins.__import__", timed_import):
        yield spans


def first_and_warm(build):
    call = functools.partial(with_summary, build())
    with import_times() as spans:
        first, method = timed(call)
    return first, sum(spans), min(timed(call)[0] for _ in range(2)), method


def report_excess(label, build, most):
    (first, imports, warm, method), _ = in_fresh_process(first_and_warm, build)
    details = f"by {method}; warm {warm:.2f} s; imports on first use {imports:.2f} s"
    report(f"{label} ({details}): seconds more than warm, with those", first - warm, most=most)


def fit_each(builds):
    for build in builds:
        with_summary(build())


def similar(_):
    """Three rows and columns fewer than a problem that another process has fitted."""
    builds = {f"fit, {method}": functools.partial(regression_fit, method) for method in METHODS}
    builds |= {f"means, {name}": functools.partial(means_fit, FAMILIES[name]) for name in CLOSED_FORMS}
    with empty_cache():
        in_fresh_process(fit_each, list(builds.values()))
        for label, build in builds.items():
            report_excess(label, functools.partial(build, fewer=3), 0.5)


def cold(_):
    cases = [
        ("default normal means, p = 1,000", means_fit, 2.5),
        ("default fit, 60 × 30", functools.partial(regression_fit, shape=(60, 30)), 2.5),
        ("default fit, 20,000 × 100", functools.partial(regression_fit, shape=TALL), 2.5),
        ("default fit, 500 × 1,000", regression_fit, 2.5),
        ("normal means, Horseshoe", functools.partial(means_fit, vb.Horseshoe), 5),
        ("normal means, a user's density", own_density_fit, 5),
    ]
    for case in cases:
        with empty_cache():
            report_excess(*case)


def command(_):
    from sklearn.datasets import load_diabetes

    with empty_cache() as folder:
        load_diabetes(as_frame=True, scaled=False).frame.to_csv(path := f"{folder}/diabetes.csv", index=False)
        words = [sys.executable, "-m", "vebjax", "fit", path, "--response", "target", "--out", f"{folder}/o"]
        first, *later = (timed(lambda: subprocess.run(words, check=True, capture_output=True))[0] for _ in range(4))
    report(f"vebjax fit on diabetes, with its plot (first {first:.1f} s): seconds in all", np.median(later), most=2.5)


def fit_sizes(build, sizes):
    """The seconds, and the resident GB after each fit."""
    resident = []

    def run():
        for p in sizes:
            with_summary(build(p))
            resident.append(psutil.Process().memory_info().rss / 1e9)

    return timed(run)[0], resident


def means_of(p):
    return means_fit(p=p)


def regression_of(p):
    return regression_fit(shape=(2 * p, p))


def sizes(_):
    with empty_cache():
        (seconds, _), peak = in_fresh_process(fit_sizes, means_of, range(100, 400))
    report("normal means at every p from 100 to 399: seconds", seconds, most=30)
    report("GB", peak, most=1)


def memory(_):
    """In random order, so that the last fits are no larger than the first."""
    shuffled = np.random.default_rng(0).permutation(range(200, 500)).tolist()
    with empty_cache():
        (_, resident), _ = in_fresh_process(fit_sizes, regression_of, shuffled)
    report("fit at every p from 200 to 499: GB at the end", resident[-1])
    report("GB gained over the last 100", resident[-1] - resident[-101], most=0.1)


def run_study():
    grid = [(100 * p, p) for p in (25, 50, 100, 200)]
    study = functools.partial(vb.simulate.study, vb.SpikeSlab(0.5, 1.0), grid, replications=100)
    return timed(functools.partial(study, methods=["veb", "debiased", "mean_field"]))[0]


def study(_):
    with empty_cache():
        for label, most in (("cold", 15), ("the next time", 5)):
            seconds, _ = in_fresh_process(run_study)
            report(f"three methods at four sizes, 100 replications each, {label}: seconds", seconds, most=most)


def cost_of_padding(build):
    """Warm calls with and without padding take turns, so that both meet the same noise."""
    call, times = functools.partial(with_summary, build()), []
    for _ in range(15):
        with mock.patch("vebjax.numerics.padding.padded", lambda size, *_: size):
            exact = timed(call)[0]
        times.append((exact, timed(call)[0]))
    exact, padded = np.median(times[1:], axis=0)
    return padded / exact - 1


def padding(_):
    """At sizes that gain the most columns."""
    cases = {f"normal means, p = {p:,}": functools.partial(means_fit, p=p) for p in (3, 65, 1025, 2**18 + 1)}
    cases["tap, 514 × 257"] = functools.partial(regression_fit, "tap", (514, 257))
    cases["mean_field, 514 × 257"] = functools.partial(regression_fit, "mean_field", (514, 257))
    with empty_cache():
        for label, build in cases.items():
            report(f"{label}: warm time that padding adds, as a share", cost_of_padding(build), most=0.15)


if __name__ == "__main__":
    run_parts(__doc__, similar, cold, command, sizes, memory, study, padding)
