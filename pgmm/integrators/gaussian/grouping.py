"""Choose the units: as many effects as can be eliminated one small level at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from pgmm.integrators.gaussian.units import Loadings

MAX_WIDTH = 64  # covariates in a block


@dataclass(frozen=True)
class Effects:
    """A block with a square factor: ``entries`` (k, k) and ``effects`` (level, k); -1 is none."""

    loadings: Loadings
    entries: np.ndarray
    effects: np.ndarray

    def factor(self, inputs: np.ndarray) -> np.ndarray:
        """(..., k, k) from (..., input)."""
        return np.where(self.entries >= 0, inputs.take(self.entries, axis=-1), 0)


def units_first(blocks: Sequence[Effects], rows: int) -> list[Effects]:
    """The blocks, with the grouping that has the most effects as one block at their head.

    Groupings of other rows join it, as those of each arm of a trial do.
    """
    groupings, outer = _groupings(blocks)
    if not groupings:
        none = np.zeros(0, int)
        loadings = Loadings(none, none, np.zeros((0, 1)), none)
        return [Effects(loadings, np.full((1, 1), -1), np.zeros((0, 1), int)), *outer]
    first, *others = sorted(groupings, key=lambda each: -sum(b.effects.size for b in each))
    units = _side_by_side(first)
    for grouping in others:
        is_taken = np.zeros(rows, bool)
        is_taken[_acting(units.loadings)[0]] = True
        if not is_taken.all():
            other = _side_by_side(grouping)
            is_apart = not is_taken[_acting(other.loadings)[0]].any()
            if is_apart and units.loadings.width + other.loadings.width <= MAX_WIDTH:
                units = _end_to_end([units, other])
                continue
        outer += grouping
    return [units, *outer]


def _groupings(blocks: Sequence[Effects]) -> tuple[list[list[Effects]], list[Effects]]:
    """The blocks by their levels, and apart from them those with several levels in a row."""
    groupings: list[list[Effects]] = []
    multiple = []
    for block in blocks:
        rows = block.loadings.rows
        if rows is not None and np.bincount(rows).max(initial=0) > 1:
            multiple.append(block)
            continue
        for grouping in groupings:
            width = sum(each.loadings.width for each in (*grouping, block))
            if width <= MAX_WIDTH and _has_same_levels(grouping[0].loadings, block.loadings):
                grouping.append(block)
                break
        else:
            groupings.append([block])
    return groupings, multiple


def _has_same_levels(a: Loadings, b: Loadings) -> bool:
    pairs = (a.cluster, b.cluster), (a.level, b.level), (a.rows, b.rows)
    return all(np.array_equal(x, y) for x, y in pairs)  # type: ignore[arg-type]


def _acting(loadings: Loadings) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose covariates are not all zero, and their places among the block's own."""
    places = np.flatnonzero(loadings.covariates.any(axis=1))
    return places if loadings.rows is None else loadings.rows[places], places


def _diagonal(indices: Sequence[np.ndarray]) -> np.ndarray:
    return block_diag(*(each + 1 for each in indices)) - 1


def _side_by_side(blocks: Sequence[Effects]) -> Effects:
    """One block from several with the same levels."""
    if len(blocks) == 1:
        return blocks[0]
    covariates = np.hstack([block.loadings.covariates for block in blocks])
    return Effects(
        replace(blocks[0].loadings, covariates=covariates),
        _diagonal([block.entries for block in blocks]),
        np.hstack([block.effects for block in blocks]),
    )


def _end_to_end(blocks: Sequence[Effects]) -> Effects:
    """One block from several that share no row."""
    rows, levels, covariates, count = [], [], [], 0
    for loadings in (block.loadings for block in blocks):
        own, places = _acting(loadings)
        rows.append(own)
        levels.append(count + loadings.level[places])
        covariates.append(loadings.covariates[places])
        count += len(loadings.cluster)
    cluster = np.concatenate([block.loadings.cluster for block in blocks])
    return Effects(
        Loadings(np.concatenate(rows), np.concatenate(levels), block_diag(*covariates), cluster),
        _diagonal([block.entries for block in blocks]),
        _diagonal([block.effects for block in blocks]),
    )
