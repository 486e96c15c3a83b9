"""What annotations do to the prior."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vebjax.posterior.base import normal_quantile

if TYPE_CHECKING:
    import pandas as pd

# Each ratio's logarithm, in terms of an annotation's effects on the log odds and on the log scale.
_RATIOS = {"heritability": (1, 2), "nonzero_odds": (1, 0), "scale": (0, 1)}


class Enrichment(NamedTuple):
    """For one unit more of each annotation, with the others held: the change in the log odds and in the log scale."""

    names: list
    estimates: np.ndarray  # (annotations, 2)
    covariances: np.ndarray  # (annotations, 2, 2)

    def to_frame(self, level: float) -> "pd.DataFrame":
        import pandas as pd

        columns: dict[str, np.ndarray] = {}
        for name, weights in _RATIOS.items():
            centre = self.estimates @ weights
            half = normal_quantile(level) * np.sqrt(self.covariances @ weights @ weights)
            if half.any():  # a family without a non-zero share has no odds to move
                columns |= {name: centre, f"{name}_low": centre - half, f"{name}_high": centre + half}
        return np.exp(pd.DataFrame(columns, pd.Index(self.names, name="annotation", tupleize_cols=False)))
