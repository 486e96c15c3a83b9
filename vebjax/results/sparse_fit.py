"""The result of the shrinkage paper's variable selection."""

import dataclasses
from collections import Counter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from vebjax.io import validation as check
from vebjax.posterior.sampled import SampledPosterior
from vebjax.results.estimates import Interval
from vebjax.results.fit import Fit

if TYPE_CHECKING:
    import pandas as pd

    from vebjax.results.report import Summary


def selections(posterior: SampledPosterior, thresholds: np.ndarray) -> np.ndarray:
    """(draws, p): where |β|/σ passes each draw's threshold."""
    return np.abs(posterior.beta_draws[0]) > (thresholds * np.sqrt(posterior.sigma2_draws[0]))[:, None]


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class SparseFit(Fit):
    """A `Fit` with a selected model."""

    KIND = "SparseFit"
    thresholds: np.ndarray  # a for each draw: it varies only where λ is learned
    added: np.ndarray  # (3, p): each column's least-squares estimate, its error and its degrees of freedom

    @property
    def _posterior(self) -> SampledPosterior:
        return cast(SampledPosterior, self.parts[0].posterior)

    @property
    def threshold(self) -> float:
        """a: a draw selects the columns with |βⱼ|·sd(xⱼ)/σ > a."""
        return float(np.median(self.thresholds))

    @property
    def _selections(self) -> np.ndarray:
        return selections(self._posterior, self.thresholds) & ~self.constant

    @property
    def selection_prob(self) -> np.ndarray:
        """(p,): the share of draws that select each column."""
        return self._selections.mean(axis=0)

    @property
    def selected(self) -> np.ndarray:
        """(p,): the columns that most draws select."""
        return self.selection_prob > 0.5

    @property
    def sparse_draws(self) -> np.ndarray:
        """The sparsified posterior, (draws, p): each draw with its unselected coefficients set to zero."""
        return self._posterior.beta_draws[0] * self._selections / self.layout.scale

    @property
    def sparse_coef(self) -> np.ndarray:
        """(p,): the mean of `sparse_draws`."""
        return self.sparse_draws.mean(axis=0)

    def top_models(self, count: int = 5) -> "pd.DataFrame":
        """The `count` sets of columns that draws select most often."""
        import pandas as pd

        names, draws = self.names or range(len(self.coef)), self._selections
        models = Counter(tuple(names[j] for j in np.flatnonzero(row)) for row in draws).most_common(count)
        table = [(model, times / len(draws)) for model, times in models]
        return pd.DataFrame(table, columns=["columns", "probability"])

    def added_interval(self, level: float = 0.95) -> Interval:
        """(low, high), each (p,): from adding each unselected column alone to the selected model; NaN for the selected.

        Their quantile intervals are as narrow as the prior, so they cannot say how large a missed effect might be.
        """
        from scipy.special import stdtrit

        estimate, error, freedom = self.added
        half = stdtrit(freedom, (1 + check.probability("level", level)) / 2) * error
        return (estimate - half) / self.layout.scale, (estimate + half) / self.layout.scale

    def columns(self) -> dict[str, np.ndarray]:
        return super().columns() | {"selection_prob": self.selection_prob, "selected": self.selected}

    def to_frame(self, level: float | None = 0.95) -> "pd.DataFrame":
        """`low` and `high` are posterior quantiles; `added_low` and `added_high` are those of `added_interval`."""
        table = super().to_frame(level)
        if level is not None:
            table["added_low"], table["added_high"] = self.added_interval(level)
        return table

    def summary(self, level: float = 0.95) -> "Summary":
        """That of a `Fit`, with the selected model in place of the strongest effects."""
        summary, table = super().summary(level), self.to_frame(level)
        lines = [line for line in summary.lines if not line.startswith("Selected at")]
        rule = f"|β|·sd(x)/σ > {self.threshold:.3g} in over half the draws"
        lines.append(f"Selected: {self.selected.sum()} of {len(table)}, by {rule}.")
        chosen = table.loc[table["selected"], ["coef", "selection_prob", "low", "high"]]
        others = table.loc[~table["selected"], ["selection_prob", "added_low", "added_high"]]
        others = others.nlargest(5, "selection_prob")
        tables = {name: rows for name, rows in summary.tables.items() if name != "Strongest effects"} | {
            f"Selected variables, with {level:.0%} posterior quantile intervals": chosen,
            f"Likeliest unselected, with {level:.0%} intervals from adding each to the selected model": others,
            "Most frequent models": self.top_models(3),
        }
        return type(summary)(summary.heading, lines, {name: rows for name, rows in tables.items() if len(rows)})

    def plot(self, response: int = 0) -> Any:
        """A matplotlib figure of the selection probabilities and both kinds of interval."""
        from vebjax.results.plots import plot_selection

        return plot_selection(self, self.selection_prob, self.selected, self.added_interval())
