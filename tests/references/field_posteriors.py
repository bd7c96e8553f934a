"""Long runs of PyMC's NUTS on the models of field_models.py. No code of pgmm is used.

Run from tests/ as ``python -m references.field_posteriors [NAME ...]``. It writes each free
variable's posterior mean and sd, with their Monte Carlo errors, to data/field_posteriors.json.
"""

import json
import sys
from pathlib import Path

import arviz as az
import field_models
import numpy as np
import pymc as pm

PATH = Path(__file__).parents[1] / "data" / "field_posteriors.json"
DRAWS = {
    "car": 10_000,
    "zero_sum": 10_000,
    "centred_teams": 10_000,
    "bym2": 5000,
    "latent_gp": 4000,
    "hsgp_with_groups": 5000,
    "two_parameter_irt": 3000,
    "binary_slopes": 2500,
}
KEPT = 21  # elements of each variable


def non_centred_irt():
    """The same posterior as two_parameter_irt's, in whose centred form chains get stuck."""
    centred = field_models.two_parameter_irt()
    y = centred.rvs_to_values[centred["y"]].data
    items, people = y.shape
    with pm.Model() as model:
        ability = pm.HalfNormal("sd_ability", 2) * pm.Normal("z_ability", shape=people)
        a = pm.math.exp(pm.HalfNormal("sd_a", 2) * pm.Normal("z_a", shape=items))
        b = pm.Normal("mean_b", 0, 5) + pm.HalfNormal("sd_b", 3) * pm.Normal("z_b", shape=items)
        for name, x in {"ability": ability, "a": a, "b": b}.items():
            pm.Deterministic(name, x)
        pm.Bernoulli("y", logit_p=a[:, None] * (ability - b[:, None]), observed=y)
    return model


def summarise(name):
    model = getattr(field_models, name)()
    names = [rv.name for rv in model.free_RVs]
    if name == "two_parameter_irt":
        model = non_centred_irt()
    tree = pm.sample(
        DRAWS[name],
        tune=1000,
        chains=4,
        cores=1,
        target_accept=0.99 if name == "latent_gp" else 0.95,
        nuts_sampler="nutpie",
        model=model,
        random_seed=1,
        progressbar=False,
    )
    draws = tree["posterior"].to_dataset()[names]
    columns = {
        "mean": draws.mean(["chain", "draw"]),
        "sd": draws.std(["chain", "draw"]),
        "mcse_mean": az.mcse(draws, method="mean"),
        "mcse_sd": az.mcse(draws, method="sd"),
    }
    return {
        "pymc": pm.__version__,
        "divergences": int(tree["sample_stats"]["diverging"].sum()),
        "variables": {
            variable: {
                key: np.ravel(values[variable])[:KEPT].round(5).tolist()
                for key, values in columns.items()
            }
            for variable in draws
        },
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or DRAWS:
        found = {name: summarise(name)}
        known = json.loads(PATH.read_text()) if PATH.exists() else {}
        PATH.write_text(json.dumps(known | found) + "\n")
