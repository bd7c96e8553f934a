"""Independent clusters: pgmm beside the fastest peers, in one run and with equal threads.

python benchmarks/run.py large public threads scale waiting floor

It stops if two programs disagree on a log-likelihood.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
from common import FORMULA, best, simulate, table

import pgmm

HERE = Path(__file__).parent
FAMILIES = ("bernoulli", "poisson", "nb2")
GLMM = {"bernoulli": "binomial", "nb2": "negativebinomial"}
GPBOOST = {"bernoulli": "bernoulli_logit", "poisson": "poisson", "nb2": "negative_binomial"}


def python(*arguments, threads=1, **variables):
    names = ("OMP", "OPENBLAS", "NUMBA", "RAYON")
    environment = os.environ | {f"{name}_NUM_THREADS": str(threads) for name in names} | variables
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, cwd=HERE, text=True)


def ours(formula, frame, family, method, link=None):
    model = pgmm.models.glmm(formula, frame, family, link)
    return pgmm.fit(model, method, progressbar=False).log_marginal.value


def glmm(formula, frame, family, nodes, link=None):
    import glmm

    family = GLMM.get(family, family)
    return glmm.fit(frame, formula, family, link=link, nagq=nodes, anova_test="Wald").loglik


def gpboost(frame, family):
    import gpboost

    codes = frame["g"].factorize()[0]
    model = gpboost.GPModel(GPBOOST[family], group_data=codes, num_parallel_threads=1)
    model.fit(
        frame["y"].to_numpy(float), np.column_stack([np.ones(len(frame)), frame[list("abcd")]])
    )
    model.get_coef(std_err=True)
    return -model.get_current_neg_log_likelihood()


def lme4(frame, repeats=3):
    """Seconds for a Bernoulli fit by Laplace, with its summary."""
    if not (rscript := os.environ.get("RSCRIPT")):
        return "not run"
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        frame.to_csv(file.name, index=False)
        work = f"system.time(summary(lme4::glmer({FORMULA}, d, binomial)))[3]"
        script = f"d <- read.csv(commandArgs(TRUE)); cat(min(replicate({repeats}, {work})))"
        return float(subprocess.check_output([rscript, "-e", script, file.name]))


def agree(a, b, tolerance):
    if not abs(a - b) <= tolerance:
        sys.exit(f"The log-likelihoods disagree: {a} and {b}")


def large():
    def row(rows, family):
        frame = simulate(rows, family, seed=2027)
        methods = (pgmm.AGHQ(nodes=11), pgmm.AGHQ(), pgmm.Laplace())
        (eleven, value), (default, _), (laplace, rough) = (
            best(lambda m=m: ours(FORMULA, frame, family, m), 4) for m in methods
        )
        theirs, check = best(lambda: glmm(FORMULA, frame, family, 11), 1)
        agree(value, check, 1e-2)
        peers = [
            best(lambda: glmm(FORMULA, frame, family, 1), 1),
            best(lambda: gpboost(frame, family), 1),
        ]
        for _, check in peers:
            agree(rough, check, 1e-5 * rows)
        fastest = min(seconds for seconds, _ in peers)
        ratios = (
            f"{ratio:.1f}x" for ratio in (theirs / eleven, fastest / default, fastest / laplace)
        )
        return [
            f"{rows:,}",
            family,
            eleven,
            default,
            laplace,
            theirs,
            peers[0][0],
            peers[1][0],
            *ratios,
        ]

    header = [
        "rows",
        "family",
        "11 nodes",
        "default",
        "Laplace",
        "glmm 11",
        "glmm Laplace",
        "GPBoost",
    ]
    header += ["11 nodes: ratio", "default: ratio", "Laplace: ratio"]
    table(header, (row(1_000_000, family) for family in FAMILIES))


def public():
    use = "use ~ age + urban + livch + "
    cases = [
        ("toenail", "severe ~ treatment * time + (1 | patient)", "bernoulli", "logit", 11),
        ("contraception", use + "(1 | district)", "bernoulli", "probit", 11),
        ("contraception", use + "(1 | district)", "bernoulli", "cloglog", 11),
        ("contraception", use + "(1 + urban | district)", "bernoulli", "logit", 7),
        (
            "grouseticks",
            "ticks ~ year + height + (1 | location) + (1 | brood)",
            "poisson",
            "log",
            1,
        ),
        (
            "verbagg",
            "yes ~ anger + gender + btype + situ + (1 | person) + (1 | item)",
            "bernoulli",
            "logit",
            1,
        ),
    ]

    def row(name, formula, family, link, nodes):
        frame = pgmm.models.load(name)
        method = pgmm.AGHQ(nodes=nodes) if nodes > 1 else pgmm.Laplace()
        seconds, value = best(lambda: ours(formula, frame, family, method, link), 20)
        theirs, check = best(lambda: glmm(formula, frame, family, nodes, link), 20)
        agree(value, check, 1e-2)
        effects = formula[formula.index("(") :].replace("|", "\\|")
        return [name, effects, link, nodes, 1e3 * seconds, 1e3 * theirs, f"{theirs / seconds:.2f}x"]

    table(
        ["data", "effects", "link", "nodes", "pgmm, ms", "glmm, ms", "ratio"],
        (row(*c) for c in cases),
    )


def timed(family):
    frame = simulate(1_000_000, family, seed=5)
    whole, value = best(lambda: ours(FORMULA, frame, family, None), 6)
    model = pgmm.models.glmm(FORMULA, frame, family)
    print(whole, best(lambda: pgmm.fit(model, progressbar=False), 6)[0], value)


def threads():
    def row(family):
        call = f"import peers; peers.timed({family!r})"
        (one, fit_one, first), (two, fit_two, second) = (
            map(float, python("-c", call, threads=n).split()) for n in (1, 2)
        )
        agree(first, second, 0)
        return [family, one, two, f"{one / two:.2f}x", f"{fit_one / fit_two:.2f}x"]

    header = ["family", "one thread", "two threads", "ratio", "ratio of `fit` alone"]
    table(header, map(row, FAMILIES))


def scale():
    def row(rows, clusters):
        frame = simulate(rows, "bernoulli", clusters)
        seconds, _ = best(lambda: ours(FORMULA, frame, "bernoulli", None), 2)
        tracemalloc.start()
        ours(FORMULA, frame, "bernoulli", None)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        data = frame.memory_usage(deep=True).sum() / 1e6
        return [
            f"{rows:,}",
            f"{clusters:,}",
            seconds,
            1e9 * seconds / rows,
            data,
            peak,
            f"{peak / data:.1f}x",
        ]

    header = ["rows", "clusters", "seconds", "ns a row", "data, MB", "peak of the fit, MB", "ratio"]
    table(header, (row(n, n // 10) for n in (10**5, 10**6, 10**7)))


def first_fit():
    importing, _ = best(lambda: __import__("pymc").Model, 1)
    frame = simulate(2000, "bernoulli")
    print(importing, best(lambda: ours(FORMULA, frame, "bernoulli", None), 1)[0])


def waiting():
    for package in (pgmm, pgmm.models):  # as pip does, unless the install is editable
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        call = "import peers; peers.first_fit()"
        runs = [python("-c", call, PGMM_CACHE=cache).split() for _ in range(4)]
    (_, cold), *later = (map(float, run) for run in runs)
    _, warm = np.min([list(run) for run in later], axis=0)
    clock = "import time; t = time.perf_counter(); import pymc; print(time.perf_counter() - t)"
    importing = min(float(python("-c", clock)) for _ in range(3))
    frames = iter([simulate(2000, "bernoulli", seed=seed) for seed in range(7)])
    new, _ = best(lambda: str(pgmm.fit(pgmm.models.glmm(FORMULA, next(frames), "bernoulli"))), 6)
    rows = [
        ["`import pymc`", importing, ""],
        ["first fit ever, empty cache", cold, f"{cold / importing:.2f}"],
        ["first fit in a new process", float(warm), f"{warm / importing:.2f}"],
        ["a new model of a known structure, to its summary", new, ""],
        ["lme4 on the same data", lme4(next(frames)), ""],
    ]
    table(["2,000 rows", "seconds", "ratio to `import pymc`"], rows)


def floor():
    from pgmm.algebra.expression import symbol
    from pgmm.algebra.functions import softplus
    from pgmm.kernel.codegen.program import build
    from pgmm.kernel.rows.packs import aligned
    from pgmm.structure.reading import read

    def write(w):
        for _ in w.range(w.argument("repeats")):
            for i in w.range(128):
                w.bind(symbol("x", 0), w.array("x")[i])
                w.array("y")[i] = softplus(symbol("x", 0))

    x, y = aligned((2, 1024))
    x[:] = np.random.default_rng(0).normal(size=1024)
    bare = build("softplus alone", write)
    alone = best(lambda: bare({"repeats": 10**4, "x": x, "y": y}))[0] / 1.024e7
    structure = read(pgmm.models.glmm(FORMULA, simulate(10**6, "bernoulli"), "bernoulli"))
    integral = pgmm.AGHQ(nodes=11).bind(structure)
    inputs = structure.inputs(structure.start[None])
    arguments = inputs, integral.frames(inputs), integral.scheme
    rows = [["one `exp` and one `log` alone, as the sweep computes them", 1e9 * alone]]
    rows += [
        ["the same by NumPy, `log1p(exp(x))`", best(lambda: np.log1p(np.exp(x)), 999)[0] / 1024e-9]
    ]
    for name, stage in {
        "value": "integrate",
        "value, gradient and Hessian": "differentiate",
    }.items():
        seconds, _ = best(lambda stage=stage: getattr(integral.kernel, stage)(*arguments), 5)
        rows.append([f"the sweep: {name}", seconds / 11e-3])
    table(["Bernoulli, 11 nodes", "ns a row and node"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sections = {f.__name__: f for f in (large, public, threads, scale, waiting, floor)}
    for name in sys.argv[1:] or sections:
        sections[name]()
