"""All that a fit can say without its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from pgmm.results import saved_errors
from pgmm.results.saved_errors import Rule
from pgmm.results.storage import from_frame, to_frame
from pgmm.results.wald import FTest, Wald, t_quantile, t_tails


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


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimates:
    """The parameters one by one, with their errors.

    Attributes
    ----------
    index, columns
        For each element: its ``role`` (``fixed``, ``random`` or ``other``), ``estimate``, ``se``,
        ``floor``, ``ceiling``, and its ``position`` among all the elements of ``Fit.estimates``.
    wald, errors, rule
        The errors of those elements, their name, and the ``ddf`` and ``robust`` that give them.
    options
        ``reml``, ``ddf`` and ``robust``, as they were given to the fit.
    is_linear
        Whether the model is linear Gaussian.
    reml, log_restricted
        Whether the estimates are restricted ones; the restricted maximum, if that is at hand.
    """

    index: pd.Index
    columns: dict[str, np.ndarray]
    wald: Wald
    errors: str
    rule: Rule
    options: tuple[Any, Any, bool]
    is_linear: bool = False
    reml: bool = False
    log_restricted: float = np.nan

    @cached_property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns, self.index)

    @cached_property
    def is_fixed(self) -> np.ndarray:
        return self.columns["role"] == "fixed"

    def summary(
        self, errors: Wald, prob: float = 0.95, logs: np.ndarray | None = None
    ) -> pd.DataFrame:
        """The table of `Fit.summary`. Intervals are on a scale that keeps both ends in range.

        With ``logs``, the fixed effects are ratios: each one's log is the estimate times that.
        """
        estimate, is_fixed = self.columns["estimate"], self.is_fixed
        variance, df = errors.each()
        half = t_quantile(prob, df) * (se := np.sqrt(variance))
        with np.errstate(divide="ignore", invalid="ignore"):
            z, df = np.where(is_fixed, [estimate / se, df], np.nan)
        ends = np.array([estimate - half, estimate + half])
        floors, ceilings = self.columns["floor"], self.columns["ceiling"]
        for i in np.flatnonzero(~is_fixed):
            ends[:, i] = Support(floors[i], ceilings[i]).wald(estimate[i], half[i])
        if logs is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                estimate = np.where(is_fixed, np.exp(logs * estimate), estimate)
                se = np.where(is_fixed, estimate * np.abs(logs) * se, se)
                ends = np.where(is_fixed, np.sort(np.exp(logs * ends), axis=0), ends)
        columns = {"estimate": estimate, "se": se, "z": z, "p": t_tails(z, df)}
        columns |= {"role": self.columns["role"], "df": df, "lower": ends[0], "upper": ends[1]}
        table = pd.DataFrame(columns, self.index)
        table.attrs = {"prob": prob}
        return table

    def tests(self, wald: Wald, hypotheses: Mapping[str, tuple[np.ndarray, Any]]) -> pd.DataFrame:
        """An F test for each ``contrasts @ estimates = values``, with contrasts of all elements."""
        estimates = np.nan_to_num(self.columns["estimate"], posinf=0, neginf=0)
        rows = [wald.of(x).test(x @ estimates - values) for x, values in hypotheses.values()]
        return pd.DataFrame(rows, pd.Index(list(hypotheses), name="term"), list(FTest._fields))

    def support(self, name: str) -> Support:
        return Support(self.table.at[name, "floor"], self.table.at[name, "ceiling"])


@dataclass(frozen=True, eq=False, kw_only=True)
class Facts(Estimates):
    """The estimates, the sizes of the data, and what identifies the model.

    Attributes
    ----------
    asymptotic
        The covariance by maximum likelihood, where that is another.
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
    smooths
        The effects that are part of the mean, and belong to no group.
    response_name
        The response, as the model writes it.
    icc_expressions
        ``icc`` and each of its entries, as functions of the estimates.
    ratios
        For each variable of coefficients whose link is known: the name of the ratio that one
        stands for, and its log for a coefficient of 1. If there is none, the reason and ``None``.
    saved_errors
        By each rule that a file keeps.
    """

    asymptotic: np.ndarray | None = None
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
    smooths: tuple[str, ...] = ()
    response_name: str = ""
    icc_expressions: dict[str, str] = field(default_factory=dict)
    ratios: dict[str, tuple[str, float | None]] = field(default_factory=dict)
    saved_errors: dict[Rule, Wald] = field(default_factory=dict)

    @property
    def clusters(self) -> dict[str, tuple[int, int, int]]:
        """The `groups` without the smooths."""
        return {name: sizes for name, sizes in self.groups.items() if name not in self.smooths}

    def to_groups(self) -> dict[str, xr.Dataset]:
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        errors = values.pop("saved_errors") | {self.rule: values.pop("wald")}
        del values["index"], values["columns"]
        table, asymptotic = from_frame(self.table), values.pop("asymptotic")
        arrays = {} if asymptotic is None else {"asymptotic": (("element", "other"), asymptotic)}
        own = {"/facts": xr.Dataset(arrays, attrs=values), "/parameters": table}
        return own | saved_errors.to_groups(errors)

    @classmethod
    def from_groups(cls, groups: Mapping[str, xr.Dataset]) -> Facts:
        facts, errors = groups["/facts"], saved_errors.from_groups(groups)
        arrays: dict[str, Any] = {str(name): x.values for name, x in facts.items()}
        table, wald = to_frame(groups["/parameters"]), errors[facts.attrs["rule"]]
        columns = {str(key): column.to_numpy() for key, column in table.items()}
        arrays |= {"index": table.index, "columns": columns}
        return cls(wald=wald, saved_errors=errors, **arrays, **facts.attrs)
