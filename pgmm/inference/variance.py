"""Is an effect's variance zero?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pymc as pm
from scipy.special import ndtr

from pgmm.algebra.calculus import Evaluator, derivative, substitute
from pgmm.algebra.expression import ZERO, Expr, symbol, variable
from pgmm.inference.intervals import check_choice
from pgmm.inference.limits import Limit, find_maximum
from pgmm.inference.marginal import Effects, Seed
from pgmm.inference.methods import resolve
from pgmm.inference.newton import Summit
from pgmm.inference.simulate import Simulator
from pgmm.integrators.base import Method, check_count
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.moments import weighted_response
from pgmm.results.progress import track
from pgmm.structure.errors import StructureError
from pgmm.structure.reading import bind, read
from pgmm.structure.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.terms import CHUNK, Term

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

    def fit(self, method: Method) -> tuple[np.ndarray, float]:
        """``theta``, with the idle coordinates at their start, and the log likelihood."""
        # With no effect left, one node is exact.
        method = Laplace() if len(self.full.effects.shapes) == 1 else method
        summit, limits = find_maximum(method.bind(self.structure))
        theta, start = summit.theta.copy(), self.full.start[self.spread]
        theta[self.spread] = np.where(self.full.plain[self.spread] & (start == 0), 1, start)
        return theta, _height(summit, limits)

    def ratio(self, method: Method) -> tuple[float, np.ndarray]:
        """Twice the log likelihood ratio, or NaN if a fit failed, and ``theta`` under the null."""
        theta, low = self.fit(method)
        ratio = 2 * (_height(*find_maximum(method.bind(self.full))) - low)
        return 0.0 if ratio < _TIE else ratio, theta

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
        """The likelihood's slope in the variance at zero, over its standard deviation.

        With ``a`` and ``b`` a row's first two derivatives in the effect, the slope is the sum of
        ``a a'`` over the pairs of rows in a cluster, plus that of ``c = (a^2 + b) / 2`` over the
        rows. Rows are independent under the null, so the pairs have the variance ``sum b b'``, and
        only ``c`` is correlated with the other scores, on which it is regressed. Both parts are
        averages over rows, not over clusters, and so are steady when clusters are few.
        """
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
        theta, value = self.fit(Laplace())
        if np.isnan(value):
            raise ValueError(f"The fit without {self.shown!r} failed. See fit(model).messages.")
        count, size = full.effects.size, len(theta) + 1
        first, second = np.zeros((2, count))
        gram, totals, own = np.zeros((size, size)), np.zeros(size), np.zeros(2)
        for term, weights in _weighted_chunks(full):
            a, b, scores = _derivatives(full, term, theta)
            share = np.divide(1, weights, out=np.zeros(term.size), where=weights > 0)
            if term.effects:
                first += np.bincount(term.effects[0], a, count)
                second += np.bincount(term.effects[0], b, count)
            own += (a * a) @ share, (b * b) @ share
            rows = np.column_stack([scores, (a * a * share + b) / 2])
            gram += rows.T @ (rows * share[:, None])
            totals += rows.sum(axis=0)
        lengths = np.sqrt(gram.diagonal()[:-1]) + 1e-150
        inverse = np.linalg.pinv(gram[:-1, :-1] / lengths / lengths[:, None], 1e-10, True)
        contrast = np.append(-inverse @ (gram[:-1, -1] / lengths) / lengths, 1)
        slope = (first @ first - own[0]) / 2 + contrast @ totals
        variance = (second @ second - own[1]) / 2 + contrast @ gram @ contrast
        if not variance > 1e-8 * own[1]:
            raise StructureError(
                f"These data cannot tell the variance of {self.shown!r} from the other parameters. "
                "The test needs clusters with more than one row."
            )
        return float(slope / np.sqrt(variance))


def _height(summit: Summit, limits: list[Limit]) -> float:
    """The highest value, even if it is only approached. NaN if the search failed."""
    reached = summit.converged or any(limit.kind in ("runaway", "separated") for limit in limits)
    return summit.value if reached and np.isfinite(summit.value) else np.nan


def _idle(structure: Structure, terms: list[Term]) -> list[int]:
    """The coordinates of ``theta`` that none of these terms sees."""
    inputs, used = structure.inputs, set(structure.aliased)
    for term in terms:
        for leaf in term.density.symbols:
            for i in range(inputs.size)[_inputs_of(term, variable(leaf))]:
                if i < len(inputs.expressions):
                    used |= {x.index for x in inputs.expressions[i].symbols}
                else:
                    used.add(inputs.coordinates[i - len(inputs.expressions)])
    return [j for j in range(len(structure.start)) if j not in used]


def _inputs_of(term: Term, x: Expr) -> slice:
    """The inputs that a symbol of a term stands for."""
    if x.value.kind == "predictor":
        design = term.designs[x.value.index]
        return slice(design.start, design.start + design.width)
    return slice(x.value.index, x.value.index + (x.value.kind == "input"))


def _weighted_chunks(structure: Structure) -> Iterator[tuple[Term, np.ndarray]]:
    """The likelihood's rows, a few at a time, with the number of observations each stands for."""
    for term in (term for term in structure.terms if term.role == "likelihood"):
        target, weights = structure.model[term.source], None
        if target not in structure.model.observed_RVs:
            if not (parts := weighted_response(structure.graphs, target)):
                raise StructureError(
                    f"The score test needs the rows' distribution, and {term.source!r} is a "
                    "Potential. Use kind='lrt'."
                )
            weights = np.asarray(structure.tracer()(parts[-1]))
        for start in range(0, term.size, CHUNK):
            part = term.select(np.arange(start, min(start + CHUNK, term.size)))
            yield part, np.ones(part.size) if weights is None else weights[part.positions]


def _derivatives(structure: Structure, term: Term, theta: np.ndarray) -> tuple[np.ndarray, ...]:
    """At an effect of zero: the rows' two derivatives in it, and their scores (row, parameter)."""
    u, inputs = symbol("effect", 0), structure.inputs
    leaves = [variable(x) for x in term.density.symbols if x.kind in ("input", "predictor")]
    slope = derivative(term.density, u)
    roots = [slope, derivative(slope, u), *(derivative(term.density, x) for x in leaves)]
    evaluate = Evaluator([substitute(root, {u: ZERO}) for root in roots])
    a, b, *rates = (
        np.broadcast_to(x, term.size)
        for x in evaluate(term.lookup(inputs(theta), structure.origin))
    )
    scores = np.zeros((term.size, inputs.size))
    for x, rate in zip(leaves, rates, strict=True):
        columns = term.designs[x.value.index].rows(slice(None)) if "predictor" in x.kinds else 1
        scores[:, _inputs_of(term, x)] += rate[:, None] * columns
    return a, b, scores @ inputs.jacobian(theta)
