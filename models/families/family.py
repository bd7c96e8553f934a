"""Each family as one record: its links, its response, its parameters and its PyMC distribution."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import special

from pgmm.structure.pymc.distributions import PositiveCount
from pgmm.structure.pymc.semicontinuous import OrderedBeta, Tweedie

from . import observations as read
from .observations import Given, Observations


@dataclass(frozen=True)
class Link:
    """``latent_sd`` is that of the error behind a binary response, and 1 for other links."""

    forward: Callable[[Any], Any]
    inverse: Callable[[Any], Any]
    latent_sd: float = 1.0


LINKS = {
    "logit": Link(special.logit, pm.math.sigmoid, np.pi / np.sqrt(3)),
    "probit": Link(special.ndtri, pm.math.invprobit),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)), lambda eta: 1 - pt.exp(-pt.exp(eta)), np.pi / np.sqrt(6)
    ),
    "log": Link(np.log, pt.exp),
    "identity": Link(lambda mean: mean, lambda eta: eta),
    "inverse": Link(lambda mean: 1 / mean, lambda eta: 1 / eta),
}
BINARY = ("logit", "probit", "cloglog")


@dataclass(frozen=True)
class Parameter:
    """A family's own parameter.

    Attributes
    ----------
    prior
        Declares the default prior, from the name and the typical value.
    typical
        A rough value, from the response's mean and sd.
    precision_power
        The power of a precision weight that multiplies it, if the family takes such weights.
    bounds
        The ends of its range.
    """

    name: str
    prior: Callable[[str, Any], TensorVariable]
    typical: Callable[[float, float], float]
    precision_power: float | None = None
    bounds: tuple[float, float] = (0, np.inf)


def half_t(name: str, scale: Any, dims: str | None = None) -> TensorVariable:
    return pm.HalfStudentT(name, nu=3, sigma=scale, dims=dims)


SIGMA = Parameter("sigma", half_t, lambda mean, sd: sd, precision_power=-0.5)
LOG_SIGMA = replace(SIGMA, typical=lambda mean, sd: np.sqrt(np.log1p((sd / mean) ** 2)))
NU = Parameter("nu", lambda name, _: pm.Gamma(name, 2, 0.1), lambda mean, sd: 20)
COUNT_ALPHA = Parameter("alpha", pm.HalfCauchy, lambda mean, sd: 2)
GAMMA_ALPHA = Parameter("alpha", pm.HalfCauchy, lambda mean, sd: (mean / sd) ** 2, 1.0)
WEIBULL_ALPHA = Parameter("alpha", pm.HalfCauchy, lambda mean, sd: mean / sd)
BETA_PHI = Parameter("phi", pm.HalfCauchy, lambda mean, sd: mean * (1 - mean) / sd**2, 1.0)
TRIALS_PHI = Parameter("phi", pm.HalfCauchy, lambda mean, sd: 10)
PSI = Parameter("psi", lambda name, _: pm.Beta(name, 1, 1), lambda *_: 0.5, bounds=(0, 1))
TWEEDIE_PHI = Parameter("phi", pm.HalfCauchy, lambda mean, sd: sd**2 / (mean or 1) ** 1.5, -1.0)
POWER = Parameter("power", lambda name, _: pm.Uniform(name, 1, 2), lambda *_: 1.5, bounds=(1, 2))
ENDS_PHI = Parameter("phi", pm.HalfCauchy, lambda mean, sd: 10, 1.0)


@dataclass(frozen=True)
class Family:
    """
    Attributes
    ----------
    links
        The default comes first.
    distribution
        Takes the inverse link of the predictor, then any trials, then the parameters, and gives a
        PyMC distribution with its arguments. An ordered beta takes the predictor and its cutpoints.
    parameters
        ``dispersion=`` models the log of the first.
    zeros
        What ``zero=`` adds: more zeros to those that the family has, or a hurdle if it has none.
    needs_zero
        Whether there is a hurdle even without ``zero=``.
    """

    links: tuple[str, ...]
    read: Callable[[Given], Observations]
    distribution: Callable[..., partial]
    parameters: tuple[Parameter, ...] = ()
    zeros: Literal["inflated", "hurdle"] | None = None
    needs_zero: bool = False

    @property
    def is_continuous(self) -> bool:
        with_ends = (read.amount, read.proportion_with_ends)
        return self.read in (read.real, read.positive, read.proportion, read.duration, *with_ends)

    @property
    def has_dispersion(self) -> bool:
        return bool(self.parameters) and self.parameters[0] is not PSI

    @property
    def has_trials(self) -> bool:
        return self.read is read.successes

    @property
    def is_ordinal(self) -> bool:
        return self.read is read.ordered_levels

    @property
    def has_cutpoints(self) -> bool:
        return self.is_ordinal or self.read is read.proportion_with_ends

    @property
    def has_predictor_for_each_level(self) -> bool:
        return self.read is read.unordered_levels


def _shares(mean: Any, phi: Any) -> dict[str, Any]:
    return {"alpha": mean * phi, "beta": (1 - mean) * phi}


def _categories(p: Any) -> partial:
    return partial(pm.Categorical, p=p)


_LOG = ("log",)
FAMILIES = {
    "bernoulli": Family(BINARY, read.binary, lambda p: partial(pm.Bernoulli, p=p)),
    "binomial": Family(
        BINARY, read.successes, lambda p, n: partial(pm.Binomial, n=n, p=p), zeros="inflated"
    ),
    "betabinomial": Family(
        BINARY,
        read.successes,
        lambda p, n, phi: partial(pm.BetaBinomial, n=n, **_shares(p, phi)),
        (TRIALS_PHI,),
        "inflated",
    ),
    "poisson": Family(_LOG, read.counts, lambda mu: partial(pm.Poisson, mu=mu), zeros="inflated"),
    "nb1": Family(
        _LOG,
        read.counts,
        lambda mu, alpha: partial(pm.NegativeBinomial, n=mu / alpha, p=1 / (1 + alpha)),
        (COUNT_ALPHA,),
        "inflated",
    ),
    "nb2": Family(
        _LOG,
        read.counts,
        lambda mu, alpha: partial(pm.NegativeBinomial, mu=mu, alpha=alpha),
        (COUNT_ALPHA,),
        "inflated",
    ),
    "zip": Family(
        _LOG, read.counts, lambda mu, psi: partial(pm.ZeroInflatedPoisson, psi=psi, mu=mu), (PSI,)
    ),
    "truncated_poisson": Family(
        _LOG, read.positive_counts, lambda mu: partial(PositiveCount, mu=mu), zeros="hurdle"
    ),
    "truncated_nb2": Family(
        _LOG,
        read.positive_counts,
        lambda mu, alpha: partial(PositiveCount, mu=mu, alpha=alpha),
        (COUNT_ALPHA,),
        "hurdle",
    ),
    "gaussian": Family(
        ("identity", "log"),
        read.real,
        lambda mu, sigma: partial(pm.Normal, mu=mu, sigma=sigma),
        (SIGMA,),
    ),
    "student": Family(
        ("identity",),
        read.real,
        lambda mu, sigma, nu: partial(pm.StudentT, mu=mu, sigma=sigma, nu=nu),
        (SIGMA, NU),
    ),
    "gamma": Family(
        ("log", "identity", "inverse"),
        read.positive,
        lambda mean, alpha: partial(pm.Gamma, alpha=alpha, beta=alpha / mean),
        (GAMMA_ALPHA,),
        "hurdle",
    ),
    "lognormal": Family(
        _LOG,
        read.duration,
        lambda median, sigma: partial(pm.LogNormal, mu=pt.log(median), sigma=sigma),
        (LOG_SIGMA,),
        "hurdle",
    ),
    "weibull": Family(
        _LOG,
        read.duration,
        lambda scale, alpha: partial(pm.Weibull, alpha=alpha, beta=scale),
        (WEIBULL_ALPHA,),
    ),
    "beta": Family(
        BINARY,
        read.proportion,
        lambda mean, phi: partial(pm.Beta, **_shares(mean, phi)),
        (BETA_PHI,),
        "hurdle",
    ),
    "tweedie": Family(
        _LOG,
        read.amount,
        lambda mu, phi, power: partial(Tweedie, mu=mu, phi=phi, power=power),
        (TWEEDIE_PHI, POWER),
    ),
    "ordered_beta": Family(
        ("logit",),
        read.proportion_with_ends,
        lambda eta, cutpoints, phi: partial(OrderedBeta, eta=eta, cutpoints=cutpoints, phi=phi),
        (ENDS_PHI,),
    ),
    "ordinal": Family(BINARY, read.ordered_levels, _categories),
    "categorical": Family(("logit",), read.unordered_levels, _categories),
}
FAMILIES |= {
    "hurdle_poisson": replace(FAMILIES["truncated_poisson"], needs_zero=True),
    "hurdle_nb2": replace(FAMILIES["truncated_nb2"], needs_zero=True),
    "hurdle_gamma": replace(FAMILIES["gamma"], needs_zero=True),
}
# What R's packages call them.
R_NAMES = {
    "nbinom1": "nb1",
    **dict.fromkeys(("nbinom2", "negative.binomial", "negbinomial"), "nb2"),
    "truncated_nbinom2": "truncated_nb2",
    "hurdle_negbinomial": "hurdle_nb2",
    "zero_inflated_poisson": "zip",
    **dict.fromkeys(("Gamma", "ziGamma"), "gamma"),
    **dict.fromkeys(("beta_family", "Beta"), "beta"),
    "ordbeta": "ordered_beta",
    "tw": "tweedie",
    "beta_binomial": "betabinomial",
    "t_family": "student",
    "cumulative": "ordinal",
    **dict.fromkeys(("multinomial", "multinom"), "categorical"),
}
R_LINKS = {"Gamma": "inverse", "ziGamma": "inverse"}  # where R's default is not ours
_CALL = re.compile(r"""\s*([\w.]+)\s*(?:\(\s*(?:link\s*=\s*)?["']?(\w*)["']?\s*\)\s*)?""")


def choose_family(text: str, link: str | None) -> tuple[str, str]:
    """Our names for the family and its link, from ``"nb2"`` or R's ``'Gamma(link = "log")'``."""
    call = _CALL.fullmatch(text) if isinstance(text, str) else None
    given, inner = (call[1], call[2] or None) if call else (str(text), None)
    name = R_NAMES.get(given, given.lower())
    if name not in FAMILIES:
        close = get_close_matches(name, [*FAMILIES, *R_NAMES], n=1, cutoff=0.8)
        hint = f" Did you mean {close[0]!r}?" if close and not name.startswith("quasi") else ""
        raise ValueError(f"There is no family {text!r}.{hint} Choose from {', '.join(FAMILIES)}.")
    if link and inner and link != inner:
        raise ValueError(f"The family {text!r} has another link than link={link!r}. Give only one.")
    links = FAMILIES[name].links
    link = link or inner or R_LINKS.get(given, links[0])
    if link not in links:
        raise ValueError(f"The {name} family has no link {link!r}. Choose from {', '.join(links)}.")
    return name, link


def ordinal_probabilities(link: str, eta: Any, cutpoints: Any) -> TensorVariable:
    """(row, level), where ``link(P(y <= k)) = cutpoints[k] - eta``."""
    gap = eta[:, None] - cutpoints
    above = pt.exp(-pt.exp(-gap)) if link == "cloglog" else LINKS[link].inverse(gap)
    edge = pt.zeros_like(above[:, :1])
    above = pt.concatenate([1 + edge, above, edge], axis=1)
    return above[:, :-1] - above[:, 1:]


def categorical_probabilities(eta: Any) -> TensorVariable:
    """(row, level), from the log odds of each level but the first against the first."""
    return pt.special.softmax(pt.concatenate([pt.zeros_like(eta[:, :1]), eta], axis=1), axis=1)
