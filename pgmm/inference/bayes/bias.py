"""How far a method's posterior and evidence are from those of the exact integral."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgmm.inference.bayes.importance import Importance, Target
from pgmm.inference.bayes.parameters import MAX_PROPOSED, Draws
from pgmm.inference.maximum.solution import MATTERS
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Method, Reference
from pgmm.integrators.choice import exact_integral, has_exact
from pgmm.results.progress import track

_TYPICAL = 32  # draws at which an approximate method is checked
_FEW = 4  # and one that controls its error, or whose truth needs sampling
_EXACT = 1000  # proposals for the exact posterior


@dataclass(frozen=True)
class Bias:
    """The size of the error in the log evidence, and what the user must know of it."""

    error: float
    messages: tuple[str, ...]


@dataclass(frozen=True)
class Gaps:
    """The exact log likelihood less the method's at some draws, and the doubt in the former."""

    values: np.ndarray
    errors: np.ndarray
    messages: tuple[str, ...]

    @classmethod
    def at(
        cls, target: Target, points: np.ndarray, reference: Callable[[np.ndarray], Reference]
    ) -> Gaps:
        own = target.integral.values(points).sum(axis=1)
        references = [
            reference(theta) for theta in track(list(points), "Checking", target.progressbar)
        ]
        errors = np.array([found.error for found in references])
        exact = np.array([found.values.sum() for found in references])
        return cls(exact - own, errors, references[errors.argmax()].messages)

    def spread(self, count: int | None = None) -> float:
        """The sd of the first ``count`` gaps, without what the truth's own doubt explains."""
        variance = self.values[:count].var(ddof=1) - (self.errors[:count] ** 2).mean()
        return float(np.sqrt(np.maximum(variance, 0)))


def typical(thetas: np.ndarray, is_many: bool) -> np.ndarray:
    """Evenly spaced draws at which to check an integral."""
    return thetas[np.linspace(0, len(thetas) - 1, _TYPICAL if is_many else _FEW).astype(int)]


def measure(method: Method, target: Target, draws: Draws, rng: np.random.Generator) -> Bias:
    """Compare with the exact integral at some of the draws.

    The exact posterior is the method's, reweighted by the exponential of the gap. While the gap's
    sd is small, no mean moves by more than that many posterior sds. Otherwise the method's draws
    say little about the exact posterior, which is then sampled too.
    """
    integral, structure = target.integral, target.integral.structure
    is_checkable = has_exact(structure)
    exact = integral if method.is_exact or not is_checkable else exact_integral(integral)
    points = typical(draws.thetas, is_checkable and not method.is_exact)
    gaps = Gaps.at(
        target, points, lambda theta: exact.reference(theta) or Reference(np.array([np.nan]))
    )
    spread, messages = gaps.spread(), gaps.messages
    error = float(abs(gaps.values.mean() + spread**2 / 2) + gaps.errors.mean())
    if not spread > MATTERS:
        return Bias(error, messages)
    if is_checkable and not method.is_exact and structure.parameters.size <= MAX_PROPOSED:
        rough = Target(AGHQ(tol=1e-2).bind(structure), target.progressbar)
        if found := _against_exact(rough, draws, rng):
            return Bias(found.error, messages + found.messages)
    text = (
        f"The error of {method!r} varies by {spread:.2g} across the posterior, so under the exact "
        "likelihood a mean could move by about that many posterior sds. Check it with NUTS()."
    )
    return Bias(error, (*messages, text))


def _against_exact(exact: Target, draws: Draws, rng: np.random.Generator) -> Bias | None:
    structure, sampler = exact.integral.structure, Importance(exact, rng)
    sampler.adapt()
    run = sampler.extend(sampler.run(_EXACT))
    if not run.is_enough(_EXACT):
        return None
    error, shifts = abs(run.log_total()[0] - draws.log_evidence), []
    variables = {name: structure.named[name] for name in structure.parameters.shapes}
    ours = structure.values(draws.thetas, None, variables)
    theirs = structure.values(run.thetas[run.resample(10 * _EXACT, rng)], None, variables)
    for name, x in theirs.items():
        # Medians and quartiles exist under any tail.
        low, middle, high = np.quantile(x.reshape(len(x), -1), [0.16, 0.5, 0.84], axis=0)
        own = np.median(ours[name], axis=0).ravel()
        shift = abs(own - middle) / np.where(high > low, (high - low) / 2, np.inf)
        i = int(shift.argmax())
        shifts.append((shift[i], structure.labels.element(name, x.shape[1:], i), own[i], middle[i]))
    largest, name, before, after = max(shifts)
    noise = 1.25 * np.sqrt(1 / run.effective_size + 1 / draws.attrs["effective_draws"])
    if largest < max(MATTERS, 3 * noise):
        return Bias(error, ())
    text = (
        f"Under the exact likelihood the posterior would move by up to {largest:.2g} sds (the "
        f"median of {name!r}, from {before:.3g} to {after:.3g}). Use AGHQ()."
    )
    return Bias(error, (text,))
