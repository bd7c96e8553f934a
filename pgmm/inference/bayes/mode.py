"""The mode of the parameters' posterior, and the Gaussian there."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from pgmm.algebra.expression import summands
from pgmm.differences import quadratic
from pgmm.inference.maximum.newton import maximise, numerical_hessian
from pgmm.inference.maximum.step import spectrum
from pgmm.integrators.base import Expansion, Integral
from pgmm.structure.checks.data import explain_infinite
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import MAX_SMALL, Arrays

TAIL = 3.0  # standard deviations from the mode at which the rules are checked too
_FARTHEST = 2.0  # and no farther in a log sd, where a flat mode says little about the tails
_ROUNDS = 10
_PLATEAU = 15.0  # a level stretch this far below the mode is one that no sampler reaches
_WIDTHS = 10.0 ** np.arange(-9, 9)


@dataclass(frozen=True)
class Approximation:
    """A Gaussian in ``theta``, with the covariance ``root @ root.T``.

    The ``integral`` has rules that are good at its mean and in its tails. Where the density
    ``is_rough``, the Gaussian is fitted across its own width, and not at a mode.
    """

    integral: Integral
    mean: np.ndarray
    root: np.ndarray
    converged: bool = True
    is_rough: bool = False

    def triangular(self) -> np.ndarray:
        """A ``root`` whose first axes alone move the parameters that are not coefficients."""
        order = np.argsort(self.integral.structure.is_coefficient, kind="stable")
        upper = np.linalg.qr(self.root[order].T, mode="r")
        return (upper.T * np.sign(upper.diagonal()))[np.argsort(order)]

    def distances(self, thetas: np.ndarray) -> np.ndarray:
        """From the mean, in sds."""
        return np.linalg.norm(np.linalg.solve(self.root, (thetas - self.mean).T), axis=0)


def approximate(integral: Integral, start: np.ndarray | None = None) -> Approximation:
    """The Gaussian at the posterior's mode, or at the one that is nearest to ``start``."""
    structure = integral.structure
    if not structure.parameters.size:
        return Approximation(integral.refined(np.zeros(0)), np.zeros(0), np.zeros((0, 0)))
    theta, bounded = _start(integral) if start is None else start, ~structure.is_untransformed
    widths = _widths(structure, theta)

    def objective(theta: np.ndarray, hessian: bool) -> Expansion:
        found = integral.expand(theta, hessian)
        prior = expand_prior(structure, theta, widths)
        matrix = None if found.hessian is None else found.hessian + prior.hessian
        # The mode only places a proposal, so Louis's Hessian is as good as exact.
        return Expansion(found.value + prior.value, found.gradient + prior.gradient, matrix, True)

    for _ in range(_ROUNDS):
        optimum = maximise(objective, theta, bounded, tolerance=1e-3, iterations=20)
        if not np.isfinite(optimum.value):
            explain_infinite(structure)
            raise ValueError("The likelihood is not finite at the model's initial point.")
        settled, theta = optimum.converged or optimum.theta is theta, optimum.theta
        values, vectors = spectrum(-optimum.hessian)
        if not settled:
            widths = _widths(structure, theta)
        if optimum.converged and values.min(initial=0) < -1e-3:  # a saddle, as between twin modes
            theta = theta + vectors[:, 0] / max(1, np.linalg.norm(vectors[:, 0]))
            continue
        before, integral = integral, integral.refined(theta)
        if integral is before and settled:
            break
    root = _root(integral, theta, optimum.hessian, widths)
    for j in np.flatnonzero(bounded):
        sd = np.linalg.norm(root[j])
        step = root @ root[j] / sd * min(TAIL, _FARTHEST / sd)
        integral = integral.refined(theta - step).refined(theta + step)
    integral.values(theta[None])  # so that the warm start is the mode's
    # A kink stops the search short of its tolerance, but within the posterior's width.
    return Approximation(integral, theta, root, bool(np.linalg.norm(optimum.gradient @ root) < 10))


def _start(integral: Integral) -> np.ndarray:
    """PyMC's initial point, unless a vague prior has put an sd there at a hopeless size."""
    structure = integral.structure
    starts = np.array([structure.start, np.where(structure.is_untransformed, structure.start, 0)])
    with np.errstate(all="ignore"):
        log_densities = structure.log_prior(starts)
    if not np.isfinite(log_densities[0]):
        raise ValueError(
            "The prior has no density at the model's initial point. Give the parameters an "
            "initval= that it allows."
        )
    return starts[(log_densities + integral.values(starts).sum(axis=1)).argmax()]


def require_decay(integral: Integral, mode: Approximation) -> None:
    """Refuse a posterior that stays level far from its mode, and so has no finite integral.

    It looks along each element of each parameter, and onward from the start through the mode.
    """
    structure = integral.structure
    basis, is_untransformed = structure.inputs.basis, structure.is_untransformed
    axes = structure.derived(_axes)
    axes = axes * (np.where(is_untransformed, 1e3, 10) / np.linalg.norm(axes, axis=1))[:, None]
    onward = is_untransformed * (mode.mean - structure.start)
    rays = np.vstack([axes, -axes, 1e3 * onward * (np.linalg.norm(onward) > 1)])
    with np.errstate(all="ignore"):
        near, far = (structure.log_prior(mode.mean + k * rays) for k in (1, 2))
        for ray in rays[(far > near - 1e-6) & np.isfinite(far) & rays.any(axis=1)]:
            points = mode.mean + np.arange(3)[:, None] * ray
            top, *level = structure.log_prior(points) + integral.values(points).sum(axis=1)
            if level[1] > max(level[0] - 0.01, top - _PLATEAU):
                name = structure.coordinate_name(abs(basis @ ray / basis.diagonal()).argmax())
                raise ValueError(
                    f"The posterior is improper: neither the data nor the prior limit {name!r}. "
                    "Give it a proper prior."
                )


def _root(integral: Integral, theta: np.ndarray, guide: np.ndarray, fine: np.ndarray) -> np.ndarray:
    structure = integral.structure
    likelihood = integral.expand(theta).hessian
    if likelihood is None:
        likelihood = numerical_hessian(integral.gradients, theta, np.eye(len(theta)), guide)
    # A coefficient's prior is measured across the posterior's width, which smooths over a kink.
    root = _inverse_root(guide)
    sds = np.linalg.norm(structure.inputs.basis @ root, axis=1)
    for _ in range(5):
        widths = np.where(structure.is_untransformed, sds, fine)
        root = _inverse_root(likelihood + expand_prior(structure, theta, widths).hessian)
        before, sds = sds, np.linalg.norm(structure.inputs.basis @ root, axis=1)
        if np.allclose(sds, before, rtol=0.1, atol=0):
            break
    return root


def _inverse_root(hessian: np.ndarray) -> np.ndarray:
    values, vectors = spectrum(-hessian)
    return vectors / np.sqrt(np.maximum(abs(values), 1e-14))


def _linked_pairs(structure: Structure) -> np.ndarray:
    """The pairs (2, pair) of PyMC's unconstrained values that meet in a term of the prior."""
    pairs: set[tuple[int, int]] = set()
    for part in structure.prior_parts[0]:
        whole = Arrays().small(part) if part.size <= MAX_SMALL else np.zeros(0, object)
        for term in (term for x in whole.flat for term, _ in summands(x)):
            pairs.update(combinations(sorted(leaf.index for leaf in term.symbols), 2))
    return np.array(sorted(pairs), int).reshape(-1, 2).T


def _axes(structure: Structure) -> np.ndarray:
    """The move of ``theta`` for a unit of each of PyMC's unconstrained values."""
    return np.linalg.inv(structure.inputs.basis).T


@np.errstate(all="ignore")
def expand_prior(structure: Structure, theta: np.ndarray, widths: np.ndarray) -> Expansion:
    """By central differences in PyMC's unconstrained values, where few of them interact.

    Those that leave the prior's support count as zero.
    """
    axes, basis, pairs = (
        structure.derived(_axes),
        structure.inputs.basis,
        structure.derived(_linked_pairs),
    )
    value, *slopes = quadratic(
        lambda steps: structure.log_prior(theta + steps @ axes), 0 * theta, widths, pairs
    )
    gradient, hessian = (np.nan_to_num(x, posinf=0, neginf=0) for x in slopes)
    return Expansion(value, gradient @ basis, basis.T @ hessian @ basis)


def _widths(structure: Structure, theta: np.ndarray) -> np.ndarray:
    """Steps of about a hundredth of the prior's own scale, which follows each covariate's unit."""
    widths, axes = np.full(len(theta), 1e-3), structure.derived(_axes)
    unknown = np.flatnonzero(structure.is_untransformed)
    with np.errstate(all="ignore"):
        here = structure.log_prior(theta)
        # A prior that never bends is flat, and any step will do.
        for lengths in np.array_split(_WIDTHS, 1 + len(unknown) // 20):
            if not (len(unknown) and len(lengths)):
                break
            steps = lengths[:, None, None] * axes[unknown]
            up, down = structure.log_prior(theta + np.array([steps, -steps]))
            bent = ~(abs(up + down - 2 * here) < 1e-5 * (1 + 1e-4 * abs(here)))
            is_found = bent.any(axis=0)
            widths[unknown[is_found]] = lengths[bent.argmax(axis=0)][is_found]
            unknown = unknown[~is_found]
    return widths
