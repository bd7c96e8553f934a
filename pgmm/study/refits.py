"""Simulate from the user's own model, and fit it again by each method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pymc as pm

from pgmm.inference.intervals import normal_quantile, of_effects
from pgmm.inference.marginal import Effects, Seed
from pgmm.inference.methods import resolve
from pgmm.inference.simulate import Replicate, Simulator
from pgmm.inference.solution import Solution, solve
from pgmm.inference.verdict import Natural
from pgmm.integrators.base import Method
from pgmm.kernel.program import fingerprint
from pgmm.structure.point import encode
from pgmm.structure.reading import bind, read
from pgmm.structure.structure import Structure
from pgmm.study.averages import average, is_usable
from pgmm.study.runner import Cell, Folder, Runner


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
        those of ``Fit.confint`` and ``Fit.effects``. The figures leave out the fits that
        ``failed``, but not those on the ``boundary``.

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
    given = methods if isinstance(methods, list | tuple) else [methods]
    chosen = tuple(dict.fromkeys(resolve(method, structure, "fit") for method in given))
    if not chosen:
        raise ValueError("methods is empty. Give at least one, such as [pgmm.AGHQ()].")
    theta = encode(structure, at)
    Simulator(structure)(theta, np.random.default_rng(0))  # a refusal should not wait for a worker
    raw = structure.inputs.basis @ theta
    payload = cloudpickle.dumps((model, list(structure.effects.shapes)))
    rows = len(chosen) * sum(term.size for term in structure.terms)
    settings = {"study": "recovery", "model": _identity(structure), "at": raw.round(9).tolist()}
    settings |= {"methods": list(map(repr, chosen)), "prob": float(prob)}
    (found,) = runner.run(settings, {(): Cell(_Refits(payload, raw, chosen, prob), rows)}).values()
    by_method = found.reshape(replicates, len(chosen), -1).swapaxes(0, 1)
    parts = [_table(structure, theta, *pair) for pair in zip(chosen, by_method, strict=True)]
    table = pd.concat(parts, ignore_index=True)
    table.attrs = {"prob": float(prob), "replicates": int(replicates)}
    return table


def _identity(structure: Structure) -> str:
    """The same for two models just when their densities and their data are."""
    terms = structure.terms
    arrays = [
        x
        for t in terms
        for x in (*t.effects, *t.columns, *(d.raw(slice(None)) for d in t.designs), t.constant)
    ]
    densities = fingerprint([*(t.density for t in terms), *structure.inputs.expressions])
    names = " ".join([*structure.estimands, *structure.user_effects])
    return joblib.hash([densities, names, *(joblib.hash(np.array(x, float)) for x in arrays)])


def _table(structure: Structure, theta: np.ndarray, method: Method, found: np.ndarray) -> Any:
    natural, usable = Natural(structure), found[~np.isnan(found[:, 0])]
    truth = natural(theta)
    # Some elements are the same whatever the parameters are, as a correlation matrix's diagonal is.
    nearby = natural(structure.start + np.random.default_rng(0).normal(size=(3, len(theta))))
    moves = np.flatnonzero(np.ptp(nearby, axis=0) > 1e-10 * np.abs(nearby).max(axis=0))
    quantities = [(i, natural.name(i), "parameter", truth[i]) for i in moves]
    quantities += [
        (i, name, "effect", np.nan) for i, name in enumerate(structure.user_effects, len(truth))
    ]
    scores = usable[:, 1:].reshape(len(usable), (found.shape[1] - 1) // 3, 3)
    rows = []
    for i, name, kind, value in quantities:
        bias, (mse, mse_se), covered = map(average, scores[:, i].T)
        rmse = np.sqrt(mse), mse_se / (2 * np.sqrt(mse)) if mse else 0.0
        counts = len(found) - len(usable), int(usable[:, 0].sum())
        rows.append((repr(method), name, kind, value, *bias, *rmse, *covered, *counts))
    figures = [name + suffix for name in ("bias", "rmse", "coverage") for suffix in ("", "_se")]
    columns = ["method", "parameter", "kind", "truth", *figures, "failed", "boundary"]
    return pd.DataFrame(rows, columns=columns)


@lru_cache(maxsize=1)
def _simulator(payload: bytes) -> Simulator:
    """A worker reads the model once, however many tasks it is given."""
    return Simulator(read(*cloudpickle.loads(payload)))


@dataclass(frozen=True)
class _Refits:
    payload: bytes
    raw: np.ndarray  # the true parameters, unconstrained
    methods: tuple[Method, ...]
    prob: float

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        """By method: whether the fit is on the boundary, then `_scores`. NaN for a failure."""
        simulator = _simulator(self.payload)
        source = simulator.structure
        replicate = simulator(np.linalg.solve(source.inputs.basis, self.raw), rng)
        truth = Natural(source)(replicate.theta)
        found = np.full((len(self.methods), 1 + 3 * (len(truth) + len(source.user_effects))), np.nan)
        structure = bind(source.graphs, replicate.data)
        for row, method in zip(found, self.methods, strict=True):
            if is_usable(solution := solve(structure, method)):
                row[0] = solution.verdict.status == "boundary"
                row[1:] = self._scores(solution, replicate, truth).ravel()
        return found.ravel()

    def _scores(self, solution: Solution, replicate: Replicate, truth: np.ndarray) -> np.ndarray:
        """For each quantity: its error, its squared error, and whether its interval covers."""
        error = solution.verdict.values - truth
        rows = list(zip(error, error**2, abs(error) <= normal_quantile(self.prob) * solution.se, strict=True))
        intervals = of_effects(solution, "propagated", self.prob)
        for interval, effect in zip(intervals, replicate.effects.values(), strict=True):
            error = interval.mean - effect
            rows.append((error.mean(), (error**2).mean(), interval.covers(effect).mean()))
        return np.array(rows)
