"""Fit one model to each column of a matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.arguments import Effects
from pgmm.inference.errors.options import Ddf, Options
from pgmm.inference.fitted.fit import Fit
from pgmm.inference.fitted.fitting import labelled
from pgmm.inference.fitted.identity import identity
from pgmm.inference.many.engine import Refitter
from pgmm.inference.many.fits import DIM, Fits
from pgmm.integrators.base import Method
from pgmm.integrators.choice import resolve
from pgmm.models import formula_of
from pgmm.structure.pymc.copies import snapshot
from pgmm.structure.pymc.entry import Model, as_pymc
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure
from pgmm.study.columns import Columns, dense
from pgmm.study.store import Folder, Key, Store
from pgmm.study.workers import Task, Workers, check_jobs, cluster

_WORTH_WORKERS = 3_000_000  # rows of work that take as long as a worker does to import PyMC


def fit_many(
    model: Model,
    responses: Any,
    method: Method | None = None,
    *,
    reml: bool | None = None,
    ddf: Ddf | None = None,
    robust: bool = False,
    effects: Effects = None,
    n_jobs: int = -1,
    folder: Folder = None,
    progressbar: bool = True,
) -> Fits:
    """Fit ``model`` once for each column of ``responses``, which replaces its observed values.

    Each response gets the estimates, the status and the tests that `fit` would give it. One with
    missing values is fitted to the rows that it has.

    Parameters
    ----------
    responses
        An array, a DataFrame, a SciPy sparse matrix or a Dask array, with a row for each row of
        the data. It is read a few columns at a time. If the formula transforms its response, as
        ``log(y) ~ x`` does, each column is transformed too.
    reml, ddf, robust
        As in `fit`.
    n_jobs
        As joblib takes it. Within ``joblib.parallel_config(backend="dask")`` the cluster works,
        as it does for a Dask array whenever there is a ``distributed.Client``.
    folder
        Keeps finished work, so that the same call goes on where it was stopped.

    Examples
    --------
    >>> import numpy as np
    >>> import pgmm
    >>> cases = np.random.default_rng(0).integers(2, size=(56, 3))
    >>> pgmm.fit_many(pgmm.models.cbpp(), cases).estimates["beta"].shape
    (3, 4)
    """
    check_jobs(n_jobs)
    options = Options(reml, ddf, robust)
    columns, structure = Columns.of(responses), read(snapshot(as_pymc(model)), effects)
    method = resolve(method, structure, "fit")
    job = _Job.of(structure, method, options, columns)
    spans = columns.spans(job.refitter.block_size(len(columns.names)))
    client = cluster(even_if_not_asked=columns.is_dask and n_jobs != 1)
    lazy = dict(zip(spans, columns.lazy(spans), strict=True)) if client and columns.is_dask else {}

    def tasks(keys: list[Key]) -> Iterator[Task]:
        wanted = [range(*key) for key in keys]
        blocks = map(lazy.get, wanted) if lazy else columns.blocks(wanted)
        return map(Task, keys, blocks)

    costs: dict[Key, float] = {(span.start, span.stop): len(span) for span in spans}
    # The check is quick, so it stays here unless the responses lie elsewhere.
    checker = Workers(1, client if lazy else None, progressbar)
    check = _Job.check_and_digest if folder else _Job.check
    checks = checker.run("Checking", check, job, costs, tasks)
    for (first, _), found in checks.items():
        if found.fault:
            raise _outside(job, columns.names[first + found.fault.column], found.fault)

    settings = {
        "study": "fit_many",
        "model": "{digest} {density:.10g}".format(**identity(structure)),
        "responses": sha256(b"".join(found.digest for found in checks.values())).hexdigest(),
        "method": repr(method),
        **vars(options),
    }
    is_short = len(columns.names) * job.refitter.cost < _WORTH_WORKERS
    workers = Workers(1 if n_jobs == -1 and is_short else n_jobs, client, progressbar)
    results = workers.run("Responses", _Job.fit, job, costs, tasks, Store(folder, settings))
    found = np.concatenate(list(results.values()))
    return Fits.of(found, job.refitter, columns.names, _OneFit(job, columns))


def restore(groups: Mapping[str, xr.Dataset], model: Model | None, responses: Any) -> Fits:
    """Saved fits. With the model and the responses, they can give a whole fit again."""
    fits = Fits.from_groups(groups)
    if model is None or responses is None:
        return fits
    columns = Columns.of(responses)
    structure = read(snapshot(as_pymc(model)), fits.settings.effects)
    if not columns.names.equals(fits.names):
        raise ValueError("These are not the responses that were fitted: their names differ.")
    job = _Job.of(structure, resolve(fits.method, structure, "fit"), fits.settings.options, columns)
    return replace(fits, _fit=_OneFit(job, columns))


class _Fault(NamedTuple):
    column: int
    row: int
    value: float


class _Checked(NamedTuple):
    fault: _Fault | None
    digest: bytes = b""


@dataclass(frozen=True)
class _Job:
    """All that a worker needs besides a block of the responses.

    Attributes
    ----------
    rows
        The row of the responses for each of the model's, unless they are the same.
    levels
        The numbers that an ordinal or a categorical response has for its codes 0, 1, ...
    as_written
        What the formula makes of a column, if it transforms its response.
    """

    refitter: Refitter
    rows: np.ndarray | None
    levels: pd.Index | None
    as_written: Callable[[np.ndarray], np.ndarray] | None

    @classmethod
    def of(cls, structure: Structure, method: Method, options: Options, columns: Columns) -> _Job:
        refitter, formula = Refitter(structure, method, options), formula_of(structure.model)
        shapes = refitter.outcomes.vector.shapes
        if DIM in {*shapes, *(d for x in shapes.items() for d in structure.labels.dims(*x))}:
            raise ValueError(f"The model uses the name {DIM!r}, which the fits need. Rename it.")
        levels = formula.levels if formula else None
        if levels is not None and np.asarray(levels).dtype.kind not in "iuf":
            levels = None
        as_written = formula.as_written if formula and formula.computes_response else None
        return cls(refitter, _rows(formula, columns, refitter.swap.layout.size), levels, as_written)

    def responses(self, block: Any) -> np.ndarray:
        """(response, row), as the model observes them. An unknown level has the code -1."""
        values = dense(block) if self.rows is None else dense(block)[:, self.rows]
        if self.as_written:
            for column in values:
                written = self.as_written(column[is_present := ~np.isnan(column)])
                # A value that the transform cannot take is outside the support, and not missing.
                column[is_present] = np.where(np.isfinite(written), written, np.inf)
        if self.levels is None:
            return values
        codes = self.levels.get_indexer(values.ravel()).reshape(values.shape)
        return np.where(np.isnan(values), np.nan, codes)

    def check(self, block: Any) -> _Checked:
        """A row's support is a range, so only its least and its greatest value are tried."""
        swap, values = self.refitter.swap, self.responses(block)
        is_faulty = swap.is_discrete & (np.floor(values) < values)
        for extreme in (np.fmin, np.fmax):
            end = extreme.reduce(values)
            if not swap.allows(extreme.reduce(end)) and (is_outside := swap.is_outside(end)).any():
                is_faulty |= is_outside & (values == end)
        if not is_faulty.any():
            return _Checked(None)
        column, row = np.argwhere(is_faulty)[0].tolist()
        row = row if self.rows is None else int(self.rows[row])
        return _Checked(_Fault(column, row, dense(block)[column, row]))

    def check_and_digest(self, block: Any) -> _Checked:
        values = np.ascontiguousarray(self.responses(block))
        return self.check(block)._replace(digest=sha256(values).digest())

    def fit(self, block: Any) -> np.ndarray:
        return self.refitter.records(self.responses(block))


def _rows(formula: Any, columns: Columns, size: int) -> np.ndarray | None:
    """A formula may have dropped some rows of its data. Labelled rows are matched by label."""
    if formula and formula.lack_only_response and columns.rows > size:
        raise ValueError(
            f"The model's own response is missing in {formula.lack_only_response:,} rows, which "
            "every other response would lose too. Declare the model with those values filled in."
        )
    labels = columns.labels
    if formula and _is_labelled(labels) and not labels.equals(formula.index):
        is_unique = labels.is_unique and formula.index.is_unique
        rows = labels.get_indexer(formula.index) if is_unique else np.full(size, -1)
        if rows.min() >= 0:
            return rows
        # Data whose rows are only numbered have no names to match, and their rows go in order.
        is_numbered = formula.index.dtype.kind in "iu" and (
            labels.dtype.kind not in "iu" or formula.index.equals(_kept_places(formula))
        )
        if rows.max() >= 0 or not (is_numbered or _is_in_order(labels, formula)):
            absent = formula.index.tolist()[rows.argmin()]
            fault = f"has no row labelled {absent!r}" if is_unique else "cannot be matched by label"
            raise ValueError(
                f"responses {fault}, as the data have. Its first label is {labels.tolist()[0]!r}. "
                "Give it the same index, or pass responses.to_numpy() to take its rows in order."
            )
    if columns.rows == size:
        return None
    is_kept = formula.is_kept if formula else np.ones(size, bool)
    if columns.rows == len(is_kept):
        return np.flatnonzero(is_kept)
    advice = "Transpose it" if len(columns.names) == len(is_kept) else "Give it a row for each"
    raise ValueError(
        f"responses has the shape {columns.matrix.shape}, and the data have {len(is_kept):,} rows. "
        f"{advice}, so that each response is a column."
    )


def _is_labelled(index: pd.Index) -> bool:
    return not index.equals(pd.RangeIndex(len(index)))


def _kept_places(formula: Any) -> pd.Index:
    return pd.Index(np.flatnonzero(formula.is_kept))


def _is_in_order(labels: pd.Index, formula: Any) -> bool:
    """Whether they are the labels of all the data's rows, of which the formula dropped some."""
    return len(labels) == len(formula.is_kept) and labels[formula.is_kept].equals(formula.index)


def _outside(job: _Job, name: Any, fault: _Fault) -> ValueError:
    observed = ", ".join(map(repr, job.refitter.swap.holders))
    levels = "" if job.levels is None else f", whose levels are {job.levels.tolist()}"
    return ValueError(
        f"The response {name!r} has {fault.value:g} in row {fault.row}, which is outside the "
        f"support of {observed}{levels}. Correct it, make it NaN, or choose another distribution."
    )


@dataclass(frozen=True)
class _OneFit:
    job: _Job
    columns: Columns

    def __call__(self, place: int) -> Fit:
        (response,) = self.job.responses(self.columns.read(range(place, place + 1)))
        return labelled(self.job.refitter.estimate(response))
