"""Figures of a fit to variants. They need matplotlib: `pip install "vebjax[plots]"`."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vebjax.genetics.scores import fitted_variants
from vebjax.genetics.screening import FREQUENCY_GAP
from vebjax.genetics.variants import chromosome_order
from vebjax.results.fit import Fit

_COLORS, _ACCENT, _FAINT = ("#1f5fa8", "#7fb0dd"), "#d1495b", "0.6"
_MOST_POINTS = 50_000  # more only take time to draw on top of each other
_NAMED, _LEAST_NAMED = 5, 0.5  # how many variants are named, from what probability
_NAME_SPACING = 0.04  # of the axis, so that names do not collide
_CHROMOSOME_GAP = 0.01  # of the genome
_MOST_TICKS = 30
_LONGEST_LABEL = 20


def _literal(text: str) -> str:
    return str(text)[:_LONGEST_LABEL].replace("$", r"\$")


def _thinned(count: int) -> np.ndarray:
    return np.arange(0, count, count // _MOST_POINTS + 1)


def _lay_out_genome(axes: Axes, variants: pd.DataFrame, rank: np.ndarray) -> np.ndarray:
    """Label the horizontal axis, and give each variant's place on it."""
    is_placed = variants["position"].nunique() > 1
    position = variants["position"] / 1e6 if is_placed else variants.index.to_series()
    if rank.max() == 0:
        name = _literal(variants["chromosome"].iloc[0])
        axes.set_xlabel(f"position on chromosome {name} (Mb)" if is_placed else "variant")
        return position.to_numpy()
    spans = position.groupby(rank).agg(["min", "max"])
    lengths = spans["max"] - spans["min"]
    widths = lengths + (_CHROMOSOME_GAP * lengths.sum() or 1)
    starts = widths.cumsum() - widths
    ticks = slice(None, None, -(-len(spans) // _MOST_TICKS))
    names = variants["chromosome"].groupby(rank).first().map(_literal)
    axes.set_xticks((starts + lengths / 2).iloc[ticks], names.iloc[ticks], fontsize=8)
    axes.set_xlabel("chromosome")
    return position.to_numpy() + (starts - spans["min"]).to_numpy()[rank]


def _draw_inclusion(axes: Axes, fit: Fit) -> None:
    variants = fitted_variants(fit)
    rank = chromosome_order(variants["chromosome"])
    place, chance = _lay_out_genome(axes, variants, rank), 1 - fit.lfsr if fit.pip is None else fit.pip
    likeliest = np.argsort(-chance, kind="stable")[:_MOST_POINTS]
    shown = np.union1d(likeliest, _thinned(len(chance)))
    for parity, color in enumerate(_COLORS):
        own = shown[rank[shown] % 2 == parity]
        axes.plot(place[own], chance[own], ".", color=color, markersize=5)
    named: list[int] = []
    for j in likeliest[chance[likeliest] > _LEAST_NAMED]:
        if len(named) < _NAMED and np.all(np.abs(place[named] - place[j]) > _NAME_SPACING * np.ptp(place)):
            named.append(j)
            label = _literal((fit.names or variants["id"])[j])
            axes.annotate(label, (place[j], chance[j]), (0, 5), textcoords="offset points", fontsize=7, rotation=40)
    what = "Probability that the sign is right" if fit.pip is None else "Inclusion probability"
    axes.set(title=f"{what}, by position", ylabel="probability", ylim=(-0.02, 1.2), yticks=np.linspace(0, 1, 6))


def _draw_frequencies(axes: Axes, gwas: np.ndarray, panel: np.ndarray, used: np.ndarray) -> None:
    for offset in (-FREQUENCY_GAP, FREQUENCY_GAP):
        axes.axline((0, offset), slope=1, color=_FAINT, linewidth=1, linestyle=":")
    for rows, color, label in ((used, _COLORS[0], "used"), (~used, _ACCENT, "dropped")):
        if len(shown := np.flatnonzero(rows)[_thinned(rows.sum())]):
            axes.plot(panel[shown], gwas[shown], ".", color=color, markersize=3, label=f"{label}: {rows.sum():,}")
    axes.set(title="Effect allele frequency", xlabel="in the panel", ylabel="in the GWAS", xlim=(0, 1), ylim=(0, 1))
    axes.legend(frameon=False, loc="upper left", markerscale=3)


def plot_variants(fit: Fit) -> Figure:
    """Inclusion probabilities by position; and after `fit_gwas`, the file's frequencies against the panel's."""
    frequencies = fit.metadata.get("frequencies")
    if frequencies is None or not len(frequencies["gwas"]):
        figure, left = plt.subplots(figsize=(11, 4.5))
    else:
        figure, (left, right) = plt.subplots(1, 2, figsize=(13, 4.5), width_ratios=(2, 1))
        _draw_frequencies(right, **frequencies)
    figure.subplots_adjust(0.06, 0.12, 0.97, 0.92, wspace=0.18)
    _draw_inclusion(left, fit)
    return figure
