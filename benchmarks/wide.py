"""Time every verb, method, family, structure and figure, on small and large inputs.

python benchmarks/wide.py [LARGE_ROWS]

Each entry is the better of two calls, so that compilation is left out.
"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from itertools import chain
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import FORMULA, best, simulate, table
from pgmm.models import glmm
from scipy.signal import lfilter
from scipy.special import expit

import pgmm
from pgmm.quadrature import simpson


def fits(rows):
    rng = np.random.default_rng(1)
    binary, counts = simulate(rows, "bernoulli"), simulate(rows, "nb2")
    codes = binary["g"].factorize()[0]
    binary["school"], binary["item"] = codes // 10, rng.integers(50, size=rows)
    shift = rng.normal(size=rows)[binary["school"]] + rng.normal(size=50)[binary["item"]]
    shift += rng.normal(size=rows)[codes] * binary["a"] + rng.normal(size=rows)[codes]
    structured = binary.assign(y=(shift + rng.logistic(size=rows) > 0) * 1)
    positive = counts.assign(y=(counts["y"] + 0.5) * rng.gamma(4, 0.25, rows))
    names = [f"x{i}" for i in range(49)]

    def fit(frame, family="bernoulli", method=None, formula=FORMULA, link=None):
        return lambda: pgmm.fit(glmm(formula, frame, family, link), method, progressbar=False)

    methods = [pgmm.AGHQ(), pgmm.Laplace(), pgmm.GVA(), pgmm.GHQ(), pgmm.Quadrature(simpson(16))]
    work = {f"fit, {m!r}": fit(binary, method=m) for m in [*methods, pgmm.PQL(), pgmm.MQL()]}
    work |= {f"fit, {link}": fit(binary, link=link) for link in ("probit", "cloglog")}
    work |= {f"fit, {family}": fit(counts, family) for family in ("poisson", "nb2", "zip")}
    work |= {f"fit, {family}": fit(positive, family) for family in ("gaussian", "gamma")}
    giant = binary.assign(g=binary["g"].where(np.arange(rows) % 10 == 0, "giant"))
    return work | {
        "fit, ordinal": fit(counts.assign(y=counts["y"].clip(upper=4)), "ordinal"),
        "fit, 50 coefficients": fit(
            simulate(rows, "bernoulli", covariates=names),
            formula=f"y ~ {'+'.join(names)} + (1 | g)",
        ),
        "fit, one giant cluster": fit(giant),
        "fit, all singletons (Poisson)": fit(simulate(rows, "poisson", rows), "poisson"),
        "fit, correlated slopes": fit(structured, formula="y ~ a + b + (1 + a | g)"),
        "fit, nested": fit(structured, formula="y ~ a + b + (1 | school) + (1 | g)"),
        "fit, crossed": fit(structured, formula="y ~ a + b + (1 | item) + (1 | g)"),
    }


def families(rows):
    """The families and structures whose data need more than a count or a positive number."""
    rng = np.random.default_rng(2)
    frame = simulate(rows, "nb2")
    codes = frame["g"].factorize()[0]
    eta = 0.5 * frame["a"] + 0.7 * rng.normal(size=rows)[codes]
    lifetime = np.exp(eta) * rng.weibull(1.5, rows)
    share = rng.beta(8 * expit(eta), 8 * expit(-eta))
    frame = frame.assign(
        above_zero=frame["y"] + 1,
        inflated=frame["y"] * (rng.random(rows) > 0.2),
        heavy=eta + rng.standard_t(5, rows),
        time=lifetime.clip(upper=2),
        event=lifetime < 2,
        amount=lifetime * (frame["y"] > 0),
        share=share,
        successes=rng.binomial(12, share),
        label=np.argmax(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(rows, 3)), axis=1).astype(str),
    )
    noise = lfilter([1], [1, -0.6], rng.normal(size=(rows // 5, 5))).ravel()
    visits = pd.DataFrame({"g": np.arange(rows) // 5, "visit": np.arange(rows) % 5, "y": noise})
    visits = visits.sample(frac=0.9, random_state=rng)

    def fit(formula, family, data=frame, **parts):
        return lambda: pgmm.fit(glmm(formula, data, family, **parts), progressbar=False)

    responses = {
        "nb1": "y",
        "hurdle_nb2": "y",
        "truncated_nb2": "above_zero",
        "hurdle_gamma": "amount",
        "student": "heavy",
        "lognormal": "Surv(time, event)",
        "weibull": "Surv(time, event)",
        "beta": "share",
        "betabinomial": "cbind(successes, 12 - successes)",
        "categorical": "label",
    }
    work = {f"fit, {name}": fit(y + FORMULA[1:], name) for name, y in responses.items()}
    work["fit, nb2 with `zero=`"] = fit("inflated" + FORMULA[1:], "nb2", zero="~ 1")
    work["fit, nb2 with `dispersion=`"] = fit(FORMULA, "nb2", dispersion="~ b")
    for name in ("ar1", "cs", "us"):
        formula = f"y ~ visit + {name}(0 + factor(visit) | g)"
        work[f"fit, repeated measures, `{name}`"] = fit(
            formula, "gaussian", visits, dispersion="~ 0"
        )
    return work


def tests(rows):
    """Term tests, means and refits, with a factor that varies between clusters and one within."""
    rng = np.random.default_rng(3)
    frame = simulate(rows, "bernoulli")
    codes = frame["g"].factorize()[0]
    frame = frame.assign(arm=(codes % 3).astype(str), dose=rng.choice(list("lmh"), rows))
    frame["score"] = frame["y"] + rng.normal(size=rows)[codes] + rng.normal(size=rows)
    model = glmm("y ~ arm * dose + a + (1 | g)", frame, "bernoulli")
    fit = pgmm.fit(model, progressbar=False)
    linear = glmm("score ~ arm * dose + a + (1 | g)", frame, "gaussian")
    responses = rng.binomial(1, expit(rng.normal(size=(codes.max() + 1, 20))[codes]))
    return {
        "Fit.anova": fit.anova,
        "Fit.means": partial(fit.means, "arm"),
        "Fit.means, over the population": partial(fit.means, "arm", cluster="population"),
        "Fit.contrasts": partial(fit.contrasts, "arm", by="dose"),
        "Fit.summary, robust": partial(fit.summary, robust=True),
        "fit and Kenward and Roger's anova": lambda: pgmm.fit(linear).anova(ddf="kenward-roger"),
        "fit_many, 20 responses": partial(pgmm.fit_many, model, responses, progressbar=False),
    }


def verbs(rows, folder):
    frame = simulate(rows, "bernoulli")
    model = glmm(FORMULA, frame, "bernoulli")
    fit, quiet = pgmm.fit(model, progressbar=False), {"progressbar": False}
    few = {"draws": 250, "random_seed": 1} | quiet
    methods = [pgmm.Laplace(), pgmm.GVA()]
    result = pgmm.compare(model, methods, level="conditional", **quiet)

    fitted = pgmm.compare(model, methods, level="fit", **quiet)
    marginal = pgmm.marginalize(model, **quiet)
    tree = pgmm.posterior(model, keep_effects=False, log_likelihood=False, **few)
    residuals = fit.residuals(random_seed=1, **quiet)
    frame.to_csv(file := folder / f"{rows}.csv", index=False)

    def draw(figure, shown=result):
        figure(shown).savefig(folder / "figure.png")
        plt.close("all")

    def command(*words):
        given = [words[0], file, FORMULA, "--family", "bernoulli", *words[1:]]
        subprocess.run([sys.executable, "-m", "pgmm", *given], check=True, capture_output=True)

    return {
        "describe": partial(pgmm.describe, model),
        "log_marginal": partial(pgmm.log_marginal, model, at=fit.estimates),
        "conditional, 1,000 draws": partial(pgmm.conditional, model, at=fit.estimates, **few),
        "posterior, 1,000 draws": partial(pgmm.posterior, model, **few),
        "log_evidence": partial(pgmm.log_evidence, model, random_seed=1, **quiet),
        "marginalize": partial(pgmm.marginalize, model, **quiet),
        "recover, 1,000 draws": partial(pgmm.recover, marginal, tree, random_seed=1, **quiet),
        "variance_test": partial(pgmm.variance_test, model),
        "Fit.effects": partial(fit.effects, prob=0.8),
        "Fit.confint": partial(fit.confint, **quiet),
        "Fit.predict": partial(fit.predict, frame),
        "Fit.simulate": partial(fit.simulate, random_seed=1),
        "Fit.residuals": partial(fit.residuals, random_seed=1, **quiet),
        "Fit.save and load": lambda: (fit.save(folder / "fit.nc"), pgmm.load(folder / "fit.nc")),
        "compare, conditional": partial(pgmm.compare, model, methods, level="conditional", **quiet),
        "compare, fit": partial(pgmm.compare, model, methods, level="fit", **quiet),
        "plots.effects": partial(draw, pgmm.plots.effects),
        "plots.parameters": partial(draw, pgmm.plots.parameters, fitted),
        "plots.clusters": partial(draw, pgmm.plots.clusters),
        "plots.nodes": partial(draw, pgmm.plots.nodes),
        "plots.cost": partial(draw, pgmm.plots.cost),
        "plots.residuals": partial(draw, pgmm.plots.residuals, residuals),
        "Comparison.report": partial(result.report, folder / "report.html"),
        "`pgmm fit`, the whole process": partial(command, "fit"),
        "`pgmm compare --level fit`": partial(command, "compare", "--level", "fit"),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    plt.switch_backend("Agg")
    sizes = (2000, int(sys.argv[1]) if sys.argv[1:] else 100_000)
    with tempfile.TemporaryDirectory() as folder:
        small, large = (
            fits(rows) | families(rows) | tests(rows) | verbs(rows, Path(folder)) for rows in sizes
        )
        rows = ([name, best(small[name], 2)[0], best(large[name], 2)[0]] for name in small)
        model = glmm(FORMULA, simulate(sizes[0], "bernoulli"), "bernoulli")
        joint = (
            [f"posterior, {m!r}", best(partial(pgmm.posterior, model, m), 2)[0], "not run"]
            for m in (pgmm.ADVI(), pgmm.NUTS())
        )
        rows = chain(rows, joint)
        table(["seconds", *(f"{size:,} rows" for size in sizes)], rows)
