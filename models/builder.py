"""Declare a formula as a plain PyMC model."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import special

from . import priors as defaults
from .design import Block, Design, Encoder, spell
from .families import PARAMETER, choose_link, distribution
from .syntax import parse

NEGATIVE, ABOVE_ONE = -1e-9, 1 + 1e-9


@dataclass(frozen=True, eq=False)
class Formula:
    """What `glmm` knows about its model, kept as ``model.formula``.

    Attributes
    ----------
    text, family, link : str
    notes : tuple of str
        Rows that were dropped, and which level is the success.
    index : pandas.Index
        The index of the rows that were kept.
    predictor, mean, response : TensorVariable
        The linear predictor; the mean (for a binomial the probability, and for an ordinal response
        the probability of each level); and the response's distribution without weights.
    levels : pandas.Index or None
        The levels that the codes 0, 1, ... of an ordinal or two-level response stand for.
    clusters : dict
        For each effect's name, the name of the data that hold each row's cluster.
    """

    text: str
    family: str
    link: str
    notes: tuple[str, ...]
    index: pd.Index = field(repr=False)
    predictor: TensorVariable = field(repr=False)
    mean: TensorVariable = field(repr=False)
    response: TensorVariable = field(repr=False)
    levels: pd.Index | None = field(repr=False)
    clusters: dict[str, str] = field(repr=False)
    _encoder: Encoder = field(repr=False)
    _names: dict[str, str] = field(repr=False)

    @property
    def containers(self) -> dict[str, str]:
        """The names of the ``pm.Data`` that have a value for each row, by role."""
        return dict(self._names)

    def encode(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        """The values of the model's ``pm.Data`` for new rows.

        A cluster that is absent or was not fitted gets the code -1, which the caller must handle:
        as an index it would pick the last cluster. An absent response is filled with ones.
        """
        arrays = _arrays(self._encoder.apply(pd.DataFrame(data)))
        return {self._names[role]: values for role, values in arrays.items()}


def glmm(
    formula: str,
    data: pd.DataFrame,
    family: str,
    link: str | None = None,
    weights: Any = None,
    priors: Mapping[str, TensorVariable] | None = None,
) -> pm.Model:
    """Declare ``link(E[y]) = X beta + offset + Z u`` with normal effects ``u``, as a PyMC model.

    Parameters
    ----------
    formula : str
        As in lme4, such as ``"cbind(cases, size - cases) ~ period + (1 | herd)"``.
    data : DataFrame
        Incomplete rows are dropped, with a warning.
    family : str
        bernoulli, binomial, poisson, nb2, zip, gaussian, gamma or ordinal.
    link : str, optional
        For bernoulli and binomial: logit (the default), probit or cloglog.
    weights : str or array, optional
        Frequencies, or their column: each multiplies its row's log density.
    priors : dict, optional
        PyMC ``.dist()`` objects by name: ``beta``, ``sd_g``, ``corr_g`` or the family's parameter.

    Returns
    -------
    pm.Model
        Its attribute ``formula`` is a `Formula`.

    Examples
    --------
    >>> from pgmm.models import load
    >>> glmm("severe ~ time + (1 | patient)", load("toenail"), "bernoulli").free_RVs
    [beta, sd_patient, u_patient]
    """
    link = choose_link(family, link)
    syntax = parse(formula)
    if not syntax.bars:
        raise ValueError(f"The formula {formula!r} has no random term. Add one like (1 | group).")
    encoder = Encoder(syntax, family)
    design, index, dropped = encoder.learn(pd.DataFrame(data), weights)
    if dropped:
        warnings.warn(dropped, stacklevel=2)

    with pm.Model(model=None) as model:
        declare = _Declaration(model, design, encoder, link, dict(priors or {}))
        eta = declare.predictor()
        mean, response = declare.likelihood(eta)
    if unknown := [name for name in declare.priors if name not in declare.parameters]:
        raise ValueError(
            f"priors names {unknown[0]!r}, but the parameters are {', '.join(declare.parameters)}."
        )
    model.formula = Formula(  # type: ignore[attr-defined]
        text=formula,
        family=family,
        link=link,
        notes=tuple(filter(None, (dropped, design.response.note, *encoder.doubts()))),
        index=index,
        predictor=eta,
        mean=mean,
        response=response,
        levels=design.response.levels,
        clusters=declare.clusters,
        _encoder=encoder,
        _names={role: str(container.name) for role, container in declare.data.items()},
    )
    return model


def _arrays(design: Design) -> dict[str, np.ndarray]:
    """Everything that has a value for each row, by its role."""
    arrays = {
        "X": design.matrix if design.terms else None,
        "offset": design.offset,
        "observed": design.response.y,
        "trials": design.response.trials,
        "weights": design.weights,
    }
    for block, suffix in zip(design.blocks, _suffixes(design.blocks), strict=True):
        arrays[f"index_{block.group}"] = block.index
        if (slopes := block.matrix) is not None:
            arrays[f"Z_{suffix}"] = slopes[:, 0] if len(block.effects) == 1 else slopes
    return {role: values for role, values in arrays.items() if values is not None}


def _unique(name: str, taken: set[str]) -> str:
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
    return [_unique(block.group, taken) for block in blocks]


class _Declaration:
    """Adds the variables of a design to a model, under names that no column can clash with."""

    def __init__(
        self, model: pm.Model, design: Design, encoder: Encoder, link: str, priors: dict[str, Any]
    ) -> None:
        self.model, self.design, self.encoder = model, design, encoder
        self.family, self.link, self.priors = encoder.family, link, priors
        self.parameters: list[str] = []
        self.clusters: dict[str, str] = {}
        self.scale = defaults.predictor_scale(design, link)
        self.shift: Any = 0.0  # the mean of X @ beta
        self.suffixes = _suffixes(design.blocks)
        # The documented names come first, then the user's, then those of the data.
        self.taken = {"chain", "draw", "term", "beta", PARAMETER.get(self.family, "beta")}
        self.taken |= {f"{p}_{s}" for p in ("u", "sd", "corr", "chol") for s in self.suffixes}
        self.dims = {g: self.dim(g, _labels(labels)) for g, labels in encoder.clusters.items()}
        response = encoder.syntax.response
        name = response.columns[0] if response.function == "cbind" else response.label
        self.response_name = _unique(name, self.taken)
        self.data = {role: self.hold(role, values) for role, values in _arrays(design).items()}

    def dim(self, name: str, labels: list) -> str:
        name = _unique(name, self.taken)
        self.model.add_coord(name, labels)
        return name

    def hold(self, name: str, values: Any) -> Any:
        """``pm.Data``, without its two copies and its cast of counts to 32 bits.

        The priors' scales are held too, so that other data give the same graph.
        """
        container = pytensor.shared(np.asarray(values), _unique(name, self.taken), borrow=True)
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

    def spread(self, name: str, scale: Any, dim: str | None = None) -> TensorVariable:
        if (sd := self.own(name, dim, (NEGATIVE,))) is not None:
            return sd
        return pm.HalfStudentT(name, nu=3, sigma=self.hold(f"{name}_scale", scale), dims=dim)

    def predictor(self) -> TensorVariable:
        parts = [pt.dot(self.data["X"], self.beta())] if self.design.terms else []
        if "offset" in self.data:
            parts.append(self.data["offset"])
        parts += map(self.effects, self.design.blocks, self.suffixes)
        return sum(parts[1:], parts[0])

    def beta(self) -> TensorVariable:
        self.model.add_coord("term", self.design.terms)
        mean, spread = defaults.moments(self.design.matrix, self.design.weights)
        ordinal = self.family == "ordinal"
        if (beta := self.own("beta", "term")) is None:
            root, constant = defaults.orthogonalise(0 * mean if ordinal else mean, spread)
            beta = defaults.WhitenedNormal(
                "beta",
                self.hold("beta_mean", self.scale.location * constant),
                self.hold("beta_root", root / (defaults.WIDTH * self.scale.unit)),
                dims="term",
            )
        if ordinal:
            self.shift = (self.hold("X_mean", mean) * beta).sum()
        return beta

    def effects(self, block: Block, suffix: str) -> TensorVariable:
        name, group = f"u_{suffix}", self.dims[block.group]
        index, slopes = self.data[f"index_{block.group}"], self.data.get(f"Z_{suffix}")
        self.clusters[name] = index.name
        scales = self.scale.unit * defaults.effect_scales(block, self.design.weights)
        if len(block.effects) == 1:
            u = pm.Normal(name, 0, self.spread(f"sd_{suffix}", scales[0]), dims=group)
            return u[index] if slopes is None else u[index] * slopes
        effect = self.dim(f"effect_{suffix}", block.effects)
        sd = self.spread(f"sd_{suffix}", scales, effect)
        if block.correlated:
            chol = sd[:, None] * self.correlation(block, suffix, effect)
            u = pm.MvNormal(name, np.zeros(len(scales)), chol=chol, dims=(group, effect))
        else:
            u = pm.Normal(name, 0, sd, dims=(group, effect))
        return (u[index] * slopes).sum(-1)

    def correlation(self, block: Block, suffix: str, effect: str) -> TensorVariable:
        """The Cholesky factor of the correlation matrix, which is what pm.LKJCorr draws."""
        name, size = f"corr_{suffix}", len(block.effects)
        dims = (effect, self.dim(f"other_effect_{suffix}", block.effects))
        self.parameters.append(name)
        if name in self.priors:
            prior = defaults.adopt(name, self.priors[name], (size, size))
            if not isinstance(prior.owner.op, pm.LKJCorr):
                raise ValueError(f"The prior of {name!r} must be pm.LKJCorr.dist({size}, eta).")
        else:
            prior = pm.LKJCorr.dist(n=size, eta=1.0)
        chol = self.model.register_rv(prior, f"chol_{suffix}", dims=dims)
        pm.Deterministic(name, chol @ chol.T, dims=dims)
        return chol

    def parameter(self) -> TensorVariable | None:
        """The family's own parameter."""
        match PARAMETER.get(self.family):
            case "sigma":
                return self.spread("sigma", self.scale.unit)
            case "cutpoints":
                return self.cutpoints()
            case "psi":
                psi = self.own("psi", outside=(NEGATIVE, ABOVE_ONE))
                return pm.Beta("psi", 1, 1) if psi is None else psi
            case "alpha":
                if (alpha := self.own("alpha", outside=(NEGATIVE,))) is not None:
                    return alpha
                if self.family == "nb2":
                    return pm.HalfCauchy("alpha", 2.0)
                mean, sd = defaults.moments(self.design.response.y[:, None], self.design.weights)
                shape = (mean[0] / (sd[0, 0] or mean[0])) ** 2
                return pm.HalfCauchy("alpha", self.hold("alpha_scale", shape))
        return None

    def cutpoints(self) -> TensorVariable:
        design = self.design
        levels = [spell(level) for level in np.asarray(design.response.levels).tolist()]
        dim = self.dim("cutpoint", [f"{a}|{b}" for a, b in pairwise(levels)])
        counts = np.bincount(design.response.y, design.weights) + 0.5
        start = special.logit(counts.cumsum()[:-1] / counts.sum())
        if design.offset is not None:
            start += np.average(design.offset, weights=design.weights)
        cutpoints = self.own("cutpoints", dim, transform=pm.distributions.transforms.ordered)
        if cutpoints is None:
            centre = self.hold("cutpoints_start", start) + self.shift
            width = defaults.WIDTH * self.scale.unit
            return defaults.SortedNormal("cutpoints", centre, width, dims=dim)
        if all(all(p.broadcastable) for p in cutpoints.owner.op.dist_params(cutpoints.owner)):
            # Equal priors start at equal values, and put only 1 / k! of their mass on one order.
            self.model.set_initval(cutpoints, start)
            orders = pt.as_tensor(special.gammaln(len(start) + 1.0))
            pm.Potential(_unique("cutpoints_orders", self.taken), orders)
        return cutpoints

    def likelihood(self, eta: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Declare the response, and return its mean and its unweighted distribution."""
        kind, arguments, mean = distribution(
            self.family, self.link, eta, self.parameter(), self.data.get("trials")
        )
        if "weights" not in self.data:
            return mean, kind(self.response_name, **arguments, observed=self.data["observed"])
        response = kind.dist(**arguments)
        density = pm.logp(response, self.data["observed"], warn_rvs=False)
        pm.Potential(self.response_name, self.data["weights"] * density)
        return mean, response


def _labels(clusters: pd.Index) -> list:
    """Cluster labels as coordinates. Those of an interaction are joined by colons."""
    if isinstance(clusters, pd.MultiIndex):
        taken: set[str] = set()
        return [_unique(":".join(map(spell, labels)), taken) for labels in clusters]
    if clusters.dtype.kind == "f" and (abs(clusters) < 2**53).all() and not any(clusters % 1):
        clusters = clusters.astype(int)
    return clusters.tolist()
