"""The mean-field ELBO on a fixed set of draws, which an ordinary optimiser can maximise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

from pgmm.differences import forward_jacobian
from pgmm.integrators.joint.density import Differentiable

BLOCK = 150  # The smallest variables, up to this many numbers, get a dense Hessian.
FIRST_DRAWS = 16
GRADIENT_TOL = 1e-3  # in sds


@dataclass(frozen=True)
class Frame:
    """Independent normals, and the axes along which the density is roughly round.

    The axes are ``sd`` times a matrix that is ``rotation`` on the indices ``block`` and the
    identity elsewhere. They undo collinearity, such as a calendar year's with the intercept.
    """

    mean: np.ndarray
    sd: np.ndarray
    block: np.ndarray
    rotation: np.ndarray  # symmetric

    def step(self, z: np.ndarray) -> np.ndarray:
        """The move of the model's variables that ``z``, of shape (..., size), stands for."""
        move = z * self.sd
        move[..., self.block] = z[..., self.block] @ self.rotation * self.sd[self.block]
        return move

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in the model's variables as one in ``z``."""
        pulled = gradient * self.sd
        pulled[self.block] = self.rotation @ pulled[self.block]
        return pulled


@dataclass(frozen=True)
class Noise:
    """Antithetic standard normal draws that hit each of a variable's quantiles once."""

    quantiles: np.ndarray  # (pair,)
    ranks: np.ndarray  # (pair, size), small integers to save memory

    def __iter__(self) -> Iterator[np.ndarray]:
        for ranks in self.ranks:
            draw = self.quantiles.take(ranks)
            yield draw
            yield -draw

    def __len__(self) -> int:
        return 2 * len(self.ranks)


def draw_noise(draws: int, size: int, block: np.ndarray, rng: np.random.Generator) -> Noise:
    """``draws``, a power of two, vectors whose every element has mean 0 and variance 1 exactly."""
    edges = special.ndtri(np.linspace(0, 1, draws + 1))
    # Each stratum is stood for by its root mean square. Its mirror image is the antithetic draw.
    moment = np.nan_to_num(edges) * stats.norm.pdf(edges)
    quantiles = (np.sign(edges[1:] + edges[:-1]) * np.sqrt(1 - draws * np.diff(moment)))[::2]
    ranks = np.tile(np.arange(draws // 2, dtype=np.uint16)[:, None], size)
    rng.permuted(ranks, axis=0, out=ranks)
    if block.size:  # These interact most, and Sobol's points balance their pairs as well.
        ranks[:, block] = stats.qmc.Sobol(block.size, rng=rng).random(draws // 2) * (draws // 2)
    return Noise(quantiles, ranks)


def first_frame(
    density: Differentiable,
    rng: np.random.Generator,
    tick: Callable[[], None] = lambda: None,
) -> Frame:
    """A rough mean-field fit from few draws.

    The joint mode is no substitute: in a centred model it lies where the effects' sd is zero.
    """
    mean = density.initial
    parts = sorted((np.arange(s.start, s.stop) for s in density.slices.values()), key=len)
    small = np.searchsorted(np.cumsum([len(part) for part in parts]), BLOCK, side="right")
    block = np.concatenate([np.empty(0, int), *parts[:small]])
    sd = _guess_sd(density, mean, [*block[:, None], *parts[small:]])
    noise = draw_noise(FIRST_DRAWS, mean.size, block, rng)
    for _ in range(20):
        if np.isfinite(_elbo(density, mean, sd, noise)[0]):
            break
        sd = sd / 4
    frame = Frame(mean, sd, block, np.eye(block.size))
    for _ in range(20):
        frame, settled = maximise(density, _rotated(density, frame, noise), noise, 40, tick)
        if settled:
            break
    return _rotated(density, frame, noise)


def maximise(
    density: Differentiable, frame: Frame, noise: Noise, steps: int, tick: Callable[[], None]
) -> tuple[Frame, bool]:
    """Up to ``steps`` of L-BFGS along the frame's axes, and whether the gradient vanished."""
    log_sd_unit = np.sqrt(0.5)  # The ELBO's curvature in a log sd is two.
    worst = -np.inf

    def moved(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift, stretch = v.reshape(2, -1)
        return frame.mean + frame.step(shift), frame.sd * np.exp(log_sd_unit * stretch)

    def loss(v: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal worst
        tick()
        value, by_mean, by_log_sd = _elbo(density, *moved(v), noise)
        gradient = np.concatenate([frame.pull(by_mean), log_sd_unit * by_log_sd])
        if worst == -np.inf:
            worst = -value + abs(value) + 1
        if not (-value < worst and np.isfinite(gradient).all()):
            return worst, np.ones_like(v)  # The line search backs off a wall, but not infinity.
        return -value, -gradient

    options = {"maxiter": steps, "maxcor": 20, "gtol": GRADIENT_TOL, "ftol": 0, "maxls": 30}
    with np.errstate(all="ignore"):
        start = np.zeros(2 * frame.mean.size)
        found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
        mean, sd = moved(found.x)
    # A gradient is in sds only while the frame's sds are still about right.
    settled = abs(found.jac).max() < 10 * GRADIENT_TOL and abs(np.log(sd / frame.sd)).max() < 0.5
    return Frame(mean, sd, frame.block, frame.rotation), bool(settled)


def _elbo(
    density: Differentiable, mean: np.ndarray, sd: np.ndarray, noise: Noise
) -> tuple[float, np.ndarray, np.ndarray]:
    """The ELBO up to a constant, and its gradients in the means and the log sds."""
    total, by_mean, by_sd = 0.0, np.zeros_like(mean), np.zeros_like(mean)
    with np.errstate(all="ignore"):
        for draw in noise:
            value, gradient = density(mean + sd * draw)
            total += value
            by_mean += gradient
            by_sd += gradient * draw
        n = len(noise)
        return total / n + np.log(sd).sum(), by_mean / n, sd * by_sd / n + 1


def _guess_sd(density: Differentiable, mean: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Sds of at most one from the curvature, moving each group of indices as a whole."""
    sd = np.ones_like(mean)
    for group in groups:
        step = np.zeros((1, mean.size))
        step[0, group] = 1e-8 * np.maximum(1, abs(mean[group]))
        change = forward_jacobian(lambda xs: np.array([density(x)[1] for x in xs]), mean, step)
        sd[group] = np.fmax(1, abs(change[group, 0] / step[0, group])) ** -0.5
    return sd


def _rotated(density: Differentiable, frame: Frame, noise: Noise) -> Frame:
    """The frame with the inverse square root of the block's mean Hessian as its rotation."""
    mean, sd, block, h = frame.mean, frame.sd, frame.block, 1e-6

    def slope(shift: np.ndarray) -> np.ndarray:
        """In the block's own sds, as the shift is."""
        moved = mean.copy()
        moved[block] += shift * sd[block]
        return (_elbo(density, moved, sd, noise)[1] * sd)[block]

    origin, steps = np.zeros(block.size), h * np.eye(block.size)
    hessian = -forward_jacobian(lambda shifts: np.array([*map(slope, shifts)]), origin, steps) / h
    if not np.isfinite(hessian).all():
        return frame
    # The diagonal is one at the optimum, but differences do not see the curvature of a kink.
    np.fill_diagonal(hessian, np.maximum(abs(hessian.diagonal()), 0.1))
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return Frame(mean, sd, block, vectors / np.sqrt(abs(values) + 1e-10) @ vectors.T)
