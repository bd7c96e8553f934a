"""Is an effect's variance zero?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pymc as pm
from scipy.special import chdtrc, ndtr

from pgmm.arguments import Effects, Seed, check_choice, check_count
from pgmm.inference.errors.options import Options
from pgmm.inference.hypotheses.null import Null, find_null
from pgmm.inference.hypotheses.score import standardised_score
from pgmm.inference.many.engine import Refitter, highest
from pgmm.inference.many.simulated import blocks, design_of
from pgmm.inference.maximum.locate import locate
from pgmm.inference.simulate import Simulator
from pgmm.integrators.base import Integrator
from pgmm.integrators.choice import resolve
from pgmm.integrators.laplace import Laplace
from pgmm.structure.errors import StructureError
from pgmm.structure.reading import bind, read
from pgmm.structure.structure import Structure

KINDS = ("score", "lrt", "bootstrap")
_TIE = 1e-4  # a likelihood ratio this small is the boundary, to within the quadrature's error


@dataclass(frozen=True)
class VarianceTest:
    """A one-sided test of "the variance of ``effect`` is zero".

    Attributes
    ----------
    statistic
        The standardised score, or else twice the log of the likelihood ratio.
    mcse
        The Monte Carlo standard error of a bootstrap's ``pvalue``, or 0.
    """

    effect: str
    kind: str
    statistic: float
    pvalue: float
    mcse: float = 0.0
    messages: tuple[str, ...] = ()

    def __repr__(self) -> str:
        parts = [f"effect={self.effect!r}", f"kind={self.kind!r}"]
        parts += [f"statistic={self.statistic:.4g}", f"pvalue={self.pvalue:.3g}"]
        parts += [f"mcse={self.mcse:.2g}"] * bool(self.mcse)
        return "\n".join([f"VarianceTest({', '.join(parts)})", *self.messages])


def variance_test(
    model: pm.Model,
    *,
    effect: str | None = None,
    kind: Literal["score", "lrt", "bootstrap"] = "score",
    replicates: int = 499,
    effects: Effects = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> VarianceTest:
    """Test whether an effect's variance is zero, with all other parameters estimated.

    Parameters
    ----------
    effect
        Its name, which may be left out if there is only one, or one component of a vector, such
        as ``"u_g[x]"``. Other effects stay in the model.
    kind
        ``"score"`` is Lin's (1997) test, from the fit without the effect. ``"lrt"`` refers the
        likelihood ratio to half chi-squared(k) and half chi-squared(k + 1), where k covariances
        vanish with the variance. ``"bootstrap"`` refers it to ``replicates`` data sets drawn
        from the fit without the effect.

    Examples
    --------
    >>> import pgmm
    >>> round(pgmm.variance_test(pgmm.models.cbpp(), kind="lrt").statistic, 1)
    14.1
    """
    check_choice("kind", kind, KINDS)
    check_count("replicates", replicates)
    structure = read(model, effects)
    null = find_null(structure, effect)
    if kind == "score":
        statistic = _score(structure, null)
        return VarianceTest(null.label, kind, statistic, float(ndtr(-statistic)))
    method, graphs = resolve(None, structure, "fit"), null.graphs(structure)
    reduced = null.held(bind(graphs))
    df = null.lost(structure, reduced) if kind == "lrt" else 0
    statistic, theta = _ratio(structure, reduced, method)
    if np.isnan(statistic):
        raise ValueError(f"The fit with or without {null.label!r} failed. See fit(model).messages.")
    if kind == "lrt":
        pvalue = sum(chdtrc(k, statistic) for k in (df - 1, df) if k) / 2 if statistic else 1
        return VarianceTest(null.label, kind, statistic, float(pvalue))

    simulator, rng = Simulator(reduced), np.random.default_rng(random_seed)
    designs = design_of(simulator, structure), null.held(design_of(simulator, reduced))
    with_effect, without = (Refitter(design, method, Options(reml=False)) for design in designs)
    drawn = blocks(simulator, theta, with_effect, replicates, rng, progressbar)
    ratios = _ratios(np.concatenate([with_effect.maxima(x) - without.maxima(x) for x in drawn]))
    # A failed refit counts as extreme, so failures cannot make the effect look significant.
    pvalue = (1 + np.sum(~(ratios < statistic))) / (1 + replicates)
    messages: tuple[str, ...] = ()
    if failed := np.isnan(ratios).sum():
        messages += (f"{failed} of {replicates} refits failed, and count toward the p-value.",)
    mcse = float(np.sqrt(pvalue * (1 - pvalue) / replicates))
    return VarianceTest(null.label, kind, statistic, float(pvalue), mcse, messages)


def _score(structure: Structure, null: Null) -> float:
    if len(structure.effects.shapes) > 1 or structure.clusters.dimension > 1:
        raise StructureError(
            f"The score test is for a single variance, and {null.label!r} is not the only one in "
            "this model. Use kind='lrt' or kind='bootstrap', which keep the others."
        )
    reduced = null.held(bind(null.graphs(structure)))
    null.lost(structure, reduced)
    optimum = highest(locate(reduced, Laplace()))  # with no effect, one node is exact
    if np.isnan(optimum.value):
        raise ValueError(f"The fit without {null.label!r} failed. See fit(model).messages.")
    # Any spread but zero gives the same statistic.
    theta, idle = optimum.theta.copy(), list(reduced.aliased[len(structure.aliased) :])
    theta[idle] = structure.generic_theta[idle]
    if np.isnan(statistic := standardised_score(structure, replace(optimum, theta=theta))):
        raise StructureError(
            f"These data cannot tell the variance of {null.label!r} from the other parameters. "
            "The test needs clusters with more than one row."
        )
    return statistic


def _ratio(full: Structure, reduced: Structure, method: Integrator) -> tuple[float, np.ndarray]:
    """Twice the log likelihood ratio, or NaN if a fit failed, and ``theta`` under the null."""
    null, whole = highest(locate(reduced, method)), highest(locate(full, method))
    return float(_ratios(whole.value - null.value)), null.theta


def _ratios(gains: np.ndarray | float) -> np.ndarray:
    return np.where(2 * gains < _TIE, 0.0, 2 * gains)
