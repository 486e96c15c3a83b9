"""The second layer of a `Fit`: selection, linear combinations and predictions."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vebjax.io import validation as check
from vebjax.posterior.base import Posterior, tail_levels
from vebjax.posterior.selection import credible_sets, select_by_error_rate
from vebjax.results.estimates import FitEstimates, Interval, is_adjusted
from vebjax.results.layout import Rows

_LEAST_MEMBER = 0.001  # the inclusion probability below which a column adds nothing to a credible set
_ROW_ENTRIES = 2**24  # of new rows, held at once as numbers


class Explained(NamedTuple):
    estimate: Any
    low: Any
    high: Any


def _as_mapping(groups: Any, p: int) -> Mapping:
    if isinstance(groups, Mapping):
        return groups
    if isinstance(groups, list | tuple) and np.ndim(groups[0]):
        return dict(enumerate(groups))
    check.same_length("groups", len(groups), "the fit", p, "labels")
    labels = np.asarray(groups)
    return {label: labels == label for label in dict.fromkeys(labels.tolist())}


class FitInference(FitEstimates):
    def select(self, fdr: float = 0.05) -> np.ndarray:
        """(p,): mark the most columns whose expected share of zeros (with no `pip`, of wrong signs) is within `fdr`."""
        errors = self.lfsr if self.pip is None else 1 - self.pip
        return select_by_error_rate(errors, check.probability("fdr", fdr)) & (errors < 1)

    def _active_draws(self) -> np.ndarray:
        """(problems, draws, p): which effects are non-zero."""
        if self.pip is None:
            raise ValueError(f"{self.prior.name} has no atom at zero, so every effect is non-zero")
        count = max(part.posterior.draw_count for part in self.parts)
        active = np.abs(self.sample(count).reshape(self.layout.count, count, -1)) > 0
        return active & np.reshape(self.has_signal, (-1, 1, 1))

    def group_pip(self, groups: Any) -> dict[Any, Any]:
        """P(some effect in the group is non-zero). `groups` is one label a column, (p,), or maps labels to columns."""
        active, result = self._active_draws(), {}
        place = {name: j for j, name in enumerate(self.names or ()) if isinstance(name, str)}
        for label, columns in _as_mapping(groups, len(self.constant)).items():
            if unknown := [c for c in columns if isinstance(c, str) and c not in place]:
                raise ValueError(f"group {label!r} names a column that the fit does not have: {unknown[0]!r}")
            is_active = active[..., [place.get(c, c) for c in columns]].any(axis=2)
            result[label] = self._shaped(is_active.mean(axis=1))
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

    def interval(self, q: Any, level: float = 0.95, kind: str = "adjusted") -> Interval:
        """(low, high) for qᵀβ, with q of shape (p,) or (m, p). `kind="plugin"` leaves out the prior's uncertainty."""
        q, level, adjusted = self.layout.over_columns("q", q), check.probability("level", level), is_adjusted(kind)
        ends = self._stack(lambda fit: fit.interval(np.atleast_2d(q) * self._to_input_units, level, adjusted))
        return self._ends(ends if q.ndim == 2 else ends[..., 0])

    def _variance(self, q: np.ndarray, noise_multiples: np.ndarray) -> np.ndarray:
        """(problems, m): the variance of each row of q times β, plus so many times σ²."""

        def variance(fit: Posterior) -> np.ndarray:
            of_beta = fit.projection_variance(q * self._to_input_units, True)
            return of_beta + np.outer(np.asarray(fit.sigma2), noise_multiples)

        return self._stack(variance)

    @cached_property
    def _unshrunk(self) -> np.ndarray:
        """The coefficients of the intercept and the covariates."""
        removed = self.layout.covariates
        return np.zeros((self.layout.count, 0)) if removed is None else removed.on_y - self._coef @ removed.on_X.T

    def _unshrunk_errors(self) -> np.ndarray:
        removed = self.layout.covariates
        if removed is None or not len(removed.on_X):
            return np.zeros((self.layout.count, 0))
        return np.sqrt(self._variance(removed.on_X, np.sum(removed.root**2, axis=1)))

    @property
    def intercept(self) -> Any:
        """0 for a fit without one."""
        return self._shaped(self._unshrunk[:, 0] if self.layout.has_intercept else np.zeros(self.layout.count))

    @property
    def covariate_coef(self) -> np.ndarray:
        """One for each covariate."""
        return self._shaped(self._unshrunk[:, self.layout.has_intercept :])

    def _predictor(self, X: Rows, Z: np.ndarray) -> np.ndarray:
        return (X @ self._coef.T).T + self._unshrunk @ Z.T

    def _predictor_variance(self, X: Rows, Z: np.ndarray) -> np.ndarray:
        """A few rows at a time, so that packed ones are never expanded whole."""
        removed, step, pieces = self.layout.covariates, 4 * max(_ROW_ENTRIES // (4 * X.shape[1]), 1), []
        for first in range(0, len(X), step):
            rows, own = X[first : first + step], Z[first : first + step]
            if removed is None:
                pieces.append(self._variance(rows, np.zeros(len(rows))))
            else:
                pieces.append(self._variance(rows - own @ removed.on_X, np.sum((own @ removed.root) ** 2, axis=1)))
        return np.concatenate(pieces, axis=1)

    def predict(self, X: Any, covariates: Any = None) -> np.ndarray:
        """(m,): the posterior mean of y at new rows X, (m, p), with their `covariates` if the fit had any."""
        return self._shaped(
            self.layout.family.mean(self._predictor(*self.layout.new_rows(X, covariates, self.metadata)))
        )

    def predict_interval(self, X: Any, level: float = 0.95, covariates: Any = None, noise: bool = True) -> Interval:
        """(low, high), each (m,): for a new y at each row of X, (m, p), or with `noise=False` for its mean."""
        if self.sigma2 is None:
            raise ValueError("a fit of normal means has no noise variance to predict with: use interval(q)")
        level, (X, Z), family = (
            check.probability("level", level),
            self.layout.new_rows(X, covariates, self.metadata),
            self.layout.family,
        )
        predictor = self._predictor(X, Z)
        variance = self._predictor_variance(X, Z) + noise * family.variance(predictor, np.reshape(self.sigma2, (-1, 1)))
        half = self._stack(lambda fit: fit.predictive_quantile(level))[:, None] * np.sqrt(variance)
        return self._shaped((family.mean(predictor) - half, family.mean(predictor) + half))

    def variance_explained(self, level: float = 0.95) -> Explained:
        """The share of y's variance, after the covariates, that Xβ explains in this sample, with an interval."""
        level = check.probability("level", level)

        def summarize(fit: Posterior) -> tuple[np.ndarray, ...]:
            if fit.explained is None:
                raise ValueError("a fit of normal means has no response whose variance could be explained")
            low, high = np.quantile(fit.explained.value, tail_levels(level), axis=1)
            return fit.explained.value.mean(axis=1), low * fit.has_signal, high

        return Explained(*self._gather(summarize))
