"""The PyMC variables of a formula."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

import pgmm.precision  # whose distribution imports Numba on first use
from pgmm.compat import set_coords
from pgmm.structure.pymc.copies import copy_into, snapshot
from pgmm.structure.pymc.distributions import Hurdle, Weighted
from pgmm.structure.pymc.templates import kept
from pgmm.structure.responses.means import mean_of

from ..families import priors as defaults
from ..families.family import (
    FAMILIES,
    LINKS,
    Parameter,
    categorical_probabilities,
    half_t,
    ordinal_probabilities,
)
from ..formula import covariances
from ..formula.covariances import COVARIANCES
from .contents import Contents, Group, Outline, Penalised, tagged

NEGATIVE, ABOVE_ONE = -1e-9, 1 + 1e-9

type Declared = tuple[FormulaModel, list[TensorVariable]]


class FormulaModel(pm.Model):
    """A ``pm.Model`` whose copies keep its attribute ``formula``."""

    formula: Any

    def copy(self) -> pm.Model:
        return snapshot(self, FormulaModel)


def declare(contents: Contents, priors: Mapping[str, TensorVariable]) -> Declared:
    """The model; and its linear predictor, its mean and its response's unweighted distribution.

    PyMC takes longer to declare a small model than pgmm takes to fit it. So one with the default
    priors is a copy of a blank one with the same outline.
    """
    if priors or contents.holds_data:
        return _Declaration(contents.outline, contents.coords, contents.values, priors).declared
    blank, parts = kept(contents.outline, partial(_blank, contents.outline))
    model = FormulaModel(model=None)
    values: dict[Any, Any] = {blank[name]: x for name, x in contents.values.items()}
    values |= {blank.dim_lengths[dim]: len(labels) for dim, labels in contents.coords.items()}
    for x in graph_inputs([*blank.basic_RVs, *parts]):
        if isinstance(x.type, RandomType):
            values[x] = np.random.default_rng()
    copies = copy_into(model, blank, blank.named_vars, values, parts)
    set_coords(model, contents.coords, {})
    return model, [copies[x] for x in parts]


def _blank(outline: Outline) -> Declared:
    pairs = zip(outline.containers, outline.types, strict=True)
    values = {name: np.ones((2,) * ndim, dtype) for (_, name), (dtype, ndim) in pairs}
    return _Declaration(outline, {name: (0, 1) for _, name in outline.dims}, values, {}).declared


class _Declaration:
    def __init__(
        self,
        outline: Outline,
        coords: Mapping[str, tuple],
        values: Mapping[str, np.ndarray],
        priors: Mapping[str, Any],
    ) -> None:
        self.outline, self.priors, self.dims = outline, priors, dict(outline.dims)
        self.family = FAMILIES[outline.family]
        self.parameters: list[str] = []
        with defaults.in_double(), FormulaModel(coords=coords, model=None) as self.model:
            self.data = {role: self.hold(name, values[name]) for role, name in outline.containers}
            eta = self.predictor("mean")
            self.declared = self.model, [eta, *self.likelihood(eta)]
        if unknown := [name for name in priors if name not in self.parameters]:
            raise ValueError(
                f"priors names {unknown[0]!r}, but the parameters are {', '.join(self.parameters)}."
            )

    def hold(self, name: str, values: np.ndarray) -> Any:
        """``pm.Data``, without its two copies and its cast of counts to 32 bits."""
        container = pytensor.shared(values, name, borrow=True)
        self.model.register_data_var(container)
        return container

    def own(
        self, name: str, *dims: str | None, outside: tuple[float, ...] = (), **options: Any
    ) -> Any:
        """The parameter with the user's prior, or None if there is none."""
        self.parameters.append(name)
        if name not in self.priors:
            return None
        names = tuple(filter(None, dims))
        shape = tuple(len(self.model.coords[dim] or ()) for dim in names)
        prior = defaults.adopt(name, self.priors[name], shape, outside)
        return self.model.register_rv(prior, name, dims=names or None, **options)

    def spread(self, name: str, dim: str | None = None) -> TensorVariable:
        if (sd := self.own(name, dim, outside=(NEGATIVE,))) is not None:
            return sd
        return half_t(name, self.data[f"{name}_scale"], dim)

    def predictor(self, part: str) -> TensorVariable:
        """(row,), or for a categorical response (row, level)."""
        summands = [self.fixed(part)] if tagged("X", part) in self.data else []
        if (offset := self.data.get(tagged("offset", part))) is not None:
            summands.append(offset[:, None] if "level" in self.dims else offset)
        summands += (self.effects(group) for group in self.outline.groups if group.part == part)
        summands += (self.penalised(term) for term in self.outline.penalised if term.part == part)
        if not summands:  # an ordinal response with only its cutpoints
            return pt.zeros(self.data["observed"].shape)
        return sum(summands[1:], summands[0])

    def fixed(self, part: str) -> TensorVariable:
        """``X @ beta``. Of a sparse matrix, ``X`` holds only each row's entries."""
        matrix, beta = self.data[tagged("X", part)], self.beta(part).T
        if (columns := self.data.get(tagged("X_columns", part))) is None:
            return pt.dot(matrix, beta)
        return (pt.shape_padright(matrix, beta.ndim - 1) * beta[columns]).sum(1)

    def beta(self, part: str) -> TensorVariable:
        name, dims = tagged("beta", part), (self.dims.get("level"), tagged("term", part))
        if (beta := self.own(name, *dims)) is not None:
            return beta
        mean, root = self.data[f"{name}_mean"], self.data[f"{name}_root"]
        return defaults.WhitenedNormal(name, mean, root, dims=tuple(filter(None, dims)))

    def effects(self, group: Group) -> TensorVariable:
        """What a block of effects adds to its predictor."""
        summand = self.times_slopes(group, self.block(group)[self.data[group.index]])
        if (is_own := self.data.get(f"is_in_{group.name}")) is None:
            return summand
        rows = is_own.nonzero()  # a product with zero would still tie the other rows to a cluster
        return pt.zeros_like(summand)[rows].set(summand[rows])

    def times_slopes(self, group: Group, u: TensorVariable) -> TensorVariable:
        slopes = self.data.get(f"Z_{group.suffix}")
        if "level" in self.dims:
            u = u.reshape((u.shape[0], self.outline.copies, -1))
            return (u if slopes is None else u * slopes.reshape((u.shape[0], 1, -1))).sum(-1)
        if slopes is None:
            return u
        return u * slopes if group.size == 1 else (u * slopes).sum(-1)

    def penalised(self, term: Penalised) -> TensorVariable:
        """What a penalised term adds to its predictor."""
        copies = [_Scope(self, term, name).summand() for name in term.copies]
        return pt.stack(copies, axis=1) if "level" in self.dims else copies[0]

    def block(self, group: Group) -> TensorVariable:
        suffix, covariance = group.suffix, COVARIANCES[group.covariance]
        levels, effect = self.dims[f"levels of {group.name}"], self.dims.get(f"effect_{suffix}")
        sd = self.spread(f"sd_{suffix}", None if covariance.has_one_sd else effect)
        name, dims = f"u_{suffix}", tuple(filter(None, (levels, effect)))
        if effect is None or covariance.correlations == "none":
            if group.precision is None:
                return pm.Normal(name, 0, sd, dims=dims)
            sd = sd if effect is None else sd * np.ones(group.size)
            return pgmm.precision.StructuredNormal(name, group.precision, sd=sd, dims=dims)
        if covariance.has_times:
            factor = self.along_times(group)
        elif covariance.correlations == "exchangeable":
            factor = self.exchangeable(group)
        else:
            factor = self.correlation(group, effect)
        chol = sd[..., None] * factor
        if group.precision is None:
            return pm.MvNormal(name, np.zeros(group.size), chol=chol, dims=dims)
        return pgmm.precision.StructuredNormal(name, group.precision, chol=chol, dims=dims)

    def exchangeable(self, group: Group) -> TensorVariable:
        """This and the next two give the Cholesky factor of the correlation matrix."""
        name, lowest = f"corr_{group.suffix}", -1 / (group.size - 1)
        corr = self.own(name, outside=(lowest + NEGATIVE, ABOVE_ONE))
        corr = pm.Uniform(name, lowest, 1) if corr is None else corr
        return covariances.exchangeable_factor(corr, group.size)

    def along_times(self, group: Group) -> TensorVariable:
        """A categorical response has a series for each of its predictors."""
        name, size, outside = f"corr_{group.suffix}", len(group.steps), (-ABOVE_ONE, ABOVE_ONE)
        if lag := self.dims.get(f"lag_{group.suffix}"):
            if (partial := self.own(f"partial_{name}", lag, outside=outside)) is None:
                partial = pm.Uniform(f"partial_{name}", -1, 1, dims=lag)
            factor = covariances.toeplitz_factor(partial, size)
            pm.Deterministic(name, factor[1:, 0], dims=lag)
        else:
            if (corr := self.own(name, outside=outside)) is None:
                corr = defaults.step_correlation(name, group.typical_gap)
            factor = covariances.autoregressive_factor(corr, group.steps)
        return covariances.independent_copies(factor, size, self.outline.copies)

    def correlation(self, group: Group, effect: str) -> TensorVariable:
        """With free correlations, the factor is what pm.LKJCorr draws."""
        name, size = f"corr_{group.suffix}", group.size
        dims = (effect, self.dims[f"other_effect_{group.suffix}"])
        self.parameters.append(name)
        if name in self.priors:
            prior = defaults.adopt(name, self.priors[name], (size, size))
            if not isinstance(prior.owner.op, pm.LKJCorr):
                raise ValueError(f"The prior of {name!r} must be pm.LKJCorr.dist({size}, eta).")
        else:
            prior = pm.LKJCorr.dist(n=size, eta=1.0)
        chol = self.model.register_rv(prior, f"chol_{group.suffix}", dims=dims)
        pm.Deterministic(name, chol @ chol.T, dims=dims)
        return chol

    def parameter(self, parameter: Parameter) -> TensorVariable:
        """One of the family's own, in each row."""
        if "variances" in self.data:
            value = pt.sqrt(self.data["variances"])
        elif "sigma_floor" in self.data:
            value = self.data["sigma_floor"]
        elif "dispersion" in self.outline.parts and parameter is self.family.parameters[0]:
            value = pt.exp(self.predictor("dispersion"))
        else:
            name, (low, high) = parameter.name, parameter.bounds
            outside = (low + NEGATIVE, high * ABOVE_ONE) if high < np.inf else (low + NEGATIVE,)
            if (value := self.own(name, outside=outside)) is None:
                value = parameter.prior(name, self.data[f"{name}_scale"])
        if "precision" in self.data and parameter.precision_power:
            return value * self.data["precision"] ** parameter.precision_power
        return value

    def cutpoints(self) -> TensorVariable:
        dim, start = self.dims["cutpoint"], self.data["cutpoints_start"]
        transform = defaults.ordered if self.family.is_ordinal else defaults.each_alone
        cutpoints = self.own("cutpoints", dim, default_transform=transform)
        if cutpoints is None:
            if "X_mean" in self.data:
                start = start + (self.data["X_mean"] * self.model["beta"]).sum()
            width = defaults.WIDTH * LINKS[self.outline.link].latent_sd
            return defaults.SortedNormal(
                "cutpoints", start, width, dims=dim, default_transform=transform
            )
        if all(all(p.broadcastable) for p in cutpoints.owner.op.dist_params(cutpoints.owner)):
            # Equal priors would start at equal values, which are in no order.
            self.model.set_initval(cutpoints, start.get_value())
        return cutpoints

    def location(self, eta: TensorVariable) -> list[TensorVariable]:
        """The first arguments of the family's distribution, which the predictor sets."""
        if self.family.is_ordinal:
            return [ordinal_probabilities(self.outline.link, eta, self.cutpoints())]
        if self.family.has_cutpoints:
            return [eta, self.cutpoints()]
        if self.family.has_predictor_for_each_level:
            return [categorical_probabilities(eta)]
        return [LINKS[self.outline.link].inverse(eta)]

    def likelihood(self, eta: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Declare the response, and return its mean and its unweighted distribution."""
        outline, observed, location = self.outline, self.data["observed"], self.location(eta)
        trials = [self.data["trials"]] if self.family.has_trials else []
        parameters = list(map(self.parameter, self.family.parameters))
        response = self.family.distribution(*location, *trials, *parameters)
        if "limit" in self.data:
            response = partial(
                pm.Censored, dist=_unnamed(response), lower=None, upper=self.data["limit"]
            )
        if "zero" in outline.parts:
            zero = pm.math.sigmoid(self.predictor("zero"))
            if self.family.zeros == "hurdle":
                response = partial(Hurdle, wrapped=_unnamed(response), parameter=zero)
            else:
                components = [pm.DiracDelta.dist(0), _unnamed(response)]
                response = partial(
                    pm.Mixture, w=pt.stack([zero, 1 - zero], -1), comp_dists=components
                )
        rv = _unnamed(response)
        if "weights" in self.data:
            response = partial(Weighted, wrapped=_unnamed(response), parameter=self.data["weights"])
        response(outline.response, observed=observed)
        found = mean_of(rv)
        assert found is not None
        return found.mean, rv


@dataclass(frozen=True)
class _Scope:
    """One copy of a penalised term. It is the `Scope` in which the penalty declares its effects."""

    declaration: _Declaration
    term: Penalised
    copy: str

    @property
    def name(self) -> str:
        return f"u_{self.copy}"

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(filter(None, (self._dim("level"), self._dim("column"))))

    def constant(self, key: str) -> TensorVariable:
        return self.declaration.data[f"{key}_{self.term.suffix}"]

    def sd(self) -> TensorVariable:
        return self.declaration.spread(f"sd_{self.copy}", self._dim("penalty"))

    def parameter(
        self, key: str, default: Callable[[str], TensorVariable], outside: tuple[float, ...] = ()
    ) -> TensorVariable:
        own = self.declaration.own(name := f"{key}_{self.copy}", outside=outside)
        return default(name) if own is None else own

    def summand(self) -> TensorVariable:
        data, suffix = self.declaration.data, self.term.suffix
        index, matrix, free = (data.get(f"{x}_{suffix}") for x in ("term_index", "Z", "X"))
        unpenalised = None if free is None else pt.dot(free, self._coefficients())
        u = self.term.penalty(self)
        if index is None:
            penalised = pt.dot(matrix, u)
        else:
            penalised = u[index] if matrix is None else u[index] * matrix
            penalised = penalised.sum(-1) if penalised.ndim > 1 else penalised
        return penalised if unpenalised is None else unpenalised + penalised

    def _coefficients(self) -> TensorVariable:
        name, dim = f"beta_{self.copy}", self._dim("term")
        if (own := self.declaration.own(name, dim)) is not None:
            return own
        return pm.Normal(name, 0, self.declaration.data[f"beta_{self.term.suffix}_scale"], dims=dim)

    def _dim(self, role: str) -> str | None:
        return self.declaration.dims.get(f"{role}_{self.term.suffix}")


def _unnamed(distribution: Any) -> TensorVariable:
    """A distribution with its arguments, as a part of another and not a variable of the model."""
    return distribution.func.dist(**distribution.keywords)
