"""Integrals over independent clusters, each in a frame: a centre and a scale."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.graph import inputs_graph
from pgmm.kernel.codegen.routine import NOW, Recorder, Runner
from pgmm.kernel.rows.kernel import TIGHT, Derivatives, Kernel, scale_order
from pgmm.kernel.rows.rules import Scheme
from pgmm.kernel.sparse.triplets import Triplets
from pgmm.structure.structure import Structure

_BATCH = 1 << 20  # clusters times parameter values at once, which bounds the work space
# Louis's Hessian is exact once moving the frames no longer moves the value. Up to this mean rate
# for a cluster, it gives standard errors to about 0.1%.
NEGLIGIBLE_FRAME_RATE = 3e-5
# From this rate on, as with counts in the millions, it is noise, and Laplace's guides the search.
_RUINOUS_FRAME_RATE = 0.3


def frame_rates(d: int, frames: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
    """How fast the value moves with each number of a frame, in units of the frame's own scale.

    Louis's Hessian is a difference of two terms that grow as a frame narrows, so a narrow frame's
    rates count for more.
    """
    scales = frames.take(_own_scales(d), axis=2)
    rates = np.divide(0.3, scales)
    np.maximum(rates, scales, out=rates)
    rates *= cotangents
    return np.abs(rates, out=rates)


@cache
def _own_scales(d: int) -> np.ndarray:
    """For each number of a frame, the place of the diagonal entry in its row."""
    rows = np.concatenate([np.arange(d), scale_order(d)[0]])
    return d + rows * (rows + 3) // 2


def _once(inputs: np.ndarray) -> np.ndarray:
    """One row for a batch whose rows are all the same, as they are at fixed parameters."""
    return inputs[:1] if (inputs == inputs[0]).all() else inputs


class Framed(Integral):
    """The frames and their warm start. As it stands, the effects are the frames' Gaussians.

    Parameters
    ----------
    rule
        The nodes for every cluster, as `kernel.rules` lays them out. By default, a single one.
    """

    tolerance = TIGHT
    window: Triplets | None = None  # a linear map of each frame, in lanes
    reads_data = True  # or else the frames are those of the effects' own distribution

    def __init__(self, structure: Structure, rule: np.ndarray | None = None) -> None:
        super().__init__(structure)
        self.kernel = structure.derived(Kernel.of)
        self.packs = self.kernel.packs
        packs = len(self.packs.cluster)
        self.scheme = self.kernel.hermite(1) if rule is None else Scheme.uniform(rule, packs)
        self.warm = self._initial_frames()
        self.known: tuple[np.ndarray, np.ndarray] | None = None  # a theta and its values
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # inputs and their frames

    @property
    def options(self) -> dict[str, Any]:
        """For the programs that find the frames."""
        return {"to likelihood": int(self.reads_data)}

    def _initial_frames(self) -> np.ndarray:
        clusters, start = self.structure.clusters, self.structure.effects_start
        centres = np.zeros((1, self.packs.count, self.kernel.form.dimension))
        if start.any():
            centres[0, clusters.of, clusters.slot] = start
        return self.kernel.frames(centres)

    def search(self, inputs: np.ndarray) -> np.ndarray:
        """The frames for a batch of inputs."""
        return self.kernel.adapt(inputs, self.warm, self.tolerance, **self.options)

    def frames(self, inputs: np.ndarray) -> np.ndarray:
        if (last := self._last) and last[1] is self.warm and np.array_equal(inputs, last[0]):
            return last[1]
        frames = self.search(inputs)
        if len(frames) == 1 and np.isfinite(frames.sum()):
            self.warm, self._last = frames, (inputs, frames)
        return frames

    @abstractmethod
    def integrate(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """The values (batch, cluster) in these frames."""

    @abstractmethod
    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        """The derivatives, and whether their Hessian is exact. That needs one row of inputs."""

    def batches(self, thetas: np.ndarray, width: int = 1) -> Iterator[np.ndarray]:
        step = max(1, _BATCH // self.packs.count // width)
        for start in range(0, len(thetas), step):
            yield self.structure.inputs(thetas[start : start + step])

    def values(self, thetas: np.ndarray) -> np.ndarray:
        if (known := self.known) is not None and np.array_equal(thetas, known[0]):
            return known[1]
        values = np.vstack([self.integrate(x, self.frames(x)) for x in self.batches(thetas)])
        if len(thetas) == 1:
            self.known = thetas.copy(), values
        return values

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        inputs = self.structure.inputs
        found, exact = self.derive(inputs(theta[None]), hessian)
        self.known = theta[None].copy(), found.values
        with np.errstate(invalid="ignore", over="ignore"):
            gradient = self.kernel.gradient(found.scores)[0]
            slope, matrix = inputs.pull_back(theta, gradient, found.hessian if hessian else None)
        return Expansion(float(found.values.sum()), slope, matrix, exact and hessian)

    @np.errstate(invalid="ignore", over="ignore")
    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        inputs = self.structure.inputs
        found = (self.derive(x, False)[0] for x in self.batches(thetas, 1 + inputs.size))
        slopes = np.vstack([self.kernel.gradient(each.scores) for each in found])
        return np.array([g @ inputs.jacobian(x) for g, x in zip(slopes, thetas, strict=True)])

    def scores(self, theta: np.ndarray) -> np.ndarray:
        inputs = self.structure.inputs
        found, _ = self.derive(inputs(theta[None]), hessian=False)
        return self.packs.collect(found.scores)[0] @ inputs.jacobian(theta)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        centres, scales = self.kernel.unpack(self.frames(self.structure.inputs(theta[None])))
        return ConditionalDistribution.from_frames(self.structure.clusters, centres[0], scales[0])

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Values (batch or 1, cluster) and effects (batch, cluster, slot)."""
        frames = self.frames(once := _once(inputs))
        centres, scales = self.kernel.unpack(frames)
        noise = rng.standard_normal((len(inputs), *centres.shape[1:]))
        return self.integrate(once, frames), centres + np.einsum("bcij,bcj->bci", scales, noise)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        clusters, d = self.structure.clusters, self.kernel.form.dimension
        values = np.empty((len(thetas), self.packs.count))
        effects, done = np.empty((len(thetas), len(clusters.of))), 0
        for inputs in self.batches(thetas):
            at = slice(done, done := done + len(inputs))
            values[at], drawn = self.draw(inputs, rng)
            drawn.reshape(len(inputs), -1).take(
                clusters.of * d + clusters.slot, 1, effects[at], "clip"
            )
        return values, effects

    def graph(self, raw: Any) -> Any:
        """Each cluster's value, by a routine that holds a copy of the rows and the rules."""
        from pgmm.kernel.ops import RunRoutine  # which loads Numba

        run, size, count = Recorder(), self.structure.inputs.size, self.packs.count
        kernel, inputs = self.kernel.on(run), run.empty(1, size)
        modes = kernel.adapt(inputs, self.warm, self.tolerance, **self.options)
        found = self.record(kernel, inputs, modes)
        result = run.zeros(count, 1 + size)
        places = np.arange(result.size).reshape(result.shape)
        for x, at in ((found.values, places[:, 0]), (kernel.collect(found.scores), places[:, 1:])):
            Triplets.summing(at.flatten(), result.size).add_to(result, x, run)
        return RunRoutine.values(run, inputs, result, inputs_graph(self.structure.inputs, raw))

    def record(self, kernel: Kernel, inputs: np.ndarray, modes: np.ndarray) -> Derivatives:
        """The values and their gradients on a recording ``kernel``, from frames at the modes."""
        return self.differentiate(kernel, inputs, modes, hessian=False)

    def placed(self, frames: np.ndarray, run: Runner = NOW) -> np.ndarray:
        """The frames in which the rule lies, from those at the modes."""
        if self.window is None:
            return frames
        return self.window.add_to(run.zeros(*frames.shape), frames, run)

    def differentiate(
        self, kernel: Kernel, inputs: np.ndarray, frames: np.ndarray, hessian: bool
    ) -> Derivatives:
        """The rule's sum and its gradient as the frames move. The Hessian holds them still."""
        run = kernel.runner
        found = kernel.differentiate(inputs, self.placed(frames, run), self.scheme, hessian)
        cotangents = found.cotangents
        assert cotangents is not None
        if self.window is not None:
            back = replace(self.window, rows=self.window.columns, columns=self.window.rows)
            cotangents = back.add_to(run.zeros(*cotangents.shape), cotangents, run)
        run.add(found.scores, kernel.frames_vjp(inputs, frames, cotangents, **self.options))
        return replace(found, cotangents=cotangents)


class ClusterLaplace(Framed):
    """Laplace's approximation in each cluster, with its exact derivatives."""

    engine = "Laplace in each cluster"

    def integrate(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return self.kernel.integrate(inputs, frames, self.scheme)[0]

    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        return self.kernel.laplace(inputs, self.frames(inputs)), True


class RuleIntegral(Framed):
    """A rule's sum in each frame. The effects have their exact conditional distribution."""

    engine = "a fixed rule in each cluster"

    def integrate(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return self.kernel.integrate(inputs, self.placed(frames), self.scheme)[0]

    @np.errstate(invalid="ignore", over="ignore")
    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        frames = self.frames(inputs)
        found = self.differentiate(self.kernel, inputs, frames, hessian)
        if not hessian:
            return found, False
        assert found.cotangents is not None
        rate = frame_rates(self.kernel.form.dimension, frames, found.cotangents).mean()
        if rate > _RUINOUS_FRAME_RATE and self.reads_data:
            found = replace(found, hessian=self.kernel.laplace(inputs, frames).hessian)
        return found, bool(rate < NEGLIGIBLE_FRAME_RATE)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        inputs, clusters = self.structure.inputs(theta[None]), self.structure.clusters
        frames, scheme = self.placed(self.frames(inputs)), self.scheme
        _, moments = self.kernel.integrate(inputs, frames, scheme, "moments")

        def nodes() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            shares = self.packs.collect(self.kernel.integrate(inputs, frames, scheme, "shares")[1])[
                0
            ]
            (centres,), (scales,) = self.kernel.unpack(frames)
            first, count = scheme.arguments["spans"][self.packs.pack_of].T
            for k in range(scheme.most):
                points = scheme.arguments["rules"][
                    first + np.minimum(k, count - 1), : centres.shape[1]
                ]
                effects = centres + np.einsum("cij,cj->ci", scales, points)
                yield effects[clusters.of, clusters.slot], shares[clusters.of, k]

        (centres,), (scales,) = self.kernel.unpack(moments)
        return ConditionalDistribution.from_frames(clusters, centres, scales, nodes)

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        once = _once(inputs)
        values, moments = self.kernel.integrate(once, self.frames(once), self.scheme, "moments")
        return values, self.kernel.draw(inputs, moments, rng)

    def draw_nodes(
        self, inputs: np.ndarray, scheme: Scheme, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `draw`, by picking a node of each cluster's rule in proportion to its share."""
        pairs = [
            self.pick_nodes(part, self.placed(self.frames(part)), scheme, len(part), rng)
            for part in np.array_split(inputs, min(len(inputs), 1 + scheme.most // 4))
        ]
        values, effects = map(np.concatenate, zip(*pairs, strict=True))
        return values, effects

    def pick_nodes(
        self,
        inputs: np.ndarray,
        frames: np.ndarray,
        scheme: Scheme,
        size: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values, and ``size`` nodes of each cluster. There are as many inputs, or one."""
        values, shares = self.kernel.integrate(inputs, frames, scheme, "shares")
        cumulative = self.packs.collect(shares).clip(0).cumsum(axis=-1)
        chances = rng.random((size, self.packs.count)) * cumulative[..., -1]
        centres, scales = self.kernel.unpack(frames)
        first = scheme.arguments["spans"][self.packs.pack_of, 0]
        picked = first + (cumulative < chances[..., None]).sum(axis=-1)
        points = scheme.arguments["rules"][picked, : centres.shape[-1]]
        return values, centres + (scales @ points[..., None])[..., 0]


class OnNodes(RuleIntegral):
    """A rule whose effects take the values of its nodes, so that a poor rule shows in its draws."""

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.draw_nodes(inputs, self.scheme, rng)
