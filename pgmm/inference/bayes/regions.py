"""The separate regions of a posterior: its modes, their twins, and a proposal for them all."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from pgmm.algebra.calculus import substitute
from pgmm.algebra.expression import symbol, variable
from pgmm.inference.bayes.mode import Approximation, approximate
from pgmm.inference.bayes.proposal import (
    Mirrored,
    Mixture,
    Nothing,
    Proposal,
    Source,
    squared_distances,
    with_floor,
)
from pgmm.inference.bayes.ridge import Ridge, find_ridge
from pgmm.inference.bayes.spikes import widened
from pgmm.inference.bayes.symmetries import find_images
from pgmm.inference.bayes.targets import Target
from pgmm.structure.concavity import is_concave
from pgmm.structure.structure import Structure

MAX_MODES = 12
MATTERS = 0.01  # a share of the posterior
_OUTWEIGHED = 15.0  # how much lower a region's log mass must be, for it to get no proposals
_DISTANCES = 4 * 1.5 ** np.arange(12).reshape(3, 4)  # sds along a ray, in three rounds
_DEEP = 50.0  # a fall past which a ray is not followed
_AXES = 24  # along which a start is climbed, the first being the covariances'
_CLIMB = 40  # steps
_STEP = 1e-2  # of a difference, in the first mode's sds
_LENGTHS = np.array([3, 1, 0.3, 0.03])


@dataclass(frozen=True)
class Peak:
    """A mode with its ``images``, and about the log of the mass at each."""

    mode: Approximation
    images: np.ndarray
    log_masses: np.ndarray

    @classmethod
    def at(cls, target: Target, mode: Approximation) -> Peak:
        images = find_images(target, mode)
        return cls(mode, images, target(images @ mode.mean) + np.linalg.slogdet(mode.root)[1])

    def distances(self, thetas: np.ndarray) -> np.ndarray:
        """To the nearest image, in sds."""
        twins = self.images @ self.mode.mean, self.images @ self.mode.root
        return np.sqrt(squared_distances(thetas, *twins).min(axis=1))

    def proposal(self) -> Source:
        leading = ~self.mode.integral.structure.is_untransformed
        gaussian = Proposal.gaussian(self.mode.mean, self.mode.root, leading)
        if len(self.images) == 1:
            return gaussian
        return Mirrored(gaussian, self.images, with_floor(softmax(self.log_masses)))


@dataclass(frozen=True)
class Regions:
    """The ``peaks``, with the heaviest first. ``messages`` say if some may be missing."""

    peaks: list[Peak]
    ridge: Ridge | None = None
    messages: tuple[str, ...] = ()

    @property
    def is_placed(self) -> bool:
        """Whether a proposal can start from them."""
        return self.peaks[0].mode.converged or self.ridge is not None

    @property
    def log_masses(self) -> np.ndarray:
        ridge = [self.ridge.log_mass] if self.ridge else []
        return np.concatenate([*(peak.log_masses for peak in self.peaks), ridge])

    @property
    def elsewhere(self) -> float:
        """About the share of the posterior that is not at the first mode."""
        return float(1 - softmax(self.log_masses)[0]) if len(self.log_masses) > 1 else 0.0

    def beyond_a_chain(self) -> tuple[str, ...]:
        """What to say if a Markov chain has been run in place of importance sampling."""
        if self.elsewhere < MATTERS:
            return ()
        return (
            f"About {self.elsewhere:.0%} of the posterior lies at other modes, between which NUTS "
            "does not move. Identify the model, as by positive priors or the ordered transform.",
        )

    def proposal(self) -> Source:
        if not len(self.peaks[0].mode.mean):
            return Nothing()
        parts = [peak.proposal() for peak in self.peaks]
        parts += [self.ridge.proposal] if self.ridge else []
        if len(parts) == 1:
            return parts[0]
        return Mixture(tuple(parts), np.full(len(parts), 1 / len(parts)))


@np.errstate(all="ignore")
def find_regions(
    target: Target, mode: Approximation, rng: np.random.Generator, can_climb: bool = True
) -> Regions:
    """From one mode. Dispersed starts are climbed until a round of them finds nothing new."""
    structure = target.structure
    if not len(mode.mean):
        return Regions([Peak(mode, np.zeros((1, 0, 0)), np.zeros(1))])
    peaks = [Peak.at(target, mode)]
    ridge, messages = find_ridge(mode, target), tuple[str, ...]()
    moves = _may_have_modes(structure, mode.mean)
    count, known = 8 if moves.all() else 4, 0
    # A prior that is not symmetric may have moved a twin, so the first starts include those.
    twins = peaks[0].images[1 : count + 1] @ mode.mean
    starts = np.vstack([twins, _dispersed(mode, moves, count, rng)])
    starts = np.vstack([starts, _rises(target, mode)]) if can_climb else starts
    while can_climb and not ridge and known < len(peaks):
        known = len(peaks)
        for theta, height in zip(*_climb(target, peaks, starts), strict=True):
            top = max(peak.log_masses.max() for peak in peaks) - np.linalg.slogdet(mode.root)[1]
            if height > top - 2 * _OUTWEIGHED and not _is_inside(peaks, theta[None]):
                _add_peak(target, peaks, theta)
        if len(peaks) > MAX_MODES:
            text = f"The posterior has over {MAX_MODES} separate modes, and some may be missing."
            messages = (f"{text} Identify the model, or narrow its priors.",)
            break
        starts = _dispersed(mode, moves, 8 * min(len(peaks), 4), rng)
    peaks.sort(key=lambda peak: -logsumexp(peak.log_masses))
    least = max(logsumexp(peaks[0].log_masses), ridge.log_mass if ridge else -np.inf) - _OUTWEIGHED
    heavy = [peaks[0], *(peak for peak in peaks[1:] if logsumexp(peak.log_masses) > least)]
    return Regions(heavy, ridge if ridge and ridge.log_mass > least else None, messages)


def _add_peak(target: Target, peaks: list[Peak], start: np.ndarray) -> None:
    first = peaks[0].mode
    try:
        if first.is_rough:
            found = widened(target, replace(first, mean=start))
        else:
            found = approximate(first.integral, start)
    except ValueError:  # the method has no value there
        return
    if found.converged and not _is_inside(peaks, found.mean[None]):
        peak = Peak.at(target, found)
        if peak.log_masses.max() > max(each.log_masses.max() for each in peaks) - _OUTWEIGHED:
            peaks.append(peak)


def _may_have_modes(structure: Structure, theta: np.ndarray) -> np.ndarray:
    """All coordinates, less the coefficients if the rows are concave in those and the effects.

    The integral is then concave in the coefficients too, by Prékopa's theorem.
    """
    terms, first = [], len(structure.inputs.curved)
    for term in structure.terms:
        leaves = [x for x in term.density.symbols if x.kind in ("input", "predictor")]
        linear = [x for x in leaves if _is_of_coefficients(structure, term.inputs_of(x), first)]
        names = {variable(x): symbol("effect", len(term.effects) + j) for j, x in enumerate(linear)}
        terms.append(replace(term, density=substitute(term.density, names)))
    is_log_concave = is_concave(replace(structure, terms=tuple(terms)), theta)
    is_read = np.zeros(len(theta), bool)
    is_read[[leaf.index for x in structure.inputs.curved for leaf in x.symbols]] = True
    is_curved = structure.inputs.basis[is_read].any(axis=0)
    return ~(structure.is_coefficient & is_log_concave) | is_curved


def _is_of_coefficients(structure: Structure, inputs: slice, first: int) -> bool:
    if inputs.start < first:
        return False
    rows = structure.inputs.linear[inputs.start - first : inputs.stop - first]
    return bool(rows[:, structure.is_coefficient].any())


def _dispersed(
    mode: Approximation, moves: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Opposite pairs in the coordinates that ``moves`` marks.

    A positive parameter is within a factor of e**2 of its mode. The others are spread round PyMC's
    initial point, which favours no sign and no order.
    """
    structure, sds = mode.integral.structure, np.linalg.norm(mode.root, axis=1)
    is_real = structure.is_untransformed & moves
    centre = np.where(is_real, structure.start, mode.mean)
    sizes = np.where(is_real, np.maximum(abs(mode.mean - centre), 3 * sds), moves)
    steps = rng.uniform(-2, 2, (count // 2, len(sds))) * sizes
    return centre + np.vstack([steps, -steps])


def _rises(target: Target, mode: Approximation) -> np.ndarray:
    """Points far out along the axes where the posterior rises again, as heavy tails let it."""
    axes = mode.triangular().T[:_AXES]
    rays, found = np.vstack([axes, -axes]), [np.zeros((0, len(mode.mean)))]
    top = target(mode.mean[None])[0]
    last = np.full(len(rays), top)
    for distances in _DISTANCES:
        points = mode.mean + distances[:, None, None] * rays
        heights = target(points.reshape(-1, len(mode.mean))).reshape(len(distances), -1)
        has_risen = (np.diff(heights, axis=0, prepend=[last]) > 0.1) & (heights > top - _DEEP)
        found.append(points[has_risen.argmax(axis=0), range(len(rays))][has_risen.any(axis=0)])
        goes_on = (heights[-1] > top - _DEEP) & ~has_risen.any(axis=0)
        rays, last = rays[goes_on], heights[-1, goes_on]
        if not len(rays):
            break
    return np.vstack(found)


def _is_inside(peaks: list[Peak], thetas: np.ndarray) -> np.ndarray:
    """Whether each lies among the draws that a known mode's Gaussian would have."""
    radius = np.sqrt(min(thetas.shape[1], _AXES)) + 1
    return np.min([peak.distances(thetas) for peak in peaks], axis=0) < radius


def _climb(target: Target, peaks: list[Peak], starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By BFGS, all starts at once: where they end, and how high, with the highest first.

    A climb stops as soon as it is inside a known mode.
    """
    mode = peaks[0].mode
    root = mode.triangular()
    axes, size = root.T[:_AXES], min(len(root), _AXES)
    thetas = mode.mean + np.linalg.solve(root, (starts - mode.mean).T).T[:, :size] @ axes
    heights, inverses = target(thetas), np.tile(np.eye(size), (len(thetas), 1, 1))
    slopes, moves = np.zeros((2, len(thetas), size))
    live = np.flatnonzero(np.isfinite(heights))
    for _ in range(_CLIMB):
        if not len(live := live[~_is_inside(peaks, thetas[live])]):
            break
        ahead = target((thetas[live, None] + _STEP * axes).reshape(-1, len(root)))
        new = np.nan_to_num((ahead.reshape(-1, size) - heights[live, None]) / _STEP, neginf=0)
        inverses[live], slopes[live] = (
            _updated(inverses[live], moves[live], slopes[live] - new),
            new,
        )
        steps = (inverses[live] @ new[..., None])[..., 0]
        longest = np.abs(steps @ axes)[:, ~target.structure.is_untransformed].max(1, initial=1)
        trials = _LENGTHS[:, None, None] * steps / longest[:, None]
        found = target((thetas[live] + trials @ axes).reshape(-1, len(root))).reshape(-1, len(live))
        moves[live], gains = trials[found.argmax(0), range(len(live))], found.max(0) - heights[live]
        is_higher = gains > 0
        inverses[live[~is_higher]] /= 100
        moves[live[~is_higher]] = 0
        thetas[live] += moves[live] @ axes
        heights[live] += np.maximum(gains, 0)
        live = live[(steps * new).sum(axis=1) > 0.05]
    order = np.argsort(-heights)
    return thetas[order], heights[order]


def _updated(inverses: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """BFGS's inverse Hessians, for those steps along which the density was concave."""
    bends = (moves * changes).sum(axis=1)
    scaled = moves / np.where(bends > 0, bends, np.inf)[:, None]
    left = np.eye(moves.shape[1]) - scaled[:, :, None] * changes[:, None]
    return left @ inverses @ left.mT + scaled[:, :, None] * moves[:, None]
