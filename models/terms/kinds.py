"""The kinds of penalised term, by the function that a formula calls."""

from .contract import Learner
from .matern import learn_matern
from .series import learn_series
from .smooths import learn_smooth

# `formula.syntax.PENALISED` has the same names. A long ar1 is a random term that became one.
LEARNERS: dict[str, Learner] = {
    "s": learn_smooth,
    "te": learn_smooth,
    "ti": learn_smooth,
    "matern": learn_matern,
    "ou": learn_series,
    "ar1": learn_series,
}
