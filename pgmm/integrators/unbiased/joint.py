"""The joint density of parameters and effects, in the frame of its Laplace approximation.

In that frame it is close to a standard normal, so a sampler needs few steps for a draw. A step
costs one plain gradient, and no search for a mode.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pgmm.algebra.expression import Expr, add, symbol, walk
from pgmm.algebra.functions import exp, log, sqrt, switch
from pgmm.algebra.vectors import VectorFunction
from pgmm.integrators.unbiased.likelihood import Estimator, Start
from pgmm.integrators.unbiased.parts import Parts, as_table
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.draws import nuts
from pgmm.kernel.draws.steps import Table, clear, in_turn
from pgmm.kernel.draws.tape import UNIT, Tape, Workspace, from_lanes, in_lanes
from pgmm.structure.tracing.arrays import MAX_SMALL, Arrays, Rows, Traced, columns, is_data

_INFORMED = 0.05  # the data's share of an effect's precision, below which its spread stays fixed
_NEGLIGIBLE = 1e-3  # a slope, in posterior sds


@dataclass(frozen=True)
class Frame:
    """``theta = mean + root @ a``, and the effects, in the factor's order, from ``a`` and ``b``.

    The data give the share ``s`` of an effect's precision at the mode. That part of the precision
    grows by ``g = exp(growth @ a)``, as it does with the square of the effect's sd. Then

    ``effects = r * (factor.T \\\\ b) + r**2 * sqrt(g) * (centre + slopes @ a)``,

    with ``r**-2 = 1 - s + s * g``. This is exact for one level of a Gaussian model. So an effect
    moves as in the centred form where the data are strong, and as in the other where they are weak.
    """

    mean: np.ndarray
    root: np.ndarray
    order: np.ndarray
    centre: np.ndarray
    slopes: np.ndarray
    factor: sparse.csc_array
    shares: np.ndarray
    growth: np.ndarray

    @classmethod
    def at(cls, estimator: Estimator, mean: np.ndarray, root: np.ndarray, start: Start) -> Frame:
        """From the effects' modes and curvatures one sd away along each axis."""
        structure, order = estimator.structure, estimator.pattern.order
        thetas = mean + np.vstack([0 * mean, root.T, -root.T])
        (modes, pivots), factor = np.empty((2, len(thetas), len(order))), None
        for first in range(0, len(thetas), LANES):
            found, factors = estimator.frames(thetas[first : first + LANES], start)
            modes[first : first + LANES] = found[:, order]
            pivots[first : first + LANES] = [each.diagonal() ** 2 for each in factors]
            factor = factors[0] if factor is None else factor
        (centre, *_), information = modes, pivots - _prior_pivots(estimator)
        with np.errstate(all="ignore"):
            up, down = np.split(np.log(information[1:]), 2)
            shares, growth = information[0] / pivots[0], (up - down).T / 2
            is_scaled = structure.is_standard[order] & np.isfinite(growth).all(axis=1)
            is_scaled &= (shares > _INFORMED) & (shares < 1)
            shares, growth = np.where(is_scaled, shares, 0), np.where(is_scaled[:, None], growth, 0)
            growth[
                :, np.abs(root[structure.is_covariance | ~structure.is_coefficient]).sum(0) == 0
            ] = 0
            g = np.exp(np.vstack([growth.T, -growth.T]))
            up, down = np.split(modes[1:] * (1 - shares + shares * g) / np.sqrt(g), 2)
        slopes = np.nan_to_num((up - down).T / 2, posinf=0, neginf=0)
        slopes[np.abs(slopes) * np.sqrt(pivots[0])[:, None] < _NEGLIGIBLE] = 0
        return cls(mean, root, order, centre, slopes, factor, shares, growth)


def _prior_pivots(estimator: Estimator) -> np.ndarray:
    """The prior's precision of each effect given the others, for those that have no scale."""
    structure = estimator.structure
    pivots = np.ones(structure.effects.size)
    for prior in structure.priors:
        pivots[prior.effects] = np.inf
    return pivots[estimator.pattern.order]


def obstacle(parts: Parts) -> str:
    """What the parameters pass through that only Python can run, if anything, as a clause."""
    if parts.varying:
        return f"the precision of {parts.varying[0].name!r} has parameters"
    if None in parts.fields.values():
        return "its parameters change the whole matrix of a field"
    arrays = [x for group in parts.structure.prior_parts for x in group]
    arrays += [scaled.moves for scaled in parts.fields.values() if scaled]
    if any(x.size > MAX_SMALL for x in arrays):
        return f"its prior has over {MAX_SMALL:,} terms"
    roots = [e for x in arrays if not is_data(x) for e in _outline(x)]
    for x in walk([*roots, *parts.structure.inputs.curved]):
        if isinstance(x.value, VectorFunction):
            return f"its parameters pass through {x.value}"
    return ""


def _outline(x: Traced) -> list[Expr]:
    """The expressions in which all of an array's operations occur."""
    if not isinstance(x, Rows):
        return list(x.flat)
    return [*x.pieces, *(e for p in x.pieces for c in columns(p) for e in c.coefficients)]


class FramedDensity:
    """log p(y, theta, effects), with the Jacobians, at points ``(a, b)`` of a `Frame`."""

    def __init__(self, parts: Parts, frame: Frame) -> None:
        structure, tape, count = parts.structure, Tape(), len(frame.mean)
        self.frame, self.size, self._tape = frame, count + len(frame.order), tape
        position, self._height = tape.new(self.size), tape.new(1)
        a, basis, inputs = position[:count], structure.inputs.basis, structure.inputs
        self.constant = np.linalg.slogdet(basis @ frame.root)[1]
        self._effects = self._place_effects(a, position[count:])
        raw = tape.affine(basis @ frame.root, a, basis @ frame.mean)
        scales = [x for f in parts.fields.values() if f for x in Arrays().small(f.moves)]
        found = tape.expressions([_log_prior(parts), *inputs.curved, *scales], raw)
        tape.add(np.ones((1, 1)), found[:1], self._height)
        curved, moves = np.split(found[1:], [len(inputs.curved)])
        linear = tape.affine(inputs.linear @ frame.root, a, inputs.linear @ frame.mean)
        effects = np.concatenate([self._effects, *self._place_fields(parts, moves)])
        tables = []
        for term in parts.terms:
            table = as_table(term, tape, np.append(curved, linear), effects)
            tables.append(replace(table, targets=np.repeat(self._height, term.size)))
            self.constant += np.sum(term.constant + np.zeros(term.size))

        to_slopes, forward = tape.size, [clear(np.arange(self._height[0], tape.size)), *tape.steps]
        seed = in_turn(np.ones((1, 1)), np.array([UNIT]), self._height + to_slopes)
        steps = [*forward, clear(to_slopes + np.arange(tape.size)), seed]
        steps += [table.step("gradient", to_slopes) for table in tables] + tape.pullbacks(to_slopes)
        self._space = Workspace(2 * to_slopes, {"steps": steps})
        self.cost = sum(step.cost for step in steps)
        places = {"position": position[0], "gradient": position[0] + to_slopes}
        self.arguments = (
            self._space.arguments | {"size": self.size, "height": self._height[0]} | places
        )

    def _place_effects(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        frame, tape = self.frame, self._tape
        if not len(b):
            return b
        roots = frame.factor.diagonal()
        self.constant -= np.log(roots).sum()
        noise = tape.affine(sparse.diags_array(1 / roots), b)
        tape.solve(sparse.tril(frame.factor, -1) @ sparse.diags_array(1 / roots), noise)
        operands = [noise, tape.affine(frame.slopes, a, frame.centre), tape.affine(frame.growth, a)]
        step, centre, growth = (symbol("operand", j) for j in range(3))
        root, share = exp(growth / 2), symbol("column", 0)
        precision, effects = 1 - share + share * root**2, tape.new(len(b))
        value = step / sqrt(precision) + root * centre / precision
        given = {"operands": operands, "columns": [frame.shares]}
        tape.table(Table(value, effects, **given))  # type: ignore[arg-type]
        tape.table(Table(-log(precision) / 2, np.repeat(self._height, len(b)), **given))  # type: ignore[arg-type]
        return effects[np.argsort(frame.order)]

    def _place_fields(self, parts: Parts, moves: np.ndarray) -> list[np.ndarray]:
        shift, scale, source = (symbol("operand", j) for j in range(3))
        elements, tape = [], self._tape
        for field, scaled in parts.fields.items():
            assert scaled is not None
            own, moves = np.split(moves, [2 * len(field.sources)])
            operands, moved = (
                [*np.split(own, 2), self._effects[field.sources]],
                tape.new(len(own) // 2),
            )
            tape.table(Table(shift + scale * source, moved, operands=operands))
            elements.append(tape.affine(scaled.matrix, moved, scaled.mean))
        return elements

    def _at(self, points: np.ndarray, places: np.ndarray) -> np.ndarray:
        lanes = in_lanes(points)
        results = np.empty((len(lanes), len(places), LANES))
        given = {"points": lanes, "blocks": len(lanes), "results": results}
        standalone(nuts.evaluate)(
            self.arguments | given | {"places": places, "place count": len(places)}
        )
        return from_lanes(results, np.arange(len(points)))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """(point,) from (point, coordinate)."""
        return self._at(points, self._height)[:, 0] + self.constant

    def split(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's ``theta`` and effects."""
        mean, root = self.frame.mean, self.frame.root
        return mean + points[:, : len(mean)] @ root.T, self._at(points, self._effects)


def _log_prior(parts: Parts) -> Expr:
    terms, checks = (
        [x for a in group for x in Arrays().small(a).flat] for group in parts.structure.prior_parts
    )
    return add(*terms, *(switch(holds, 0, -np.inf) for holds in checks))
