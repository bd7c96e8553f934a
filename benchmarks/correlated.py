"""The accuracy of Matérn fields beside GPBoost's, and the time of long series. One thread.

python benchmarks/correlated.py [fields] [series] [--quick]

A field's accuracy is the root mean square error of its predictions at 500 new places.
"""

import argparse
from importlib.util import find_spec

import numpy as np
import pandas as pd
from common import best, one_thread, table
from pgmm.models import glmm
from scipy.signal import lfilter

import pgmm

SD, RANGE, SIGMA = 1.0, 0.1, 0.5


def field(places, family):
    """A Matérn 1.5 field on the unit square, as a sum of waves from its spectrum."""
    rng, waves = np.random.default_rng(0), 4000
    points = rng.random((places + 500, 2))
    frequencies = rng.normal(size=(waves, 2)) / np.sqrt(rng.chisquare(3, (waves, 1)) / 3) / RANGE
    phases = rng.uniform(0, 2 * np.pi, waves)
    parts = (np.cos(x @ frequencies.T + phases).sum(axis=1) for x in np.array_split(points, 50))
    data = pd.DataFrame(points, columns=["east", "north"]).assign(x=rng.normal(size=len(points)))
    data["eta"] = 0.5 + 0.3 * data.x + SD * np.sqrt(2 / waves) * np.concatenate(list(parts))
    data["y"] = (
        rng.poisson(np.exp(data.eta)) if family == "poisson" else rng.normal(data.eta, SIGMA)
    )
    return data[:places], data[places:]


def ours(data, new, family):
    formula = "y ~ x + matern(east, north)"
    seconds, fit = best(lambda: pgmm.fit(glmm(formula, data, family), progressbar=False), 1)
    estimates = (float(fit.estimates[f"{x}_matern"]) for x in ("sd", "range"))
    return seconds, *estimates, fit.predict(new, scale="link")["mean"].to_numpy()


def gpboost(data, new, family):
    import gpboost

    def arrays(rows):
        return rows[["east", "north"]].to_numpy(), np.column_stack([np.ones(len(rows)), rows.x])

    def work():
        settings = {"gp_approx": "vecchia", "cov_fct_shape": 1.5, "num_parallel_threads": 1}
        model = gpboost.GPModel(
            family, gp_coords=arrays(data)[0], cov_function="matern", **settings
        )
        model.fit(y=data.y.to_numpy(float), X=arrays(data)[1])
        return model

    seconds, model = best(work, 1)
    variance, length = np.ravel(model.get_cov_pars(format_pandas=False))[-2:]
    coordinates, design = arrays(new)
    found = model.predict(gp_coords_pred=coordinates, X_pred=design, predict_response=False)
    return seconds, variance**0.5, length, found["mu"]


def fields(options):
    def rows():
        programs = {"pgmm": ours} | ({"GPBoost": gpboost} if find_spec("gpboost") else {})
        for family, places in [("gaussian", 20_000), ("poisson", 10_000)]:
            ours(*field(600, family), family)  # compiles
            data, new = field(places // 5 if options.quick else places, family)
            for name, program in programs.items():
                *found, predicted = program(data, new, family)
                error = f"{np.sqrt(np.mean((predicted - new.eta) ** 2)):.4f}"
                yield family, len(data), name, *found, error

    table(["Family", "Places", "Program", "Seconds", "sd", "Range", "Error"], rows())


def series(options):
    def rows():
        rng, size = np.random.default_rng(0), 10_000 if options.quick else 100_000
        for clusters in (1, size // 100):
            g, t = np.divmod(np.arange(size), size // clusters)
            eta = lfilter([0.6], [1, -0.8], rng.normal(size=size))
            cases = {
                "no residual": ("gaussian", eta, {"dispersion": "~ 0"}),
                "residual": ("gaussian", rng.normal(eta, SIGMA), {}),
                "counts": ("poisson", rng.poisson(np.exp(1 + eta)), {}),
            }
            for name, (family, y, more) in cases.items():
                data = pd.DataFrame({"g": g, "t": t, "x": rng.normal(size=size), "y": y})
                model = glmm("y ~ x + ar1(0 + t | g)", data, family, **more)
                seconds, fit = best(lambda model=model: pgmm.fit(model, progressbar=False), 1)
                yield size, clusters, name, seconds, float(fit.estimates["corr_g"]), fit.status

    table(["Rows", "Series", "Response", "Seconds", "corr (0.8)", "Status"], rows())


if __name__ == "__main__":
    parts = {"fields": fields, "series": series}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    one_thread()
    for part in arguments.parts or parts:
        parts[part](arguments)
        print()
