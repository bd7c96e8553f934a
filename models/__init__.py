"""Plain PyMC models: from a formula, or written by hand; and the data to fit them to."""

from pgmm.structure.pymc.semicontinuous import OrderedBeta, Tweedie

from .builder import Formula, formula_of, glmm
from .examples import cbpp, epil, load, toenail
from .files.reader import read

__all__ = [
    "Formula",
    "OrderedBeta",
    "Tweedie",
    "cbpp",
    "epil",
    "formula_of",
    "glmm",
    "load",
    "read",
    "toenail",
]
