"""The numbers, labels and names that a formula's model holds."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from pgmm.precision.base import Precision
from pgmm.structure.sparsity import Entries

from ..families import priors
from ..families.family import LINKS
from ..formula.columns import spell
from ..formula.covariances import COVARIANCES
from ..formula.random_terms import Block
from ..formula.syntax import Syntax, function_of
from ..formula.timeline import NewLevels
from ..terms.contract import PenalisedTerm, Penalty, TermDesign
from . import scales
from .design import Design, Encoder
from .moments import moments
from .penalised import Learnt


@dataclass(frozen=True)
class Group:
    """A block of ``size`` effects for each cluster, whose variables' names end in ``suffix``."""

    part: str
    name: str
    suffix: str
    size: int
    covariance: str
    precision: Precision | None  # between the clusters, if they are related
    index: str  # the role of the data that hold each row's cluster
    steps: tuple[int, ...]
    typical_gap: int


@dataclass(frozen=True)
class Penalised:
    """A penalised term, whose data's roles end in ``suffix``.

    ``copies`` end the names of its variables: there is one copy for each predictor of its part.
    """

    part: str
    suffix: str
    copies: tuple[str, ...]
    penalty: Penalty


@dataclass(frozen=True)
class PlacedTerm:
    """A penalised term, and the names that it has in one predictor of a model."""

    part: str
    label: str
    term: PenalisedTerm
    suffix: str  # of the roles of its data
    name: str  # the end of the names of its variables
    is_own: np.ndarray  # which of its unpenalised columns no earlier term holds
    is_in_mean: bool

    @property
    def effects(self) -> str:
        return f"u_{self.name}"

    @property
    def coefficients(self) -> str | None:
        return f"beta_{self.name}" if self.is_own.any() else None


@dataclass(frozen=True)
class Outline:
    """All that the model's graph depends on. Other data with this outline give the same graph.

    ``dims`` and ``containers`` pair each role with its name, and ``types`` follow the containers.
    ``copies`` counts the mean's predictors.
    """

    family: str
    link: str
    response: str
    parts: tuple[str, ...]
    copies: int
    groups: tuple[Group, ...]
    penalised: tuple[Penalised, ...]
    dims: tuple[tuple[str, str], ...]
    containers: tuple[tuple[str, str], ...]
    types: tuple[tuple[np.dtype, int], ...]


def tagged(name: str, part: str) -> str:
    """``beta`` for the mean's predictor, and ``beta_zero`` or ``beta_dispersion`` for another."""
    return name if part == "mean" else f"{name}_{part}"


class Contents:
    """``coords`` and ``values`` by name, under names that no column can clash with.

    The values are the rows, and the scales of the default priors of all parameters but ``own``.
    ``rows`` names the former by role, and ``clusters`` the index of each effect that has clusters.
    """

    def __init__(self, design: Design, encoder: Encoder, link: str, own: Collection[str]) -> None:
        self.design, self.own, self.family = design, own, encoder.family
        self.frequencies = design.weights if encoder.weights_are == "frequency" else None
        self.typical = scales.Typical(design, encoder.family, link, self.frequencies)
        self._known = encoder.groups.known
        self.coords: dict[str, tuple] = {}
        self.values: dict[str, np.ndarray] = {}
        self._dims: dict[str, str] = {}
        self._containers: dict[str, str] = {}
        blocks, parts = list(_blocks(design)), tuple(design.predictors)
        # The documented names come first, then the user's, then those of the data.
        self._taken = {"chain", "draw", *(x.name for x in self.family.parameters)}
        self._taken |= {tagged(name, part) for name in ("beta", "term") for part in parts}
        self._taken |= {
            f"{p}_{suffix}" for p in ("u", "sd", "corr", "chol") for *_, suffix in blocks
        }
        self._taken |= {f"{p}_{x[-1]}" for p in ("u", "sd", "beta") for x in _terms(design)}
        self._taken |= {"cutpoints"} if self.family.has_cutpoints else set()
        for group, labels in encoder.groups.clusters.items():
            self._dim(f"levels of {group}", _labels(labels), group)
        name = unique(_response_name(encoder.syntax), self._taken)
        for role, values in arrays(design, encoder.weights_are).items():
            self._hold(role, values)
        self.rows = dict(self._containers)
        self._levels = [spell(x) for x in np.asarray(design.response.levels).ravel().tolist()]
        if self.family.has_predictor_for_each_level:
            self._dim("level", self._levels[1:])
        for part in (part for part, linear in design.predictors.items() if linear.names):
            self._beta(part)
        groups = tuple(self._group(*each) for each in blocks)
        self.clusters = {f"u_{g.suffix}": self.rows[g.index] for g in groups}
        self.terms: list[PlacedTerm] = []
        penalised = tuple(self._penalised(*each) for each in _terms(design))
        self._parameters(encoder.syntax, link)
        dims, containers = tuple(self._dims.items()), tuple(self._containers.items())
        types = tuple((x.dtype, x.ndim) for x in self.values.values())
        about = encoder.family_name, link, name, parts, encoder.copies
        self.outline = Outline(*about, groups, penalised, dims, containers, types)

    @property
    def holds_data(self) -> bool:
        """Whether the graph itself holds some of the data, and so serves no other model."""
        return bool(self._known) or any(each.term.holds_data for each in self.terms)

    def _dim(self, role: str, labels: list, name: str | None = None) -> None:
        self._dims[role] = unique(name or role, self._taken)
        self.coords[self._dims[role]] = tuple(labels)

    def _hold(self, role: str, values: Any) -> None:
        self._containers[role] = unique(role, self._taken)
        self.values[self._containers[role]] = np.asarray(values)

    def _beta(self, part: str) -> None:
        linear, dim, beta = self.design.predictors[part], tagged("term", part), tagged("beta", part)
        self._dims[dim], self.coords[dim] = dim, tuple(linear.names)
        mean, spread = moments(linear.matrix, self.frequencies)
        if beta not in self.own:
            centre = 0 * mean if self.family.is_ordinal else mean
            root, constant = scales.orthogonalise(centre, spread)
            scale = self.typical.predictor(part)
            self._hold(f"{beta}_mean", np.multiply.outer(scale.location, constant))
            self._hold(f"{beta}_root", root / (priors.WIDTH * scale.unit))
        if self.family.is_ordinal:
            self._hold("X_mean", mean)

    def _group(self, part: str, block: Block, suffix: str) -> Group:
        covariance, effects = COVARIANCES[block.covariance], block.effects
        sds = self.typical.predictor(part).unit * scales.effect_scales(block, self.frequencies)
        if known := self._known.get(block.group):
            sds = sds / np.sqrt(known.typical_variance)
        if self.family.has_predictor_for_each_level:
            effects = [f"{level}: {name}" for level, name in product(self._levels[1:], effects)]
            sds = np.resize(sds, len(effects))
        if len(effects) > 1:
            self._dim(f"effect_{suffix}", effects)
        if f"sd_{suffix}" not in self.own:
            is_scalar = len(effects) == 1 or covariance.has_one_sd
            self._hold(f"sd_{suffix}_scale", sds.mean() if is_scalar else sds)
        if covariance.correlations == "free":
            self._dim(f"other_effect_{suffix}", effects)
        if covariance.correlations == "toeplitz":
            self._dim(f"lag_{suffix}", list(block.steps[1:]))
        times = _index_role(block, suffix), block.steps, block.typical_gap
        precision = known.precision if known else None
        return Group(part, block.group, suffix, len(effects), block.covariance, precision, *times)

    def _penalised(self, part: str, learnt: Learnt, design: TermDesign, suffix: str) -> Penalised:
        term, unit = learnt.term, self.typical.predictor(part).unit
        label = term.label if part == "mean" else f"{part}: {term.label}"
        if twins := {x.suffix for x in self.terms if (x.part, x.term.label) == (part, term.label)}:
            label += f" {1 + len(twins)}"
        copies = {suffix: label}
        if self.family.has_predictor_for_each_level:
            levels = self._levels[1:]
            copies = {unique(f"{suffix}_{x}", self._taken): f"{x}: {label}" for x in levels}
        is_by_cluster = design.index is not None and term.group and not len(term.levels)
        if is_by_cluster:
            self._dims[f"level_{suffix}"] = self._dims[f"levels of {term.group}"]
        labels = {"level": term.levels, "column": term.columns, "penalty": term.sd_labels}
        for role, each in (labels | {"term": learnt.coefficients}).items():
            if len(each):
                self._dim(f"{role}_{suffix}", list(each))
        for key, values in term.constants.items():
            self._hold(f"{key}_{suffix}", values)
        if design.unpenalised is not None:
            size = np.sqrt(np.average(design.unpenalised**2, axis=0, weights=self.frequencies))
            self._hold(f"beta_{suffix}_scale", priors.WIDTH * unit / size)
        for name, label in copies.items():
            if f"sd_{name}" not in self.own:
                self._hold(f"sd_{name}_scale", unit * term.sd_scale)
            placed = PlacedTerm(
                part, label, term, suffix, name, learnt.is_own, learnt.call.is_in_mean
            )
            self.terms.append(placed)
            if not placed.is_in_mean:
                self.clusters[placed.effects] = self.rows[f"term_index_{suffix}"]
        return Penalised(part, suffix, tuple(copies), term.penalty)

    def _parameters(self, syntax: Syntax, link: str) -> None:
        if "variances" in self.rows:
            return
        dispersion = syntax.predictors.get("dispersion")
        for parameter in self.family.parameters[dispersion is not None :]:
            if parameter.name not in self.own:
                self._hold(f"{parameter.name}_scale", self.typical.parameter(parameter))
        if dispersion and dispersion.is_empty:
            self._hold("sigma_floor", self.typical.negligible_sd())
        if self.family.has_cutpoints:
            self._cutpoints(link)

    def _cutpoints(self, link: str) -> None:
        levels, y, centre = self._levels, self.design.response.y, self.typical.offset("mean")
        if not self.family.is_ordinal:
            centre += self.typical.predictor("mean").location
            levels, y = ["0", "between", "1"], (y > 0).astype(int) + (y == 1)
        self._dim("cutpoint", [f"{a}|{b}" for a, b in pairwise(levels)])
        counts = np.bincount(y, self.frequencies, len(levels)) + 0.5
        start = LINKS[link].forward(counts.cumsum()[:-1] / counts.sum())
        self._hold("cutpoints_start", start + centre)


def arrays(design: Design, weights_are: str | None) -> dict[str, np.ndarray]:
    """Everything that has a value for each row, by its role."""
    found: dict[str, Any] = {}
    for part, linear in design.predictors.items():
        found[tagged("X", part)] = linear.matrix if linear.names else None
        if issparse(linear.matrix):
            found[tagged("X", part)], found[tagged("X_columns", part)] = Entries.of(linear.matrix)
        found[tagged("offset", part)] = linear.offset
    response = design.response
    found |= {"observed": response.y, "trials": response.trials, "limit": response.limit}
    found[weights_are if weights_are in ("precision", "variances") else "weights"] = design.weights
    for _, block, suffix in _blocks(design):
        found[_index_role(block, suffix)], found[f"is_in_{block.group}"] = block.index, block.is_own
        if (slopes := block.matrix) is not None:
            found[f"Z_{suffix}"] = slopes[:, 0] if len(block.effects) == 1 else slopes
    for _, _, term, suffix in _terms(design):
        found[f"term_index_{suffix}"], found[f"Z_{suffix}"] = term.index, term.matrix
        found[f"X_{suffix}"] = term.unpenalised
    return {role: values for role, values in found.items() if values is not None}


def new_levels(design: Design, terms: Iterable[PlacedTerm]) -> dict[str, NewLevels]:
    """By the name of the effects, for those whose index goes past their fitted levels."""
    by_suffix = {suffix: each.new_levels for _, _, each, suffix in _terms(design)}
    found = {each.effects: by_suffix[each.suffix] for each in terms}
    found |= {f"u_{suffix}": block.new_levels for _, block, suffix in _blocks(design)}
    return {name: levels for name, levels in found.items() if levels}


def unique(name: str, taken: set[str]) -> str:
    """Take a name that is not yet taken. Neither PyMC nor netCDF allows '/' or '::' in one."""
    stem = name = name.replace("/", "_").replace("::", "_").strip()
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def _blocks(design: Design) -> Iterator[tuple[str, Block, str]]:
    """Each block, after its predictor and before the suffix of its variables' names."""
    taken: set[str] = set()
    for part, linear in design.predictors.items():
        taken |= {_stem(part, x.term.name) for x, _ in linear.terms if x.call.is_first}
        for block in linear.blocks:
            yield part, block, unique(_stem(part, block.group), taken)


def _stem(part: str, name: str) -> str:
    return name if part == "mean" else f"{part}_{name}"


def _index_role(block: Block, suffix: str) -> str:
    """A group's blocks share their index, but one with times may point it at a new time."""
    return f"series_index_{suffix}" if block.steps else f"index_{block.group}"


def _terms(design: Design) -> Iterator[tuple[str, Learnt, TermDesign, str]]:
    """The same for each penalised term."""
    taken = {suffix for *_, suffix in _blocks(design)} | set(design.predictors)
    for part, linear in design.predictors.items():
        for learnt, each in linear.terms:
            yield part, learnt, each, unique(_stem(part, learnt.term.name), taken)


def _response_name(syntax: Syntax) -> str:
    is_pair = function_of(syntax.response) in ("cbind", "Surv")
    return syntax.columns([syntax.response])[0] if is_pair else syntax.response.label


def _labels(clusters: pd.Index) -> list:
    """Cluster labels as coordinates. Those of an interaction are joined by colons."""
    if isinstance(clusters, pd.MultiIndex):
        taken: set[str] = set()
        return [unique(":".join(map(spell, labels)), taken) for labels in clusters]
    if clusters.dtype.kind == "f" and (abs(clusters) < 2**53).all() and not any(clusters % 1):
        clusters = clusters.astype(int)
    return clusters.tolist()
