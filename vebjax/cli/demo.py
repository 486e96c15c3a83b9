import time

import numpy as np
import pandas as pd

import vebjax as vb
from vebjax.cli import options

_N, _P, _REPLICATIONS = 40_000, 200, 4000


def demo(seed: options.Seed = 0) -> None:
    """Simulate, fit, and print the truth beside the estimates."""
    truth = vb.SpikeSlab(0.8, 3.0)
    X, y, beta = vb.simulate.dataset(truth, _N, _P, seed=seed)
    print(f"Simulated y = Xβ + noise with n = {_N}, p = {_P} and β ~ {truth}. Fitting ...", flush=True)
    fit = vb.fit(X, y, seed=seed)
    table = {
        name: (float(value), getattr(fit.prior, name), fit.stderr[name]) for name, value in truth.parameters().items()
    }
    table["sigma2"] = 1.0, fit.sigma2, np.nan
    print(f"\nThe prior, learned by {fit.method}:")
    print(pd.DataFrame(table, ["truth", "estimate", "stderr"]).T.to_string(float_format="{:.3f}".format, na_rep=""))
    effects = pd.DataFrame({"truth": beta, "estimate": fit.coef, "sd": fit.coef_sd, "pip": fit.pip})
    print("\nThe largest effects:")
    print(effects.iloc[np.argsort(-np.abs(fit.coef))[:5]].to_string(float_format="{:.2f}".format))

    XtX, Xty, yty, n, _ = vb.simulate.replicate(truth, _N, _P, _REPLICATIONS, seed=seed)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        fits = vb.fit_gram(XtX, Xty, yty, n, truth, method="veb", sigma2=1.0)
        seconds.append(time.perf_counter() - start)
    means = ", ".join(f"{name} {np.mean(value):.3f}" for name, value in fits.prior.parameters().items())
    print(
        "\n"
        f"{_REPLICATIONS} replications: {_REPLICATIONS / seconds[1]:,.0f} fits a second, "
        f"after {seconds[0]:.1f} s to compile."
    )
    print(f"{fits.converged.sum()} converged, with mean {means}.")
