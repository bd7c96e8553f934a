"""The parameter values that a user gives as ``at``, or a sampler as draws."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.algebra.expression import symbol
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import evaluate, objects
from pgmm.structure.tracing.tracer import Tracer

# Unconstrained values that stand for the edge of a support, such as an sd of zero. The first suits
# an exponential transform, and the second an algebraic one.
_EDGES = (100.0, 1e12)
_INSIDE = 1e-12  # the part of the way from an edge to the initial point


def encode(structure: Structure, at: Mapping[str, Any]) -> np.ndarray:
    """``theta`` from values on the natural scale. Deterministics among them must agree."""
    given = _checked(structure, at)
    raw, aliased = _unconstrained(structure, given), list(structure.aliased)
    raw[aliased] = np.nan_to_num(raw[aliased])  # a fit shows a dropped column as NaN
    parameters, candidates = structure.parameters.shapes, []
    if not np.isfinite(raw).all():
        # A row of a singular Cholesky factor has several infinite coordinates, whose ratios count.
        start = structure.values(structure.start)
        near = {name: (1 - _INSIDE) * given[name] + _INSIDE * start[name] for name in parameters}
        inside = _unconstrained(structure, near)
        inside[aliased] = raw[aliased]
        raw, candidates = np.where(np.isnan(raw), inside, raw), [inside]

    def misfit(theta: np.ndarray) -> list[str]:
        found = structure.values(theta)
        return [x for x in given if not _agrees(given[x], found[x])]

    for name, values in structure.parameters.split(raw).items():
        plain = structure.is_untransformed[structure.parameters.slices[name]].all()
        if np.isnan(values).any() or (plain and np.isinf(values).any()):
            raise _outside(name, given[name])
    thetas = [
        np.linalg.solve(structure.inputs.basis, np.nan_to_num(x, posinf=edge, neginf=-edge))
        for x in [raw, *candidates]
        for edge in _EDGES[: 1 + np.isinf(raw).any()]
    ]
    theta, wrong = min(((theta, misfit(theta)) for theta in thetas), key=lambda pair: len(pair[1]))
    for name in wrong:
        if name in parameters:
            raise _outside(name, given[name])
        raise ValueError(
            f"at[{name!r}] is {given[name]}, but the parameters make it "
            f"{structure.values(theta)[name]}. It is a Deterministic: leave it out."
        )
    return theta


def encode_draws(structure: Structure, posterior: xr.Dataset) -> np.ndarray:
    """``theta`` (chain, draw, parameter) from draws on the natural scale."""
    drawn = {name: posterior[name].values for name in structure.parameters.shapes}
    raw = _unconstrained(structure, drawn, (posterior.sizes["chain"], posterior.sizes["draw"]))
    # A draw that has rounded to the edge of its support is put just inside it.
    inside = np.nan_to_num(raw, nan=np.nan, posinf=40, neginf=-40)
    return inside @ np.linalg.inv(structure.inputs.basis).T


def _unconstrained(
    structure: Structure, given: Mapping[str, np.ndarray], batch: tuple[int, ...] = ()
) -> np.ndarray:
    """PyMC's unconstrained values, (*batch, parameter), from natural ones (*batch, ...)."""
    known: dict[Any, Any] = dict(structure.data)
    natural, raw = np.zeros((*batch, 0)), [np.zeros((*batch, 0))]
    for rv, (variable, graph) in structure.graphs.forward.items():
        values, first = np.asarray(given[rv.name]), natural.shape[-1]
        natural = np.concatenate([natural, values.reshape(*batch, -1)], axis=-1)
        symbols = [symbol("theta", i) for i in range(first, natural.shape[-1])]
        traced = Tracer(known | {variable: objects(symbols, values.shape[len(batch) :])})(graph)
        known[structure.graphs.value(rv)] = traced
        raw.append(evaluate(traced, natural).reshape(*batch, -1))
    return np.concatenate(raw, axis=-1)


def _agrees(given: np.ndarray, found: np.ndarray) -> bool:
    size = np.abs(given[np.isfinite(given)]).max(initial=0)
    close = np.isclose(found, given, rtol=1e-6, atol=1e-9 * (1 + size))
    return bool((close | np.isnan(given) | (np.isinf(given) & (found * given > 0))).all())


def _outside(name: str, value: np.ndarray) -> ValueError:
    return ValueError(f"at[{name!r}] is {value}, which is not a value that {name!r} can take.")


def _checked(structure: Structure, at: Mapping[str, Any]) -> dict[str, np.ndarray]:
    needed = list(structure.parameters.shapes)
    if not isinstance(at, Mapping):
        raise TypeError(f"at must map the parameters {quote(needed)} to their values.")
    ignored = {rv.name for rv in structure.roles.unobserved}
    if missing := [name for name in needed if name not in at]:
        raise ValueError(f"at has no value for {quote(missing)}. It needs {quote(needed)}.")
    if unknown := [name for name in at if name not in structure.estimands and name not in ignored]:
        effect = " Effects are integrated out." * any(name in structure.named for name in unknown)
        raise ValueError(
            f"at names {quote(unknown)}, which is not a parameter.{effect} "
            f"It needs {quote(needed)}."
        )
    return {name: _array(structure, name, at[name]) for name in at if name not in ignored}


def _array(structure: Structure, name: str, value: Any) -> np.ndarray:
    """A value as numbers. One that has labels is matched by them."""
    shape = structure.estimands[name].shape
    dims = structure.labels.dims(name, shape)
    if np.shape(value) != shape:
        raise ValueError(f"at[{name!r}] has the shape {np.shape(value)}, and must have {shape}.")
    if isinstance(value, pd.Series) and not isinstance(value.index, pd.RangeIndex):
        value = xr.DataArray(value.to_numpy(), {dims[0]: value.index.to_numpy()})
    if isinstance(value, xr.DataArray) and set(dims) == set(value.dims):
        labels = {d: structure.labels.coords(d, n) for d, n in zip(dims, shape, strict=True)}
        for dim in (d for d in dims if d in value.coords):
            if set(value[dim].values) != set(labels[dim]):
                raise ValueError(f"at[{name!r}] must have the labels {labels[dim].tolist()}.")
            value = value.reindex({dim: labels[dim]})
        value = value.transpose(*dims)
    if np.asarray(value).dtype.kind not in "biuf":
        raise _outside(name, value)
    return np.asarray(value, float)
