"""The groups ``log_likelihood`` and ``log_prior``, on which ArviZ's checks of a model rest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pgmm.integrators.joint.tree import LEAD, observations
from pgmm.integrators.unbiased.likelihood import Estimator
from pgmm.integrators.unbiased.parts import Parts
from pgmm.integrators.unbiased.tuning import RandomLikelihood
from pgmm.integrators.unbiased.units import Units
from pgmm.results.progress import track
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term
from pgmm.structure.variables import Vector

type Shapes = dict[str, tuple[int, ...]]

_CARE = 30  # for the variance of a draw's estimates, by which their total errs
_MOST_COST = 30  # for a draw, as a multiple of the least
_NOISY = 0.02  # a variance of each unit's log estimate, up to which it does no harm
_MOST_REPEATS = 32  # of the estimates, whose mean is less noisy


@dataclass(frozen=True)
class Groups:
    """The user's groups: their ``labels`` along ``dim``, and each row's number among them."""

    dim: str
    labels: np.ndarray
    codes: np.ndarray


def check_unit(unit: Any) -> None:
    is_labels = isinstance(unit, Mapping) or (not isinstance(unit, str) and np.ndim(unit) > 0)
    if not (
        is_labels or isinstance(unit, bool | np.bool_) or (isinstance(unit, str) and unit == "rows")
    ):
        raise ValueError(
            "log_likelihood must be True, False, 'rows', or an array with a label for each row, "
            f"such as data['subject']. It is {unit!r}."
        )


def read_groups(model: pm.Model, shapes: Shapes, given: Any) -> Groups:
    """From labels for every observed variable alike, or a dict with those of each."""
    each = given if isinstance(given, Mapping) else dict.fromkeys(shapes, given)
    if set(each) != set(shapes):
        raise ValueError(f"log_likelihood must have labels for {quote(shapes)}, and no others.")
    flat = pd.concat([_labels(model, name, shapes[name], each[name]) for name in shapes])
    try:
        codes, labels = pd.factorize(flat, sort=True)
    except TypeError:  # text and numbers together have no order
        codes, labels = pd.factorize(flat)
    if codes.min() < 0:
        raise ValueError("log_likelihood has missing labels. Every row needs a group.")
    if len(labels) < 2:
        raise ValueError("log_likelihood has one label, which leaves nothing to predict from.")
    dim = flat.name if isinstance(flat.name, str) and flat.name not in (*shapes, *LEAD) else "group"
    return Groups(dim.replace("/", "_"), np.asarray(labels), codes)


def _labels(model: pm.Model, name: str, shape: tuple[int, ...], given: Any) -> pd.Series:
    if not isinstance(given, pd.Series):
        array = np.asarray(given)
        is_plain = array.ndim > 1 or not isinstance(getattr(given, "name", None), str)
        given = pd.Series(array.ravel(), name=None if is_plain else given.name)
        if array.shape == shape:
            return given
    kept = getattr(getattr(model, "formula", None), "index", None)
    # A formula drops incomplete rows, and the user's column still has them.
    if (
        kept is not None
        and len(given) > len(kept)
        and given.index.is_unique
        and kept.isin(given.index).all()
    ):
        given = given.loc[kept]
    if not shape or len(given) not in (shape[0], math.prod(shape)):
        raise ValueError(
            f"log_likelihood has {len(given):,} labels, but {name!r} has the shape {shape}. Give "
            "one for each row, or a dict with the labels of each observed variable."
        )
    return given.repeat(math.prod(shape) // len(given))


class Pointwise:
    """The likelihood in the units that leave-one-out drops.

    Attributes
    ----------
    unit
        ``"clusters"``, ``"rows"``, ``"groups"``, or ``None`` if there is to be none.
    notes
        What the user should know of the values.
    """

    def __init__(self, structure: Structure, wanted: Any, progressbar: bool) -> None:
        self.structure, self.progressbar, self.notes = structure, progressbar, list[str]()
        self.wanted = wanted
        self.unit: str | None = None
        if isinstance(wanted, bool | np.bool_):
            if wanted and len(self._observed_clusters) > 1 and structure.clusters.count > 1:
                self.unit = "clusters"
            elif wanted and sum(map(math.prod, self.shapes.values())) > 1:
                self.unit = "rows"
        elif sum(map(math.prod, self.shapes.values())) < 2:
            raise ValueError(
                f"{quote(structure.roles.likelihood)} has no separate rows to leave out. Declare "
                "the likelihood with an element for each row, or pass log_likelihood=False."
            )
        elif isinstance(wanted, str):
            self.unit = "rows"
        else:
            self.unit, self.groups = "groups", read_groups(structure.model, self.shapes, wanted)

    @cached_property
    def _terms(self) -> list[Term]:
        return [term for term in self.structure.terms if term.role == "likelihood"]

    @cached_property
    def _observed_clusters(self) -> np.ndarray:
        """A level that has no rows is no observation."""
        counts = np.zeros(self.structure.cluster_count, int)
        for term in self._terms:
            counts += np.bincount(self.structure.cluster_of(term), minlength=len(counts))
        return np.flatnonzero(counts)

    @cached_property
    def shapes(self) -> Shapes:
        """Of each variable's log density. There are none if its terms do not agree on its rows."""
        structure, shapes = self.structure, {}
        observed = observations(structure.model)
        for x, graph in zip(structure.roles.likelihood, structure.graphs.likelihood, strict=True):
            terms = [term for term in self._terms if term.source == x.name]
            ends = [t.size if t.positions is None else t.positions.max() + 1 for t in terms]
            shape = observed[x.name].shape[: graph.ndim] if x.name in observed else ()
            shapes[x.name] = (
                shape if math.prod(shape) >= max(ends, default=0) else (int(max(ends)),)
            )
            if any(t.positions is None and t.size != math.prod(shapes[x.name]) for t in terms):
                return {}
        return shapes

    @property
    def width(self) -> int:
        if self.unit == "rows":
            return sum(map(math.prod, self.shapes.values()))
        return (
            len(self.groups.labels)
            if self.unit == "groups"
            else self.structure.cluster_count * bool(self.unit)
        )

    def units(self, parts: Parts) -> Units:
        if self.unit == "clusters":
            return Units.clusters(parts)
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        firsts = dict(zip(self.shapes, np.cumsum([0, *sizes]), strict=False))
        codes = self.groups.codes if self.unit == "groups" else np.arange(sum(sizes))
        of_rows = [
            codes[firsts[t.source] + (np.arange(t.size) if t.positions is None else t.positions)]
            if t.role == "likelihood"
            else np.full(t.size, -1)
            for t in parts.terms
        ]
        return Units.groups(parts, of_rows, self.width, integrates=self.unit == "groups")

    def estimate(
        self,
        parts: Parts,
        units: Units,
        thetas: np.ndarray,
        effects: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """(draw, unit) at these draws. The ``effects`` are needed unless all are free."""
        given = None if units.is_free.all() else effects
        typical = None if given is None else given.mean(axis=0)
        mean, root = np.median(thetas, axis=0), np.diag(thetas.std(axis=0) + 1e-12)
        likelihood = RandomLikelihood(Estimator(parts, units), mean, root, rng, _CARE, typical)
        likelihood.tune(thetas, within=_MOST_COST)
        needed = likelihood.variance / (_NOISY * units.count)
        repeats = math.ceil(np.clip(needed, 1, _MOST_REPEATS))
        if needed > _MOST_REPEATS:
            self.notes.append(
                f"The effects of each of the {self.unit} are too many or too far from normal to "
                "integrate out well, so az.loo cannot be trusted. Leave out smaller groups."
            )
        values, step = np.empty((len(thetas), units.count)), likelihood.step
        for first in track(range(0, len(thetas), step), "Log likelihood", self.progressbar):
            at = np.arange(first, min(first + step, len(thetas)))
            own = {} if given is None else {"given": given[at]}
            keys = at + len(thetas) * np.arange(repeats)[:, None]
            found = (likelihood(thetas[at], each, values=True, **own).values() for each in keys)
            values[at] = reduce(np.logaddexp, found) - np.log(repeats)
        return values

    def dataset(self, values: np.ndarray) -> xr.Dataset:
        """From (chain, draw, unit). Clusters and groups take the first variable's name."""
        structure, first = self.structure, self.structure.roles.likelihood[0].name
        if self.unit == "rows":
            found = structure.labels.dataset(Vector(self.shapes).split(values), LEAD)
        elif self.unit == "groups":
            found = by_group(self.groups, values).to_dataset(name=first)
        else:
            array, kept = structure.by_cluster(values, LEAD), self._observed_clusters
            found = (array if len(kept) == values.shape[2] else array[..., kept]).to_dataset(
                name=first
            )
        return found.assign_attrs(unit=self.unit)


def by_group(groups: Groups, values: np.ndarray) -> xr.DataArray:
    coords = {dim: np.arange(length) for dim, length in zip(LEAD, values.shape, strict=False)}
    return xr.DataArray(values, coords | {groups.dim: groups.labels}, (*LEAD, groups.dim))


def given_effects(model: pm.Model, drawn: xr.Dataset, wanted: Any) -> xr.Dataset | None:
    """The rows' log likelihoods, or their sums by group, as PyMC computes them from all draws."""
    tree, options = xr.DataTree.from_dict({"posterior": drawn}), {"mode": "FAST_COMPILE"}
    found = xr.Dataset()
    if model.observed_RVs:
        found = pm.compute_log_likelihood(
            tree, model=model, extend_inferencedata=False, progressbar=False, compile_kwargs=options
        )
    shapes = {str(name): x.shape[2:] for name, x in found.items()}
    if sum(map(math.prod, shapes.values())) < 2:
        if isinstance(wanted, bool | np.bool_):
            return None
        raise ValueError("The model has no observed rows to leave out. Pass log_likelihood=False.")
    if isinstance(wanted, bool | np.bool_ | str):
        return found.drop_attrs().assign_attrs(unit="rows")
    groups = read_groups(model, shapes, wanted)
    rows = np.concatenate([x.values.reshape(*x.shape[:2], -1) for x in found.values()], axis=-1)
    sums = np.zeros((len(groups.labels), *rows.shape[:2]))
    np.add.at(sums, groups.codes, np.moveaxis(rows, -1, 0))
    array = by_group(groups, np.moveaxis(sums, 0, -1))
    return array.to_dataset(name=next(iter(shapes))).assign_attrs(unit="groups")


def log_prior(structure: Structure, thetas: np.ndarray) -> xr.Dataset:
    """Each parameter's prior on its own scale, from (chain, draw, parameter).

    The effects' distribution is a part of the likelihood, and is not here.
    """
    graphs, model, roles = structure.graphs, structure.model, structure.roles
    variables = [*roles.parameters, *(x for x in model.potentials if x not in roles.likelihood)]

    def derive() -> list[Any]:
        return graphs.as_tensors(model.logp(variables, jacobian=False, sum=False))

    names, tracer = [x.name for x in variables], structure.tracer()
    traced = map(tracer, graphs.kept(("log prior", *names), derive) if variables else [])
    with np.errstate(all="ignore"):
        found = {
            n: np.array(structure.evaluate(x, thetas)) for n, x in zip(names, traced, strict=True)
        }
    return structure.labels.dataset(found, LEAD)
