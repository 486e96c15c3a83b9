"""Packed LD against dense matrices, its folders, and the LD that a panel shows across blocks."""

import pickle

import jax
import numpy as np
import pytest
from genotypes import BASE, COUNTS, PLINK, marginal_results, run, save, summary, tsv, write_panel
from numpy.testing import assert_allclose
from scipy import linalg

import vebjax as vb
from vebjax.genetics import Panel, StoredLD
from vebjax.genetics.annotations import annotations_of, read_annotations
from vebjax.genetics.ld import ld_among
from vebjax.model.blocks import BlockDesign
from vebjax.model.packed_ld import PackedLD
from vebjax.model.summary_statistics import SummaryStatistics


def singular_blocks(*sizes):
    random = np.random.default_rng(0)
    return [np.atleast_2d(np.corrcoef(random.standard_normal((size, 30)).cumsum(axis=0))) for size in sizes]


def families(count, size, p, seed=0):
    """Genotypes of `count` families of siblings, at unlinked variants."""
    random = np.random.default_rng(seed)
    parents = np.repeat(random.binomial(2, 0.4, (2, count, p)), size, axis=1)
    return random.binomial(1, parents / 2).sum(axis=0).astype(float)


def ld_of(counts, folder, chromosomes=4):
    p = counts.shape[1]
    prefix = write_panel(folder / "panel", counts, chromosome=(1 + np.arange(p) * chromosomes // p).astype(str))
    return Panel(prefix).store_ld(folder / "ld")


def whole(ld):
    return BlockDesign.shrunk(ld, np.ones(ld.p), 0.0).gram


@pytest.fixture(scope="module")
def related(tmp_path_factory):
    counts = families(10, 20, 600)
    return counts, ld_of(counts, tmp_path_factory.mktemp("related"))


def test_stored_blocks_are_compact_and_stay_positive_semi_definite(tmp_path):
    blocks = singular_blocks(300, 1, 70)
    StoredLD.create(tmp_path, blocks, ld_n=30)
    ld = pickle.loads(pickle.dumps(StoredLD(tmp_path)))
    for stored, block in zip(ld, blocks, strict=True):
        assert_allclose(stored, block, atol=2e-5)
    assert ld.ld_n == 30 and ld.rows.pages.nbytes < 2.1 * (300**2 + 70**2)
    assert np.linalg.eigvalsh(ld[0])[0] < -1e-4 and np.linalg.eigvalsh(whole(ld))[0] > 0
    assert jax.device_put(ld.rows.pages, jax.devices("cpu")[0]).unsafe_buffer_pointer() == ld.rows.pages.ctypes.data


def test_the_operator_is_the_dense_matrix_across_pages_and_edges(related, monkeypatch, x64):
    monkeypatch.setattr("vebjax.model.packed_ld.PAGE", 2**15)
    random, blocks = np.random.default_rng(0), singular_blocks(290, 1, 60)
    blocks.append(np.eye(249) + 0.4 * np.eye(249, k=1) + 0.4 * np.eye(249, k=-1))
    loadings, signs = random.standard_normal((600, 3)).astype(np.float32) / 9, np.float32([1, 1, -1])
    ld = PackedLD(PackedLD.of(blocks, np.float64).rows, loadings, signs)
    scale = random.random(600) * (np.arange(600) != 5)
    design, beta = BlockDesign(ld, scale, scale / 7), np.pad(random.standard_normal(600), (0, 168))
    dense = (linalg.block_diag(*blocks) + loadings * signs @ loadings.T) * np.outer(scale, scale) + np.diag(scale / 7)
    assert len(ld.rows.pages) > 2
    assert_allclose([design.gram, design.times(np.eye(600))], [dense] * 2, atol=1e-6)

    @jax.jit
    def read(operator):
        image = operator.image_of_draw(beta)
        entries = jax.vmap(operator.entries, (None, 0))(image, np.arange(3)).ravel()
        each = jax.vmap(operator.entry, (None, 0))(image, np.arange(768))
        return [entries, each, operator.product(operator.image(beta))], jax.vmap(operator.row)(np.arange(768))

    (products, rows), dense = read(design.blocked(np.float64)), np.pad(dense, (0, 168))
    assert_allclose(products, [dense @ beta] * 3, atol=1e-5)
    assert_allclose(rows, np.vstack([dense[k : k + 256, k : k + 256] for k in (0, 256, 512)]), atol=1e-6)


def test_relatives_show_ld_across_blocks_and_strangers_do_not(related, tmp_path):
    counts, ld = related
    sample, blocks = np.corrcoef(counts.T), linalg.block_diag(*ld)
    assert len(ld.signs) == 9 and np.linalg.eigvalsh(whole(ld))[0] > 0
    assert_allclose(blocks[blocks != 0], sample[blocks != 0], atol=2e-5)
    # New offspring of the same parents give the truth.
    truth = np.corrcoef(families(10, 300, 600).T)
    errors = [np.sum((estimate - truth)[blocks == 0] ** 2) for estimate in (whole(ld), blocks)]
    assert errors[0] < 0.25 * errors[1]
    assert_allclose(ld.neighbourhood.overlaps, np.sum(whole(ld) ** 2, axis=1) - 1, rtol=1e-2)
    assert not len(ld_of(families(200, 1, 600), tmp_path).signs)


def test_a_large_panel_finds_its_structure_in_some_of_its_samples(related, tmp_path, monkeypatch):
    monkeypatch.setattr("vebjax.genetics.structure._MOST_SAMPLES", 100)
    assert_allclose(whole(ld_of(related[0], tmp_path)), whole(related[1]), atol=0.06)


def test_a_part_of_stored_ld_is_its_submatrix(related, tmp_path):
    some = np.r_[3:100:2, 300:580]
    assert_allclose(
        whole(ld_among(related[1], some, tmp_path, False)), whole(related[1])[np.ix_(some, some)], atol=1e-3
    )


def test_unequal_sizes_give_the_likelihood_of_the_dense_model(related):
    """b̂ ~ N(Rβ, (R + diag(N/n − 1))/N), with R as repaired."""
    (_, ld), random = related, np.random.default_rng(0)
    sizes = np.where(random.random(600) < 0.5, 600.0, 1000.0)
    statistics = SummaryStatistics(random.standard_normal(600), np.ones(600), sizes, ld, None)
    problem, R = statistics.regression(np.ones(1)), statistics.population.gram
    weighted = R @ np.linalg.inv((R + np.diag(1000 / sizes - 1)) / 1000)
    assert_allclose(problem.design.gram, weighted @ R, atol=1)
    assert_allclose(problem.xty[0], weighted @ (statistics.z / np.sqrt(sizes)), atol=0.05)


@pytest.mark.parametrize("name", ["rows.bin", "eigenvectors.bin", "variants.feather", "index.npz"])
def test_a_damaged_folder_is_refused_by_name(name, tmp_path):
    StoredLD.create(tmp_path, singular_blocks(40))
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 0x55
    for contents in (data, data[:50], b""):
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            StoredLD(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(ValueError, match=f"it lacks {name}"):
        StoredLD(tmp_path)


def test_a_bad_block_leaves_the_folder_as_it_was(tmp_path):
    StoredLD.create(tmp_path, [np.eye(3)])
    with pytest.raises(ValueError, match=r"blocks\[1\] must hold correlations"):
        StoredLD.create(tmp_path, [np.eye(2), 2 * np.eye(2)])
    assert StoredLD(tmp_path).p == 3 and len(list(tmp_path.iterdir())) == 4
    with pytest.raises(ValueError, match="no alleles to match"):
        vb.genetics.fit_gwas(PLINK / "glm.y.glm.linear", tmp_path)


def test_the_command_line_fits_from_stored_ld_as_from_its_panel(tmp_path):
    file = save(marginal_results(COUNTS).drop(index=4), tmp_path / "gwas")
    assert "20 variants" in run("ld", BASE, "--out", tmp_path / "ld")
    common = "--cache", tmp_path / "cache", "--method", "gibbs", "--no-plots"
    run("sumstats", file, "--ld", tmp_path / "ld", "--out", tmp_path / "stored", *common)
    run("sumstats", file, "--panel", BASE, "--out", tmp_path / "panel", *common)
    assert_allclose(*(tsv(tmp_path / f"{name}.variants.tsv")["coef"] for name in ("stored", "panel")), atol=0.02)
    assert 0 < summary(tmp_path / "stored")["expected_r2"] < summary(tmp_path / "stored")["heritability"]


def test_annotations_are_joined_by_id_or_position_in_any_order(tmp_path):
    variants = Panel(BASE).variants
    table = variants.rename(columns={"id": "SNP", "chromosome": "CHR", "position": "BP"})[["CHR", "BP", "SNP"]]
    table = table.assign(CM=0, base=1, coding=np.arange(20) % 2, score=np.arange(20.0))[:0:-1]
    sources = [
        [save(table[:7], tmp_path / "a.annot.gz"), save(table[7:], tmp_path / "b.annot")],
        save(table.drop(columns="SNP").assign(CHR="chr1"), tmp_path / "sites.csv", ","),
        table.drop(columns=["CHR", "BP"]).set_index("SNP"),
    ]
    for source in sources:
        joined, notes = annotations_of(variants, read_annotations(source))
        assert list(joined) == ["coding", "score"] and joined["score"].tolist() == [10, *range(1, 20)]
        assert "left out: base" in notes[0] and "1 variants lack" in notes[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SNP coding\nrs1 1\nrs2 1\n", "only 2 of the 20 variants"),
        ("SNP coding\nrs1 1\nrs2 yes\n", "line 3, column 'coding': 'yes' is not a number"),
        ("SNP coding\nrs1 1\nrs2 inf\n", "'coding' in .* has an infinite value"),
        ("SNP CM\nrs1 1\n", "no column of annotations"),
        ("gene coding\nA 1\n", "no header line with a column of IDs"),
    ],
)
def test_unusable_annotations_are_refused(text, message, tmp_path):
    (tmp_path / "annot").write_text(text)
    with pytest.raises(ValueError, match=message):
        annotations_of(Panel(BASE).variants, read_annotations(tmp_path / "annot"))
