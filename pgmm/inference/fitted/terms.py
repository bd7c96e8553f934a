"""The hypothesis that each term of a model has no effect, as contrasts of the estimates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import null_space, orth

from pgmm.inference.maximum.solution import Solution
from pgmm.models import formula_of
from pgmm.models.declare.fixed_terms import FixedPart, FixedTerm
from pgmm.models.declare.moments import moments
from pgmm.structure.structure import Structure

TYPES = (2, 3)
_ROUNDING = 1e-8  # an entry of a contrast, or a singular value, relative to the largest

type Hypotheses = dict[str, np.ndarray]


def term_hypotheses(solution: Solution, table: pd.DataFrame, kind: int) -> Hypotheses:
    """Contrasts (row, element of the ``table``) by term. Without a formula, by variable."""
    structure, slices = solution.structure, solution.estimands.vector.slices
    formula, found = formula_of(structure.model), {}
    for name in formula.fixed if formula else structure.parameters.shapes:
        if name not in structure.parameters.shapes:
            continue
        own = 1.0 * (
            np.arange(slices[name].start, slices[name].stop)[:, None]
            == table["position"].to_numpy()
        )
        aliased, idle = _idle(structure, name)
        if formula:
            part, prefix = formula.fixed[name], f"{name.removeprefix('beta_')}: "
            terms = (
                _type_three(part, idle[: len(part.names)])
                if kind == 3
                else _type_two(part, structure)
            )
            # A categorical response has a row of coefficients for each level, and all are tested.
            levels = np.eye(len(own) // len(part.names))
            for term, contrasts in terms:
                # A dispersion of one, or a share of zeros of a half, is no null hypothesis.
                contrasts = contrasts if name == "beta" else _without_level(contrasts, part)
                estimable = _estimable(np.kron(levels, contrasts), aliased, idle)
                found[term if name == "beta" else prefix + term] = estimable @ own
        elif (own @ (table["role"] == "fixed").to_numpy()).all():
            found[name] = _estimable(np.eye(len(own)), aliased, idle) @ own
    return found


def pack_hypotheses(hypotheses: Hypotheses) -> xr.Dataset:
    arrays = {str(i): ((f"row{i}", "element"), x) for i, x in enumerate(hypotheses.values())}
    return xr.Dataset(arrays, attrs={"terms": list(hypotheses)})


def unpack_hypotheses(group: xr.Dataset) -> Hypotheses:
    return {term: group[str(i)].values for i, term in enumerate(group.attrs["terms"])}


def _without_level(contrasts: np.ndarray, part: FixedPart) -> np.ndarray:
    """Those of their combinations that a shift of the whole predictor leaves as they are."""
    shifts = _cleaned(contrasts, part.constant[:, None]) if part.constant.any() else np.zeros(0)
    return null_space(shifts.T).T @ contrasts if shifts.any() else contrasts


def _containing(part: FixedPart, term: FixedTerm) -> np.ndarray:
    """Which columns are of the term itself, or of its interactions with factors."""
    found = np.zeros(len(part.names), bool)
    for other in part.terms.values():
        has_same_numbers = set(term.numbers) == set(other.numbers)
        found[other.columns] = has_same_numbers and set(term.variables) <= set(other.variables)
    return found


def _type_three(part: FixedPart, idle: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each term's coefficients, averaged over the levels of the factors that it meets.

    With empty cells, as in SAS, it takes as little of those interactions as makes it estimable.
    Satterthwaite's df depend a little on the basis of a hypothesis. This one is lmerTest's, but for
    levels in sorted order, so that no coding changes it.
    """
    if not idle.size:
        yield from ((name, part.difference_coding[x.columns]) for name, x in part.terms.items())
        return
    coding = part.sum_coding
    moved = _cleaned(coding, idle)
    for name, term in part.terms.items():
        is_higher = _containing(part, term)
        is_higher[term.columns] = False
        own = part.difference_coding[term.columns]
        shares = _cleaned(own, idle) @ np.linalg.pinv(moved[is_higher], _ROUNDING)
        yield name, own - shares @ coding[is_higher]


def _type_two(part: FixedPart, structure: Structure) -> Iterator[tuple[str, np.ndarray]]:
    """What each term's columns add to those of the terms that do not contain it."""
    design = part.fitted_matrix(lambda name: structure.data[structure.model[name]])
    # An ordinal model's cutpoints stand for an intercept, which every term comes after.
    mean, root = moments(design, None)
    if not part.has_hidden_intercept:
        root = np.vstack([mean, root])
    lengths = np.linalg.norm(root, axis=0).clip(1e-300)
    for name, term in part.terms.items():
        is_other = ~_containing(part, term)
        basis = orth(root[:, is_other] / lengths[is_other], _ROUNDING)
        rest = root / lengths - basis @ (basis.T @ root / lengths)
        rest[:, is_other] = 0
        left, values, _ = np.linalg.svd(rest[:, term.columns], full_matrices=False)
        yield name, left[:, values > _ROUNDING].T @ rest * lengths


def _idle(structure: Structure, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A variable's aliased elements, and for each a change in it that changes nothing."""
    at = structure.parameters.slices[name]
    aliased = np.array([j for j in structure.aliased if at.start <= j < at.stop], int)
    return aliased - at.start, structure.inputs.basis[at][:, aliased]


def _cleaned(contrasts: np.ndarray, idle: np.ndarray) -> np.ndarray:
    """``contrasts @ idle`` in columns of about unit size, without its rounding error."""
    sizes = np.abs(idle).max(axis=0, initial=0)
    product = contrasts @ idle / sizes
    return np.where(np.abs(product) > _ROUNDING, product, 0)


def _estimable(contrasts: np.ndarray, aliased: np.ndarray, idle: np.ndarray) -> np.ndarray:
    """The combinations of the contrasts that aliased columns leave determined."""
    if len(aliased) and len(contrasts):
        contrasts = null_space(_cleaned(contrasts, idle).T, _ROUNDING).T @ contrasts
        contrasts[:, aliased] = 0
    return contrasts
