"""Packed designs against the same numbers as plain floats."""

import jax
import numpy as np
import pytest

from vebjax.api.preparation import from_rows
from vebjax.model.covariates import Span
from vebjax.model.packed import PackedDesign
from vebjax.model.packing import Coding, PackedMatrix
from vebjax.numerics.kernels import as_one_kernel, jit_with_kernels
from vebjax.numerics.precision import precision

N, P = 203, 1601


def linked(n, p, top=2, seed=0):
    """Whole numbers up to `top`, each column a noisy copy of the one before."""
    random = np.random.default_rng(seed)
    X = random.integers(0, top + 1, (n, p))
    for j in range(1, p):
        X[:, j] = np.where(random.random(n) < 0.8, X[:, j - 1], X[:, j])
    return X


def residuals(X, Z):
    return X - Z @ np.linalg.lstsq(Z, X, rcond=None)[0]


def packed_case(bits, has_gaps):
    """A design with covariates, rescaled columns and a constant one; and its numbers, found without it."""
    random, coding = np.random.default_rng(1), Coding(bits, step=0.5)
    codes = linked(N, P, coding.top - has_gaps).astype(np.uint16 if bits > 8 else np.uint8)
    codes[:, 7] = 1
    is_gap = (random.random((N, P)) < 0.05) & has_gaps
    stored = np.where(is_gap, coding.top, codes).astype(codes.dtype)
    matrix = PackedMatrix.of(lambda columns: stored[:, columns].T, N, P, coding, has_gaps)
    values = np.where(is_gap, np.nan, codes / 2)
    values = np.where(is_gap, np.nanmean(values, axis=0), values)
    Z, scale = np.column_stack([np.ones(N), random.normal(size=(N, 2))]), random.uniform(0.5, 2, P) * coding.top
    design, _ = PackedDesign.of(matrix, Span.of(Z, True).basis)
    return design.rescaled(scale), residuals(values, Z) / scale


CODINGS = [(2, False), (2, True), (4, False), (8, False), (16, True)]


@pytest.mark.parametrize(("bits", "has_gaps"), CODINGS)
def test_a_packed_design_multiplies_as_its_numbers_do(bits, has_gaps):
    design, X = packed_case(bits, has_gaps)
    gram, vectors = X.T @ X, np.random.default_rng(2).normal(size=(3, P))
    assert design.diagonal[7] == 0
    np.testing.assert_allclose(design.diagonal, np.diagonal(gram), atol=1e-9)
    np.testing.assert_allclose(design.times(vectors), vectors @ gram, atol=1e-9)
    np.testing.assert_allclose(design.columns(np.array([5, 1600])), X.T[[5, 1600]], atol=1e-12)
    index, cross = design.nearest
    np.testing.assert_allclose(cross, gram[np.arange(P), index], atol=1e-9)
    np.testing.assert_allclose(design.blocked(np.float64).grams[256:512], gram[256:512, 256:512], atol=1e-9)
    np.testing.assert_allclose(design.blocked(np.float32).grams[256:512], gram[256:512, 256:512], atol=1e-4)
    np.testing.assert_allclose(design.gram, gram, atol=1e-9)


@pytest.mark.parametrize(
    ("bits", "has_gaps", "dtype"),
    [
        (2, True, np.float32),
        *(pytest.param(*each, np.float64, marks=pytest.mark.thorough) for each in CODINGS),
    ],
)
def test_the_packed_operator_keeps_the_image_of_its_coefficients(bits, has_gaps, dtype):
    design, X = packed_case(bits, has_gaps)
    operator, random = design.blocked(dtype), np.random.default_rng(3)
    beta = np.zeros(len(operator.diagonal), dtype)
    beta[:P] = random.normal(size=P) * (random.random(P) < 0.1)
    changes = (random.normal(size=256) * (random.random(256) < 0.5)).astype(dtype)

    def moved(operator, beta, changes):
        def loops():
            image = operator.add_block(operator.image_of_draw(beta), np.int32(2), changes)
            image = operator.add(image, np.int32(1600), changes.sum())
            return image, operator.entries(image, np.int32(1)), operator.entry(image, np.int32(9))

        image, entries, entry = as_one_kernel(loops, True)
        return operator.energy(beta, image), entries, entry, operator.product(operator.image(beta))

    with precision("float64"):
        energy, entries, entry, product = jax.device_get(jit_with_kernels(moved)(operator, beta, changes))
    after, tolerance = beta[:P].astype(float), 1e-9 if dtype == np.float64 else 2e-3
    np.testing.assert_allclose(product[:P], X.T @ (X @ after), atol=tolerance)
    after[512:768] += changes
    after[1600] += changes.sum()
    np.testing.assert_allclose(np.append(entries, entry), (X.T @ (X @ after))[np.r_[256:512, 9]], atol=tolerance)
    assert energy == pytest.approx(np.sum((X @ after) ** 2), rel=tolerance)


@pytest.mark.parametrize(
    ("change", "intercept", "bits"),
    [
        (lambda X: X.astype(np.int8), True, 2),
        (lambda X: np.asfortranarray(X, np.float32), False, 2),
        (lambda X: X > 0, True, 2),
        (lambda X: X.astype(np.int8) - 1, True, 2),
        (lambda X: 5 * X + 1000.0, True, 4),
        (lambda X: (127 * X - 128).astype(np.int8), True, 8),
        (lambda X: X - 1, False, None),
        (lambda X: 200 * X, True, None),
        (lambda X: np.vstack([X[:-1], X[-1] + 0.5]), True, None),
    ],
)
def test_arrays_are_packed_by_their_values(change, intercept, bits):
    X, random = change(linked(N, P)), np.random.default_rng(4)
    y, covariate = random.normal(size=(2, N))
    prepared = from_rows(X, y, None, intercept, covariate)
    design, Z = prepared.problem.design, np.column_stack([np.ones((N, int(intercept))), covariate])
    assert (design.matrix.coding.bits if isinstance(design, PackedDesign) else None) == bits
    X = X.astype(float)
    np.testing.assert_allclose(prepared.problem.xty[0], y @ residuals(X, Z), atol=1e-7)
    np.testing.assert_allclose(prepared.layout.covariates.on_X, np.linalg.lstsq(Z, X, rcond=None)[0], atol=1e-9)
    np.testing.assert_allclose(prepared.spread, X.std(axis=0), rtol=1e-9)
