"""One method's answer at each level, in the one form that is compared."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np
import xarray as xr

from pgmm.comparison import moments
from pgmm.comparison.anatomy import View
from pgmm.inference import sampled
from pgmm.inference.bayes.posterior import posterior
from pgmm.inference.errors.options import Options
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.elements import elements
from pgmm.inference.fitted.fitting import labelled
from pgmm.inference.marginal import conditional_tree, effect_variables, estimate
from pgmm.inference.maximum.estimands import Estimands
from pgmm.inference.maximum.solution import against_exact, solve
from pgmm.inference.maximum.verdict import SOUND
from pgmm.integrators.base import Method
from pgmm.integrators.choice import has_exact, resolve
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.sampler import Sampler
from pgmm.kernel.codegen.program import compile_seconds
from pgmm.results.estimate import Estimate
from pgmm.structure.parameter_values import encode
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced
from pgmm.structure.variables import Labels

NO_LIKELIHOOD = Estimate(np.nan, np.nan, np.nan)
_TOKEN = 10  # draws in each chain of a conditional tree, if the effects are not kept
_NO_SPREAD = 1e-30  # an effect's sd that stands for a variance of zero


@dataclass
class Task:
    """What all methods are given. ``theta`` is for the conditional level alone."""

    structure: Structure
    theta: np.ndarray | None
    draws: int
    chains: int
    progressbar: bool
    keep_effects: bool = True

    @cached_property
    def listed(self) -> dict[str, list[int]]:
        """The elements of each parameter that are compared: those of a fit's summary."""
        found: dict[str, list[int]] = {}
        if self.theta is None:
            vector = Estimands(self.structure).vector
            for name, index in map(vector.owner, elements(self.structure)["position"]):
                found.setdefault(name, []).append(index)
        return found

    @property
    def parameters(self) -> dict[str, Traced]:
        return {name: self.structure.estimands[name] for name in self.listed}

    @property
    def labels(self) -> Labels:
        return self.structure.labels

    def check(self, method: Method, level: str) -> None:
        resolve(method, self.structure, level)

    def effects(self, is_drawn: bool) -> dict[str, Traced]:
        """The effects on the user's scale. Draws exist only of the model's own variables."""
        structure = self.structure
        pairs = zip(structure.effects.shapes, structure.user_effects, strict=True)
        names = [own if is_drawn and name not in structure.named else name for own, name in pairs]
        return {name: (structure.user_effects | structure.named)[name] for name in names}


@dataclass
class Clock:
    """Seconds on the wall, with compilation apart."""

    compiling: float = np.nan
    running: float = np.nan


@dataclass(frozen=True)
class Run:
    """``parameters`` and ``effects`` are (statistic, element), as `moments` lays them out.

    ``status`` is ``"ok"``, ``"unsound"``, a hard fit's own, ``"failed"`` or ``"not applicable"``.
    ``exact`` is the exact log marginal likelihood at a fit's estimates.
    """

    status: str
    messages: tuple[str, ...]
    likelihood: Estimate = NO_LIKELIHOOD
    parameters: np.ndarray | None = None
    effects: np.ndarray | None = None
    tree: xr.DataTree | None = None
    clock: Clock = field(default_factory=Clock)
    theta: np.ndarray | None = None
    exact: float = np.nan
    view: View | None = None


@contextmanager
def _timed() -> Iterator[Clock]:
    """Only a method's own work is timed. Measuring its error would charge it for AGHQ's too."""
    clock, began, compiled = Clock(), perf_counter(), compile_seconds()
    yield clock
    clock.compiling = compile_seconds() - compiled
    clock.running = perf_counter() - began - clock.compiling


def _moments(
    distribution: ConditionalDistribution,
    structure: Structure,
    theta: np.ndarray,
    variables: Mapping[str, Traced],
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {name: distribution.moments(structure, x, theta) for name, x in variables.items()}


def _known(found: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The statistics from means and variances. A variance of zero leaves exact zeros."""
    table = moments.known({k: (mean, np.sqrt(var.clip(0))) for k, (mean, var) in found.items()})
    table[:2][np.abs(table[:2]) < _NO_SPREAD] = 0
    return table


def at_conditional(task: Task, method: Any, rng: np.random.Generator) -> Run:
    """``log_marginal`` and the effects, at the task's parameters."""
    structure, theta = task.structure, task.theta
    assert theta is not None
    if isinstance(method, Sampler):
        return _sampled_conditional(task, method, theta, rng)
    with _timed() as clock:
        integral = method.at(structure, theta)
        distribution = integral.conditional(theta)
    value = estimate(method, integral, theta) if method.has_likelihood else NO_LIKELIHOOD
    if np.isinf(value.value):
        return Run("failed", value.messages)
    found = _moments(distribution, structure, theta, effect_variables(structure))
    draws = task.draws if task.keep_effects else _TOKEN
    _, drawn = integral.sample(np.broadcast_to(theta, (task.chains * draws, len(theta))), rng)
    return Run(
        # Without quadrature, a message only says that the error is uncertain.
        status="unsound" if value.messages and has_exact(structure) else "ok",
        messages=value.messages,
        likelihood=value,
        effects=_known({name: found[name] for name in task.effects(is_drawn=True)}),
        tree=conditional_tree(
            structure, method, theta, found, drawn.reshape(task.chains, draws, -1)
        ),
        clock=clock,
        theta=theta,
        view=View(distribution, value.by_cluster),
    )


def _sampled_conditional(
    task: Task, method: Sampler, theta: np.ndarray, rng: np.random.Generator
) -> Run:
    structure, variables = task.structure, task.effects(is_drawn=True)
    with _timed() as clock:
        run = sampled.at_parameters(
            structure, method, theta, rng, task.progressbar, task.draws, task.chains
        )
        value = run.estimate()
    attrs = run.tree["posterior"].attrs
    clock.compiling += attrs["compile_seconds"]
    clock.running -= attrs["compile_seconds"]
    found = run.moments(effect_variables(structure))
    is_chain = not run.is_gaussian
    effects = (
        moments.drawn(structure.values(theta, run.effects, variables))
        if is_chain
        else _known({name: found[name] for name in variables})
    )
    kept = run.effects if task.keep_effects else run.effects[:, :_TOKEN]
    tree = conditional_tree(structure, method, theta, found, kept)
    tree["posterior"].attrs |= attrs
    if task.keep_effects:
        tree["sample_stats"] = run.tree["sample_stats"]
    is_sound = attrs["sound"] and not (is_chain and value.messages)
    return Run(
        status="ok" if is_sound else "unsound",
        messages=value.messages,
        likelihood=value,
        effects=effects,
        tree=tree,
        clock=clock,
        theta=theta,
        view=View.of_draws(run.effects, value.by_cluster, is_gaussian=not is_chain),
    )


def at_fit(task: Task, method: Method, rng: np.random.Generator) -> Run:
    """The estimates with their standard errors, and the effects at those estimates."""
    structure = task.structure
    with _timed() as clock:
        solution = solve(structure, method)
    solution, exact = against_exact(solution)
    fit, theta = labelled(Estimation.checked(solution, exact, Options(reml=False))), solution.theta
    if not np.isfinite(fit.log_marginal.value):
        return Run("failed", fit.messages)
    is_sound = fit.status in SOUND
    if fit.status == "boundary":  # Each search stops at its own small variance.
        theta = encode(structure, {k: fit.estimates[k] for k in structure.parameters.shapes})
    found = _moments(solution.integral.conditional(theta), structure, theta, task.effects(False))
    if fit.status != "boundary" and any(limit.kind != "aliased" for limit in solution.limits):
        # The search stopped at an arbitrary point, so the effects there mean nothing.
        found = {name: (np.nan * mean, np.nan * mean) for name, (mean, _) in found.items()}
    errors = fit.log_marginal.error_by_cluster
    wald = rng.multivariate_normal(
        solution.theta, solution.covariance, (task.chains, task.draws), check_valid="ignore"
    )
    dataset, drawn = structure.labels.dataset, structure.values(wald, None, task.parameters)
    drawn = {k: np.where(np.isfinite(fit.estimates[k].values), x, np.nan) for k, x in drawn.items()}
    groups = {
        "posterior": dataset(drawn, ("chain", "draw")),
        "estimates": fit.estimates,
        "se": fit.se,
        "mean": dataset({name: mean for name, (mean, _) in found.items()}),
        "sd": dataset({name: np.sqrt(variance) for name, (_, variance) in found.items()}),
    }
    tree = xr.DataTree.from_dict(groups)
    tree["posterior"].attrs |= {
        "method": repr(method),
        "meaning": "the estimates' normal approximation, on the unconstrained scale",
    }
    return Run(
        status="ok" if fit.status == "converged" else fit.status,
        messages=fit.messages,
        likelihood=fit.log_marginal,
        parameters=moments.known(
            {k: (fit.estimates[k].values, fit.se[k].values) for k in task.listed}
        ),
        effects=_known(found),
        tree=tree,
        clock=clock,
        theta=solution.theta if is_sound else None,
        exact=np.nan if errors is None else fit.log_marginal.value + float(errors.sum()),
    )


def at_posterior(task: Task, method: Method, rng: np.random.Generator) -> Run:
    """The posterior of parameters and effects, and the evidence from the same run."""
    structure = task.structure
    tree = posterior(
        structure.model,
        method,
        effects=list(structure.effects.shapes),
        draws=task.draws,
        chains=task.chains,
        log_likelihood=task.keep_effects and structure.clusters.count > 1,
        random_seed=rng,
        progressbar=task.progressbar,
    )
    names = [*structure.parameters.shapes, *task.listed]
    run = of_posterior(tree, task.listed, task.effects(True), None if task.keep_effects else names)
    draws = {name: np.asarray(tree["posterior"][name]) for name in names}
    return replace(run, theta=encode(structure, _central(draws, structure)))


def of_posterior(
    tree: xr.DataTree, parameters: Iterable[str], effects: Iterable[str], kept: list[str] | None
) -> Run:
    """The run that a posterior tree tells of. Given ``kept``, the tree loses all other draws."""
    group = tree["posterior"].to_dataset()
    attrs, worth = group.attrs, group.attrs.get("effective_draws", np.inf)
    value = NO_LIKELIHOOD
    if "log_evidence" in attrs:
        parts = (attrs[f"log_evidence{part}"] for part in ("", "_error", "_mcse", "_kind"))
        value = Estimate(*parts)
    if kept is not None:
        tree["posterior"] = group[list(dict.fromkeys(kept))]
    return Run(
        status="ok" if attrs.get("draws_are_sound", attrs.get("sound", 1)) else "unsound",
        messages=tuple(attrs["messages"].splitlines()),
        likelihood=value,
        parameters=moments.drawn({name: group[name].values for name in parameters}, worth),
        effects=moments.drawn({name: group[name].values for name in effects}, worth),
        tree=tree,
        clock=Clock(attrs["compile_seconds"], attrs["run_seconds"]),
    )


def _central(draws: Mapping[str, np.ndarray], structure: Structure) -> dict[str, np.ndarray]:
    """The parameters' means, or their most central draw if the means are no valid value."""
    free = {name: draws[name] for name in structure.parameters.shapes}
    means = {name: x.mean(axis=(0, 1)) for name, x in free.items()}
    try:
        encode(structure, means)
    except ValueError:
        flat = np.concatenate([x.reshape(*x.shape[:2], -1) for x in free.values()], axis=-1)
        scaled = (flat - flat.mean(axis=(0, 1))) / (flat.std(axis=(0, 1)) + _NO_SPREAD)
        at = np.unravel_index((scaled**2).sum(axis=-1).argmin(), flat.shape[:2])
        return {name: x[at] for name, x in free.items()}
    return means
