"""Further starts, from which a climb may find a higher peak.

A mixed model's likelihood has three kinds of rival peak. Where a few large clusters agree and some
small ones do not, one lies at a *narrow* covariance. Where one cluster is far from the others, one
lies at a *wide* covariance, which lets each cluster have its own regression. Where some
clusters see only one direction, as those with a short range of a slope's covariate do, a nearly
singular covariance has rivals that are *turned* to other directions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pgmm.inference.maximum.peaks import Peaks
from pgmm.inference.maximum.singular import triangular
from pgmm.structure.concavity import is_quadratic
from pgmm.structure.factors import MANY_SDS, FreeFactor
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block

_SHARP = 6.0  # standard errors from singular, beyond which a covariance is well determined
_NARROW_RIVAL = 4.0  # standard errors from zero, beyond which no narrower peak is higher
_NEARLY_SINGULAR = 2.0  # standard errors from a lower rank
_LOPSIDED = 0.05  # the least eigenvalue of a level's cross-products, as a share of the largest
_EVEN = 5.0  # a ratio of the information in two levels, within which they are alike
_FEW_ROWS = 20_000  # up to which even well determined slopes are checked
_WIDE_SE = 0.4  # of a transformed coordinate, such as a log, that leaves room for a second peak
_VERY_WIDE = 100.0  # an sd, as a multiple of a row's noise
_WIDE_FOR_LINK = 4.0  # an sd on the scale of a link
_ATTENUATING = 1.0  # an sd from which the coefficients are noticeably larger than with no effects

type Start = tuple[np.ndarray, np.ndarray]  # some members, and a point for each


def may_have_rival(peaks: Peaks, factor: FreeFactor) -> np.ndarray:
    has_slopes = factor.used.shape[1] > 1
    return ~is_sharp(peaks, factor) | (has_slopes and peaks.structure.rows <= _FEW_ROWS)


def is_sharp(peaks: Peaks, factor: FreeFactor) -> np.ndarray:
    """Whether the covariance is many standard errors from any singular one."""
    error = peaks.se[:, factor.places].max(axis=1)
    return (np.linalg.svdvals(factor.read(peaks.theta))[:, -1] > _SHARP * error) & (error > 0)


@dataclass(frozen=True)
class FurtherStarts:
    """The starts that are worth a climb, for each of the ``peaks``.

    Attributes
    ----------
    gradients, with_best_coefficients
        Each takes a `Start`. The second gives its points with only their coefficients climbed.
    """

    peaks: Peaks
    gradients: Callable[[np.ndarray, np.ndarray], np.ndarray]
    with_best_coefficients: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def __iter__(self) -> Iterator[Start]:
        structure = self.peaks.structure
        if together := _even_sds(structure):
            yield from self._other_sds(np.concatenate([factor.places for factor in together]))
        for factor in structure.free_factors.values():
            if factor not in together:
                yield from self._other_covariances(factor)
        yield from self._trades()

    @property
    def _wide(self) -> np.ndarray:
        """(member,). A link's cliffs would defeat the rules under a very wide covariance."""
        has_link = not self.peaks.structure.derived(is_quadratic)
        return np.minimum(_VERY_WIDE * self.peaks.row_noise, _WIDE_FOR_LINK if has_link else np.inf)

    def _other_sds(self, places: np.ndarray) -> Iterator[Start]:
        """Many sds are all made wide at once, and then all narrow, as one covariance would be."""
        peaks = self.peaks
        sds, errors = np.abs(peaks.theta[:, places]), peaks.se[:, places]
        is_open = ~((sds > _SHARP * errors) & (errors > 0))
        if not len(members := np.flatnonzero(is_open.any(axis=1))):
            return
        wide = np.maximum(self._wide[:, None] / np.sqrt(len(places)), 2 * sds)
        for others in (wide, peaks.least_se[:, None]):
            starts = peaks.theta.copy()
            starts[:, places] = np.where(is_open, others, sds)
            yield members, starts[members]

    def _other_covariances(self, factor: FreeFactor) -> Iterator[Start]:
        peaks, (rows, size) = self.peaks, factor.used.shape
        if not (is_open := may_have_rival(peaks, factor)).any():
            return
        largest, smallest = np.linalg.svdvals(factor.read(peaks.theta))[:, [0, -1]].T
        error = peaks.se[:, factor.places].max(axis=1)

        def start(members: np.ndarray, sizes: np.ndarray, shape: np.ndarray) -> np.ndarray:
            return factor.replaced(peaks.theta[members], sizes[members, None, None] * shape)

        def is_within(distance: float) -> np.ndarray:
            return is_open & (largest > 0) & (largest < distance * error)

        members, has_link = np.flatnonzero(is_open), not peaks.structure.derived(is_quadratic)
        wide = start(members, np.maximum(self._wide, 3 * largest), factor.unit)
        yield members, self._own_regressions(factor, members, wide)

        if len(members := np.flatnonzero(is_within(_NARROW_RIVAL))):
            narrow = start(members, np.minimum(largest / 20, peaks.least_se), factor.unit)
            # Under a link, a wide peak's coefficients would pull a narrow start straight back.
            if (is_pulled := has_link & (largest[members] > _ATTENUATING)).any():
                narrow[is_pulled] = self.with_best_coefficients(
                    members[is_pulled], narrow[is_pulled]
                )
            yield members, narrow

        members = np.flatnonzero(is_within(_SHARP) & (smallest < _NEARLY_SINGULAR * error))
        if rows == size > 1 and len(members) and _has_lopsided_level(factor.block):
            for direction in _directions(size):
                shape = triangular(direction[:, None]) + 0.02 * factor.unit
                yield members, start(members, np.maximum(largest, peaks.row_noise / 2), shape)

    def _own_regressions(
        self, factor: FreeFactor, members: np.ndarray, wide: np.ndarray
    ) -> np.ndarray:
        """Points with the factor of the second moments of the levels' own regressions.

        Under a very ``wide`` covariance those are the effects' conditional moments, and by Fisher's
        identity they follow from the gradient, as in a step of EM.
        """
        roots = factor.read(wide)  # which are multiples of the unit
        if not factor.block.is_triangular:
            return factor.replaced(wide, roots / 2)
        rates = roots @ factor.read(self.gradients(members, wide)) / len(factor.block.effects)
        moments = factor.unit + np.where(np.isfinite(rates), rates, 0)
        values, vectors = np.linalg.eigh(moments)  # which reads the lower triangle
        values = values.clip(1e-4 * np.abs(values).max(axis=1, keepdims=True) + 1e-12)
        moments = vectors * values[:, None] @ vectors.mT
        return factor.replaced(wide, roots @ np.linalg.cholesky(moments))

    def _trades(self) -> Iterator[Start]:
        """A vague spread can trade against another, with a peak at each end of the trade."""
        peaks, released = self.peaks, self.peaks.theta.copy()
        for at in (factor.pivot_places for factor in peaks.structure.free_factors.values()):
            released[:, at] = np.where(
                peaks.is_held[:, at], peaks.row_noise[:, None], released[:, at]
            )
        is_wide = peaks.structure.is_bounded & (peaks.se > _WIDE_SE)
        for j in np.flatnonzero(is_wide.any(axis=0)):
            (members,) = np.nonzero(is_wide[:, j])
            se = peaks.se[members, j, None]
            move = peaks.covariance[members, j] / se**2 * np.minimum(2 * se, 2)
            yield members, released[members] - move
            yield members, released[members] + move


def _even_sds(structure: Structure) -> list[FreeFactor]:
    """Single sds whose levels all have about the same information, if there are many of them.

    Such an sd has no rival peak of its own, so it needs no starts of its own.
    """
    single = [factor for factor in structure.free_factors.values() if len(factor.places) == 1]
    if len(single) < MANY_SDS:
        return []

    def is_even(block: Block) -> bool:
        sizes = _level_products(block).trace(axis1=1, axis2=2)
        return bool(sizes.max() < _EVEN * sizes.min())

    return [x for x in single if structure.has_independent_levels(x.block) and is_even(x.block)]


def _level_products(block: Block) -> np.ndarray:
    """The cross-products of the covariates in each level: (level, effect, effect)."""
    levels = 1 + max(use.level.max() for use in block.uses)
    products = np.zeros((levels, len(block.entries), len(block.entries)))
    for use in block.uses:
        np.add.at(products, use.level, use.covariates[:, :, None] * use.covariates[:, None])
    return products


def _has_lopsided_level(block: Block) -> bool:
    """Whether the rows of some level say far more of one direction than of another."""
    values = np.linalg.eigvalsh(_level_products(block))
    return bool((values[:, 0] < _LOPSIDED * values[:, -1]).any())


def _directions(size: int) -> np.ndarray:
    """Unit vectors that are spread over the sphere, for covariances of rank one."""
    if size == 2:
        angles = np.pi * (np.arange(3) + 0.25) / 3
        return np.column_stack([np.cos(angles), np.sin(angles)])
    return np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0][:3]
