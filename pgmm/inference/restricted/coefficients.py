"""The coefficients that the restricted likelihood integrates out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from pgmm.algebra.expression import symbol
from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.inference.maximum.search import free_directions
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian, mean_coefficients
from pgmm.structure.pymc.roles import is_ordered
from pgmm.structure.responses.response import is_mean_parameter
from pgmm.structure.sparsity import least_squares, side_by_side
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.dense_products import chain
from pgmm.structure.terms.term import Term

OWN_SHARE = 1e-3  # less is the search's error, as when only a probability of zero runs off
_SPANNED = 1e-7  # what is left of a column that is a combination of others


@dataclass(frozen=True)
class Coefficients:
    """Those of the mean, with an ordinal model's cutpoints.

    Attributes
    ----------
    which : (parameter,)
        Their coordinates of ``theta``, without the aliased ones.
    others : (parameter,)
        The remaining coordinates, again without the aliased ones.
    span : (coordinate in which, direction)
        Orthonormal directions along which the data determine them. Separation removes some.
    log_scale, log_scale_slope
        The log determinant of the map from those coordinates to the data's scale is
        ``log_scale + log_scale_slope @ theta``.
    """

    which: np.ndarray
    others: np.ndarray
    span: np.ndarray
    log_scale: float
    log_scale_slope: np.ndarray

    @classmethod
    def of(cls, structure: Structure, held: Sequence[np.ndarray] = ()) -> Coefficients:
        """``held`` are the directions in ``theta`` along which the likelihood has no maximum."""
        if structure.derived(is_linear_gaussian):
            which = np.zeros(structure.parameters.size, bool)
            which[structure.derived(mean_coefficients)] = True
        else:
            which = structure.derived(moves_mean) & structure.is_untransformed
        return cls._among(structure, which | structure.derived(_is_cutpoint), held)

    @classmethod
    def tested(cls, structure: Structure, held: Sequence[np.ndarray] = ()) -> Coefficients:
        """With those of a zero part or a dispersion, and the bounded parameters of the mean."""
        return cls._among(structure, structure.derived(moves_mean) | structure.is_coefficient, held)

    @classmethod
    def _among(
        cls, structure: Structure, which: np.ndarray, held: Sequence[np.ndarray]
    ) -> Coefficients:
        is_kept = np.ones(len(which), bool)
        is_kept[list(structure.aliased)] = False
        others, which = is_kept & ~which, is_kept & which
        own = [row[which] for row in held if norm(row[which]) > OWN_SHARE * norm(row)]
        span = free_directions(which.sum(), own)
        log_scale = np.log(np.abs(structure.inputs.basis.diagonal()[which])).sum()
        # All but the first coordinate of some cutpoints are the logs of the gaps between them.
        is_gap = structure.derived(_is_cutpoint).copy()
        is_gap[[at.start for at in structure.parameters.slices.values() if at.stop > at.start]] = 0
        return cls(which, others, span, float(log_scale), 1.0 * is_gap)

    @property
    def count(self) -> int:
        return self.span.shape[1]

    def constant(self, theta: np.ndarray) -> np.ndarray:
        """``p log(2 pi) / 2``, as in lme4, and the change from ``theta`` to the data's scale."""
        return self.count * HALF_LOG_2PI + self.log_scale + theta @ self.log_scale_slope

    def covariance(self, information: np.ndarray) -> np.ndarray:
        """The inverse of their information, within `span`."""
        inverse = np.linalg.inv(chain(self.span.T, information, self.span))
        return chain(self.span, inverse, self.span.T)


def moves_mean(structure: Structure) -> np.ndarray:
    """Which coordinates belong to the mean or its cutpoints, and not to the effects' spread."""
    is_mean = is_mean_parameter(structure) & ~structure.is_covariance
    return is_mean | structure.derived(_is_cutpoint)


def _is_cutpoint(structure: Structure) -> np.ndarray:
    found = np.zeros(structure.parameters.size, bool)
    for rv in structure.roles.parameters:
        at = structure.parameters.slices[rv.name]
        found[at] = is_ordered(structure.model, rv) and not structure.is_covariance[at].any()
    return found


def absorbed(structure: Structure) -> list[int]:
    """The coordinates of the covariance factors whose effects the coefficients can all mimic.

    That is so with one cluster in each arm. The restricted likelihood then says nothing of them.
    """
    found = []
    for factor in structure.free_factors.values():
        entries = set(factor.block.entries.flat) - {-1}
        sharing = [block for block in structure.blocks if entries & set(block.entries.flat)]
        levels = sum(len(block.effects) for block in sharing)
        is_few = levels < len(structure.start) and levels <= Coefficients.of(structure).count
        if is_few and all(_is_mimicked(block, structure) for block in sharing):
            found += factor.places.tolist()
    return found


def _is_mimicked(block: Block, structure: Structure) -> bool:
    effects = np.random.default_rng(0).normal(size=(len(block.effects), len(block.entries)))
    return all(_is_spanned(use.in_rows(effects), structure.terms[use.term]) for use in block.uses)


def _is_spanned(column: np.ndarray, term: Term) -> bool:
    # Not a design that only multiplies effects, as the basis of a small smooth does.
    assert term.outer is not None
    fixed = [x for i, x in enumerate(term.designs) if symbol("predictor", i) in term.outer.symbols]
    design = side_by_side([np.ones((term.size, 1)), *(x.matrix for x in fixed)])
    rest = column - design @ least_squares(design, column)
    return bool(norm(rest) < _SPANNED * norm(column))
