"""A DataFrame that says what it holds."""

from __future__ import annotations

from html import escape
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

WIDTH = 100  # of printed text
_MOST_COLUMNS = 20


class Table(pd.DataFrame):
    """A DataFrame that prints its ``attrs["caption"]`` above it, and its p-values in few digits."""

    @property
    def _constructor(self) -> type[Table]:
        return Table

    def _shown(self) -> pd.DataFrame:
        plain = pd.DataFrame(self, copy=False)
        if list(plain.columns).count("p") == 1 and plain.columns.nlevels == 1:
            is_small = plain["p"].dtype.kind == "f" and plain["p"].between(0, 1e-4, "neither").any()
            return plain.assign(p=plain["p"].map(pvalue)) if is_small else plain
        return plain

    def __repr__(self) -> str:
        caption = fill(self.attrs.get("caption", ""), WIDTH, break_on_hyphens=False)
        with pd.option_context("display.width", WIDTH, "display.max_columns", _MOST_COLUMNS):
            return "\n".join(filter(None, [caption, repr(self._shown())]))

    def _repr_html_(self) -> str | None:
        if (body := self._shown()._repr_html_()) is None:
            return None
        return without_mathematics(f"<p>{escape(self.attrs.get('caption', ''))}</p>{body}")


def captioned(frame: pd.DataFrame, caption: str, **settings: Any) -> Table:
    """The frame as a `Table`, with its caption and its settings in ``attrs``."""
    table = Table(frame, copy=False)
    table.attrs = frame.attrs | settings | {"caption": caption}
    return table


def without_mathematics(html: str) -> str:
    """These classes keep a notebook from reading a label's dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def pvalue(p: float) -> str:
    if np.isnan(p):
        return ""
    return "<2e-16" if p < 2e-16 else f"{p:.1e}" if p < 1e-4 else f"{p:.4f}"


def listed(words: list[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def sentences(*clauses: str) -> str:
    return " ".join(f"{clause[0].upper()}{clause[1:]}." for clause in clauses if clause)


def intervals(prob: float, errors: str) -> str:
    return f"{100 * prob:g}% intervals ({errors})"
