"""The fits of one model to many responses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.inference.errors.options import Options
from pgmm.inference.fitted import saving
from pgmm.inference.fitted.confint import select
from pgmm.inference.fitted.fit import Fit
from pgmm.inference.many.engine import Refitter
from pgmm.inference.maximum.verdict import SEVERITY
from pgmm.integrators.base import Method
from pgmm.pickling import Portable
from pgmm.results import storage
from pgmm.results.facts import Support
from pgmm.results.summary import Page
from pgmm.results.wald import t_quantile, t_tails

DIM = "response"
_SAME = 1e-2  # in the log likelihood, between two searches for one maximum


class Settings(NamedTuple):
    """The options that were asked for, and the ``effects`` that were integrated out."""

    reml: bool | None
    effects: tuple[str, ...]
    ddf: Any
    robust: bool = False

    @property
    def options(self) -> Options:
        return Options(self.reml, self.ddf, self.robust)


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Portable):
    """The fits of one model to many responses. ``fits[name]`` is the whole `Fit` of one.

    Attributes
    ----------
    estimates, se
        As those of a `Fit`, along the dim ``response``, without any Deterministic that has a value
        for each row.
    log_marginal, error, status
        The maximum of the log likelihood, its integration error, and the status of each fit.
    reasons
        Why each fit that diverged, is unidentified or failed did so. It is empty for the others.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("epil")
    >>> model = pgmm.models.glmm("seizures ~ trt + (1 | subject)", data, "poisson")
    >>> counts = data[["seizures"]].assign(halved=data["seizures"] // 2)
    >>> fits = pgmm.fit_many(model, counts)
    >>> fits["halved"].status
    'converged'
    """

    estimates: xr.Dataset
    se: xr.Dataset
    log_marginal: xr.DataArray
    error: xr.DataArray
    status: xr.DataArray
    reasons: xr.DataArray
    method: Method
    settings: Settings
    _terms: pd.DataFrame  # the rows of one fit's summary, as in `Outcomes.table`
    _df: np.ndarray  # (response, term)
    _fit: Callable[[int], Fit] | None = None  # of the response in this place

    @classmethod
    def of(
        cls, found: np.ndarray, refitter: Refitter, names: pd.Index, fit: Callable[[int], Fit]
    ) -> Fits:
        outcomes = refitter.outcomes
        labels, coords = outcomes.structure.labels, {DIM: names.to_numpy()}

        def dataset(values: np.ndarray) -> xr.Dataset:
            arrays = outcomes.vector.split(values.copy())
            return labels.dataset(arrays, (DIM,)).assign_coords(coords)

        def array(name: str, values: np.ndarray) -> xr.DataArray:
            return xr.DataArray(values.copy(), coords, DIM, name)

        return cls(
            dataset(found["estimate"]),
            dataset(found["se"]),
            array("log_marginal", found["log_marginal"]),
            array("error", found["error"]),
            array("status", np.array(SEVERITY)[found["status"]]),
            array("reason", np.array([x.decode(errors="ignore") for x in found["reason"]], object)),
            refitter.method,
            Settings(effects=tuple(refitter.structure.effects.shapes), **vars(refitter.options)),
            outcomes.table,
            found["df"][:, outcomes.table["position"]],
            fit,
        )

    @property
    def names(self) -> pd.Index:
        """Those of the responses."""
        return self.status.get_index(DIM)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.names)

    def __getitem__(self, name: Hashable) -> Fit:
        """It is fitted again, from the ``responses`` that were given."""
        if name not in self.names:
            raise KeyError(f"There is no response {name!r}. The first are {list(self.names[:5])}.")
        if self._fit is None:
            raise ValueError(
                "This needs the model and the responses, and the fits were loaded without them. "
                "Use pgmm.load(path, model=model, responses=responses)."
            )
        place = self.names.get_loc(name)
        fit, known = self._fit(place), float(self.log_marginal[place])
        allowed = _SAME + np.nansum([float(self.error[place]), fit.log_marginal.error])
        if abs(fit.log_marginal.value - known) > allowed:
            raise ValueError(
                f"The response {name!r} now has a log likelihood of {fit.log_marginal.value:.3f}, "
                f"and had {known:.3f}. The model or the responses have changed since fit_many."
            )
        return fit

    def summary(
        self, term: str | Sequence[str] | None = None, *, prob: float = 0.95
    ) -> pd.DataFrame:
        """A row for each ``response`` and ``term``, with the columns of `Fit.summary`.

        It adds the fit's ``status``, and Benjamini and Hochberg's ``q``: the least false discovery
        rate at which the term is found in that response, among all that have a ``p`` for it.

        Parameters
        ----------
        term
            Names such as ``"beta"`` or ``"beta[time]"``, or for a formula just ``"time"``. By
            default, all.

        Examples
        --------
        >>> import pgmm
        >>> data = pgmm.models.load("epil")
        >>> model = pgmm.models.glmm("seizures ~ trt + (1 | subject)", data, "poisson")
        >>> counts = data[["seizures"]].assign(halved=data["seizures"] // 2)
        >>> fits = pgmm.fit_many(model, counts)
        >>> fits.summary("trt[progabide]")[["estimate", "se"]].round(2)
           estimate    se
        0     -0.29  0.26
        1     -0.30  0.28
        """
        at = self._terms.index.get_indexer(self._select(term))
        terms = self._terms.iloc[at]
        estimate, se = (self._flat(x)[:, terms["position"]] for x in (self.estimates, self.se))
        is_fixed = terms["role"].to_numpy() == "fixed"
        half = t_quantile(prob, self._df[:, at]) * se
        df = np.where(is_fixed & ~np.isnan(se), self._df[:, at], np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            z = np.where(is_fixed, estimate / se, np.nan)
        lower, upper, p = np.empty(z.shape), np.empty(z.shape), t_tails(z, df)
        for i, support in enumerate(map(Support, terms["floor"], terms["ceiling"])):
            column: Any = estimate[:, i, None], half[:, i, None]
            lower[:, i], upper[:, i] = support.wald(*column).T
        columns = {
            DIM: self.names.to_numpy()[:, None],
            "term": terms.index.to_numpy(),
            **{"estimate": estimate, "se": se, "z": z, "p": p},
            "q": np.apply_along_axis(false_discovery_rates, 0, p),
            "role": terms["role"].to_numpy(),
            **{"df": df, "lower": lower, "upper": upper},
            "status": self.status.to_numpy()[:, None],
        }
        table = pd.DataFrame({k: np.broadcast_to(x, z.shape).ravel() for k, x in columns.items()})
        table.attrs = {"prob": prob}
        return table

    def _select(self, term: str | Sequence[str] | None) -> list[str]:
        """A coefficient may go by its label alone."""
        if term is None:
            return list(self._terms.index)
        known, names = self._terms.index, [term] if isinstance(term, str) else term
        labels = {x[len("beta[") : -1]: x for x in known if x.startswith("beta[")}
        return select(self._terms, [x if x in known else labels.get(x, x) for x in names])

    def _flat(self, dataset: xr.Dataset) -> np.ndarray:
        return np.hstack([x.to_numpy().reshape(len(self), -1) for x in dataset.values()])

    def save(self, path: storage.PathLike) -> None:
        """Write a netCDF file for `pgmm.load`. It holds neither the model nor the data.

        Examples
        --------
        >>> import tempfile
        >>> import pgmm
        >>> data = pgmm.models.load("epil")
        >>> model = pgmm.models.glmm("seizures ~ trt + (1 | subject)", data, "poisson")
        >>> counts = data[["seizures"]].assign(halved=data["seizures"] // 2)
        >>> fits = pgmm.fit_many(model, counts)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fits.save(f"{folder}/epil.nc")
        ...     again = pgmm.load(f"{folder}/epil.nc")
        >>> again.status.values.tolist()
        ['converged', 'converged']
        """
        about = {"log_marginal": self.log_marginal, "error": self.error, "status": self.status}
        about["reason"] = self.reasons
        groups = {
            "/": xr.Dataset(attrs={"method": saving.pack_method(self.method)}),
            "/fits": xr.Dataset(
                about | {"df": ((DIM, "term"), self._df)}, attrs=self.settings._asdict()
            ),
            "/estimates": self.estimates,
            "/se": self.se,
            "/terms": storage.from_frame(self._terms),
        }
        storage.write(groups, path, "fits")

    @classmethod
    def from_groups(cls, groups: Mapping[str, xr.Dataset]) -> Fits:
        about, method = groups["/fits"], saving.unpack_method(groups["/"].attrs["method"])
        return cls(
            groups["/estimates"],
            groups["/se"],
            about["log_marginal"],
            about["error"],
            about["status"],
            about["reason"],
            method,
            Settings(**about.attrs),
            storage.to_frame(groups["/terms"]),
            about["df"].to_numpy(),
        )

    def _page(self) -> Page:
        counts = self.status.to_series().value_counts()
        errors = self.settings.options.rule(is_linear=False)
        lines = {
            "Responses": f"{len(self):,}",
            "Method": repr(self.method),
            "Errors": errors + ", cluster-robust" * self.settings.robust,
            "Status": ", ".join(f"{counts[x]:,} {x}" for x in SEVERITY if x in counts),
        }
        table = self.summary().query("role == 'fixed'")
        found = {"tested": table["p"].notna(), "p < 0.05": table["p"] < 0.05}
        found["q < 0.05"] = table["q"] < 0.05
        totals = pd.DataFrame(found).groupby(table["term"], sort=False).sum().map("{:,}".format)
        return Page("Mixed model fits", lines, {"Fixed effects": totals} if len(totals) else {}, ())

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def false_discovery_rates(p: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's (1995), among the p-values that are not NaN."""
    from scipy.stats import false_discovery_control  # slow to import

    q, is_tested = np.full(len(p), np.nan), ~np.isnan(p)
    if is_tested.any():
        q[is_tested] = false_discovery_control(p[is_tested])
    return q
