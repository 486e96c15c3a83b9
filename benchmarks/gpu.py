"""Fits a second at p = 200 on this machine's accelerator, beside its CPU, as the table in docs/benchmarks.md."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from harness import report, run_parts, timed

import vebjax as vb
from vebjax.numerics.devices import CORES

N, P = 40_000, 200
PRIOR = vb.SpikeSlab(0.5, 1.0)
LEAST_SECONDS = 1.0  # for which a warm call is repeated
H100_GOAL = 2e6


def on_device(count, dtype):
    gram, xty = vb.simulate.replicate(PRIOR, N, P, count)[:2]
    jax.config.update("jax_enable_x64", dtype == "float64")
    t, d = jax.device_put(xty.T.astype(dtype)), gram.diagonal().astype(dtype)
    return functools.partial(vb.batch(lambda t: vb.estimate(PRIOR, t, d)), t)


def from_gram(count, dtype, method, prior):
    statistics = vb.simulate.replicate(prior, N, P, count)[:4]
    return functools.partial(vb.fit_gram, *statistics, prior, method=method, sigma2=1.0, dtype=dtype, progress=False)


def from_means(count, dtype):
    gram, xty = vb.simulate.replicate(PRIOR, N, P, count)[:2]
    d = gram.diagonal()
    return functools.partial(vb.fit_normal_means, xty / d[:, None], d**-0.5, PRIOR, dtype=dtype)


def simulated(count, dtype):
    return functools.partial(vb.simulate.study, PRIOR, [(N, P)], replications=count, dtype=dtype, progress=False)


class Row(NamedTuple):
    label: str
    count: int  # problems in a batch
    cpu_count: int  # fewer keep a CPU busy
    build: Callable  # from the count and the dtype, the call to time


def gram_row(method, count, cpu_count, prior=PRIOR):
    return Row(f"`fit_gram`, `{method}`", count, cpu_count, functools.partial(from_gram, method=method, prior=prior))


ROWS = {
    "core": Row("`vb.batch` of `vb.estimate`, fields on the device", 2**18, 2**15, on_device),
    "veb": gram_row("veb", 2**18, 2**15),
    "means": Row("`fit_normal_means`", 2**18, 2**15, from_means),
    "study": Row("`study`, `veb`, with its draws", 2**18, 2**15, simulated),
    "tap": gram_row("tap", 2**16, 2**13),
    "mean_field": gram_row("mean_field", 2**14, 2**11),
    "langevin": gram_row("langevin", 2**13, 2**9, vb.Normal(0.0, 1.0)),
    "gibbs": gram_row("gibbs", 2**10, 2**4),
    "single": gram_row("tap", 1, 1),
}


@functools.lru_cache(maxsize=1)
def compiled_call(part, dtype):
    row = ROWS[part]
    count = row.cpu_count if jax.default_backend() == "cpu" else row.count
    call = row.build(count, dtype)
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
    row = ROWS[part]
    table.append([row.label, f"{row.count:,} ({row.cpu_count:,})", *cells])


def main():
    with contextlib.ExitStack() as stack:
        columns = start_columns(stack)
        header = ["Fits a second", "Batch (on a CPU)", *(f"{device}, {dtype}" for device, dtype in columns)]
        table = [header, ["---"] * len(header)]
        parts = {part: functools.partial(measure, part, columns, table) for part in ROWS}
        for name, part in parts.items():
            part.__name__ = name
        run_parts(__doc__, *parts.values())
    print(f"\nJAX {jax.__version__}\n", *(f"| {' | '.join(row)} |" for row in table), sep="\n")


if __name__ == "__main__":
    main()
