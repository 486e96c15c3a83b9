"""Replications a second at p = 200 on this machine's accelerator, beside its CPU."""

import functools
import os

import jax
from harness import in_fresh_process, report, run_parts, warm

import vebjax as vb

CORE = "vb.batch of vb.estimate, from fields on the device"
COUNTS = {"veb": 2**18, "tap": 2**14, "gibbs": 2**10, "langevin": 2**13}  # a CPU is given a sixteenth


def rates(dtype):
    device, results = jax.devices()[0], {}
    for method, count in COUNTS.items():
        count //= 16 if device.platform == "cpu" else 1
        prior = vb.Normal(0.0, 1.0) if method == "langevin" else vb.SpikeSlab(0.5, 1.0)
        statistics = vb.simulate.replicate(prior, 40_000, 200, count)[:4]
        fit = functools.partial(vb.fit_gram, *statistics, prior, method=method, sigma2=1.0, dtype=dtype)
        results[f"fit_gram, {method}"] = count / warm(fit, 1)[0]
        if method == "veb":
            results[CORE] = count / core_seconds(prior, *statistics[:2], dtype)
    return device.device_kind, results


def core_seconds(prior, gram, xty, dtype):
    with jax.enable_x64(dtype == "float64"):
        t, d = jax.device_put(xty.T.astype(dtype)), gram.diagonal().astype(dtype)
        fit_all = vb.batch(lambda t: vb.estimate(prior, t, d))
        return warm(lambda: fit_all(t), 3)[0]


def devices(_):
    for platform in ("", "cpu"):
        os.environ["JAX_PLATFORMS"] = platform
        for dtype in ("float64", "float32"):
            (kind, results), _ = in_fresh_process(rates, dtype)
            for method, rate in results.items():
                report(f"{kind}, {dtype}, {method}", rate, 2e6 if "H100" in kind and method == CORE else -float("inf"))
        if kind == "cpu":
            break


if __name__ == "__main__":
    run_parts(__doc__, devices)
