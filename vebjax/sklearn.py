"""A scikit-learn estimator. It needs `pip install "vebjax[sklearn]"`."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from vebjax.api.regression import fit
from vebjax.model.packing import PackedSource


class EBRegressor(RegressorMixin, BaseEstimator):
    """Linear regression with a prior on the coefficients that is learned from the data.

    The parameters are those of `vebjax.fit`. After fitting, `result_` is the whole
    `Fit`, and `coef_`, `intercept_` and `prior_` are its main parts.
    """

    def __init__(
        self,
        prior: Any = None,
        *,
        method: str = "auto",
        sigma2: float | None = None,
        fit_intercept: bool = True,
        standardize: Any = "auto",
        fixed: Any = (),
        bounds: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.prior = prior
        self.method = method
        self.sigma2 = sigma2
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.fixed = fixed
        self.bounds = bounds
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        if isinstance(X, PackedSource):
            y = validate_data(self, y=y, y_numeric=True)
            self.n_features_in_ = X.shape[1]
        else:
            X, y = validate_data(self, X, y, y_numeric=True, ensure_min_samples=2 + self.fit_intercept)
        seed = (
            self.random_state
            if isinstance(self.random_state, int)
            else check_random_state(self.random_state).randint(2**31)
        )
        self.result_ = fit(
            X,
            y,
            self.prior,
            method=self.method,
            sigma2=self.sigma2,
            intercept=self.fit_intercept,
            standardize=self.standardize,
            fixed=self.fixed,
            bounds=self.bounds,
            seed=seed,
        )
        self.coef_, self.intercept_, self.prior_ = self.result_.coef, self.result_.intercept, self.result_.prior
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.result_.predict(X if isinstance(X, PackedSource) else validate_data(self, X, reset=False))
