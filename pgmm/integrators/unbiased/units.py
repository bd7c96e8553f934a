"""Sets of rows that each get a likelihood of their own, and the effects that are integrated out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pgmm.integrators.unbiased.parts import Parts
from pgmm.structure.clusters import components


@dataclass(frozen=True)
class Units:
    """``count`` units, which share no effect that ``is_free``. The other effects are given.

    ``of_rows`` has an array for each term, with -1 for a row that is left out.
    """

    count: int
    of_rows: Sequence[np.ndarray]
    is_free: np.ndarray

    @classmethod
    def clusters(cls, parts: Parts) -> Units:
        """The structure's clusters, with all effects integrated out."""
        structure = parts.structure
        of_rows = [structure.cluster_of(term) for term in parts.terms]
        return cls(max(structure.cluster_count, 1), of_rows, np.ones(structure.effects.size, bool))

    @classmethod
    def groups(
        cls, parts: Parts, of_rows: Sequence[np.ndarray], count: int, integrates: bool
    ) -> Units:
        """Groups of the likelihood's rows. An effect that only one group sees is integrated out,
        if it ``integrates`` any, and so are all that its prior links it to.
        """
        size = parts.structure.effects.size
        owner = _owners(parts, of_rows, count) if integrates and size else np.full(size, -1)
        completed = [
            owner[term.effects[0].clip(max=size - 1)]
            if term.role == "prior" and term.effects and term.fields is None
            else rows
            for term, rows in zip(parts.terms, of_rows, strict=True)
        ]
        return cls(count, completed, owner >= 0)


def _owners(parts: Parts, of_rows: Sequence[np.ndarray], count: int) -> np.ndarray:
    """For each effect the one group that depends on it, or else -1."""
    structure, size = parts.structure, parts.structure.effects.size
    priors = [term for term in parts.terms if term.role == "prior"]
    own = [term for term in priors if term.effects and term.fields is None]
    linked = components(own, np.ones(size, bool))
    lowest, highest = np.full(linked.count, count), np.full(linked.count, -1)
    for term, rows in zip(parts.terms, of_rows, strict=True):
        for effects in term.effects if term.role == "likelihood" else ():
            if effects[0] < size:
                np.minimum.at(lowest, linked.of[effects], rows)
                np.maximum.at(highest, linked.of[effects], rows)
    # A field reaches all rows. A prior with rows of any other kind cannot be cut into groups.
    for field in parts.fields:
        highest[linked.of[field.sources]] = -1
    for term in priors:
        if not term.effects or term.fields is not None:
            highest[linked.of[structure.effects.slices[term.source]]] = -1
    return np.where(lowest == highest, lowest, -1)[linked.of]
