"""Writes the files of the second release of format 1, and what they print. Run it at dba0879."""

import json

import numpy as np
from pgmm.models import glmm, load

import pgmm

sleep = load("sleepstudy").drop(index=np.arange(2, 75, 3))
cbpp = glmm("cbind(incidence, size - incidence) ~ period + (1 | herd)", load("cbpp"), "binomial")
fits = {
    "linear": pgmm.fit(glmm("reaction ~ days + (days | subject)", sleep, "gaussian")),
    "binomial": pgmm.fit(cbpp),
}
tables = {}
for name, fit in fits.items():
    fit.save(f"{name}-format-1b.nc")
    own = {"summary": fit.summary(), "robust": fit.summary(True), "anova": fit.anova()}
    tables[name] = {k: x.select_dtypes("number").to_dict("list") for k, x in own.items()}
means = fits["binomial"].means("period", scale="link")
tables["binomial"]["means"] = means.to_dict("list")
many = pgmm.fit_many(cbpp, np.random.default_rng(0).integers(2, size=(56, 3)))
many.save("many-format-1b.nc")
tables["many"] = many.summary().select_dtypes("number").to_dict("list")
with open("format-1b.json", "w") as file:
    json.dump(tables, file)
