"""Formulas and data frames: columns, labels, new rows and bad input."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, load

DATA = pd.DataFrame(
    {
        "y": [0, 1, 1, 0, 1, 0] * 2,
        "x": np.arange(1.0, 13) ** 1.5,
        "a": list("pqr") * 4,
        "b": list("uuuvvv") * 2,
        "g": list("ABCD") * 3,
        "k": [2, 10] * 6,
    }
)


def build(formula="y ~ x + (1 | g)", family="bernoulli", **columns):
    return glmm(formula, DATA.assign(**columns), family)


# The order is that of model.matrix in R 4.5.3.
@pytest.mark.parametrize(
    ("fixed", "terms"),
    [
        ("a * b", "Intercept a[q] a[r] b[v] a[q]:b[v] a[r]:b[v]"),
        ("x:b + b + x", "Intercept b[v] x x:b[v]"),
        ("0 + a + b", "a[p] a[q] a[r] b[v]"),
        ("x + b - 1", "x b[u] b[v]"),
        ("-1 + x", "x"),
        ("b / x", "Intercept b[v] b[u]:x b[v]:x"),
        ("b / a", "Intercept b[v] b[u]:a[q] b[v]:a[q] b[u]:a[r] b[v]:a[r]"),
        ("(x + k + b)^2 - x:k", "Intercept x k b[v] x:b[v] k:b[v]"),
        ("factor(k) + log(x) + I(x^2)", "Intercept factor(k)[10] log(x) I(x^2)"),
        ("relevel(a,ref='r')", "Intercept relevel(a,ref='r')[p] relevel(a,ref='r')[q]"),
    ],
)
def test_terms(fixed, terms):
    assert build(f"y ~ {fixed} + (1 | g)").coords["term"] == tuple(terms.split())


def test_columns_have_their_values():
    model = build("y ~ I(-x^2 + 1) + scale(x) + I(x > 5 & a == 'q') + x:b + poly(x, 2) + (1 | g)")
    found = dict(zip(model.coords["term"], model["X"].get_value().T, strict=True))
    x = DATA.x
    q, r = np.linalg.qr(np.vander(x, 3, increasing=True))
    expected = {
        "I(-x^2 + 1)": 1 - x**2,
        "scale(x)": (x - x.mean()) / x.std(),
        "I(x > 5 & a == 'q')": (x > 5) & (DATA.a == "q"),
        "x:b[v]": x * (DATA.b == "v"),
        "poly(x, 2)[1]": q[:, 2] * np.sign(r[2, 2]),
    }
    for term, values in expected.items():
        np.testing.assert_allclose(found[term], values)


def test_first_used_category_is_the_base():
    model = build("y ~ a + (a | g)", a=pd.Categorical(DATA.a, ["unused", "r", "p", "q"]))
    assert model.coords["term"] == model.coords["effect_g"] == ("Intercept", "a[p]", "a[q]")


def test_a_count_that_ends_in_a_class_is_a_factor():
    model = glmm("use ~ livch + (1 | district)", load("contraception"), "bernoulli")
    assert model.coords["term"] == ("Intercept", "livch[1]", "livch[2]", "livch[3+]")


def test_nested_groups():
    model = build("y ~ (1 | b/a)")
    assert [rv.name for rv in model.free_RVs] == ["beta", "sd_b", "u_b", "sd_b:a", "u_b:a"]
    labels = np.array(model.coords["b:a"])[model["index_b:a"].get_value()]
    assert labels.tolist() == (DATA.b + ":" + DATA.a).tolist()
    new = pd.DataFrame({"b": ["v", "v", None], "a": ["p", "new", "p"]})
    assert model.formula.encode(new)["index_b:a"].tolist() == [3, -1, -1]


def test_a_correlated_term_beside_another_has_its_own_effects():
    model = build("y ~ (1 | g) + (0 + x + k | g)")
    assert (model["u_g"].ndim, model.coords["effect_g_2"]) == (1, ("x", "k"))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.text(max_size=3), max_size=9))
def test_each_text_label_is_its_own_cluster(others):
    labels = ["1", "01", "1.0", *others]
    model = glmm("y ~ (1 | g)", pd.DataFrame({"y": 1, "g": labels}), "poisson")
    assert [model.coords["g"][code] for code in model["index_g"].get_value()] == labels


NAMES = ["term", "beta", "X", "draw", "chain", "a/b", "âge moyen", "Intercept2", "in", "v0", "a|b"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.permutations([*NAMES, "sigma", "observed", "u_term", "_0_", "x.1"]))
def test_column_names_do_not_matter(names):
    y, x, g = names[:3]
    data = DATA.rename(columns={"y": y, "x": x, "g": g})
    model = glmm(f"`{y}` ~ `{x}` + (`{x}` || `{g}`)", data, "gaussian")
    assert model.coords["term"] == ("Intercept", x)
    assert not {"chain", "draw", *model.coords} & set(model.named_vars)
    assert not {"chain", "draw"} & set(model.coords)
    assert {"beta", "sigma"} <= {rv.name for rv in model.free_RVs}


@pytest.mark.parametrize(
    ("failure", "success"), [("no", "yes"), ("no", "Yes"), ("alive", "dead"), (False, True)]
)
def test_two_level_response(failure, success):
    model = build(y=np.where(DATA.y, success, failure))
    assert model["observed"].get_value().tolist() == DATA.y.tolist()
    assert success is True or model.formula.notes == (f"y = {success!r} is the success.",)


def test_ordered_categories_keep_their_order():
    y = pd.Categorical(["high", "low", "mid"] * 4, ["none", "low", "mid", "high"], ordered=True)
    assert build(family="ordinal", y=y)["observed"].get_value().tolist() == [2, 0, 1] * 4


def test_incomplete_rows_are_dropped_and_counted():
    x, g = DATA.x.mask(DATA.index < 2), DATA.g.mask(DATA.g == "A")
    with pytest.warns(UserWarning, match=r"Dropped 4 of 12 rows .* x \(2\), g \(3\)"):
        model = build(x=x.astype("Float64"), g=g, unused=np.nan)
    assert model.formula.index.tolist() == [2, 3, 5, 6, 7, 9, 10, 11]
    assert model.coords["g"] == ("B", "C", "D")


def test_new_rows_reuse_what_was_fitted():
    model = build("cbind(y, k - y) ~ poly(x, 2) + scale(k) + a + offset(x) + (b | g)", "binomial")
    rows = [7, 1]
    for name, values in model.formula.encode(DATA.iloc[rows]).items():
        np.testing.assert_allclose(values, model[name].get_value()[rows])
    new = model.formula.encode(DATA.iloc[rows].drop(columns=["y", "g"]))
    assert (new["index_g"].tolist(), new["trials"].tolist()) == ([-1, -1], [10, 10])
    with pytest.raises(ValueError, match=r"'a' must be one of the fitted levels .* has s"):
        model.formula.encode(DATA.assign(a="s"))
    with pytest.raises(ValueError, match="need a value of 'x'"):
        model.formula.encode(DATA.assign(x=np.nan))


def test_new_rows_find_text_labels_by_number():
    model = build(g=DATA.k.astype(str))
    assert model.formula.encode({"x": 1.0, "g": [2, 10, 3]})["index_g"].tolist() == [1, 0, -1]


def test_the_model_does_not_share_memory_with_the_data():
    data = DATA.copy()
    model = glmm(
        "x ~ offset(x) + (0 + x | g)", data, "gaussian", weights="x", weights_are="precision"
    )
    assert not any(
        np.shares_memory(v.get_value(borrow=True), data.x.to_numpy()) for v in model.data_vars
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "y ~ xx + (1 | g)"}, "no column 'xx'. Did you mean 'x'"),
        ({"formula": "y ~ x + 1 | g"}, "brackets of its own"),
        ({"formula": "y ~ x + (1 | g"}, "not closed"),
        ({"formula": "x + (1 | g)"}, "one '~'"),
        ({"formula": "y ~ 2:x + (1 | g)"}, "inside I"),
        ({"formula": "y ~ x k + (1 | g)"}, "Cannot read"),
        ({"formula": "y ~ x * (1 | g)"}, "interaction"),
        ({"formula": "y ~ (1 | g) + (x | g)"}, "'Intercept' twice"),
        ({"formula": "y ~ print(x) + (1 | g)"}, "the functions are"),
        ({"formula": "y ~ I(x[0]) + (1 | g)"}, r"'\[' is out of place"),
        ({"formula": "y ~ log(a) + (1 | g)"}, "'a' is not a number"),
        ({"formula": "y ~ log(x - 1) + (1 | g)"}, "must be finite, but row 0"),
        ({"x": np.inf}, "'x' must be finite"),
        ({"x": [*DATA.x[:11], "1.2x"]}, "row 11 has the text '1.2x'"),
        ({"x": DATA.x.astype(str)}, "looks like numbers"),
        ({"x": pd.Timestamp(0)}, "Convert it to numbers"),
        ({"x": "same"}, "only the level 'same'"),
        ({"x": np.nan}, "no rows to fit"),
        ({"g": "A"}, "'g' has only one level"),
        ({"y": 2}, "'y' must be 0 or 1"),
        ({"y": DATA.a}, "two levels"),
        ({"y": DATA.a, "family": "ordinal"}, "no order"),
        ({"y": 0.5, "family": "poisson"}, "whole and not negative"),
        ({"formula": "cbind(k, 5 - k) ~ (1 | g)", "family": "binomial"}, "row 1"),
        ({"family": "gamma"}, "must be positive"),
        ({"family": "compois"}, "no family 'compois'"),
    ],
)
def test_bad_formula_or_data(arguments, message):
    with pytest.raises(ValueError, match=message):
        build(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": "log"}, "no link 'log'"),
        ({"weights": -DATA.x}, "not negative"),
        ({"weights": [1, 2]}, "one for each row"),
        ({"priors": {"sd": pm.HalfNormal.dist()}}, "parameters are beta, sd_g"),
        ({"priors": {"sd_g": pm.Normal.dist()}}, "cannot be"),
        ({"priors": {"beta": pm.Normal.dist(shape=3)}}, r"needs \(2,\)"),
        ({"priors": {"beta": 5}}, "continuous PyMC"),
    ],
)
def test_bad_option(options, message):
    with pytest.raises(ValueError, match=message):
        glmm("y ~ x + (1 | g)", DATA, "bernoulli", **options)


def test_one_text_cell_among_a_few_numbers_is_refused():
    with pytest.raises(ValueError, match="row 11 has the text '2'"):
        build(x=pd.Series([*DATA.k[:11], "2"]))


def test_levels_that_differ_in_case_or_blanks_get_a_note():
    data = pd.DataFrame({"y": range(6), "arm": ["drug", "none"] * 3, "g": list("aabbcc")})
    assert glmm("y ~ arm + (1 | g)", data, "poisson").formula.notes == ()
    data.loc[0, ["arm", "g"]] = "Drug", "a "
    arm, g = glmm("y ~ arm + (1 | g)", data, "poisson").formula.notes
    assert "'arm', 'Drug' and 'drug'" in arm
    assert "'g', 'a' and 'a '" in g
