"""A number with the measure of how far to trust it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import xarray as xr


@dataclass(frozen=True)
class Estimate:
    """A log marginal likelihood or a log evidence.

    Attributes
    ----------
    error
        The size of the method's own bias, unsigned. NaN where it could not be measured.
    mcse
        The Monte Carlo standard error, or 0.
    by_cluster
        Each cluster's part of ``value``, where the likelihood is a product over clusters.
    error_by_cluster
        The exact value less the method's, for each cluster. For a variational bound this is the
        Kullback-Leibler divergence from the Gaussian to the cluster's exact conditional.
    method
        The method that gave it.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> found = pgmm.log_marginal(pgmm.models.cbpp(), pgmm.Laplace(), at=at)
    >>> round(found.value, 2), round(found.error, 2), found.by_cluster.shape
    (-92.03, 0.04, (15,))
    """

    value: float
    error: float = 0.0
    mcse: float = 0.0
    kind: Literal["estimate", "lower_bound"] = "estimate"
    by_cluster: xr.DataArray | None = field(default=None, compare=False)
    error_by_cluster: xr.DataArray | None = field(default=None, compare=False)
    method: str = ""
    messages: tuple[str, ...] = ()

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        parts = [f"value={self.value:.6f}", f"error={self.error:.2g}", f"mcse={self.mcse:.2g}"]
        parts.append(f"kind={self.kind!r}")
        if self.method:
            parts.append(f"method={self.method}")
        return "\n".join([f"Estimate({', '.join(parts)})", *self.messages])
