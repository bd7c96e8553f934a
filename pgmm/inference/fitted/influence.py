"""How much each cluster decides of the coefficients.

A cluster has a score ``s`` and a share ``P`` of the information. In units in which the information
is the identity, the estimates move by ``(1 - P)^-1 s`` when it is left out. That is one Newton
step, with the variances held.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice
from pgmm.differences import forward_jacobian
from pgmm.inference.errors.sandwich import leverages
from pgmm.inference.errors.small_sample import tested_axes
from pgmm.inference.estimation import Estimation
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.laplace import Laplace
from pgmm.models import Formula, formula_of
from pgmm.results.facts import Estimates
from pgmm.results.names import split
from pgmm.results.progress import track
from pgmm.results.table import Table, captioned
from pgmm.structure.errors import StructureError
from pgmm.structure.reading import bind
from pgmm.structure.structure import Structure

MAX_CELLS = 100_000_000  # clusters times the square of the number of coefficients
MAX_DELETED = 200_000_000  # levels that are left out in turn, times the rows
_WHOLE = 1 - 1e-4  # a leverage at which a cluster alone determines a contrast
_STEP = 1e-3  # in standard errors


class _Parts(NamedTuple):
    """Each cluster's score and its share of the information, along whitened ``axes``."""

    axes: np.ndarray
    scores: np.ndarray
    shares: np.ndarray
    labels: pd.Index


def influence(estimation: Estimation, estimates: Estimates, group: str | None, show: bool) -> Table:
    solution, structure = estimation.solution, estimation.solution.structure
    if not solution.method.has_likelihood:
        raise StructureError(f"{solution.method!r} has no likelihood. Fit with AGHQ() for this.")
    both = tested_axes(solution, estimation.reml)
    axes = both.in_theta(solution)[: len(both.coefficients)]
    # A tree's independent clusters are the branches at its root, and a map's are its islands.
    has_relatives = (formula := formula_of(structure.model)) is not None and formula.known
    if group is None and structure.clusters.count > 1 and not has_relatives:
        parts = _of_clusters(solution, axes)
    else:
        parts = _by_deletion(solution, axes, group, show)
    fixed = estimates.table[estimates.is_fixed]
    loadings = solution.verdict.jacobian[fixed["position"].to_numpy(int)] @ parts.axes.T
    names = [str(split(name)[1]) if name.startswith("beta[") else name for name in fixed.index]
    caption = (
        "The influence of each cluster on the coefficients. A leverage is its share of the "
        "information on one. dfbetas is how far it moves that estimate, in standard errors."
    )
    return captioned(_table(parts, loadings, names), caption)


def _table(parts: _Parts, loadings: np.ndarray, names: list[str]) -> pd.DataFrame:
    values, vectors = np.linalg.eigh(parts.shares)
    is_alone, along = values > _WHOLE, np.vecmat(parts.scores, vectors)
    moves = np.matvec(vectors, along * ~is_alone / (1 - values.clip(max=_WHOLE)))
    with np.errstate(invalid="ignore"):
        units = loadings.T / np.linalg.norm(loadings, axis=1)  # (axis, coefficient)
    cosines = (vectors.mT @ units) ** 2  # (cluster, its own axis, coefficient)
    is_lost = np.vecmat(1.0 * is_alone, cosines) > 1 - _WHOLE
    columns = {"cooks_distance": (moves**2).sum(axis=1) / max(len(parts.axes), 1)}
    columns["leverage"] = values.sum(axis=1)
    each = {
        "leverage": np.vecmat(values, cosines),
        "dfbetas": np.where(is_lost, np.nan, moves @ units),
    }
    for title, found in each.items():
        columns |= {f"{title}[{name}]": x for name, x in zip(names, found.T, strict=True)}
    return pd.DataFrame(columns, parts.labels)


def _of_clusters(solution: Solution, axes: np.ndarray) -> _Parts:
    """The likelihood is a product over independent clusters, so one pass gives them all."""
    dim, labels = solution.structure.cluster_labels
    _check_size(len(labels), axes)
    shares = leverages(solution.integral, solution.theta, axes)
    scores = solution.integral.scores(solution.theta) @ axes.T
    scores -= shares @ scores.sum(axis=0)  # which is not quite zero at restricted estimates
    return _Parts(axes, scores, shares, pd.Index(labels, name=dim, tupleize_cols=False))


def _by_deletion(solution: Solution, axes: np.ndarray, group: str | None, show: bool) -> _Parts:
    """What the score and the information lose with each level's rows, by Laplace's method."""
    structure, formula = solution.structure, formula_of(solution.structure.model)
    if formula is None or not (groups := _groups(structure, formula)):
        raise StructureError(
            "influence() needs independent clusters, or the groups of a formula's random terms. "
            "Fit again without the rows in question, and compare the fits by pgmm.table()."
        )
    if group is not None:
        check_choice("group", group, list(groups))
        groups = {group: groups[group]}
    levels = [(name, code) for name, (x, _) in groups.items() for code in np.unique(x[x >= 0])]
    _check_size(len(levels), axes)
    if len(levels) * structure.rows > MAX_DELETED:
        raise ValueError(
            f"Leaving out each of {len(levels):,} levels from {structure.rows:,} rows would take "
            "too long. Name a group with fewer levels in group=."
        )
    by_row = [structure.model[name] for name in formula.containers.values()]
    whole_score, whole = _expansion(solution, structure, axes)
    whitening, lost = np.linalg.inv(np.linalg.cholesky(whole)), []
    for name, code in track(levels, "Leaving out", show):
        data = structure.data | {x: structure.data[x][groups[name][0] != code] for x in by_row}
        score, information = _expansion(solution, _with_data(structure, data), axes)
        lost.append(
            (whitening @ (whole_score - score), whitening @ (whole - information) @ whitening.T)
        )
    scores, shares = map(np.array, zip(*lost, strict=True))
    labels = pd.MultiIndex.from_tuples(
        [(name, groups[name][1][code]) for name, code in levels], names=["group", "label"]
    )
    if len(groups) == 1:
        labels = labels.droplevel(0).rename(*groups)
    return _Parts(whitening @ axes, scores - shares @ whitening @ whole_score, shares, labels)


def _with_data(structure: Structure, data: dict) -> Structure:
    """With the fit's own precisions, which may be finer than the model's."""
    other = bind(structure.graphs, data)
    pairs = zip(other.priors, structure.priors, strict=True)
    return replace(other, priors=tuple(replace(x, precision=own.precision) for x, own in pairs))


def _groups(structure: Structure, formula: Formula) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each group of the random terms: the rows' levels, and the levels' labels."""
    groups = {}
    for effect, container in formula.clusters.items():
        if container.startswith(("index_", "series_index_")):
            shape = structure.effects.shapes[effect]
            dim = structure.labels.dims(effect, shape)[0]
            index = structure.data[structure.model[container]]
            if is_own := formula.containers.get(f"is_in_{dim}"):  # under by=, of one level's rows
                index = np.where(structure.data[structure.model[is_own]], index, -1)
            groups[dim] = index, structure.labels.coords(dim, len(structure.model.coords[dim]))
    return groups


def _expansion(
    solution: Solution, structure: Structure, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The score and the information of other data, at the estimates and along their axes."""
    change = np.linalg.solve(structure.inputs.basis, solution.structure.inputs.basis)
    theta, own = change @ solution.theta, axes @ change.T
    integral = Laplace().at(structure, theta)
    slopes = forward_jacobian(lambda x: integral.gradients(x) @ own.T, theta, _STEP * own) / _STEP
    return own @ integral.expand(theta, False).gradient, -(slopes + slopes.T) / 2


def _check_size(clusters: int, axes: np.ndarray) -> None:
    if clusters * len(axes) ** 2 > MAX_CELLS:
        raise ValueError(
            f"The influence of {clusters:,} clusters on {len(axes):,} coefficients is too much to "
            "hold. Make a factor with many levels a group."
        )
