"""Unbiased estimates of the likelihood, for many thetas at a time.

Importance sampling of theta stays exact with such an estimate in place of the likelihood (Tran,
Scharth, Pitt and Kohn, 2013).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.unbiased.layout import Layout
from pgmm.integrators.unbiased.parts import Parts
from pgmm.integrators.unbiased.points import Points
from pgmm.integrators.unbiased.units import Units
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.draws.estimate import estimate
from pgmm.kernel.draws.tape import Workspace, from_lanes, in_lanes
from pgmm.structure.concavity import is_quadratic
from pgmm.threads import PerThread, share

# Newton decrements at which a mode is found: for Laplace's value, and for a frame, as any will do.
_TIGHT, _ROUGH = 1e-8, 0.25
_ITERATIONS = 40
_STREAM = 2.0**28  # random numbers for each theta
_JOB = 3e6  # multiplications that are worth a thread
LAPLACE = Points(draws=0)


@dataclass(frozen=True)
class Start:
    """Where the search for the effects' mode starts: ``effects + slopes @ offsets``."""

    effects: np.ndarray
    slopes: np.ndarray


@dataclass(frozen=True)
class Estimates:
    """The ``totals`` (theta,), and in lanes what was asked for of the units and the effects."""

    totals: np.ndarray
    unit_lanes: np.ndarray
    effect_lanes: np.ndarray

    def values(self, rows: Any = slice(None)) -> np.ndarray:
        """(theta, unit)."""
        return from_lanes(self.unit_lanes, np.arange(len(self.totals))[rows])

    def effects(self, rows: Any = slice(None)) -> np.ndarray:
        """(theta, free effect)."""
        return from_lanes(self.effect_lanes, np.arange(len(self.totals))[rows])


class Estimator:
    """Estimates of the units' likelihoods. Each depends on its theta and its key alone."""

    def __init__(self, parts: Parts, units: Units) -> None:
        self.structure, self.units = parts.structure, units
        self.layout = layout = Layout(parts, units)
        self.pattern, self._arguments = layout.pattern, layout.arguments()
        self.is_gaussian = not self.pattern.size or self.structure.derived(is_quadratic)
        self._spaces = PerThread(partial(Workspace, layout.tape.size, layout.steps))
        self._costs = {name: sum(s.cost for s in steps) for name, steps in layout.steps.items()}
        self.unit_of_effect = self._arguments["unit of effect"]  # in the pattern's order
        self._sizes = np.bincount(self.unit_of_effect, minlength=units.count)

    def cost(self, points: Points) -> float:
        """About the time for one theta, in multiplications."""
        costs, pattern = self._costs, self.pattern
        search = (1 if self.is_gaussian else 3) * (costs["curvature"] + pattern.cost)
        inner = costs["inner rows"] + 60 * pattern.inner_size * bool(points.lattice)
        outer = costs["outer rows"] + 3 * pattern.lower.nnz + 50 * (pattern.size + self.units.count)
        return (
            costs["fixed rows"] + search + points.draws * (outer + max(points.lattice, 1) * inner)
        )

    @property
    def gradient_cost(self) -> float:
        """About the time for the joint density's gradient, in the same units."""
        return self.layout.gradient_cost + 6 * self.pattern.lower.nnz + 100 * self.pattern.size

    def __call__(
        self,
        thetas: np.ndarray,
        start: Start,
        offsets: np.ndarray,
        points: Points = LAPLACE,
        keys: tuple[int, np.ndarray] | None = None,
        *,
        given: np.ndarray | None = None,
        values: bool = False,
        effects: bool = False,
    ) -> Estimates:
        """``keys`` are a seed and a number for each theta. ``given`` is (theta, effect)."""
        blocks, order = -(-len(thetas) // LANES), self.pattern.order
        seed, numbers = keys or (0, np.zeros(len(thetas)))
        totals = np.empty((blocks, LANES))
        unit_lanes = np.empty((blocks, values * self.units.count, LANES))
        effect_lanes = np.empty((blocks, effects * self.pattern.size, LANES))
        with np.errstate(all="ignore"):
            given_lanes = in_lanes(self.layout.values(thetas, given))
        arguments = (
            self._arguments
            | points.arguments(self.pattern.inner.dimension)
            | {
                "given": given_lanes,
                "start": start.effects[order],
                "start slopes": np.ascontiguousarray(start.slopes[order]),
                "offsets": in_lanes(offsets),
                "offset count": offsets.shape[1],
                "keys": in_lanes(_STREAM * numbers[:, None]),
                "seed": seed,
                "effects on lattice": self.pattern.inner_size * bool(points.lattice),
                "iterations": 1 if self.is_gaussian else _ITERATIONS,
                "tolerance": np.array([_ROUGH if points.draws else _TIGHT]),
                "most gain": np.array([np.inf if self.is_gaussian else _ROUGH]),
                "constants": self.layout.constants
                + (not points.draws) * HALF_LOG_2PI * self._sizes,
                "totals": totals,
                "values": unit_lanes if values else 0,
                "effects": effect_lanes if effects else 0,
            }
        )
        program = standalone(estimate)

        def run(job: tuple[int, int]) -> None:
            own = self._spaces.value.arguments
            program(arguments | own | {"first block": job[0], "last block": job[1]})

        jobs = int(np.clip(blocks * self.cost(points) / _JOB, 1, min(blocks, 32)))
        share(run, list(pairwise(np.linspace(0, blocks, jobs + 1).astype(int).tolist())))
        return Estimates(totals.ravel()[: len(thetas)], unit_lanes, effect_lanes)

    def frames(
        self, thetas: np.ndarray, start: Start, given: np.ndarray | None = None
    ) -> tuple[np.ndarray, list[sparse.csc_array]]:
        """For up to eight thetas the effects' modes, and the factors in the pattern's order."""
        given = None if given is None else given[: len(thetas)]
        offsets, lower = np.zeros((len(thetas), start.slopes.shape[1])), self.pattern.lower
        modes = self(thetas, start, offsets, given=given, effects=True).effects()
        entries = self._spaces.value.work[self.layout.entries].T[: len(thetas)]
        shape = lower.indices, lower.indptr
        return modes, [sparse.csc_array((x.copy(), *shape), lower.shape) for x in entries]
