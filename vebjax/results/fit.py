"""`Fit`: what every fitting function returns. This last layer adds reports, plots and saving.

Those need pandas or matplotlib, which are imported only when asked for.
"""

import dataclasses
import os
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from vebjax.io import validation as check
from vebjax.numerics.precision import Lazy
from vebjax.results.archive import write_archive
from vebjax.results.inference import FitInference
from vebjax.results.splitting import layout_of, part_of, residuals_of

if TYPE_CHECKING:
    import pandas as pd

    from vebjax.results.report import Summary


class Fit(FitInference):
    """A fitted prior and the posterior under it. After a batch, every result has the problems on its first axis.

    Results are NumPy arrays, and the costly ones are computed when first asked for.
    """

    KIND = "Fit"  # its name in a file

    def to_frame(self, level: float | None = None) -> "pd.DataFrame":
        """One row a coefficient, under the input's names. `level` adds posterior quantiles."""
        from vebjax.results.report import coefficient_table

        return coefficient_table(self, level)

    def covariate_frame(self) -> "pd.DataFrame":
        """The `estimate` and `stderr` of the intercept and each covariate, allowing for the uncertainty in β."""
        from vebjax.results.report import covariate_table

        return covariate_table(self)

    def summary(self, level: float = 0.95) -> "Summary":
        """What ran and why, the prior with intervals at that `level`, any clear misfit, and the strongest effects."""
        from vebjax.results.report import summarize

        return summarize(self, check.probability("level", level))

    def plot(self, response: int = 0) -> Any:
        """A matplotlib figure of one `response`: the prior, shrinkage, the largest effects, and goodness of fit."""
        from vebjax.results.plots import plot_fit

        return plot_fit(self, response)

    def split(self) -> list[Self]:
        """A batch as one fit for each problem, with no axis of problems. They share the batch's memory."""

        def one(problem: int) -> Any:
            residuals = None if self.residuals is None else residuals_of(self.residuals.value, problem)
            return dataclasses.replace(
                self,
                parts=[part_of(self.parts, problem)],
                layout=layout_of(self.layout, problem),
                notes=list(self.notes),
                metadata=dict(self.metadata),
                residuals=None if residuals is None else Lazy.of(residuals),
            )

        return list(map(one, range(self.layout.count)))

    def save(self, path: str | os.PathLike) -> None:
        """Write the fit to one file at `path`, which `vb.load` reads."""
        write_archive(self.KIND, self.__getstate__(), path)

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
