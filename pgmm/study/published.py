"""The published study of intervals for a random intercept."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

from pgmm.arguments import Seed, check_count, normal_quantile
from pgmm.inference.fitted.intervals import Kind, of_effects
from pgmm.inference.maximum.solution import solve
from pgmm.integrators.base import Method
from pgmm.integrators.choice import resolve
from pgmm.integrators.gva import GVA
from pgmm.structure.reading import bind, read
from pgmm.structure.structure import Structure
from pgmm.study.averages import average
from pgmm.study.runner import Cell, Runner
from pgmm.study.store import Folder, Key

INTERCEPT, SLOPE, SIGMA = -1.0, 1.0, 1.0
INTERVALS: tuple[Kind, ...] = ("naive", "adjusted", "mixture")
MAX_ROWS = 10_000_000
_TARGETS = ("coverage", "coverage_all", "coverage_centred", "coverage_predictor")


def coverage(
    clusters: int | Iterable[int],
    cluster_sizes: int | Iterable[int],
    *,
    replicates: int = 1000,
    prob: float = 0.9,
    method: Method = GVA(),  # noqa: B008
    random_seed: Seed = None,
    n_jobs: int = -1,
    folder: Folder = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """How often three intervals cover the effect in ``logit p = -1 + x + u``.

    ``x`` and ``u`` are standard normal, and are drawn afresh for each replicate.

    Parameters
    ----------
    clusters, cluster_sizes
        Each combination is a cell.
    n_jobs
        As joblib takes it. Within ``joblib.parallel_config(backend="dask")``, the cluster works.
    folder
        Keeps finished work, so that the same call goes on where it was stopped.

    Returns
    -------
    DataFrame
        A row for each ``clusters``, ``cluster_size`` and ``interval``. ``coverage`` is that of the
        first cluster's effect and ``coverage_all`` that of every cluster's, with the Monte Carlo
        errors ``se`` and ``se_all``. ``coverage_centred`` is that of ``u - mean(u)``, and
        ``coverage_predictor`` that of a row's linear predictor by an interval of the same width.
        They leave out the fits that ``failed``, but not those on the ``boundary``.

    Examples
    --------
    >>> coverage([20], [10], replicates=5, random_seed=1, n_jobs=1)["interval"].tolist()
    ['naive', 'adjusted', 'mixture']
    """
    runner = Runner(replicates, random_seed, n_jobs, folder, progressbar)
    counts, sizes = _axis("clusters", clusters), _axis("cluster_sizes", cluster_sizes)
    normal_quantile(prob)
    if max(counts) * max(sizes) > MAX_ROWS:
        raise ValueError(
            f"{max(counts):,} clusters of {max(sizes):,} rows are past the limit of {MAX_ROWS:,} "
            "rows in one data set."
        )
    method = resolve(method, _template(), "fit")
    settings = {"study": "coverage", "clusters": counts, "cluster_sizes": sizes}
    cells: dict[Key, Cell] = {
        (m, n): Cell(_Design(m, n, method, prob), m * n) for m, n in product(counts, sizes)
    }
    results = runner.run(settings | {"prob": float(prob), "method": repr(method)}, cells)
    table = pd.DataFrame([row for (m, n), found in results.items() for row in _rows(m, n, found)])
    table.attrs = {"prob": float(prob), "replicates": int(replicates), "method": repr(method)}
    return table


def _axis(name: str, values: int | Iterable[int]) -> list[int]:
    given = list(values) if isinstance(values, Iterable) else [values]
    for value in given:
        check_count(f"Each of {name}", value)
    if min(given, default=0) < 2:
        raise ValueError(
            f"{name} must hold numbers of at least 2, not {given}. With one cluster, or one row in "
            "each, the effects cannot be told from the rest of the model."
        )
    return list(dict.fromkeys(map(int, given)))


def _rows(clusters: int, size: int, found: np.ndarray) -> list[dict[str, object]]:
    usable = found[~np.isnan(found[:, 0])]
    covered = usable[:, 1:].reshape(-1, len(INTERVALS), len(_TARGETS))
    rows = []
    for i, interval in enumerate(INTERVALS):
        means, errors = zip(*map(average, covered[:, i].T), strict=True)
        rows.append(
            {"clusters": clusters, "cluster_size": size, "interval": interval}
            | dict(zip(_TARGETS[:2], means[:2], strict=True))
            | {"se": errors[0], "se_all": errors[1]}
            | {"failed": len(found) - len(usable), "boundary": int(usable[:, 0].sum())}
            | dict(zip(_TARGETS[2:], means[2:], strict=True))
        )
    return rows


@cache
def _template() -> Structure:
    """The model, read once in a process. Its sizes are data, so it serves every cell."""
    with pm.Model(model=None) as model:
        x, y = pm.Data("x", np.linspace(-1, 1, 8)), pm.Data("y", np.arange(8) % 2)
        cluster, count = pm.Data("cluster", np.arange(8) // 2), pm.Data("count", np.int64(4))
        u = pm.Normal("u", 0, pm.HalfFlat("sigma"), shape=(count,))
        eta = pm.Flat("intercept") + pm.Flat("slope") * x + u[cluster]
        pm.Bernoulli("response", logit_p=eta, observed=y)
    return read(model)


@dataclass(frozen=True)
class _Design:
    clusters: int
    size: int
    method: Method
    prob: float

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        """Whether the fit is on the boundary, then what each interval covers. NaN for a failure."""
        template, shape = _template(), (self.clusters, self.size)
        u, x = SIGMA * rng.standard_normal(self.clusters), rng.standard_normal(shape)
        eta = INTERCEPT + SLOPE * x + u[:, None]
        y = (rng.random(shape) < expit(eta)).astype(np.int32)
        cluster = np.repeat(np.arange(self.clusters), self.size)
        data = {"x": x.ravel(), "y": y.ravel(), "cluster": cluster, "count": np.array(len(u))}
        structure = bind(template.graphs, {template.model[k]: v for k, v in data.items()})
        truth, basis = np.array([np.log(SIGMA), INTERCEPT, SLOPE]), structure.inputs.basis
        solution = solve(structure, self.method, np.linalg.solve(basis, truth))
        if not solution.is_sound:
            return np.full(1 + len(INTERVALS) * len(_TARGETS), np.nan)
        _, intercept, slope = basis @ solution.theta
        rest = eta[:, 0] - intercept - slope * x[:, 0]  # covered just when the first row's eta is
        found = [float(solution.verdict.status == "boundary")]
        for kind in INTERVALS:
            (interval,) = of_effects(solution, kind, self.prob, check=False)
            covers = interval.covers(np.stack([u, u - u.mean(), rest]))
            found += [covers[0, 0], *covers.mean(axis=1)]
        return np.array(found)
