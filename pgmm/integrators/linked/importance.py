"""The exact likelihood of linked effects by importance sampling, to measure Laplace's error.

Weights over hundreds of effects are too uneven to average. So only the border is drawn, from
Laplace's Gaussian, and the largest factor is integrated by quadrature given each draw.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmm.algebra.calculus import substitute
from pgmm.algebra.expression import symbol
from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.base import Reference
from pgmm.integrators.control import climb, ladder
from pgmm.integrators.linked.cholesky import Factor
from pgmm.integrators.linked.coupled import Coupled, Point
from pgmm.kernel.kernel import ROUGH, Kernel
from pgmm.kernel.packs import Packs
from pgmm.kernel.rules import Plan
from pgmm.structure.clusters import Clusters
from pgmm.structure.structure import Structure
from pgmm.structure.terms import Term

_PAIRS = 8  # antithetic pairs of draws in a round
_ROUNDS = (4, 64)  # the most rounds, for a large and for a small model
_ROWS = 2e7  # rows times draws, which sets the rounds between those two
_ENOUGH = 0.1  # the doubt at which to stop, as a part of the error that is measured
_UNEVEN = 0.15  # the effective share of the draws below which their mean is not trusted


class Conditioned:
    """The inner clusters' integrals, with the border's effects written in as data columns."""

    def __init__(self, structure: Structure, inner: Clusters) -> None:
        self.inner, is_inner = inner, inner.of >= 0
        terms = [part for term in structure.terms for part in _by_kinds(term, is_inner)]
        # Rows without an inner effect make one more cluster in each of the structure's.
        owners = []
        for term in terms:
            own = [inner.of[e] for e in term.effects if is_inner[e[0]]]
            owners.append(own[0] if own else inner.count + structure.cluster_of(term))
        self.parent = np.concatenate([np.zeros(inner.count, int), range(structure.cluster_count)])
        self.parent[inner.of[is_inner]] = structure.clusters.of[is_inner]
        filled = np.zeros((len(self.parent), max(1, inner.dimension)), bool)
        filled[inner.of[is_inner], inner.slot[is_inner]] = True

        # Packing the border's own indices as its values shows where each goes.
        known = [_with_columns(term, is_inner) for term in terms]
        packs = Packs(known, owners, inner.slot.clip(0), filled, structure.inputs.scalars)
        self.kernel, self._cells = Kernel(packs), []
        for number, form in enumerate(packs.form.terms):
            for j in (leaf.index for leaf in form.density.symbols if leaf.kind == "border"):
                column = packs.arguments[f"data {number}"][:, j]
                self._cells.append((column, column.astype(np.intp)))

    def frames(self, inputs: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Fix the border at these effects, and search for the inner frames from the rest."""
        for column, index in self._cells:
            column[...] = effects.take(index)
        inner, own = self.inner, self.inner.of >= 0
        start = np.zeros((1, len(self.parent), self.kernel.form.frame))
        start[0, inner.of[own], inner.slot[own]] = effects[own]
        return self.kernel.adapt(inputs, self.kernel.packs.spread(start), ROUGH)


def _by_kinds(term: Term, is_inner: np.ndarray) -> list[Term]:
    """The term in parts, in each of which every slot is wholly inner or wholly in the border."""
    kinds = sum((is_inner[e] << j for j, e in enumerate(term.effects)), np.zeros(1, int))
    if kinds.min() == kinds.max():
        return [term]
    return [term.select(np.flatnonzero(kinds == kind)) for kind in np.unique(kinds)]


def _with_columns(term: Term, is_inner: np.ndarray) -> Term:
    """The term with each of the border's effects as a further column, and a ``border`` symbol."""
    effects: list[np.ndarray] = []
    columns, names = list(term.columns), {}
    for j, index in enumerate(term.effects):
        if is_inner[index[0]]:
            names[symbol("effect", j)] = symbol("effect", len(effects))
            effects.append(index)
        else:
            names[symbol("effect", j)] = symbol("border", len(columns))
            columns.append(index)
    density = substitute(term.density, names)
    return replace(term, density=density, effects=tuple(effects), columns=tuple(columns))


def importance_reference(
    coupled: Coupled, mode: Point, factor: Factor, shift: np.ndarray, laplace: np.ndarray
) -> Reference:
    """Each cluster's log integral, from draws round ``mode + shift``. The seed is fixed."""
    structure, pattern, inputs = coupled.structure, coupled.pattern, mode.inputs
    inner, own = pattern.inner, pattern.inner.of >= 0
    given, rng = Conditioned(structure, inner), np.random.default_rng(0)
    kernel, centre = given.kernel, mode.effects + shift
    frames, rules = given.frames(inputs, centre), ladder(kernel.form.dimension)
    control = climb(
        lambda plan: kernel.integrate(inputs, frames, plan)[0][0],
        rules,
        kernel.packs,
        2e-4 * len(given.parent),
        np.zeros(len(kernel.packs.cluster), int),
    )
    plan = Plan(rules, control.levels)
    rest = np.bincount(given.parent, control.finest - control.values)

    precision, roots = pattern.matrix(mode.entries), pattern.whiteners(mode.entries)
    places = inner.of[own], inner.slot[own]
    volumes = factor.log_pivots / 2 - HALF_LOG_2PI
    volumes[own] += np.log(np.einsum("cii->ci", roots))[places] + HALF_LOG_2PI

    def weigh(step: np.ndarray) -> list[np.ndarray]:
        """The log weights of a step and of its opposite, once its inner part is at its mean."""
        pull = np.zeros(roots.shape[:2])
        pull[places] = (precision @ step)[own]
        step[own] -= np.einsum("cji,cj->ci", roots, np.einsum("cij,cj->ci", roots, pull))[places]
        proposal = coupled.by_cluster(volumes - step * (precision @ step) / 2)
        found = (
            kernel.integrate(inputs, given.frames(inputs, centre + s), plan) for s in (step, -step)
        )
        return [np.bincount(given.parent, values[0]) + rest - proposal for (values,) in found]

    weights: list[list[np.ndarray]] = []
    rounds = int(np.clip(_ROWS / (2 * _PAIRS * len(coupled.kernel.owners)), *_ROUNDS))
    for _ in range(rounds):
        weights += map(weigh, factor.correlate(rng.standard_normal((pattern.size, _PAIRS))).T)
        values, error, share = _average(np.array(weights))
        if error <= max(_ENOUGH * abs((values - laplace).sum()), 1e-6) and share > _UNEVEN:
            break
    messages = []
    if not share > _UNEVEN:
        messages.append(
            "The error of Laplace() is only a rough guess, because the importance weights that "
            f"measure it are uneven: {2 * len(weights)} draws are worth "
            f"{2 * len(weights) * share:.0f}. Check the result with NUTS()."
        )
    return Reference(values, error + float(control.error.sum()), tuple(messages))


def _average(log_weights: np.ndarray) -> tuple[np.ndarray, float, float]:
    """From (pair, 2, cluster): log means, the doubt in their sum, and the effective share."""
    top = log_weights.max(axis=(0, 1))
    weights = np.exp(log_weights - top)
    mean = weights.mean(axis=(0, 1))
    variances = (weights.mean(axis=1) / mean).var(axis=0, ddof=1) / len(weights)
    # The log of a mean is low by half its relative variance, which adds up over many clusters.
    values = top + np.log(mean) + variances / 2
    shares = mean**2 / (weights**2).mean(axis=(0, 1))
    # Uneven weights miss the rare large ones. A log-normal shape says how much those could add.
    kept = np.maximum(log_weights, np.quantile(log_weights, 0.1, axis=(0, 1), method="higher"))
    lognormal = kept.mean(axis=(0, 1)) + kept.var(axis=(0, 1)) / 2
    missed = np.abs(lognormal - values)[shares < _UNEVEN].sum()
    typical = np.average(shares, weights=variances + 1e-300)
    return values, float(np.sqrt(variances.sum()) + missed), float(typical)
