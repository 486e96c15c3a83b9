"""The first layer of a `Fit`: how its runs ended, the prior, and each coefficient's posterior."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from vebjax.io import validation as check
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior, SubBatch
from vebjax.posterior.status import Status
from vebjax.priors.base import Prior
from vebjax.priors.spec import PriorSpec
from vebjax.results.layout import Layout
from vebjax.results.residuals import Residuals

Interval = tuple[Any, Any]


def is_adjusted(kind: str) -> bool:
    if kind not in ("adjusted", "plugin"):
        raise ValueError(f"kind must be 'adjusted' or 'plugin', got {kind!r}")
    return kind == "adjusted"


@dataclasses.dataclass(repr=False, eq=False)
class FitEstimates:
    """After a batch, every result has the problems on its first axis. Shapes below are those of one problem."""

    LEFT_OUT = "constant", "are constant or explained by the covariates"  # a column's name, and words for the summary
    parts: list[SubBatch]
    layout: Layout
    notes: list[str] = dataclasses.field(default_factory=list)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)  # numbers, text and arrays, saved with the fit
    residuals: Lazy[Residuals] | None = None  # where the fit saw individual rows

    def _joined(self, values: list, missing: Any = np.nan) -> Any:
        """One result for the whole batch, from each sub-batch's. Problems that could not be fitted get `missing`."""
        first = self.parts[0].places
        if len(values) == 1 and len(first) == self.layout.count and (first >= 0).all():
            return values[0]

        def join(*pieces: np.ndarray) -> np.ndarray:
            whole = np.full((self.layout.count, *pieces[0].shape[1:]), missing, np.result_type(*pieces))
            for part, piece in zip(self.parts, pieces, strict=True):
                whole[part.places[part.places >= 0]] = piece[part.places >= 0]
            return whole

        return jax.tree.map(join, *values)

    def _stack(self, get: Callable[[Posterior], Any], missing: Any = np.nan) -> Any:
        return self._joined([get(part.posterior) for part in self.parts], missing)

    def _shaped(self, tree: Any) -> Any:
        """Drop the problems' axis if the input had none."""
        return tree if self.layout.batched else jax.tree.map(lambda x: x[0].item() if x.ndim == 1 else x[0], tree)

    def _gather(self, get: Callable[[Posterior], Any], missing: Any = np.nan) -> Any:
        return self._shaped(self._stack(get, missing))

    def _optional(self, get: Callable[[Posterior], Any]) -> Any:
        """None if no sub-batch has this number, and otherwise NaN where one lacks it."""
        if all(get(part.posterior) is None for part in self.parts):
            return None
        return self._gather(lambda fit: np.full(len(fit), np.nan) if get(fit) is None else get(fit))

    def _ends(self, intervals: np.ndarray) -> Interval:
        return self._shaped((intervals[:, 0], intervals[:, 1]))

    @property
    def _spec(self) -> PriorSpec:
        return self.parts[0].posterior.spec

    @cached_property
    def _to_input_units(self) -> np.ndarray:
        return ~self.layout.constant / self.layout.scale

    @property
    def method(self) -> Any:
        """The name of the method that ran, or "none"."""
        width = max(len("none"), *(len(part.method) for part in self.parts))
        names = [np.full(len(part.places), part.method, f"U{width}") for part in self.parts]
        return self._shaped(self._joined(names, "none"))

    @property
    def status(self) -> Any:
        """Why the run stopped, such as "converged" or "chains disagree"."""
        codes = self._stack(lambda fit: fit.status, Status.NOT_FITTED)
        return self._shaped(np.array([status.text for status in Status])[codes])

    @property
    def converged(self) -> Any:
        return self._gather(lambda fit: fit.converged, False)

    @property
    def steps(self) -> Any:
        """Newton steps, iterations, or sweeps of each chain."""
        return self._gather(lambda fit: fit.steps, 0)

    @property
    def r_hat(self) -> Any:
        """After `gibbs`, the largest split R-hat over θ, σ² and the size of the fit."""
        return self._optional(lambda fit: fit.diagnostics.get("r_hat"))

    @property
    def effective_size(self) -> Any:
        """After `gibbs`, the smallest effective sample size over the same quantities."""
        return self._optional(lambda fit: fit.diagnostics.get("effective_size"))

    @property
    def has_signal(self) -> Any:
        """False when the data do not speak against β = 0. Then `pip` is 0, `lfsr` is 1, and nothing is selected."""
        return self._gather(lambda fit: fit.has_signal, False)

    @property
    def sigma2(self) -> Any:
        """The noise variance, or None after normal means."""
        return self._optional(lambda fit: fit.sigma2)

    @property
    def log_likelihood(self) -> Any:
        """The method's value for log p(data), constants included, after the covariates are projected out."""
        return self._optional(lambda fit: fit.log_likelihood)

    @cached_property
    def prior(self) -> Prior:
        """The maximiser; after `gibbs`, the posterior median of each parameter."""
        return self._spec.prior.replace(**self._gather(lambda fit: fit.parameters))

    @property
    def spread_exponent(self) -> float | None:
        """α, where the prior describes β·sd(x)^α: 0 for the columns as given, and 1 for standardised ones."""
        return self.layout.exponent

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Standard errors of the free parameters: infinite for one that the data say nothing of."""
        errors = self._gather(Posterior.stderr)
        return {name: errors[name] for name in self._spec.free}

    def conf_int(self, level: float = 0.95) -> dict[str, Interval]:
        """(low, high) for each free parameter at that `level`, inside the parameter space."""
        level = check.probability("level", level)
        intervals = self._stack(lambda fit: fit.conf_int(level))
        return {name: self._ends(intervals[name]) for name in self._spec.free}

    @property
    def names(self) -> list | None:
        """The columns' labels, if the input had any."""
        return self.layout.names

    @property
    def constant(self) -> np.ndarray:
        """(p,): columns that are constant or explained by the covariates. Their coefficients are 0."""
        return self.layout.constant

    @cached_property
    def _coef(self) -> np.ndarray:
        return self._stack(lambda fit: fit.moments.value.mean) * self._to_input_units

    @property
    def coef(self) -> np.ndarray:
        """(p,): posterior means, in the input's units."""
        return self._shaped(self._coef)

    @cached_property
    def coef_sd(self) -> np.ndarray:
        """(p,): the root mean square of each coefficient's posterior about `coef`."""
        return np.sqrt(self._gather(lambda fit: fit.adjusted_moments.var)) * self._to_input_units

    def _selectable(self, fit: Posterior) -> np.ndarray:
        return fit.has_signal[:, None] & ~self.layout.constant

    @cached_property
    def pip(self) -> np.ndarray | None:
        """(p,): P(β ≠ 0), or None for a prior with no atom at zero."""
        if not self.parts[0].posterior.prior_of(0).has_null:
            return None
        return self._gather(lambda fit: np.clip(1 - fit.adjusted_moments.null, 0, 1) * self._selectable(fit))

    @cached_property
    def lfsr(self) -> np.ndarray:
        """(p,): the local false sign rate, min(P(β ≤ 0), P(β ≥ 0))."""
        return self._gather(lambda fit: np.where(self._selectable(fit), np.clip(np.minimum(*fit.signs.value), 0, 1), 1))

    def coef_interval(self, level: float = 0.95, kind: str = "adjusted") -> Interval:
        """(low, high), each (p,): central posterior quantiles. `kind="plugin"` leaves out the prior's uncertainty."""
        level, adjusted = check.probability("level", level), is_adjusted(kind)
        return self._ends(self._stack(lambda fit: fit.coef_interval(level, adjusted)) * self._to_input_units)

    def sample(self, n_draws: int, seed: int = 0) -> np.ndarray:
        """(n_draws, p) draws of β. After `gibbs` they are the stored draws, which repeat if more are asked for."""
        if n_draws < 1:
            raise ValueError(f"n_draws must be at least 1, got {n_draws}")
        check.require_memory(4 * n_draws * self._coef.size, f"{n_draws} draws")
        draws = [part.posterior.sample(n_draws, seed, np.maximum(part.places, 0)) for part in self.parts]
        return self._shaped(self._joined(draws)) * self._to_input_units

    def columns(self) -> dict[str, np.ndarray]:
        """The per-coefficient results that `to_frame` tabulates."""
        table = {"coef": self.coef, "coef_sd": self.coef_sd, "pip": self.pip, "lfsr": self.lfsr}
        return {name: values for name, values in table.items() if values is not None}
