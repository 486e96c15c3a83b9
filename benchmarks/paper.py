"""The main paper's tables and figures, with its printed values in brackets, and vEB against Langevin."""

import warnings

import jax
import numpy as np
from harness import in_fresh_process, report, run_parts, timed, warm
from matplotlib import pyplot as plt

import vebjax as vb
from vebjax.simulate import Case, replicate, study

PS = [25, 50, 100, 200]
SIZES = [(p * p, p) for p in PS]
MIXTURE = vb.NormalMixture([0.5, 0.5], [-1, 1], [1, 0.5])
MEANS_ONLY = {"fixed": ("weights", "scales"), "bounds": {"means": (-2, 2)}}
CASES = {
    "Ber": Case(vb.Bernoulli(0.5)),
    "Spike": Case(vb.SpikeSlab(0.5, 1.0), bounds={"scale": (0.2, 5)}),
    "GMM": Case(MIXTURE, **MEANS_ONLY),
}
SYMMETRIC = Case(vb.SymmetricMixture(1.0, 1.0), fixed="scale")
PRINTED_ERRORS = {
    ("Ber", "veb"): "0.042 0.023 0.011 0.006",
    ("Spike", "veb"): "0.173 0.125 0.086 0.059",
    ("GMM", "veb"): "0.339 0.168 0.065 0.028",
    ("Ber", "moments"): "0.048 0.023 0.012 0.006",
    ("Spike", "moments"): "0.391 0.373 0.335 0.299",
    ("GMM", "moments"): "0.318 0.237 0.203 0.187",
    ("GMM", "langevin"): "0.713 0.400 0.182 0.089",
    ("GMM swapped start", "moments"): "0.587 0.623 0.596 0.589",
    ("GMM swapped start", "langevin"): "0.730 0.422 0.192 0.093",
    ("Cauchy", "veb"): "0.832 0.584 0.366 0.342",
}
PRINTED_SECONDS = {"veb": "0.05", "moments": "1.1 to 1.6", "langevin": "0.58"}
PRINTED_INTERVALS = {
    ("average", "Ber"): "3.12/.860 3.20/.873 3.22/.890 3.24/.907",
    ("average", "Spike"): "1.72/.783 1.77/.819 1.82/.862 1.87/.885",
    ("average", "GMM"): "3.32/.899 3.29/.907 3.26/.894 3.25/.901",
    ("contrast", "Ber"): "1.27/.822 1.39/.876 1.44/.891 1.45/.898",
    ("contrast", "Spike"): "1.72/.774 1.77/.815 1.82/.860 1.87/.885",
    ("contrast", "GMM"): "2.47/.874 2.46/.884 2.49/.893 2.50/.893",
}
PRINTED_ORACLE = {"Ber": "1.47/.90", "Spike": "1.87/.90", "GMM": "2.52/.90"}
PROJECTIONS = ["average", "contrast"]


def print_row(label, cells, printed):
    brackets = [f" [{value}]" for value in printed.split()] or [""] * len(cells)
    print(
        f"| {label} | " + " | ".join(cell + bracket for cell, bracket in zip(cells, brackets, strict=True)) + " |",
        flush=True,
    )


def print_errors(table):
    """The mean over the parameters, which is what Table 1 reports."""
    for key, rows in table[~table["quantity"].isin(PROJECTIONS)].groupby(["prior", "method"], sort=False):
        errors = rows.groupby("p")[["mse", "mse_se"]].mean()
        print_row(
            ", ".join(key), [f"{mse:.3f} ± {se:.3f}" for mse, se in errors.to_numpy()], PRINTED_ERRORS.get(key, "")
        )


def veb_cells(replications):
    return timed(lambda: study(CASES, SIZES, replications=replications, measures=PROJECTIONS).table)


def tables(_):
    """Tables 1 to 3, veb and oracle columns."""
    (seconds, table), _ = in_fresh_process(veb_cells, 400)
    report("veb cells from a cold start, with the paper's 400 replications, seconds", seconds, most=60)
    print_errors(table)
    for (quantity, name), printed in PRINTED_INTERVALS.items():
        rows = table[(table["quantity"] == quantity) & (table["prior"] == name)]
        print_row(f"{quantity}, {name}", [f"{row.width:.2f}/{row.coverage:.3f}" for row in rows.itertuples()], printed)
    oracles = {name: Case(case.truth, fixed=True) for name, case in CASES.items()}
    for row in study(oracles, SIZES[-1:], replications=2000, measures=PROJECTIONS).table.itertuples():
        print_row(
            f"oracle {row.quantity}, {row.prior}, p = 200",
            [f"{row.width:.2f}/{row.coverage:.3f}"],
            PRINTED_ORACLE[row.prior],
        )


def mixture_errors(method, starts, statistics):
    method = vb.Langevin(4000) if method == "langevin" else method
    fits = [
        vb.fit_gram(*statistics, MIXTURE.replace(means=np.array(start)), method=method, sigma2=1.0, **MEANS_ONLY)
        for start in starts
    ]
    return fits, np.array([np.mean((fit.prior.means - MIXTURE.means) ** 2, axis=1) for fit in fits])


def baselines(_):
    """Table 1's moments columns, and Table D.2's Cauchy column."""
    warnings.simplefilter("ignore", vb.VebjaxWarning)
    print_errors(study(CASES, SIZES, "moments").table)
    print_errors(study({"Cauchy": Case(vb.Cauchy(0.0, 1.0), fixed="scale")}, SIZES, replications=200).table)


def mixture_starts(_):
    """Table 1's Langevin column, the global maximum, and Table D.2's uninformed starts."""
    warnings.simplefilter("ignore", vb.VebjaxWarning)
    rows = {}
    for n, p in SIZES:
        statistics = replicate(MIXTURE, n, p, 128)[:4]
        fits, errors = mixture_errors("veb", [(-1, 1), (1, -1)], statistics)
        rows.setdefault(("GMM global maximum", "veb"), []).append(
            np.choose(np.argmax([fit.log_likelihood for fit in fits], axis=0), errors)
        )
        rows.setdefault(("GMM", "langevin"), []).append(mixture_errors("langevin", [(-2 / 3, 2 / 3)], statistics)[1][0])
        # An uninformed start has its means in the wrong order half the time.
        for method in ("moments", "langevin"):
            errors = mixture_errors(method, [(2 / 3, -2 / 3)], statistics)[1][0]
            rows.setdefault(("GMM swapped start", method), []).append(errors)
    for key, columns in rows.items():
        print_row(
            ", ".join(key),
            [f"{e.mean():.3f} ± {e.std() / np.sqrt(len(e)):.3f}" for e in columns],
            PRINTED_ERRORS.get(key, ""),
        )


def against_langevin(_):
    """Error against time, which is also Table D.1."""
    warnings.simplefilter("ignore", vb.ConvergenceWarning)
    statistics, results = replicate(MIXTURE, 40_000, 200, 512)[:4], {}
    for method in PRINTED_SECONDS:
        seconds, (_, errors) = warm(lambda method=method: mixture_errors(method, [(-2 / 3, 2 / 3)], statistics), 1)
        results[method] = seconds / 512, errors[0]
        print(f"{method}: {seconds / 512:.2g} s a fit [{PRINTED_SECONDS[method]}], error {errors.mean():.4f}")
    report("veb, times langevin", results["langevin"][0] / results["veb"][0], 100)
    excess = results["veb"][1] - results["langevin"][1]
    report("veb's excess error, in Monte Carlo standard errors", excess.mean() / excess.std() * np.sqrt(512), most=2)


def coverage(_):
    for sigma in (0.5, 1, 2):
        table = study(SYMMETRIC, [(10_000, 500)], ["veb", "debiased"], replications=10_000, sigma2=sigma**2).table
        veb, debiased = table["bias"]
        report(
            f"σ = {sigma}: bias {veb:.4f} to {debiased:.4f} (± {table['bias_se'].max():.4f}); share removed",
            1 - abs(debiased / veb),
            0.8 if sigma < 2 else -np.inf,
        )
    wrong = {"sandwich": Case(vb.Normal(0.0, 2.0), fit=vb.Normal(0.0, 1.0), fixed="scale", sandwich=True)}
    for row in study(
        CASES | wrong, [(2000**2, 2000)], replications=1000, measures=["theta"], level=0.95
    ).table.itertuples():
        report(f"95% coverage at p = 2,000: {row.prior} {row.quantity}", row.coverage, 0.93, 0.97)


def figures(options):
    figure, panels = plt.subplots(2, 4, figsize=(14, 6.5), layout="constrained")
    curves = [
        ("Bernoulli(θ)", np.linspace(0.02, 0.98, 40), lambda v: vb.functionals(vb.Bernoulli(v)).kappa[0]),
        # By the chain rule from the scale θ^(−1/2).
        (
            "N(0, 1/θ)",
            np.linspace(0.2, 4, 40),
            lambda v: -vb.functionals(vb.Normal(0.0, v**-0.5), fixed="mean").kappa[0] * v**-1.5 / 2,
        ),
    ]
    for k in range(2):

        def component(v, k=k):
            return vb.functionals(MIXTURE.replace(means=jax.numpy.array([v, -1.0])), fixed=MEANS_ONLY["fixed"]).kappa[k]

        curves.append((f"mixture with θ₂ = −1: κ{'₁₂'[k]}", np.linspace(-3, 3, 60), component))
    for axes, (title, grid, kappa) in zip(panels[0], curves, strict=True):
        axes.axhline(0, color="0.6", linewidth=1)
        axes.plot(grid, jax.vmap(kappa)(grid))
        axes.set(title=f"Figure 1: {title}", xlabel="θ", ylabel="κ")
    result = study(SYMMETRIC, [(1000, p) for p in (10, 32, 100, 175, 250)], ["veb", "debiased"], replications=2000)
    for method, fits in result.replications.groupby("method", sort=False):
        for axes, p in zip(panels[1], (32, 100), strict=False):
            axes.hist(fits.loc[fits["p"] == p, "mean"], np.linspace(0, 2.2, 45), alpha=0.5, label=method)
            axes.axvline(1, color="0.3", linewidth=1)
            axes.set(title=f"Figure 2: n = 1,000, p = {p}", xlabel="estimate of θ = 1")
        estimates = fits.groupby("p")["mean"]
        panels[1, 2].plot(estimates.mean() - 1, "o-")
        panels[1, 3].plot(estimates.var(), "o-")
    panels[1, 0].legend(frameon=False)
    panels[1, 2].axhline(0, color="0.6", linewidth=1)
    panels[1, 2].set(title="Figure 2: bias", xlabel="p")
    panels[1, 3].set(title="Figure 2: variance", xlabel="p")
    figure.savefig(options.figures / "paper.png", dpi=80)


if __name__ == "__main__":
    run_parts(__doc__, tables, baselines, mixture_starts, against_langevin, coverage, figures)
