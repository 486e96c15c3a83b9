"""The sampler on simulated human genotypes, up to biobank size, beside BGLR and adelie.

The genotypes come from `tools/make_cohort.py`, in the parent of the data folder.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from bed_reader import open_bed
from harness import HERE, call_r, report, run_parts, timed
from scipy.stats import gmean

import vebjax as vb

SHARES = 0.001, 0.01, 0.1
TRAITS = 3  # of each kind; the peers fit the first


def one_chromosome(options, prefix, n):
    command = sys.executable, options.data.parent / "tools/make_cohort.py", prefix, "--n", str(n)
    subprocess.run(command, check=True)


def trait(X, random, *shares):
    """Heritability 0.5, split equally among sets of effects with those non-zero shares."""
    beta = np.zeros(X.shape[1])
    for share in shares:
        own = random.standard_normal(len(beta)) * (random.random(len(beta)) < share)
        beta += own / np.std(X[:, own != 0] @ own[own != 0]) / np.sqrt(len(shares))
    return X[:, beta != 0] @ beta[beta != 0] + random.standard_normal(len(X)), beta


def risk(X, coef, beta):
    return np.var(np.concatenate([rows @ (coef - beta) for rows in np.array_split(X, 20)]))


def genotypes(options):
    with tempfile.TemporaryDirectory() as folder:
        one_chromosome(options, f"{folder}/cohort", 5000)
        return open_bed(f"{folder}/cohort.bed").read(dtype="int8")


def fitted(X, y, prior=None):
    fit = vb.fit(X, y, prior)
    return fit.coef, fit.converged, fit.steps


def adelie(options, X, y):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/in.npz", X=X, y=y)
        subprocess.run([options.adelie_python, HERE / "adelie_peer.py"], cwd=folder, check=True)
        return np.load(f"{folder}/out.npy")


def peers(options):
    X, random, speeds, risks = genotypes(options), np.random.default_rng(15), [], []
    print(f"first call: {timed(lambda: fitted(X, trait(X, random, 0.01)[0]))[0]:.1f} s")
    for share in SHARES:
        traits = [trait(X, random, share) for _ in range(TRAITS)]
        runs = [timed(lambda y=y: fitted(X, y)) for y, _ in traits]
        (y, beta), seconds = traits[0], np.median([seconds for seconds, _ in runs])
        bglr, lasso = call_r(options, "bayes_c", X=X, Y=y), adelie(options, X, y)
        cells = [(seconds, runs[0][1][0]), (bglr[0], bglr[1:]), (lasso[0], lasso[1:])]
        print(
            f"| {share:.1%} | " + " | ".join(f"{risk(X, coef, beta):.4f} in {took:.1f} s" for took, coef in cells),
            f"| seconds, converged, passes: {[(round(took, 1), *map(int, rest)) for took, (_, *rest) in runs]}",
            flush=True,
        )
        speeds.append(bglr[0] / seconds)
        risks.append(risk(X, cells[0][1], beta) / risk(X, cells[1][1], beta))
    report("times BGLR, geometric mean", gmean(speeds), 5)
    report("risk over BGLR's, geometric mean", gmean(risks), most=1)


def priors(options):
    X, random = genotypes(options), np.random.default_rng(16)
    families = vb.SpikeSlab, vb.ScaleMixture
    for family in families:
        fitted(X, trait(X, random, 0.01)[0], family)
    for name, shares in {"sparse": [0.001], "dense": [0.1], "mixed": [0.0005, 0.5]}.items():
        y, beta = trait(X, random, *shares)
        runs = [timed(lambda y=y, family=family: fitted(X, y, family)) for family in families]
        cells = (f"{risk(X, coef, beta):.4f} in {took:.1f} s, converged {done}" for took, (coef, done, _) in runs)
        print(f"| {name} | " + " | ".join(cells) + " |")
        report(f"{name}: ScaleMixture's time over SpikeSlab's", runs[1][0] / runs[0][0], most=2)


def cohort(options, folder, n, chromosomes):
    """Each chromosome is the first with its people shuffled, four at a time. Returns the trait's heritability."""
    one_chromosome(options, folder / "one", n)
    random, variants = np.random.default_rng(n), (folder / "one.bim").read_text().splitlines()
    calls = np.fromfile(folder / "one.bed", np.uint8, offset=3).reshape(len(variants), n // 4)
    genetic = np.zeros(n)
    with (
        open_bed(folder / "one.bed") as first,
        open(folder / "all.bed", "wb") as bed,
        open(folder / "all.bim", "w") as bim,
    ):
        bed.write(bytes([0x6C, 0x1B, 1]))
        for c in range(1, chromosomes + 1):
            order, causal = random.permutation(n // 4), np.flatnonzero(random.random(len(variants)) < 0.01)
            calls.take(order, axis=1).tofile(bed)
            bim.writelines(
                "\t".join([str(c), f"c{c}v{j}", *line.split()[2:]]) + "\n" for j, line in enumerate(variants)
            )
            genetic += (
                (first.read(np.s_[:, causal]) @ random.standard_normal(len(causal))).reshape(-1, 4)[order].ravel()
            )
    (folder / "one.fam").rename(folder / "all.fam")
    y = genetic / genetic.std() + random.standard_normal(n)
    (folder / "y.tsv").write_text("FID\tIID\ty\n" + "".join(f"id{i}\tid{i}\t{value}\n" for i, value in enumerate(y)))
    return 1 / y.var()


def command(options, n, chromosomes, seconds_target, memory_target, *more):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        truth = cohort(options, folder, n, chromosomes)
        arguments = [sys.executable, "-m", "vebjax", "fit", "all.bed", "--pheno", "y.tsv", "--out", "result", *more]
        cold = os.environ | {"VEBJAX_CACHE_DIR": name}
        seconds, (_, status, usage) = timed(lambda: os.wait4(subprocess.Popen(arguments, cwd=folder, env=cold).pid, 0))
        fit = vb.load(folder / "result.fit.npz")
        print(f"{n} × {len(fit.coef)}: exit status {status}, converged {fit.converged} in {fit.steps} passes")
        report("seconds", seconds, most=seconds_target)
        report("GB", usage.ru_maxrss * 1024 / 1e9, most=memory_target)
        report("error in heritability", abs(fit.variance_explained().estimate - truth), most=0.03)


def large(options):
    command(options, 20_000, 6, 300, 3)


def biobank(options):
    command(options, 50_000, 20, np.inf, 8)


def biobank_briefly(options):
    command(options, 50_000, 20, np.inf, 8, "--max-sweeps", "60")


if __name__ == "__main__":
    run_parts(__doc__, peers, priors, large, biobank, biobank_briefly)
