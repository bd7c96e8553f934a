"""The kinds of penalised term, by the function that a formula calls."""

from .contract import Learner
from .smooths import learn_smooth

# `formula.syntax.PENALISED` has the same names.
LEARNERS: dict[str, Learner] = {
    "s": learn_smooth,
    "te": learn_smooth,
    "ti": learn_smooth,
}
