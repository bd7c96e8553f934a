"""The groupings of a working model: its blocks of effects, as columns of ``Z``."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pgmm.algebra.expression import Symbol
from pgmm.structure.sparsity import dense
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.term import Term

# Related levels are rotated into independent ones, which takes dense matrices. Past these sizes
# they stay as they were fitted, as a field does.
_MOST_RELATED, _MOST_SOLVED = 600, 2 * 10**7


class Related(NamedTuple):
    """The sorted ``levels`` of a block that have rows, and a ``root`` of their covariance."""

    levels: np.ndarray
    root: np.ndarray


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
    """For a pedigree, a tree, a map or a matrix, whose precision has no parameters."""
    prior = next((x for x in structure.priors if x.name in block.names), None)
    if prior is None or len(prior.inputs) or len({id(use.basis) for use in block.uses}) > 1:
        return None
    levels, rank = np.unique(np.concatenate([use.level for use in block.uses])), len(block.effects)
    if rank != prior.precision.rank or len(levels) > min(_MOST_RELATED, _MOST_SOLVED / rank):
        return None
    basis = block.uses[0].basis
    columns = (
        1.0 * (np.arange(rank)[:, None] == levels) if basis is None else dense(basis[levels]).T
    )
    values, vectors = np.linalg.eigh(columns.T @ prior.precision.at().solve(columns))
    return Related(levels, vectors * np.sqrt(values.clip(0)))


def loose_effects(structure: Structure, term: Term) -> list[Symbol]:
    """Those that reach its rows through no block. A field stays as it was fitted."""
    leaves = (leaf for leaf in (term.outer or term.density).symbols if leaf.kind == "effect")
    own = (leaf for leaf in leaves if term.effects[leaf.index][0] < structure.effects.size)
    return sorted(own, key=lambda leaf: leaf.index)
