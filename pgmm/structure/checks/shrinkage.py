"""Tell coefficients that have a shrinkage prior from random effects, by the rows that see them."""

from __future__ import annotations

import numpy as np
from pytensor.graph.basic import Variable

from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure

_MOST_ROWS = 0.9  # a share of the rows that no cluster has, and that every coefficient reaches
_SMOOTH = 8  # columns from which a design with one prior sd is taken for the basis of a smooth


def check_guess(structure: Structure) -> None:
    """Refuse to take regression coefficients with a shrinkage prior for effects, unasked."""
    guessed = structure.roles.effects
    if slopes := [rv for rv in guessed if _is_coefficients(structure, rv)]:
        rest = [rv.name for rv in guessed if rv not in slopes]
        keep = f"effects={rest} to keep it as a parameter, or " if rest else ""
        raise StructureError(
            f"It is not clear which of {quote(guessed)} are random effects: {quote(slopes)} acts "
            f"on all rows alike, as regression coefficients do. Pass {keep}"
            f"effects={[rv.name for rv in guessed]} to integrate it out."
        )


def _is_coefficients(structure: Structure, rv: Variable) -> bool:
    """Whether nearly all rows see a scalar, or several elements of a vector and one in common."""
    at = structure.effects.slices[rv.name]
    if rv.ndim > 1 or structure.model.rvs_to_transforms[rv] is not None:
        return False
    if not rv.ndim:
        terms = [term for term in structure.terms if term.role == "likelihood"]
        seen = sum((effect == at.start).sum() for term in terms for effect in term.effects)
        return bool(seen > _MOST_ROWS * sum(term.size for term in terms))
    for field in structure.fields.members if structure.fields else ():
        is_own = np.array_equal(field.sources, np.arange(at.start, at.stop))
        is_regression = len(field.parameters) <= 1 and field.size >= 2 * len(field.sources)
        if is_own and is_regression and len(field.sources) < _SMOOTH:
            return True
    rows, uses = 0, np.zeros(at.stop - at.start)
    for term in (t for t in structure.terms if t.role == "likelihood" and len(t.effects) > 1):
        own = [e for e in term.effects if at.start <= e[0] < at.stop]
        if own:
            rows += term.size
        if len(own) > 1:
            uses += np.bincount(np.concatenate(own), minlength=at.stop)[at]
    # With under two rows for each element, one that most rows share proves nothing.
    return bool(uses.max(initial=0) > _MOST_ROWS * max(rows, 2 * len(uses)))
