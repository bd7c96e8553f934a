"""The posterior and the evidence, by any method."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from pgmm.arguments import Effects, Seed, check_count
from pgmm.inference.bayes import bias, trees
from pgmm.inference.bayes.angles import with_angles
from pgmm.inference.bayes.draws import Draws, Request
from pgmm.inference.bayes.evidence import improper, log_prior_mass, require_proper
from pgmm.inference.bayes.exact import Exact, guide
from pgmm.inference.bayes.importance import FEWEST
from pgmm.inference.bayes.mode import Approximation, approximate, require_decay
from pgmm.inference.bayes.named import draw_named
from pgmm.inference.bayes.pointwise import Pointwise, check_unit, given_effects, log_prior
from pgmm.inference.bayes.targets import Keep, MethodTarget
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Integral, Integrator, Method
from pgmm.integrators.choice import has_exact, resolve
from pgmm.integrators.collapsed import Collapsed
from pgmm.integrators.nuts import NUTS
from pgmm.integrators.sampler import Sampler
from pgmm.integrators.unbiased.parts import NoMachineCode, Parts
from pgmm.kernel.codegen.program import compile_seconds
from pgmm.results.estimate import Estimate
from pgmm.structure.errors import DataError, StructureError, UnclearEffects
from pgmm.structure.parameter_values import encode_draws
from pgmm.structure.pymc.entry import Model, as_pymc
from pgmm.structure.reading import read
from pgmm.structure.structure import Structure


@dataclass(frozen=True)
class _Call:
    """The arguments of `posterior`."""

    model: pm.Model
    effects: Effects
    shape: tuple[int, int]
    keep_effects: bool
    log_likelihood: Any
    rng: np.random.Generator
    progressbar: bool


def posterior(
    model: Model,
    method: Method | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    effects: Effects = None,
    keep_effects: bool = True,
    log_likelihood: bool | Literal["rows"] | ArrayLike | Mapping[str, ArrayLike] = True,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """p(parameters, effects | y) under the model's priors.

    By default the posterior is exact up to Monte Carlo error. After a pilot, it comes from the
    cheaper of two samplers: importance sampling of the parameters, with an unbiased estimate of
    each one's likelihood, or NUTS on the joint model in the frame of its Laplace approximation. A
    model that pgmm cannot read gets ``NUTS()``.

    Parameters
    ----------
    method
        ``AGHQ()`` and ``Collapsed()`` mean the default. Any other integrator, or either with a
        setting, gives the posterior of its own likelihood, and says how far that is from the exact
        one. ``NUTS()`` and ``ADVI()`` work on PyMC's own density.
    effects
        The free variables to integrate out. By default, the arrays whose spread is set by another.
    keep_effects
        Whether to return the effects, and the Deterministics that depend on them.
    log_likelihood
        What ``az.loo`` is to leave out. ``True`` is each cluster, with its effects integrated out,
        or each row if there are no separate clusters. ``"rows"`` is each row, given the effects.
        An array with a label for each row is each of those groups, with the effects that only it
        sees integrated out; several observed variables take a dict of such arrays. ``False`` is
        nothing.

    Returns
    -------
    DataTree
        The groups ``posterior``, ``sample_stats``, ``observed_data``, ``log_prior`` and
        ``log_likelihood``. ``posterior.attrs`` holds ``method``, ``sampler``, ``plan``,
        ``messages``, ``sound``, ``effective_draws``, ``pareto_k``, and ``compile_seconds``,
        ``run_seconds`` and ``check_seconds`` (for measuring the method's error). Under proper
        priors it also holds ``log_evidence``, with its ``_mcse``, ``_error`` and ``_kind``.

    Raises
    ------
    ValueError
        If the draws to be kept would take more than 4 GB.

    Examples
    --------
    >>> import pgmm
    >>> tree = pgmm.posterior(pgmm.models.cbpp(), random_seed=1, progressbar=False)
    >>> round(float(tree.posterior["sd_herd"].median()), 1)
    0.7
    >>> tree.posterior.attrs["sampler"], tree.log_likelihood.attrs["unit"]
    ('importance', 'clusters')
    """
    model = as_pymc(model)
    check_count("draws", draws)
    check_count("chains", chains)
    check_unit(log_likelihood)
    rng = np.random.default_rng(random_seed)
    call = _Call(model, effects, (chains, draws), keep_effects, log_likelihood, rng, progressbar)
    if isinstance(method, Sampler):
        return _joint(call, method, _readable(model, effects))
    began = _clock()
    notes: list[str] = []
    try:
        if method is None:
            structure = _read_somehow(with_angles(model), effects, notes)
        else:
            structure = read(with_angles(model), effects)
    except StructureError as refusal:
        if method is not None:
            raise
        return _joint(call, NUTS(), None, f"pgmm cannot read the model. {refusal}")
    call = replace(call, effects=list(structure.effects.shapes))
    try:
        tree, warning = _integrated(call, structure, method, began, notes)
    except NoMachineCode as obstacle:
        return _joint(call, NUTS(), structure, f"importance sampling would not do, and {obstacle}.")
    if warning:
        warnings.warn(warning, stacklevel=2)
    return tree


def _read_somehow(model: pm.Model, effects: Effects, notes: list[str]) -> Structure:
    """The exact posterior is the same whichever variables are taken for effects."""
    try:
        return read(model, effects)
    except UnclearEffects as doubt:
        notes.append(
            f"The model leaves open which variables are effects, and effects={doubt.likeliest} was "
            "taken. That bears on log_likelihood and log_prior, and not on the posterior."
        )
        return read(model, doubt.likeliest)


def _clock() -> tuple[float, float]:
    """Seconds of compiling, and of all else."""
    return compile_seconds(), perf_counter() - compile_seconds()


def _mode(integral: Integral, is_proper: bool) -> Approximation:
    mode = approximate(integral)
    if not is_proper:
        require_decay(mode.integral, mode)
    return mode


def _integrated(
    call: _Call,
    structure: Structure,
    method: Method | None,
    began: tuple[float, float],
    notes: list[str],
) -> tuple[xr.DataTree, str]:
    """The tree, and what to warn of."""
    chosen: Integrator = resolve(method, structure, "posterior")
    pointwise = Pointwise(structure, call.log_likelihood, call.progressbar)
    trees.check_size(
        structure, max(math.prod(call.shape), FEWEST), call.keep_effects, pointwise.width
    )
    is_proper = not improper(call.model, call.effects)
    keep = Keep(
        call.keep_effects or pointwise.unit in ("rows", "groups"), pointwise.unit == "clusters"
    )
    request = Request(*call.shape, keep, call.rng, call.progressbar, is_proper)
    found = parts = target = None
    if method is None or method in (AGHQ(), Collapsed()):
        mode = _mode(guide(structure), is_proper)
        engine = Exact(parts := Parts(structure, mode.mean), mode, request)
        # Quadrature can follow a cluster's effects to modes that random points would miss.
        if engine.likelihood.choices or not has_exact(structure):
            found = engine.draw()
    if found is None:
        mode = _mode(chosen.bind(structure), is_proper)
        found = draw_named(
            target := MethodTarget(mode.integral, call.rng, call.progressbar), mode, request
        )
    tree = trees.build(structure, found, call.shape, call.keep_effects, call.rng)
    trees.add_likelihood(tree, pointwise, found, call.rng, parts)
    drawn = _clock()
    error = bias.measure(chosen, target, mode, found) if target else bias.Bias(0.0, ())
    messages, ended = found.messages + error.messages, _clock()
    compiling = found.attrs.get("compile_seconds", 0.0)
    attrs: dict[str, Any] = found.attrs | {
        "method": repr(chosen),
        "messages": "\n".join([*messages, *notes, *found.notes, *pointwise.notes]),
        "sound": int(not messages),
        "draws_are_sound": int(not found.messages),
        "compile_seconds": float(ended[0] - began[0] + compiling),
        "run_seconds": float(drawn[1] - began[1] - compiling),
        "check_seconds": float(ended[1] - drawn[1]),
    }
    if is_proper:
        attrs["log_evidence"] = found.log_evidence - log_prior_mass(call.model)
        attrs["log_evidence_mcse"] = found.mcse
        attrs["log_evidence_error"], attrs["log_evidence_kind"] = error.error, chosen.kind
    tree.attrs["method"] = repr(chosen)
    tree["posterior"].attrs.update(attrs)
    return tree, "\n".join([*messages, *pointwise.notes])


def _readable(model: pm.Model, effects: Effects) -> Structure | None:
    try:
        return read(model, effects)
    except DataError:
        raise
    except Exception:  # The samplers run on PyMC's own density, so they need no reading of ours.
        return None


def _joint(call: _Call, method: Sampler, structure: Structure | None, why: str = "") -> xr.DataTree:
    """``why`` is the reason for a sampler that the user did not name."""
    from pgmm.inference import sampled  # which loads nutpie and ArviZ

    model, (chains, draws), size = call.model, call.shape, math.prod(call.shape)
    pointwise = structure and Pointwise(structure, call.log_likelihood, call.progressbar)
    if structure and pointwise:
        trees.check_size(structure, size, True, pointwise.width, optional=False)
    dropped = [] if call.keep_effects else trees.with_effects(model, call.effects)
    options: dict[str, Any] = {"random_seed": call.rng, "progressbar": call.progressbar}
    options |= {"effects": call.effects, "draws": draws, "chains": chains}
    if why and sampled.has_discrete(model):
        tree, name = sampled.by_pymc(model, **options), "PyMC's own choice of samplers"
    else:
        tree, name = sampled.posterior(model, method, **options), repr(method)
    drawn = tree["posterior"].to_dataset()
    if structure and pointwise:
        thetas, none = encode_draws(structure, drawn), np.zeros((size, 0))
        tree["log_prior"] = log_prior(structure, thetas)
        trees.add_likelihood(
            tree, pointwise, Draws(thetas.reshape(size, thetas.shape[2]), none, none), call.rng
        )
    elif call.log_likelihood is not False and (
        rows := given_effects(model, drawn, call.log_likelihood)
    ):
        tree["log_likelihood"] = rows
    tree["posterior"] = drawn.drop_vars(dropped, errors="ignore")
    attrs = tree["posterior"].attrs
    attrs["plan"] = f"{name} on PyMC's own density" + (f", because {why}" if why else ".")
    notes = [attrs["messages"], attrs["plan"] * bool(why), *(pointwise.notes if pointwise else ())]
    attrs["messages"] = "\n".join(filter(None, notes))
    attrs.setdefault("sampler", type(method).__name__.lower())
    attrs.setdefault("pareto_k", np.nan)
    return tree


def log_evidence(
    model: Model,
    method: Method | None = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    effects: Effects = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Estimate:
    """log p(y), with the parameters and the effects integrated out under the model's priors.

    Importance sampling gives it as its mean weight, NUTS by bridge sampling, and ``ADVI()`` as its
    ELBO. The prior of an ``ordered`` variable is its distribution given that order. The arguments
    are those of `posterior`.

    Raises
    ------
    ValueError
        If the prior is not known to integrate to one: with ``pm.Flat`` and its like, a Potential on
        the parameters, or a transform that cuts off an unknown share of a distribution.

    Examples
    --------
    >>> import pgmm
    >>> round(pgmm.log_evidence(pgmm.models.cbpp(), random_seed=1, progressbar=False).value, 1)
    -105.0
    """
    model = as_pymc(model)
    if isinstance(method, Method):
        method.require("log_evidence")
    require_proper(model, effects)
    attrs = posterior(
        model,
        method,
        draws=draws,
        chains=chains,
        effects=effects,
        keep_effects=isinstance(method, Sampler),  # which draws them anyway
        log_likelihood=False,
        random_seed=random_seed,
        progressbar=progressbar,
    )["posterior"].attrs
    return Estimate(
        value=attrs["log_evidence"],
        error=attrs["log_evidence_error"],
        mcse=attrs["log_evidence_mcse"],
        kind=attrs["log_evidence_kind"],
        method=attrs["method"],
        messages=tuple(attrs["messages"].splitlines()),
    )
