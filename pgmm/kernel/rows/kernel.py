"""Run the programs on packed rows, in threads."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from itertools import pairwise
from typing import Any, Self

import numpy as np

from pgmm.kernel.codegen.program import Program, build
from pgmm.kernel.codegen.routine import NOW, Runner
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows import mode, nodes, variational
from pgmm.kernel.rows.packs import Form, Packs
from pgmm.kernel.rows.rules import Scheme, hermite_rule
from pgmm.kernel.rows.sweep import Sweep
from pgmm.structure.structure import Structure
from pgmm.threads import share

# Newton decrements at which a mode is found: for Laplace, and for a good rule.
TIGHT, LOOSE = 1e-22, 1e-8
_JOB = 20_000  # steps times nodes: enough work to be worth a thread
_MAX_JOBS = 16
_MAX_ENTRIES = 1 << 21  # in the jobs' Hessians together, past which adding them up takes long
_MANY_PREDICTORS = 12
_MAX_LOADED = 256  # programs kept in memory; a model needs about five

scale_order = cache(np.tril_indices)  # the rows and columns of a frame's scale


@lru_cache(_MAX_LOADED)
def program(stage: Callable[[Sweep], None], form: Form) -> Program:
    identity = f"{stage.__module__}.{stage.__name__} {form.identity}"
    return build(identity, lambda writer: stage(Sweep(writer, form)))


@dataclass(frozen=True)
class Derivatives:
    """``values`` (batch, cluster), and their derivatives in the inputs.

    ``scores`` stay in lanes. ``hessian`` is summed over the batch and the clusters, with weights.
    """

    values: np.ndarray
    scores: np.ndarray
    hessian: np.ndarray
    cotangents: np.ndarray | None = None


class Kernel:
    """The sweep over one set of packed rows.

    ``inputs`` are (batch, input). Frames, scores and ``given`` effects are in lanes:
    (batch, pack, n, lane). A batch of one stands for all. Nothing is kept between calls.
    """

    runner = NOW

    def __init__(self, packs: Packs) -> None:
        self.packs, self.form = packs, packs.form
        self._work = np.concatenate([[0], np.cumsum(packs.work)])
        self._real = packs.real[None, :, None, :]

    @classmethod
    def of(cls, structure: Structure) -> Kernel:
        """The kernel for a structure's independent clusters."""
        clusters = structure.clusters
        filled = np.zeros((structure.cluster_count, clusters.dimension), bool)
        filled[clusters.of, clusters.slot] = True
        owners = [structure.cluster_of(term) for term in structure.terms]
        return cls(Packs(structure.terms, owners, clusters.slot, filled, structure.inputs.scalars))

    def on(self, runner: Runner) -> Self:
        """The same kernel, whose calls this ``runner`` makes or records."""
        other = copy(self)
        other.runner = runner
        return other

    def collect(self, lanes: np.ndarray) -> np.ndarray:
        """(batch, pack, n, lane) as (batch, cluster, n)."""
        if not self.runner.is_recording:
            return self.packs.collect(lanes)
        places = self.packs.collect(np.arange(lanes.size).reshape(lanes.shape))
        return self.runner.take(lanes, places)

    @property
    def is_wide(self) -> bool:
        """Whether a row has so many predictors that their Hessian takes long to compile."""
        return max(len(term.sparse) for term in self.form.terms) > _MANY_PREDICTORS

    def hermite(self, nodes: int) -> Scheme:
        """One Gauss-Hermite rule for all packs. A single node gives Laplace's value."""
        return Scheme.uniform(
            hermite_rule(int(nodes), self.form.dimension), len(self.packs.cluster)
        )

    def frames(self, centres: np.ndarray) -> np.ndarray:
        """Frames with a unit scale at ``centres`` (batch, cluster, dimension)."""
        d = self.form.dimension
        unit = np.broadcast_to(np.eye(d)[scale_order(d)], (*centres.shape[:2], self.form.frame - d))
        return self.packs.spread(np.concatenate([centres, unit], axis=-1))

    def unpack(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Centres (batch, cluster, d) and scales (batch, cluster, d, d)."""
        d, flat = self.form.dimension, self.packs.collect(frames)
        scales = np.zeros((*flat.shape[:-1], d, d))
        scales[(..., *scale_order(d))] = flat[..., d:]
        return flat[..., :d], scales

    def adapt(
        self, inputs: np.ndarray, start: np.ndarray, tolerance: float = TIGHT, **options: Any
    ) -> np.ndarray:
        """Each cluster's frame, searched from those in ``start``. A failure gives NaN."""
        options |= {"start": start, "tolerance": np.array([tolerance])}
        return self._run(mode.adapt, inputs, {"frames": self.form.frame}, 3, options)["frames"]

    def frames_vjp(
        self, inputs: np.ndarray, frames: np.ndarray, cotangents: np.ndarray, **options: Any
    ) -> np.ndarray:
        options |= {"frames": frames, "cotangents": cotangents}
        return self._run(mode.frames_vjp, inputs, {"scores": inputs.shape[1]}, 3, options)["scores"]

    def laplace(self, inputs: np.ndarray, frames: np.ndarray, **options: Any) -> Derivatives:
        return self._derive(mode.laplace, inputs, {}, 6, options | {"frames": frames})

    def integrate(
        self, inputs: np.ndarray, frames: np.ndarray, scheme: Scheme, *wanted: str, **options: Any
    ) -> tuple[np.ndarray, ...]:
        """The log integrals (batch, cluster), then ``"moments"`` or ``"shares"`` as wanted."""
        widths = {"moments": self.form.frame, "shares": scheme.most}
        options |= scheme.arguments | {"frames": frames}
        outputs = {"values": 1} | {name: widths[name] for name in wanted}
        found = self._run(nodes.integrate, inputs, outputs, scheme.mean, options)
        return self._values(found), *(found[name] for name in wanted)

    def differentiate(
        self,
        inputs: np.ndarray,
        frames: np.ndarray,
        scheme: Scheme,
        hessian: bool = True,
        **options: Any,
    ) -> Derivatives:
        options |= scheme.arguments | {"frames": frames, "with hessian": int(hessian)}
        outputs = {"cotangents": self.form.frame}
        stage = nodes.differentiate if hessian or not self.is_wide else nodes.first_derivatives
        return self._derive(stage, inputs, outputs, 3 * scheme.mean, options)

    def draw(
        self, inputs: np.ndarray, moments: np.ndarray, rng: np.random.Generator, **options: Any
    ) -> np.ndarray:
        """One draw for each batch and cluster: (batch, cluster, dimension)."""
        d = self.form.dimension
        length = min(nodes.BLOCK, round(10 * d**1.5))
        options |= {"frames": moments, "seed": rng.integers(2**63), "chain length": length}
        options |= {
            "cluster": self.packs.cluster[None, :, None].astype(float),
            "clusters": self.packs.count,
        }
        return self.packs.collect(
            self._run(nodes.draw, inputs, {"draws": d}, length, options)["draws"]
        )

    def maximise_bound(
        self, inputs: np.ndarray, start: np.ndarray, scheme: Scheme, tolerance: float = TIGHT
    ) -> np.ndarray:
        options = scheme.arguments | {"start": start, "tolerance": np.array([tolerance])}
        outputs = {"frames": self.form.frame}
        return self._run(variational.maximise, inputs, outputs, 3 * scheme.mean, options)["frames"]

    def bound(self, inputs: np.ndarray, frames: np.ndarray, scheme: Scheme) -> Derivatives:
        options = scheme.arguments | {"frames": frames}
        return self._derive(variational.bound, inputs, {}, 2 * scheme.mean, options)

    def bound_values(self, inputs: np.ndarray, frames: np.ndarray, scheme: Scheme) -> np.ndarray:
        options = scheme.arguments | {"frames": frames}
        return self._values(
            self._run(variational.evaluate, inputs, {"values": 1}, scheme.mean, options)
        )

    def density(self, inputs: np.ndarray, points: np.ndarray, **options: Any) -> np.ndarray:
        """Each cluster's log joint density at ``points`` (batch, cluster, dimension)."""
        point = np.eye(1, self.form.dimension + 2, self.form.dimension + 1)  # zero, of weight one
        scheme = Scheme.uniform(point, len(self.packs.cluster))
        return self.integrate(inputs, self.frames(points), scheme, **options)[0]

    def gradient(self, scores: np.ndarray) -> np.ndarray:
        """Scores summed over the clusters: (batch, input)."""
        return np.einsum("bpil,pl->bi", scores, self.packs.once)

    def _values(self, found: dict[str, np.ndarray]) -> np.ndarray:
        values = self.collect(found["values"])[..., 0]
        self.runner.add(values, self.packs.constants)
        values[np.isnan(values)] = -np.inf
        return values

    def _derive(
        self,
        stage: Callable[[Sweep], None],
        inputs: np.ndarray,
        outputs: dict[str, int],
        cost: float,
        options: dict[str, Any],
    ) -> Derivatives:
        outputs = outputs | {"values": 1, "scores": inputs.shape[1]}
        options["weight"] = self._real * options["weight"] if "weight" in options else self._real
        found = self._run(stage, inputs, outputs, cost, options)
        half = found["half hessian"]
        return Derivatives(
            self._values(found), found["scores"], half + half.T, found.get("cotangents")
        )

    def arguments(self, size: int) -> dict[str, Any]:
        """The entries of a table for one value of ``size`` inputs, with nothing optional."""
        whole = {
            "first pack": 0,
            "last pack": len(self._work) - 1,
            "first batch": 0,
            "last batch": 1,
        }
        absent = dict.fromkeys(("moments", "shares", "moments stride", "shares stride"), 0)
        return self.packs.arguments | whole | absent | {"inputs size": size, "to likelihood": 1}

    def _run(
        self,
        stage: Callable[[Sweep], None],
        inputs: np.ndarray,
        outputs: dict[str, int],
        cost: float,
        options: dict[str, Any],
    ) -> dict[str, np.ndarray]:
        code, size, batch = program(stage, self.form), inputs.shape[1], 1
        given: dict[str, Any] = {}
        for name, x in (options | {"inputs": inputs}).items():
            if x is inputs or getattr(x, "ndim", 0) == 4:
                x, batch = np.ascontiguousarray(x, float), max(batch, len(x))
                given[f"{name} stride"] = _stride(x)
            given[name] = x
        found = {}
        for name, n in outputs.items():
            found[name] = given[name] = self.runner.zeros(batch, len(self._work) - 1, n, LANES)
            given[f"{name} stride"] = _stride(found[name])
        arguments = self.arguments(size) | {"last batch": batch} | given
        width = size * ("half hessian" in code.slots)

        def run(job: dict[str, int]) -> np.ndarray:
            half = self.runner.zeros(width, width)
            self.runner(code, arguments | job | {"half hessian": half})
            return half

        return found | {"half hessian": reduce(np.add, share(run, self._jobs(batch, cost, width)))}

    def _jobs(self, batch: int, cost: float, width: int) -> list[dict[str, int]]:
        """Shares of the work. They do not depend on the number of threads, so nor does the sum."""
        most = max(2, min(_MAX_ENTRIES // (width**2 + 1), _MAX_JOBS))
        count = int(min(most, batch * cost * self._work[-1] // _JOB))
        if count < 2 or self.runner.is_recording:
            return [{}]
        count -= count % 2
        if batch >= count:
            unit, edges = "batch", np.linspace(0, batch, count + 1).astype(int)
        else:
            marks = np.linspace(0, self._work[-1], count + 1)[1:-1]
            unit, edges = (
                "pack",
                np.unique([0, *np.searchsorted(self._work, marks), len(self._work) - 1]),
            )
        return [{f"first {unit}": a, f"last {unit}": b} for a, b in pairwise(edges)]


def _stride(x: np.ndarray) -> int:
    """From one batch to the next: in vectors for an array in lanes, and else in numbers."""
    return x.strides[0] // (8 * LANES if x.ndim == 4 else 8) if len(x) > 1 else 0
