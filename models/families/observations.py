"""Read a response, and check it against the values that its family can take."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..formula.columns import Values, check, drop_unused, factor

ANSWERS = {
    **dict.fromkeys(("no", "n", "false", "0"), 0.0),
    **dict.fromkeys(("yes", "y", "true", "1"), 1.0),
}
MAX_CATEGORIES = 100


@dataclass(frozen=True)
class Observations:
    """The response of each row.

    A binomial one has `trials`, a censored one the `limit` of its follow-up, and a factor `levels`.
    """

    y: np.ndarray
    trials: np.ndarray | None = None
    limit: np.ndarray | None = None
    levels: pd.Index | None = None
    note: str | None = None


@dataclass(frozen=True)
class Given:
    """A response as the formula evaluates it.

    ``function`` is its outermost one, ``levels`` are those fitted before, and ``zero_advice`` says
    how to let a positive response be zero, or is ``None`` where it may.
    """

    family: str
    label: str
    function: str | None
    values: Values = field(repr=False)
    index: pd.Index = field(repr=False)
    levels: pd.Index | None
    zero_advice: str | None

    @property
    def subject(self) -> str:
        return f"The {self.family} response {self.label!r}"

    def check(self, valid: np.ndarray, rule: str) -> None:
        check(valid, self.values, self.index, f"{self.subject} must be {rule}")

    def numbers(self, pair: str | None = None) -> np.ndarray:
        """One column of finite numbers, or two if they come from the function ``pair``."""
        values = self.values
        if isinstance(values, pd.Categorical):
            raise ValueError(
                f"{self.subject} must be a number, but row {self.index[0]} has {values[0]!r}."
            )
        if values.ndim == 2 and (self.function != pair or values.shape[1] != 2):
            raise ValueError(
                f"{self.subject} must be one column. cbind(successes, failures) is for "
                "family='binomial' or 'betabinomial', and Surv() for 'weibull' or 'lognormal'."
            )
        self.check(np.isfinite(values), "finite")
        return np.array(values, float)

    def above_zero(self, values: np.ndarray, rule: str) -> None:
        if self.zero_advice is None:
            self.check(values >= 0, f"zero or {rule}")
        else:
            self.check(values > 0, rule + (self.zero_advice if values.min() == 0 else ""))


def real(given: Given) -> Observations:
    return Observations(given.numbers())


def positive(given: Given) -> Observations:
    given.above_zero(y := given.numbers(), "positive")
    return Observations(y)


def proportion(given: Given) -> Observations:
    given.above_zero(y := given.numbers(), "above 0")
    advice = " (ones need family='ordered_beta')" if y.max() == 1 else ""
    given.check(y < 1, "below 1" + advice)
    return Observations(y)


def amount(given: Given) -> Observations:
    given.check((y := given.numbers()) >= 0, "zero or positive")
    return Observations(y)


def proportion_with_ends(given: Given) -> Observations:
    y = given.numbers()
    given.check((y >= 0) & (y <= 1), "from 0 to 1")
    return Observations(y)


def duration(given: Given) -> Observations:
    """Positive numbers, or ``Surv(time, event)``, where a time without its event is censored."""
    values = given.numbers("Surv")
    if values.ndim == 1:
        return positive(given)
    time, event = values[:, 0].copy(), values[:, 1]
    given.check(time > 0, "a positive time")
    if event.max() == 2 and event.min() >= 1:  # R also takes 1 for censored and 2 for the event
        event = event - 1
    given.check((event == 0) | (event == 1), "a time, and an event that is 0 or 1")
    return Observations(time, limit=_follow_up(time, event == 1))


def _follow_up(time: np.ndarray, has_event: np.ndarray) -> np.ndarray:
    """When each row was censored, or would have been.

    Any time after its event gives a row the same likelihood. For simulation it gets a quantile of
    the Kaplan-Meier estimate of the later censoring times, as in a conditional bootstrap.
    """
    ends, counts = np.unique(time[~has_event], return_counts=True)
    followed = counts + len(time) - np.searchsorted(np.sort(time), ends, "right")
    still_followed = np.cumprod(1 - counts / followed)
    at_event = np.append(1, still_followed)[np.searchsorted(ends, time, "right")]
    chance = np.random.default_rng(0).random(len(time))
    later = np.searchsorted(-still_followed, -chance * at_event, "right")
    return np.where(has_event, np.append(ends, np.inf)[later], time)


def counts(given: Given, pair: str | None = None) -> Observations:
    values = given.numbers(pair)
    # The tolerance admits counts that were computed, such as a proportion times its trials.
    whole = np.rint(values)
    valid = (abs(values - whole) < 1e-8) & (whole >= 0) & (whole < 2.0**62)
    given.check(valid, "whole and not negative")
    return Observations(whole.astype(np.int64))


def positive_counts(given: Given) -> Observations:
    found = counts(given)
    given.above_zero(found.y, "positive")
    return found


def binary(given: Given) -> Observations:
    if not isinstance(given.values, pd.Categorical):
        y = given.numbers()
        advice = "counts need a binomial cbind(successes, failures), or their trials as weights"
        given.check((y == 0) | (y == 1), f"0 or 1 ({advice})")
        return Observations(y.astype(np.int64))
    values = drop_unused(given.values)
    found, levels = values.categories, given.levels
    answers = found.astype(str).str.strip().str.lower().map(ANSWERS).to_numpy(float)
    success: Any
    if levels is None and not np.isnan(answers).any():
        y, success = answers[values.codes].astype(np.int64), next(iter(found[answers == 1]), "yes")
    else:
        levels = found if levels is None else levels
        if len(levels) != 2:
            raise ValueError(f"{given.subject} must have two levels, but has {list(levels[:6])}.")
        y, success = _codes(given, values, levels), levels.tolist()[1]
    return Observations(y, levels=levels, note=f"{given.label} = {success!r} is the success.")


def successes(given: Given) -> Observations:
    if given.values.ndim == 1:
        found = binary(given)
        return Observations(found.y, np.ones_like(found.y), levels=found.levels, note=found.note)
    both = counts(given, "cbind").y
    return Observations(both[:, 0].copy(), both.sum(axis=1))


def shares_of_trials(given: Given, trials: np.ndarray) -> Observations:
    """A binomial proportion whose weights are its trials, as R's ``glm`` takes it."""
    share = given.numbers()
    given.check((share >= 0) & (share <= 1), "a proportion, or cbind(successes, failures)")
    check(trials % 1 == 0, trials, given.index, "weights are the trials, so they must be whole")
    # A proportion may have been rounded to three decimals, but must leave no doubt of its count.
    gap = abs(share * trials - np.rint(share * trials))
    given.check(gap <= np.minimum(5.1e-4 * trials, 0.25), "a whole number divided by its weight")
    return Observations(np.rint(share * trials).astype(np.int64), trials.astype(np.int64))


def ordered_levels(given: Given) -> Observations:
    values = given.values
    is_text = isinstance(values, pd.Categorical) and values.categories.dtype.kind not in "iuf"
    if is_text and given.levels is None and not getattr(values, "ordered", False):
        raise ValueError(
            f"{given.subject} has no order. Give numbers, an ordered pandas Categorical, or "
            f'ordered({given.label}, levels = c("low", "high")).'
        )
    return _levels(given, sort=not getattr(values, "ordered", False))


def unordered_levels(given: Given) -> Observations:
    found = _levels(given, sort=False)
    assert found.levels is not None
    note = f"Each level of {given.label} is set against {found.levels.tolist()[0]!r}."
    return Observations(found.y, levels=found.levels, note=note)


def _levels(given: Given, sort: bool) -> Observations:
    if not isinstance(given.values, pd.Categorical):
        given.numbers()
    values, levels = drop_unused(factor(given.values)), given.levels
    if levels is None:
        levels = values.categories.sort_values() if sort else values.categories
    if len(levels) < 2:
        raise ValueError(f"{given.subject} needs at least two levels, but has only {levels[0]}.")
    if len(levels) > MAX_CATEGORIES:
        raise ValueError(
            f"{given.subject} has {len(levels)} levels, and the limit is {MAX_CATEGORIES}. Merge "
            "levels, or use a family for numbers."
        )
    return Observations(_codes(given, values, levels), levels=levels)


def _codes(given: Given, values: pd.Categorical, levels: pd.Index) -> np.ndarray:
    codes = levels.get_indexer(values.categories)[values.codes]
    given.check(codes >= 0, f"one of {list(levels)}")
    return codes.astype(np.int64)
