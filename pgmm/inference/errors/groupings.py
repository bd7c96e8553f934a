"""The groupings of a working model: its blocks of effects, as columns of ``Z``."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pgmm.algebra.expression import Symbol
from pgmm.structure.clusters import Clusters
from pgmm.structure.sparsity import dense
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.prior import Prior
from pgmm.structure.terms.term import Term

# Related levels are rotated into independent ones, which takes a dense matrix for each connected
# part. Past this work, or this many solved numbers, they stay as they were fitted, as a field does.
_MOST_ROTATED, _MOST_SOLVED = 600**3, 2 * 10**7
_ROUNDING = 1e-9  # an eigenvalue of their covariance, beside the largest, that is zero


class Related(NamedTuple):
    """A block's sorted ``levels`` that have rows, which its ``prior`` joins in ``parts``."""

    prior: Prior
    levels: np.ndarray
    parts: Clusters
    basis: Any

    def root(self, inputs: np.ndarray) -> Any:
        """``R``, for their covariance ``K = R R'``."""
        values, vectors = self._spectra(inputs)
        return self._sparse(vectors * np.sqrt(values.clip(0))[:, None])

    def change(self, inputs: np.ndarray, moved: np.ndarray) -> Any:
        """That in ``K`` from ``inputs`` to ``moved``, in the independent levels."""
        values, vectors = self._spectra(inputs)
        is_kept = values > _ROUNDING * values.max()
        white = vectors / np.sqrt(np.where(is_kept, values, np.inf))[:, None]
        change = self._covariances(moved) - self._covariances(inputs)
        return self._sparse(white.mT @ change @ white)

    def _covariances(self, inputs: np.ndarray) -> np.ndarray:
        """(part, slot, slot). The parts are independent, so they share their solves."""
        parts, rank, count = self.parts, self.prior.precision.rank, len(self.levels)
        picks = sparse.eye_array(rank, format="csr") if self.basis is None else self.basis
        slots = sparse.csr_array((np.ones(count), (np.arange(count), parts.slot)))
        solved = self.prior.at(inputs).solve(dense(picks[self.levels].T @ slots))
        found = np.zeros((parts.count, parts.dimension, parts.dimension))
        found[parts.of, parts.slot] = picks[self.levels] @ solved
        return found

    def _spectra(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In falling order, so that a small part has its variance in the slots that it fills."""
        values, vectors = np.linalg.eigh(self._covariances(inputs))
        return values[:, ::-1], vectors[..., ::-1]

    def _sparse(self, matrices: np.ndarray) -> Any:
        places = self.parts.of * self.parts.dimension + self.parts.slot
        return sparse.block_diag(list(map(sparse.coo_array, matrices)), "csr")[places][:, places]


@dataclass(frozen=True)
class Grouping:
    """The ``levels`` of one block of effects, each with ``width`` columns of ``Z``.

    Attributes
    ----------
    block
        ``None`` for a variable whose effects do not enter through a covariance factor.
    effects : (level,)
        The first of each level's, in the flat vector. Related levels all stand with one.
    start
        The first column of ``Z``.
    related
        If a known covariance joins the levels. They are then only those that have rows.
    """

    block: Block | None
    effects: np.ndarray
    width: int
    start: int
    related: Related | None = None

    @property
    def levels(self) -> int:
        return len(self.effects)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.levels * self.width)

    def part(self, x: np.ndarray) -> np.ndarray:
        """(member, level, covariate, ...) from (member, column of Z, ...)."""
        return x[:, self.columns].reshape(len(x), self.levels, self.width, *x.shape[2:])


def groupings_of(structure: Structure) -> tuple[Grouping, ...]:
    """Those with the most levels come first. It is for `Structure.derived`."""
    found = []
    for block in structure.blocks:
        first, width = block.effects[:, 0], len(block.entries)
        if structure.has_independent_levels(block):
            found.append(Grouping(block, first, width, 0))
        elif related := _related(structure, block):
            found.append(Grouping(block, first[:1].repeat(len(related.levels)), width, 0, related))
    loose = {
        structure.effects.owner(term.effects[leaf.index][0])[0]
        for term in structure.terms
        if term.role == "likelihood"
        for leaf in loose_effects(structure, term)
    }
    slices = (at for name, at in structure.effects.slices.items() if name in loose)
    found += [Grouping(None, np.arange(at.start, at.stop), 1, 0) for at in slices]
    groupings: list[Grouping] = []
    for each in sorted(found, key=lambda each: -each.levels):
        groupings.append(replace(each, start=groupings[-1].columns.stop if groupings else 0))
    return tuple(groupings)


def is_grouped(structure: Structure, effect: int) -> bool:
    """Whether the effect at this place is one of a working model's independent levels."""
    groupings = (x for x in structure.derived(groupings_of) if not x.related)
    return any(effect in (x.block.effects if x.block else x.effects) for x in groupings)


def _related(structure: Structure, block: Block) -> Related | None:
    """For a pedigree, a tree, a map, a matrix, a series or a field."""
    prior = next((x for x in structure.priors if x.name in block.names), None)
    if prior is None or len({id(use.basis) for use in block.uses}) > 1:
        return None
    if len(block.effects) != prior.precision.rank:
        return None
    levels = np.unique(np.concatenate([use.level for use in block.uses]))
    basis = block.uses[0].basis
    pattern, labels = prior.precision.pattern, 0 * levels
    if basis is None:
        labels = connected_components(pattern.matrix(np.ones(len(pattern))))[1][levels]
    parts = Clusters.from_labels(labels, np.ones(len(levels), bool))
    work, solved = parts.count * parts.dimension**3, parts.dimension * pattern.size
    is_small = work <= _MOST_ROTATED and solved <= _MOST_SOLVED
    return Related(prior, levels, parts, basis) if is_small else None


def loose_effects(structure: Structure, term: Term) -> list[Symbol]:
    """Those that reach its rows through no block. A field stays as it was fitted."""
    leaves = (leaf for leaf in (term.outer or term.density).symbols if leaf.kind == "effect")
    own = (leaf for leaf in leaves if term.effects[leaf.index][0] < structure.effects.size)
    return sorted(own, key=lambda leaf: leaf.index)
