"""Figures of a fit. They need matplotlib: `pip install "vebjax[plots]"`."""

from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vebjax.numerics.arrays import rows
from vebjax.numerics.precision import precision
from vebjax.posterior.base import Posterior
from vebjax.priors.base import Prior
from vebjax.priors.evaluation import mean_density
from vebjax.results.estimates import FitEstimates, Interval
from vebjax.results.misfit import MOST_EFFECTS, prior_draws, simulate
from vebjax.results.residuals import Residuals

_SHOWN = 20  # coefficients with their intervals
_MAIN, _ACCENT, _FAINT = "#1f5fa8", "#d1495b", "0.6"


def _labels(fit: FitEstimates, columns: np.ndarray) -> list[str]:
    names = fit.names or range(len(fit.constant))
    return [str(names[j]).replace("$", r"\$")[:24] for j in columns]


def _draw_prior(axes: Axes, prior: Prior, draws: np.ndarray) -> None:
    """A prior that varies with features is shown averaged over the coefficients."""
    values, counts = np.unique(draws, return_counts=True)
    atoms, smooth = values[counts > 3], values[counts <= 3]
    if len(smooth) > 10:
        low, middle_low, middle_high, high = np.quantile(smooth, [0.002, 0.1, 0.9, 0.998])
        margin = 2 * (middle_high - middle_low)
        grid = np.linspace(max(low, middle_low - margin), min(high, middle_high + margin), 300)
        density = mean_density(prior, grid)
        axes.fill_between(grid, density, color=_MAIN, alpha=0.3)
        axes.plot(grid, density, color=_MAIN)
        axes.set(ylabel="density", ylim=(0, None))
        axes = axes.twinx() if len(atoms) else axes
    if len(atoms):
        masses = mean_density(prior, atoms)
        axes.vlines(atoms, 0, masses, color=_ACCENT)
        axes.plot(atoms, masses, "o", color=_ACCENT)
        axes.set_ylim(0, 1.05)
        axes.set_ylabel("point mass", color=_ACCENT)


def _draw_intervals(axes: Axes, places: np.ndarray, centres: np.ndarray, ends: Any, color: str, label: str) -> None:
    axes.hlines(places, *ends, color=color, label=label)
    axes.plot(centres, places, "o", color=color, markersize=4)


def _draw_fit_quality(axes: Axes, z: np.ndarray, simulated: np.ndarray) -> None:
    ranks = np.unique(np.round((len(z) - 1) * (1 + np.tanh(np.linspace(-7, 7, 600))) / 2).astype(int))
    low, expected, high = np.quantile(np.sort(simulated, axis=1)[:, ranks], [0.025, 0.5, 0.975], axis=0)
    axes.fill_between(expected, low, high, color="0.85", label="95% band")
    axes.plot(expected, expected, color=_FAINT, linewidth=1)
    axes.plot(expected, np.sort(z)[ranks], ".", color=_MAIN)
    axes.set(title="Goodness of fit", xlabel="z expected under the fitted prior", ylabel="z observed")
    if high.max() - low.min() > 60:
        axes.set_xscale("symlog", linthresh=3)
        axes.set_yscale("symlog", linthresh=3)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)


def _draw_residuals(upper: Axes, lower: Axes, residuals: Residuals, response: int) -> None:
    values = residuals.values[response]
    upper.axhline(0, color=_FAINT, linewidth=1)
    upper.plot(residuals.fitted[response], values, ".", color=_MAIN, alpha=0.6)
    upper.set(title="Residuals", xlabel="fitted value", ylabel="residual, in SDs")
    upper.ticklabel_format(scilimits=(-2, 4))
    upper.locator_params(axis="x", nbins=5)
    lower.axline((0, 0), slope=1, color=_FAINT, linewidth=1)
    lower.plot(residuals.expected, values, ".", color=_MAIN)
    lower.set(title="Residuals against normal noise", xlabel="normal quantile", ylabel="residual, in SDs")


def _locate(fit: FitEstimates, response: int) -> tuple[Posterior, int]:
    """The posterior that holds a response, and its row there."""
    for part in fit.parts:
        if response >= 0 and response in part.places:
            return part.posterior, int(np.argmax(part.places == response))
    raise ValueError(f"there is no fitted response {response}")


def _effect_label(fit: FitEstimates) -> str:
    if fit.spread_exponent not in (None, 0, 1):
        return f"effect × SD^{fit.spread_exponent:g}"
    return "effect (of a standardised column)" if (fit.layout.scale != 1).any() else "effect"


def _draw_shrinkage(axes: Axes, unshrunk: np.ndarray, coef: np.ndarray) -> None:
    axes.axline((0, 0), slope=1, color=_FAINT, linewidth=1)
    axes.plot(unshrunk, coef, ".", color=_MAIN, alpha=0.6)
    axes.set(title="Shrinkage", xlabel="unshrunk estimate", ylabel="posterior mean")


def _draw_strongest(axes: Axes, labels: list[str], coef: np.ndarray, ends: np.ndarray) -> None:
    places = np.arange(len(labels))
    axes.axvline(0, color=_FAINT, linewidth=1)
    _draw_intervals(axes, places, coef, ends, _MAIN, "")
    axes.set_yticks(places, labels)
    axes.set(title="Strongest effects, with 95% intervals", ylim=(len(places) - 0.5, -0.5))


def plot_fit(fit: FitEstimates, response: int = 0) -> Figure:
    posterior, row = _locate(fit, response)
    laws, prior = rows(posterior.marginals.value, row), posterior.prior_of(row)
    # In the prior's units, where columns in different units can share an axis.
    coef, *ends = (np.atleast_2d(each)[response] * fit.layout.scale for each in (fit.coef, *fit.coef_interval()))
    strongest = np.argsort(-np.abs(coef) * np.sqrt(laws.d))[:_SHOWN]
    labels, used = _labels(fit, strongest), np.flatnonzero(~fit.constant)
    has_residuals = fit.residuals is not None and response < len(fit.residuals.value.values)

    figure, panels = plt.subplots(2, 2 + has_residuals, figsize=(11 + 4.5 * has_residuals, 8.5))
    (for_prior, for_shrinkage), (for_strongest, for_quality) = panels[:, :2]
    # A layout engine would draw everything twice.
    margin_inches = max(0.77, 0.22 + 0.1 * max(map(len, labels)))
    figure.subplots_adjust(margin_inches / figure.get_figwidth(), 0.06, 0.98, 0.96, wspace=0.45, hspace=0.24)
    for axes in (for_prior, for_shrinkage, for_strongest):
        axes.ticklabel_format(scilimits=(-2, 4))
        axes.locator_params(axis="x", nbins=5)

    some = np.random.default_rng(0).permutation(used)[:MOST_EFFECTS]
    with precision("float64"):
        _draw_prior(for_prior, prior.of_coefficients(some), prior_draws(prior.of_coefficients(some), len(some)))
    for_prior.set(title=f"Fitted prior: {prior.name}", xlabel=_effect_label(fit))
    shown = np.union1d(some, np.intersect1d(strongest, used))
    unshrunk = np.mean(laws.t[:, shown] / laws.noise_precision[:, None], axis=0) / laws.d[shown]
    _draw_shrinkage(for_shrinkage, unshrunk, coef[shown])
    _draw_strongest(for_strongest, labels, coef[strongest], np.array(ends)[:, strongest])
    for_strongest.set_xlabel(_effect_label(fit))
    _draw_fit_quality(for_quality, *simulate(posterior, row))
    if fit.residuals is not None and has_residuals:
        _draw_residuals(panels[0, 2], panels[1, 2], fit.residuals.value, response)
    return figure


def plot_selection(fit: FitEstimates, chance: np.ndarray, selected: np.ndarray, added_ends: Interval) -> Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    left.axhline(0.5, color=_FAINT, linewidth=1)
    left.scatter(np.arange(len(chance)), chance, s=np.where(selected, 24, 8), c=np.where(selected, _ACCENT, _MAIN))
    left.set(title="Selection", xlabel="column", ylabel="selection probability", ylim=(-0.03, 1.03))

    order = np.argsort(-chance, kind="stable")[: min(selected.sum() + 7, 2 * _SHOWN)]
    places, chosen = np.arange(len(order)), selected[order]
    quantile, added = np.array(fit.coef_interval())[:, order], np.array(added_ends)[:, order]
    right.axvline(0, color=_FAINT, linewidth=1)
    _draw_intervals(
        right, places[chosen], fit.coef[order][chosen], quantile[:, chosen], _ACCENT, "selected: posterior quantiles"
    )
    _draw_intervals(
        right, places[~chosen], added.mean(axis=0)[~chosen], added[:, ~chosen], _MAIN, "unselected: added to the model"
    )
    right.set_yticks(places, _labels(fit, order))
    right.set(title="95% intervals", xlabel="coefficient", ylim=(len(places) - 0.5, -0.5))
    right.legend(frameon=False)
    return figure
