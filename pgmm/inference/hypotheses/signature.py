"""Numbers for each row that two models share only if they give the data the same distribution.

With the effects written as standard normals ``z``, let ``l`` be the rows' log densities and ``G``
their derivatives in ``z``, all at ``z = 0``. Then ``l`` tells the family and the fixed part, and
``G G'`` is the covariance of the rows' predictors, each row weighted by its score. Neither depends
on how the effects are grouped, coded or rotated. Nor does each row's curvature summed over ``z``,
which tells one link from another. ``G G'`` is too large to form, so it multiplies a random vector.

Between Gaussian models it does not matter what is called an effect and what noise. Their signature
is the squared residuals and the whole covariance, each row weighted by its residual.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import Evaluator, derivative, is_affine, substitute
from pgmm.algebra.expression import ZERO, Expr, add, symbol, variable
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term


@dataclass(frozen=True)
class _Part:
    """A term, the row of the data that each of its rows is, and what is evaluated there.

    ``expressions`` give the log density, the summed curvature and the entries of ``G``. For
    Gaussian rows the first two are the log density at its peak, and the squared z score.
    """

    term: Term
    rows: np.ndarray
    expressions: Evaluator


@dataclass(frozen=True)
class Signature:
    """A model's signature on some rows, as a function of its parameters."""

    structure: Structure
    parts: tuple[_Part, ...]
    is_gaussian: bool
    probe: np.ndarray  # (row,)

    @classmethod
    def of(cls, structure: Structure, is_gaussian: bool) -> Self:
        parts, count = [], 0
        for target in structure.roles.likelihood:
            first = count
            for term in _likelihood(structure):
                if term.source == target.name:
                    own = np.arange(term.size) if term.positions is None else term.positions
                    parts.append(
                        _Part(term, first + own, Evaluator(_expressions(term, is_gaussian)))
                    )
                    count = max(count, first + int(own.max()) + 1)
        return cls(
            structure, tuple(parts), is_gaussian, np.random.default_rng(0).normal(size=count)
        )

    def select(self, rows: np.ndarray) -> Self:
        """For these rows alone, which are in order."""
        parts = []
        for part in self.parts:
            if (kept := np.flatnonzero(np.isin(part.rows, rows))).size:
                places = np.searchsorted(rows, part.rows[kept])
                parts.append(replace(part, term=part.term.select(kept), rows=places))
        return replace(self, parts=tuple(parts), probe=self.probe[rows])

    @cached_property
    def _totals(self) -> tuple[sparse.coo_array, sparse.coo_array]:
        """What adds up the entries of ``G`` that are in each row, and those of each effect."""
        rows = [part.rows for part in self.parts for _ in part.term.effects]
        effects = [effect for part in self.parts for effect in part.term.effects]
        return _adding(rows, len(self.probe)), _adding(effects, self.structure.effects.size)

    @np.errstate(all="ignore")
    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        """(point, kind, row) from (point, parameter). The kinds: density, curvature, covariance."""
        inputs, zero = self.structure.inputs(thetas), np.zeros(self.structure.effects.size)
        found, entries = np.zeros((len(thetas), 3, len(self.probe))), [np.zeros((len(thetas), 0))]
        for part in self.parts:
            values = part.expressions(part.term.lookup(inputs, zero))
            density, second, *own = (
                np.broadcast_to(x, (len(thetas), part.term.size)) for x in values
            )
            density = density + part.term.constant
            if self.is_gaussian:
                variance = np.exp(-2 * density) / (2 * np.pi)
                square = second * variance  # of the residual
                found[:, 0, part.rows] += square
                found[:, 2, part.rows] += square * variance * self.probe[part.rows]
                entries += [slope * variance for slope in own]
            else:
                found[:, 0, part.rows] += density
                found[:, 1, part.rows] += second
                entries += own
        slopes, (by_row, by_effect) = np.hstack(entries).T, self._totals
        projected = by_effect @ (slopes * (by_row.T @ self.probe)[:, None])
        found[:, 2] += (by_row @ (slopes * (by_effect.T @ projected))).T
        return found


def has_signature(structure: Structure) -> bool:
    """Whether all the effects are standard normals that rows see directly."""
    inputs, points = structure.inputs(structure.generic_theta), np.array([0.0, 1.0, -3.0])
    effects = points[:, None] * np.ones(structure.effects.size)
    priors = [term for term in structure.terms if term.role == "prior"]
    if structure.fields is not None or not structure.is_standard.all():
        return False
    total = sum((term.log_density(inputs, effects).sum(axis=1) for term in priors), 0 * points)
    return np.allclose(total - total[0], -0.5 * (effects**2).sum(axis=1))


def is_gaussian(structure: Structure) -> bool:
    """Whether each row is normal about a mean that is linear in the effects."""
    return all(_mean_symbol(term) is not None for term in _likelihood(structure))


def _likelihood(structure: Structure) -> list[Term]:
    return [term for term in structure.terms if term.role == "likelihood"]


def _effects(term: Term) -> list[Expr]:
    return [symbol("effect", j) for j in range(len(term.effects))]


def _expressions(term: Term, is_gaussian: bool) -> list[Expr]:
    slopes = [derivative(term.density, z) for z in _effects(term)]
    if is_gaussian and (mean := _mean_symbol(term)) is not None:
        slope = derivative(term.density, mean)
        residual = -slope / derivative(slope, mean)
        return [substitute(term.density, {mean: mean + residual}), slope * residual, *slopes]
    return [term.density, add(*map(derivative, slopes, _effects(term))), *slopes]


def _mean_symbol(term: Term) -> Expr | None:
    """A symbol that moves the mean, if the density is quadratic in it and in the effects."""
    if not all(is_affine(derivative(term.density, z), "effect") for z in _effects(term)):
        return None
    for kind in ("predictor", "input", "effect"):
        for leaf in sorted(term.density.symbols, key=lambda leaf: leaf.index):
            if leaf.kind == kind:
                x = variable(leaf)
                curvature = derivative(derivative(term.density, x), x)
                if curvature is not ZERO and derivative(curvature, x) is ZERO:
                    return x
    return None


def _adding(indices: list[np.ndarray], size: int) -> sparse.coo_array:
    rows = np.concatenate([np.zeros(0, np.intp), *indices])
    return sparse.coo_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), (size, len(rows)))
