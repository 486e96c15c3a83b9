"""`Fit`: what every front-door function returns."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from vebjax.io import validation as check
from vebjax.methods.registry import Part
from vebjax.model.correlations import Correlations, LiveCorrelations
from vebjax.model.regression import Covariates
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior
from vebjax.posterior.selection import credible_sets, select_by_error_rate
from vebjax.priors.base import Prior
from vebjax.results.misfit import Residuals

if TYPE_CHECKING:
    import pandas as pd

    from vebjax.results.report import Summary

Interval = tuple[Any, Any]
_SET_DRAWS = 2000
_LEAST_MEMBER = 0.001  # the inclusion probability below which a column adds nothing to a credible set


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the user's problem maps to the one that was fitted, whose coefficients are `scale` times the user's."""

    count: int
    batched: bool
    n: float | None
    scale: np.ndarray
    constant: np.ndarray
    names: list | None = None
    response_names: list | None = None
    covariate_names: list | None = None
    has_intercept: bool = False
    covariates: Covariates | None = None
    correlations: Correlations | LiveCorrelations | None = None
    exponent: float | None = None  # `scale` is each column's SD to this power


def _is_adjusted(kind: str) -> bool:
    if kind not in ("adjusted", "plugin"):
        raise ValueError(f"kind must be 'adjusted' or 'plugin', got {kind!r}")
    return kind == "adjusted"


def _places(names: list, given: list) -> list[int | None]:
    """Where each name stands among those given. A file keeps labels such as dates as text, so text matches too."""
    place = {str(label): j for j, label in enumerate(given)} | {label: j for j, label in enumerate(given)}
    return [place.get(name) for name in names]


class Explained(NamedTuple):
    estimate: Any
    low: Any
    high: Any


@dataclasses.dataclass(repr=False, eq=False)
class Fit:
    """A fitted prior and the posterior under it. After a batch, every result has the problems on its first axis.

    Results are NumPy arrays, and the costly ones are computed when first asked for.
    """

    LEFT_OUT = "constant", "are constant or explained by the covariates"  # a column's name, and words for the summary
    parts: list[Part]
    layout: Layout
    notes: list[str] = dataclasses.field(default_factory=list)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)  # numbers, text and arrays, saved with the fit
    residuals: Lazy[Residuals] | None = None  # where the fit saw individual rows

    def _stack(self, get: Callable[[Posterior], Any], missing: Any = np.nan) -> Any:
        """Join one result over the parts. Problems that could not be fitted get `missing`."""
        values = [get(fit) for _, fit in self.parts]
        if len(values) == 1 and len(self.parts[0][0]) == self.layout.count and (self.parts[0][0] >= 0).all():
            return values[0]

        def join(*pieces: np.ndarray) -> np.ndarray:
            whole = np.full((self.layout.count, *pieces[0].shape[1:]), missing, np.result_type(*pieces))
            for (places, _), piece in zip(self.parts, pieces, strict=True):
                whole[places[places >= 0]] = piece[places >= 0]
            return whole

        return jax.tree.map(join, *values)

    def _shaped(self, tree: Any) -> Any:
        """Drop the problems' axis if the input had none."""
        return tree if self.layout.batched else jax.tree.map(lambda x: x[0].item() if x.ndim == 1 else x[0], tree)

    def _gather(self, get: Callable[[Posterior], Any], missing: Any = np.nan) -> Any:
        return self._shaped(self._stack(get, missing))

    def _ends(self, intervals: np.ndarray) -> Interval:
        return self._shaped((intervals[:, 0], intervals[:, 1]))

    @cached_property
    def _to_input_units(self) -> np.ndarray:
        return ~self.layout.constant / self.layout.scale

    @cached_property
    def prior(self) -> Prior:
        """The maximiser; after `gibbs`, the posterior median of each parameter."""
        return self.parts[0][1].spec.prior.replace(**self._gather(lambda fit: fit.parameters))

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Standard errors of the free parameters: infinite for one that the data say nothing of."""
        return self._in_order(self._gather(Posterior.stderr))

    def _in_order(self, table: dict) -> dict:
        return {name: table[name] for name in self.parts[0][1].spec.free}

    def conf_int(self, level: float = 0.95) -> dict[str, Interval]:
        """Intervals for the free parameters, inside the parameter space."""
        level = check.probability("level", level)
        return {
            name: self._ends(ends)
            for name, ends in self._in_order(self._stack(lambda fit: fit.conf_int(level))).items()
        }

    @property
    def method(self) -> Any:
        return self._gather(lambda fit: np.full(len(fit), fit.method, "U10"), "none")

    @property
    def converged(self) -> Any:
        return self._gather(lambda fit: fit.converged, False)

    @property
    def steps(self) -> Any:
        """Newton steps, iterations, or sweeps of each chain."""
        return self._gather(lambda fit: fit.steps, 0)

    @property
    def has_signal(self) -> Any:
        """False when the data do not speak against β = 0. Then `pip` is 0, `lfsr` is 1, and nothing is selected."""
        return self._gather(lambda fit: fit.has_signal, False)

    def _optional(self, get: Callable[[Posterior], Any]) -> Any:
        if all(get(fit) is None for _, fit in self.parts):
            return None
        return self._gather(lambda fit: np.full(len(fit), np.nan) if get(fit) is None else get(fit))

    @property
    def sigma2(self) -> Any:
        return self._optional(lambda fit: fit.sigma2)

    @property
    def log_likelihood(self) -> Any:
        """The method's value for log p(data), constants included, after the covariates are projected out."""
        return self._optional(lambda fit: fit.log_likelihood)

    @property
    def r_hat(self) -> Any:
        """After `gibbs`, the largest split R-hat over θ, σ² and the size of the fit."""
        return self._optional(lambda fit: fit.draws and fit.draws.r_hat)

    @property
    def effective_size(self) -> Any:
        """After `gibbs`, the smallest effective sample size over the same quantities."""
        return self._optional(lambda fit: fit.draws and fit.draws.effective_size)

    @property
    def names(self) -> list | None:
        return self.layout.names

    @property
    def constant(self) -> np.ndarray:
        """Columns that are constant or explained by the covariates. Their coefficients are 0."""
        return self.layout.constant

    @property
    def spread_exponent(self) -> float | None:
        """α, where the prior describes β·sd(x)^α: 0 for the columns as given, and 1 for standardised ones."""
        return self.layout.exponent

    @cached_property
    def _coef(self) -> np.ndarray:
        return self._stack(lambda fit: fit.moments.value.mean) * self._to_input_units

    @property
    def coef(self) -> np.ndarray:
        return self._shaped(self._coef)

    @cached_property
    def coef_sd(self) -> np.ndarray:
        return np.sqrt(self._gather(lambda fit: fit.adjusted_moments.var)) * self._to_input_units

    def _selectable(self, fit: Posterior) -> np.ndarray:
        return fit.has_signal[:, None] & ~self.layout.constant

    @cached_property
    def pip(self) -> np.ndarray | None:
        """P(β ≠ 0), or None for a prior with no atom at zero."""
        if not self.parts[0][1].prior_of(0).has_null:
            return None
        return self._gather(lambda fit: np.clip(1 - fit.adjusted_moments.null, 0, 1) * self._selectable(fit))

    @cached_property
    def lfsr(self) -> np.ndarray:
        """The local false sign rate, min(P(β ≤ 0), P(β ≥ 0))."""
        return self._gather(lambda fit: np.where(self._selectable(fit), np.clip(np.minimum(*fit.signs.value), 0, 1), 1))

    def select(self, fdr: float = 0.05) -> np.ndarray:
        """Mark the most columns whose expected share of zeros (with no `pip`, of wrong signs) is within `fdr`."""
        errors = self.lfsr if self.pip is None else 1 - self.pip
        return select_by_error_rate(errors, check.probability("fdr", fdr)) & (errors < 1)

    def coef_interval(self, level: float = 0.95, kind: str = "adjusted") -> Interval:
        """Central posterior quantiles of each coefficient. "plugin" leaves out the prior's uncertainty."""
        level, adjusted = check.probability("level", level), _is_adjusted(kind)
        return self._ends(self._stack(lambda fit: fit.coef_interval(level, adjusted)) * self._to_input_units)

    def sample(self, n_draws: int, seed: int = 0) -> np.ndarray:
        """(n_draws, p) draws of β. After `gibbs` they are the stored draws, which repeat if more are asked for."""
        if n_draws < 1:
            raise ValueError(f"n_draws must be at least 1, got {n_draws}")
        check.require_memory(4 * n_draws * self._coef.size, f"{n_draws} draws")
        streams = {id(fit): np.maximum(places, 0) for places, fit in self.parts}
        return self._gather(lambda fit: fit.sample(n_draws, seed, streams[id(fit)])) * self._to_input_units

    def _matrix(self, name: str, values: Any, names: list | None, width: int) -> np.ndarray:
        """Rows over known columns. Those of a DataFrame are matched by name."""
        if names is not None and (given := check.labels(values, "columns")) is not None and given != names:
            places = _places(names, given)
            if missing := [column for column, place in zip(names, places, strict=True) if place is None]:
                raise ValueError(f"{name} lacks {len(missing)} of the fitted columns, the first being {missing[0]!r}")
            values = values.iloc[:, places]
        elif names is not None and np.ndim(values) == 1 and (given := check.labels(values, "index")) is not None:
            places = _places(names, given)
            values = values if None in places or len(given) != len(names) else values.iloc[places]
        matrix = check.finite(name, values, (1, 2))
        check.same_length(name, matrix.shape[-1], "the fit", width, "columns")
        return matrix

    def _rows(self, name: str, values: Any) -> np.ndarray:
        return self._matrix(name, values, self.names, len(self.layout.scale))

    def interval(self, q: Any, level: float = 0.95, kind: str = "adjusted") -> Interval:
        """An interval for qᵀβ, for q of shape (p,) or (m, p). "plugin" leaves out the prior's uncertainty."""
        q, level, adjusted = self._rows("q", q), check.probability("level", level), _is_adjusted(kind)
        ends = self._stack(lambda fit: fit.interval(np.atleast_2d(q) * self._to_input_units, level, adjusted))
        return self._ends(ends if q.ndim == 2 else ends[..., 0])

    @cached_property
    def _unshrunk(self) -> np.ndarray:
        """The coefficients of the intercept and the covariates."""
        removed = self.layout.covariates
        return np.zeros((self.layout.count, 0)) if removed is None else removed.on_y - self._coef @ removed.on_X.T

    @property
    def intercept(self) -> Any:
        return self._shaped(self._unshrunk[:, 0] if self.layout.has_intercept else np.zeros(self.layout.count))

    @property
    def covariate_coef(self) -> np.ndarray:
        return self._shaped(self._unshrunk[:, self.layout.has_intercept :])

    def covariate_frame(self) -> "pd.DataFrame":
        """The `estimate` and `stderr` of the intercept and each covariate, allowing for the uncertainty in β."""
        from vebjax.results.report import covariate_table

        errors = np.zeros((self.layout.count, 0))
        if (removed := self.layout.covariates) is not None and len(removed.on_X):
            errors = np.sqrt(self._variance(removed.on_X, np.sum(removed.root**2, axis=1)))
        return covariate_table(self, self._unshrunk, errors)

    def _variance(self, q: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """(problems, m): the variance of each row of q times β, plus so many times σ²."""

        def variance(fit: Posterior) -> np.ndarray:
            return fit.projection_variance(q * self._to_input_units, True) + np.outer(np.asarray(fit.sigma2), noise)

        return self._stack(variance)

    def _new_rows(self, X: Any, covariates: Any) -> tuple[np.ndarray, np.ndarray]:
        X = np.atleast_2d(self._rows("X", X))
        Z = np.ones((len(X), int(self.layout.has_intercept)))
        width = (0 if self.layout.covariates is None else len(self.layout.covariates.on_X)) - Z.shape[1]
        if (covariates is None) != (width == 0):
            raise ValueError(
                f"the fit had {width} covariates, so covariates= must {'be given' if width else 'be left out'}"
            )
        if width:
            covariates = np.reshape(np.asarray(covariates), (-1, width)) if np.ndim(covariates) == 1 else covariates
            extra = self._matrix("covariates", covariates, self.layout.covariate_names, width)
            check.same_length("covariates", len(extra), "X", len(X))
            Z = np.column_stack([Z, extra])
        return X, Z

    def predict(self, X: Any, covariates: Any = None) -> np.ndarray:
        """The posterior mean of y at new rows."""
        X, Z = self._new_rows(X, covariates)
        return self._shaped(self._coef @ X.T + self._unshrunk @ Z.T)

    def predict_interval(self, X: Any, level: float = 0.95, covariates: Any = None, noise: bool = True) -> Interval:
        """An interval for a new y at each row, or with `noise=False` for its mean."""
        if self.sigma2 is None:
            raise ValueError("a fit of normal means has no noise variance to predict with: use interval(q)")
        centre, (X, Z) = self.predict(X, covariates), self._new_rows(X, covariates)
        leverage = np.zeros(len(X))
        if (removed := self.layout.covariates) is not None:
            X, leverage = X - Z @ removed.on_X, np.sum((Z @ removed.root) ** 2, axis=1)
        level = check.probability("level", level)
        widths = self._stack(lambda fit: fit.predictive_quantile(level))
        half = self._shaped(widths[:, None] * np.sqrt(self._variance(X, leverage + noise)))
        return centre - half, centre + half

    def variance_explained(self, level: float = 0.95) -> Explained:
        """The share of y's variance, after the covariates, that Xβ explains in this sample, with an interval."""
        level = check.probability("level", level)

        def summarize(fit: Posterior) -> tuple[np.ndarray, ...]:
            if fit.explained is None:
                raise ValueError("a fit of normal means has no response whose variance could be explained")
            low, high = np.quantile(fit.explained.value, [(1 - level) / 2, (1 + level) / 2], axis=1)
            return fit.explained.value.mean(axis=1), low * fit.has_signal, high

        return Explained(*self._gather(summarize))

    def _active_draws(self) -> np.ndarray:
        """(problems, draws, p): which effects are non-zero."""
        if self.pip is None:
            raise ValueError(f"{self.prior.name} has no atom at zero, so every effect is non-zero")
        count = max(fit.draws.beta.shape[1] if fit.draws else _SET_DRAWS for _, fit in self.parts)
        active = np.abs(self.sample(count).reshape(self.layout.count, count, -1)) > 0
        return active & np.reshape(self.has_signal, (-1, 1, 1))

    def group_pip(self, groups: Any) -> dict[Any, Any]:
        """P(some effect in the group is non-zero). `groups` is one label a column, or maps labels to columns."""
        p, active = len(self.layout.scale), self._active_draws()
        if not isinstance(groups, Mapping):
            if np.ndim(groups[0] if isinstance(groups, list | tuple) else 0):
                return self.group_pip(dict(enumerate(groups)))
            check.same_length("groups", len(groups), "the fit", p, "labels")
            groups = {label: np.asarray(groups) == label for label in dict.fromkeys(np.asarray(groups).tolist())}
        place = {name: j for j, name in enumerate(self.names or ()) if isinstance(name, str)}
        result = {}
        for label, columns in groups.items():
            if unknown := [c for c in columns if isinstance(c, str) and c not in place]:
                raise ValueError(f"group {label!r} names a column that the fit does not have: {unknown[0]!r}")
            result[label] = self._shaped(active[..., [place.get(c, c) for c in columns]].any(axis=2).mean(axis=1))
        return result

    def _set_candidates(self) -> np.ndarray:
        """Which columns could be in a credible set of some problem."""
        if self.pip is None:
            return np.zeros(len(self.constant), bool)
        return np.any(np.atleast_2d(self.pip) > _LEAST_MEMBER, axis=0)

    def credible_sets(self, level: float = 0.95, min_purity: float = 0.5) -> Any:
        """Disjoint sets of interchangeable columns, each holding an effect with probability `level`.

        Any two members correlate at |r| ≥ `min_purity`. Returns a list of `CredibleSet`, or after a batch one for each.
        """
        if not 0 <= min_purity <= 1:
            raise ValueError(f"min_purity must lie between 0 and 1, got {min_purity}")
        level, active, table = check.probability("level", level), self._active_draws(), None
        if self.layout.correlations is not None:
            candidates = self._set_candidates()
            table, active = self.layout.correlations.table(candidates, min_purity), active & candidates
        sets = [credible_sets(draws, level, table, min_purity) for draws in active]
        return sets if self.layout.batched else sets[0]

    def columns(self) -> dict[str, np.ndarray]:
        """The per-coefficient results that `to_frame` tabulates."""
        table = {"coef": self.coef, "coef_sd": self.coef_sd, "pip": self.pip, "lfsr": self.lfsr}
        return {name: values for name, values in table.items() if values is not None}

    def to_frame(self, level: float | None = None) -> "pd.DataFrame":
        """One row a coefficient, under the input's names. `level` adds posterior quantiles."""
        from vebjax.results.report import coefficient_table

        return coefficient_table(self, level)

    def summary(self, level: float = 0.95) -> "Summary":
        """What ran and why, the prior with its uncertainty, and the strongest effects."""
        from vebjax.results.report import summarize

        return summarize(self, check.probability("level", level))

    def plot(self, response: int = 0) -> Any:
        """A matplotlib figure: the prior, shrinkage, the largest coefficients, and goodness of fit."""
        from vebjax.results.plots import plot_fit

        return plot_fit(self, response)

    def save(self, path: str | os.PathLike) -> None:
        """Write the fit to one file, which `vb.load` reads."""
        from vebjax.results.archive import save

        save(self, path)

    def __getstate__(self) -> dict[str, Any]:
        """The fields, with what credible sets need in place of the design."""
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.layout.correlations is not None:
            table = self.layout.correlations.table(self._set_candidates())
            state["layout"] = dataclasses.replace(self.layout, correlations=table)
        return state

    def __repr__(self) -> str:
        if self.layout.batched:
            return f"<Fit of {self.layout.count} problems: {self.prior.name}, {np.sum(self.converged)} converged>"
        return f"<{type(self).__name__} by {self.method}: {self.prior!r}{'' if self.converged else ', not converged'}>"
