"""Degrees of freedom by counting: the clusters less the cluster-level coefficients.

Each covariate of each grouping is a *stratum*, and its coefficients are those whose columns its
effects could mimic. A stratum that is nested in another has what that one leaves. A coefficient in
no stratum has the rows, less the levels and the other such coefficients.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pgmm.inference.errors.groupings import Grouping
from pgmm.inference.errors.working import Working, observations
from pgmm.results.wald import Strata
from pgmm.structure.structure import Structure

_MIMICKED = 1e-9  # the share of a column's squares that is left within the levels


@dataclass(frozen=True)
class _Stratum:
    """``columns`` takes a number for each level that has rows to the columns of ``Z``."""

    columns: Any
    directions: np.ndarray  # (direction, axis of the coefficients)

    @property
    def levels(self) -> int:
        return self.columns.shape[1]

    @property
    def left(self) -> int:
        return self.levels - len(self.directions)


def between_within(working: Working, covariance: np.ndarray) -> Strata:
    """For estimates with this ``covariance``, whose first are the working model's coefficients."""
    size = working.products.xx.shape[-1]
    strata = [_stratum(working, x, j) for x in working.groupings for j in range(x.width)]
    counts = []
    for fine in strata:
        parents = (x for x in strata if x.levels < fine.levels and _is_nested(working, fine, x))
        parent = max(parents, key=lambda x: x.levels, default=None)
        counts.append(fine.left - (parent.left if parent else 0))
    within = observations(working.structure) - size - sum(counts)
    directions = np.vstack([np.eye(size), *(x.directions for x in strata)])
    repeats = [size, *(len(x.directions) for x in strata)]
    # With one row to a level, nothing is left within, and no coefficient is there.
    counts = [max(within, *counts, 0), *counts]
    directions = np.pad(directions, [(0, 0), (0, len(covariance) - size)])
    return Strata(covariance, directions, np.repeat(counts, repeats).astype(float))


def with_series_as_clusters(structure: Structure) -> Structure:
    """For counting: independent series, or copies of a field, as the levels of one effect each."""
    blocks, priors = list(structure.blocks), list(structure.priors)
    for prior in (prior for prior in structure.priors if len(prior.inputs)):
        pattern = prior.precision.pattern
        links = sparse.coo_array((np.ones(len(pattern)), (pattern.rows, pattern.columns)))
        count, part = connected_components(links, directed=False)
        for i, block in enumerate(blocks):
            is_direct = all(use.basis is None for use in block.uses)
            if count > 1 and block.names == (prior.name,) and is_direct:
                uses = tuple(replace(use, level=part[use.level]) for use in block.uses)
                first = np.unique(part, return_index=True)[1]
                blocks[i] = replace(block, effects=block.effects[first], uses=uses)
                priors = [other for other in priors if other is not prior]
    if len(priors) == len(structure.priors):
        return structure
    return replace(structure, blocks=tuple(blocks), priors=tuple(priors))


def _stratum(working: Working, grouping: Grouping, j: int) -> _Stratum:
    """That of the grouping's covariate ``j``, as the model wrote it."""
    unwhitened = grouping.block.whitening[:, [j]] if grouping.block else np.ones((1, 1))
    own = sparse.kron(sparse.eye_array(grouping.levels), unwhitened)
    columns = (
        sparse.eye_array(working.products.zz.shape[0], format="csc")[:, grouping.columns] @ own
    )
    squares = (columns.T @ working.products.zz @ columns).diagonal()
    has_rows = squares > _MIMICKED * squares.max()
    columns = columns.tocsc()[:, has_rows] / np.sqrt(squares[has_rows])
    between = columns.T @ working.products.zx[0]
    values, vectors = np.linalg.eigh(working.products.xx[0] - between.T @ between)
    is_mimicked = np.abs(values) < _MIMICKED * np.abs(working.products.xx[0]).max(initial=0)
    return _Stratum(columns, vectors.T[is_mimicked])


def _is_nested(working: Working, fine: _Stratum, coarse: _Stratum) -> bool:
    """Whether the fine levels' effects could mimic each of the coarse ones."""
    cosines = fine.columns.T @ working.products.zz @ coarse.columns
    return bool(np.allclose((cosines * cosines).sum(axis=0), 1))
