"""The numbers, labels and names that a formula's model holds."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from . import priors
from .design import Block, Design, Encoder, spell
from .families import PARAMETER


@dataclass(frozen=True)
class Group:
    """A block of ``size`` effects for each cluster, whose variables' names end in ``suffix``."""

    name: str
    suffix: str
    size: int
    correlated: bool


@dataclass(frozen=True)
class Outline:
    """All that the model's graph depends on. Other data with this outline give the same graph.

    ``dims`` and ``containers`` pair each role with its name, and ``types`` follow the containers.
    """

    family: str
    link: str
    response: str
    groups: tuple[Group, ...]
    dims: tuple[tuple[str, str], ...]
    containers: tuple[tuple[str, str], ...]
    types: tuple[tuple[np.dtype, int], ...]


class Contents:
    """``coords`` and ``values`` by name, under names that no column can clash with.

    The values are the rows, and the scales of the default priors of all parameters but ``own``.
    ``rows`` names the former by role, and ``clusters`` each effect's index.
    """

    def __init__(self, design: Design, encoder: Encoder, link: str, own: Collection[str]) -> None:
        self.design, self.own, family = design, own, encoder.family
        self.scale = priors.predictor_scale(design, link)
        self.coords: dict[str, tuple] = {}
        self.values: dict[str, np.ndarray] = {}
        self._dims: dict[str, str] = {}
        self._containers: dict[str, str] = {}
        suffixes = _suffixes(design.blocks)
        # The documented names come first, then the user's, then those of the data.
        self._taken = {"chain", "draw", "term", "beta", PARAMETER.get(family, "beta")}
        self._taken |= {f"{p}_{s}" for p in ("u", "sd", "corr", "chol") for s in suffixes}
        for group, labels in encoder.clusters.items():
            self._dim(f"levels of {group}", _labels(labels), group)
        response = encoder.syntax.response
        label = response.columns[0] if response.function == "cbind" else response.label
        name = unique(label, self._taken)
        for role, values in arrays(design).items():
            self._hold(role, values)
        self.rows = dict(self._containers)
        if design.terms:
            self._beta(family == "ordinal")
        groups = tuple(map(self._group, design.blocks, suffixes))
        self.clusters = {f"u_{g.suffix}": self.rows[f"index_{g.name}"] for g in groups}
        self._parameter(family)
        dims, containers = tuple(self._dims.items()), tuple(self._containers.items())
        types = tuple((x.dtype, x.ndim) for x in self.values.values())
        self.outline = Outline(family, link, name, groups, dims, containers, types)

    def _dim(self, role: str, labels: list, name: str | None = None) -> None:
        self._dims[role] = unique(name or role, self._taken)
        self.coords[self._dims[role]] = tuple(labels)

    def _hold(self, role: str, values: Any) -> None:
        self._containers[role] = unique(role, self._taken)
        self.values[self._containers[role]] = np.asarray(values)

    def _beta(self, is_ordinal: bool) -> None:
        self._dims["term"], self.coords["term"] = "term", tuple(self.design.terms)
        mean, spread = priors.moments(self.design.matrix, self.design.weights)
        if "beta" not in self.own:
            root, constant = priors.orthogonalise(0 * mean if is_ordinal else mean, spread)
            self._hold("beta_mean", self.scale.location * constant)
            self._hold("beta_root", root / (priors.WIDTH * self.scale.unit))
        if is_ordinal:
            self._hold("X_mean", mean)

    def _group(self, block: Block, suffix: str) -> Group:
        size = len(block.effects)
        scales = self.scale.unit * priors.effect_scales(block, self.design.weights)
        if size > 1:
            self._dim(f"effect_{suffix}", block.effects)
        if f"sd_{suffix}" not in self.own:
            self._hold(f"sd_{suffix}_scale", scales if size > 1 else scales[0])
        if block.correlated:
            self._dim(f"other_effect_{suffix}", block.effects)
        return Group(block.group, suffix, size, block.correlated)

    def _parameter(self, family: str) -> None:
        design, is_default = self.design, PARAMETER.get(family) not in self.own
        if family == "gaussian" and is_default:
            self._hold("sigma_scale", self.scale.unit)
        elif family == "gamma" and is_default:
            mean, sd = priors.moments(design.response.y[:, None], design.weights)
            self._hold("alpha_scale", (mean[0] / (sd[0, 0] or mean[0])) ** 2)
        elif family == "ordinal":
            levels = [spell(level) for level in np.asarray(design.response.levels).tolist()]
            self._dim("cutpoint", [f"{a}|{b}" for a, b in pairwise(levels)])
            counts = np.bincount(design.response.y, design.weights) + 0.5
            start = special.logit(counts.cumsum()[:-1] / counts.sum())
            if design.offset is not None:
                start += np.average(design.offset, weights=design.weights)
            self._hold("cutpoints_start", start)


def arrays(design: Design) -> dict[str, np.ndarray]:
    """Everything that has a value for each row, by its role."""
    found = {
        "X": design.matrix if design.terms else None,
        "offset": design.offset,
        "observed": design.response.y,
        "trials": design.response.trials,
        "weights": design.weights,
    }
    for block, suffix in zip(design.blocks, _suffixes(design.blocks), strict=True):
        found[f"index_{block.group}"] = block.index
        if (slopes := block.matrix) is not None:
            found[f"Z_{suffix}"] = slopes[:, 0] if len(block.effects) == 1 else slopes
    return {role: values for role, values in found.items() if values is not None}


def unique(name: str, taken: set[str]) -> str:
    """Take a name that is not yet taken. Neither PyMC nor netCDF allows '/' or '::' in one."""
    stem = name = name.replace("/", "_").replace("::", "_").strip()
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def _suffixes(blocks: list[Block]) -> list[str]:
    taken: set[str] = set()
    return [unique(block.group, taken) for block in blocks]


def _labels(clusters: pd.Index) -> list:
    """Cluster labels as coordinates. Those of an interaction are joined by colons."""
    if isinstance(clusters, pd.MultiIndex):
        taken: set[str] = set()
        return [unique(":".join(map(spell, labels)), taken) for labels in clusters]
    if clusters.dtype.kind == "f" and (abs(clusters) < 2**53).all() and not any(clusters % 1):
        clusters = clusters.astype(int)
    return clusters.tolist()
