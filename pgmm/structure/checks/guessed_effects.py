"""Check the guessed effects against the rows that see them."""

from __future__ import annotations

import numpy as np
from pytensor.graph.basic import Variable

from pgmm.structure.errors import UnclearEffects
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure

_MOST_ROWS = 0.9  # a share of the rows that no cluster has, and that every coefficient reaches
_SMOOTH = 8  # columns from which a design with one prior sd is taken for the basis of a smooth


def check_guess(structure: Structure) -> None:
    """Refuse to take for effects, unasked, what the rows show may as well be coefficients."""
    guessed = structure.roles.effects
    doubts = {
        rv: "acts on all rows alike, as regression coefficients do"
        for rv in guessed
        if _is_coefficients(structure, rv)
    }
    for pair in structure.roles.scaled_together:
        fewer, more = sorted(pair, key=lambda rv: np.prod(structure.effects.shapes[rv.name]))
        if _are_crossed(structure, fewer, more):
            doubts[fewer] = f"is crossed with {more.name!r}, as the difficulties of items are"
    if doubts:
        reasons = "; ".join(f"{rv.name!r} {reason}" for rv, reason in doubts.items())
        raise UnclearEffects(
            f"It is not clear which of {quote(guessed)} are random effects: {reasons}. Pass "
            f"effects={[rv.name for rv in guessed if rv not in doubts]} to keep it as a parameter, "
            f"or effects={[rv.name for rv in guessed]} to integrate it out.",
            [rv.name for rv in guessed if rv not in doubts],
        )


def _are_crossed(structure: Structure, fewer: Variable, more: Variable) -> bool:
    """Whether some element of the larger array meets several of the smaller in the rows."""
    for term in structure.terms:
        small, large = (
            [e for e in term.effects if at.start <= e[0] < at.stop]
            for at in (structure.effects.slices[rv.name] for rv in (fewer, more))
        )
        if small and large:
            pairs = np.unique([small[0], large[0]], axis=1)
            if pairs.shape[1] > len(np.unique(large[0])):
                return True
    return False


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
