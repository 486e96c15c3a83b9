"""Fits a second at p = 200 on this machine's accelerator, beside its CPU, as the table in docs/benchmarks.md."""

import contextlib
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from harness import report, run_parts, timed

import vebjax as vb
from vebjax.numerics.devices import CORES

N, P = 40_000, 200
PRIOR = vb.SpikeSlab(0.5, 1.0)
CPU_DIVISOR = 8  # a CPU is kept busy by a smaller batch
LEAST_SECONDS = 1.0  # for which a warm call is repeated
H100_GOAL = 2e6


def on_device(count, dtype):
    gram, xty = vb.simulate.replicate(PRIOR, N, P, count)[:2]
    jax.config.update("jax_enable_x64", dtype == "float64")
    t, d = jax.device_put(xty.T.astype(dtype)), gram.diagonal().astype(dtype)
    return functools.partial(vb.batch(lambda t: vb.estimate(PRIOR, t, d)), t)


def from_gram(count, dtype, method, prior=PRIOR):
    statistics = vb.simulate.replicate(prior, N, P, count)[:4]
    return functools.partial(vb.fit_gram, *statistics, prior, method=method, sigma2=1.0, dtype=dtype, progress=False)


def from_means(count, dtype):
    gram, xty = vb.simulate.replicate(PRIOR, N, P, count)[:2]
    d = gram.diagonal()
    return functools.partial(vb.fit_normal_means, xty / d[:, None], d**-0.5, PRIOR, dtype=dtype)


def simulated(count, dtype):
    return functools.partial(vb.simulate.study, PRIOR, [(N, P)], replications=count, dtype=dtype, progress=False)


# By part: the row's label, the size of the batch, and what builds the call to time.
ROWS = {
    "core": ("`vb.batch` of `vb.estimate`, fields on the device", 2**18, on_device),
    "veb": ("`fit_gram`, `veb`", 2**18, functools.partial(from_gram, method="veb")),
    "means": ("`fit_normal_means`", 2**18, from_means),
    "study": ("`study`, `veb`, with its draws", 2**18, simulated),
    "tap": ("`fit_gram`, `tap`", 2**16, functools.partial(from_gram, method="tap")),
    "mean_field": ("`fit_gram`, `mean_field`", 2**14, functools.partial(from_gram, method="mean_field")),
    "langevin": (
        "`fit_gram`, `langevin`",
        2**13,
        functools.partial(from_gram, method="langevin", prior=vb.Normal(0.0, 1.0)),
    ),
    "gibbs": ("`fit_gram`, `gibbs`", 2**10, functools.partial(from_gram, method="gibbs")),
    "single": ("`fit_gram`, `tap`, one problem", 1, functools.partial(from_gram, method="tap")),
}


@functools.lru_cache(maxsize=1)
def compiled_call(part, dtype):
    _, count, build = ROWS[part]
    if jax.default_backend() == "cpu":
        count = max(count // CPU_DIVISOR, 1)
    call = build(count, dtype)
    call()
    return count, call


def prepare(part, dtype):
    compiled_call(part, dtype)


def rate(part, dtype):
    (count, call), times = compiled_call(part, dtype), []
    while sum(times) < LEAST_SECONDS:
        times.append(timed(call)[0])
    return count / np.median(times)


def use(platforms):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # two processes share the accelerator
    jax.config.update("jax_platforms", platforms)


def device_name():
    return f"CPU, {CORES} cores" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind


def start_columns(stack):
    """A process for each device and precision, by (the device's name, dtype). Without an accelerator there are two."""
    started = {}
    for platforms in ("", "cpu"):
        for dtype in ("float64", "float32"):
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use, (platforms,))
            started[stack.enter_context(pool), dtype] = pool.submit(device_name)
    return {(name.result(), dtype): pool for (pool, dtype), name in started.items()}


def measure(part, columns, table, _options):
    """The columns compile together, and are then timed one at a time."""
    for job in [pool.submit(prepare, part, dtype) for (_, dtype), pool in columns.items()]:
        job.result()
    cells = []
    for (device, dtype), pool in columns.items():
        value = pool.submit(rate, part, dtype).result()
        report(f"{device}, {dtype}", value, H100_GOAL if "H100" in device and part == "core" else -np.inf)
        cells.append(f"{float(f'{value:.2g}'):,.12g}")
    label, count, _ = ROWS[part]
    table.append([label, f"{count:,}", *cells])


def main():
    with contextlib.ExitStack() as stack:
        columns = start_columns(stack)
        header = ["Fits a second", "Batch", *(f"{device}, {dtype}" for device, dtype in columns)]
        table = [header, ["---"] * len(header)]
        parts = {part: functools.partial(measure, part, columns, table) for part in ROWS}
        for name, part in parts.items():
            part.__name__ = name
        run_parts(__doc__, *parts.values())
    print(f"\nJAX {jax.__version__}\n", *(f"| {' | '.join(row)} |" for row in table), sep="\n")


if __name__ == "__main__":
    main()
