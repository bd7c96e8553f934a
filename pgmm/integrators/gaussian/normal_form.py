"""Prove from the algebra that a model is linear Gaussian, however it is spelled."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative, is_affine, substitute
from pgmm.algebra.expression import (
    ONE,
    ZERO,
    Expr,
    Symbol,
    factors,
    product,
    scaled,
    symbol,
    variable,
    walk,
)
from pgmm.algebra.functions import log
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term

_RESIDUAL = symbol("residual", 0)
_POINTS = 6
_PARAMETERS, _EFFECTS = ("input", "predictor"), ("random", "effect")


@dataclass(frozen=True)
class NormalForm:
    """A row's log density as

        rest - weight * residual^2 / (2 variance)

    where ``residual = response - sum of covariate * symbol``. Only the ``variance`` and the
    ``rest`` depend on the parameters.

    Attributes
    ----------
    mean, random
        The covariate of each symbol for the parameters, and of each for the effects.
    """

    response: Expr
    mean: dict[Symbol, Expr]
    random: dict[Symbol, Expr]
    variance: Expr
    weight: Expr
    rest: Expr


def parameter_symbols(x: Expr) -> list[Symbol]:
    """The symbols through which the parameters reach an expression, in a fixed order."""
    return _symbols(x, _PARAMETERS)


def _symbols(x: Expr, kinds: tuple[str, ...]) -> list[Symbol]:
    return sorted((s for s in x.symbols if s.kind in kinds), key=lambda s: (s.kind, s.index))


def _is_data(x: Expr) -> bool:
    return x.kinds <= {"column"}


def normal_form(term: Term) -> NormalForm | None:
    """``None`` if no proof was found that its rows are normal, with a linear mean."""
    return _normal_form(term.outer or term.density)


@lru_cache(maxsize=256)
def _normal_form(density: Expr) -> NormalForm | None:
    squared = (base for x in walk([density]) for base, power in factors(x) if power == 2)
    return next(filter(None, (_with_residual(density, base) for base in squared)), None)


def _with_residual(density: Expr, residual: Expr) -> NormalForm | None:
    density = substitute(density, {residual: _RESIDUAL})
    slope = derivative(density, _RESIDUAL)
    curvature = -derivative(slope, _RESIDUAL)
    if _symbols(density, _EFFECTS) or "residual" in curvature.kinds or curvature is ZERO:
        return None
    if substitute(slope, {_RESIDUAL: ZERO}) is not ZERO:
        return None

    number, curvature = scaled(curvature)
    weight = product((base, power) for base, power in factors(curvature) if _is_data(base))
    if weight is ONE:
        variance = 1 / (number * curvature)
    else:
        variance, weight = weight / curvature, number * weight
    effects = _symbols(residual, _EFFECTS)
    if not (is_affine(residual, "random") and is_affine(residual, "effect")):
        return None
    fixed = substitute(residual, {variable(s): ZERO for s in effects})
    mean = {s: -derivative(fixed, variable(s)) for s in parameter_symbols(fixed)}
    random = {s: -derivative(residual, variable(s)) for s in effects}
    if not all(map(_is_data, mean.values())) or any(_symbols(x, _EFFECTS) for x in random.values()):
        return None
    # A switch on a parameter has no derivative, but is not linear.
    if any(x.op == "switch" and not _is_data(x.args[0]) for x in walk([residual])):
        return None
    response = substitute(fixed, {variable(s): ZERO for s in mean})
    # Most often every covariate then has the sign that it has in the data.
    sign = -1 if -ONE in [*random.values(), *mean.values()][:1] else 1
    return NormalForm(
        response=sign * response,
        mean={s: sign * x for s, x in mean.items()},
        random={s: sign * x for s, x in random.items()},
        variance=variance,
        weight=weight,
        rest=substitute(density, {_RESIDUAL: ZERO}),
    )


class Normaliser(NamedTuple):
    """A form's ``rest`` as ``constant - frequency * log(variance) / 2``, by row or for all."""

    constant: np.ndarray
    frequency: np.ndarray


def normaliser(structure: Structure, term: Term, form: NormalForm) -> Normaliser | None:
    """``None`` if the ``rest`` is not of that kind.

    The log of an sd is rewritten in ways that no longer cancel, so the two are compared at some
    generic points, once it is known that they depend on the same parameters.
    """
    if not _sources(structure, form.rest) <= _sources(structure, form.variance):
        return None
    steps = np.cos(
        np.outer(np.arange(1, _POINTS + 1), np.sqrt(2 + np.arange(len(structure.start))))
    )
    lookup = term.lookup(structure.inputs(structure.start + steps / 3), np.zeros(0))
    rest, logs = Evaluator([form.rest, -log(form.variance) / 2])(lookup)
    rest, logs, _ = np.broadcast_arrays(rest, logs, np.zeros((_POINTS, 1)))
    is_valid = np.isfinite(rest + logs).all(axis=1)
    if is_valid.sum() < _POINTS / 2:
        return None
    rest, logs = rest[is_valid], logs[is_valid]
    rises, changes = rest[1:] - rest[0], logs[1:] - logs[0]
    squares = (changes**2).sum(axis=0)
    frequency = np.divide(
        (rises * changes).sum(axis=0), squares, out=0 * squares + 1, where=squares > 0
    )
    frequency = np.where(np.abs(frequency - frequency.round()) < 1e-9, frequency.round(), frequency)
    if (
        np.abs(rises - frequency * changes) > 1e-9 * np.abs(rises) + 1e-12 * (1 + np.abs(rest[0]))
    ).any():
        return None
    return Normaliser(rest[0] - frequency * logs[0], frequency)


def _sources(structure: Structure, x: Expr) -> set[Symbol]:
    """The parameters and the predictors that an expression depends on."""
    found: set[Symbol] = set()
    for leaf in parameter_symbols(x):
        found |= (
            structure.inputs.expressions[leaf.index].symbols if leaf.kind == "input" else {leaf}
        )
    return found


def normalisers(structure: Structure) -> dict[int, Normaliser | None]:
    """For each term of the likelihood, by its place. It is for `Structure.derived`."""
    terms = {i: term for i, term in enumerate(structure.terms) if term.role == "likelihood"}
    forms = {i: normal_form(term) for i, term in terms.items()}
    return {i: normaliser(structure, terms[i], form) if form else None for i, form in forms.items()}


def _is_gaussian(term: Term) -> bool:
    if term.role == "check":
        return not term.effects
    if term.role == "likelihood":
        return normal_form(term) is not None
    slopes = (derivative(term.density, symbol("effect", j)) for j in range(len(term.effects)))
    has_kink = any(x.op == "switch" and "effect" in x.args[0].kinds for x in walk([term.density]))
    return not has_kink and all(is_affine(slope, "effect") for slope in slopes)


def is_linear_gaussian(structure: Structure) -> bool:
    """Whether the effects and the responses are normal, with a mean that is linear in both them
    and its coefficients. Laplace's method is then exact, and REML has its classical meaning.
    """
    return all(map(_is_gaussian, structure.terms)) and all(structure.derived(normalisers).values())


def mean_coefficients(structure: Structure) -> np.ndarray:
    """The coordinates of ``theta`` that move a linear Gaussian model's mean and nothing else.

    The coefficients of a residual sd are not among them, and nor are aliased ones.
    """
    in_variance = np.zeros(structure.inputs.size, bool)
    for term in structure.terms:
        if term.role == "likelihood" and (form := normal_form(term)):
            for leaf in parameter_symbols(form.variance):
                in_variance[term.inputs_of(leaf)] = True
    jacobian = structure.inputs.jacobian(structure.generic_theta)
    is_chosen = structure.is_coefficient & ~jacobian[in_variance].any(axis=0)
    is_chosen[list(structure.aliased)] = False
    return np.flatnonzero(is_chosen)
