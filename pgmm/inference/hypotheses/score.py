"""The score for an effect's variance at zero (Lin, 1997).

With ``a`` and ``b`` a row's first two derivatives in the effect, the score is the sum of ``a a'``
over the pairs of rows in a cluster, plus that of ``c = (a^2 + b) / 2`` over the rows. Rows are
independent under the null, so the pairs have the variance ``sum E[b] E[b']``, and only ``c`` is
correlated with the other parameters' scores. No variance is taken over clusters, which may be few.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative, substitute
from pgmm.algebra.expression import ZERO, Expr, Symbol, symbol, variable
from pgmm.differences import RELATIVE_STEP, jacobian
from pgmm.inference.maximum.newton import Optimum
from pgmm.structure.errors import StructureError
from pgmm.structure.responses.exponential_family import ETA, ExponentialRows, exponential_rows
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term
from pgmm.structure.tracing.arrays import Rows, columns
from pgmm.threads import CHUNK

_IDENTIFIED = 1e-4  # the share of the variance that must be left by the other parameters


class _Pairs:
    """Sums over the pairs of observations within each cluster. A row holds ``weight`` of them."""

    def __init__(self, clusters: int) -> None:
        self.sums, self.squares = np.zeros((2, clusters)), np.zeros(2)

    def add(self, owner: np.ndarray, weight: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        for i, x in enumerate((a, b)):
            self.sums[i] += np.bincount(owner, weight * x, self.sums.shape[1])
            self.squares[i] += (weight * x) @ x

    def totals(self) -> np.ndarray:
        return ((self.sums**2).sum(axis=1) - self.squares) / 2


def standardised_score(structure: Structure, null: Optimum) -> float:
    """The score over its sd, with the other parameters projected out. NaN if they leave nothing.

    An exponential family has the moments of ``c`` in closed form. For another, they are averages
    over the rows.
    """
    pairs = _Pairs(structure.effects.size)
    try:
        known = structure.derived(exponential_rows)
    except StructureError:
        total, variance, explained = _averaged(structure, null.theta, pairs)
    else:
        total, variance, explained = _expected(structure, known, null, pairs)
    total, variance = pairs.totals() + np.array([total, variance])
    left = variance - explained
    return float(total / np.sqrt(left)) if left > _IDENTIFIED * variance else np.nan


def _expected(
    structure: Structure, known: list[ExponentialRows], null: Optimum, pairs: _Pairs
) -> tuple[float, float, float]:
    """The sum of ``c``, its variance, and the part of that which the other scores explain."""
    sums = [
        _moments(structure, response, leaf, null, pairs)
        for response in known
        for leaf in columns(response.predictor)
        if leaf.kind == "effect"
    ]
    total, variance, *cross = np.sum(sums, axis=0)
    return total, variance, cross @ null.covariance() @ cross


def _moments(
    structure: Structure, response: ExponentialRows, effect: Symbol, null: Optimum, pairs: _Pairs
) -> np.ndarray:
    """For one response: the sum of ``c``, its variance, and its covariance with each score."""
    zero = {variable(effect): ZERO}
    eta, loading = substitute(response.predictor, zero), derivative(response.predictor, *zero)

    def rows(x: Expr, theta: np.ndarray = null.theta) -> np.ndarray:
        values = structure.evaluate(Rows((response.size,), (substitute(x, {ETA: eta}),)), theta)
        return np.where(np.isfinite(values), values, 0)  # 0 / 0 far in a link's tail

    # The score in eta is g (y - mean). A cumulant's derivative in eta is g times the next cumulant.
    mean, second = response.mean, response.variance
    g = derivative(mean, ETA) / second
    g_slope, third = derivative(g, ETA), derivative(second, ETA) / g
    weight, z = rows(response.weight), rows(loading)
    residual, information = rows(response.y - mean), rows(g**2 * second)
    gain, gain_slope = rows(g), rows(g_slope)
    pairs.add(effect.array, weight, z * gain * residual, z**2 * information)  # type: ignore[attr-defined]
    half = weight * z**2 / 2
    total = half @ ((gain * residual) ** 2 - information + gain_slope * residual)
    excess = rows(g**3 * derivative(third, ETA) + 2 * g**2 * g_slope * third + g_slope**2 * second)
    variance = (half * z**2 / 2) @ (2 * information**2 + excess)

    # A covariance with a score is the rate at which that parameter moves the expectation.
    def expectation(theta: np.ndarray) -> np.ndarray:
        spread = gain**2 * rows(second, theta)
        return spread if g_slope is ZERO else spread + gain_slope * rows(mean, theta)

    is_free, cross = null.directions.any(axis=1), np.zeros(len(null.theta))
    cross[is_free] = jacobian(
        lambda thetas: np.array([half @ expectation(theta) for theta in thetas]),
        null.theta,
        RELATIVE_STEP * np.eye(len(cross))[is_free],
    )
    return np.array([total, variance, *cross])


def _averaged(structure: Structure, theta: np.ndarray, pairs: _Pairs) -> tuple[float, float, float]:
    """As `_expected`, by the regression of ``c`` on the rows' other scores."""
    gram, totals = np.zeros((len(theta) + 1,) * 2), np.zeros(len(theta) + 1)
    for term, weight in _weighted_chunks(structure):
        share = np.divide(1, weight, out=np.zeros(term.size), where=weight > 0)
        a, b, *scores = _derivatives(structure, term, theta) * share
        if term.effects:
            pairs.add(term.effects[0], weight, a, b)
        rows = np.array([*scores, (a * a + b) / 2])
        gram += (rows * weight) @ rows.T
        totals += rows @ weight
    lengths = np.sqrt(gram.diagonal()[:-1]) + 1e-150
    inverse = np.linalg.pinv(gram[:-1, :-1] / lengths / lengths[:, None], 1e-10, True)
    slopes = inverse @ (gram[:-1, -1] / lengths) / lengths
    return totals[-1] - slopes @ totals[:-1], gram[-1, -1], float(slopes @ gram[:-1, -1])


def _weighted_chunks(structure: Structure) -> Iterator[tuple[Term, np.ndarray]]:
    """The likelihood's rows, a few at a time, with the number of observations each stands for."""
    for term in (term for term in structure.terms if term.role == "likelihood"):
        if (response := responses(structure).get(term.source)) is None:
            raise StructureError(
                f"The score test needs the rows' distribution, and {term.source!r} is a Potential. "
                "Use kind='lrt'."
            )
        weights = None if response.weights is None else response.weights.ravel()
        for start in range(0, term.size, CHUNK):
            part = term.select(np.arange(start, min(start + CHUNK, term.size)))
            yield part, np.ones(part.size) if weights is None else weights[part.positions]


def _derivatives(structure: Structure, term: Term, theta: np.ndarray) -> np.ndarray:
    """At an effect of zero: ``a``, ``b`` and the score of each parameter, (2 + parameter, row)."""
    u, inputs = symbol("effect", 0), structure.inputs
    leaves = [x for x in term.density.symbols if x.kind in ("input", "predictor")]
    slope = derivative(term.density, u)
    roots = [slope, derivative(slope, u), *(derivative(term.density, variable(x)) for x in leaves)]
    evaluate = Evaluator([substitute(root, {u: ZERO}) for root in roots])
    lookup = term.lookup(inputs(theta), structure.effects_start)
    a, b, *rates = (np.broadcast_to(x, term.size) for x in evaluate(lookup))
    scores = np.zeros((inputs.size, term.size))
    for leaf, rate in zip(leaves, rates, strict=True):
        design = term.designs[leaf.index].rows(slice(None)).T if leaf.kind == "predictor" else 1
        scores[term.inputs_of(leaf)] += rate * design
    return np.vstack([a, b, inputs.jacobian(theta).T @ scores])
