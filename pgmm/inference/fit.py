"""Maximum likelihood."""

from __future__ import annotations

from dataclasses import dataclass

import pymc as pm
import xarray as xr

from pgmm.inference.marginal import Effects, estimate
from pgmm.inference.methods import resolve
from pgmm.inference.solution import Solution, against_exact, solve
from pgmm.inference.verdict import Status
from pgmm.integrators.base import Integral, Method
from pgmm.results.estimate import Estimate
from pgmm.structure.reading import read


@dataclass(frozen=True)
class Fit:
    log_marginal: Estimate
    estimates: xr.Dataset
    se: xr.Dataset
    method: Method
    status: Status
    messages: tuple[str, ...]
    solution: Solution


def fit(
    model: pm.Model,
    method: Method | None = None,
    *,
    effects: Effects = None,
    progressbar: bool = True,
) -> Fit:
    """Maximise log p(y | parameters). The priors are not used.

    A hard fit is a result: see its ``status`` and ``messages``.

    Examples
    --------
    >>> import pgmm
    >>> round(float(pgmm.fit(pgmm.models.cbpp()).estimates["sigma"]), 3)
    0.648
    """
    structure = read(model, effects)
    method = resolve(method, structure, "fit")
    return labelled(*against_exact(solve(structure, method)))


def labelled(solution: Solution, exact: Integral) -> Fit:
    verdict, split = solution.verdict, solution.natural.vector.split
    dataset = solution.structure.labels.dataset
    value = estimate(solution.method, solution.integral, solution.theta, exact)
    status = (
        "failed"
        if value.messages and verdict.status in ("converged", "boundary")
        else verdict.status
    )
    messages = verdict.messages + value.messages * (status == "failed")
    return Fit(
        value,
        dataset(split(verdict.values)),
        dataset(split(solution.se)),
        solution.method,
        status,
        messages,
        solution,
    )
