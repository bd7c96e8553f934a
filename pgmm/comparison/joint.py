"""Posteriors of a model whose clusters cannot be read, which only NUTS and ADVI can draw."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from pgmm.arguments import Effects
from pgmm.comparison.runs import Run, of_posterior
from pgmm.inference.bayes.posterior import posterior
from pgmm.inference.fitted.elements import MAX_DERIVED
from pgmm.integrators.base import Method
from pgmm.integrators.sampler import Sampler
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import find_roles
from pgmm.structure.variables import Labels


@dataclass
class JointTask:
    """Stands for a `Task`. Each variable is given by a value of its shape."""

    model: pm.Model
    chosen: Effects
    refusal: str  # why there is no structure
    draws: int
    chains: int
    progressbar: bool
    keep_effects: bool = True

    def __post_init__(self) -> None:
        model, roles = self.model, find_roles(self.model, self.chosen)
        others = {*roles.effects, *roles.unobserved, *model.observed_RVs}
        derived = [
            x
            for x in model.deterministics
            if others.isdisjoint(sources := set(ancestors([x]))) and sources & {*roles.parameters}
        ]
        # A non-centred effect is compared on the user's scale, if the model has a name for that.
        names = {x.owner.inputs[0]: x for x in model.deterministics if x.owner}
        effects = [names.get(roles.scalings.get(rv, [None])[0], rv) for rv in roles.effects]
        variables = [*roles.parameters, *derived, *effects]
        shapes = model.compile_fn(
            model.replace_rvs_by_values([x.shape for x in variables]),
            inputs=model.value_vars,
            mode="FAST_COMPILE",
            on_unused_input="ignore",
        )(model.initial_point())
        blank = {x: np.zeros(tuple(shape)) for x, shape in zip(variables, shapes, strict=True)}
        listed = [*roles.parameters, *(x for x in derived if blank[x].size <= MAX_DERIVED)]
        self.parameters = {x.name: blank[x] for x in listed}
        self._effects = {x.name: blank[x] for x in effects}
        self.labels, self.listed = Labels(model), None

    def effects(self, is_drawn: bool) -> dict[str, np.ndarray]:
        return self._effects

    def check(self, method: Method, level: str) -> None:
        method.require(level)
        if not isinstance(method, Sampler):
            raise StructureError(self.refusal)


def at_joint(task: JointTask, method: Method, rng: np.random.Generator) -> Run:
    tree = posterior(
        task.model,
        method,
        effects=task.chosen,
        draws=task.draws,
        chains=task.chains,
        log_likelihood=False,
        random_seed=rng,
        progressbar=task.progressbar,
    )
    kept = None if task.keep_effects else list(task.parameters)
    return of_posterior(tree, task.parameters, task.effects(True), kept)
