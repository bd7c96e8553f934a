"""Plain PyMC models: from a formula, or written by hand; and the data to fit them to."""

from .builder import Formula, formula_of, glmm
from .examples import cbpp, epil, load, toenail
from .files.reader import read

__all__ = ["Formula", "cbpp", "epil", "formula_of", "glmm", "load", "read", "toenail"]
