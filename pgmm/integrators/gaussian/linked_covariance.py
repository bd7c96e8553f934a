"""The responses' covariance where outer effects link the units: nested and crossed designs.

With ``V1`` the covariance given the outer effects, and ``Z`` their columns,

    F = Z' V1^-1 Z        A = I + factor' F factor        C = factor A^-1 factor'

and ``V^-1 = V1^-1 - V1^-1 Z C Z' V1^-1`` (Woodbury). ``A`` is the conditional precision of the
standardised outer effects, and ``C`` the conditional covariance of the scaled ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import blas, lapack

from pgmm.integrators.gaussian.columns import Columns, flat
from pgmm.integrators.gaussian.covariance import Changes, Covariance, Gradient, Products, Residuals
from pgmm.integrators.gaussian.outer_effects import Outer, times
from pgmm.integrators.gaussian.units import Units
from pgmm.stacks import mirrored

# The least variance of an outer effect, over its sampling variance, at which dividing by the
# factor loses under five digits. It saves two products of matrices, and is the more accurate way
# when the residual sd is tiny.
_INVERTIBLE = 1e-5
# Where crossed effects are millions of times the residual sd, rounding in F hides the identity in
# A. Raising the diagonal by this share then keeps the value finite, and rising as that sd falls.
_ROUNDING = 1e-13
_EPSILON = np.finfo(float).eps


class Cholesky:
    """Of positive definite matrices (..., n, n). One alone goes straight to LAPACK."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.shape = matrix.shape
        self.is_single = matrix.size == matrix.shape[-1] ** 2
        if self.is_single:
            self._lower, failed = lapack.dpotrf(matrix.reshape(self.shape[-2:]).T, lower=True)
            if failed:
                raise np.linalg.LinAlgError
            self.roots = self._lower.diagonal().reshape(self.shape[:-1])
        else:
            is_scalar = matrix.shape[-1] == 1
            lower = np.sqrt(matrix) if is_scalar else np.linalg.cholesky(matrix)
            self._whitener = 1 / lower if is_scalar else np.linalg.inv(lower)
            self.roots = np.einsum("...ii->...i", lower)

    def solve(self, x: np.ndarray) -> np.ndarray:
        """The inverse times vectors (..., vector, bin, n)."""
        if self.is_single:
            solved = lapack.dpotrs(self._lower, x.reshape(-1, x.shape[-1]).T, lower=True)[0]
            return solved.T.reshape(x.shape)
        return self.correlate(times(x, self._whitener.mT))

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Standard normal (..., vector, bin, n) as draws whose covariance is the inverse."""
        if self.is_single:
            columns = noise.reshape(-1, noise.shape[-1]).T
            return lapack.dtrtrs(self._lower, columns, lower=True, trans=1)[0].T.reshape(
                noise.shape
            )
        return times(noise, self._whitener)

    def inverse(self) -> np.ndarray:
        if not self.is_single:
            return self._whitener.mT @ self._whitener
        return mirrored(lapack.dpotri(self._lower, lower=True)[0]).T.reshape(self.shape)


def _with_identity(matrix: np.ndarray) -> tuple[Cholesky, np.ndarray]:
    """Of the matrix plus the identity, which is added in place; and the error in each log pivot."""
    diagonal = np.einsum("...ii->...i", matrix)
    diagonal += 1
    with suppress(np.linalg.LinAlgError):
        found = Cholesky(matrix)
        if (found.roots**2 > _ROUNDING * diagonal).all():
            return found, _EPSILON * diagonal / found.roots**2
    diagonal *= 1 + _ROUNDING
    found = Cholesky(matrix)
    return found, _ROUNDING * matrix.shape[-1] * diagonal / found.roots**2


class LinkedCovariance(Covariance):
    """``factors`` are square, with the units' first."""

    def __init__(
        self,
        units: Units,
        within_groups: np.ndarray,
        outer: Outer,
        factors: Sequence[np.ndarray],
        variances: np.ndarray,
    ) -> None:
        super().__init__(units, within_groups, factors[0], variances)
        self.outer, self.layout, self.factors = outer, outer.layout, factors[1:]
        self.transposes = [factor.mT for factor in self.factors]
        inverse = np.einsum("...stu,...sru->...tru", self.whitener, self.whitener)
        self.information = self._gram(inverse, self.within_precisions)
        scaled = self.layout.sandwich(self.information, self.factors)
        self.cholesky, self.rounding = _with_identity(scaled)

    def _gram(self, between: np.ndarray, within: np.ndarray) -> np.ndarray:
        """``Z' weights Z``, with weights for the between rows, and for each group's within rows."""
        total = self.outer.gram(between)
        if self.outer.has_within.any():
            # BLAS adds the product in place, which saves two passes over a large matrix.
            sums = total.reshape(-1, self.outer.within[0].size)
            weights = np.broadcast_to(within, (*total.shape[:-3], within.shape[-1]))
            matrices = self.outer.within.reshape(-1, sums.shape[1])
            if sums.size:
                sums = blas.dgemm(
                    1, matrices.T, weights.reshape(len(sums), -1).T, 1, sums.T, overwrite_c=True
                )
                total = sums.T.reshape(total.shape)
        return total

    def log_determinant(self) -> np.ndarray:
        return super().log_determinant() + 2 * np.log(self.cholesky.roots).sum(axis=(-1, -2))

    def _collect(
        self, whitened: np.ndarray, with_outer: np.ndarray, rates: np.ndarray
    ) -> np.ndarray:
        """``Z' V1^-1 W``, from whitened between rows and the within rows' cross-products."""
        between = self.outer.collect(np.einsum("...stu,...csu->...ctu", self.whitener, whitened))
        return between + np.einsum("...g,...gcbm->...cbm", rates, with_outer)

    def residuals(self, columns: Columns) -> Residuals:
        assert columns.with_outer is not None and columns.removed is not None
        whitened = self.whitened(columns.between)
        right = self._collect(whitened, columns.with_outer, self.within_precisions)
        # Solving for the step from a good start keeps the rounding in a huge F out of the modes.
        start = self.layout.times(columns.removed, self._standardisers)
        left = columns.removed - self.layout.times(start, self.transposes)
        own = columns.removed.any(axis=(*range(columns.removed.ndim - 3), -2, -1))
        right[..., own, :, :] += times(left[..., own, :, :], self.information)
        modes = start + self.cholesky.solve(self.layout.times(right, self.factors) - start)
        fitted = self.layout.times(modes, self.transposes)
        left = columns.less(self.outer, fitted)
        return Residuals(replace(left, between=self.whitened(left.between)), modes)

    @cached_property
    def _standardisers(self) -> list[np.ndarray]:
        """What takes scaled effects to standardised ones, or to zero if the factor is small."""
        least = self.variances.min(axis=-1)[..., None, None]
        if max(self.layout.widths) == 1:
            return [factor / (factor**2 + least) for factor in self.factors]
        sums = (
            f @ f.mT + (least + _ROUNDING * (f**2).max()) * np.eye(f.shape[-1])
            for f in self.factors
        )
        return list(map(np.linalg.solve, sums, self.factors))

    @cached_property
    def inverse(self) -> np.ndarray:
        """``A^-1``."""
        return self.cholesky.inverse()

    @cached_property
    def conditional(self) -> np.ndarray:
        """``C``."""
        return self.layout.sandwich(self.inverse, self.transposes)

    @cached_property
    def inverse_factors(self) -> list[np.ndarray] | None:
        """``None`` if some factor is all but singular."""
        for i, factor in enumerate(self.factors):
            information = self.layout.diagonal(self.information, i).max(axis=(0, 1)).diagonal()
            scaled = np.sqrt(abs(information))[:, None] * factor
            least = scaled if scaled.size == 1 else np.linalg.svd(scaled, compute_uv=False)[-1]
            if not least**2 > _INVERTIBLE:
                return None
        return [1 / x if x.size == 1 else np.linalg.inv(x) for x in self.factors]

    @cached_property
    def shrinkage(self) -> np.ndarray:
        """``I - C F``, which takes ``V1^-1 Z`` to ``V^-1 Z``."""
        if (inverses := self.inverse_factors) is None:
            return np.eye(self.layout.size) - self.conditional @ self.information
        return self.layout.times(self.conditional, [x.T @ x for x in inverses])

    @cached_property
    def outer_precision(self) -> np.ndarray:
        """``Z' V^-1 Z``."""
        if (inverses := self.inverse_factors) is None:
            return self.information @ self.shrinkage
        left = np.negative(self.inverse)
        np.einsum("bii->bi", left)[:] += 1
        return self.layout.sandwich(left, inverses)

    def level_precisions(self, block: int) -> np.ndarray:
        """Each level's own part of `outer_precision`: (bin, level, covariate, covariate)."""
        if (inverses := self.inverse_factors) is None:
            return self.layout.diagonal(self.outer_precision, block)
        left = np.eye(len(inverses[block])) - self.layout.diagonal(self.inverse, block)
        return inverses[block].T @ left @ inverses[block]

    def outer_scores(self, residuals: Residuals) -> np.ndarray:
        """``Z' V^-1 W``: (column, bin, outer column)."""
        columns = residuals.columns
        assert residuals.modes is not None and columns.with_outer is not None
        if (inverses := self.inverse_factors) is not None:
            return self.layout.times(residuals.modes, inverses)
        return self._collect(columns.between, columns.with_outer, self.within_precisions)

    @cached_property
    def leverage(self) -> np.ndarray:
        """The outer effects' leverage on each unit's whitened between rows: (slot, slot, unit)."""
        left = np.einsum("stu,tru->sru", self.whitener, self.outer.unit_blocks(self.conditional))
        return np.einsum("sru,tru->stu", left, self.whitener)

    @cached_property
    def within_leverage(self) -> np.ndarray:
        """The same on the within rows: (group, bin, outer column)."""
        sums = np.einsum("gbij,bij->gbi", self.outer.within, self.conditional)
        return sums * self.within_precisions[:, None, None]

    @cached_property
    def precision(self) -> np.ndarray:
        return np.eye(len(self.whitener))[..., None] - self.leverage

    @cached_property
    def within_counts(self) -> np.ndarray:
        counts = self.units.within_counts.copy()
        counts[self.within_groups] -= self.within_leverage.sum(axis=(1, 2))
        return counts

    def gradient(self, residuals: Residuals, determinant: bool) -> Gradient:
        found, scores = super().gradient(residuals, determinant), self.outer_scores(residuals)
        blocks = list(found.blocks)
        for i, width in enumerate(self.layout.widths):
            own = self.layout.by_level(scores, i).reshape(-1, width)
            total = self.level_precisions(i).sum(axis=(0, 1)) if determinant else 0
            blocks.append(total - own.T @ own)
        return Gradient(blocks, found.variances)

    def traces(self, changes: Changes) -> np.ndarray:
        count, layout = len(changes.between), self.layout
        spans = _spans(changes)
        total = np.zeros((spans[-1].stop, spans[-1].stop))
        rates = changes.within[:, self.within_groups]

        # P_a = Z' V1^-1 V_a V1^-1 Z, and `moved` is P_a times the shrinkage.
        half = np.einsum("astu,tru->asru", changes.between, self.whitener)
        weights = np.einsum("stu,asru->atru", self.whitener, half)
        moved = self._gram(weights, rates * self.within_precisions) @ self.shrinkage
        scaled = layout.times(moved, [factor @ factor.T for factor in self.factors])
        levered = np.einsum("astu,tru->asru", changes.between, self.leverage)
        shape = count, self.whitener.size
        crossed = levered.reshape(shape) @ changes.between.reshape(shape).T
        crossed += rates * self.within_leverage.sum(axis=(1, 2)) @ rates.T
        shape = count, self.information.size
        twice = scaled.reshape(shape) @ scaled.mT.reshape(shape).T
        total[:count, :count] = super().traces(changes) - 2 * crossed + twice

        for i, width in enumerate(layout.widths):
            left = layout.by_level(self.shrinkage, i).reshape(-1, width)
            sums = left.T @ layout.by_level(moved, i).reshape(count, len(left), width)
            total[:count, spans[i]] = flat(sums) @ flat(changes.outer[i]).T
        total[count:, count:] = self.outer_traces(changes)
        total[count:, :count] = total[:count, count:].T
        return total

    def outer_traces(self, changes: Changes) -> np.ndarray:
        """The part of `traces` among the outer blocks, which needs no product of large matrices."""
        layout, spans = self.layout, _spans(changes)
        total = np.zeros((spans[-1].stop, spans[-1].stop))
        for i, j in combinations_with_replacement(range(len(spans)), 2):
            k, n = layout.widths[i], layout.widths[j]
            part = layout.by_level(self.outer_precision[:, layout.slices[i]], j)
            part = part.reshape(-1, k, *part.shape[-2:]).swapaxes(1, 2).reshape(-1, k * n)
            sums = (part.T @ part).reshape(k, n, k, n).swapaxes(1, 2).reshape(k * k, n * n)
            total[spans[i], spans[j]] = flat(changes.outer[i]) @ sums @ flat(changes.outer[j]).T
            total[spans[j], spans[i]] = total[spans[i], spans[j]].T
        return total[spans[0].start :, spans[0].start :]

    def _with_outer(
        self,
        products: Products,
        changes: Changes,
        residuals: Residuals,
        chosen: Residuals,
        moved: np.ndarray,
    ) -> Products:
        assert chosen.columns.with_outer is not None
        layout, count, scores = self.layout, len(moved), self.outer_scores(chosen)
        rates = changes.within[:, self.within_groups] * self.within_precisions
        # Z' V1^-1 V_a V^-1 U for the units' directions, and G_a Z' V^-1 U for the outer ones.
        left = np.zeros((_spans(changes)[-1].stop, *scores.shape))
        left[:count] = self._collect(moved, chosen.columns.with_outer, rates)
        for i, span in enumerate(_spans(changes)):
            own = layout.by_level(scores, i)
            changed = own.reshape(-1, own.shape[-1]) @ changes.outer[i]
            layout.by_level(left[span], i)[...] = changed.reshape(len(changed), *own.shape)
        inner, outer = (x.reshape(-1, *scores.shape[1:]) for x in (left[:count], left[count:]))

        # Each direction's V_a V^-1 U is a sum of two parts, of which only the second is Z times
        # a vector. With the fit of the outer effects taken off the first, V^-1 keeps them apart.
        fitted = times(inner, self.conditional)
        kept = times(inner, self.shrinkage)
        pushed = times(outer, self.outer_precision)
        shape = -1, len(scores), scores[0].size
        inner, outer, fitted, kept, pushed = (
            x.reshape(shape) for x in (inner, outer, fitted, kept, pushed)
        )
        first = np.concatenate([products.first, outer @ flat(self.outer_scores(residuals)).T])
        of_units, whole = slice(count), slice(None)
        padded = np.concatenate([0 * inner, outer])
        pairs = [
            (of_units, inner, -fitted),
            (whole, padded, np.concatenate([kept, pushed])),
            (whole, np.concatenate([kept, 0 * outer]), padded),
        ]
        return Products(first, [*products.pairs, *pairs])


def _spans(changes: Changes) -> list[slice]:
    """Each outer block's directions."""
    spans, end = [], len(changes.between)
    for each in changes.outer:
        spans.append(slice(end, end := end + len(each)))
    return spans
