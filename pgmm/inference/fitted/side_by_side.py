"""Several fits in one table, as a journal prints them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice, check_count
from pgmm.inference.errors.options import Ddf
from pgmm.inference.fitted.fit import Fit
from pgmm.results.ratios import plural
from pgmm.results.sections import DISPERSION, SECTIONS, ZERO, sections
from pgmm.results.table import captioned, listed, sentences

type Fits = Sequence[Fit] | Mapping[Hashable, Fit]


def table(
    fits: Fit | Fits,
    *,
    show: Literal["se", "interval"] = "se",
    exponentiate: bool = False,
    digits: int = 3,
    prob: float = 0.95,
    ddf: Ddf | None = None,
    robust: bool | None = None,
) -> pd.DataFrame:
    """A column for each fit: its estimates and variances, its sizes, and its AIC.

    ``ΔAIC`` is the difference from the lowest. It is left out unless all are maxima of the
    likelihood for the same responses. A DataFrame's own ``to_latex``, ``to_html`` and ``to_excel``
    take the table to a paper.

    Parameters
    ----------
    fits
        A list, or a dict whose keys head the columns.
    show
        What follows each estimate in brackets: its standard error, or its Wald interval.
    digits
        The decimals. A number too small for them keeps two significant digits.
    exponentiate, prob, ddf, robust
        As in `Fit.summary`.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("sleepstudy")
    >>> terms = {"intercepts": "(1 | subject)", "slopes": "(days | subject)"}
    >>> fits = {
    ...     name: pgmm.fit(pgmm.models.glmm(f"reaction ~ days + {term}", data, "gaussian"))
    ...     for name, term in terms.items()
    ... }
    >>> pgmm.table(fits, digits=1).loc[["days", "ΔAIC"]].to_numpy().tolist()
    [['10.5 (0.8)', '10.5 (1.5)'], [38.14, 0.0]]
    """
    check_choice("show", show, ("se", "interval"))
    check_count("digits", digits, 15)
    named = by_name([fits] if isinstance(fits, Fit) else fits, Fit, "table")
    parameters, columns = dict[str, str](), dict[Hashable, dict[str, Any]]()
    for name, fit in named.items():
        summary = fit.summary(robust, ddf=ddf, prob=prob, exponentiate=exponentiate)
        rows = sections(fit.facts).join(summary)
        is_apart = rows["section"].isin([ZERO, DISPERSION]) & (rows["label"] != rows.index)
        labels = rows["label"].mask(is_apart, rows["section"] + ": " + rows["label"])
        parameters |= dict(zip(labels, rows["section"], strict=True))
        cells = (_cell(row, show, digits) for row in rows.itertuples())
        columns[name] = dict(zip(labels, cells, strict=True))
    order = sorted(parameters, key=lambda label: SECTIONS.index(parameters[label]))
    estimates = pd.DataFrame(
        {name: pd.Series(x, dtype=object).reindex(order) for name, x in columns.items()}
    )
    about, remark = _about(named, exponentiate, ddf, robust)
    found = pd.concat([estimates, about]).astype(object)
    brackets = "standard errors" if show == "se" else f"{100 * prob:g}% Wald intervals"
    caption = sentences(
        f"estimates, with {brackets}", "AIC rests on the unrestricted likelihood", remark
    )
    return captioned(found.where(found.notna(), ""), caption, prob=prob)


def by_name(given: Any, kind: Any, verb: str) -> dict[Hashable, Any]:
    """The members of a list or a dict, each of which must be of this ``kind``."""
    is_many = isinstance(given, Mapping | list | tuple) or hasattr(given, "__next__")
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given if is_many else [], 1)
    named = {f"({key})" if not isinstance(given, Mapping) else key: x for key, x in pairs}
    if not named or not all(isinstance(x, kind) for x in named.values()):
        raise TypeError(f"pgmm.{verb} takes a list or a dict of fits, as pgmm.fit gives them.")
    return named


def _about(
    fits: Mapping[Hashable, Fit], exponentiate: bool, ddf: Ddf | None, robust: bool | None
) -> tuple[pd.DataFrame, str]:
    """The rows under the estimates, and why there is no ΔAIC if there is none."""

    def row(read: Any) -> list[Any]:
        return [read(fit) for fit in fits.values()]

    # These are shown only where the fits differ, or the reader could not otherwise know.
    labels = {
        "Response": row(lambda fit: fit.facts.response_name),
        "Family": row(lambda fit: fit.facts.heading.get("Family", "")),
        "Estimates": row(lambda fit: "restricted" if fit.reml else "unrestricted"),
    }
    rows = {name: values for name, values in labels.items() if len(set(values)) > 1}
    rows["Errors"] = row(lambda fit: fit._name_of_errors(ddf, robust))
    if exponentiate:
        rows["Ratios"] = row(lambda fit: plural(fit.facts.ratios.get("beta", ["ratio"])[0]))
    if set(statuses := row(lambda fit: fit.status)) != {"converged"}:
        rows["Status"] = statuses
    rows["Rows"] = row(lambda fit: int(n) if (n := fit.facts.rows).is_integer() else n)
    for name in dict.fromkeys(name for fit in fits.values() for name in fit.facts.clusters):
        sizes = (fit.facts.groups.get(name, [""])[0] for fit in fits.values())
        rows[f"Levels of {name.removeprefix('u_')}"] = list(sizes)
    rows["Parameters"] = row(lambda fit: fit.facts.parameters)
    rows["Log likelihood"] = row(lambda fit: round(fit.log_marginal.value, 2))
    rows["AIC"], remark = row(lambda fit: round(fit.aic, 2)), _incomparable(fits)
    if len(fits) > 1 and not remark:
        lowest = min(row(lambda fit: fit.aic))
        rows["ΔAIC"] = row(lambda fit: round(fit.aic - lowest, 2))
    rows["BIC"] = row(lambda fit: round(fit.bic, 2))
    return pd.DataFrame(list(rows.values()), list(rows), list(fits), dtype=object), remark


def _incomparable(fits: Mapping[Hashable, Fit]) -> str:
    responses = [fit.facts.response for fit in fits.values()]
    keys = {
        (x["values"], tuple(x["discrete"]), fit.facts.rows)
        for x, fit in zip(responses, fits.values(), strict=True)
    }
    if len(keys) > 1:
        return "it cannot be compared, because the fits are to different rows or responses"
    lacking = [
        str(name)
        for name, fit in fits.items()
        if fit.status == "failed" or not fit.method.has_likelihood
    ]
    return (
        f"it cannot be compared, because {listed(lacking)} found no maximum of that"
        if lacking
        else ""
    )


def _cell(row: Any, show: str, digits: int) -> str:
    def number(x: float) -> str:
        return f"{x:z.{digits}f}" if x == 0 or 10.0**-digits <= abs(x) < 1e9 else f"{x:.2g}"

    if np.isnan(row.estimate):
        return "not identified"
    if np.isnan(row.se):
        return number(row.estimate)
    spread = number(row.se) if show == "se" else f"{number(row.lower)} to {number(row.upper)}"
    return f"{number(row.estimate)} ({spread})"
