"""All that a fit can say without its model."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, ndtr

from pgmm.results.storage import from_frame, to_frame


@dataclass(frozen=True)
class Support:
    """The range of a quantity, with a map from it to the whole line and back."""

    floor: float = -np.inf
    ceiling: float = np.inf

    def wald(self, x: float, half: float) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.back(self.free(x) + np.array([-1, 1]) * half * self.slope(x))

    @property
    def is_line(self) -> bool:
        return bool(np.isinf(self.floor) and np.isinf(self.ceiling))

    @np.errstate(all="ignore")
    def free(self, x: Any) -> Any:
        if self.is_line:
            return x
        x = np.clip(x, self.floor, self.ceiling)
        return np.log(x - self.floor if np.isfinite(self.floor) else np.ones_like(x)) - np.log(
            self.ceiling - x if np.isfinite(self.ceiling) else 1
        )

    @np.errstate(all="ignore")
    def back(self, h: Any) -> Any:
        if self.is_line:
            return h
        if np.isinf(self.ceiling - self.floor):
            return self.floor + np.exp(h) if np.isinf(self.ceiling) else self.ceiling - np.exp(-h)
        return self.floor + (self.ceiling - self.floor) * expit(h)

    @np.errstate(all="ignore")
    def slope(self, x: Any) -> Any:
        """Of `free`."""
        return 1 if self.is_line else 1 / (x - self.floor) + 1 / (self.ceiling - x)


@dataclass(frozen=True, eq=False)
class Facts:
    """The parameters one by one, the sizes of the data, and what identifies the model.

    Attributes
    ----------
    table
        For each element: its ``role`` (``fixed``, ``random`` or ``other``), ``estimate``, ``se``,
        ``floor``, ``ceiling``, and its ``position`` among all the elements of ``Fit.estimates``.
    covariance, robust
        Of those elements. There is no robust one without independent clusters.
    heading
        The formula and the family, or the names of the likelihood.
    rows
        The sum of the weights, if there are any.
    groups
        For each effect: the number of levels, and the fewest and the most rows in one.
    effects
        The free variables that were integrated out.
    response
        The ``values`` and the ``index`` of the rows as digests, each ``None`` if unknown; the
        ``families``; and whether each is ``discrete``.
    extent
        The ``effects`` in a row, and the ``bounded`` parameters that are not of their spread.
    identity
        A ``digest`` of names and labels, and the joint log ``density`` at a fixed point. It
        takes a pass over the rows, so only a saved fit has it.
    """

    table: pd.DataFrame
    covariance: np.ndarray
    robust: np.ndarray | None
    heading: dict[str, str]
    notes: tuple[str, ...]
    rows: float
    parameters: int
    groups: dict[str, tuple[int, int, int]]
    icc: dict[str, float]
    effects: tuple[str, ...]
    response: dict[str, Any]
    extent: dict[str, int]
    identity: dict[str, Any] = field(default_factory=dict)

    def cov(self, robust: bool) -> np.ndarray:
        if not robust:
            return self.covariance
        if self.robust is None:
            raise ValueError(
                "Cluster-robust standard errors need a likelihood and several independent "
                "clusters, which crossed effects, PQL and MQL do not have. Use "
                "confint(method='bootstrap')."
            )
        return self.robust

    def summary(self, robust: bool = False) -> pd.DataFrame:
        table = self.table[["estimate"]].assign(se=np.sqrt(self.cov(robust).diagonal()))
        z = (table["estimate"] / table["se"]).where(self.table["role"] == "fixed")
        return table.assign(z=z, p=2 * ndtr(-z.abs()), role=self.table["role"])

    def support(self, name: str) -> Support:
        return Support(*self.table.loc[name, ["floor", "ceiling"]])

    def wald(self, name: str, half: float) -> np.ndarray:
        """The estimate plus and minus ``half``, taken on a scale that keeps both ends in range."""
        return self.support(name).wald(self.table.at[name, "estimate"], half)

    def to_groups(self) -> dict[str, xr.Dataset]:
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        table = values.pop("table")
        present = [name for name in ("covariance", "robust") if values[name] is not None]
        matrices = {name: (("element", "other"), values.pop(name)) for name in present}
        return {"/facts": xr.Dataset(matrices, attrs=values), "/parameters": from_frame(table)}

    @classmethod
    def from_groups(cls, groups: dict[str, xr.Dataset]) -> Facts:
        facts = groups["/facts"]
        matrices: dict[str, Any] = {str(name): x.values for name, x in facts.items()}
        return cls(to_frame(groups["/parameters"]), **matrices, **facts.attrs)
