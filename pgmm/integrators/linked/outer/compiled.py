"""The search for the outer effects' mode, and Laplace's gradient there, each as one call."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.integrators.linked.factors.sparse import Cholesky, Ordered
from pgmm.integrators.linked.offsets.linear_map import LinearMap
from pgmm.integrators.linked.outer.density import OuterDensity, Point
from pgmm.integrators.linked.outer.newton import Mode
from pgmm.integrators.linked.outer.steps import Steps
from pgmm.integrators.linked.pattern import Curvature
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows.offsets import Placed, RowDerivatives


class Compiled:
    """Two routines that share a work vector, for a density without fields."""

    def __init__(self, density: OuterDensity, ordered: Ordered) -> None:
        self.layout, self.scheme, self.ordered = density.layout, density.scheme, ordered
        steps, kernel = Steps(density, ordered), density.layout.kernel
        run, tolerance = steps.run, steps.run.empty(1)
        frames = run.empty(1, len(kernel.packs.cluster), kernel.form.frame, LANES)
        found = steps.search(run.empty(ordered.pattern.size), frames, tolerance)
        self._search, self._search_size = run.routine(), run.size
        total = steps.laplace_gradient(found)
        self._gradient, self._size = run.routine(), run.size
        arrays = found.rows.arrays | {
            **{"fixed": steps.fixed, "loadings": steps.loadings, "inputs": steps.inputs},
            **{"tolerance": tolerance, "effects": found.rows.effects, "is mode": found.is_mode},
            **{"values": found.rows.values, "slope": found.slope},
            **{"entries": found.curvature.entries, "links": found.curvature.links},
            **{"factor": found.factor.values, "log pivots": found.factor.log_pivots},
        }
        self._places = {name: run.place(x) for name, x in arrays.items()}
        self._results = [run.place(x) for x in (total.offsets, total.loadings, total.direct)]

    def find_mode(
        self, map: LinearMap, start: np.ndarray, frames: np.ndarray | None, tolerance: float
    ) -> CompiledMode | None:
        """As `mode.find_mode`."""
        work = np.empty(self._search_size)
        x = {name: place.of(work) for name, place in self._places.items()}
        x["fixed"][:], x["loadings"][:], x["inputs"][:] = map.fixed, map.loadings, map.kernel_inputs
        x["effects"][:], x["tolerance"][0] = start, tolerance
        if self.scheme:
            x["frames"][:] = frames
        self._search(work)
        if not x["is mode"][0]:
            return None
        placed = Placed(
            map.kernel_inputs, x["offsets"][None], self.scheme, x.get("frames"), x.get("shares")
        )
        scores = self.layout.kernel.packs.collect(x["scores"])
        rows = RowDerivatives(x["values"], x["slopes"][None], scores, x["seconds"], x["deviations"])
        curvature = Curvature(self.ordered.pattern, x["entries"], x["links"])
        point = Point(map, x["effects"], placed, rows, x["values"], x["slope"], curvature)
        return CompiledMode(point, Cholesky(self.ordered, x["factor"], x["log pivots"]), self, work)

    def scores(self, map: LinearMap, searched: np.ndarray) -> np.ndarray:
        work = np.empty(self._size)  # a copy, as other threads may hold the same mode
        work[: len(searched)] = searched
        self._gradient(work)
        of_offsets, of_loadings, direct = (place.of(work) for place in self._results)
        return map.scores(of_offsets, of_loadings, self.layout.kernel.packs.collect(direct)[0])


@dataclass(frozen=True, eq=False)
class CompiledMode(Mode):
    """Its arrays are views of the ``work`` vector."""

    compiled: Compiled
    work: np.ndarray

    def laplace_scores(self, density: OuterDensity) -> np.ndarray:
        return self.compiled.scores(self.point.map, self.work)
