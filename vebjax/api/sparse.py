"""`fit_sparse`: the shrinkage paper's variable selection and intervals, for p ≫ n with few large effects."""

import dataclasses
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from vebjax.api.refinement import fit_checked
from vebjax.api.regression import checked_options, checked_spec, prepare
from vebjax.io import validation as check
from vebjax.methods.gibbs.method import fit_gibbs
from vebjax.methods.registry import Part
from vebjax.model.regression import Regression
from vebjax.numerics.precision import precision
from vebjax.priors.base import Prior
from vebjax.priors.horseshoe import Horseshoe
from vebjax.priors.normal_mixture import NormalMixture
from vebjax.priors.rescaled import Rescaled
from vebjax.priors.spec import PriorSpec
from vebjax.priors.student_t import StudentT
from vebjax.results.fit import Fit, Interval
from vebjax.theory.shrinkage import tail_quantile, theory_scale

if TYPE_CHECKING:
    import pandas as pd

    from vebjax.results.report import Summary


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class SparseFit(Fit):
    """A `Fit` with a selected model. `thresholds` holds a for each draw: it varies only where λ is learned."""

    thresholds: np.ndarray
    added: np.ndarray  # (3, p): each column's least-squares estimate, its error and its degrees of freedom

    @property
    def threshold(self) -> float:
        """a: a draw selects the columns with |βⱼ|·sd(xⱼ)/σ > a."""
        return float(np.median(self.thresholds))

    @property
    def _selections(self) -> np.ndarray:
        return _selections(self.parts[0][1].draws, self.thresholds) & ~self.constant

    @property
    def selection_prob(self) -> np.ndarray:
        return self._selections.mean(axis=0)

    @property
    def selected(self) -> np.ndarray:
        return self.selection_prob > 0.5

    @property
    def sparse_draws(self) -> np.ndarray:
        """The sparsified posterior, (draws, p): each draw with its unselected coefficients set to zero."""
        return self.parts[0][1].draws.beta[0] * self._selections / self.layout.scale  # type: ignore[union-attr]

    @property
    def sparse_coef(self) -> np.ndarray:
        return self.sparse_draws.mean(axis=0)

    def top_models(self, count: int = 5) -> "pd.DataFrame":
        """The sets of columns that draws select most often."""
        import pandas as pd

        names, selections = self.names or range(len(self.coef)), self._selections
        models = Counter(tuple(names[j] for j in np.flatnonzero(row)) for row in selections).most_common(count)
        return pd.DataFrame(
            [(model, times / len(selections)) for model, times in models], columns=["columns", "probability"]
        )

    def added_interval(self, level: float = 0.95) -> Interval:
        """For each unselected column, the interval from adding it alone to the selected model; NaN for the selected.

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
        summary, table = super().summary(level), self.to_frame(level)
        lines = [line for line in summary.lines if not line.startswith("Selected at")]
        lines.append(
            f"Selected: {self.selected.sum()} of {len(table)}, by |β|·sd(x)/σ > "
            f"{self.threshold:.3g} in over half the draws."
        )
        others = table[~table["selected"]].nlargest(5, "selection_prob")
        tables = {
            f"Selected variables, with {level:.0%} posterior quantile intervals": table[table["selected"]][
                ["coef", "selection_prob", "low", "high"]
            ],
            f"Likeliest unselected, with {level:.0%} intervals from adding each to the selected model": others[
                ["selection_prob", "added_low", "added_high"]
            ],
            "Most frequent models": self.top_models(3),
        }
        return type(summary)(
            summary.heading,
            lines,
            {name: rows for name, rows in summary.tables.items() if name != "Strongest effects"}
            | {name: rows for name, rows in tables.items() if len(rows)},
        )

    def plot(self, response: int = 0) -> Any:
        """A matplotlib figure of the selection probabilities and both kinds of interval."""
        from vebjax.results.plots import plot_selection

        return plot_selection(self)


def _selections(draws: Any, thresholds: np.ndarray) -> np.ndarray:
    return np.abs(draws.beta[0]) > (thresholds * np.sqrt(draws.sigma2[0]))[:, None]


def _add_each(problem: Regression, selected: np.ndarray) -> np.ndarray:
    design, xty = problem.design, problem.xty[0]
    cross = design.times((np.flatnonzero(selected)[:, None] == np.arange(design.p)).astype(float))
    inverse = np.linalg.pinv(cross[:, selected], hermitian=True)
    left = design.diagonal - np.sum(cross * (inverse @ cross), axis=0)
    left = np.where(left > 1e-9 * design.diagonal, left, np.nan)
    estimate = (xty - xty[selected] @ inverse @ cross) / left
    freedom = problem.n - selected.sum() - 1
    square = np.maximum(problem.yty[0] - xty[selected] @ inverse @ xty[selected] - estimate**2 * left, 0)
    return np.stack([estimate, np.sqrt(square / max(freedom, 1) / left), np.full(design.p, freedom)])


def _shape(prior: str | Prior | type[Prior], lam: float, p: int, u: float) -> Prior:
    """The law g of β/(λσ)."""
    if isinstance(prior, Prior):
        prior.validate()
        return prior
    if prior in ("t", StudentT):
        return StudentT(3.0, 0.0, 1.0)
    if prior in ("horseshoe", Horseshoe):
        return Horseshoe(1.0)
    if prior in ("mixture", NormalMixture):
        # The slab, three noise SDs wide, holds just less than the share that the threshold leaves above it.
        slab = p ** -(1 + u) / 2
        return NormalMixture(np.array([1 - slab, slab]), np.zeros(2), np.array([1, 3 / lam]))
    raise ValueError(f"prior must be 't', 'horseshoe', 'mixture' or an instance of a prior, got {prior!r}")


def fit_sparse(
    X: Any,
    y: Any,
    prior: str | Prior | type[Prior] = "t",
    *,
    lam: str | float = "theory",
    u: float = 0.1,
    noise_prior: tuple[float, float] = (1e-6, 1e-6),
    intercept: bool = True,
    covariates: Any = None,
    seed: int = 0,
    chains: int = 4,
    max_sweeps: int | None = None,
    progress: bool | None = None,
) -> SparseFit:
    """Select variables under βⱼ·sd(xⱼ)/σ ~ g(·/λ)/λ and σ² ~ InverseGamma (Song and Liang).

    Args:
        prior: g: "t" (3 degrees of freedom), "horseshoe", "mixture" (of two normals), or any prior instance.
        lam: λ: "theory" for 1/√(n p log p), a number, or "learn" to average over it under a weak hyperprior.
        u: the threshold a is the prior's quantile with P(|β/σ| > a) = p^−(1+u).
        noise_prior: (a₀, b₀) for σ², with b₀ in units of y's variance, so that y's units do not matter.
    The other arguments are those of `fit`.
    """
    options = checked_options(False, seed, chains, max_sweeps, progress)
    if np.ndim(y) != 1:
        raise ValueError(f"fit_sparse takes one response, of shape (n,), but y has shape {np.shape(y)}")
    prepared = prepare(X, y, None, intercept, covariates).scaled(1.0)
    problem, places, layout = prepared[:3]
    p, variance = int(np.sum(~layout.constant)), problem.yty[0] / problem.n
    if isinstance(lam, str) and lam not in ("theory", "learn"):
        raise ValueError(f"lam must be 'theory', 'learn' or a positive number, got {lam!r}")
    start = theory_scale(problem.n, p) if isinstance(lam, str) else float(check.positive("lam", lam, (0,)))
    shape, rate = check.positive("noise_prior", noise_prior, (1,))
    u = float(check.positive("u", u, (0,)))
    law = _shape(prior, start, max(p, 2), u)
    with precision("float64"):
        # With p > n, small effects can stand in for all the noise, and λ would drift upwards as σ falls to zero.
        bounds = {"lam": (0, 0.5 / np.sqrt(p))} if lam == "learn" and p > problem.n else None
        fixed = () if lam == "learn" else "lam"
        spec = checked_spec(Rescaled(start, np.sqrt(variance), law), fixed, bounds, None, p)

        def fitter(spec: PriorSpec, places: np.ndarray) -> list[Part]:
            return [(np.arange(1), fit_gibbs(problem, spec, options, (shape, rate * variance)))]

        ((_, fit),) = fit_checked(fitter, spec, places)
        thresholds = float(tail_quantile(law, max(p, 2) ** -(1 + u))) * fit.marginals.value.parameters["lam"][0]
    selected = (_selections(fit.draws, thresholds) & ~layout.constant).mean(axis=0) > 0.5
    fit.has_signal |= selected.any()
    fit.reason = "the shrinkage paper's procedure works on posterior draws"
    return prepared.finished([(places, fit)], SparseFit, thresholds=thresholds, added=_add_each(problem, selected))
