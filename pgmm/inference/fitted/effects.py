"""The effects of a fit as a table."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from pgmm.inference.errors.errors import Errors
from pgmm.inference.fitted.intervals import Interval, Kind, of_effects
from pgmm.inference.maximum.solution import Solution
from pgmm.results.facts import Facts
from pgmm.results.wald import t_quantile


def equally_good_steps(solution: Solution) -> list[tuple[np.ndarray, str]]:
    """Steps in ``theta`` to parameters that fit as well, each with the kind of its limit."""
    return [
        (step, limit.kind)
        for limit in solution.limits
        if limit.kind not in ("singular", "edge", "exact")
        for step in (limit.null_space if limit.null_space.size else [limit.direction])
    ]


@np.errstate(invalid="ignore")
def has_moved(here: np.ndarray, there: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """Whether values differ by more than is negligible beside their ``scale``."""
    return ~(np.abs(there - here) <= 1e-2 * scale + 1e-5)


def undetermined(
    solution: Solution, function: Callable[[np.ndarray], np.ndarray], scale: np.ndarray
) -> np.ndarray:
    """Where a function of ``theta`` differs between parameters that fit equally well."""
    moved = np.zeros(scale.shape, bool)
    if steps := equally_good_steps(solution):
        here = function(solution.theta)
        for step, _ in steps:
            moved |= has_moved(here, function(solution.theta + step), scale)
    return moved


def effect_table(
    solution: Solution, errors: Errors, facts: Facts, interval: Kind, prob: float
) -> pd.DataFrame:
    """The table of `Fit.effects`, with the ``df`` from which a saved fit makes other intervals."""
    structure = solution.structure
    spread = facts.table["estimate"][facts.table["role"] == "random"]
    if usable := solution.is_usable and spread.notna().all():
        intervals = of_effects(solution, interval, prob, errors=errors)
    else:
        intervals = [
            Interval(*np.full((3, *x.shape), np.nan)) for x in structure.user_effects.values()
        ]
    parts, sizes = [], facts.groups
    for (name, x), found in zip(structure.user_effects.items(), intervals, strict=True):

        def mean(theta: np.ndarray, name: str = name) -> np.ndarray:
            conditional = solution.integral.conditional(theta)
            return conditional.moments(structure, structure.user_effects[name], theta)[0]

        columns = {key: getattr(found, key).ravel() for key in ("mean", "sd", "lower", "upper")}
        columns["df"] = np.broadcast_to(found.df, found.sd.shape).ravel()
        part = pd.DataFrame(columns, _index(solution, name, x.shape or (1,), sizes[name][0]))
        if usable:
            part[undetermined(solution, mean, found.sd).ravel()] = np.nan
        parts.append(part)
    table = pd.concat(parts) if parts else _no_effects()
    table.attrs = {"interval": interval, "prob": prob}
    return table


def _no_effects() -> pd.DataFrame:
    index = pd.MultiIndex.from_arrays([[], []], names=["effect", "label"])
    return pd.DataFrame(index=index, columns=["mean", "sd", "lower", "upper", "df"], dtype=float)


def with_probability(saved: pd.DataFrame, prob: float) -> pd.DataFrame:
    """A table of propagated intervals, for another ``prob``."""
    half = t_quantile(prob, saved.get("df", np.inf)) * saved["sd"]
    table = saved.assign(lower=saved["mean"] - half, upper=saved["mean"] + half)
    table.attrs = saved.attrs | {"prob": prob}
    return table


def _index(solution: Solution, name: str, shape: tuple[int, ...], levels: int) -> pd.MultiIndex:
    """The effect, such as ``u[slope]``, and the group's label, for each element in order."""
    labels = solution.structure.labels
    coords = [labels.coords(d, n) for d, n in zip(labels.dims(name, shape), shape, strict=True)]
    axis = shape.index(levels) if levels in shape else 0
    places = list(np.indices(shape).reshape(len(shape), -1))
    groups, others = (
        coords.pop(axis)[places.pop(axis)],
        pd.MultiIndex.from_product([[name], *coords]),
    )
    names = [f"{name}[{', '.join(map(str, rest))}]" if rest else name for _, *rest in others]
    codes = np.ravel_multi_index([np.zeros(len(groups), int), *places], (1, *map(len, coords)))
    return pd.MultiIndex.from_arrays(
        [np.array(names, object)[codes], groups], names=["effect", "label"]
    )
