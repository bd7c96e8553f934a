"""The terms of Kenward and Roger's adjustment, from the mixed model equations."""

from __future__ import annotations

import numpy as np

from pgmm.integrators.gaussian.adjustment_terms import Terms
from pgmm.integrators.gaussian.equations.integral import EquationsIntegral
from pgmm.integrators.gaussian.equations.system import System
from pgmm.structure.errors import StructureError
from pgmm.structure.structure import Structure

MAX_LINKED_ROWS = 5000  # for the expected information, whose traces take a solve for each
_AT_ONCE = 1 << 21  # numbers in a block of right sides


def equation_terms(
    structure: Structure, theta: np.ndarray, steps: np.ndarray | None = None
) -> tuple[np.ndarray, Terms]:
    """As `kenward_roger.linear_terms`.

    With ``steps``, whose weights the observed information gives, the traces are left out.
    """
    integral = EquationsIntegral(structure)
    point, design = integral.point(theta), integral.design(theta)
    system, root = (
        point.system,
        np.linalg.inv(np.linalg.cholesky(design @ point.system.gram @ design.T)),
    )
    if steps is None:
        directions, traces = point.directions, _traces(system, point.directions)
    else:
        directions = steps[:, integral.coordinates] @ point.directions
        traces = np.full((len(steps), len(steps)), np.nan)
    columns, count = system.columns.combined((root @ design).T), len(directions)
    changes = system.changes(directions, columns.residuals, columns.effects)
    solved = system.solve(changes.reshape(len(changes), -1)).residuals.reshape(changes.shape)
    first = system.changes_between(directions, columns)
    second = np.tensordot(changes, solved, ((0, 2), (0, 2))).reshape(count, count)

    def inflation(weights: np.ndarray) -> np.ndarray:
        squares = (first @ np.tensordot(weights, first, 1)).sum(axis=0)
        return np.tensordot(changes, weights @ solved, ((0, 1), (0, 1))) - squares

    axes = np.zeros((len(root), len(theta)))
    axes[:, integral.coefficients] = root
    return axes, Terms(first, traces, second, inflation)


def _traces(system: System, directions: np.ndarray) -> np.ndarray:
    """``tr(V^-1 V_a V^-1 V_b)``. Rows of different clusters never meet, so they share a solve."""
    design, model = system.design, system.model
    order = np.argsort(design.cluster, stable=True)
    slots, clusters = np.empty(len(order), int), design.cluster[order]
    slots[order] = np.arange(len(order)) - np.searchsorted(clusters, clusters)
    if (count := slots.max() + 1) > MAX_LINKED_ROWS:
        raise StructureError(
            f"ddf='kenward-roger' takes a solve for each of {count:,} linked rows, and the limit "
            f"is {MAX_LINKED_ROWS:,}. Use ddf='kenward-roger-observed', which has no such limit."
        )
    # Each row that pooling has removed, or that a frequency weight adds, holds only a residual.
    rates = system.group_slopes(directions) / system.variances.values
    total = (
        rates * (model.counts - np.bincount(design.group, minlength=len(model.counts))) @ rates.T
    )
    step = max(1, _AT_ONCE // (max(len(slots), model.size) * max(1, len(directions))))
    for first in range(0, count, step):
        units = 1.0 * (slots[:, None] == np.arange(first, min(first + step, count)))
        solved, changes = system.solve(units), system.changes(directions, units)
        left = system.changes(directions, solved.residuals, solved.effects)
        right = system.solve(changes.reshape(len(units), -1)).residuals.reshape(left.shape)
        total += np.tensordot(left, right, ((0, 2), (0, 2)))
    return (total + total.T) / 2
