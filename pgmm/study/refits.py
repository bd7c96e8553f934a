"""Simulate from the user's own model, and fit it again by each method."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pgmm.arguments import Effects, Seed, check_probability
from pgmm.inference.errors.options import Ddf, Options
from pgmm.inference.fitted.elements import elements
from pgmm.inference.fitted.identity import identity
from pgmm.inference.fitted.intervals import of_effects
from pgmm.inference.many.engine import Refit, Refitter
from pgmm.inference.many.simulated import design_of
from pgmm.inference.maximum.estimands import Estimands
from pgmm.inference.maximum.verdict import SEVERITY, SOUND
from pgmm.inference.simulate import Replicate, Simulator
from pgmm.integrators.base import Method
from pgmm.integrators.choice import resolve
from pgmm.results.facts import Support
from pgmm.results.wald import t_quantile, t_tails
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read
from pgmm.study.averages import average
from pgmm.study.runner import Cell, Runner
from pgmm.study.store import Folder

_FIGURES = "bias", "bias_se", "rmse", "rmse_se", "coverage", "coverage_se"
_POWER = "power", "power_se"
_COLUMNS = "method", "parameter", "kind", "truth", *_FIGURES, "failed", "boundary", *_POWER
_SCORES = 4  # an error, its square, whether the interval covers, and whether the test rejects


def recovery(
    model: pm.Model,
    methods: Method | Sequence[Method],
    *,
    at: Mapping[str, Any],
    replicates: int = 1000,
    prob: float = 0.9,
    alpha: float = 0.05,
    reml: bool | None = None,
    ddf: Ddf | None = None,
    robust: bool = False,
    effects: Effects = None,
    random_seed: Seed = None,
    n_jobs: int = -1,
    folder: Folder = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Which method is good enough for this design?

    Each replicate draws new effects and responses at the parameters ``at``, with the model's own
    covariates and clusters. Every method fits the same replicates. ``n_jobs`` and ``folder`` are
    as in `coverage`, and ``reml``, ``ddf`` and ``robust`` as in `pgmm.fit`.

    Returns
    -------
    DataFrame
        A row for each ``method`` and ``parameter``, with ``truth``, ``bias``, ``rmse`` and
        ``coverage``, and their Monte Carlo errors ``bias_se``, ``rmse_se`` and ``coverage_se``.
        A row whose ``kind`` is ``effect`` averages over that effect's elements. The intervals are
        those of ``Fit.confint(method="wald")`` and ``Fit.effects()``. A fixed effect's ``power`` is
        how often the test of `Fit.summary` rejects zero at the level ``alpha``. The figures leave
        out the fits that ``failed``, but not those on the ``boundary``.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> recovery(pgmm.models.cbpp(), [pgmm.PQL()], at=at, replicates=3, n_jobs=1).shape
    (6, 14)
    """
    runner = Runner(replicates, random_seed, n_jobs, folder, progressbar)
    check_probability(prob)
    options = Options(reml, ddf, robust)
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, as 0.05 does, not {alpha!r}.")
    structure = read(model, effects)
    given: Any = methods if isinstance(methods, list | tuple) else [methods]
    chosen = tuple(dict.fromkeys(resolve(method, structure, "fit") for method in given))
    if not chosen:
        raise ValueError("methods is empty. Give at least one, such as [pgmm.AGHQ()].")
    theta = encode(structure, at)
    simulator = Simulator(structure)
    simulator(theta, np.random.default_rng(0))  # a refusal should not wait for a worker
    raw, listed = structure.inputs.basis @ theta, elements(structure)
    design = design_of(simulator, structure)
    refitters = tuple(Refitter(design, method, options) for method in chosen)
    rows = len(chosen) * sum(term.size for term in design.terms)
    known = "{digest} {density:.10g}".format(**identity(structure))
    settings: dict[str, Any] = {
        "study": "recovery",
        "model": known,
        "at": [f"{x:.9g}" for x in raw.round(12)],
    }
    settings |= {"methods": list(map(repr, chosen)), "prob": float(prob)}
    settings |= {"alpha": float(alpha), **vars(options)}
    study = _Study(simulator, theta, refitters, prob, alpha)
    (found,) = runner.run(settings, {(): Cell(study.replicate, rows, study.score)}).values()
    truths = dict(zip(listed.index, Estimands(structure)(theta)[listed["position"]], strict=True))
    quantities = [(name, "parameter", truth) for name, truth in truths.items()]
    quantities += [(name, "effect", np.nan) for name in structure.user_effects]
    table = pd.DataFrame(
        [row for i, m in enumerate(chosen) for row in _rows(m, quantities, found[:, i])],
        columns=_COLUMNS,
    )
    table.attrs = {"prob": float(prob), "alpha": float(alpha), "replicates": int(replicates)}
    return table


def _rows(
    method: Method, quantities: list[tuple[str, str, float]], found: np.ndarray
) -> Iterator[tuple[Any, ...]]:
    usable = found[~np.isnan(found[:, 0])]
    counts = len(found) - len(usable), int(usable[:, 0].sum())
    scores = usable[:, 1:].T.reshape(len(quantities), _SCORES, len(usable))
    for quantity, own in zip(quantities, scores, strict=True):
        bias, (mse, mse_se), covered, power = map(average, own)
        rmse = np.sqrt(mse), mse_se / (2 * np.sqrt(mse)) if mse else 0.0
        yield repr(method), *quantity, *bias, *rmse, *covered, *counts, *power


@dataclass(frozen=True)
class _Study:
    simulator: Simulator
    theta: np.ndarray
    refitters: tuple[Refitter, ...]  # one for each method
    prob: float
    alpha: float

    def replicate(self, rng: np.random.Generator) -> Replicate:
        return self.simulator(self.theta, rng)

    def score(self, replicates: list[Replicate]) -> np.ndarray:
        """By replicate and method: whether it is on the boundary, then scores. NaN if it failed."""
        outcomes, swap = self.refitters[0].outcomes, self.refitters[0].swap
        responses = np.array([swap.flatten(replicate.data) for replicate in replicates])
        width = 1 + _SCORES * (len(outcomes.table) + len(self.simulator.structure.user_effects))
        found = np.full((len(replicates), len(self.refitters), width), np.nan)
        truths = Estimands(self.simulator.structure)(self.theta)[outcomes.positions]
        for j, refitter in enumerate(self.refitters):
            for i, refit in enumerate(refitter.refits(responses)):
                if (status := SEVERITY[refit.record["status"]]) in SOUND:
                    scores = [
                        *self._of_parameters(refit, truths),
                        *self._of_effects(refit, replicates[i]),
                    ]
                    found[i, j] = [status == "boundary", *np.ravel(scores)]
        return found

    def _of_parameters(self, refit: Refit, truths: np.ndarray) -> Iterator[tuple[Any, ...]]:
        for row in self.refitters[0].outcomes.table.itertuples():
            estimate, se, df = (refit.record[x][row.position] for x in ("estimate", "se", "df"))
            is_fixed, truth = row.role == "fixed", truths[row.position]
            half = t_quantile(self.prob, df) * se
            lower, upper = Support(row.floor, row.ceiling).wald(estimate, half)
            rejects = t_tails(estimate / se, df) < self.alpha if is_fixed else np.nan
            error = estimate - truth
            yield error, error**2, lower <= truth <= upper or abs(error) < 1e-12, rejects

    def _of_effects(self, refit: Refit, replicate: Replicate) -> Iterator[tuple[Any, ...]]:
        assert refit.solution
        intervals = of_effects(refit.solution(), "propagated", self.prob, errors=refit.errors)
        for interval, effect in zip(intervals, replicate.effects.values(), strict=True):
            error = interval.mean - effect
            yield error.mean(), (error**2).mean(), interval.covers(effect).mean(), np.nan
