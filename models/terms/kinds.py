"""The kinds of penalised term, by the function that a formula calls."""

from .contract import Learner

LEARNERS: dict[str, Learner] = {}  # `formula.syntax.PENALISED` has the same names
