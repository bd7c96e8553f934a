"""The terms of Kenward and Roger's adjustment (Biometrics 53, 1997), for a linear model.

With ``V_a`` the derivatives of ``V`` in its parameters, and columns ``X`` for which ``X' V^-1 X``
is the identity,

    P_a = X' V^-1 V_a V^-1 X        Q_ab = X' V^-1 V_a V^-1 V_b V^-1 X

As in pbkrtest, there is no term in the second derivatives of ``V``, so the adjustment does not
depend on the parametrisation.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Terms:
    """Every array may have a further first axis, such as that of many responses.

    Attributes
    ----------
    first : (variance parameter, coefficient, coefficient)
        ``P_a``, which is the slope of the coefficients' covariance.
    traces, second : (variance parameter, variance parameter)
        The traces of ``V^-1 V_a V^-1 V_b`` and of ``Q_ab``.
    inflation
        Gives the sum of ``W_ab (Q_ab - P_a P_b)``, from the weights ``W``.
    """

    first: np.ndarray
    traces: np.ndarray
    second: np.ndarray
    inflation: Callable[[np.ndarray], np.ndarray]

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return self.first.shape[-1]

    @property
    def information(self) -> np.ndarray:
        """The restricted likelihood's expected information."""
        first = self.first.reshape(*self.first.shape[:-2], self.size**2)
        return self.traces / 2 - self.second + first @ first.mT / 2
