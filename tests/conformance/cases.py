"""The models that every check runs on. A new term, or a new path to an engine, is one more line.

A case gives the covariance of its rows' predictors, as a function of the data and of the model's
own parameters by name. Their defaults are the values to simulate from. Every family in `laws` is a
case too, with a random intercept.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
from laws import LAWS, TRIALS
from pgmm.models import glmm, neighbours, pedigree, tree
from scipy.interpolate import BSpline

import pgmm

BETA = (0.7, 0.4)  # the intercept, and the slope on x


def design(clusters=24, visits=7):
    """Unequal clusters ``g`` in sites, crossed with raters. ``t`` counts their visits."""
    rng = np.random.default_rng(0)
    g, t = np.divmod(np.arange(clusters * visits), visits)
    labels = {"g": g, "site": g // 3, "region": g // 6, "rater": (g + t) % 8, "arm": g % 2}
    data = pd.DataFrame({name: [f"{name}{i:02}" for i in x] for name, x in labels.items()})
    data = data.assign(t=t, **{name: rng.normal(size=len(g)) for name in "xabcd"})
    return data[(t < 2) | (rng.random(len(g)) < 0.85)].reset_index(drop=True)


def same(column):
    return np.equal.outer(*[column.to_numpy()] * 2)


def lags(column):
    return np.abs(np.subtract.outer(*[column.to_numpy()] * 2))


def vectors(data, covariates, sd, corr=None):
    """Of effects for each ``g``, with these covariates (row, effect)."""
    scaled = np.asarray(covariates, float) * sd
    return same(data.g) * (scaled @ (np.eye(len(sd)) if corr is None else corr) @ scaled.T)


def intercept(d, sd_g=1.0):
    return sd_g**2 * same(d.g)


def slope(d, sd_g=(0.8, 0.6), corr_g=((1, 0.3), (0.3, 1))):
    return vectors(d, d.assign(one=1)[["one", "a"]], sd_g, corr_g)


def five_effects(d, sd_g=(0.6,) * 5):
    return vectors(d, d.assign(one=1)[["one", *"abcd"]], sd_g)


def nested(d, sd_site=0.8, sd_g=0.6):
    return sd_site**2 * same(d.site) + intercept(d, sd_g)


def three_levels(d, sd_region=1.2, sd_site=0.7, sd_g=0.6):
    return sd_region**2 * same(d.region) + nested(d, sd_site, sd_g)


def crossed(d, sd_g=0.8, sd_rater=0.6):
    return intercept(d, sd_g) + sd_rater**2 * same(d.rater)


def exchangeable(d, sd_g=1.0, corr_g=0.4):
    return intercept(d, sd_g) * np.where(same(d.t), 1, corr_g)


def autoregressive(d, sd_g=1.2, corr_g=0.7):
    return intercept(d, sd_g) * corr_g ** lags(d.t)


def curve(d, sd_s_x=0.8, sd_g=0.6):
    """A P-spline without its straight line, whose variance is on average that of its sd."""
    x, margin = d.x.to_numpy(), 0.001 * np.ptp(d.x)
    knots = x.min() - margin + (np.ptp(x) + 2 * margin) / 7 * np.arange(-3, 11)
    wiggles = BSpline(knots, np.linalg.pinv(np.diff(np.eye(10), 2, axis=0)), 3)(x)
    wiggles -= np.polynomial.polynomial.polyval(x, np.polyfit(x, wiggles, 1)[::-1]).T
    return sd_s_x**2 * wiggles @ wiggles.T / (wiggles**2).sum(axis=1).mean() + intercept(d, sd_g)


def surface(d):
    points = d[["a", "b"]].to_numpy()
    return intercept(d) + np.exp(-((points[:, None] - points) ** 2).sum(axis=2) / 2)


def siblings(d, sd_g=1.0):
    """The clusters of a site have the same parents."""
    return sd_g**2 * (1.0 * same(d.g) + same(d.site)) / 2


def trios(d, sd_g=1.0):
    """The clusters of a site all touch, and no others do."""
    return sd_g**2 * (3.0 * same(d.g) - same(d.site)) / 2


def known(kind):
    """Each has the labels backwards too, as further levels, since a check renames them so."""
    labels = [f"g{i:02}"[::way] for way in (1, -1) for i in range(24)]
    sites = np.reshape(labels, (-1, 3))
    if kind == "pedigree":
        found = pedigree(pd.DataFrame((x, i // 3 + 1, i // 3 + 99) for i, x in enumerate(labels)))
    elif kind == "tree":
        found = tree("(" + ",".join("({}:1,{}:1,{}:1):1".format(*x) for x in sites) + ");")
    elif kind == "map":
        found = neighbours(pd.DataFrame({"a": labels, "b": np.roll(sites, 1, axis=1).ravel()}))
    else:
        found = pd.DataFrame(np.kron(np.eye(len(sites)), 1 + np.eye(3)) / 2, labels, labels)
    return {"covariance": {"g": found}}


def toeplitz(d, sd_g=1.0, corr_g=(0.5, 0.4, 0.2, 0.1, 0.1, 0)):
    return intercept(d, sd_g) * np.append(1, corr_g)[lags(d.t)]


def by_arm(d, sd_g_arm00=0.6, sd_g_arm01=1.2):
    return intercept(d, np.where(d.arm == "arm00", sd_g_arm00, sd_g_arm01))


def any_times(d, sd_g=1.0, range_g=2.0):
    return intercept(d, sd_g) * np.exp(-lags(d.b) / range_g)


def matern(d, sd_matern=1.0, range_matern=1.5):
    scaled = 3**0.5 * np.hypot(lags(d.b), lags(d.c)) / range_matern
    return sd_matern**2 * (1 + scaled) * np.exp(-scaled)


@dataclass(frozen=True)
class Case:
    """``y ~ x + terms``, with ``options`` for `glmm`.

    Without an oracle, ``covariance`` only simulates the responses.
    """

    terms: str
    family: str
    covariance: Callable = intercept
    method: Any = None
    options: dict = field(default_factory=dict)
    has_oracle: bool = True

    def law(self, eta, values=None):
        own = {"sigma": 1e-5} if self.options.get("dispersion") == "~ 0" else {}
        return LAWS[self.family](eta, **own or named(LAWS[self.family], values))

    def responses(self, seed):
        rng, data = np.random.default_rng(seed), design()
        values, axes = np.linalg.eigh(self.covariance(data))
        effects = axes * np.sqrt(values.clip(0)) @ axes.T @ rng.normal(size=len(data))
        return self.law(BETA[0] + BETA[1] * data.x.to_numpy() + effects).draw(rng)

    @cached_property
    def data(self):
        return design().assign(y=self.responses(1))

    def model(self, data=None, **options):
        response = f"cbind(y, {TRIALS} - y)" if self.family.endswith("binomial") else "y"
        data = self.data if data is None else data
        return glmm(f"{response} ~ x + {self.terms}", data, self.family, **self.options | options)

    def fit(self, data=None, **options):
        return pgmm.fit(self.model(data, **options), self.method, progressbar=False)


def named(function, values):
    """Those of the ``values`` that are a function's keyword arguments."""
    names = list(signature(function).parameters)[1:]
    return {} if values is None else {name: values[name] for name in names}


LAPLACE, NO_RESIDUAL = pgmm.Laplace(), {"dispersion": "~ 0"}
PATHS = {
    "Laplace": Case("(1 | g)", "poisson", intercept, LAPLACE),
    "a fixed rule": Case("(1 | g)", "poisson", intercept, pgmm.AGHQ(nodes=15)),
    "a slope": Case("(a | g)", "poisson", slope),
    "Sobol points": Case("(a + b + c + d || g)", "poisson", five_effects),
    "nested": Case("(1 | site) + (1 | g)", "poisson", nested),
    "three levels": Case("(1 | region) + (1 | site) + (1 | g)", "poisson", three_levels),
    "crossed": Case("(1 | g) + (1 | rater)", "poisson", crossed),
    "crossed Laplace": Case("(1 | g) + (1 | rater)", "poisson", crossed, LAPLACE),
    "Gaussian slope": Case("(a | g)", "gaussian", slope),
    "Gaussian nested": Case("(1 | site) + (1 | g)", "gaussian", nested),
    "Gaussian crossed": Case("(1 | g) + (1 | rater)", "gaussian", crossed),
}
TERMS = {
    "homcs": Case("homcs(0 + factor(t) | g)", "gaussian", exchangeable, options=NO_RESIDUAL),
    "ar1": Case("ar1(0 + factor(t) | g)", "gaussian", autoregressive),
    "smooth": Case("s(x, bs='ps') + (1 | g)", "gaussian", curve),
    "smooth of counts": Case("s(x, bs='ps') + (1 | g)", "poisson", curve),
    "tensor": Case("te(a, b) + s(g, bs='re')", "gaussian", surface, has_oracle=False),
    "pedigree": Case("(1 | g)", "poisson", siblings, options=known("pedigree")),
    "kinship": Case("(1 | g)", "gaussian", siblings, options=known("matrix")),
    "tree": Case("(1 | g)", "gaussian", siblings, options=known("tree")),
    "map": Case("(1 | g)", "poisson", trios, options=known("map")),
    "homtoep": Case("homtoep(0 + factor(t) | g)", "gaussian", toeplitz, options=NO_RESIDUAL),
    "by": Case("us(1 | g, by = arm)", "poisson", by_arm),
    "ou": Case("ou(b | g)", "gaussian", any_times),
    "ou of counts": Case("ou(b | g)", "poisson", any_times, LAPLACE),
    "matern": Case("matern(b, c)", "gaussian", matern),
    "matern of counts": Case("matern(b, c)", "poisson", matern, LAPLACE),
}
FAMILIES = {name: Case("(1 | g)", name, has_oracle=name != "categorical") for name in LAWS}
CASES = FAMILIES | PATHS | TERMS
