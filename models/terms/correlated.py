"""The penalty of a series or a field: an sd, and a correlation with one parameter."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

import pgmm.precision  # whose distribution imports Numba on first use
from pgmm.precision.base import Precision

from .contract import Scope

OUTSIDE = {"range": (-1e-9,), "corr": (-1 - 1e-9, 1 + 1e-9)}  # where a prior must have no density


@dataclass(frozen=True, eq=False)
class Correlated:
    """``prior`` declares the default for the ``parameter``, from its name."""

    precision: Precision
    parameter: str
    prior: Callable[[str], TensorVariable]

    def __call__(self, scope: Scope) -> TensorVariable:
        sd, own = scope.sd(), scope.parameter(self.parameter, self.prior, OUTSIDE[self.parameter])
        return pgmm.precision.StructuredNormal(
            scope.name, self.precision, [own], sd=sd, dims=scope.dims
        )


def range_prior(
    name: str, shortest: float, longest: float, limit: float | None = None
) -> TensorVariable:
    """Lognormal about the middle of the distances that the data can tell apart."""
    middle = np.log(shortest * longest) / 2
    if limit is None:
        return pm.LogNormal(name, middle, 1.0)
    return pm.Truncated(name, pm.LogNormal.dist(middle, 1.0), lower=0, upper=limit)
