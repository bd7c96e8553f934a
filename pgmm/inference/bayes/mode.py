"""The mode of the parameters' posterior, and the Gaussian there."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.differences import quadratic
from pgmm.inference.maximum.newton import maximise, numerical_hessian, spectrum
from pgmm.integrators.base import Expansion, Integral
from pgmm.structure.checks.data import explain_infinite
from pgmm.structure.structure import Structure

TAIL = 3.0  # standard deviations from the mode at which the rules are checked too
_FARTHEST = 2.0  # and no farther in a log sd, where a flat mode says little about the tails
_ROUNDS = 10
_MIRRORS = 5
_PLATEAU = 15.0  # a level stretch this far below the mode is one that no sampler reaches
_WIDTHS = 10.0 ** np.arange(-9, 9)
_DENSE = 100  # parameters up to which the prior's Hessian has its cross terms


@dataclass(frozen=True)
class Approximation:
    """A Gaussian in ``theta``, with the covariance ``root @ root.T``.

    The ``integral`` has rules that are good at its mean and in its tails.
    """

    integral: Integral
    mean: np.ndarray
    root: np.ndarray
    converged: bool = True


def approximate(integral: Integral) -> Approximation:
    """The Gaussian at the posterior's mode."""
    structure = integral.structure
    theta, bounded = _start(integral), ~structure.is_untransformed

    def objective(theta: np.ndarray, hessian: bool) -> Expansion:
        found = integral.expand(theta, hessian)
        prior = expand_prior(structure, theta, _widths(structure, theta))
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
        if optimum.converged and values.min(initial=0) < -1e-3:  # a saddle, as between twin modes
            theta = theta + vectors[:, 0] / max(1, np.linalg.norm(vectors[:, 0]))
            continue
        before, integral = integral, integral.refined(theta)
        if integral is before and settled:
            break
    root = _root(integral, theta, optimum.hessian)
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


def reflections(integral: Integral, mode: Approximation) -> np.ndarray:
    """The changes of sign that lead to twin modes, as maps of ``theta``, the identity first.

    Each element of a parameter is tried, and each parameter as a whole.
    """
    structure, d = integral.structure, len(mode.mean)
    basis, whole = structure.inputs.basis, np.zeros((len(structure.parameters.shapes), d), bool)
    for row, at in zip(whole, structure.parameters.slices.values(), strict=True):
        row[at] = True
    flips = np.vstack([np.eye(d, dtype=bool), whole])
    signs = 1 - 2.0 * flips[~(flips & ~structure.is_untransformed).any(axis=1)]
    near = mode.mean + mode.root.sum(axis=1) / np.sqrt(4 * d)  # no coordinate is zero by symmetry
    points = np.vstack([near, np.linalg.solve(basis, (signs * (basis @ near)).T).T])
    with np.errstate(all="ignore"):
        values, priors = integral.values(points).sum(axis=1), structure.log_prior(points)
        same = (abs(values - values[0]) < 1e-3) & (priors > priors[0] - 12)
    far = np.linalg.norm(np.linalg.solve(mode.root, (points - near).T), axis=0) > 3
    group = np.ones((1, d))
    for sign in signs[(same & far)[1:]]:
        if not (group == sign).all(axis=1).any():
            group = np.vstack([group, group * sign])
        if len(group) > 2**_MIRRORS:
            name = structure.coordinate_name(sign.argmin())
            raise ValueError(
                f"The likelihood cannot tell the signs of {name!r} and others, so the posterior "
                "has too many modes. Give them positive priors."
            )
    return np.array([np.eye(d), *(np.linalg.solve(basis, s[:, None] * basis) for s in group[1:])])


def require_decay(integral: Integral, mode: Approximation) -> None:
    """Refuse a posterior that stays level far from its mode, and so has no finite integral.

    It looks along each element of each parameter, and onward from the start through the mode.
    """
    structure = integral.structure
    basis, is_untransformed = structure.inputs.basis, structure.is_untransformed
    axes = np.linalg.inv(basis).T
    axes *= (np.where(is_untransformed, 1e3, 10) / np.linalg.norm(axes, axis=1))[:, None]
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


def _root(integral: Integral, theta: np.ndarray, guide: np.ndarray) -> np.ndarray:
    structure = integral.structure
    likelihood = integral.expand(theta).hessian
    if likelihood is None:
        likelihood = numerical_hessian(integral.gradients, theta, np.eye(len(theta)), guide)
    # A coefficient's prior is measured across the posterior's width, which smooths over a kink.
    fine, total = _widths(structure, theta), guide
    for _ in range(5):
        widths = np.where(structure.is_untransformed, (abs(total.diagonal()) + 1e-30) ** -0.5, fine)
        before, total = total, likelihood + expand_prior(structure, theta, widths).hessian
        if np.allclose(total.diagonal(), before.diagonal(), rtol=0.2, atol=0):
            break
    values, vectors = spectrum(-total)
    return vectors / np.sqrt(np.maximum(abs(values), 1e-14))


def expand_prior(structure: Structure, theta: np.ndarray, widths: np.ndarray) -> Expansion:
    """By central differences. Those that leave the prior's support count as zero."""
    with np.errstate(all="ignore"):
        value, *slopes = quadratic(structure.log_prior, theta, widths, len(theta) > _DENSE)
    gradient, hessian = (np.nan_to_num(x, posinf=0, neginf=0) for x in slopes)
    return Expansion(value, gradient, hessian)


def _widths(structure: Structure, theta: np.ndarray) -> np.ndarray:
    """Steps of about a hundredth of the prior's own scale, which follows each covariate's unit."""
    widths = np.full(len(theta), 1e-3)
    steps = _WIDTHS[:, None, None] * np.eye(len(theta))[structure.is_untransformed]
    if steps.size:
        with np.errstate(all="ignore"):
            up, down = structure.log_prior(theta + np.array([steps, -steps]))
            here = structure.log_prior(theta)
            bent = ~(abs(up + down - 2 * here) < 1e-5 * (1 + 1e-4 * abs(here)))
        widths[structure.is_untransformed] = _WIDTHS[bent.argmax(axis=0)]
    return widths
