"""Eight chains of NUTS on a framed density, which share what they learn in the warm-up."""

from __future__ import annotations

import numpy as np

from pgmm.integrators.unbiased.joint import FramedDensity
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.draws import nuts

WINDOWS = (15, 25, 50, 40)  # transitions; the scales are learnt anew after each but the last
_JITTER = 0.1  # of the step size
_STARTS = 20  # tries for each chain, ever nearer to the mode
_ACCEPTANCE, _DIVERGING = map(nuts.STATISTICS.index, ("acceptance_rate", "diverging"))


class Chains:
    """Their present points, and the sampler's settings."""

    def __init__(self, density: FramedDensity, rng: np.random.Generator) -> None:
        self.density, self.rng, size = density, rng, density.size
        points = rng.uniform(-2, 2, (LANES, size))
        for _ in range(_STARTS):
            points[~np.isfinite(density.log_density(points))] /= 2
        self.points, self.gradient = np.ascontiguousarray(points.T), np.empty((size, LANES))
        self.scales, self.step_size = np.ones(size), size**-0.25
        self._statistics = np.empty((len(nuts.STATISTICS), LANES))
        arrays: dict[str, np.ndarray] = {"draw": self.points, "gradient before": self.gradient}
        arrays |= {"statistics": self._statistics, "keys": 2.0**40 * np.arange(LANES)}
        self._arguments = density.arguments | nuts.COUNTS | arrays

    def _move(self, step_size: float) -> np.ndarray:
        steps = step_size * self.rng.uniform(1 - _JITTER, 1 + _JITTER) * self.scales
        own = {"step sizes": steps, "seed": int(self.rng.integers(2**62))}
        standalone(nuts.transition)(self._arguments | own)
        return self._statistics

    def warm_up(self, target_accept: float, again: bool = False) -> None:
        """Learn the step size by stochastic approximation, and unless it is ``again`` the scales.

        Those are the geometric mean of what the draws and the gradients suggest, as in nutpie.
        """
        gain = 0.4 / (1 - target_accept)
        for window, length in list(enumerate(WINDOWS, 1))[-1 if again else 0 :]:
            sums, log_steps = np.zeros((2, 2, self.density.size)), [np.log(self.step_size)]
            for n in range(length):
                before = self.points.copy()
                miss = self._move(np.exp(log_steps[-1]))[_ACCEPTANCE].mean() - target_accept
                log_steps.append(log_steps[-1] + max(gain * miss, -1) / (1 + n / 4) ** 0.75)
                pair = np.nan_to_num(np.array([before, self.gradient])).clip(-1e50, 1e50)
                sums += np.array([pair, pair**2]).mean(axis=-1) * (n >= length // 4)
            self.step_size = float(np.exp(np.mean(log_steps[length // 2 :])))
            if window < len(WINDOWS):
                means, squares = sums / (length - length // 4)
                floors = 1e-3 * self.scales ** np.array([[2], [-2]])
                of_draws, of_gradients = np.maximum(squares - means**2, 0) + floors
                self.scales = (of_draws / of_gradients) ** 0.25

    def sample(
        self, count: int, thin: int, may_diverge: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray]] | None:
        """Points (chain, draw, coordinate) and their statistics. No divergence is thinned away.

        Unless it ``may_diverge``, it gives up at the first.
        """
        points = np.empty((LANES, count, self.density.size))
        found = np.empty((count, thin, *self._statistics.shape))
        for draw in range(count):
            for repeat in range(thin):
                found[draw, repeat] = self._move(self.step_size)
            if not may_diverge and found[draw, :, _DIVERGING].any():
                return None
            points[:, draw] = self.points.T
        stats = dict(zip(nuts.STATISTICS, found[:, -1].transpose(1, 2, 0), strict=True))
        stats["diverging"] = found[:, :, _DIVERGING].any(axis=1).T
        stats["lp"] = stats["lp"] + self.density.constant
        stats["step_size"] = np.full((LANES, count), self.step_size)
        return points, stats | {name: stats[name].astype(int) for name in ("n_steps", "tree_depth")}
