"""The linear mixed model that stands for any other near its estimates.

Near the fitted effects, each row's log density is a quadratic in its predictors. That is the log
density of a working response with the covariance ``V = W^-1 + Z G Z'`` (Breslow and Clayton, 1993).
Only its `CrossProducts` are needed.

Every array has a first axis of *members*: one for a fit, or many responses on one design.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.inference.errors.cross_products import Column, CrossProducts
from pgmm.inference.errors.groupings import Grouping, groupings_of
from pgmm.inference.restricted.coefficients import moves_mean
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import chain

_STEP = 1e-4  # of a difference in a range or a correlation


@dataclass(frozen=True)
class Working:
    """The working model, with a column of ``X`` for each axis of the coefficients.

    Attributes
    ----------
    covariances : (member, covariate, covariate)
        Each grouping's ``G``.
    directions : (member, direction, covariate, covariate)
        The ways in which each ``G`` can change. A variance of zero counts as estimated.
    """

    structure: Structure
    thetas: np.ndarray
    products: CrossProducts
    covariances: list[np.ndarray]
    directions: list[np.ndarray]

    @classmethod
    def at(
        cls,
        structure: Structure,
        thetas: np.ndarray,
        effects: np.ndarray,
        axes: np.ndarray,
        variance_of: Callable[[np.ndarray], np.ndarray] | None = None,
        column: Column = lambda term, j: term.columns[j],
    ) -> Working:
        """At the parameters (member, parameter) and the fitted ``effects`` (member, effect).

        Parameters
        ----------
        axes : (member, axis, parameter)
            The changes in the coefficients that the columns of ``X`` stand for.
        variance_of
            The conditional variances of some effects. Only those without a block need them.
        column
            A term's column of data, which may have a row for each member.
        """
        groupings, inputs = structure.derived(groupings_of), structure.inputs(thetas)
        moves = chain(_jacobians(structure, thetas), axes.mT)  # (member, input, axis)
        products = CrossProducts(structure, inputs, effects, moves, column)
        covariances = [
            (root := x.block.factor(inputs)) @ root.mT
            if x.block
            else np.full((len(thetas), 1, 1), _variance(structure, x.effects, effects, variance_of))
            for x in groupings
        ]
        directions = _tangents(structure, _of_full_rank(structure, thetas))
        return cls(structure, thetas, products, covariances, directions)

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        return self.products.groupings

    @property
    def estimated(self) -> np.ndarray:
        """The combinations of the directions that leave a zero variance as it is.

        They are (member, combination, direction), with the scale of ``V`` last if it is one.
        """
        size = self.directions[0].shape[1] if self.groupings else 0
        found = np.tile(np.eye(size + has_dispersion(self.structure)), (len(self.thetas), 1, 1))
        if size and (is_singular := (self.thetas[:, self.structure.is_factor] == 0).any(1)).any():
            here, every = (
                np.concatenate([x.reshape(len(x), size, -1) for x in each], axis=-1)
                for each in (
                    _tangents(self.structure, self.thetas[is_singular]),
                    [x[is_singular] for x in self.directions],
                )
            )
            found[is_singular, :size, :size] = here @ np.linalg.pinv(every)
        return found

    @cached_property
    def shapes(self) -> dict[int, Any]:
        """By direction, what a range or a correlation between related levels does to ``G``."""
        structure, (theta, *_), found = self.structure, self.thetas, dict[int, Any]()
        for x, (covariance, *_) in zip(self.groupings, self.covariances, strict=True):
            if x.related is None:
                continue
            place = sparse.eye_array(self.products.zx.shape[1], format="csc")[:, x.columns]
            for a, step in enumerate(_STEP * np.eye(len(theta))[structure.is_covariance]):
                here, there = structure.inputs(np.array([theta, theta + step]))
                if (here != there)[x.related.prior.inputs].any():
                    change = sparse.kron(x.related.change(here, there) / _STEP, covariance)
                    found[a] = found.get(a, 0) + place @ change @ place.T
        return found

    def moved(self, step: np.ndarray) -> Working:
        """After a ``step`` (member, direction) in the variances, but for the scale of ``V``."""
        if has_dispersion(self.structure):
            step = step[:, :-1] / (1 + step[:, -1:].clip(0))
        pairs = zip(self.covariances, self.directions, strict=True)
        moved = [x + np.einsum("ma,majk->mjk", step, changes) for x, changes in pairs]
        return replace(self, covariances=moved)


def _of_full_rank(structure: Structure, thetas: np.ndarray) -> np.ndarray:
    """Parameters at which no covariance is singular, and that change nothing else."""
    thetas = np.where(thetas == 0, structure.generic_theta, thetas)
    for factor in structure.free_factors.values():
        if factor.block.is_triangular:
            factor.write(thetas, factor.unit)
    return thetas


def _tangents(structure: Structure, thetas: np.ndarray) -> list[np.ndarray]:
    """The slopes of each ``G`` in the variance parameters. One without a block has its own."""
    groupings, inputs = structure.derived(groupings_of), structure.inputs(thetas)
    rates = _jacobians(structure, thetas).mT[:, structure.is_covariance]
    own = [i for i, x in enumerate(groupings) if x.block is None and rates.shape[1]]
    found = [
        np.zeros((len(thetas), rates.shape[1] + len(own), x.width, x.width)) for x in groupings
    ]
    for x, changes in zip(groupings, found, strict=True):
        if x.block:
            half = x.block.factor(rates) @ x.block.factor(inputs).mT[:, None]
            changes[:, : rates.shape[1]] = half + half.mT
    for direction, i in enumerate(own, rates.shape[1]):
        found[i][:, direction] = 1
    return found


def has_dispersion(structure: Structure) -> bool:
    """Whether the rows' own variance is estimated, as by a residual sd or a share of zeros."""
    return bool((~structure.is_covariance & ~structure.derived(moves_mean)).any())


def observations(structure: Structure) -> float:
    """The rows, each counted as often as its frequency weight says."""
    known = responses(structure).values()
    return structure.rows + sum(x.rows - x.values.size for x in known)


def _jacobians(structure: Structure, thetas: np.ndarray) -> np.ndarray:
    """Of the inputs: (member, input, parameter)."""
    return np.array([structure.inputs.jacobian(theta) for theta in thetas])


def _variance(
    structure: Structure,
    which: np.ndarray,
    effects: np.ndarray,
    variance_of: Callable[[np.ndarray], np.ndarray] | None,
) -> float:
    """Of a variable's effects: that of their conditional means, plus their mean variance."""
    if variance_of is None or structure.is_standard[which].all():
        return 1.0
    return float(effects[:, which].var() + variance_of(which).mean())
