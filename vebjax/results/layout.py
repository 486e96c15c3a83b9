"""How the user's columns, responses and covariates map to the problem that was fitted."""

import dataclasses
import math
from typing import Any

import numpy as np

from vebjax.io import validation as check
from vebjax.model.correlations import Correlations, LiveCorrelations
from vebjax.model.covariates import Covariates
from vebjax.model.family import OUTCOME_FAMILIES, Family
from vebjax.model.packed import packed_if_it_pays
from vebjax.model.packing import PackedMatrix, PackedSource

Rows = np.ndarray | PackedMatrix  # either multiplies a matrix, and gives a slice of its rows as numbers
_SMALL = 2**22  # entries of new rows, up to which they are not worth packing


def _places(names: list, given: list) -> list[int | None]:
    """Where each name stands among those given. A file keeps labels such as dates as text, so text matches too."""
    place = {str(label): j for j, label in enumerate(given)} | {label: j for j, label in enumerate(given)}
    return [place.get(name) for name in names]


def _in_order(name: str, values: Any, names: list | None) -> Any:
    """The columns of a DataFrame, or of a Series that names them all, are matched by name."""
    if names is not None and (given := check.labels(values, "columns")) is not None and given != names:
        places = _places(names, given)
        if missing := [column for column, place in zip(names, places, strict=True) if place is None]:
            raise ValueError(f"{name} lacks {len(missing)} of the fitted columns, the first being {missing[0]!r}")
        values = values.iloc[:, places]
    elif names is not None and np.ndim(values) == 1 and (given := check.labels(values, "index")) is not None:
        places = _places(names, given)
        values = values if None in places or len(given) != len(names) else values.iloc[places]
    return values


def _matched(name: str, values: Any, names: list | None, width: int) -> np.ndarray:
    """Rows over known columns."""
    matrix = check.finite(name, _in_order(name, values, names), (1, 2))
    check.same_length(name, matrix.shape[-1], "the fit", width, "columns")
    return matrix


@dataclasses.dataclass(frozen=True)
class Layout:
    count: int  # of problems
    batched: bool
    n: float | None  # None for normal means
    scale: np.ndarray  # (p,): the fitted coefficients over the user's
    constant: np.ndarray  # (p,): columns that were left out
    names: list | None = None
    response_names: list | None = None
    covariate_names: list | None = None
    has_intercept: bool = False
    covariates: Covariates | None = None
    correlations: Correlations | LiveCorrelations | None = None
    exponent: float | None = None  # `scale` is each column's SD to this power
    family_name: str = "gaussian"

    @property
    def family(self) -> Family:
        return OUTCOME_FAMILIES[self.family_name]

    def over_columns(self, name: str, values: Any) -> np.ndarray:
        """An argument of shape (p,) or (m, p), in the order of the fitted columns."""
        return _matched(name, values, self.names, len(self.scale))

    def _rows(self, X: Any, metadata: dict[str, Any]) -> Rows:
        if isinstance(X, PackedSource):
            packed: PackedMatrix | None = X.packed_like(self.names, metadata)
        else:
            X = _in_order("X", X, self.names)
            packed = packed_if_it_pays(X, may_shift=True) if math.prod(getattr(X, "shape", ())) > _SMALL else None
        if packed is None:
            return np.atleast_2d(_matched("X", X, None, len(self.scale)))
        check.same_length("X", packed.shape[1], "the fit", len(self.scale), "columns")
        return packed

    def new_rows(self, X: Any, covariates: Any, metadata: dict[str, Any]) -> tuple[Rows, np.ndarray]:
        """X, (m, p), and the covariates after the intercept's column, if there is one. `metadata` is the fit's."""
        X = self._rows(X, metadata)
        Z = np.ones((len(X), int(self.has_intercept)))
        width = (0 if self.covariates is None else len(self.covariates.on_X)) - Z.shape[1]
        if (covariates is None) != (width == 0):
            raise ValueError(
                f"the fit had {width} covariates, so covariates= must be {'given' if width else 'left out'}"
            )
        if not width:
            return X, Z
        if np.ndim(covariates) == 1:
            covariates = np.reshape(np.asarray(covariates), (-1, width))
        extra = _matched("covariates", covariates, self.covariate_names, width)
        check.same_length("covariates", len(extra), "X", len(X))
        return X, np.column_stack([Z, extra])
