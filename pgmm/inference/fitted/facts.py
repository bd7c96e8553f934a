"""Gather what a fit says of its parameters, its data and its model."""

from __future__ import annotations

from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from pgmm.inference.fitted.link import find_link
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.maximum.verdict import Estimands
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.choice import applies
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.results.facts import Facts
from pgmm.structure.arrays import evaluate
from pgmm.structure.checks import observed
from pgmm.structure.errors import StructureError
from pgmm.structure.roles import distribution
from pgmm.structure.structure import Structure
from pgmm.structure.trace import Tracer

MAX_DERIVED = 100  # elements of a Deterministic that is listed; more is a value for each row
# Inverse links, each with the variance of the latent error that it implies.
_LATENT = (
    (expit, np.pi**2 / 3),
    (ndtr, 1.0),
    (lambda eta: -np.expm1(-np.exp(eta)), np.pi**2 / 6),
)


def gather(solution: Solution) -> Facts:
    structure = solution.structure
    formula = structure.formula
    spread = _spread_coordinates(structure)
    table = elements(structure, spread)
    table.insert(1, "estimate", solution.verdict.values[table["position"]])
    table.insert(2, "se", solution.se[table["position"]])
    jacobian = solution.verdict.jacobian[table["position"]]
    robust, (rows, response) = _sandwich(solution), _response(structure)
    if formula:
        heading = {"Formula": formula.text, "Family": f"{formula.family} ({formula.link} link)"}
    else:
        pairs = zip(structure.roles.likelihood, response["families"], strict=True)
        heading = {"Likelihood": ", ".join(f"{x.name} ({family})" for x, family in pairs)}
    lost = sum(limit.kind in ("aliased", "ridge") for limit in solution.limits)
    width = max(len(term.effects) for term in structure.terms if term.role == "likelihood")
    notes = formula.notes if formula else ()
    if "log_marginal" in solution.method.refuses and not applies(AGHQ(), structure):
        notes += ("No quadrature applies, so the log likelihood is Laplace's approximation.",)
    return Facts(
        table=table,
        covariance=jacobian @ solution.covariance @ jacobian.T,
        robust=None if robust is None else jacobian @ robust @ jacobian.T,
        heading=heading,
        notes=notes,
        rows=rows,
        parameters=structure.parameters.size - lost,
        groups=_group_sizes(structure),
        icc=_icc(solution),
        effects=tuple(structure.effects.shapes),
        response=response,
        extent={"effects": width, "bounded": int((~structure.is_untransformed & ~spread).sum())},
    )


def _spread_coordinates(structure: Structure) -> np.ndarray:
    """Which of PyMC's unconstrained values shape the distribution of the effects."""
    raw = structure.inputs.basis @ structure.generic_theta
    raws = np.vstack([raw, raw + np.diag(0.1 + 0.1 * np.abs(raw))])
    effects, found = _scattered(structure), np.zeros(len(raw), bool)
    priors = [term for term in structure.terms if term.role == "prior"]
    inverse = np.linalg.inv(structure.inputs.basis)

    def shape(raw: np.ndarray) -> np.ndarray:
        inputs = structure.inputs(inverse @ raw)
        scaled = [
            evaluate(x, raw, effects) - evaluate(x, raw, structure.effects_start)
            for x in structure.user_effects.values()
        ]
        return np.concatenate([*scaled, *(t.log_density(inputs, effects) for t in priors)], None)

    here = shape(raws[0])
    for j, moved in enumerate(raws[1:]):
        found[j] = not np.allclose(shape(moved), here, rtol=1e-6, atol=1e-7 * np.abs(here).max())
    return found


def _scattered(structure: Structure) -> np.ndarray:
    return structure.effects_start + 0.3 * np.sin(1 + np.arange(structure.effects.size))


def elements(structure: Structure, spread: np.ndarray | None = None) -> pd.DataFrame:
    """The estimates one by one, without constants and the mirror images in symmetric matrices."""
    natural = Estimands(structure)
    spread = _spread_coordinates(structure) if spread is None else spread
    raw, rng = structure.inputs.basis @ structure.generic_theta, np.random.default_rng(0)
    steps = np.vstack([0 * raw, np.diag(0.1 + 0.1 * np.abs(raw))])
    # Each coordinate is zero, moderate or far out, which finds the ends of a range.
    sizes = rng.choice([0, 0, 1, -1, 40, -40, 1e9, -1e9], (500, len(raw)))
    extremes = sizes * rng.uniform(1, 2, sizes.shape)  # ties give round values inside it
    rows = {}
    for name, x in structure.estimands.items():
        is_factor = structure.formula and name.startswith("chol_")  # its correlations are listed
        if is_factor or (x.size > MAX_DERIVED and name not in structure.parameters.shapes):
            continue
        near, far = evaluate(x, raw + steps), evaluate(x, extremes).reshape(len(extremes), -1)
        kept = np.ones(x.shape, bool)
        if x.ndim == 2 and x.shape[0] == x.shape[1] and np.allclose(near, near.swapaxes(1, 2)):
            kept = np.triu(kept)
        near = near.reshape(len(steps), -1)
        moves = ~np.isclose(near[1:], near[0], rtol=1e-10, atol=0)
        for i in np.flatnonzero(kept.ravel() & moves.any(axis=0)):
            at, own = natural.vector.slices[name].start + i, moves[:, i]
            ends = _end(np.nanmin(far[:, i]), -1), _end(np.nanmax(far[:, i]), 1)
            role = (
                "fixed"
                if structure.is_untransformed[own].all() and np.isinf(ends).all()
                else "other"
            )
            role = "random" if spread[own].any() else role
            rows[natural.name(at)] = role, *ends, at
    columns = ["role", "floor", "ceiling", "position"]
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="parameter"), columns)


def _end(extreme: float, side: int) -> float:
    """The end of a range, from the most extreme value seen. One that is not round is no end."""
    is_round = abs(extreme) < 1e6 and abs(extreme - round(extreme, 3)) < 1e-7
    return round(extreme, 3) + 0.0 if is_round else side * np.inf


def _sandwich(solution: Solution) -> np.ndarray | None:
    """The covariance of ``theta`` from the scatter of the clusters' scores, times m / (m - 1)."""
    usable = np.isfinite(solution.optimum.value) and "log_marginal" not in solution.method.refuses
    if not usable or solution.structure.clusters.count < 2:
        return None
    scores = solution.integral.scores(solution.theta)
    count = (np.abs(scores) > 1e-10).any(axis=1).sum()
    influence = scores @ solution.covariance
    return influence.T @ influence * count / (count - 1) if count > 1 else None


def _digest(*arrays: Any) -> str:
    hashed = (pd.util.hash_array(np.ravel(x)).tobytes() for x in arrays)
    return sha256(b"".join(hashed)).hexdigest()


def _response(structure: Structure) -> tuple[float, dict[str, Any]]:
    """The number of rows, and what tells whether another fit is to the same ones."""
    model, tracer = structure.model, Tracer(structure.data)
    rows, families, discrete, arrays, index = 0.0, [], [], list[np.ndarray](), None
    formula, known = structure.formula, True
    for target in structure.roles.likelihood:
        rv, weights = target, np.ones(())
        if formula:
            rv, y = formula.response, tracer(model[formula.containers["observed"]])
            index = _digest(pd.util.hash_pandas_object(formula.index).to_numpy())
            if "weights" in formula.containers:
                weights = tracer(model[formula.containers["weights"]])
        elif target in model.observed_RVs:
            y = observed(structure, target)
        else:
            terms = [
                t for t in structure.terms if (t.source, t.role) == (target.name, "likelihood")
            ]
            rows, known = rows + sum(term.size for term in terms), False
            families.append("Potential")
            continue
        family, arguments = distribution(rv)
        trials = np.ones(())
        if family == "binomial":
            trials = tracer(structure.graphs.over_values(arguments[:1])[0])
        parts = [np.broadcast_to(x, y.shape).astype(float) + 0.0 for x in (y, trials, weights)]
        rows, arrays = rows + parts[2].sum(), arrays + parts
        families.append(family or type(rv.owner.op).__name__)
        discrete.append(np.dtype(rv.type.dtype).kind != "f")
    values = _digest(*arrays) if known else None
    return float(rows), {
        "values": values,
        "index": index,
        "families": families,
        "discrete": discrete,
    }


def _group_sizes(structure: Structure) -> dict[str, tuple[int, int, int]]:
    """For each effect: its levels, and the fewest and the most rows in one that has any."""
    sizes = {}
    for shown, (name, at) in zip(
        structure.user_effects, structure.effects.slices.items(), strict=True
    ):
        shape = structure.effects.shapes[name] or (1,)
        axis = structure.level_axis(name)
        counts = np.zeros(shape[axis], int)
        for term in (term for term in structure.terms if term.role == "likelihood"):
            for own in [e for e in term.effects if at.start <= e[0] < at.stop][:1]:
                levels = np.unravel_index(own - at.start, shape)[axis]
                counts += np.bincount(levels, minlength=len(counts))
        fewest = counts[counts > 0].min(initial=counts.max())
        sizes[shown] = len(counts), int(fewest), int(counts.max())
    return sizes


def identity(structure: Structure) -> dict[str, Any]:
    """What differs between two models, or two data sets, that have different likelihoods."""
    shapes = structure.parameters.shapes | structure.effects.shapes
    labels = [
        structure.labels.coords(dim, length).astype(object)
        for name, shape in shapes.items()
        for dim, length in zip(structure.labels.dims(name, shape), shape, strict=True)
    ]
    texts = np.array([repr(shapes), *(str(x) for each in labels for x in each)], object)
    inputs, effects = structure.inputs(structure.generic_theta), _scattered(structure)
    rows = np.concatenate([term.log_density(inputs, effects) for term in structure.terms])
    # No row may drown the others, as one far from this point would.
    return {"digest": _digest(texts), "density": float(np.arcsinh(np.nan_to_num(rows)).sum())}


def _only(at: slice, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The covariance of standard effects if all outside ``at`` are held."""
    return (a == b) & (a >= at.start) & (a < at.stop)


def _icc(solution: Solution) -> dict[str, float]:
    """Each random intercept's share of the variance of a Gaussian or a latent response."""
    structure, theta = solution.structure, solution.theta
    is_normal = all(distribution(rv)[0] == "normal" for rv in structure.roles.effects)
    if not is_normal or not solution.is_sound:
        return {}
    try:
        link = find_link(structure)
    except StructureError:
        return {}
    if link.predictor is None or link.family not in (
        "normal",
        "bernoulli",
        "binomial",
        "categorical",
    ):
        return {}
    x, variances = structure.tracer()(link.predictor), {}
    eta = np.broadcast_to(np.linspace(-2, 2, x.size).reshape(x.shape), x.shape)
    mean = link.inverse(structure, structure.data, theta, eta)
    if mean.shape[: eta.ndim] != eta.shape:
        return {}
    if link.family == "normal":
        rv = structure.model[link.name]
        rv = structure.formula.response if structure.formula else rv
        sd = structure.trace(distribution(rv)[1][1])
        sd = structure.evaluate(sd, theta, _scattered(structure))
        errors = [sd.flat[0] ** 2] * int(np.allclose(mean, eta) and not np.ptp(sd))
    elif link.family == "categorical":  # the lowest level has the probability F(cutpoint - eta)
        shift = np.log(mean[..., 0] / (1 - mean[..., 0])) + eta
        errors = [np.pi**2 / 3] * int(np.ptp(shift) < 1e-6)
    else:
        errors = [variance for inverse, variance in _LATENT if np.allclose(mean, inverse(eta))]
    for shown, at in zip(structure.user_effects, structure.effects.slices.values(), strict=True):
        alone = ConditionalDistribution(0 * structure.effects_start, partial(_only, at))
        each = alone.moments(structure, x, theta)[1]
        if not errors or np.ptp(each) > 1e-9 * each.max():
            return {}
        variances[shown] = each.max()
    total = sum(variances.values()) + errors[0]
    return {name: round(float(variance / total), 9) for name, variance in variances.items()}
