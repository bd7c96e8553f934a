"""Run several methods on one model, and set them against a reference."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from pgmm.arguments import Effects, Seed, check_count
from pgmm.comparison import tables
from pgmm.comparison.anatomy import View, given_outer, has_shapes, node_errors, shapes
from pgmm.comparison.joint import JointTask, at_joint
from pgmm.comparison.moments import STATISTICS
from pgmm.comparison.result import Comparison
from pgmm.comparison.runs import Run, Task, at_conditional, at_fit, at_posterior
from pgmm.inference.bayes.evidence import improper
from pgmm.inference.maximum.solution import solve
from pgmm.integrators.advi import ADVI
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Method
from pgmm.integrators.choice import applies, default_method, has_exact, resolve
from pgmm.integrators.gva import GVA
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.nuts import MIN_BRIDGE_DRAWS, NUTS
from pgmm.integrators.sampler import Sampler
from pgmm.kernel.rows.kernel import Kernel
from pgmm.results.progress import track
from pgmm.results.storage import from_frame
from pgmm.structure.checks.data import explain_infinite
from pgmm.structure.errors import StructureError
from pgmm.structure.parameter_values import encode
from pgmm.structure.pymc.entry import Model, as_pymc
from pgmm.structure.pymc.roles import quote
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure

type Level = Literal["conditional", "fit", "posterior"]

# Each level is also the name of the verb that a method must answer.
LEVELS = {"conditional": at_conditional, "fit": at_fit, "posterior": at_posterior}
_CHEAP = (Laplace(), GVA(), ADVI())
KEPT = 2000  # the most effects whose draws are kept by default, which take 64 MB for each method


def compare(
    model: Model,
    methods: Sequence[Method] | None = None,
    *,
    reference: Method | None = None,
    level: Level = "posterior",
    at: Mapping[str, Any] | None = None,
    effects: Effects = None,
    draws: int = 1000,
    chains: int = 4,
    keep_effects: bool | None = None,
    anatomy: bool = True,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Comparison:
    """How the methods differ from a reference, and whether that matters.

    A method that fails or does not apply gets a row that says why.

    Parameters
    ----------
    methods
        By default, the default method, and those of Laplace, GVA and ADVI that apply.
    reference
        By default ``NUTS()`` at the posterior level, and otherwise ``AGHQ()``. Where there is no
        quadrature, ``NUTS()`` serves at the conditional level and ``Collapsed()`` at that of fits.
    level
        What is held the same: the parameters (``"conditional"``), the data (``"fit"``), or the
        priors (``"posterior"``).
    at
        The parameters of the conditional level. By default, the maximum-likelihood estimates.
    keep_effects
        Whether ``trees`` hold the effects' draws: by default, up to 2,000 effects. The tables and
        figures do not need them.
    anatomy
        Whether to work out what `pgmm.plots.clusters` and `pgmm.plots.nodes` show.

    Examples
    --------
    >>> import pgmm
    >>> result = pgmm.compare(pgmm.models.toenail(), [pgmm.Laplace()], level="fit")
    >>> result.summary()["difference"].round(1).to_dict()
    {'AGHQ()': 0.0, 'Laplace()': -2.4}
    """
    if not isinstance(level, str) or level not in LEVELS:
        raise ValueError(f"level must be one of {quote(list(LEVELS))}, not {level!r}.")
    if at is not None and level != "conditional":
        raise ValueError(
            f"at fixes the parameters, which level={level!r} estimates. Use level='conditional'."
        )
    check_count("chains", chains)
    check_count("draws", draws)
    if draws < MIN_BRIDGE_DRAWS:
        raise ValueError(f"draws must be at least {MIN_BRIDGE_DRAWS}, not {draws}.")
    model = as_pymc(model)
    notes = list(getattr(getattr(model, "formula", None), "notes", ()))
    structure: Structure | None = None
    task: Task | JointTask
    try:
        structure = read(model, effects)
    except StructureError as refusal:
        if level != "posterior" or not isinstance(reference or NUTS(), Sampler):
            raise
        task = JointTask(model, effects, str(refusal), draws, chains, progressbar)
    chosen = _choose(structure, level, methods, reference)
    if structure is not None:
        theta = _parameters(structure, at, notes) if level == "conditional" else None
        task = Task(structure, theta, draws, chains, progressbar)
        if has_shapes(structure):
            structure.derived(Kernel.of)  # so that no method is timed for packing the rows
    if keep_effects is None:
        keep_effects = sum(x.size for x in task.effects(is_drawn=True).values()) <= KEPT
        if not keep_effects and level != "fit":
            notes.append("There are too many effects to keep their draws. See keep_effects.")
    task.keep_effects = keep_effects
    if level == "posterior" and (improper_priors := improper(model, effects)):
        names = quote(improper_priors)
        notes.append(f"There is no log_evidence, as the prior of {names} is not proper.")
    streams = dict(zip(chosen, np.random.default_rng(random_seed).spawn(len(chosen)), strict=True))
    runs = {
        name: _attempt(level, task, chosen[name], streams[name])
        for name in track(chosen, "Comparing", progressbar and level == "fit")
    }
    if all(run.tree is None for run in runs.values()):
        reasons = " ".join(f"{name}: {' '.join(run.messages)}" for name, run in runs.items())
        raise ValueError(f"No method gave an answer. {reasons}")
    parameters, found = _elements(level, task, runs)
    extras = {}
    try:
        extras = (
            _anatomy(structure, chosen, runs, notes, progressbar) if anatomy and structure else {}
        )
    except (ValueError, MemoryError) as error:  # Two figures are not worth the methods' results.
        notes.append(f"There are no figures of clusters and nodes: {error}")
    return Comparison(
        level=level,
        trees=_alike({name: run.tree for name, run in runs.items() if run.tree is not None}),
        notes=tuple(notes),
        tables={
            "summary": from_frame(tables.summarise(level, runs, parameters, found)),
            "parameters": parameters,
            "effects": found,
            **extras,
        },
    )


def _choose(
    structure: Structure | None,
    level: str,
    methods: Sequence[Method] | None,
    reference: Method | None,
) -> dict[str, Method]:
    """The methods by name, the reference first and none twice."""
    usual: list[Method]
    if structure is None:
        reference, usual = reference or NUTS(), [ADVI()]
    else:
        if reference is None and level != "fit":
            is_exact = level == "conditional" and has_exact(structure)
            reference = AGHQ() if is_exact else NUTS()
        reference = resolve(reference, structure, level)
        cheap = [m for m in _CHEAP if level not in m.refuses and applies(m, structure)]
        usual = [default_method(structure), *cheap]
    methods = usual if methods is None else methods
    given: list[Any] = [methods] if isinstance(methods, Method | str | type) else list(methods)
    if not given:
        raise ValueError("methods is empty. List some, such as [pgmm.Laplace()], or leave it out.")
    for method in (method for method in given if not isinstance(method, Method)):
        raise TypeError(f"methods must be values such as pgmm.Laplace(), not {method!r}.")
    return {repr(method): method for method in (reference, *given)}


def _parameters(structure: Structure, at: Mapping[str, Any] | None, notes: list[str]) -> np.ndarray:
    """``theta`` for the conditional level, with a note of where it lies."""
    if at is not None:
        theta, source = encode(structure, at), "as given"
    else:
        solution = solve(structure, resolve(None, structure, "fit"))
        found = solution.verdict
        if found.status in ("diverged", "failed"):
            raise ValueError(
                f"There is no maximum at which to compare, so give at=. {' '.join(found.messages)}"
            )
        theta, source = solution.theta, f"at the maximum of {solution.method!r}"
        notes += found.messages
    if not np.isfinite(structure.log_joint(theta, structure.effects_start)):
        explain_infinite(structure)
    values = structure.values(theta)
    shown = (
        f"{name} = {np.array2string(values[name].squeeze(), 10**6, 4, threshold=12)}"
        for name in structure.parameters.shapes
    )
    notes.append(f"The parameters are held {source}: {', '.join(shown)}.")
    return theta


def _attempt(level: str, task: Task | JointTask, method: Method, rng: np.random.Generator) -> Run:
    try:
        task.check(method, level)
    except ValueError as refusal:
        return Run("not applicable", (str(refusal),))
    try:
        with warnings.catch_warnings(record=True) as caught:
            if isinstance(task, JointTask):
                run = at_joint(task, method, rng)
            else:
                run = LEVELS[level](task, method, rng)
    except Exception as error:  # Whatever stops one method must not cost the others' results.
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        return Run("failed", (kind + " ".join(str(error).split()),))
    warned = (line for warning in caught for line in str(warning.message).splitlines())
    return replace(run, messages=tuple(dict.fromkeys([*run.messages, *filter(None, warned)])))


def _elements(level: str, task: Task | JointTask, runs: Mapping[str, Run]) -> list[xr.Dataset]:
    """The tables of parameters and of effects. A reference that failed leaves a row of NaN."""
    first = next(iter(runs))
    variables = {
        "parameters": (task.parameters, task.listed),
        "effects": (task.effects(is_drawn=level != "fit"), None),
    }
    found = []
    for part, (named, only) in variables.items():
        blank = np.full((len(STATISTICS), sum(x.size for x in named.values())), np.nan)
        rows = {
            name: blank if getattr(run, part) is None else getattr(run, part)
            for name, run in runs.items()
            if run.tree is not None or name == first
        }
        found.append(tables.elements(rows, named, task.labels, only))
    return found


def _alike(trees: dict[str, xr.DataTree]) -> dict[str, xr.DataTree]:
    """Trees with equally many draws. ArviZ would pad the shorter with NaN and draw nothing."""
    least = {
        dim: slice(min(tree["posterior"].sizes[dim] for tree in trees.values()))
        for dim in ("chain", "draw")
    }
    return {name: tree.isel(least, missing_dims="ignore") for name, tree in trees.items()}


def _anatomy(
    structure: Structure,
    methods: Mapping[str, Method],
    runs: Mapping[str, Run],
    notes: list[str],
    progressbar: bool,
) -> dict[str, xr.Dataset]:
    """The clusters' shapes and the errors by node count, at the reference's parameters."""
    theta = next(iter(runs.values())).theta
    if theta is None:
        return {}
    if not has_exact(structure):
        if (inner := given_outer(structure, theta)) is None:
            return {}
        notes.append("The figures of clusters and nodes hold the outer effects at their means.")
        structure, runs = inner, {name: replace(run, view=None) for name, run in runs.items()}
    found = {"nodes": node_errors(structure, theta, progressbar)}
    if has_shapes(structure):
        views = {
            name: run.view or View.of(methods[name], structure, theta)
            for name, run in runs.items()
            if run.view or not (run.tree is None or isinstance(methods[name], Sampler))
        }
        if views:
            found["shapes"] = shapes(structure, theta, views)
    return found
