"""The estimates one by one, with their roles and their ranges."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import pandas as pd

from pgmm.inference.errors.errors import Errors
from pgmm.inference.estimation import Estimation
from pgmm.inference.maximum.estimands import Estimands
from pgmm.results.facts import Estimates
from pgmm.results.wald import Wald
from pgmm.structure.structure import Structure
from pgmm.structure.supports import supports
from pgmm.structure.tracing.arrays import evaluate

MAX_DERIVED = 100  # elements of a Deterministic that is listed; more is a value for each row


class Element(NamedTuple):
    """``position`` is its place along `Estimands`."""

    role: str
    floor: float
    ceiling: float
    position: int


def estimates_of(estimation: Estimation) -> Estimates:
    solution, errors = estimation.solution, estimation.errors
    columns, names = _columns(solution.structure)
    positions = columns["position"]
    found = {"estimate": solution.verdict.values[positions], "se": errors.se[positions]}
    return Estimates(
        index=names,
        columns={"role": columns["role"]} | found | columns,
        wald=listed(errors, positions),
        errors=errors.name,
        rule=(estimation.ddf, estimation.options.robust),
        options=astuple(estimation.options),
        is_linear=estimation.is_linear,
        reml=estimation.reml,
        log_restricted=estimation.log_restricted if estimation.reml else np.nan,
    )


def listed(errors: Errors, positions: np.ndarray) -> Wald:
    """The errors of some of the `Estimands`."""
    wald, se = errors.of(errors.jacobian[positions]), errors.se[positions]
    wald.covariance[np.isnan(se)] = wald.covariance[:, np.isnan(se)] = np.nan
    np.fill_diagonal(wald.covariance, se**2)  # to the last digit
    return wald


def elements(structure: Structure) -> pd.DataFrame:
    """A row for each `Element`, without constants and the mirror images in symmetric matrices."""
    return pd.DataFrame(*_columns(structure))


def _columns(structure: Structure) -> tuple[dict[str, np.ndarray], pd.Index]:
    natural, rows = Estimands(structure), []
    for name, x in structure.estimands.items():
        at, first = structure.parameters.slices.get(name), natural.vector.slices[name].start
        if at is not None and structure.is_untransformed[at].all():
            roles = np.where(structure.is_covariance[at], "random", "fixed").tolist()
            rows += [Element(role, -np.inf, np.inf, first + i) for i, role in enumerate(roles)]
        elif (at is not None or x.size <= MAX_DERIVED) and not _is_listed_factor(structure, name):
            rows += _of_function(structure, name, first)
    names = pd.Index([natural.name(row.position) for row in rows], name="parameter")
    kinds = zip(Element._fields, (str, float, float, int), strict=True)
    return {key: np.array([getattr(row, key) for row in rows], kind) for key, kind in kinds}, names


def _of_function(structure: Structure, name: str, first: int) -> Iterator[Element]:
    """Those of a transformed parameter or a Deterministic, by the coordinates that move each."""
    x, raw = structure.estimands[name], structure.inputs.basis @ structure.generic_theta
    values = evaluate(x, np.vstack([raw, raw + np.diag(0.1 + 0.1 * np.abs(raw))]))
    is_kept = np.ones(x.shape, bool)
    if _is_square(x.shape) and np.allclose(values, values.swapaxes(1, 2)):
        is_kept = np.triu(is_kept)
    here, *moved = values.reshape(len(values), -1)
    moves, (floors, ceilings) = ~np.isclose(moved, here, rtol=1e-10, atol=0), supports(x, len(raw))
    for i in np.flatnonzero(is_kept.ravel() & moves.any(axis=0)):
        own, is_unbounded = moves[:, i], np.isinf(floors[i]) and np.isinf(ceilings[i])
        if structure.is_covariance[own].any():
            role = "random"
        else:
            role = "fixed" if is_unbounded and structure.is_untransformed[own].all() else "other"
        yield Element(role, floors[i], ceilings[i], first + int(i))


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] == shape[1]


def _is_listed_factor(structure: Structure, name: str) -> bool:
    """Whether a parameter is a factor of a matrix that the model lists, such as correlations."""
    shape, theta = structure.estimands[name].shape, structure.generic_theta
    if name not in structure.parameters.shapes or not _is_square(shape):
        return False
    factor = structure.evaluate(structure.estimands[name], theta)
    others = (x for key, x in structure.estimands.items() if key != name and x.shape == shape)
    return any(np.allclose(structure.evaluate(x, theta), factor @ factor.T) for x in others)
