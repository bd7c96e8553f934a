"""How far a method's posterior and evidence are from those of the exact integral."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.inference.bayes.draws import Draws, Request
from pgmm.inference.bayes.exact import Exact
from pgmm.inference.bayes.mode import Approximation
from pgmm.inference.bayes.targets import NOTHING, MethodTarget
from pgmm.inference.maximum.solution import MATTERS
from pgmm.integrators.base import Method
from pgmm.integrators.choice import find_reference, has_exact
from pgmm.integrators.unbiased.parts import NoMachineCode, Parts
from pgmm.results.progress import track
from pgmm.structure.structure import Structure

_TYPICAL = 32  # draws at which a method is checked against quadrature
_SAMPLED = 12  # and against a reference that itself needs draws
_FEW = 4  # and at which one that controls its error is
_EXACT = 2000  # draws of the exact posterior
# A probe starts at the most extreme draw, and goes on by these steps on the unconstrained scale.
_PROBES = (0.0, 0.5, 1.0, 2.0, 3.0, 5.0)
_PLAUSIBLE = 4.0  # a fall in the log posterior within which there should have been draws
_CLIMBING = 0.1  # the share of the fall that the error must undo, for a probe to go on


@dataclass(frozen=True)
class Bias:
    """The size of the error in the log evidence, and what the user must know of it."""

    error: float
    messages: tuple[str, ...]


@dataclass(frozen=True)
class Gaps:
    """The exact log likelihood less the method's at some points, and the errors of the former."""

    values: np.ndarray
    errors: np.ndarray
    messages: tuple[str, ...]

    @classmethod
    def at(cls, target: MethodTarget, points: np.ndarray) -> Gaps:
        own = target.integral.values(points).sum(axis=1)
        references = [
            find_reference(target.integral, theta)
            for theta in track(list(points), "Checking", target.progressbar and len(points) > 1)
        ]
        errors = np.array([found.error for found in references])
        exact = np.array([found.values.sum() for found in references])
        with np.errstate(invalid="ignore"):
            return cls(exact - own, errors, references[errors.argmax()].messages)

    def spread(self, count: int | None = None) -> float:
        """The sd of the first ``count`` gaps. A reference's noise counts, as it could hide one."""
        return float(self.values[:count].std(ddof=1))


def typical(method: Method, structure: Structure, thetas: np.ndarray) -> np.ndarray:
    """Evenly spaced draws at which to check an integral."""
    count = _FEW if method.is_exact else _TYPICAL if has_exact(structure) else _SAMPLED
    return thetas[np.linspace(0, len(thetas) - 1, count).astype(int)]


def measure(method: Method, target: MethodTarget, mode: Approximation, draws: Draws) -> Bias:
    """Compare with the exact integral at some of the draws, and beyond them.

    The exact posterior is the method's, reweighted by the exponential of the gap. While the gap's
    sd is small, no mean moves by more than that many posterior sds. Otherwise the method's draws
    say little about the exact posterior, which is then sampled too.
    """
    structure = target.structure
    gaps = Gaps.at(target, typical(method, structure, draws.thetas))
    spread, messages = gaps.spread(), gaps.messages
    error = float(abs(gaps.values.mean() + spread**2 / 2) + gaps.errors.mean())
    # One that controls its error was refined at the extreme draws, so it does not climb there.
    missed = () if method.is_exact else probe(method, target, draws.thetas, gaps.values.mean())
    if spread <= MATTERS and not missed:
        return Bias(error, messages)
    if not method.is_exact and (found := _against_exact(method, target, mode, draws)):
        return Bias(found.error, messages + (found.messages or missed))
    if missed:
        return Bias(np.nan, messages + missed)
    return Bias(error, (*messages, varying_error(method, structure, spread)))


def _instead(method: Method, structure: Structure) -> str:
    return "NUTS()" if method.is_exact else "AGHQ()" if has_exact(structure) else "Collapsed()"


def varying_error(method: Method, structure: Structure, spread: float) -> str:
    return (
        f"The error of {method!r} varies by {spread:.2g} across the posterior, so under the exact "
        "likelihood a mean could move by about that many posterior sds. "
        f"Use {_instead(method, structure)}."
    )


def probe(method: Method, target: MethodTarget, thetas: np.ndarray, gap: float) -> tuple[str, ...]:
    """Look past the draws for a region that only the method's error has kept them out of.

    An error that grows with an sd can push all draws to where it is small. So each parameter but
    the coefficients is followed outwards, with the others in step, for as long as the error undoes
    a part of the posterior's fall. ``gap`` is the error at a typical draw.
    """
    structure, centre = target.integral.structure, np.median(thetas, axis=0)
    height, offsets = target(centre[None])[0], thetas - thetas.mean(axis=0)
    for j in np.flatnonzero(~structure.is_coefficient & offsets.any(axis=0)):
        direction = offsets[:, j] @ offsets / (offsets[:, j] @ offsets[:, j])
        for end, sign in ((thetas[:, j].max(), 1), (thetas[:, j].min(), -1)):
            for step in _PROBES:
                theta = centre + (end + sign * step - centre[j]) * direction
                if not np.isfinite(fall := height - target(theta[None])[0]):
                    break
                found = Gaps.at(target, theta[None])
                rise = found.values[0] + found.errors[0] - gap
                if not max(MATTERS, _CLIMBING * fall) < rise < np.inf:
                    break
                if rise > 1 and fall - rise < _PLAUSIBLE:
                    return (
                        f"The error of {method!r} grows by about {rise:.2g} towards "
                        f"{'higher' if sign > 0 else 'lower'} values of "
                        f"{structure.coordinate_name(int(j))!r}, and that keeps the draws out of a "
                        "region where the exact posterior may have much of its mass. "
                        f"Use {_instead(method, structure)}.",
                    )
    return ()


def _against_exact(
    method: Method, target: MethodTarget, mode: Approximation, draws: Draws
) -> Bias | None:
    structure, request = (
        target.structure,
        Request(1, _EXACT, NOTHING, target.rng, target.progressbar),
    )
    try:
        exact = Exact(Parts(structure, mode.mean), mode, request).draw()
    except NoMachineCode:
        return None
    if exact.messages:
        return None
    error, shifts = abs(exact.log_evidence - draws.log_evidence), []
    variables = {name: structure.named[name] for name in structure.parameters.shapes}
    ours = structure.values(draws.thetas, None, variables)
    theirs = structure.values(exact.thetas, None, variables)
    for name, x in theirs.items():
        # Medians and quartiles exist under any tail.
        low, middle, high = np.quantile(x.reshape(len(x), -1), [0.16, 0.5, 0.84], axis=0)
        own = np.median(ours[name], axis=0).ravel()
        shift = abs(own - middle) / np.where(high > low, (high - low) / 2, np.inf)
        i = int(shift.argmax())
        shifts.append((shift[i], structure.labels.element(name, x.shape[1:], i), own[i], middle[i]))
    largest, name, before, after = max(shifts)
    noise = 1.25 * np.sqrt(sum(1 / x.attrs["effective_draws"] for x in (exact, draws)))
    if largest < max(MATTERS, 3 * noise):
        return Bias(error, ())
    text = (
        f"Under the exact likelihood the posterior would move by up to {largest:.2g} sds (the "
        f"median of {name!r}, from {before:.3g} to {after:.3g}). Use {_instead(method, structure)}."
    )
    return Bias(error, (text,))
