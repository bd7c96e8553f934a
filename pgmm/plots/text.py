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
_WORDS = ["status", "verdict", "messages"]
_FORMATS = {"log_marginal": ".3f", "log_evidence": ".3f", "error": ".2g", "mcse": ".2g"}
_FORMATS |= {"difference": "z.3f", "likelihood_lost": "z.3f", "seconds": ".3g"}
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
    """The summary's numbers as text, with a column for each method that answered."""
    summary = result.summary().loc[list(result.trees)].drop(columns=_WORDS)
    cells = {
        name: [_cell(value, _FORMATS.get(str(name), "z.2f")) for value in column]
        for name, column in summary.items()
    }
    return pd.DataFrame(cells, list(summary.index)).T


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
    ]
    return [*result.notes, *said]


def overview(result: Compared) -> str:
    """The whole of ``print(result)``."""
    verdicts = result.summary()["verdict"]
    width = max(map(len, verdicts.index)) + 2
    blocks = [
        title(result),
        numbers(result).to_string(line_width=WIDTH),
        "\n".join(_wrap(f"{name:{width}}{text}", width) for name, text in verdicts.items()),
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
    rows = (
        f'<tr><th>{escape(str(name))}</th><td style="text-align: left">{escape(text)}</td></tr>'
        for name, text in result.summary()["verdict"].items()
    )
    return f"<table>{''.join(rows)}</table>"


def table(frame: pd.DataFrame) -> str:
    """An HTML table in which every label is text."""
    return frame.to_html(border=0, escape=True, na_rep=_MISSING, float_format="{:z.4g}".format)


def bullets(texts: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(text)}</li>" for text in texts)
    return f"<ul>{items}</ul>" if items else ""
