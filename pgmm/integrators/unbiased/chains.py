"""Eight chains of NUTS on a framed density, which share what they learn in the warm-up."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pgmm.integrators.unbiased.joint import FramedDensity
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.draws import nuts

WINDOWS = (15, 25, 50, 40)  # transitions; the scales are learnt anew after each but the last
_JITTER = 0.1  # of the step size
_STARTS = 20  # tries for each chain, ever nearer to the mode


class Chains:
    """Their present points, and the sampler's settings. ``tick`` is called for each transition."""

    def __init__(self, density: FramedDensity, rng: np.random.Generator, tick: Callable) -> None:
        self.density, self.rng, self._tick, size = density, rng, tick, density.size
        points = rng.uniform(-2, 2, (LANES, size))
        for _ in range(_STARTS):
            points[~np.isfinite(density.log_density(points))] /= 2
        self.points, self.gradient = np.ascontiguousarray(points.T), np.empty((size, LANES))
        self.scales, self.step_size = np.ones(size), size**-0.25
        self._statistics = np.empty((len(nuts.STATISTICS), LANES))
        self._arguments = (
            density.arguments
            | nuts.COUNTS
            | {
                "draw": self.points,
                "gradient before": self.gradient,
                "statistics": self._statistics,
                "keys": 2.0**40 * np.arange(LANES),
            }
        )

    def _move(self, step_size: float) -> np.ndarray:
        steps = step_size * self.rng.uniform(1 - _JITTER, 1 + _JITTER) * self.scales
        own = {"step sizes": steps, "seed": int(self.rng.integers(2**62))}
        standalone(nuts.transition)(self._arguments | own)
        self._tick()
        return self._statistics

    def warm_up(self, target_accept: float) -> None:
        """The scales are the geometric mean of what the draws and the gradients suggest."""
        acceptance = nuts.STATISTICS.index("acceptance_rate")
        for window, length in enumerate(WINDOWS, 1):
            sums, log_steps = np.zeros((2, 2, self.density.size)), [np.log(self.step_size)]
            for n in range(length):
                before = self.points.copy()
                miss = self._move(np.exp(log_steps[-1]))[acceptance].mean() - target_accept
                log_steps.append(
                    log_steps[-1]
                    + miss * min(2, 0.3 / (1 - target_accept) ** 0.75) / (1 + n / 5) ** 0.75
                )
                pair = np.nan_to_num(np.array([before, self.gradient])).clip(-1e50, 1e50)
                sums += np.array([pair, pair**2]).mean(axis=-1) * (n >= length // 4)
            self.step_size = float(np.exp(np.mean(log_steps[length // 2 :])))
            if window < len(WINDOWS):
                means, squares = sums / (length - length // 4)
                of_draws, of_gradients = np.maximum(squares - means**2, 0) + 1e-3 * self.scales ** [
                    [2],
                    [-2],
                ]
                self.scales = (of_draws / of_gradients) ** 0.25

    def sample(self, count: int, thin: int = 1) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Points (chain, draw, coordinate) and their statistics. No divergence is thinned away."""
        points = np.empty((LANES, count, self.density.size))
        found = np.empty((count, thin, *self._statistics.shape))
        for draw in range(count):
            for repeat in range(thin):
                found[draw, repeat] = self._move(self.step_size)
            points[:, draw] = self.points.T
        stats = dict(zip(nuts.STATISTICS, found[:, -1].transpose(1, 2, 0), strict=True))
        stats["diverging"] = found[:, :, nuts.STATISTICS.index("diverging")].any(axis=1).T
        stats["lp"] = stats["lp"] + self.density.constant
        stats["step_size"] = np.full((LANES, count), self.step_size)
        return points, stats | {name: stats[name].astype(int) for name in ("n_steps", "tree_depth")}
