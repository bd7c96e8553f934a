"""`fit_many` beside its peers on one thread, its use of two workers and of memory, and its size.

python benchmarks/many.py [SECTION ...] [--full]

The sections are peers, workers, memory and size. By default each is cut down to some seconds.
"""

import argparse
import resource
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd
from common import best, one_thread, table
from scipy import sparse
from scipy.special import expit

import pgmm

QUIET = {"progressbar": False}
CELLS = "y ~ disease + x + offset(log_size) + (1 | donor)"


def cells(donors, size, rng):
    donor = np.arange(donors * size) // size
    covariates = {"x": rng.normal(size=len(donor)), "log_size": rng.normal(0, 0.3, len(donor))}
    return pd.DataFrame({"donor": donor, "disease": donor % 2} | covariates)


def genes(data, count, rng, log_mean=(-0.5, 1.0)):
    """NB2 counts with no effect of the disease, and donors' sds from 0.1 to 0.6."""
    effects = rng.uniform(0.1, 0.6, count) * rng.normal(size=(data["donor"].max() + 1, count))
    eta = rng.normal(*log_mean, count) + effects[data["donor"]]
    eta += (data["log_size"] + 0.2 * data["x"]).to_numpy()[:, None]
    return rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, eta.shape))


def trials(clusters, count, family, rng):
    """Clusters of ten. A Gaussian response also has a slope in each."""
    g = np.arange(10 * clusters) // 10
    data = pd.DataFrame({"g": g.astype(str), "arm": g % 2, "x": rng.normal(size=len(g))})
    x, (u, v) = data[["x"]].to_numpy(), rng.normal(size=(2, clusters, count))[:, g]
    if family == "bernoulli":
        return data, 1.0 * (rng.random(u.shape) < expit(0.5 * x + u))
    return data, x + u + 0.5 * v * x + rng.normal(size=u.shape)


def fit_all(formula, data, y, family, n_jobs=1):
    first = y[:, [0]].toarray()[:, 0] if sparse.issparse(y) else y[:, 0]
    model = pgmm.models.glmm(formula, data.assign(y=first), family)
    return pgmm.fit_many(model, y, n_jobs=n_jobs, **QUIET)


def peers(is_full):
    import edgepython
    import glmm

    def row(work, peer, count, ours, theirs):
        rows.append([work, peer, 1e3 * ours / count, 1e3 * theirs / count, theirs / ours])

    rng, rows, count = np.random.default_rng(0), [], 400 if is_full else 100
    data = cells(40, 500, rng)
    y = genes(data, count, rng)
    design = np.column_stack([np.ones(len(data)), data[["disease", "x"]]])
    options = {"sample": data["donor"].to_numpy(), "offset": np.exp(data["log_size"].to_numpy())}

    def nebula(counts):
        return edgepython.glm_sc_fit(counts.T * 1.0, design=design, verbose=False, **options)

    fit_all(CELLS, data, y[:, :4], "nb2"), nebula(y[:, :4])
    ours, fits = best(lambda: fit_all(CELLS, data, y, "nb2"), 1)
    theirs, other = best(lambda: nebula(y), 1)
    gaps = np.abs(fits.estimates["beta"][:, 1] - np.asarray(other["coefficients"])[:, 1])
    assert np.median(gaps / fits.se["beta"][:, 1]) < 0.2
    row("NB2, 20,000 cells of 40 donors", "edgepython", count, ours, theirs)

    count, tried = 2000, 2000 if is_full else 200
    for work, clusters, formula, family, options in (
        ("binary, 30 clusters of 10", 30, "y ~ arm + x + (1 | g)", "bernoulli", {"nagq": 11}),
        ("Gaussian with a slope, 200 rows", 20, "y ~ arm + x + (x | g)", "gaussian", {}),
    ):
        data, y = trials(clusters, count, family, rng)
        name = "binomial" if family == "bernoulli" else family

        def loop(y=y, data=data, formula=formula, name=name, options=options):
            return [glmm.fit(data.assign(y=x), formula, name, **options) for x in y.T[:tried]]

        fit_all(formula, data, y[:, :20], family)
        ours, fits = best(lambda: fit_all(formula, data, y, family), 1)  # noqa: B023
        theirs, others = best(loop, 1)
        gaps = [
            abs(a - np.asarray(b.beta)[1])
            for a, b in zip(fits.estimates["beta"][:, 1].values, others, strict=False)
        ]
        assert np.median(gaps) < 1e-3
        row(work, "a loop over glmm", count, ours, theirs * count / tried)
    table(["responses", "peer", "pgmm, ms each", "peer, ms each", "ratio"], rows)


def workers(is_full):
    rng, count = np.random.default_rng(0), 2000 if is_full else 600
    data = cells(40, 500, rng)
    y = sparse.hstack([sparse.csc_array(genes(data, 200, rng)) for _ in range(count // 200)], "csc")
    fit_all(CELLS, data, y[:, :128], "nb2", 2)  # which starts the workers
    one, alone = best(lambda: fit_all(CELLS, data, y, "nb2", 1), 1)
    two, shared = best(lambda: fit_all(CELLS, data, y, "nb2", 2), 1)
    is_same = alone.summary().equals(shared.summary())
    table(
        ["genes", "one worker, s", "two, s", "ratio", "the same answers"],
        [[count, one, two, one / two, is_same]],
    )


def memory(is_full):
    """The peak of a process of its own. The matrix repeats 50 genes."""
    if "--alone" not in sys.argv:
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--alone"], check=True)
        return
    rng, count = np.random.default_rng(0), 20_000 if is_full else 200
    data = cells(40, 2500, rng)
    some = sparse.hstack(
        [sparse.csc_array(genes(data, 5, rng, (-3.0, 0.2))) for _ in range(10)], "csc"
    )
    copies, values = count // 50, some.data.astype(np.float32)
    ends = np.append(0, np.cumsum(np.tile(np.diff(some.indptr), copies))).astype(np.int32)
    parts = np.tile(values, copies), np.tile(some.indices.astype(np.int32), copies), ends
    y = sparse.csc_array(parts, (len(data), count))
    began = time.perf_counter()
    fit_all(CELLS, data, y, "nb2")
    seconds, own = time.perf_counter() - began, sum(x.nbytes for x in parts)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    header = ["cells", "genes", "not zero", "matrix, GB", "the process beyond it, GB", "ms a gene"]
    table(
        header,
        [
            [
                len(data),
                count,
                y.nnz / len(data) / count,
                own / 1e9,
                (peak - own) / 1e9,
                1e3 * seconds / count,
            ]
        ],
    )


def size(is_full):
    """How often a donor-level term with no effect is rejected, with 20 cells of each donor."""
    levels, count = (0.05, 0.01, 0.001), 20_000 if is_full else 2000

    def row(donors):
        rng = np.random.default_rng(donors)
        data = cells(donors, 20, rng)
        p = fit_all(CELLS, data, genes(data, count, rng, (1.0, 0.5)), "nb2").summary("disease")["p"]
        return [donors, p.count(), *(float((p < level).sum() / p.count()) for level in levels)]

    table(["donors", "genes", *(f"p < {level}" for level in levels)], map(row, (10, 20, 40)))


if __name__ == "__main__":
    sections = {x.__name__: x for x in (peers, workers, memory, size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=sections)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")
    for name in ["memory"] if arguments.alone else arguments.sections or sections:
        sections[name](arguments.full)
        print(flush=True)
