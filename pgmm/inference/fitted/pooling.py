"""Rubin's rules, for fits to imputed data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pgmm.inference.errors.options import Ddf
from pgmm.inference.fitted.fit import Fit
from pgmm.inference.fitted.side_by_side import by_name
from pgmm.results.ratios import log_ratios, named_ratios
from pgmm.results.sandwich import Listed
from pgmm.results.table import captioned, sentences
from pgmm.results.wald import t_quantile, t_tails


def pool(
    fits: Sequence[Fit | pd.DataFrame] | Mapping[Hashable, Fit | pd.DataFrame],
    *,
    prob: float = 0.95,
    exponentiate: bool = False,
    ddf: Ddf | None = None,
    robust: bool | None = None,
) -> pd.DataFrame:
    """Combine one model's fits to several imputations into the table of `Fit.summary`.

    Each estimate is the mean of the fits', and its variance adds that between them. The ``df`` are
    Barnard and Rubin's, from the mean of the fits' own. ``fmi`` is the fraction of missing
    information.

    Parameters
    ----------
    fits
        Two or more. In their place, the same table of `Fit.means`, `Fit.contrasts` or `Fit.trends`
        from each gives that table pooled, with no adjustment for the number of comparisons.
    prob, exponentiate, ddf, robust
        As in `Fit.summary`. For tables, give the last three when you make them.

    Examples
    --------
    >>> import numpy as np, pgmm
    >>> data, rng = pgmm.models.load("sleepstudy"), np.random.default_rng(1)
    >>> imputed = [data.assign(age=rng.normal(40, 5, 180)) for _ in range(5)]
    >>> formula = "reaction ~ days + age + (1 | subject)"
    >>> fits = [pgmm.fit(pgmm.models.glmm(formula, each, "gaussian")) for each in imputed]
    >>> round(float(pgmm.pool(fits).loc["beta[days]", "estimate"]), 1)
    10.5
    """
    named = by_name(fits, Fit | pd.DataFrame, "pool")
    members = list(named.values())
    if len(members) < 2:
        raise ValueError("Pooling needs the fits to at least two imputations.")
    if all(isinstance(x, pd.DataFrame) for x in members):
        if exponentiate or ddf is not None or robust is not None:
            raise ValueError("Give exponentiate=, ddf= and robust= when you make the tables.")
        return _pool_tables(members, prob)
    _check_alike(by_name(named, Fit, "pool"))
    facts, spreads = members[0].facts, [fit._wald(ddf, robust).each() for fit in members]
    estimates = [fit.facts.table["estimate"] for fit in members]
    estimate, variance, df, fmi = rubin(*map(np.array, (estimates, *zip(*spreads, strict=True))))
    logs = log_ratios(facts.table, facts.ratios) if exponentiate else None
    pooled = replace(facts, columns=facts.columns | {"estimate": estimate})
    table = pooled.summary(Listed(np.diag(variance), df), prob, logs).assign(fmi=fmi)
    ratios = named_ratios(facts.ratios) if exponentiate else ""
    return captioned(table, sentences(_how(len(members), prob), ratios))


@np.errstate(divide="ignore", invalid="ignore")
def rubin(estimates: np.ndarray, variances: np.ndarray, dfs: np.ndarray) -> tuple[np.ndarray, ...]:
    """The estimate, its variance, its df and its missing information, from (imputation, ...)."""
    count, complete = len(estimates), dfs.mean(axis=0)
    between = (1 + 1 / count) * estimates.var(axis=0, ddof=1)
    total = variances.mean(axis=0) + between
    missing = between / total
    observed = complete * (1 - 2 / (complete + 3)) * (1 - missing)
    df = 1 / (missing**2 / (count - 1) + 1 / observed)
    return estimates.mean(axis=0), total, df, missing + (1 - missing) * 2 / (df + 3)


def _check_alike(fits: Mapping[Hashable, Fit]) -> None:
    first = next(iter(fits.values())).facts
    for name, fit in fits.items():
        if fit.status == "failed":
            raise ValueError(f"The fit {name} has failed, so it has no estimates to pool.")
        models = (
            ["".join(text.split()) for text in x.heading.values()] for x in (first, fit.facts)
        )
        if not first.table.index.equals(fit.facts.table.index) or next(models) != next(models):
            differing = list(first.table.index.symmetric_difference(fit.facts.table.index))
            detail = f" Only one of them has {differing[0]!r}." if differing else ""
            raise ValueError(
                f"The fit {name} is of another model than the first.{detail} Fit one formula to "
                "each imputation, with the same levels in each factor."
            )


def _pool_tables(tables: list[pd.DataFrame], prob: float) -> pd.DataFrame:
    """Ratios are pooled as their logs."""
    first, key = tables[0], "mean" if "mean" in tables[0] else "estimate"
    kinds = {table.attrs.get("quantity") for table in tables}
    if None in kinds or len(kinds) > 1 or not all(x.index.equals(first.index) for x in tables):
        raise ValueError(
            "Give the fits, or the same table of means, contrasts or trends from each."
        )
    estimates, se, dfs = (np.array([x[name] for x in tables]) for name in (key, "se", "df"))
    if is_ratio := bool(first.attrs.get("ratio")):
        estimates, se = np.log(estimates), se / estimates
    estimate, variance, df, fmi = rubin(estimates, se**2, dfs)
    se, p = np.sqrt(variance), t_tails(estimate / np.sqrt(variance), df)
    ends = estimate + np.array([[-1], [1]]) * t_quantile(prob, df) * se
    if is_ratio:
        estimate, se, ends = np.exp(estimate), np.exp(estimate) * se, np.exp(ends)
    columns = {key: estimate, "se": se, "df": df, "lower": ends[0], "upper": ends[1]}
    table = pd.DataFrame(columns | ({"p": p} if "p" in first else {}) | {"fmi": fmi}, first.index)
    remark = "not adjusted for the number of comparisons" if "adjust" in first.attrs else ""
    caption = sentences(
        first.attrs["quantity"] + first.attrs["which"], _how(len(tables), prob), remark
    )
    return captioned(table, caption, prob=prob)


def _how(count: int, prob: float) -> str:
    return f"pooled over {count} imputations by Rubin's rules, with {100 * prob:g}% intervals"
