"""What pgmm sees in a model."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import fill

import numpy as np
import pymc as pm

from pgmm.arguments import Effects
from pgmm.integrators.choice import applies, default_method, every_method
from pgmm.integrators.design import design_of
from pgmm.integrators.plan import plan_of
from pgmm.results.plan import Plan
from pgmm.structure.errors import StructureError
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure


@dataclass(frozen=True)
class Description:
    """The record that `describe` returns.

    Attributes
    ----------
    effects, parameters
        The shape of each variable, by name, on its natural scale.
    design
        ``"independent"``, ``"nested"``, ``"field"`` if rows see many effects through a dense map,
        or ``"crossed"`` for any other linking.
    clusters, dimension
        The number of independent clusters, and the most effects in one.
    sizes
        The rows in each cluster.
    methods
        For each method, ``None`` if it applies, or else why it does not.
    plan
        Which engine a default `fit` runs, and why. ``None`` if the model is past every limit.
    """

    effects: dict[str, tuple[int, ...]]
    parameters: dict[str, tuple[int, ...]]
    likelihood: tuple[str, ...]
    design: str
    clusters: int
    dimension: int
    sizes: np.ndarray
    methods: dict[str, str | None]
    plan: Plan | None

    @property
    def rows(self) -> int:
        return int(self.sizes.sum())

    def __repr__(self) -> str:
        def listed(shapes: dict[str, tuple[int, ...]]) -> str:
            return ", ".join(f"{name}{list(shape) or ''}" for name, shape in shapes.items())

        low, middle, high = np.quantile(self.sizes, [0, 0.5, 1])
        effects = "effect" if self.dimension == 1 else "effects"
        lines = {
            "Likelihood": f"{', '.join(self.likelihood)} ({self.rows} rows)",
            "Effects": f"{listed(self.effects)} ({self.design})",
            "Parameters": listed(self.parameters),
            "Clusters": f"{self.clusters}, with up to {self.dimension} {effects} each",
            "Rows in one": f"{low:g} to {high:g}, median {middle:g}",
            "Methods": ", ".join(name for name, why in self.methods.items() if why is None),
        }
        if self.plan:
            lines["Plan"] = fill(str(self.plan), 87).replace("\n", "\n" + 13 * " ")
        if not self.effects:
            lines["Effects"] = "none"
            del lines["Clusters"], lines["Rows in one"]
        lines |= {f"Not {name}": why for name, why in self.methods.items() if why}
        return "\n".join(f"{label:<13}{text}" for label, text in lines.items())


def describe(model: pm.Model, *, effects: Effects = None) -> Description:
    """The effects, parameters and clusters that pgmm finds, its plan, and the methods that apply.

    Examples
    --------
    >>> import pgmm
    >>> pgmm.describe(pgmm.models.toenail()).clusters
    294
    """
    structure = read(model, effects)
    methods: dict[str, str | None] = {}
    for method in every_method():
        try:
            method.check(structure)
            methods[type(method).__name__] = None
        except StructureError as error:
            methods[type(method).__name__] = str(error)
    return Description(
        effects={name: structure.named[name].shape for name in structure.effects.shapes},
        parameters={name: structure.named[name].shape for name in structure.parameters.shapes},
        likelihood=tuple(x.name for x in structure.roles.likelihood),
        design=design_of(structure),
        clusters=structure.clusters.count,
        dimension=structure.clusters.dimension,
        sizes=_sizes(structure),
        methods=methods,
        plan=_default_plan(structure),
    )


def _default_plan(structure: Structure) -> Plan | None:
    method = default_method(structure)
    return plan_of(method.bind(structure)) if applies(method, structure) else None


def _sizes(structure: Structure) -> np.ndarray:
    sizes = np.zeros(structure.cluster_count, int)
    for term in (term for term in structure.terms if term.role == "likelihood"):
        sizes += np.bincount(structure.cluster_of(term), minlength=len(sizes))
    return sizes
