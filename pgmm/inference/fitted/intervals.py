"""Intervals for the effects, and for any other array that depends on them, as plain arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from scipy.special import erf, roots_hermitenorm

from pgmm.algebra.calculus import Evaluator, derivative, is_affine
from pgmm.algebra.expression import symbol
from pgmm.arguments import check_choice, normal_quantile
from pgmm.inference.errors.errors import Errors, asymptotic
from pgmm.inference.errors.reach import Reach
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.simulate import Simulator
from pgmm.results.wald import t_quantile
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.reading import bind
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced

Kind = Literal["naive", "adjusted", "mixture", "propagated"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Interval:
    """``mean`` plus and minus ``half``. ``sd`` is that of the error in ``mean``, on ``df``."""

    mean: np.ndarray
    sd: np.ndarray
    half: np.ndarray
    df: Any = np.inf

    @classmethod
    def normal(cls, mean: np.ndarray, variance: np.ndarray, prob: float) -> Interval:
        sd = np.sqrt(np.maximum(variance, 0))
        return cls(mean, sd, normal_quantile(prob) * sd)

    @property
    def lower(self) -> np.ndarray:
        return self.mean - self.half

    @property
    def upper(self) -> np.ndarray:
        return self.mean + self.half

    def covers(self, truth: np.ndarray) -> np.ndarray:
        return np.abs(truth - self.mean) <= self.half


def naive(solution: Solution, xs: Sequence[Traced], prob: float) -> list[Interval]:
    """From the conditional moments alone, as if the parameters were known."""
    structure, theta = solution.structure, solution.theta
    conditional = solution.integral.conditional(theta)
    return [Interval.normal(*conditional.moments(structure, x, theta), prob) for x in xs]


def propagated(
    solution: Solution, errors: Errors, xs: Sequence[Traced], prob: float
) -> list[Interval]:
    """With the variance ``Var(x | y) + J Cov(theta) J'``, where ``J = d E[x | y] / d theta``.

    ``xs`` are traced arrays, such as ``structure.user_effects.values()`` or a linear predictor.
    """
    if not xs:
        return []

    def moments(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        conditional = solution.integral.conditional(theta)
        pairs = [conditional.moments(solution.structure, x, theta) for x in xs]
        means, variances = zip(*pairs, strict=True)
        return np.concatenate(means, None), np.concatenate(variances, None)

    variance, df = errors.spread(moments, Reach.of(solution.structure, xs))
    sd = np.sqrt(np.maximum(variance, 0))
    flat = np.array(
        np.broadcast_arrays(moments(solution.theta)[0], sd, t_quantile(prob, df) * sd, df)
    )
    parts = np.split(flat, np.cumsum([x.size for x in xs])[:-1], axis=1)
    return [Interval(*part.reshape(4, *x.shape)) for part, x in zip(parts, xs, strict=True)]


def adjusted(solution: Solution, prob: float) -> Interval:
    """With the variance ``lambda + sigma**2 / m``. It assumes what `check_intercept` checks."""
    (plain,) = naive(solution, list(solution.structure.user_effects.values()), prob)
    return Interval.normal(plain.mean, plain.sd**2 + _shared_variance(solution), prob)


def mixture(solution: Solution, prob: float) -> Interval:
    """From ``N(0, v(u) / n + sigma**2 / m)`` mixed over the effect's distribution.

    It assumes what `check_intercept` and `check_canonical` check. A cluster without rows gets the
    adjusted interval.
    """
    structure, theta = solution.structure, solution.theta
    plain, sigma = adjusted(solution, prob), _spread(structure, theta).item(0)
    nodes, weights = roots_hermitenorm(int(min(7 + 3 * sigma**2, 61)))
    weights = weights / weights.sum()
    information = _information(structure, theta, nodes)  # (node, cluster), on the standard scale
    with np.errstate(divide="ignore", invalid="ignore"):
        sds = np.sqrt(sigma**2 / information.clip(1e-300) + _shared_variance(solution))
    half = np.zeros(sds.shape[1])
    for _ in range(200):  # the coverage is concave in the width, so Newton climbs from zero
        ratio = half / sds
        short = prob - weights @ erf(ratio / np.sqrt(2))
        half += short / (weights @ (np.sqrt(2 / np.pi) * np.exp(-(ratio**2) / 2) / sds))
        if short.max() < 1e-7:
            break
    seen, shape = information.any(axis=0).reshape(plain.sd.shape), plain.sd.shape
    sd = np.sqrt(weights @ np.minimum(sds, 1e150) ** 2).reshape(shape)
    return Interval(
        plain.mean, np.where(seen, sd, plain.sd), np.where(seen, half.reshape(shape), plain.half)
    )


def of_effects(
    solution: Solution, kind: Kind, prob: float, check: bool = True, errors: Errors | None = None
) -> list[Interval]:
    """An interval for each of ``structure.user_effects``, by default with asymptotic ``errors``.

    ``check=False`` is for a caller that knows the formula to hold, as a study of one design does.
    """
    check_choice("interval", kind, KINDS)
    structure, effects = solution.structure, list(solution.structure.user_effects.values())
    if kind == "naive":
        return naive(solution, effects, prob)
    if kind == "propagated":
        return propagated(solution, errors or asymptotic(solution), effects, prob)
    if check:
        check_intercept(structure, kind)
    if check and kind == "mixture":
        check_canonical(structure)
    return [(adjusted if kind == "adjusted" else mixture)(solution, prob)]


def _spread(structure: Structure, theta: np.ndarray) -> np.ndarray:
    (x,) = structure.user_effects.values()
    return np.abs(structure.evaluate(x, theta, np.ones(structure.effects.size))).ravel()


def _reached(structure: Structure) -> np.ndarray:
    """Whether each effect is in a row of the likelihood."""
    reached = np.zeros(structure.effects.size, bool)
    for term in structure.terms:
        if term.role == "likelihood" and term.effects:
            reached[term.effects[0]] = True
    return reached


def _shared_variance(solution: Solution) -> float:
    structure = solution.structure
    return float(_spread(structure, solution.theta)[0] ** 2 / _reached(structure).sum())


def _information(structure: Structure, theta: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Minus the second derivative of each effect's log likelihood at each node."""
    size, inputs, u = structure.effects.size, structure.inputs(theta), symbol("effect", 0)
    total = np.zeros((len(nodes), size))
    for term in structure.terms:
        if term.role != "likelihood" or not term.effects:
            continue
        curvature = Evaluator([derivative(derivative(term.density, u), u)])
        lookup = term.lookup(inputs, structure.effects_start)
        known = {leaf: lookup(leaf) for leaf in term.density.symbols}
        for k, node in enumerate(nodes):
            (rows,) = curvature((known | dict.fromkeys(u.symbols, node)).__getitem__)
            total[k] -= np.bincount(term.effects[0], np.broadcast_to(rows, term.size), size)
    return total


def _refusal(kind: str, reason: str) -> StructureError:
    return StructureError(f"The {kind} interval {reason}. Use interval='propagated'.")


def check_intercept(structure: Structure, kind: str = "adjusted") -> None:
    """Refuse all but one normal effect, whose mean is the only cluster-level term."""
    (rv, *others), (name, x) = structure.roles.effects, next(iter(structure.user_effects.items()))
    if others or structure.clusters.dimension > 1:
        raise _refusal(kind, "is for a single random intercept, and these clusters have more")
    theta = structure.generic_theta
    is_normal = distribution(rv)[0] == "normal" and all(is_affine(p, "effect") for p in x.pieces)
    if not is_normal or structure.evaluate(x, theta, 0 * structure.effects_start).any():
        raise _refusal(kind, f"needs {name!r} to be normal with a mean of zero")
    if np.ptp(spread := _spread(structure, theta)) > 1e-9 * spread[0]:
        raise _refusal(kind, f"needs all of {name!r} to have the same sd")
    shifts = _cluster_level(structure, theta)[:, _reached(structure)]
    if np.abs(shifts).max(initial=0) < 1e-6:
        raise _refusal(kind, f"needs a fixed term, such as an intercept, for the mean of {name!r}")
    if np.ptp(shifts, axis=1).max() > 1e-4 * np.abs(shifts).max():
        raise _refusal(
            kind,
            "needs the intercept to be the only cluster-level term, but this model has a "
            f"covariate that is constant within each cluster of {name!r}",
        )


def _cluster_level(structure: Structure, theta: np.ndarray) -> np.ndarray:
    """The shifts of the effects that a change in the parameters can undo: (shift, effect)."""
    terms = [term for term in structure.terms if term.role == "likelihood"]
    zero, size, step = np.zeros(structure.effects.size), structure.effects.size, 1e-5

    def slope(along: np.ndarray, shift: float) -> np.ndarray:
        up, down = (
            np.concatenate(
                [
                    t.log_density(structure.inputs(theta + h * along), zero + h * shift)
                    for t in terms
                ]
            )
            for h in (step, -step)
        )
        return (up - down) / (2 * step)

    owner = np.concatenate([t.effects[0] if t.effects else np.zeros(t.size, int) for t in terms])
    own = slope(0 * theta, 1)
    slopes = np.array([slope(unit, 0) for unit in np.eye(len(theta))])  # (parameter, row)
    weight = np.bincount(owner, own**2, size).clip(1e-300)
    shifts = np.array([np.bincount(owner, own * row, size) for row in slopes]) / weight
    within = slopes - shifts[:, owner] * own
    values, vectors = np.linalg.eigh(within @ within.T)
    return vectors[:, values < 1e-11 * (slopes**2).sum()].T @ shifts


def check_canonical(structure: Structure) -> None:
    """Refuse a model in which a row's information depends on its response."""
    theta, nodes = structure.generic_theta, np.array([0.3])
    replicate = Simulator(structure)(theta, np.random.default_rng(0))
    other = bind(structure.graphs, replicate.data)
    same = np.linalg.solve(other.inputs.basis, structure.inputs.basis @ theta)
    if not np.allclose(_information(structure, theta, nodes), _information(other, same, nodes)):
        raise _refusal("mixture", "needs a canonical link, such as the logit or the Poisson's log")
