"""Public example data, and PyMC declarations to copy."""

from importlib.resources import files

import pandas as pd
import pymc as pm


def load(name: str) -> pd.DataFrame:
    """Return an example data set; ``data/README.md`` credits the sources.

    Parameters
    ----------
    name : str
        One of bcg, cbpp, contraception, epil, grouseticks, rabbit, sleepstudy, theoph, toenail,
        verbagg and wine.

    Examples
    --------
    >>> load("cbpp").shape
    (56, 4)
    """
    folder = files("pgmm.models") / "data"
    names = sorted(f.name.removesuffix(".csv") for f in folder.iterdir() if f.name.endswith(".csv"))
    if name not in names:
        raise ValueError(f"There is no data set {name!r}. Choose from {', '.join(names)}.")
    with (folder / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)


def toenail() -> pm.Model:
    """Severe toenail infection by treatment and time: Bernoulli, an intercept for each patient.

    Examples
    --------
    >>> import pgmm
    >>> [variable.name for variable in pgmm.models.toenail().free_RVs]
    ['beta', 'sd_patient', 'u_patient']
    """
    data = load("toenail")
    patient, patients = pd.factorize(data["patient"], sort=True)
    treated, time = data["treatment"] == "terbinafine", data["time"]
    design = pd.DataFrame(
        {
            "Intercept": 1,
            "treatment[terbinafine]": treated,
            "time": time,
            "treatment[terbinafine]:time": treated * time,
        }
    )
    with pm.Model(coords={"term": design.columns, "patient": patients}) as model:
        beta = pm.Normal("beta", 0, 5, dims="term")
        sd = pm.HalfNormal("sd_patient", 5)
        u = pm.Normal("u_patient", 0, sd, dims="patient")
        eta = pm.math.dot(design.to_numpy(float), beta) + u[patient]
        pm.Bernoulli("severe", logit_p=eta, observed=data["severe"])
    return model


def cbpp() -> pm.Model:
    """New cases of bovine pleuropneumonia by period: binomial, an intercept for each herd.

    Examples
    --------
    >>> import pgmm
    >>> [variable.name for variable in pgmm.models.cbpp().free_RVs]
    ['beta', 'sd_herd', 'u_herd']
    """
    data = load("cbpp")
    herd, herds = pd.factorize(data["herd"], sort=True)
    periods = {f"period[{period}]": data["period"] == period for period in ("p2", "p3", "p4")}
    design = pd.DataFrame({"Intercept": 1, **periods})
    with pm.Model(coords={"term": design.columns, "herd": herds}) as model:
        beta = pm.Normal("beta", 0, 5, dims="term")
        sd = pm.HalfNormal("sd_herd", 2)
        u = pm.Normal("u_herd", 0, sd, dims="herd")
        eta = pm.math.dot(design.to_numpy(float), beta) + u[herd]
        pm.Binomial("incidence", n=data["size"], logit_p=eta, observed=data["incidence"])
    return model


def epil() -> pm.Model:
    """Seizure counts in a trial of progabide: Poisson, an intercept for each subject.

    Examples
    --------
    >>> import pgmm
    >>> [variable.name for variable in pgmm.models.epil().free_RVs]
    ['beta', 'sd_subject', 'u_subject']
    """
    data = load("epil")
    subject, subjects = pd.factorize(data["subject"], sort=True)
    treated = data["trt"] == "progabide"
    design = pd.DataFrame(
        {
            "Intercept": 1,
            "lbase": data["lbase"],
            "trt[progabide]": treated,
            "lage": data["lage"],
            "V4": data["V4"],
            "lbase:trt[progabide]": data["lbase"] * treated,
        }
    )
    with pm.Model(coords={"term": design.columns, "subject": subjects}) as model:
        beta = pm.Normal("beta", 0, 5, dims="term")
        sd = pm.HalfNormal("sd_subject", 2)
        u = pm.Normal("u_subject", 0, sd, dims="subject")
        eta = pm.math.dot(design.to_numpy(float), beta) + u[subject]
        pm.Poisson("seizures", mu=pm.math.exp(eta), observed=data["seizures"])
    return model
