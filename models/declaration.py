"""The PyMC variables of a formula."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType
from scipy import special

from pgmm.structure.copies import copy_into

from . import priors as defaults
from .contents import Contents, Group, Outline, unique
from .families import PARAMETER, distribution

NEGATIVE, ABOVE_ONE = -1e-9, 1 + 1e-9

type Declared = tuple[pm.Model, list[TensorVariable]]


def declare(contents: Contents, priors: Mapping[str, TensorVariable]) -> Declared:
    """The model; and its linear predictor, its mean and its response's unweighted distribution.

    PyMC takes longer to declare a small model than pgmm takes to fit it. So one with the default
    priors is a copy of a blank one with the same outline.
    """
    if priors:
        return _Declaration(contents.outline, contents.coords, contents.values, priors).declared
    (blank, parts), model = _blank(contents.outline), pm.Model(model=None)
    values: dict[Any, Any] = {blank[name]: x for name, x in contents.values.items()}
    values |= {blank.dim_lengths[dim]: len(labels) for dim, labels in contents.coords.items()}
    for x in graph_inputs([*blank.basic_RVs, *parts]):
        if isinstance(x.type, RandomType):
            values[x] = np.random.default_rng()
    copies = copy_into(model, blank, blank.named_vars, values, parts)
    model._coords |= contents.coords
    return model, [copies[x] for x in parts]


@lru_cache(maxsize=64)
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
        self.parameters: list[str] = []
        with pm.Model(coords=coords, model=None) as self.model:
            self.data = {role: self.hold(name, values[name]) for role, name in outline.containers}
            eta = self.predictor()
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
        self, name: str, dim: str | None = None, outside: tuple[float, ...] = (), **options: Any
    ) -> Any:
        """The parameter with the user's prior, or None if there is none."""
        self.parameters.append(name)
        if name not in self.priors:
            return None
        shape = (len(self.model.coords[dim] or ()),) if dim else ()
        prior = defaults.adopt(name, self.priors[name], shape, outside)
        return self.model.register_rv(prior, name, dims=dim and (dim,), **options)

    def spread(self, name: str, dim: str | None = None) -> TensorVariable:
        if (sd := self.own(name, dim, (NEGATIVE,))) is not None:
            return sd
        return pm.HalfStudentT(name, nu=3, sigma=self.data[f"{name}_scale"], dims=dim)

    def predictor(self) -> TensorVariable:
        parts = [pt.dot(self.data["X"], self.beta())] if "X" in self.data else []
        if "offset" in self.data:
            parts.append(self.data["offset"])
        parts += map(self.effects, self.outline.groups)
        return sum(parts[1:], parts[0])

    def beta(self) -> TensorVariable:
        if (beta := self.own("beta", "term")) is not None:
            return beta
        mean, root = self.data["beta_mean"], self.data["beta_root"]
        return defaults.WhitenedNormal("beta", mean, root, dims="term")

    def effects(self, group: Group) -> TensorVariable:
        suffix, levels = group.suffix, self.dims[f"levels of {group.name}"]
        index, slopes = self.data[f"index_{group.name}"], self.data.get(f"Z_{suffix}")
        name, effect = f"u_{suffix}", self.dims.get(f"effect_{suffix}")
        sd = self.spread(f"sd_{suffix}", effect)
        if effect is None:
            u = pm.Normal(name, 0, sd, dims=levels)
            return u[index] if slopes is None else u[index] * slopes
        if group.correlated:
            chol = sd[:, None] * self.correlation(group, effect)
            u = pm.MvNormal(name, np.zeros(group.size), chol=chol, dims=(levels, effect))
        else:
            u = pm.Normal(name, 0, sd, dims=(levels, effect))
        return (u[index] * slopes).sum(-1)

    def correlation(self, group: Group, effect: str) -> TensorVariable:
        """The Cholesky factor of the correlation matrix, which is what pm.LKJCorr draws."""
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

    def parameter(self) -> TensorVariable | None:
        """The family's own parameter."""
        match PARAMETER.get(self.outline.family):
            case "sigma":
                return self.spread("sigma")
            case "cutpoints":
                return self.cutpoints()
            case "psi":
                psi = self.own("psi", outside=(NEGATIVE, ABOVE_ONE))
                return pm.Beta("psi", 1, 1) if psi is None else psi
            case "alpha":
                if (alpha := self.own("alpha", outside=(NEGATIVE,))) is not None:
                    return alpha
                return pm.HalfCauchy("alpha", self.data.get("alpha_scale", 2.0))
        return None

    def cutpoints(self) -> TensorVariable:
        dim, start = self.dims["cutpoint"], self.data["cutpoints_start"]
        cutpoints = self.own("cutpoints", dim, transform=pm.distributions.transforms.ordered)
        if cutpoints is None:
            if "X" in self.data:
                start = start + (self.data["X_mean"] * self.model["beta"]).sum()
            width = defaults.WIDTH * defaults.LATENT_SD[self.outline.link]
            return defaults.SortedNormal("cutpoints", start, width, dims=dim)
        if all(all(p.broadcastable) for p in cutpoints.owner.op.dist_params(cutpoints.owner)):
            # Equal priors start at equal values, and put only 1 / k! of their mass on one order.
            self.model.set_initval(cutpoints, start.get_value())
            name = unique("cutpoints_orders", {self.outline.response, *self.model.coords})
            pm.Potential(name, pt.as_tensor(special.gammaln(len(start.get_value()) + 1.0)))
        return cutpoints

    def likelihood(self, eta: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Declare the response, and return its mean and its unweighted distribution."""
        outline, observed = self.outline, self.data["observed"]
        kind, arguments, mean = distribution(
            outline.family, outline.link, eta, self.parameter(), self.data.get("trials")
        )
        if "weights" not in self.data:
            return mean, kind(outline.response, **arguments, observed=observed)
        response = kind.dist(**arguments)
        density = pm.logp(response, observed, warn_rvs=False)
        pm.Potential(outline.response, self.data["weights"] * density)
        return mean, response
