"""Models and their data, drawn from the formula grammar. A seed determines each one."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from pgmm.models import glmm, neighbours, pedigree, tree

sys.path.append(str(Path(__file__).parents[1] / "tests" / "conformance"))
from laws import LAWS, TRIALS

# Each random part, and the sources of variation that it takes up. The first is its main one.
TERMS = {
    "(1 | g)": ["g"],
    "(0 + a | g)": ["a"],
    "(a | g)": ["g", "a"],
    "(a || g)": ["g", "a"],
    "(a + b | g)": ["g", "a", "b"],
    "(0 + f | g)": ["g", "f"],
    "(a + b + c || g)": ["g", "a", "b"],
    "(a + b + c + d || g)": ["g", "a", "b"],
    "(1 | site/g)": ["g", "site"],
    "(1 | site) + (a | g)": ["g", "site", "a"],
    "(1 | region/site/g)": ["g", "site", "region"],
    "(1 | g) + (1 | rater)": ["g", "rater"],
    "(a | g) + (1 | rater)": ["g", "rater", "a"],
    "(1 | g) + (1 | g:f)": ["g", "f"],
    "cs(0 + f | g)": ["g", "f"],
    "homdiag(a + b | g)": ["g", "a", "b"],
    "ar1(0 + factor(t) | g)": ["g", "t"],
    "homtoep(0 + factor(t) | g)": ["g", "t"],
    "us(1 | g, by = arm)": ["g"],
    "ou(time | g)": ["g", "t"],
    "s(z)": ["z"],
    "s(z) + (1 | g)": ["g", "z"],
    "s(z, by = arm) + (1 | g)": ["g", "z"],
    "te(z, w)": ["z", "w"],
    "matern(z, w)": ["z", "w"],
    "pedigree": ["g"],
    "tree": ["g"],
    "map": ["g"],
    "kinship": ["g"],
}
KNOWN = ("pedigree", "tree", "map", "kinship")
WITH_ZEROS = ("poisson", "nb1", "nb2", "binomial", "hurdle_poisson", "hurdle_nb2", "hurdle_gamma")
WITH_DISPERSION = ("gaussian", "nb1", "nb2", "gamma", "beta", "student", "lognormal", "weibull")
COMMON = ["gaussian"] * 5 + ["bernoulli"] * 4 + ["poisson"] * 2 + ["nb2"]
VISITS = 4
SLOPE = 0.4  # on x


@dataclass(frozen=True)
class RandomModel:
    """``variation`` says which of the term's sources the data have: "all", "main" or "none"."""

    seed: int
    family: str
    term: str
    rows: int
    cluster_size: int
    variation: str
    zero: str | None
    dispersion: str | None

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)

        def choose(options, chances=None):
            return options[rng.choice(len(options), p=chances)]

        def part(families):
            formula = choose([None, "~ 1", "~ x", "~ (1 | g)"], [0.6, 0.1, 0.2, 0.1])
            return formula if family in families else None

        family, term = choose([*LAWS, *COMMON]), choose(list(TERMS))
        rows = choose([120, 500, 2000, 10_000], [0.35, 0.4, 0.2, 0.05])
        sizes = rows, choose([4, 10, 20]), choose(["all", "main", "none"], [0.5, 0.3, 0.2])
        return cls(seed, family, term, *sizes, part(WITH_ZEROS), part(WITH_DISPERSION))

    def __str__(self):
        parts = [f"{name} {x}" for name in ("zero", "dispersion") if (x := getattr(self, name))]
        size = f"{self.rows:,} rows in {self.cluster_size}s"
        return ", ".join([self.family, self.term, *parts, size, f"{self.variation} varying"])

    def distance(self, other):
        """About how many things a user would change to get the other model."""
        return (
            2 * (self.term != other.term)
            + 2 * ((self.family == "gaussian") != (other.family == "gaussian"))
            + (self.family != other.family)
            + (self.zero != other.zero)
            + (self.dispersion != other.dispersion)
            + (self.variation != other.variation) / 2
            + abs(np.log(self.rows / other.rows)) / 2
        )

    @property
    def clusters(self):
        return self.rows // self.cluster_size

    def data(self):
        rng, rows = np.random.default_rng([self.seed, 1]), self.rows
        g, rater = rng.integers(self.clusters, size=rows), rng.integers(15, size=rows)
        t = pd.Series(g).groupby(g).cumcount().to_numpy() % VISITS
        f = rng.integers(3, size=rows)
        labels = {"g": g, "site": g // 3, "region": g // 9, "rater": rater, "arm": g % 2, "f": f}
        data = pd.DataFrame({name: [f"{name}{i}" for i in x] for name, x in labels.items()})
        data = data.assign(**{name: rng.normal(size=rows) for name in "xabcd"})
        data = data.assign(t=t, time=t + rng.random(rows), z=rng.random(rows), w=rng.random(rows))

        def effects(level):
            return 0.7 * rng.normal(size=level.max() + 1)[level]

        sources = {name: effects(x) for name, x in labels.items()}
        sources |= {name: 0.7 * effects(g) * data[name].to_numpy() for name in "ab"}
        sources |= {"f": effects(3 * g + f), "t": effects(VISITS * g + t)}
        sources |= {name: np.sin(6 * data[name].to_numpy()) for name in "zw"}
        varying = TERMS[self.term][: {"all": None, "main": 1, "none": 0}[self.variation]]
        eta = 0.3 + SLOPE * data.x.to_numpy() + 0.3 * (g % 2) + sum(sources[k] for k in varying)
        y = LAWS[self.family](eta).draw(rng)
        if self.zero and self.variation == "all":
            y = y * (rng.random(rows) > 0.2)
        return data.assign(y=y)

    def declare(self, data):
        response = f"cbind(y, {TRIALS} - y)" if self.family.endswith("binomial") else "y"
        options, term = {"zero": self.zero, "dispersion": self.dispersion}, self.term
        if term in KNOWN:
            options["covariance"], term = {"g": known_covariance(term, self.clusters)}, "(1 | g)"
        return glmm(f"{response} ~ x + arm + f + {term}", data, self.family, **options)


def known_covariance(kind, size):
    rng, labels = np.random.default_rng(0), np.array([f"g{i}" for i in range(size)], object)
    if kind == "pedigree":
        parents = [
            labels[rng.choice(i, 2, replace=False)] if i > 3 else [None] * 2 for i in range(size)
        ]
        return pedigree(pd.DataFrame([x, *pair] for x, pair in zip(labels, parents, strict=True)))
    if kind == "tree":
        genera = (",".join(x + ":1") for x in np.array_split(labels, size // 3))
        return tree("(" + ",".join(f"({x}):1" for x in genera) + ");")
    if kind == "map":
        pairs = [(labels[i], labels[i - gap]) for gap in (1, 5) for i in range(gap, size)]
        return neighbours(pd.DataFrame(pairs))
    markers = rng.normal(size=(size, 2 * size))
    return pd.DataFrame(markers @ markers.T / (2 * size), labels, labels)
