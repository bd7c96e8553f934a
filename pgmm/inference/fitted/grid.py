"""The balanced grid of a formula's variables, over which marginal means are taken."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pgmm.models import Formula
from pgmm.structure.pymc.roles import quote

MAX_CELLS = 100_000_000  # rows of the grid times coefficients

type Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Grid:
    """``rows`` holds each combination of the variables. Those of one cell are consecutive.

    A cell is one combination of the variables ``by`` and ``terms``, and the last varies fastest.
    """

    formula: Any
    by: list[pd.Index]
    terms: list[pd.Index]
    rows: pd.DataFrame

    @property
    def cell_count(self) -> int:
        return math.prod(map(len, [*self.by, *self.terms]))


def make_grid(
    formula: Formula | None, terms: Names, by: Names, at: Mapping[str, Any] | None
) -> Grid:
    """Each factor has all its levels and each number its mean, unless ``at`` says otherwise."""
    if formula is None:
        raise ValueError(
            "Marginal means need the terms of a formula. For a model written by hand, use "
            "predict() on the rows that you want, and test() for their differences."
        )
    typical = formula.variables
    chosen, within = _names("terms", terms, typical), _names("by", by, typical)
    if not chosen:
        raise ValueError(f"Name a variable to take the means of: one of {quote(list(typical))}.")
    if both := set(chosen) & set(within):
        raise ValueError(f"{both.pop()!r} is both a term and in by=. Give it once.")
    if not isinstance(at or {}, Mapping):
        raise ValueError(
            f"at must map variables to values, as {{'age': [30, 60]}} does, not {at!r}."
        )
    _names("at", list(at or ()), typical, split=False)
    axes = {name: _values(name, x, (at or {}).get(name)) for name, x in typical.items()}
    order = [*within, *chosen, *(name for name in axes if name not in (*within, *chosen))]
    count = math.prod(map(len, axes.values()))
    if count * sum(len(part.names) for part in formula.fixed.values()) > MAX_CELLS:
        raise ValueError(
            f"The grid of all levels would have {count:,} rows, which is too many. Hold some "
            "factors at chosen levels with at=."
        )
    rows = pd.MultiIndex.from_product([axes[name] for name in order]).to_frame(index=False)
    return Grid(formula, [axes[name] for name in within], [axes[name] for name in chosen], rows)


def _names(argument: str, given: Names, known: Mapping[str, Any], split: bool = True) -> list[str]:
    """``"a:b"`` and ``"a * b"`` stand for both variables, and ``"factor(a)"`` for its column."""
    names = []
    for text in [given] if isinstance(given, str) else given or ():
        is_whole = text in known or not (split and isinstance(text, str))
        for part in [text] if is_whole else map(str.strip, re.split(r"[:*]", text)):
            wrapped = re.fullmatch(r"[\w.]+\((.*)\)", part) if not is_whole else None
            name = wrapped[1] if wrapped and part not in known else part
            if name not in known:
                raise ValueError(
                    f"{argument} names {part!r}, which is no variable of the formula's terms. They "
                    f"have {quote(list(known)) or 'none'}."
                )
            names.append(name)
    return list(dict.fromkeys(names))


def _values(name: str, typical: pd.Index | float, given: Any) -> pd.Index:
    if given is None:
        return pd.Index(typical if isinstance(typical, pd.Index) else [typical], name=name)
    values = pd.Index(given if np.ndim(given) else [given], name=name).unique()
    if isinstance(typical, pd.Index):
        if values.empty or not values.isin(typical).all():
            raise ValueError(f"at[{name!r}] must be among {typical.tolist()}, not {given!r}.")
    elif values.empty or not all(isinstance(x, Real) and math.isfinite(x) for x in values):
        raise ValueError(f"at[{name!r}] must be finite numbers, not {given!r}.")
    return values
