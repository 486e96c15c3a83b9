"""Compare prior families on the same data."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from vebjax.results.fit import Fit

if TYPE_CHECKING:
    import pandas as pd


def _size(fit: Fit) -> int:
    """How many parameters the fit uses."""
    spec = fit.parts[0].posterior.spec
    if spec.free and (mixture := fit.prior.fixed_components) is not None:
        return int(np.sum(mixture.weights > 1e-8)) - 1
    return len(spec.theta_names)


def compare(fits: Iterable[Fit] | Mapping[str, Fit]) -> "pd.DataFrame":
    """A table of fits to the same data, best AIC first. A grid counts one parameter for each weight that it uses.

    Args:
        fits: of one problem each, by a method that has a likelihood; in a list, or by name.

    >>> vb.compare(vb.fit_normal_means(x, se, family) for family in (vb.Normal, vb.SpikeSlab, vb.StudentT))
    """
    import pandas as pd

    named = list(fits.items()) if isinstance(fits, Mapping) else [(fit.prior.name, fit) for fit in fits]
    table = []
    for name, fit in named:
        if fit.layout.batched:
            raise ValueError(f"compare takes fits of one problem each, but {name} is a batch")
        if fit.log_likelihood is None:
            raise ValueError(f"{name} was fitted by {fit.method}, which has no likelihood: fit each with method='tap'")
        size = _size(fit)
        aic = 2 * size - 2 * fit.log_likelihood
        table.append((fit.method, fit.converged, size, fit.log_likelihood, aic, fit.select().sum()))
    if len({(fit.layout.n, len(fit.coef), fit.method) for _, fit in named}) > 1:
        raise ValueError("likelihoods compare only on the same data and by the same method, and these fits differ")
    columns = ["method", "converged", "parameters", "log_likelihood", "aic", "selected"]
    frame = pd.DataFrame(table, pd.Index([name for name, _ in named], name="prior"), columns).sort_values("aic")
    return frame.assign(delta_aic=frame["aic"] - frame["aic"].min())
