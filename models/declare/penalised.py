"""The penalised terms of a predictor: learnt from the fitted rows, and applied to new ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmm.structure.sparsity import side_by_side
from pgmm.structure.terms.whitening import ordered_root

from ..formula.syntax import TermCall
from ..terms.contract import PenalisedTerm, TermDesign, TermRows
from ..terms.kinds import LEARNERS
from .moments import moments

ALIASED = 1e-7  # the share of a column's length that is left beside the columns before it


@dataclass(frozen=True)
class Learnt:
    """A term, and which of its unpenalised columns no earlier term of the predictor holds."""

    call: TermCall
    term: PenalisedTerm
    is_own: np.ndarray

    @property
    def coefficients(self) -> list[str]:
        return [name for name, own in zip(self.term.unpenalised, self.is_own, strict=True) if own]

    def design(self, rows: TermRows) -> TermDesign:
        return self.without_aliased(self.term.design(rows))

    def without_aliased(self, design: TermDesign) -> TermDesign:
        if design.unpenalised is None or not self.is_own.any():
            return replace(design, unpenalised=None)
        if self.is_own.all():
            return design
        return replace(design, unpenalised=design.unpenalised[:, self.is_own])


def learn_terms(
    calls: Sequence[TermCall],
    rows_of: Callable[[TermCall], TermRows],
    fixed: Any,
    has_cutpoints: bool,
) -> list[tuple[Learnt, TermDesign]]:
    """Each term of the calls, beside the ``fixed`` design matrix.

    In ``x + s(x)`` or ``s(x) + s(x, z)`` two terms have a straight line in x. The first keeps it.
    """
    found = [
        (call, *each) for call in calls for each in LEARNERS[call.function](call, rows_of(call))
    ]
    free = [design.unpenalised for *_, design in found if design.unpenalised is not None]
    is_own = _is_independent(fixed, free, has_cutpoints) if free else np.ones(0, bool)
    terms, start = [], 0
    for call, term, design in found:
        learnt = Learnt(call, term, is_own[start : start + len(term.unpenalised)])
        terms.append((learnt, learnt.without_aliased(design)))
        start += len(term.unpenalised)
    return terms


def _is_independent(fixed: Any, others: list[np.ndarray], has_cutpoints: bool) -> np.ndarray:
    """Whether each column of ``others`` adds to those before it. Cutpoints stand for a constant."""
    mean, spread = moments(side_by_side([fixed, *others]), None)
    columns = np.vstack([0 * mean if has_cutpoints else mean, spread])
    negligible = ALIASED * np.linalg.norm(spread, axis=0) + 1e-12 * np.abs(mean)
    return ordered_root(columns, negligible).diagonal()[fixed.shape[1] :] > 0
