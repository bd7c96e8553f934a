"""Why methods differ at fixed parameters: the clusters' shapes, and what more nodes would buy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special, stats

from pgmm import quadrature
from pgmm.algebra.calculus import substitute
from pgmm.algebra.expression import symbol
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Integrator
from pgmm.integrators.choice import applies, default_method
from pgmm.integrators.classical import Quadrature, Windowed
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.ghq import GHQ
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.linked.offsets.cut import by_kinds
from pgmm.integrators.linked.pattern import split_pattern
from pgmm.kernel.rows.kernel import Kernel
from pgmm.results.progress import track
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term

SHOWN = 12  # clusters whose shapes are kept
POINTS = 121  # along each shape
_REACH = 5.0  # of the shape, in exact sds
_ACROSS = {1: 1, 2: 9, 3: 5, 4: 3}  # nodes along each other effect of a cluster, by their number
_DRAWS = 200  # of a Markov chain that are shown
NODE_COUNTS = (1, 3, 5, 7, 9, 13, 17, 25, 33, 49)
_MOST_NODES = 700  # in a product rule


@dataclass(frozen=True)
class View:
    """A method's distribution of the effects, with each cluster's log integral if it has one."""

    distribution: ConditionalDistribution
    values: ArrayLike | None

    @classmethod
    def of(cls, method: Any, structure: Structure, theta: np.ndarray) -> View:
        integral = method.at(structure, theta)
        values = integral.values(theta[None])[0] if method.has_likelihood else None
        return cls(integral.conditional(theta), values)

    @classmethod
    def of_draws(cls, effects: np.ndarray, values: ArrayLike | None, is_gaussian: bool) -> View:
        """From draws (chain, draw, effect). Some of a chain's stand as nodes of equal weight."""
        flat = effects.reshape(-1, effects.shape[-1])
        variance, few = flat.var(axis=0), flat[:: -(-len(flat) // _DRAWS)].copy()

        def nodes() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            return ((draw, np.full(len(draw), 1 / len(few))) for draw in few)

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return variance[a] * (a == b)

        return cls(
            ConditionalDistribution(flat.mean(axis=0), covariance, None if is_gaussian else nodes),
            values,
        )

    def by_cluster(self, count: int) -> np.ndarray:
        return np.full(count, np.nan) if self.values is None else np.asarray(self.values)[:count]


def has_shapes(structure: Structure) -> bool:
    """Whether each cluster is one small integral."""
    return applies(GHQ(1), structure)


def given_outer(structure: Structure, theta: np.ndarray) -> Structure | None:
    """The structure in which the rows see the outer effects at their conditional means.

    The inner clusters are then small integrals. None if there are no such clusters.
    """
    is_inner = structure.derived(split_pattern).inner.of >= 0
    if structure.fields is not None or not is_inner.any():
        return None
    means = default_method(structure).at(structure, theta).conditional(theta).mean

    def held(term: Term) -> Term:
        effects: list[np.ndarray] = []
        columns, names = list(term.columns), {}
        for j, index in enumerate(term.effects):
            if is_inner[index[0]] or (term.role == "prior" and len(term.effects) == 1):
                names[symbol("effect", j)] = symbol("effect", len(effects))
                effects.append(index)
            else:
                names[symbol("effect", j)] = symbol("column", len(columns))
                columns.append(means[index])
        parts: dict[str, Any] = {"effects": tuple(effects), "columns": tuple(columns)}
        return replace(
            term, density=substitute(term.density, names), outer=None, random=(), **parts
        )

    terms = tuple(held(part) for term in structure.terms for part in by_kinds(term, is_inner))
    has_prior = np.zeros(len(is_inner), bool)
    for term in (term for term in terms if term.role == "prior" and term.effects):
        has_prior[term.effects[0]] = True
    return replace(structure, terms=terms, blocks=()) if has_prior[~is_inner].all() else None


def shapes(structure: Structure, theta: np.ndarray, views: Mapping[str, View]) -> xr.Dataset:
    """The worst clusters' exact densities, under each method's Gaussian or nodes.

    A cluster with several effects is shown by the marginal density of its first. Clusters are
    ranked by the largest error of any method in their log marginal likelihood, and of clusters
    that are alike only one is kept.
    """
    clusters, truth = structure.clusters, View.of(AGHQ(), structure, theta)
    exact, exact_values = truth.distribution, truth.by_cluster(clusters.count)
    errors = np.array([view.by_cluster(clusters.count) - exact_values for view in views.values()])
    size = np.nan_to_num(np.abs(errors)).max(axis=0)
    if size.max() < 1e-4:  # All are exact, so the least Gaussian shapes are the ones to see.
        size = abs(View.of(Laplace(), structure, theta).by_cluster(clusters.count) - exact_values)
    members = np.full((clusters.count, clusters.dimension), -1)
    members[clusters.of, clusters.slot] = np.arange(len(clusters.of))
    keys = np.column_stack([-size.round(9), exact.mean[members[:, 0]].round(6)])
    worst = np.unique(keys, axis=0, return_index=True)[1][:SHOWN]
    first = members[worst, 0]

    sd = np.sqrt(exact.covariance(first, first))
    grid = exact.mean[first] + sd * np.linspace(-_REACH, _REACH, POINTS)[:, None]
    density = np.exp(_log_marginals(structure, theta, exact, members, worst) - exact_values[worst])
    scales = [
        _user_scale(structure, theta, exact.mean, members[c], grid[:, i])
        for i, c in enumerate(worst)
    ]
    x = np.array([values for _, values in scales])
    stretch = np.abs(np.gradient(x, axis=1) / np.gradient(grid.T, axis=1))
    gaussian, weights = np.full((2, len(views), *x.shape), np.nan)
    for i, distribution in enumerate(view.distribution for view in views.values()):
        if distribution.nodes is None:
            spread = np.sqrt(distribution.covariance(first, first))
            gaussian[i] = stats.norm.pdf(grid, distribution.mean[first], spread).T / stretch
        else:
            weights[i] = _node_weights(distribution, first, grid)
    return xr.Dataset(
        {
            "effect": ("rank", [name for name, _ in scales]),
            "x": (("rank", "point"), x),
            "exact": (("rank", "point"), density.T / stretch),
            "gaussian": (("method", "rank", "point"), gaussian),
            "weight": (("method", "rank", "point"), weights),
            "error": (("method", "rank"), errors[:, worst]),
        },
        {"method": list(views)},
    )


def _log_marginals(
    structure: Structure,
    theta: np.ndarray,
    exact: ConditionalDistribution,
    members: np.ndarray,
    worst: np.ndarray,
) -> np.ndarray:
    """log p(y, first effect) along the grid: (point, worst cluster).

    The other effects are integrated out by Gauss-Hermite in the frame of the exact moments.
    """
    kernel, inputs, own = (
        structure.derived(Kernel.of),
        structure.inputs(theta[None]),
        members[worst],
    )
    d, real = own.shape[1], own >= 0
    a, b = np.broadcast_arrays(own[:, :, None], own[:, None, :])
    covariance = exact.covariance(a.ravel(), b.ravel()).reshape(a.shape)
    # The kernel fills the empty places of a small cluster with standard normal effects.
    root = np.linalg.cholesky(np.where(real[:, :, None] & real[:, None, :], covariance, np.eye(d)))
    centre = np.where(real, exact.mean[own], 0)
    rule = quadrature.hermite(_ACROSS[d])
    log_weights = rule.log_weights - stats.norm.logpdf(rule.points)
    nodes = np.array(list(product(range(rule.nodes), repeat=d - 1)), int)
    points = np.zeros((len(nodes), kernel.packs.count, d))
    rows = []
    for step in np.linspace(-_REACH, _REACH, POINTS):
        z = np.column_stack([np.full(len(nodes), step), rule.points[nodes]])
        points[:, worst] = centre + np.einsum("cij,nj->nci", root, z)
        terms = kernel.density(inputs, points)[:, worst] + log_weights[nodes].sum(axis=1)[:, None]
        rows.append(special.logsumexp(terms, axis=0))
    return np.array(rows) + np.log(np.diagonal(root, axis1=1, axis2=2)[:, 1:]).sum(axis=1)


def _user_scale(
    structure: Structure, theta: np.ndarray, mean: np.ndarray, own: np.ndarray, grid: np.ndarray
) -> tuple[str, np.ndarray]:
    """The user's effect that a cluster's first coordinate alone sets, and its values on a grid."""
    first, others = own[0], own[1:][own[1:] >= 0]
    probes = np.tile(mean, (3, 1))
    probes[1, first] = grid[-1]
    probes[2, others] += 1
    for name, x in structure.user_effects.items():
        base, by_first, by_others = structure.evaluate(x, theta, probes).reshape(3, -1)
        for i in np.flatnonzero((by_first != base) & (by_others == base))[:1]:
            line = np.tile(mean, (len(grid), 1))
            line[:, first] = grid
            values = structure.evaluate(x, theta, line).reshape(len(grid), -1)[:, i]
            return structure.labels.element(name, x.shape, int(i)), values
    dim, labels = structure.cluster_labels
    return f"{dim} {labels[structure.clusters.of[first]]}, standardised", grid


def _node_weights(
    distribution: ConditionalDistribution, first: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """Each node's share of its cluster's integral, at the nearest point of the grid."""
    assert distribution.nodes is not None
    weights = np.zeros(grid.shape).T
    for effects, shares in distribution.nodes():
        place = np.rint((effects[first] - grid[0]) / (grid[1] - grid[0]))
        inside = np.flatnonzero((place >= 0) & (place < len(grid)))
        weights[inside, place[inside].astype(int)] += shares[first][inside]
    return weights


def node_errors(structure: Structure, theta: np.ndarray, progressbar: bool) -> xr.Dataset:
    """The unsigned error in ``log_marginal`` of each kind of rule, by its nodes along one axis."""
    exact = AGHQ(tol=1e-9 if structure.clusters.dimension == 1 else 1e-6).bind(structure)
    truth = exact.reference(theta)
    assert truth is not None
    errors: dict[str, dict[int, float]] = {}
    # The search for the classical rules' ranges costs more than any rule, so it is made once.
    reach = cache(lambda: Windowed(structure, quadrature.midpoint(1)).needed_reach(theta))
    for name, nodes, method in track(list(_rules(structure)), "Trying rules", progressbar):
        integral = (
            Windowed(structure, method.rule, reach())
            if isinstance(method, Quadrature)
            else method.at(structure, theta)
        )
        total = (integral.values(theta[None])[0] - truth.values).sum()
        errors.setdefault(name, {})[nodes] = abs(total)
    counts = sorted({nodes for row in errors.values() for nodes in row})
    table = [[row.get(nodes, np.nan) for nodes in counts] for row in errors.values()]
    floor = max(truth.error, 1e-14 * np.abs(truth.values).sum())
    return xr.Dataset(
        {"error": (("rule", "nodes"), table)},
        {"rule": list(errors), "nodes": counts},
        {"floor": floor},
    )


def _rules(structure: Structure) -> Iterator[tuple[str, int, Integrator]]:
    depth = structure.width
    for n in (n for n in NODE_COUNTS if n**depth <= _MOST_NODES):
        methods: dict[str, Integrator] = {"AGHQ": AGHQ(nodes=n), "GHQ": GHQ(n)}
        if n > 1:
            methods |= {
                "Gauss-Legendre": Quadrature(quadrature.legendre(n)),
                "midpoint": Quadrature(quadrature.midpoint(n)),
                "trapezoid": Quadrature(quadrature.trapezoid(n - 1)),
                "Simpson": Quadrature(quadrature.simpson(n - 1)),
            }
        yield from ((name, n, m) for name, m in methods.items() if applies(m, structure))
