"""A comparison in words and tables, for a terminal and for HTML."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from textwrap import fill
from typing import Protocol, runtime_checkable

import pandas as pd
import xarray as xr

HELD = {
    "conditional": "at the same parameters",
    "fit": "by maximum likelihood on the same data",
    "posterior": "by their posteriors under the same priors",
}
WIDTH = 100
# The summary's columns as they are printed, and their formats.
_ROWS = {
    "max_shift": ("largest shift of a parameter ({unit})", "z.2f"),
    "sd_ratio": ("worst ratio of a parameter's {unit}", "z.2f"),
    "effect_rms_shift": ("typical shift of an effect (sd)", "z.2f"),
    "effect_max_shift": ("largest shift of an effect (sd)", "z.2f"),
    "effect_sd_ratio": ("worst ratio of an effect's sd", "z.2f"),
    "log_marginal": ("log likelihood", ".3f"),
    "log_evidence": ("log evidence", ".3f"),
    "kind": ("which is only a bound", ""),
    "difference": ("less the reference's", "z.3f"),
    "error": ("its own error", "z.3f"),
    "mcse": ("its Monte Carlo error", "z.3f"),
    "likelihood_lost": ("exact log likelihood lost", "z.3f"),
    "seconds": ("seconds", ".3g"),
}
_OWN = ("log_marginal", "log_evidence", "kind", "error", "mcse", "seconds")  # need no reference
_KINDS = {"lower_bound": "yes"}
_OWN_CHECK = "Under the exact likelihood"  # a method's warning of what its verdict has measured
_MISSING = "-"


@runtime_checkable
class Compared(Protocol):
    """What is shown of a `pgmm.Comparison`."""

    @property
    def level(self) -> str: ...
    @property
    def trees(self) -> dict[str, xr.DataTree]: ...
    @property
    def notes(self) -> tuple[str, ...]: ...
    @property
    def tables(self) -> dict[str, xr.Dataset]: ...
    def summary(self) -> pd.DataFrame: ...
    def parameters(self) -> pd.DataFrame: ...
    def effects(self) -> pd.DataFrame: ...


def title(result: Compared) -> str:
    return f"Methods compared with {result.summary().index[0]} {HELD[result.level]}"


def numbers(result: Compared) -> pd.DataFrame:
    """The summary's numbers as text, with a column for each method that answered.

    A row in which no method differs, and the reference's distance from itself, are left out.
    """
    summary, unit = result.summary(), "se" if result.level == "fit" else "sd"
    reference, summary = summary.index[0], summary.loc[list(result.trees)]
    summary = summary.assign(kind=summary["kind"].map(_KINDS))
    rows = {}
    for name, (label, style) in _ROWS.items():
        column = summary.get(name, pd.Series(None, summary.index))
        column = column if name in _OWN else column.where(summary.index != reference)
        cells = [_cell(value, style) for value in column]
        nothing = {_MISSING, style and format(float("ratio" in name), style)}
        if not nothing.issuperset(cells):
            rows[label.format(unit=unit)] = cells
    return pd.DataFrame(rows, list(summary.index)).T


def verdicts(result: Compared) -> pd.DataFrame:
    """Whether each method will do, and why. A sound reference is not judged."""
    summary = result.summary()
    return summary.loc[summary["will_do"] != "", ["will_do", "verdict"]]


def _cell(value: float | str, style: str) -> str:
    if isinstance(value, str):
        return value or _MISSING
    return _MISSING if pd.isna(value) else format(value, style)


def remarks(result: Compared) -> list[str]:
    """The notes, and each message that its method's verdict does not already hold."""
    said = [
        f"{name}: {message}"
        for name, row in result.summary().iterrows()
        for message in row["messages"].splitlines()
        if message not in row["verdict"]
        and not (message.startswith(_OWN_CHECK) and row["verdict"].startswith("differs"))
    ]
    return [*result.notes, *said]


def overview(result: Compared) -> str:
    """The whole of ``print(result)``."""
    lines = [("", "Will it do?", "Why"), *verdicts(result).itertuples()]
    first, second = (max(len(line[j]) for line in lines) + 2 for j in range(2))
    blocks = [
        title(result),
        "\n".join(_wrap(f"{a:{first}}{b:{second}}{c}", first + second) for a, b, c in lines),
        numbers(result).to_string(line_width=WIDTH),
        "\n".join(_wrap(text, 2) for text in remarks(result)),
    ]
    return "\n\n".join(filter(None, blocks))


def _wrap(text: str, indent: int) -> str:
    return fill(text, WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)


def overview_html(result: Compared) -> str:
    """The same for a notebook. Its classes keep MathJax away from labels that hold a ``$``."""
    body = f"<p><b>{escape(title(result))}</b></p>{verdicts_html(result)}{table(numbers(result))}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}{bullets(remarks(result))}</div>'


def verdicts_html(result: Compared) -> str:
    def row(name: str, *cells: str, tag: str = "td") -> str:
        texts = (f'<{tag} style="text-align: left">{escape(x)}</{tag}>' for x in cells)
        return f"<tr><th>{escape(name)}</th>{''.join(texts)}</tr>"

    rows = result.summary()[["will_do", "verdict"]].itertuples()
    head = row("", "Will it do?", "Why", tag="th")
    return f"<table>{head}{''.join(row(*each) for each in rows)}</table>"


def table(frame: pd.DataFrame) -> str:
    """An HTML table in which every label is text."""
    return frame.to_html(border=0, escape=True, na_rep=_MISSING, float_format="{:z.4g}".format)


def bullets(texts: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(text)}</li>" for text in texts)
    return f"<ul>{items}</ul>" if items else ""
