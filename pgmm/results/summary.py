"""A fit as text and as HTML."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from html import escape
from textwrap import fill

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.results.expressions import read_expression
from pgmm.results.facts import Facts, Support
from pgmm.results.names import split, without_coding
from pgmm.results.sections import MEAN, VARIANCES, sections
from pgmm.results.table import WIDTH, pvalue, without_mathematics

_WITH_INTERVALS = 3  # effects up to which a matrix of correlations has room for intervals
_LONGEST = 9  # characters in the name of a column of a larger one


@dataclass(frozen=True)
class Page:
    """Labelled ``lines``, then tables of text under their titles, then ``messages``."""

    title: str
    lines: dict[str, str]
    tables: dict[str, pd.DataFrame]
    messages: tuple[str, ...]

    def text(self) -> str:
        width = max(map(len, self.lines)) + 2
        wrap = partial(fill, width=WIDTH, subsequent_indent=" " * width, break_long_words=False)
        lines = [wrap(f"{label:<{width}}{value}") for label, value in self.lines.items()]
        tables = [f"{title}\n{_aligned(table)}" for title, table in self.tables.items()]
        notes = "\n".join(fill(message, WIDTH) for message in self.messages)
        return "\n\n".join(filter(None, ["\n".join([self.title, *lines]), *tables, notes]))

    def html(self) -> str:
        lines = pd.Series(self.lines).to_frame()
        with pd.option_context("display.max_colwidth", None):
            parts = [f"<h4>{escape(self.title)}</h4>", lines.to_html(header=False, border=0)]
            for title, table in self.tables.items():
                parts += [f"<h5>{escape(title)}</h5>", table.rename_axis(None).to_html(border=0)]
        parts += [f"<p>{escape(message)}</p>" for message in self.messages]
        return without_mathematics("".join(parts))


def _aligned(table: pd.DataFrame) -> str:
    rows = [["", *table.columns], *table.itertuples()]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )


def parameter_tables(
    facts: Facts, estimates: xr.Dataset, smooths: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """The parameters by section, and then each matrix of correlations."""
    summary, tables = sections(facts).join(facts.summary(facts.wald)), {}
    variables = summary.index.map(lambda name: split(name)[0])
    matrices = [
        x for x in variables[summary["role"] == "random"].unique() if _is_correlation(estimates[x])
    ]
    for section, part in summary[~variables.isin(matrices)].groupby("section", sort=False):
        tables[_title(facts, str(section))] = _section(facts, part)
    if len(smooths):  # which follow the mean's other terms
        first, *others = tables.items()
        tables = dict([first, ("Smooths", smooth_text(smooths)), *others])
    for name in matrices:
        tables[f"Correlations ({name})"] = _correlations(summary, estimates[name])
    return tables


def _title(facts: Facts, section: str) -> str:
    """With the scale of the section's coefficients."""
    if section == MEAN:
        return "Fixed effects of the mean" if "Formula" in facts.heading else "Fixed effects"
    if section == VARIANCES:
        return "Variances" + " (as standard deviations)" * ("Formula" in facts.heading)
    if section == "Zero part" and "Zero" in facts.heading:
        return "Zero part (log odds of a zero)"
    own = facts.ratios.get("beta_dispersion", ("", None))[0].removeprefix("ratio of ")
    return f"Dispersion (log of {own})" if section == "Dispersion" and own else section


def _section(facts: Facts, part: pd.DataFrame) -> pd.DataFrame:
    """One that is no ordinary estimate says so beside its value."""
    titles = {"estimate": "estimate", "se": "se", "lower": "95% from", "upper": "to"}
    cells = {title: numbers(part[key]) for key, title in titles.items()}
    if (part["role"] == "fixed").any():
        if np.isfinite(part["df"]).any():
            cells |= {"df": _decimals(part["df"], 1), "t": _decimals(part["z"], 2)}
        else:
            cells["z"] = _decimals(part["z"], 2)
        cells["p"] = list(map(pvalue, part["p"]))
    if "Formula" in facts.heading and (is_sd := part.index.str.match("sd_|sigma$")).any():
        cells["variance"] = numbers(part["estimate"].where(is_sd) ** 2)
    if part["se"].isna().any():
        cells[""] = [_remark(facts, name) for name in part.index]
    return pd.DataFrame(cells, list(part["label"]))


def _is_correlation(values: xr.DataArray) -> bool:
    is_square = values.ndim == 2 and values.shape[0] == values.shape[1] > 1
    return (
        is_square
        and np.allclose(np.nan_to_num(np.diag(values), nan=1), 1)
        and np.allclose(values, values.T.values, equal_nan=True)
    )


def _correlations(summary: pd.DataFrame, matrix: xr.DataArray) -> pd.DataFrame:
    """The lower triangle. A small one has 95% intervals, and a large one numbers its columns."""
    size, (firsts, seconds) = len(matrix), (matrix[dim].values for dim in matrix.dims)
    cells = np.full((size, size), "", object)
    for i, j in zip(*np.triu_indices(size, 1), strict=True):
        value, name = matrix.values[i, j], f"{matrix.name}[{firsts[i]}, {seconds[j]}]"
        cells[j, i] = "not identified" if np.isnan(value) else f"{value:z.3f}"
        if size <= _WITH_INTERVALS and name in summary.index and summary.at[name, "se"] > 0:
            cells[j, i] += " ({:z.2f} to {:z.2f})".format(*summary.loc[name, ["lower", "upper"]])
    rows = columns = [without_coding(str(label)) for label in firsts]
    if size > _WITH_INTERVALS and max(map(len, rows)) > _LONGEST:
        columns = [f"({i + 1})" for i in range(size)]
        rows = [f"{number} {label}" for number, label in zip(columns, rows, strict=True)]
    table = pd.DataFrame(cells, rows, columns)
    return table.iloc[int(rows is columns) :, :-1]


def term_table(tests: pd.DataFrame) -> pd.DataFrame:
    """The table of `Fit.anova` as text."""
    cells = {"df": _decimals(tests["df"], 0), "den_df": _decimals(tests["den_df"], 1)}
    cells |= {"F": _decimals(tests["F"], 2), "p": list(map(pvalue, tests["p"]))}
    return pd.DataFrame(cells, tests.index.map(without_coding))


def smooth_text(smooths: pd.DataFrame) -> pd.DataFrame:
    """The table of `Fit.smooths` as text."""
    cells = {"edf": _decimals(smooths["edf"], 2), "of": _decimals(smooths["max_edf"], 0)}
    cells |= {key: _decimals(smooths[key], 2) for key in ("statistic", "df")}
    return pd.DataFrame(cells | {"p": list(map(pvalue, smooths["p"]))}, smooths.index)


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """A table of means or contrasts as text, with one label for each row."""
    own: dict[str, Callable[..., list[str]]] = {
        "df": partial(_decimals, places=1),
        "p": lambda p: list(map(pvalue, p)),
        "letters": list,
    }
    cells = {str(key): own.get(str(key), numbers)(column) for key, column in table.items()}
    labels = table.index.to_frame(index=False).map(
        lambda x: f"{x:g}" if isinstance(x, float) else str(x)
    )
    return pd.DataFrame(cells, [", ".join(row) for row in labels.to_numpy()])


def table_text(title: str, table: pd.DataFrame) -> str:
    """The same under its title and its caption."""
    return f"{title}\n{fill(table.attrs['caption'], WIDTH)}\n{_aligned(as_text(table))}"


def term_text(tests: pd.DataFrame) -> str:
    return f"Terms (type III)\n{_aligned(term_table(tests))}"


def _decimals(values: pd.Series, places: int) -> list[str]:
    def one(x: float) -> str:
        if np.isnan(x):
            return ""
        return f"{x:.{places}f}" if abs(x) < 1e6 else f"{x:.2g}"

    return [one(x) for x in values]


def _remark(facts: Facts, name: str) -> str:
    row = facts.table.loc[name]
    if not np.isnan(row["se"]):
        return ""
    if np.isnan(row["estimate"]):
        return "not identified"
    if np.isinf(row["estimate"]):
        return "no finite estimate"
    at_end = np.isclose(row["estimate"], [row["floor"], row["ceiling"]]).any()
    return "on the boundary" if at_end else "not determined"


def numbers(values: pd.Series) -> list[str]:
    """With four decimals, unless that hides the digits or makes a long row of them."""

    def one(x: float) -> str:
        if np.isnan(x):
            return ""
        return f"{x:.4f}" if 1e-3 <= abs(x) < 1e7 else f"{x:.4g}"

    return [one(x) for x in values]


def estimator(facts: Facts, has_likelihood: bool) -> str:
    """Where the estimates come from."""
    if facts.reml:
        return (
            f"restricted maximum likelihood (restricted log likelihood {facts.log_restricted:.3f})"
        )
    return "maximum likelihood" if has_likelihood else "quasi-likelihood"


def sizes(facts: Facts) -> dict[str, str]:
    """The lines on the rows, the groups and the intraclass correlation."""

    def group(name: str, levels: int, fewest: int, most: int) -> str:
        if not most:
            return f"{name}: {levels:,} levels"
        each = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
        return f"{name}: {levels:,} levels of {each} {'row' if most == 1 else 'rows'}"

    groups = "; ".join(group(name, *counts) for name, counts in facts.clusters.items())
    lines = {"Rows": f"{facts.rows:,.12g}", "Groups": groups or "none"}
    if facts.icc:
        lines["ICC"] = "; ".join(_share(facts, name) for name in facts.icc)
    return lines


def _share(facts: Facts, name: str) -> str:
    """An intraclass correlation, with its 95% Wald interval if it has one."""
    text = f"{name}: {facts.icc[name]:.3f}"
    if expression := facts.icc_expressions.get(f"icc[{name}]"):
        function = read_expression(expression, facts.table, {}, Support(0, 1))
        if (found := function.wald(facts, facts.wald, 0.95))["se"] > 0:
            return f"{text} ({found['lower']:.3f} to {found['upper']:.3f})"
    return text
