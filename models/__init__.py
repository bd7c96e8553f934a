"""Plain PyMC models: from a formula, or written by hand; and the data to fit them to."""

from pgmm.structure.pymc.semicontinuous import OrderedBeta, Tweedie

from .builder import Formula, formula_of, glmm
from .examples import cbpp, epil, load, toenail
from .files.reader import read
from .formula.known import KnownCovariance
from .terms.maps import neighbours
from .terms.pedigrees import pedigree
from .terms.trees import tree

__all__ = [
    "Formula",
    "KnownCovariance",
    "OrderedBeta",
    "Tweedie",
    "cbpp",
    "epil",
    "formula_of",
    "glmm",
    "load",
    "neighbours",
    "pedigree",
    "read",
    "toenail",
    "tree",
]
