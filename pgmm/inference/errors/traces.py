"""The terms of Kenward and Roger's adjustment, from a working model's cross-products."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from pgmm.inference.errors.groupings import Grouping
from pgmm.inference.errors.precision import precision_of
from pgmm.inference.errors.working import Working, has_dispersion, observations
from pgmm.integrators.gaussian.kenward_roger import Terms
from pgmm.stacks import times
from pgmm.structure.clusters import Clusters

# A trace takes a solve for each level that is linked to others. Levels times solves stop at this,
# which is exact to 90 linked levels. Past that, levels share a solve with random signs, which
# changes their own hundreds of degrees of freedom by about a percent.
_MOST_PROBED = 8192
_LEAST_INFORMATION = 1e-4  # of the working model, as a share of the likelihood's own


class Traces:
    """For the directions in which each grouping's ``G`` can change, and then for V's scale.

    The scale is one of them if the rows' own variance is estimated.
    """

    def __init__(self, working: Working) -> None:
        self.working, self.groupings = working, working.groupings
        self.directions = working.directions
        self.precision = precision_of(working) if self.groupings else None

    @cached_property
    def terms(self) -> Terms:
        members, _, size = self.working.products.zx.shape
        first, second = np.zeros((members, 0, size, size)), np.zeros((members, 0, 0))
        moved = solved = np.zeros((members, 0, 0, size))
        if self.precision:
            moved = self._changed(self._loadings)
            solved = self.precision.times(moved)
            first = np.moveaxis(moved, 1, -1) @ self._loadings[:, None]
            second = _by_direction(moved) @ _by_direction(solved).mT
        traces, count = self._squares, first.shape[1]

        def weighted(weights: np.ndarray) -> np.ndarray:
            own = weights[:, :count, :count]
            shape = members, moved.shape[1] * count, size
            products = first[:, :count] @ np.einsum("mab,mbij->maij", own, first[:, :count])
            left = times(own[:, None], moved).reshape(shape)
            return left.mT @ solved.reshape(shape) - products.sum(axis=1)

        if has_dispersion(self.working.structure):
            traces = _bordered(traces, self.sums, observations(self.working.structure))
            second = _bordered(second, np.einsum("maii->ma", first), size)
            first = np.hstack([first, np.broadcast_to(np.eye(size), (members, 1, size, size))])
        return Terms(first, traces, second, weighted)

    @cached_property
    def _loadings(self) -> np.ndarray:
        """``Z' V^-1 X``, for the nearest columns ``X`` whose information is the identity."""
        assert self.precision
        found, information = self.precision.of_coefficients()
        values, vectors = np.linalg.eigh(information)
        scales = np.abs(values).clip(_LEAST_INFORMATION) ** -0.5
        return found @ (vectors * scales[:, None] @ vectors.mT)

    def _changed(self, effects: np.ndarray) -> np.ndarray:
        """Each change in ``G`` times the effects: (member, column of Z, direction, axis)."""
        parts = (
            np.moveaxis(times(changes[:, :, None], x.part(effects)[:, None]), 1, 3)
            for x, changes in zip(self.groupings, self.directions, strict=True)
        )
        found = np.hstack([x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:]) for x in parts])
        for direction, shape in self.working.shapes.items():
            found[0, :, direction] += shape @ effects[0]
        return found

    @cached_property
    def _probed(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each grouping, its probes and ``Z' V^-1 Z`` times them.

        Both are (member, column of Z, covariate, probe).
        """
        found = []
        for x in self.groupings:
            assert self.precision
            signs = _signs(x, self.working.structure.clusters)
            probes = np.zeros((*self.working.products.zx.shape[:2], x.width, signs.shape[1]))
            columns = np.einsum("lp,jk->ljkp", signs, np.eye(x.width))
            probes[:, x.columns] = columns.reshape(-1, *probes.shape[2:])
            found.append((probes, self.precision.times(probes)))
        return found

    @cached_property
    def sums(self) -> np.ndarray:
        """``tr(V^-1 V_a)``: (member, direction)."""
        total = np.zeros(self._squares.shape[:2])
        for probes, found in self._probed:
            total += np.einsum(
                "mzap,mzp->ma", self._changed(_side_by_side(probes)), _side_by_side(found)
            )
        return total

    @cached_property
    def _squares(self) -> np.ndarray:
        """``tr(V^-1 V_a V^-1 V_b)``. A pair of groupings is probed by the one with fewer levels."""
        members = len(self.working.thetas)
        count = self.directions[0].shape[1] if self.groupings else 0
        total = np.zeros((members, count, count))
        for i, (coarse, (probes, found)) in enumerate(
            zip(self.groupings, self._probed, strict=True)
        ):
            if self.working.shapes:  # which join the levels, so each direction takes its own solves
                assert self.precision
                right = self.precision.times(self._changed(_side_by_side(probes)))
                part = _by_direction(self._changed(_side_by_side(found))) @ _by_direction(right).mT
                total += (part + part.mT) / 2
                continue
            for j, fine in enumerate(self.groupings[: i + 1]):
                widths = fine.width, coarse.width
                rows = np.moveaxis(fine.part(found), 1, 3).reshape(members, np.prod(widths), -1)
                pairs = (rows @ rows.mT).reshape(members, *widths, *widths).swapaxes(2, 3)
                left = self.directions[j].reshape(members, count, fine.width**2)
                right = self.directions[i].reshape(members, count, coarse.width**2)
                part = left @ pairs.reshape(members, fine.width**2, -1) @ right.mT
                total += part if i == j else part + part.mT
        return total


def _side_by_side(probes: np.ndarray) -> np.ndarray:
    return probes.reshape(*probes.shape[:2], -1)


def _by_direction(x: np.ndarray) -> np.ndarray:
    """(member, direction, all else) from (member, column of Z, direction, axis)."""
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _bordered(matrices: np.ndarray, border: np.ndarray, corner: float) -> np.ndarray:
    result = np.full((len(matrices), border.shape[1] + 1, border.shape[1] + 1), float(corner))
    result[:, :-1, :-1], result[:, :-1, -1], result[:, -1, :-1] = matrices, border, border
    return result


def _signs(grouping: Grouping, clusters: Clusters) -> np.ndarray:
    """(level, probe), with one entry in each row. Levels of different clusters never meet."""
    if clusters.dimension <= grouping.width and not grouping.related:
        return np.ones((grouping.levels, 1))
    slots = Clusters.from_labels(clusters.of[grouping.effects], np.ones(grouping.levels, bool))
    count = min(slots.dimension, -(-_MOST_PROBED // grouping.levels))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], grouping.levels)
    return signs[:, None] * (slots.slot[:, None] % count == np.arange(count))
