"""The terms ``s``, ``te`` and ``ti``, as mgcv defines them."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable
from scipy import sparse

from pgmm.precision import Penalties, StructuredNormal

from ..formula.columns import spell
from ..formula.parser import Literal
from ..formula.syntax import TermCall
from .contract import PenalisedTerm, Scope, TermDesign, TermRows, settings_of
from .curves import Curves, learn_curves
from .margins import MOST_FUNCTIONS, margins_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Smooth(PenalisedTerm):
    """A curve or a surface; or with a group, one for each cluster.

    Attributes
    ----------
    curves
        None for ``bs="re"``, whose one column is the product of its variables.
    penalties : (sd, column)
        The precision of a column's effects is the sum of ``penalties / sd^2``.
    by_level
        The code of the level of a factor ``by`` whose rows it serves.
    points, multiplier
        The fitted rows' variables, and what ``by`` multiplies the smooth by in each.
    """

    call: TermCall
    curves: Curves | None
    penalties: np.ndarray
    points: np.ndarray
    by_level: int | None = None
    multiplier: np.ndarray | None = None

    def design(self, rows: TermRows) -> TermDesign:
        return self.arrange(rows, *self.columns_at(_points(self.call, rows)))

    def columns_at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The unpenalised and the penalised columns, before ``by`` multiplies them."""
        if self.curves is None:
            return points[:, :0], points.prod(axis=1, keepdims=True)
        free, others = self.curves(points)
        return (free[:, :0], np.hstack([free, others])) if self.group else (free, others)

    def arrange(self, rows: TermRows, free: np.ndarray, others: np.ndarray) -> TermDesign:
        if (by := _multiplier(self.call, rows, self.by_level)) is not None:
            free, others = free * by[:, None], others * by[:, None]
        if not len(self.columns):
            return TermDesign(rows.cluster)
        return TermDesign(rows.cluster, others, free if free.shape[1] else None)


def learn_smooth(call: TermCall, rows: TermRows) -> list[tuple[PenalisedTerm, TermDesign]]:
    """A factor ``by`` gives each level a smooth of its own, or if ordered each but the first."""
    bs = dict(call.settings).get("bs")
    kind = bs.value if isinstance(bs, Literal) and call.function == "s" else None
    if kind == "re" and not call.group:
        raise ValueError(
            f"{call.label!r} needs a factor for its clusters. Write factor() round it."
        )
    if call.group and kind not in ("re", "fs"):
        raise ValueError(f"{call.label!r} has a group. Write s(x, group, bs='fs').")
    points = _points(call, rows)
    smooth = _random_effect(call, rows, points) if kind == "re" else _curve(call, rows, points)
    copies = _for_each_level(smooth, rows)
    if (size := len(copies) * len(smooth.columns)) > MOST_FUNCTIONS:
        raise ValueError(
            f"{call.label!r} has {size:,} basis functions, and the limit is {MOST_FUNCTIONS:,}. "
            "For a curve in each of many clusters, write s(x, group, bs='fs')."
        )
    columns = smooth.columns_at(points)
    return [(each, each.arrange(rows, *columns)) for each in copies]


def independent(scope: Scope) -> TensorVariable:
    return pm.Normal(scope.name, 0, scope.sd(), dims=scope.dims)


def by_column(scope: Scope) -> TensorVariable:
    """Each column has one of the sds."""
    return pm.Normal(scope.name, 0, scope.sd()[scope.constant("which_sd")], dims=scope.dims)


def by_margin(penalties: Penalties, scope: Scope) -> TensorVariable:
    """Each margin has a penalty, whose weight is one over the square of its sd."""
    sd = scope.sd()
    weights = [sd[j] ** -2 for j in range(penalties.count)]
    return StructuredNormal(scope.name, penalties, weights, dims=scope.dims)


def _curve(call: TermCall, rows: TermRows, points: np.ndarray) -> Smooth:
    by = None if call.by is None or rows.codings[call.by].levels is not None else call.by
    has_constant = bool(call.group) or (by is not None and np.ptp(rows.numbers(by, call)) > 0)
    curves = learn_curves(call, margins_of(call), points, rows.frequencies, not has_constant)
    count, penalties = len(curves.names), curves.penalties
    size = _size(_multiplier(call, rows, None) if by else None, rows)
    about = _about(call, rows, points) | {"curves": curves, "columns": range(penalties.shape[1])}
    if call.group:  # each polynomial has an sd of its own, and the other functions share one
        which = np.append(np.arange(count), np.full(penalties.shape[1], count))
        sizes = [*(_size(x, rows) for x in curves(points)[0].T), 1]
        return Smooth(
            **about | {"columns": [*curves.names, *map(str, about["columns"])]},
            penalty=by_column,
            penalties=1.0 * (which == np.arange(count + 1)[:, None]),
            constants={"which_sd": which},
            sd_labels=[*curves.names, "curve"],
            sd_scale=1 / (size * np.array(sizes)),
        )
    smooth = Smooth(
        **about,
        penalty=independent,
        penalties=penalties,
        unpenalised=curves.names,
        sd_scale=1 / size,
    )
    if len(penalties) == 1:
        return smooth
    labels = [x.label for x in call.variables]
    penalty = partial(by_margin, Penalties([sparse.diags_array(each) for each in penalties]))
    return replace(smooth, penalty=penalty, sd_labels=labels, holds_data=True)


def _random_effect(call: TermCall, rows: TermRows, points: np.ndarray) -> Smooth:
    settings_of(call, ("bs",))
    slope = ":".join(x.label for x in call.covariates)
    by = None if call.by is None or rows.codings[call.by].levels is not None else call.by
    column = points.prod(axis=1) * (1 if by is None else rows.numbers(by, call))
    return Smooth(
        **_about(call, rows, points),
        curves=None,
        columns=[slope] if slope else [],
        penalty=independent,
        penalties=np.ones((1, 1)),
        sd_scale=1 / _size(column, rows),
    )


def _about(call: TermCall, rows: TermRows, points: np.ndarray) -> dict[str, Any]:
    labels = [x.label for x in (*call.variables, *call.group)]
    label = f"{call.function}({', '.join(labels)})"
    name = _name(call.function, *labels)
    return {"label": label, "name": name, "call": call, "group": rows.group, "points": points}


def _for_each_level(smooth: Smooth, rows: TermRows) -> list[Smooth]:
    call = smooth.call
    if call.by is None:
        return [smooth]
    coding = rows.codings[call.by]
    parts: dict[int | None, tuple[str, str]] = {None: (coding.label, coding.label)}
    if coding.levels is not None:
        levels = list(enumerate(map(spell, coding.levels.tolist())))[coding.is_ordered :]
        parts = {code: (f"{coding.label}[{level}]", level) for code, level in levels}
    return [
        replace(
            smooth,
            label=f"{smooth.label}:{label}",
            name=_name(smooth.name, name),
            by_level=code,
            multiplier=_multiplier(call, rows, code),
        )
        for code, (label, name) in parts.items()
    ]


def _points(call: TermCall, rows: TermRows) -> np.ndarray:
    """(row, variable)."""
    for variable in call.variables:
        if rows.codings[variable].levels is not None:
            raise ValueError(
                f"In {call.label!r}, {variable.label!r} is a factor. Write by={variable.label} for "
                "a smooth in each of its levels, or bs='fs' or 're' if they are clusters."
            )
    if rows.cluster is not None and not call.variables:
        return np.zeros((len(rows.cluster), 0))
    if not call.variables:
        raise ValueError(f"{call.label!r} needs a variable, as in s(x).")
    return np.column_stack([rows.numbers(x, call) for x in call.variables])


def _multiplier(call: TermCall, rows: TermRows, level: int | None) -> np.ndarray | None:
    if call.by is None:
        return None
    return rows.numbers(call.by, call) if level is None else rows.values[call.by] == level


def _size(column: np.ndarray | None, rows: TermRows) -> float:
    """Its root mean square."""
    if column is None:
        return 1.0
    return float(np.sqrt(np.average(column**2, weights=rows.frequencies))) or 1.0


def _name(*parts: str) -> str:
    """One that `Fit.derived` can read, such as ``s_log_dose``."""
    return re.sub(r"\W+", "_", " ".join(parts)).strip("_")
