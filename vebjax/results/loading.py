"""Open a saved fit of any kind."""

import json
import os
import zipfile

from vebjax.priors.base import Prior
from vebjax.results.archive import read_archive
from vebjax.results.fit import Fit
from vebjax.results.sparse_fit import SparseFit
from vebjax.results.summary_fit import SummaryFit

_KINDS: dict[str, type[Fit]] = {kind.KIND: kind for kind in (Fit, SparseFit, SummaryFit)}


def load(path: str | os.PathLike, prior: Prior | None = None) -> Fit:
    """Read the fit that `fit.save` wrote to `path`, with this release or an earlier one.

    A file holds no code. For a family of your own, pass it as `prior` to get new quantiles, draws and plots too.
    """
    try:
        kind, fields = read_archive(path, prior)
    except (zipfile.BadZipFile, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a saved vebjax fit, or is damaged ({error})") from None
    return _KINDS[kind](**fields)
