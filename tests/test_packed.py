"""Packed designs against the same numbers as plain floats."""

import jax
import numpy as np
import pytest
from genotypes import write_panel
from pgenlib import PgenWriter
from sklearn.model_selection import cross_val_score

import vebjax as vb
from vebjax.api.preparation import from_rows
from vebjax.io.validation import TooLargeError
from vebjax.model import packing
from vebjax.model.covariates import Span
from vebjax.model.packed import PackedDesign
from vebjax.model.packing import Coding, PackedMatrix
from vebjax.numerics.kernels import as_one_kernel, jit_with_kernels
from vebjax.numerics.precision import precision
from vebjax.sklearn import EBRegressor

N, P = 203, 1601
FIDS, IIDS = ([f"{letter}{i}" for i in range(N)] for letter in "fi")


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
    np.testing.assert_allclose(design.energies(vectors), np.sum((vectors @ X.T) ** 2, axis=1))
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


def scattered():
    """Linked columns, with copies and near copies of some far away."""
    X, random = linked(N, 3000), np.random.default_rng(5)
    X[:, [700, 1500, 2999]] = X[:, [10]]
    X[:, 2000:2020] = X[:, 300:320]
    X[:, 2400:2450] = np.where(random.random((N, 50)) < 0.02, 0, 2 - X[:, 1000:1100:2])
    return X


@pytest.mark.parametrize("offset", [0, 0.5], ids=["packed", "floats"])
def test_a_wide_design_finds_its_neighbours_without_reading_all_pairs(offset, monkeypatch):
    X = scattered()
    design = from_rows(X + offset, X[:, 0], None, True, None).problem.design
    monkeypatch.setattr(type(design), "strips", lambda _: pytest.fail("all pairs were read"))
    r = np.abs(np.corrcoef(X.T)) - np.eye(3000)
    assert isinstance(design, PackedDesign) == (not offset)
    assert np.mean(np.isclose(design.nearest_correlations[0], r.max(axis=0))) > 0.995
    np.testing.assert_array_equal(design.twins, np.argmax(np.corrcoef(X.T) > 1 - 1e-9, axis=0))
    assert np.mean(design.overlap) == pytest.approx(np.sum(r**2) / 3000, rel=0.1)  # 16 probes err by about 3%

    for wanted in (np.arange(3000) % 5 == 0, np.arange(3000) != 11):
        table, found = design.correlations.table(wanted, 0.7), np.zeros((3000, 3000))
        found[np.repeat(np.arange(3000), np.diff(table.row_starts)), table.columns] = table.values
        expected = (r + np.eye(3000)) * (r + np.eye(3000) >= 0.7) * wanted * wanted[:, None]
        np.testing.assert_allclose(found[found > 0], expected[found > 0], atol=1e-5)
        is_due = (np.abs(np.arange(3000) - np.arange(3000)[:, None]) <= 256) | (wanted.sum() < 2048)
        np.testing.assert_allclose(found[is_due], expected[is_due], atol=1e-5)
        assert found[10, 1500] == found[1500, 10] == pytest.approx(1)


def test_a_large_matrix_lies_in_a_temporary_file_and_a_vast_one_is_refused_unread(monkeypatch):
    monkeypatch.setattr(packing, "_IN_MEMORY", 0)
    X = linked(N, 300)
    matrix = packing.packed_if_whole(X, may_shift=False)
    assert isinstance(matrix.words.base, np.memmap)
    np.testing.assert_array_equal(matrix[:], X)
    with pytest.raises(TooLargeError, match=r"2 bits an entry, needs about 2\d,\d{3}\.\d GB"):
        PackedMatrix.of(lambda _: pytest.fail("it was read"), 10**7, 10**7, Coding(2), has_gaps=True)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Two files of linked variants with missing calls, their counts, and a trait."""
    folder, random = tmp_path_factory.mktemp("cohort"), np.random.default_rng(6)
    counts = linked(N, P).astype(float)
    y = counts[:, [100, 900, 1500]] @ [1.5, -1.5, 1.5] + random.normal(size=N)
    counts[random.random((N, P)) < 0.02] = np.nan
    write_panel(folder / "chr1", counts, slice(700))
    write_panel(folder / "chr2", counts[::-1], slice(700, None), fid=FIDS[::-1], iid=IIDS[::-1])
    return vb.genetics.Genotypes(folder / "chr*"), counts, y


def filled(counts, means=None):
    return np.where(np.isnan(counts), np.nanmean(counts, axis=0) if means is None else means, counts)


def test_genotypes_select_rows_and_columns_of_several_files(cohort):
    genotypes, counts, _ = cohort
    rows, columns = np.arange(N) % 3 > 0, np.array([1600, 3, 800])
    part = genotypes[rows][::-1, columns]
    assert (part.shape, part.names, part.samples["IID"].iloc[-1]) == ((135, 3), ["rs1600", "rs3", "rs800"], "i1")
    np.testing.assert_allclose([part.packed()[:], np.asarray(part)], [filled(counts[rows][::-1, columns])] * 2)
    np.testing.assert_allclose(genotypes.frequencies(), np.nanmean(counts, axis=0) / 2)
    with pytest.raises(ValueError, match="at least one"):
        genotypes[np.zeros(N, bool)]


def test_dosages_are_packed_exactly(tmp_path):
    dosages = linked(40, 300).T.astype(float)
    dosages[299, :3] = 1 / 16384, 1.75, -9
    with PgenWriter(bytes(tmp_path / "d.pgen"), 40, variant_ct=300, dosage_present=True) as writer:
        writer.append_dosages_batch(np.ascontiguousarray(dosages))
    write_panel(tmp_path / "d", dosages.T * 0)
    expected = filled(np.where(dosages < 0, np.nan, dosages).T)
    genotypes = vb.genetics.Genotypes(tmp_path / "d.pgen")
    np.testing.assert_array_equal(genotypes.packed()[:], expected)
    assert (genotypes.packed().coding.bits, genotypes[:, :299].packed().coding.bits) == (16, 2)
    both = vb.genetics.Genotypes([tmp_path / "d.pgen", write_panel(tmp_path / "e", np.where(expected > 1, 2, np.nan))])
    np.testing.assert_array_equal(both.packed()[:], np.hstack([expected, np.full((40, 300), 2)]))


@pytest.mark.thorough
@pytest.mark.parametrize(("method", "tolerance"), [("mean_field", 1e-5), ("veb", 1e-5), ("gibbs", 0.1)])
@pytest.mark.filterwarnings("ignore::vebjax.RegimeWarning")
def test_genotypes_are_fitted_as_their_counts_are(cohort, method, tolerance, tmp_path):
    genotypes, counts, y = cohort
    age, old, new = np.arange(N) / N, slice(180), slice(180, None)
    options = {"method": method, "covariates": age[old], "standardize": True, "sigma2": 1.2}
    packed, plain = (vb.fit(X, y[old], vb.SpikeSlab, **options) for X in (genotypes[old], filled(counts[old])))
    assert packed.names[900] == "rs900"
    np.testing.assert_allclose(packed.coef, plain.coef, atol=tolerance)
    np.testing.assert_allclose(packed.coef_sd, plain.coef_sd, atol=tolerance)
    np.testing.assert_allclose(packed.covariate_frame(), plain.covariate_frame(), atol=3 * tolerance)
    assert packed.summary() and packed.credible_sets()

    # Other files count the other allele, in another order, and their missing calls take the fit's means.
    others = write_panel(tmp_path / "new", 2 - counts, slice(None, None, -1), allele_1=["A"] * P, allele_2=["G"] * P)
    packed.save(tmp_path / "fit.npz")
    rows, loaded = filled(counts[new], np.nanmean(counts[old], axis=0)), vb.load(tmp_path / "fit.npz")
    interval = loaded.predict_interval(vb.genetics.Genotypes(others)[new], covariates=age[new])
    np.testing.assert_allclose(interval, packed.predict_interval(rows, covariates=age[new]), atol=1e-9)


@pytest.mark.thorough
def test_scikit_learn_makes_folds_of_genotypes(cohort):
    genotypes, _, y = cohort
    assert cross_val_score(EBRegressor(vb.SpikeSlab, method="mean_field"), genotypes, y, cv=3).mean() > 0.6


def test_large_arrays_of_counts_are_predicted_from_packed(monkeypatch):
    X = linked(N, P) - 1
    layout = from_rows(X, X[:, 0], None, True, None).layout
    monkeypatch.setattr("vebjax.results.layout._SMALL", 0)
    rows, _ = layout.new_rows(X, None, {})
    weights = np.random.default_rng(7).normal(size=(P, 2))
    assert isinstance(rows, PackedMatrix)
    np.testing.assert_allclose(rows @ weights, X @ weights, atol=1e-10)
    np.testing.assert_array_equal(rows[200:204], X[200:])
