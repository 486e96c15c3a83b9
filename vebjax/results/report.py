"""A fit as tables and text."""

import html
import textwrap
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd

from vebjax.numerics.arrays import Numeric
from vebjax.numerics.batching import in_parallel
from vebjax.priors.base import Prior
from vebjax.results.inference import FitInference
from vebjax.results.misfit import misfit_lines

_STRONGEST = 10  # effects in a summary
_LEAST_WEIGHT = 1e-3  # of a grid's, that a summary lists


class Summary(str):
    """Text for a terminal, made of lines and captioned tables that a notebook renders as HTML."""

    heading: str
    lines: list[str]
    tables: dict[str, pd.DataFrame]

    def __new__(cls, title: str, lines: list[str], tables: dict[str, pd.DataFrame]) -> "Summary":
        wrapped = [textwrap.fill(line, 110, subsequent_indent="  ") for line in lines]
        printed = [f"\n{name}\n{table.to_string(float_format='{:.4g}'.format)}" for name, table in tables.items()]
        summary = super().__new__(cls, "\n".join([title, "=" * len(title), *wrapped, *printed]))
        summary.heading, summary.lines, summary.tables = title, lines, tables
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self.lines))
        tables = [
            f"<h5>{html.escape(name)}</h5>{table.to_html(float_format='{:.4g}'.format)}"
            for name, table in self.tables.items()
        ]
        return f"<h4>{html.escape(self.heading)}</h4><p>{lines}</p>{''.join(tables)}"


def coefficient_table(fit: FitInference, level: float | None = None) -> pd.DataFrame:
    columns = fit.columns()
    if level is not None:
        columns |= dict(zip(("low", "high"), fit.coef_interval(level), strict=True))
    if fit.constant.any():
        columns[fit.LEFT_OUT[0]] = np.broadcast_to(fit.constant, fit.coef.shape)
    return _by_response(fit, fit.names or range(len(fit.constant)), columns)


def covariate_table(fit: FitInference) -> pd.DataFrame:
    estimates, errors = fit._unshrunk, fit._unshrunk_errors()
    count = estimates.shape[1] - fit.layout.has_intercept
    names = fit.layout.covariate_names or [f"covariate {k}" for k in range(count)]
    return _by_response(
        fit, ["intercept"] * fit.layout.has_intercept + names, {"estimate": estimates, "stderr": errors}
    )


def _by_response(fit: FitInference, names: Iterable, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    index = pd.Index(names, name="name", tupleize_cols=False)
    if fit.layout.batched:
        responses = pd.Index(fit.layout.response_names or range(fit.layout.count), name="response", tupleize_cols=False)
        index = pd.MultiIndex.from_product([responses, index])
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)


def entry_labels(name: str, value: Numeric) -> list[str]:
    """Labels for the entries of one problem's parameter."""
    return [name + (str(list(index)) if index else "") for index in np.ndindex(np.shape(value))]


def _weights_table(prior: Prior, weights: pd.DataFrame) -> pd.DataFrame:
    """Those of a grid that matter, each under its point."""
    name = prior.ALWAYS_FIXED[0]
    points = np.asarray(prior.parameters()[name])
    decimals = 3 - int(np.log10(np.abs(points).max()))
    weights = weights.set_axis(pd.Index(np.round(points, decimals), name=name))
    return weights[weights["estimate"] > _LEAST_WEIGHT].rename(columns={"estimate": "weight"})


def _prior_table(fit: FitInference, level: float) -> pd.DataFrame:
    prior, errors, intervals = fit.prior, fit.stderr, fit.conf_int(level)
    ends = f"{(1 - level) / 2:.1%}", f"{(1 + level) / 2:.1%}"
    pieces = []
    for name, value in prior.parameters().items():
        table = {"estimate": value, "stderr": errors.get(name, np.nan)} | dict(
            zip(ends, intervals.get(name, (np.nan,) * 2), strict=True)
        )
        columns = {key: np.broadcast_to(column, np.shape(value)).ravel() for key, column in table.items()}
        pieces.append(pd.DataFrame(columns, entry_labels(name if name in errors else f"{name} (fixed)", value)))
    if not prior.IS_REGULAR:
        return _weights_table(prior, pieces[0])
    return pd.concat(pieces).dropna(axis=1, how="all") if pieces else pd.DataFrame()


def _batch_table(fit: FitInference) -> pd.DataFrame:
    parameters = fit.prior.parameters()
    results = {
        name: parameters[name] for name in fit.parts[0].posterior.spec.free if parameters[name][0].size <= _STRONGEST
    }
    results |= {} if fit.sigma2 is None else {"sigma2": fit.sigma2}
    rows = {
        label: [np.nanmean(column), np.nanstd(column), *np.nanquantile(column, [0.05, 0.5, 0.95])]
        for name, values in results.items()
        for label, column in zip(entry_labels(name, values[0]), values.reshape(len(values), -1).T, strict=True)
    }
    return pd.DataFrame.from_dict(rows, orient="index", columns=["mean", "sd", "5%", "50%", "95%"])


def _status(fit: FitInference) -> list[str]:
    lines = ["Converged." if fit.converged else f"NOT CONVERGED ({fit.status}): treat what follows with caution."]
    if fit.r_hat is not None:
        lines[0] += f" {fit.steps} sweeps a chain, R-hat {fit.r_hat:.3f}, effective size {fit.effective_size:.0f}."
    if fit.log_likelihood is not None:
        lines.append(f"Log-likelihood: {fit.log_likelihood:.3f}")
    if fit.sigma2 is not None:
        lines.append(
            f"Noise variance: {fit.sigma2:.4g}" + f", intercept: {fit.intercept:.4g}" * fit.layout.has_intercept
        )
    if fit.has_signal:
        rate = "false discovery" if fit.pip is not None else "false sign"
        lines.append(f"Selected at a {rate} rate of 5%: {fit.select(0.05).sum()} of {len(fit.coef)}")
    else:
        lines.append(
            "No evidence of signal: the data fit about as well with every effect zero. Nothing is selected, "
            "and the prior's parameters are poorly determined."
        )
    return lines


def _costly_parts(fit: FitInference, level: float) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Each needs programs of its own, which compile side by side."""
    jobs = [lambda: _prior_table(fit, level), lambda: _status(fit), lambda: misfit_lines(fit), fit.columns]
    prior, status, misfit, _ = in_parallel(lambda job: job(), jobs)
    return prior, status, misfit


def summarize(fit: FitInference, level: float) -> Summary:
    layout, p = fit.layout, len(fit.constant)
    size = f"{p} means" if layout.n is None else f"n = {layout.n:.0f}, p = {p}"
    counts: Counter = Counter()
    for part in fit.parts:
        counts[part.method, part.reason] += int(np.sum(part.places >= 0))
    lines = [f"Method: {method}{f' for {n}' * layout.batched}, because {why}." for (method, why), n in counts.items()]
    if layout.batched:
        size += f", {layout.count} problems"
        lines.append(f"{np.sum(fit.converged)} converged; {np.sum(~fit.has_signal)} show no evidence of signal.")
        tables, misfit = {"Estimates over the problems": _batch_table(fit)}, misfit_lines(fit)
    else:
        prior, status, misfit = _costly_parts(fit, level)
        lines += status
        tables = {"Prior": prior}
        if fit.has_signal:
            strongest = np.lexsort((-np.abs(fit.coef), fit.lfsr.round(6)))[:_STRONGEST]
            tables["Strongest effects"] = coefficient_table(fit).iloc[strongest][list(fit.columns())]
        if np.size(fit.covariate_coef):
            tables["Covariates"] = covariate_table(fit)
    if fit.constant.any():
        first = (fit.names or range(p))[np.argmax(fit.constant)]
        lines.append(
            f"{fit.constant.sum()} columns (the first is {first!r}) {fit.LEFT_OUT[1]}: their coefficients are 0."
        )
    tables = {name: table for name, table in tables.items() if len(table)}
    return Summary(f"Empirical Bayes fit: {fit.prior.name} prior, {size}", lines + misfit + fit.notes, tables)
