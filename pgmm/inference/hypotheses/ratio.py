"""The likelihood-ratio test between nested fits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from pgmm.inference.fitted.fit import Fit
from pgmm.inference.hypotheses.fixed import calibration
from pgmm.inference.hypotheses.nesting import judge_nesting

_EXACT = 0.01  # an integration error that no test notices
_ASYMPTOTIC = (
    "The p-value is a large-sample one, and may be too small with few clusters. The better one "
    "needs fits that differ only in fixed effects of the mean, and that have their models."
)


@dataclass(frozen=True)
class RatioTest:
    """Twice the log likelihood ratio, with ``df`` parameters fixed, ``boundary`` at an end.

    ``pvalue`` holds its size with few clusters. ``pvalue_asymptotic`` is from chi-squared(df), as
    R's ``anova`` prints it.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("sleepstudy")
    >>> formulas = "reaction ~ days + (1 | subject)", "reaction ~ days + (days | subject)"
    >>> fits = [pgmm.fit(pgmm.models.glmm(each, data, "gaussian")) for each in formulas]
    >>> test = pgmm.likelihood_ratio(*fits)
    >>> round(test.statistic, 1), test.df, test.boundary
    (42.1, 2, 1)
    """

    statistic: float
    df: int
    boundary: int
    pvalue: float
    pvalue_asymptotic: float
    messages: tuple[str, ...] = ()

    def __repr__(self) -> str:
        parts = f"statistic={self.statistic:.4f}, df={self.df}, boundary={self.boundary}"
        pvalues = f"pvalue={self.pvalue:.3g}, pvalue_asymptotic={self.pvalue_asymptotic:.3g}"
        return "\n".join([f"RatioTest({parts}, {pvalues})", *self.messages])


def likelihood_ratio(first: Fit, second: Fit, *, boundary: int | None = None) -> RatioTest:
    """Test the smaller of two nested fits against the larger. Their order does not matter.

    The statistic is always that of the unrestricted maxima. For fixed effects it is referred to an
    F distribution with Satterthwaite's df, which is exact in a balanced Gaussian design. Otherwise
    it is referred to chi-squared(df). If the smaller model puts a parameter at the end of its
    range, as a variance of zero does, that becomes an equal mixture with chi-squared(df - 1) (Self
    and Liang, 1987). With several such parameters this is conservative.

    Parameters
    ----------
    boundary
        How many parameters are at an end. By default, the rank that the effects' covariances lose,
        and one for each parameter that the family loses.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("epil")
    >>> formulas = "seizures ~ 1 + (1 | subject)", "seizures ~ V4 + (1 | subject)"
    >>> fits = [pgmm.fit(pgmm.models.glmm(text, data, "poisson")) for text in formulas]
    >>> round(pgmm.likelihood_ratio(*fits).pvalue, 3)
    0.003
    """
    if not (isinstance(first, Fit) and isinstance(second, Fit)):
        raise TypeError("likelihood_ratio takes two results of pgmm.fit.")
    small, large = sorted((first, second), key=lambda fit: fit.facts.parameters)
    messages = _check(small, large)
    df = large.facts.parameters - small.facts.parameters
    statistic = 2 * (large.log_marginal.value - small.log_marginal.value)
    error = np.nansum([small.log_marginal.error, large.log_marginal.error])
    if not df or statistic < -2 * _EXACT or not (nesting := judge_nesting(small, large)).is_nested:
        raise ValueError(
            "Neither fit is a special case of the other, so their likelihood ratio has no known "
            "distribution. Compare their aic."
        )
    messages += nesting.messages
    if boundary is None:
        boundary = min(nesting.boundary, df)
    if boundary not in range(df + 1):
        raise ValueError(f"boundary must be a whole number from 0 to {df}, not {boundary!r}.")
    statistic = statistic if statistic > 1e-4 else 0.0
    tails = [chdtrc(k, statistic) if k else 0.0 for k in (df, df - bool(boundary))]
    if boundary > 1:
        messages.append(
            f"With {boundary} parameters on the boundary, the p-value is an upper bound."
        )
    if error > 5 * _EXACT:
        messages.append(f"Integration error may move the statistic by up to {2 * error:.2g}.")
    pvalue = float(np.mean(tails)) if statistic else 1.0
    if not boundary and (found := calibration(small, large, df)):
        pvalue = found.pvalue(statistic, df)
    elif large.facts.is_fixed.sum() > small.facts.is_fixed.sum():
        messages.append(_ASYMPTOTIC)
    return RatioTest(statistic, df, boundary, pvalue, float(chdtrc(df, statistic)), tuple(messages))


def _check(small: Fit, large: Fit) -> list[str]:
    """Refuse likelihoods that cannot be compared, and say what could not be checked."""
    for fit in (small, large):
        fit.method.require("log_marginal")
        if fit.status == "failed":
            raise ValueError(f"One of the fits failed. {' '.join(fit.messages)}")
    a, b = small.facts.response, large.facts.response
    if small.facts.rows != large.facts.rows:
        raise ValueError(
            f"The fits are to different rows: {small.facts.rows:.12g} and {large.facts.rows:.12g}. "
            "Drop the rows that either model cannot use, and fit both again."
        )
    if any(a[key] and b[key] and a[key] != b[key] for key in ("values", "index", "discrete")):
        raise ValueError(
            "The fits are to different rows or responses, or one has a density where the other has "
            "a probability. Fit both to the same rows, in the same order."
        )
    is_exact = all(fit.log_marginal.error < _EXACT for fit in (small, large))
    if repr(small.method) != repr(large.method) and not is_exact:
        raise ValueError(
            f"The fits are by {small.method!r} and {large.method!r}, whose errors differ. Fit both "
            f"with {large.method!r}."
        )
    if a["values"] and b["values"]:
        return []
    return ["A Potential hides its responses, so only the numbers of rows were compared."]
