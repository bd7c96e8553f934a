"""Variance parameters that the model's covariances cannot tell apart, whatever the responses are.

The rows' predictors have the covariance ``V = sum(Z @ Sigma @ Z.T)`` over the blocks and fields,
and normal responses add their residual variances to its diagonal. The parameters are identified
only if the derivatives of ``V`` in them are linearly independent. ``V`` is never formed: its
derivatives are seen through ``u @ V @ w`` for a few random vectors.
"""

from __future__ import annotations

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative, substitute
from pgmm.algebra.expression import symbol
from pgmm.structure.concavity import is_quadratic
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.term import Term

_STEP = 1e-5  # of a central difference
_DEPENDENT = 1e-8  # a singular value of the derivatives, each of unit length, that is zero
_ENOUGH_ROWS = 2000  # of a sample of the clusters, in which full rank is looked for first


def redundant_directions(structure: Structure) -> np.ndarray:
    """Rows that span the directions in ``theta`` along which ``V`` does not change."""
    step = min(structure.rows // _ENOUGH_ROWS, structure.clusters.count // 100)
    sample = structure.thinned(step) if step > 1 else None
    if sample is not None and not len(none := _null_space(sample)):
        return none
    return _null_space(structure)


def _null_space(structure: Structure) -> np.ndarray:
    unit = np.eye(len(structure.start))[~structure.is_coefficient]
    if len(unit) < 2:
        return unit[:0]
    theta = structure.generic_theta.copy()
    for (
        factor
    ) in structure.free_factors.values():  # whose start is all but singular for a calendar year
        factor.write(theta, factor.unit + 0.3)
    inputs = structure.inputs(theta + _STEP * np.stack([unit, -unit]))
    slopes = _probed_derivatives(structure, inputs, len(unit) + 2)
    lengths = np.linalg.norm(slopes, axis=0)
    acts = lengths > 0  # which is false for NaN too
    _, values, vectors = np.linalg.svd(slopes[:, acts] / lengths[acts], full_matrices=False)
    return vectors[values < _DEPENDENT] @ unit[acts]


def _probed_derivatives(structure: Structure, inputs: np.ndarray, count: int) -> np.ndarray:
    """(probe, parameter), from the ``inputs`` (2, parameter, input) a step up and a step down."""
    rng = np.random.default_rng(0)
    # Each probe is the product of one of these vectors with the next.
    vectors = {
        (number, part): rng.normal(size=(count + 1, term.size))
        for number, term in enumerate(structure.terms)
        for part in range(len(term.random))
    }
    slopes = np.zeros((count, inputs.shape[1]))
    for block in structure.blocks:
        totals = np.zeros((count + 1, len(block.entries), len(block.effects)))  # Z.T @ vector
        for use in block.uses:
            for vector, total in zip(vectors[use.term, use.part], totals, strict=True):
                size = len(block.effects) if use.basis is None else use.basis.shape[0]
                sums = np.array(
                    [np.bincount(use.level, vector * x, size) for x in use.covariates.T]
                )
                total += sums if use.basis is None else sums @ use.basis
        covariances = (factors := block.factor(inputs)) @ factors.mT
        products = _between_levels(structure, block, totals, inputs)
        up, down = (products * covariances[:, :, None]).sum(axis=(-2, -1))
        slopes += (up - down).T
    fields = structure.fields
    for field, own in zip(fields.members, fields.inputs, strict=True) if fields else ():
        each = rng.normal(size=(count + 1, field.size))
        for j in np.flatnonzero(np.ptp(inputs[..., own], axis=0).any(axis=1)):
            up, down = (each @ field.at(values).matrix for values in inputs[:, j, own])
            slopes[:, j] += np.vecdot(up[:-1], up[1:]) - np.vecdot(down[:-1], down[1:])
    for (number, part), each in vectors.items() if structure.derived(is_quadratic) else ():
        with np.errstate(divide="ignore"):
            information = row_information(structure, structure.terms[number], part, inputs)
            up, down = np.where(information > 0, 1 / information, 0)
        slopes += (each[:-1] * each[1:]) @ (up - down).T
    return slopes


def _between_levels(
    structure: Structure, block: Block, totals: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """Each of the ``totals`` times the next, through the covariance of the block's levels.

    It is (probe, k, k), after the first two axes of the ``inputs`` if it depends on them.
    """
    prior = next((x for x in structure.priors if block.effects[0, 0] in x.effects), None)
    if prior is None:
        return totals[:-1] @ totals[1:].mT
    # A block may hold only some of the prior's effects, or several copies of them.
    at = prior.coordinates(block.effects[:, 0])
    lines = np.zeros((*prior.effects.shape, *totals[1:].shape[:2]))
    lines[at] = np.moveaxis(totals[1:], -1, 0)

    def through(values: np.ndarray) -> np.ndarray:
        solved = prior.at(values).solve(lines.reshape(len(lines), -1)).reshape(lines.shape)
        return totals[:-1] @ solved[at].swapaxes(0, 1)

    if not len(prior.inputs):
        return through(inputs[0, 0])
    return np.array([[through(values) for values in side] for side in inputs])


def row_information(
    structure: Structure,
    term: Term,
    part: int,
    inputs: np.ndarray,
    effects: np.ndarray | None = None,
) -> np.ndarray:
    """(..., row): how sharply each row's density bends in one random part, at ``effects`` or 0."""
    effects = structure.effects_start if effects is None else effects
    assert term.outer is not None
    random = symbol("random", part)
    parts = {symbol("random", k): x for k, x in enumerate(term.random)}
    curvature = substitute(derivative(derivative(term.outer, random), random), parts)
    (rows,) = Evaluator([curvature])(term.lookup(inputs, effects))
    return np.broadcast_to(np.abs(rows), (*inputs.shape[:-1], term.size))
