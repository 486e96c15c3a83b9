"""Replications a second at p = 200 on this machine's accelerator, beside its CPU."""

import os

import jax
from harness import in_fresh_process, report, run_parts, warm

import vebjax as vb

COUNTS = {"veb": 2**18, "tap": 2**13, "gibbs": 2**7, "langevin": 2**12}  # a CPU is given a sixteenth


def rates(dtype):
    device, results = jax.devices()[0], {}
    for method, count in COUNTS.items():
        count //= 16 if device.platform == "cpu" else 1
        prior = vb.Normal(0.0, 1.0) if method == "langevin" else vb.SpikeSlab(0.5, 1.0)
        statistics = vb.simulate.replicate(prior, 40_000, 200, count)[:4]
        seconds, _ = warm(
            lambda s=statistics, p=prior, m=method: vb.fit_gram(*s, p, method=m, sigma2=1.0, dtype=dtype), 1
        )
        results[method] = count / seconds
    return device.device_kind, results


def devices(_):
    for platform in ("", "cpu"):
        os.environ["JAX_PLATFORMS"] = platform
        for dtype in ("float64", "float32"):
            (kind, results), _ = in_fresh_process(rates, dtype)
            for method, rate in results.items():
                report(f"{kind}, {dtype}, {method}", rate, 2e6 if "H100" in kind and method == "veb" else -float("inf"))
        if kind == "cpu":
            break


if __name__ == "__main__":
    run_parts(__doc__, devices)
