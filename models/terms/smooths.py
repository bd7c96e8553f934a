"""The terms ``s``, ``te`` and ``ti``, as mgcv defines them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable
from scipy import sparse

import pgmm.precision  # whose distribution imports Numba on first use
from pgmm.precision import Penalties

from ..formula.columns import spell
from ..formula.parser import Literal
from ..formula.syntax import TermCall
from .contract import PenalisedTerm, Scope, TermDesign, TermRows, settings_of
from .curves import Columns, learn_curves
from .margins import MOST_FUNCTIONS, margins_of

MOST_CELLS = 500_000_000  # rows times basis functions of one call, which take 4 GB


@dataclass(frozen=True, eq=False, kw_only=True)
class Smooth(PenalisedTerm):
    """A curve or a surface; or with a group, one for each cluster.

    Attributes
    ----------
    columns_at
        From points (row, variable) to the unpenalised and the penalised columns, without ``by``.
    penalties : (sd, column)
        The precision of a column's effects is the sum of ``penalties / sd^2``.
    by_level
        The code of the level of a factor ``by`` whose rows it serves.
    points, multiplier
        The fitted rows' variables, and what ``by`` multiplies the smooth by in each.
    """

    call: TermCall
    columns_at: Callable[[np.ndarray], Columns]
    penalties: np.ndarray
    points: np.ndarray
    by_level: int | None = None
    multiplier: np.ndarray | None = None

    def design(self, rows: TermRows) -> TermDesign:
        return self.arrange(rows, *self.columns_at(_points(self.call, rows)))

    def of_rows(self, is_kept: np.ndarray) -> Self:
        multiplier = None if self.multiplier is None else self.multiplier[is_kept]
        return replace(self, points=self.points[is_kept], multiplier=multiplier)

    def arrange(self, rows: TermRows, free: np.ndarray, others: np.ndarray) -> TermDesign:
        if (by := _multiplier(self.call, rows, self.by_level)) is not None:
            free, others = free * by[:, None], others * by[:, None]
        if not len(self.columns):
            return TermDesign(rows.cluster)
        return TermDesign(rows.cluster, others, free if free.shape[1] else None)


def learn_smooth(call: TermCall, rows: TermRows) -> list[tuple[PenalisedTerm, TermDesign]]:
    bs = dict(call.settings).get("bs")
    kind = bs.value if isinstance(bs, Literal) and call.function == "s" else None
    if kind == "re" and not call.group:
        raise ValueError(f"{call.label!r} needs a factor for its clusters, as in factor(g).")
    if call.group and kind not in ("re", "fs"):
        raise ValueError(f"{call.label!r} has a group. Write s(x, group, bs='fs').")
    learn = _random_effect if kind == "re" else _cluster_curves if kind == "fs" else _curve
    smooth, columns = learn(call, rows, _points(call, rows))
    terms: list[tuple[PenalisedTerm, TermDesign]] = []
    for code, (label, name) in _copies(call, rows).items():
        copy = replace(smooth, label=smooth.label + label, name=_name(smooth.name, name))
        copy = replace(copy, by_level=code, multiplier=_multiplier(call, rows, code))
        terms.append((copy, copy.arrange(rows, *columns)))
    return terms


def independent(scope: Scope) -> TensorVariable:
    return pm.Normal(scope.name, 0, scope.sd(), dims=scope.dims)


def by_column(scope: Scope) -> TensorVariable:
    """Each column has one of the sds."""
    return pm.Normal(scope.name, 0, scope.sd()[scope.constant("which_sd")], dims=scope.dims)


def by_margin(penalties: Penalties, scope: Scope) -> TensorVariable:
    """Each margin has a penalty, whose weight is one over the square of its sd."""
    sd = scope.sd()
    weights = [sd[j] ** -2 for j in range(penalties.count)]
    return pgmm.precision.StructuredNormal(scope.name, penalties, weights, dims=scope.dims)


def _curve(call: TermCall, rows: TermRows, points: np.ndarray) -> tuple[Smooth, Columns]:
    """It sums to zero over the rows, unless it is the slope on a number that varies."""
    by, margins = _numeric_by(call, rows), margins_of(call)
    _check_size(call, rows, len(points), [margin.k for margin in margins])
    curves, columns = learn_curves(call, margins, points, rows.frequencies, not np.ptp(by))
    smooth = Smooth(
        **_about(call, rows, points),
        columns_at=curves,
        columns=range(curves.penalties.shape[1]),
        unpenalised=curves.names,
        penalty=independent,
        penalties=curves.penalties,
        sd_scale=1 / _size(by, rows),
    )
    if len(margins) > 1:
        penalty = partial(by_margin, Penalties(list(map(sparse.diags_array, curves.penalties))))
        labels = [x.label for x in call.variables]
        smooth = replace(smooth, penalty=penalty, sd_labels=labels, holds_data=True)
    return smooth, columns


def _cluster_curves(call: TermCall, rows: TermRows, points: np.ndarray) -> tuple[Smooth, Columns]:
    """``bs="fs"``. Each polynomial has an sd of its own, and the other functions share one."""
    margins = margins_of(call)
    _check_size(call, rows, len(points), [margins[0].k])
    curves, (free, others) = learn_curves(call, margins, points, rows.frequencies, False)
    count = len(curves.names)
    which = np.append(np.arange(count), np.full(others.shape[1], count))
    sizes = np.array([*(_size(column, rows) for column in free.T), 1])
    penalties = 1.0 * (which == np.arange(count + 1)[:, None])
    smooth = Smooth(
        **_about(call, rows, points),
        columns_at=replace(curves, names=[], penalties=penalties),
        columns=[*curves.names, *map(str, range(others.shape[1]))],
        penalty=by_column,
        penalties=penalties,
        constants={"which_sd": which},
        sd_labels=[*curves.names, "curve"],
        sd_scale=1 / (sizes * _size(_numeric_by(call, rows), rows)),
    )
    return smooth, (free[:, :0], np.hstack([free, others]))


def _random_effect(call: TermCall, rows: TermRows, points: np.ndarray) -> tuple[Smooth, Columns]:
    """``bs="re"``: an intercept for each cluster, or a slope on the product of the variables."""
    settings_of(call, ("bs",))
    _check_size(call, rows, len(points), [1])
    slope = ":".join(x.label for x in call.covariates)
    smooth = Smooth(
        **_about(call, rows, points),
        columns_at=_product,
        columns=[slope] if slope else [],
        penalty=independent,
        penalties=np.ones((1, 1)),
        sd_scale=1 / _size(points.prod(axis=1) * _numeric_by(call, rows), rows),
    )
    return smooth, _product(points)


def _product(points: np.ndarray) -> Columns:
    return points[:, :0], points.prod(axis=1, keepdims=True)


def _about(call: TermCall, rows: TermRows, points: np.ndarray) -> dict[str, Any]:
    labels = [x.label for x in (*call.variables, *call.group)]
    label = f"{call.function}({', '.join(labels)})"
    name = _name(call.function, *labels)
    return {"label": label, "name": name, "call": call, "group": rows.group, "points": points}


def _copies(call: TermCall, rows: TermRows) -> dict[int | None, tuple[str, str]]:
    """A factor ``by`` gives each level a smooth of its own, or if ordered each but the first.

    By the level's code, these are the ends of their labels and of their names.
    """
    if call.by is None:
        return {None: ("", "")}
    coding = rows.codings[call.by]
    if coding.levels is None:
        return {None: (f":{coding.label}", coding.label)}
    levels = list(enumerate(map(spell, coding.levels.tolist())))[coding.is_ordered :]
    return {code: (f":{coding.label}[{level}]", level) for code, level in levels}


def _check_size(call: TermCall, rows: TermRows, count: int, sizes: list[int]) -> None:
    size = len(_copies(call, rows)) * int(np.prod(sizes, dtype=float))
    if size > (most := min(MOST_FUNCTIONS, MOST_CELLS // count)):
        advice = ", or for many clusters write s(x, group, bs='fs')" if call.by else ""
        raise ValueError(
            f"{call.label!r} has {size:,} basis functions, and the limit for {count:,} rows is "
            f"{most:,}. Give a smaller k{advice}."
        )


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
    return np.array(rows.numbers(call.by, call) if level is None else rows.values[call.by] == level)


def _numeric_by(call: TermCall, rows: TermRows) -> np.ndarray | float:
    is_number = call.by is not None and rows.codings[call.by].levels is None
    return rows.numbers(call.by, call) if call.by and is_number else 1.0


def _size(column: np.ndarray | float, rows: TermRows) -> float:
    """Its root mean square."""
    weights = rows.frequencies if np.ndim(column) else None
    return float(np.sqrt(np.average(np.square(column), weights=weights))) or 1.0


def _name(*parts: str) -> str:
    """One that `Fit.derived` can read, such as ``s_log_dose``."""
    return re.sub(r"\W+", "_", " ".join(parts)).strip("_")
