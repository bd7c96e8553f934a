"""A response's transform is undone exactly."""

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm

DATA = pd.DataFrame({"y": np.linspace(0.1, 0.9, 9), "base": np.linspace(2, 3, 9)})


@pytest.mark.parametrize(
    "written",
    [
        *("log(y)", "log10(y)", "log2(y)", "log(y, 3)", "log(y, base = 3)", "log1p(y)"),
        *("log(y + 1)", "I(100 * log(y))", "sqrt(y + 0.5)", "I(1 / y)", "I(-1 / y)", "y^(1/3)"),
        *("I((y^0.3 - 1) / 0.3)", "qlogis(y)", "log(y / (1 - y))", "asin(sqrt(y))", "scale(y)"),
        *("scale(log(y))", "log(y / mean(y))", "log(2 - y)", "exp(y)", "I(2^y)", "asinh(y)"),
    ],
)
def test_undoing_gives_the_column_back(written):
    formula = glmm(f"{written} ~ 1", DATA, "gaussian").formula
    assert formula.transform.original == "y"
    assert formula.transform.undo(formula.as_written(DATA["y"])) == pytest.approx(list(DATA["y"]))


@pytest.mark.parametrize("written", ["y", "I(y / 1000)", "I(y - base)", "abs(y)", "round(y, 1)"])
def test_units_differences_and_what_has_no_inverse_stay_as_written(written):
    assert glmm(f"{written} ~ 1", DATA, "gaussian").formula.transform is None


def test_a_function_of_two_columns_is_undone_as_far_as_it_can_be():
    formula = glmm("log(y / base) ~ 1", DATA, "gaussian").formula
    assert (formula.transform.original, formula.transform.undo(0.0)) == ("y / base", 1)
    with pytest.raises(ValueError, match="several columns"):
        formula.as_written(DATA["y"])
