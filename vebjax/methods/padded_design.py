"""A batch of regressions as the compiled code of `mean_field`, `tap` and `langevin` takes it."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from vebjax.model.operators import Columns, Gram, Operator, Response
from vebjax.model.regression import Regression
from vebjax.model.resolvents import Spectrum
from vebjax.numerics.padding import MOST_ENTRIES, Padding, with_zeros
from vebjax.priors.base import Prior

_WEIGHT = 8  # the products with the design make a column about so many times as costly as its field alone


def _with_columns(design: Operator | Spectrum, width: int) -> Operator | Spectrum:
    """With columns of zeros added to X. Other kinds are for data that take far longer than a compilation."""
    match design:
        case Gram(matrix, diagonal):
            return Gram(with_zeros(matrix, width, width), with_zeros(diagonal, width))
        case Columns(columns, grams, diagonal):
            held = width + -width % design.block_size
            columns, grams = (with_zeros(table, held, table.shape[1]) for table in (columns, grams))
            return Columns(columns, grams, with_zeros(diagonal, width))
        case Spectrum(vectors, values):
            rank = width if len(values) == len(vectors) else len(values)  # fewer vectors are padded already
            return Spectrum.of(with_zeros(vectors, width, rank), with_zeros(values, rank))
    return design


class PaddedDesign(NamedTuple):
    design: Any
    responses: Response
    padding: Padding

    @classmethod
    def of(cls, problem: Regression, design: Operator | Spectrum, prior: Prior) -> Self:
        """`design` is the operator or the spectrum of the problem's own."""
        padding, responses = Padding.of(prior, problem.xty.shape, _WEIGHT), problem.responses
        is_small = max(map(np.size, jax.tree.leaves(design))) <= MOST_ENTRIES
        wider = _with_columns(design, padding.width) if is_small and padding.width > padding.p else design
        if wider is design:
            padding = dataclasses.replace(padding, width=padding.p, is_brief=padding.is_brief and is_small)
        return cls(wider, responses._replace(xty=padding.add(responses.xty)), padding)
