"""What only some engines can do. A caller asks for each by its class."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from pgmm.integrators.base import Expansion, Integral


class OwnStarts:
    """An engine's own ways toward a peak. Each gives ``None`` where it has no such way."""

    def first_guess(self, restricted: bool = False) -> np.ndarray | None:
        """A start near the maximum, or the ``restricted`` one, if there is a quick way to one."""
        return None

    def scoring_step(self, theta: np.ndarray, restricted: bool = False) -> np.ndarray | None:
        """The end of a step that goes much further than Newton's can, if it has one.

        It leads to a peak of the likelihood, or of the ``restricted`` one, but need not rise.
        """
        return None

    def other_peaks(self, theta: np.ndarray, restricted: bool = False) -> list[np.ndarray] | None:
        """Starts for every peak but the one at ``theta``, if it can find them all at once."""
        return None


def own_starts(integral: Integral) -> OwnStarts:
    return integral if isinstance(integral, OwnStarts) else OwnStarts()


class ClosedIntegral(OwnStarts, Integral):
    """A closed form, which has no error but rounding.

    The information of the mean's coefficients is then free of them, with known derivatives.
    """

    @abstractmethod
    def log_det_information(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        """Its log determinant, of which the restricted likelihood takes half."""

    @abstractmethod
    def log_det_hessian(self, theta: np.ndarray) -> np.ndarray:
        """The exact Hessian of that, where `log_det_information` may give only a guide."""

    @abstractmethod
    def information_slopes(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Its derivatives in ``theta[which]``: (parameter, coefficient, coefficient)."""

    def has_lost_digits(self, theta: np.ndarray) -> bool:
        """Whether the rounding error matters."""
        return False


class OuterModeIntegral(Integral):
    """An integral about the one mode of many linked effects."""

    @abstractmethod
    def information_gradient(self, theta: np.ndarray, axes: np.ndarray) -> np.ndarray | None:
        """That of the `information` summed along some ``axes`` (axis, parameter), if it has one."""

    def outer_mode(self, theta: np.ndarray) -> np.ndarray | None:
        """Where it has inner effects too: the outer ones at their mode, and no others."""
        return None

    def error_slope(self, theta: np.ndarray) -> np.ndarray | None:
        """Where it could not control its error: about the gradient of the exact less the value."""
        return None
