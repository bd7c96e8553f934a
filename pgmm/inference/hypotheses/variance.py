"""Is an effect's variance zero?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import pymc as pm
from scipy.special import chdtrc, ndtr

from pgmm.arguments import Effects, Seed, check_choice, check_count
from pgmm.inference.errors.errors import Axes
from pgmm.inference.errors.groupings import is_grouped
from pgmm.inference.errors.options import Options
from pgmm.inference.errors.small_sample import working_model
from pgmm.inference.errors.working import Working
from pgmm.inference.hypotheses.balanced import Balanced
from pgmm.inference.hypotheses.null import Null, find_null
from pgmm.inference.hypotheses.score import standardised_score
from pgmm.inference.many.engine import Refitter, highest
from pgmm.inference.many.simulated import blocks, design_of
from pgmm.inference.maximum.locate import Located, locate
from pgmm.inference.maximum.newton import Optimum
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.inference.simulate import Simulator
from pgmm.integrators.choice import resolve
from pgmm.integrators.laplace import Laplace
from pgmm.structure.errors import StructureError
from pgmm.structure.reading import bind, read
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure

Kind = Literal["calibrated-score", "calibrated-lrt", "score", "lrt", "bootstrap"]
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

    Examples
    --------
    >>> import pgmm
    >>> test = pgmm.variance_test(pgmm.models.cbpp(), kind="lrt")
    >>> test.effect, round(test.statistic, 1)
    ('u_herd', 14.1)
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
    kind: Kind | None = None,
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
        ``"score"`` refers Lin's (1997) score to the normal. ``"lrt"`` refers the likelihood ratio
        to half chi-squared(k) and half chi-squared(k + 1), where k covariances vanish with the
        variance. Both are conservative with few clusters, and ``"calibrated-score"`` and
        ``"calibrated-lrt"`` refer the same statistics to distributions that allow for that.
        ``"bootstrap"`` refers the ratio to ``replicates`` data sets drawn without the effect. By
        default, the first of the two calibrated tests that applies, or else the bootstrap.

    Examples
    --------
    >>> import pgmm
    >>> round(pgmm.variance_test(pgmm.models.cbpp(), kind="lrt").statistic, 1)
    14.1
    """
    check_choice("kind", kind, (None, *get_args(Kind)))
    check_count("replicates", replicates)
    structure = read(model, effects)
    null = find_null(structure, effect)
    reduced = null.held(bind(null.graphs(structure)))
    kind = kind or _best_kind(structure, reduced, null)
    if kind.startswith("calibrated") and not is_grouped(structure, null.place(structure)):
        raise StructureError(
            f"The levels of {null.label!r} are not independent, so kind={kind!r} has no clusters "
            "to count. Use kind='lrt' or kind='bootstrap'."
        )
    if kind in ("score", "calibrated-score"):
        statistic, optimum = _score(structure, reduced, null)
        if kind == "score":
            return VarianceTest(null.label, kind, statistic, float(ndtr(-statistic)))
        like = Balanced.like(_working_at_null(structure, optimum), null.place(structure))
        return VarianceTest(null.label, kind, statistic, like.score_tail(statistic))
    method = resolve(None, structure, "fit")
    df = 0 if kind == "bootstrap" else null.lost(structure, reduced)
    whole, without_it = locate(structure, method), highest(locate(reduced, method))
    statistic, theta = float(_ratios(highest(whole).value - without_it.value)), without_it.theta
    if np.isnan(statistic):
        raise ValueError(f"The fit with or without {null.label!r} failed. See fit(model).messages.")
    if kind != "bootstrap" and not statistic:
        return VarianceTest(null.label, kind, statistic, 1.0)
    if kind == "lrt":
        pvalue = sum(chdtrc(k, statistic) for k in (df - 1, df) if k) / 2
        return VarianceTest(null.label, kind, statistic, float(pvalue))
    if kind == "calibrated-lrt":
        like = Balanced.like(_working_at(whole), null.place(structure))
        return VarianceTest(null.label, kind, statistic, like.ratio_tail(statistic, df - 1))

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


def _best_kind(structure: Structure, reduced: Structure, null: Null) -> Kind:
    if len(reduced.aliased) - len(structure.aliased) > null.count(structure):
        return "bootstrap"
    if not is_grouped(structure, null.place(structure)):
        return "lrt"
    has_distributions = len(responses(structure)) == len(structure.roles.likelihood)
    return "calibrated-score" if _is_single(structure) and has_distributions else "calibrated-lrt"


def _is_single(structure: Structure) -> bool:
    return len(structure.effects.shapes) == 1 and structure.clusters.dimension == 1


def _score(structure: Structure, reduced: Structure, null: Null) -> tuple[float, Optimum]:
    """The statistic, and the fit without the effect."""
    if not _is_single(structure):
        raise StructureError(
            f"The score test is for one variance of independent clusters, and {null.label!r} is "
            "not that, or not alone. Use kind='lrt' or leave kind= out, which keep the others."
        )
    null.lost(structure, reduced)
    optimum = highest(locate(reduced, Laplace()))  # with no effect, one node is exact
    if np.isnan(optimum.value):
        raise ValueError(f"The fit without {null.label!r} failed. See fit(model).messages.")
    # Any spread but zero gives the same statistic.
    theta, idle = optimum.theta.copy(), list(reduced.aliased[len(structure.aliased) :])
    theta[idle] = structure.generic_theta[idle]
    optimum = replace(optimum, theta=theta)
    if np.isnan(statistic := standardised_score(structure, optimum)):
        raise StructureError(
            f"These data cannot tell the variance of {null.label!r} from the other parameters. "
            "The test needs clusters with more than one row."
        )
    return statistic, optimum


def _working_at_null(structure: Structure, optimum: Optimum) -> Working:
    axes = Axes.of(optimum, Coefficients.tested(structure)).coefficients @ optimum.directions.T
    effects = np.zeros(structure.effects.size)
    return Working.at(structure, optimum.theta[None], effects[None], axes[None])


def _working_at(found: Located) -> Working:
    top = found.maximum
    coefficients = Coefficients.tested(top.integral.structure, top.held)
    return working_model(top, Axes.of(top.optimum, coefficients))


def _ratios(gains: np.ndarray | float) -> np.ndarray:
    return np.where(2 * gains < _TIE, 0.0, 2 * gains)
