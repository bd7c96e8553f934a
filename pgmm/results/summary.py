"""A fit as text and as HTML."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from html import escape
from textwrap import fill

import numpy as np
import pandas as pd

from pgmm.results.facts import Facts

_TITLES = {"random": "Random effects", "other": "Other parameters", "fixed": "Fixed effects"}
_WIDTH = 100


@dataclass(frozen=True)
class Page:
    """Labelled ``lines``, then tables of text under their titles, then ``messages``."""

    title: str
    lines: dict[str, str]
    tables: dict[str, pd.DataFrame]
    messages: tuple[str, ...]

    def text(self) -> str:
        width = max(map(len, self.lines)) + 2
        wrap = partial(fill, width=_WIDTH, subsequent_indent=" " * width, break_long_words=False)
        lines = [wrap(f"{label:<{width}}{value}") for label, value in self.lines.items()]
        tables = [f"{title}\n{_aligned(table)}" for title, table in self.tables.items()]
        notes = "\n".join(fill(message, _WIDTH) for message in self.messages)
        return "\n\n".join(filter(None, ["\n".join([self.title, *lines]), *tables, notes]))

    def html(self) -> str:
        lines = pd.Series(self.lines).to_frame()
        with pd.option_context("display.max_colwidth", None):
            parts = [f"<h4>{escape(self.title)}</h4>", lines.to_html(header=False, border=0)]
            for title, table in self.tables.items():
                parts += [f"<h5>{escape(title)}</h5>", table.rename_axis(None).to_html(border=0)]
        parts += [f"<p>{escape(message)}</p>" for message in self.messages]
        # These classes keep a notebook from reading a label's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _aligned(table: pd.DataFrame) -> str:
    rows = [["", *table.columns], *table.itertuples()]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )


def parameter_tables(facts: Facts) -> dict[str, pd.DataFrame]:
    """The parameters by role. One that is no ordinary estimate says so beside its value."""
    summary, tables = facts.summary(facts.wald), {}
    for role, title in _TITLES.items():
        part = summary[summary["role"] == role]
        cells = {"estimate": _numbers(part["estimate"]), "se": _numbers(part["se"])}
        if role == "fixed":
            cells |= {"95% from": _numbers(part["lower"]), "to": _numbers(part["upper"])}
            if np.isfinite(part["df"]).any():
                cells |= {"df": _decimals(part["df"], 1), "t": _decimals(part["z"], 2)}
            else:
                cells["z"] = _decimals(part["z"], 2)
            cells["p"] = list(map(pvalue, part["p"]))
        if part["se"].isna().any():
            cells[""] = [_remark(facts, name) for name in part.index]
        if len(part):
            tables[title] = pd.DataFrame(cells, part.index)
    return tables


def term_table(tests: pd.DataFrame) -> pd.DataFrame:
    """The table of `Fit.anova` as text."""
    cells = {"df": _decimals(tests["df"], 0), "den_df": _decimals(tests["den_df"], 1)}
    cells |= {"F": _decimals(tests["F"], 2), "p": list(map(pvalue, tests["p"]))}
    return pd.DataFrame(cells, tests.index)


def smooth_text(smooths: pd.DataFrame) -> pd.DataFrame:
    """The table of `Fit.smooths` as text."""
    cells = {"edf": _decimals(smooths["edf"], 2), "of": _decimals(smooths["max_edf"], 0)}
    cells |= {key: _decimals(smooths[key], 2) for key in ("statistic", "df")}
    return pd.DataFrame(cells | {"p": list(map(pvalue, smooths["p"]))}, smooths.index)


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


def _numbers(values: pd.Series) -> list[str]:
    """With four decimals, unless that hides the digits or makes a long row of them."""

    def one(x: float) -> str:
        if np.isnan(x):
            return ""
        return f"{x:.4f}" if 1e-3 <= abs(x) < 1e7 else f"{x:.4g}"

    return [one(x) for x in values]


def pvalue(p: float) -> str:
    if np.isnan(p):
        return ""
    return "<2e-16" if p < 2e-16 else f"{p:.1e}" if p < 1e-4 else f"{p:.4f}"


def estimator(facts: Facts) -> str:
    """Where the estimates come from."""
    if facts.reml:
        return (
            f"restricted maximum likelihood (restricted log likelihood {facts.log_restricted:.3f})"
        )
    return "unrestricted"


def sizes(facts: Facts) -> dict[str, str]:
    """The lines on the rows, the groups and the intraclass correlation."""

    def group(name: str, levels: int, fewest: int, most: int) -> str:
        if not most:
            return f"{name}: {levels:,} levels"
        each = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
        return f"{name}: {levels:,} levels of {each} {'row' if most == 1 else 'rows'}"

    groups = "; ".join(group(name, *counts) for name, counts in facts.groups.items())
    lines = {"Rows": f"{facts.rows:,.12g}", "Groups": groups}
    if facts.icc:
        lines["ICC"] = "; ".join(f"{name}: {value:.3f}" for name, value in facts.icc.items())
    return lines
