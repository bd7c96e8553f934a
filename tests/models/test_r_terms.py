"""What R users type in a formula: its columns against R's, its limits, and a fuzz of the parser."""

import json
import random
import re
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm
from pgmm.models.declare.design import Encoder
from pgmm.models.formula.functions import FUNCTIONS, STATEFUL
from pgmm.models.formula.syntax import parse

FOLDER = Path(__file__).parents[1] / "data"
R = json.loads((FOLDER / "families.json").read_text())
DATA = pd.read_csv(FOLDER / "families.csv")


def fixed(terms, data=DATA):
    return glmm(f"y ~ {terms}", data, "gaussian").formula.fixed["beta"]


@pytest.mark.parametrize("terms", R["matrices"])
def test_columns_are_those_of_r_and_new_rows_reuse_what_was_fitted(terms):
    part = fixed(terms)
    np.testing.assert_allclose(part.matrix(DATA)[:8], R["matrices"][terms], atol=1e-8)
    np.testing.assert_allclose(part.matrix(DATA[2:3]), R["matrices"][terms][2:3], atol=1e-8)
    np.testing.assert_allclose(part.sparse_matrix(DATA).toarray(), part.matrix(DATA))
    assert len(set(part.names)) == len(R["matrices"][terms][0])


@pytest.mark.parametrize(("name", "df"), [("ns", 3), ("bs", 5)])
def test_splines_go_on_beyond_the_data_as_in_r(name, df):
    found = fixed(f"0 + {name}(x, {df})").matrix(pd.DataFrame({"x": [-5, 5]}))
    np.testing.assert_allclose(found, R["beyond"][name], atol=1e-7)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        (". - g + (1 | g)", "Intercept a[q] a[r] t x"),
        ("t / x", "Intercept t t[False]:x t[True]:x"),
        ("0 + t", "t[False] t[True]"),
        ("I(2 * t) + I(t == TRUE):x", "Intercept I(2*t) I(t==TRUE)[False]:x I(t==TRUE)[True]:x"),
        ("x > 0", "Intercept x>0"),
        ("ordered(a) + x - x", "Intercept ordered(a)[q] ordered(a)[r]"),
    ],
)
def test_dots_and_logical_columns(terms, names):
    data = DATA[["y", "a", "g"]].assign(t=DATA.z > 0, x=DATA.x)
    assert [name.replace(" ", "") for name in fixed(terms, data).names] == names.split()


def test_an_interaction_without_its_margins_spans_its_cells_once():
    matrix = fixed("b %in% a").matrix(DATA)
    cells = pd.get_dummies(DATA.a + DATA.b).to_numpy(float)
    assert matrix.shape[1] == np.linalg.matrix_rank(np.hstack([matrix, cells])) == 6


def test_sum_coding_tests_the_coefficients_of_sum_contrasts():
    part, summed = fixed("a * b * x"), fixed("C(a, sum) * C(b, sum) * x")
    change = np.linalg.lstsq(summed.matrix(DATA), part.matrix(DATA))[0]
    for term in part.terms.values():  # each hypothesis has the same row space
        both = np.vstack([change[term.columns], part.sum_coding[term.columns]])
        assert np.linalg.matrix_rank(both, tol=1e-8) == len(term.columns)
    assert [part.names[j] for j in part.terms["a:x"].columns] == ["a[q]:x", "a[r]:x"]


LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("factor(id) + (1 | g)", r"'factor\(id\)'.* 12,000 coefficients"),
        ("a + (item | g)", r"'\(item \| g\)' gives each cluster 30 effects"),
        (f"({' + '.join(LETTERS)})^10", r"\)\^10' has more than"),
        (" * ".join(LETTERS), r"a \* b \* c.* has more than"),
        (":".join(f"({name} > 0)" for name in LETTERS), r"a > 0:b > 0.* coefficients"),
    ],
    ids=range(5),
)
def test_a_huge_design_is_refused_by_name_before_it_is_made(terms, message):
    rows = np.arange(24_000)
    data = pd.DataFrame(dict.fromkeys(LETTERS, np.sin(rows)))
    data = data.assign(score=1.0, id=rows // 2, g=rows // 30, item=pd.Categorical(rows % 30))
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        glmm(f"score ~ {terms}", data, "gaussian")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_sum_of_hundreds_of_columns_is_read():
    names = [f"x{i}" for i in range(900)]
    assert parse(f"y ~ {' + '.join(names)}").names == ["y", *names]


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ("lo(x)", "'lo' is not known"),
        ("pmaxx(x, 0)", "did you mean 'pmax'"),
        ("d$x", "'$'"),
        ("x %o% z", "'%o%'"),
        ("poly(x, 2, simple = TRUE)", "'simple'"),
        ("C(a, contr.odd)", "the contrasts are"),
        ("factor(a, levels = c('p', 'q'))", "'r' is not among its levels"),
        ("x > 0 + (1 | g)", "comparison beside '(1 | g)'"),
        ("rr(0 + a | g)", "'rr' is not known"),
        ("__import__('os')", "names no column"),
        ("(" * 500 + "x" + ")" * 500, "within one another"),
    ],
    ids=range(11),
)
def test_a_refusal_names_what_was_not_understood(terms, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        fixed(terms)


ATOMS = [*"xxzzwaabg.", "t", "0", "1", "2", "0.5", "1e999", "pi", "TRUE", "'q'", "`x`", "none"]
SIGNS = [*"+++-*/:^|&<", "||", "%in%", "%%", "==", "~"]
CALLS = [*FUNCTIONS, *STATEFUL, "us", "cs", "ar1", "diag", "", "", "", "", "I", "I"]
OPTIONS = ["", "", "", "", "df = ", "levels = ", "raw = ", "ref = ", "knots = ", "labels = "]


def random_terms(rng, depth):
    kind = rng.random()
    if depth == 0 or kind < 0.25:
        return rng.choice(ATOMS)
    if kind < 0.55:
        return f"{random_terms(rng, depth - 1)} {rng.choice(SIGNS)} {random_terms(rng, depth - 1)}"
    if kind < 0.65:
        return (
            f"{rng.choice(CALLS[-10:-2])}({random_terms(rng, depth - 1)} | {random_terms(rng, 1)})"
        )
    more = [rng.choice(OPTIONS) + random_terms(rng, 1) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    return f"{rng.choice(CALLS)}({', '.join([random_terms(rng, depth - 1), *more])})"


def fuzz(seed, count):
    rng, data, read = random.Random(seed), DATA[:40].assign(t=DATA.z[:40] > 0), 0
    for _ in range(count):
        text = f"{'y' if rng.random() < 0.9 else random_terms(rng, 2)} ~ {random_terms(rng, 3)}"
        if rng.random() < 0.15:  # a slip of the hand
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *"()[,'`=$!é\n"]) + text[at + 1 :]
        try:
            with warnings.catch_warnings(action="error"):
                encoder = Encoder(parse(text, tuple(data)), "gaussian", None, {})
                linear = encoder.learn(data, None)[0].predictors["mean"]
        except ValueError as error:
            quoted = re.findall(r"""(['"])(.+?)\1""", str(error))
            words = [word for _, part in quoted for word in re.findall(r"\w+|\S", part)]
            assert any(word in text or word in data for word in words), (text, error)
        except Exception as error:
            raise AssertionError(text) from error
        else:
            read += 1
            assert linear.matrix.shape == (40, len(linear.names)), text
            assert np.isfinite(linear.matrix).all(), text
    return read


def test_any_text_gives_a_design_or_a_refusal_that_quotes_it():
    assert 300 < fuzz(seed=0, count=2000) < 1500
