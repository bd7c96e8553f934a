"""Simulate from the user's own model, and fit it again by each method."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm

from pgmm.arguments import Effects, Seed, normal_quantile
from pgmm.inference.fitted.elements import elements
from pgmm.inference.fitted.identity import identity
from pgmm.inference.fitted.intervals import of_effects
from pgmm.inference.maximum.estimands import Estimands
from pgmm.inference.maximum.solution import Solution, solve
from pgmm.inference.simulate import Replicate, Simulator
from pgmm.integrators.base import Method
from pgmm.integrators.choice import resolve
from pgmm.results.facts import Support
from pgmm.structure.point import encode
from pgmm.structure.reading import bind, read
from pgmm.study.averages import average
from pgmm.study.runner import Cell, Runner
from pgmm.study.store import Folder

_FIGURES = "bias", "bias_se", "rmse", "rmse_se", "coverage", "coverage_se"
_COLUMNS = "method", "parameter", "kind", "truth", *_FIGURES, "failed", "boundary"


def recovery(
    model: pm.Model,
    methods: Method | Sequence[Method],
    *,
    at: Mapping[str, Any],
    replicates: int = 1000,
    prob: float = 0.9,
    effects: Effects = None,
    random_seed: Seed = None,
    n_jobs: int = -1,
    folder: Folder = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Which method is good enough for this design?

    Each replicate draws new effects and responses at the parameters ``at``, with the model's own
    covariates and clusters. Every method fits the same replicates. ``n_jobs`` and ``folder`` are
    as in `coverage`.

    Returns
    -------
    DataFrame
        A row for each ``method`` and ``parameter``, with ``truth``, ``bias``, ``rmse`` and
        ``coverage``, and their Monte Carlo errors ``bias_se``, ``rmse_se`` and ``coverage_se``.
        A row whose ``kind`` is ``effect`` averages over that effect's elements. The intervals are
        those of ``Fit.confint(method="wald")`` and ``Fit.effects()``. The figures leave out the
        fits that ``failed``, but not those on the ``boundary``.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> recovery(pgmm.models.cbpp(), [pgmm.PQL()], at=at, replicates=3, n_jobs=1).shape
    (6, 12)
    """
    runner = Runner(replicates, random_seed, n_jobs, folder, progressbar)
    normal_quantile(prob)
    structure = read(model, effects)
    given: Any = methods if isinstance(methods, list | tuple) else [methods]
    chosen = tuple(dict.fromkeys(resolve(method, structure, "fit") for method in given))
    if not chosen:
        raise ValueError("methods is empty. Give at least one, such as [pgmm.AGHQ()].")
    theta = encode(structure, at)
    Simulator(structure)(theta, np.random.default_rng(0))  # a refusal should not wait for a worker
    raw, listed = structure.inputs.basis @ theta, elements(structure)
    payload = cloudpickle.dumps((model, list(structure.effects.shapes)))
    rows = len(chosen) * sum(term.size for term in structure.terms)
    known = "{digest} {density:.10g}".format(**identity(structure))
    settings: dict[str, Any] = {
        "study": "recovery",
        "model": known,
        "at": [f"{x:.9g}" for x in raw.round(12)],
    }
    settings |= {"methods": list(map(repr, chosen)), "prob": float(prob)}
    (found,) = runner.run(settings, {(): Cell(_Refits(payload, raw, chosen, prob), rows)}).values()
    truths = dict(zip(listed.index, Estimands(structure)(theta)[listed["position"]], strict=True))
    quantities = [(name, "parameter", truth) for name, truth in truths.items()]
    quantities += [(name, "effect", np.nan) for name in structure.user_effects]
    table = pd.DataFrame(
        [row for i, m in enumerate(chosen) for row in _rows(m, quantities, found[:, i])],
        columns=_COLUMNS,
    )
    table.attrs = {"prob": float(prob), "replicates": int(replicates)}
    return table


def _rows(
    method: Method, quantities: list[tuple[str, str, float]], found: np.ndarray
) -> Iterator[tuple[Any, ...]]:
    usable = found[~np.isnan(found[:, 0])]
    counts = len(found) - len(usable), int(usable[:, 0].sum())
    scores = usable[:, 1:].T.reshape(len(quantities), 3, len(usable))
    for quantity, own in zip(quantities, scores, strict=True):
        bias, (mse, mse_se), covered = map(average, own)
        rmse = np.sqrt(mse), mse_se / (2 * np.sqrt(mse)) if mse else 0.0
        yield repr(method), *quantity, *bias, *rmse, *covered, *counts


@lru_cache(maxsize=1)
def _prepared(payload: bytes) -> tuple[Simulator, list[int], list[Support]]:
    """A worker reads the model once, however many tasks it is given."""
    structure = read(*cloudpickle.loads(payload))
    listed = elements(structure)
    supports = list(map(Support, listed["floor"], listed["ceiling"]))
    return Simulator(structure), listed["position"].tolist(), supports


@dataclass(frozen=True)
class _Refits:
    payload: bytes
    raw: np.ndarray  # the true parameters, unconstrained
    methods: tuple[Method, ...]
    prob: float

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        """By method: whether the fit is on the boundary, then `_scores`. NaN for a failure."""
        simulator, positions, _ = _prepared(self.payload)
        source = simulator.structure
        replicate = simulator(np.linalg.solve(source.inputs.basis, self.raw), rng)
        structure = bind(source.graphs, replicate.data)
        width = 1 + 3 * (len(positions) + len(source.user_effects))
        found = np.full((len(self.methods), width), np.nan)
        for row, method in zip(found, self.methods, strict=True):
            if (solution := solve(structure, method)).is_sound:
                row[0] = solution.verdict.status == "boundary"
                row[1:] = np.ravel(list(self._scores(solution, replicate)))
        return found

    def _scores(self, solution: Solution, replicate: Replicate) -> Iterator[tuple[Any, Any, Any]]:
        """For each quantity: its error, its squared error, and whether its interval covers."""
        _, positions, supports = _prepared(self.payload)
        truths, z = Estimands(replicate.structure)(replicate.theta), normal_quantile(self.prob)
        for at, support in zip(positions, supports, strict=True):
            estimate, truth = solution.verdict.values[at], truths[at]
            lower, upper = support.wald(estimate, z * solution.se[at])
            error = estimate - truth
            yield error, error**2, lower <= truth <= upper or abs(error) < 1e-12
        intervals = of_effects(solution, "propagated", self.prob)
        for interval, effect in zip(intervals, replicate.effects.values(), strict=True):
            error = interval.mean - effect
            yield error.mean(), (error**2).mean(), interval.covers(effect).mean()
