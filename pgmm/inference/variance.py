"""Is an effect's variance zero?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pymc as pm
from scipy.special import ndtr

from pgmm.algebra.calculus import substitute
from pgmm.algebra.expression import ZERO, symbol
from pgmm.inference.intervals import check_choice
from pgmm.inference.limits import find_maximum
from pgmm.inference.marginal import Effects, Seed
from pgmm.inference.methods import resolve
from pgmm.inference.newton import Summit
from pgmm.inference.score import inputs_of, standardised_score
from pgmm.inference.simulate import Simulator
from pgmm.integrators.base import Method, check_count
from pgmm.integrators.laplace import Laplace
from pgmm.results.progress import track
from pgmm.structure.errors import StructureError
from pgmm.structure.reading import bind, read
from pgmm.structure.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.terms import Term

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
        Its name, which may be left out if there is only one. Other effects stay in the model.
    kind
        ``"score"`` is Lin's (1997) test, from the fit without the effect. ``"lrt"`` refers the
        likelihood ratio to half a point mass at zero and half chi-squared(1). ``"bootstrap"``
        refers it to ``replicates`` data sets drawn from the fit without the effect.

    Examples
    --------
    >>> import pgmm
    >>> round(pgmm.variance_test(pgmm.models.cbpp(), kind="lrt").statistic, 1)
    14.1
    """
    check_choice("kind", kind, KINDS)
    check_count("replicates", replicates)
    structure = read(model, effects)
    null = Null(structure, _chosen(structure, effect))
    if kind != "bootstrap" and len(null.spread) > 1:
        raise StructureError(
            f"Without {null.shown!r}, {len(null.spread)} parameters vanish, and kind={kind!r} tests "
            "one. Use kind='bootstrap'. To test a slope beside an intercept, declare them apart, "
            "as in (1 | g) + (0 + x | g)."
        )
    if kind == "score":
        statistic = null.score()
        return VarianceTest(null.shown, kind, statistic, float(ndtr(-statistic)))
    method = resolve(None, structure, "fit")
    statistic, theta = null.ratio(method)
    if np.isnan(statistic):
        raise ValueError(f"The fit with or without {null.shown!r} failed. See fit(model).messages.")
    messages = (f"Both likelihoods are those of {method!r}.",) * isinstance(method, Laplace)
    if kind == "lrt":
        pvalue = float(ndtr(-np.sqrt(statistic))) if statistic else 1.0
        return VarianceTest(null.shown, kind, statistic, pvalue, messages=messages)
    rngs = np.random.default_rng(random_seed).spawn(replicates)
    ratios = np.fromiter(
        null.replicate(method, theta, track(rngs, "Bootstrap", progressbar)), float
    )
    # A failed refit counts as extreme, so failures cannot make the effect look significant.
    pvalue = (1 + np.sum(~(ratios < statistic))) / (1 + replicates)
    if failed := np.isnan(ratios).sum():
        messages += (f"{failed} of {replicates} refits failed, and count toward the p-value.",)
    mcse = float(np.sqrt(pvalue * (1 - pvalue) / replicates))
    return VarianceTest(null.shown, kind, statistic, float(pvalue), mcse, messages)


def _chosen(structure: Structure, effect: str | None) -> str:
    """The free variable that is meant. A non-centred one also goes by its Deterministic's name."""
    free = list(structure.effects.shapes)
    if effect is None and len(free) == 1:
        return free[0]
    names = dict(zip([*structure.user_effects, *free], 2 * free, strict=True))
    if effect not in names:
        raise ValueError(f"effect must name one of the effects {quote(free)}, not {effect!r}.")
    return names[effect]


class Null:
    """The model with one effect at its mean. ``spread`` lists the coordinates that this idles."""

    def __init__(self, full: Structure, name: str) -> None:
        self.full, self.name, self.at = full, name, full.effects.slices[name]
        form = full.graphs.standard[full.model[name]]
        if form.variable is form.value:
            raise StructureError(
                f"{name!r} is not normal or Student's t, so it has no scale that could be zero. "
                "Compare fit(model).log_marginal with that of a model without it."
            )
        terms = [t if t.source == name else self._without(t) for t in full.terms]
        self.spread = _idle(full, [term for term in terms if term.source != name])
        if not self.spread:
            raise StructureError(
                f"{name!r} has no variance of its own to test. Give it an sd that nothing shares."
            )
        # The search holds aliased coordinates still, which is what idle ones need.
        aliased = (*full.aliased, *self.spread)
        self.structure = replace(full, terms=tuple(terms), aliased=aliased, memo={})

    @property
    def shown(self) -> str:
        names = dict(zip(self.full.effects.shapes, self.full.user_effects, strict=True))
        return names[self.name] if names[self.name] in self.full.named else self.name

    def _without(self, term: Term) -> Term:
        own = [j for j, e in enumerate(term.effects) if self.at.start <= e[0] < self.at.stop]
        zeros = {symbol("effect", j): ZERO for j in own}
        return replace(term, density=substitute(term.density, zeros))

    def fit(self, method: Method) -> Summit:
        """The maximum, with the idle coordinates at their start."""
        # With no effect left, one node is exact.
        summit = _highest(
            self.structure, Laplace() if len(self.full.effects.shapes) == 1 else method
        )
        theta, start = summit.theta.copy(), self.full.start[self.spread]
        theta[self.spread] = np.where(self.full.plain[self.spread] & (start == 0), 1, start)
        return replace(summit, theta=theta)

    def ratio(self, method: Method) -> tuple[float, np.ndarray]:
        """Twice the log likelihood ratio, or NaN if a fit failed, and ``theta`` under the null."""
        null = self.fit(method)
        ratio = 2 * (_highest(self.full, method).value - null.value)
        return 0.0 if ratio < _TIE else ratio, null.theta

    def replicate(
        self, method: Method, theta: np.ndarray, rngs: Iterator[np.random.Generator]
    ) -> Iterator[float]:
        """The ratio for data drawn under the null."""
        simulator = Simulator(self.full)
        for rng in rngs:
            effects = simulator.effects(theta, rng)
            effects[self.at] = 0
            data = simulator(theta, rng, effects).data
            yield Null(bind(self.full.graphs, data), self.name).ratio(method)[0]

    def score(self) -> float:
        """The likelihood's slope in the variance at zero, over its standard deviation."""
        full = self.full
        if others := [name for name in full.effects.shapes if name != self.name]:
            raise StructureError(
                f"The score test needs a fit without any effect, and {quote(others)} would stay. "
                "Use kind='lrt' or kind='bootstrap', which keep it."
            )
        if full.clusters.dimension > 1:
            raise StructureError(
                f"Several elements of {self.shown!r} meet in a cluster, and the score test takes "
                "one. Use kind='lrt' or kind='bootstrap'."
            )
        summit = self.fit(Laplace())
        if np.isnan(summit.value):
            raise ValueError(f"The fit without {self.shown!r} failed. See fit(model).messages.")
        if np.isnan(statistic := standardised_score(full, summit)):
            raise StructureError(
                f"These data cannot tell the variance of {self.shown!r} from the other parameters. "
                "The test needs clusters with more than one row."
            )
        return statistic


def _highest(structure: Structure, method: Method) -> Summit:
    """The maximum, even if it is only approached. Its value is NaN if the search failed."""
    summit, limits = find_maximum(method.bind(structure))
    reached = summit.converged or any(limit.kind in ("runaway", "separated") for limit in limits)
    return summit if reached and np.isfinite(summit.value) else replace(summit, value=np.nan)


def _idle(structure: Structure, terms: list[Term]) -> list[int]:
    """The coordinates of ``theta`` that none of these terms sees."""
    inputs, used = structure.inputs, set(structure.aliased)
    for term in terms:
        for leaf in term.density.symbols:
            for i in range(inputs.size)[inputs_of(term, leaf)]:
                if i < len(inputs.expressions):
                    used |= {x.index for x in inputs.expressions[i].symbols}
                else:
                    used.add(inputs.coordinates[i - len(inputs.expressions)])
    return [j for j in range(len(structure.start)) if j not in used]
