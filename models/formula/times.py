"""What the time of a series means: which labels are distances, and which are equal steps."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
import pandas as pd

from .columns import Values, coded, factor, recode, spell
from .parser import Call, Name, Node

MOST_STEPS = 10_000  # in the shortest gap between two times
_DAY = pd.Timedelta(days=1)
_ISO_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.*)?"
_NUMBERED = r"(\D*)(\d+)(\D*)"
_ADVICE = "Give the times as numbers or dates, or as a pandas Categorical with its levels in order."


@dataclass(frozen=True, eq=False)
class Clock:
    """Turns the labels of times into numbers.

    Numbers stand for themselves, and dates for days. The levels of a Categorical are equal steps.

    Attributes
    ----------
    labels, times
        Those that were fitted, in order, and their numbers.
    number_of
        Gives the number of each of some labels, or NaN for one that is no time.
    """

    label: str
    labels: pd.Index
    times: np.ndarray
    number_of: Callable[[pd.Index], np.ndarray]

    @classmethod
    def of(cls, time: Node, values: Values, categoricals: Collection[str]) -> "Clock":
        """From the fitted rows. ``categoricals`` are the columns that were given as such."""
        if values.ndim > 1:
            raise ValueError(f"The time {time.label!r} must be one column.")
        labels = coded(values)[1]
        if has_declared_levels(time, categoricals) and isinstance(values, pd.Categorical):
            _check_not_sorted_as_text(time, values)
            number_of: Callable = partial(_position, values.categories)
        else:
            number_of = _reading_of(time, labels)
        order = np.argsort(times := number_of(labels))
        if len(np.unique(times)) < 2:
            raise ValueError(f"{time.label!r} has only the time {labels[0]}. Remove its term.")
        first = order[np.append(True, np.diff(times[order]) > 0)]
        return cls(time.label, labels[first], times[first], number_of)

    def read(self, values: Values) -> np.ndarray:
        """Each row's time as a number."""
        values = factor(values)
        return np.append(self.number_of(values.categories), np.nan)[values.codes]

    def steps(self, times: np.ndarray, term: str) -> np.ndarray:
        """Times from the first, in units of the step. They are whole for the fitted ones."""
        steps = (times - self.times[0]) / self._step(term)
        return np.where(np.abs(steps - np.rint(steps)) < 1e-3, np.rint(steps), steps)

    def _step(self, term: str) -> float:
        """The greatest common divisor of the gaps between the fitted times."""
        gaps = np.diff(self.times)
        ratios, steps = gaps / gaps.min(), 1
        while (off := np.abs(steps * ratios - np.rint(steps * ratios)) > 1e-6).any():
            more = Fraction(steps * ratios[off][0]).limit_denominator(MOST_STEPS).denominator
            steps *= more
            if more == 1 or steps > MOST_STEPS:
                raise ValueError(
                    f"In {term!r} the times are not whole numbers of a common step. Round them, "
                    "or use ou(time | group), which takes any times."
                )
        return float((self.times[-1] - self.times[0]) / np.rint(steps * ratios).sum())


def has_declared_levels(time: Node, categoricals: Collection[str]) -> bool:
    """Whether the user has put the levels in order, in the data or in the formula."""
    for node in time.walk():
        if isinstance(node, Name) and node.name in categoricals:
            return True
        if isinstance(node, Call) and node.function == "cut":
            return True
        if isinstance(node, Call) and node.function in ("factor", "ordered"):
            has_levels = len(node.arguments) > 1 or "levels" in dict(node.options)
            if has_levels or "labels" in dict(node.options):
                return True
    return False


def _reading_of(time: Node, labels: pd.Index) -> Callable[[pd.Index], np.ndarray]:
    """How to read labels whose order nobody declared."""
    kind, texts = labels.inferred_type, [spell(x).strip() for x in labels[:1000].tolist()]
    if kind == "period":
        return partial(_periods, labels.dtype)
    if kind.startswith("timedelta"):
        return _days
    if kind.startswith("date") or all(re.fullmatch(_ISO_DATE, text) for text in texts):
        return partial(_days_since, _dates(labels).min())
    if not np.isnan(_numbers(labels)).any():
        return _numbers
    # Text is sorted. That is its order for "visit1", "visit2" and so on, and two have no order.
    numbers = _numbers_within(labels)
    if numbers is None and all(len(text) == 1 for text in texts):
        numbers = np.array([ord(text) for text in texts])
    gaps = np.zeros(1) if numbers is None else np.diff(numbers)
    if len(labels) <= 2 or (gaps[0] > 0 and (gaps == gaps[0]).all()):
        return partial(_position, labels)
    if (gaps > 0).all():
        raise ValueError(
            f"The times {time.label!r} are the text {_listed(labels)}, which may mean equal steps "
            f"or the distances between those numbers. {_ADVICE}"
        )
    raise _out_of_order(time, labels)


def _check_not_sorted_as_text(time: Node, values: pd.Categorical) -> None:
    """``astype("category")`` sorts text, and so puts week 10 before week 2, and April first."""
    levels = values.categories
    if levels.inferred_type != "string" or len(levels) < 3 or not levels.is_monotonic_increasing:
        return
    readings = [_numbers_within(levels), _numbers(levels)]
    for layout in ("%b", "%B", "%d/%m/%Y", "%d.%m.%Y", "%m/%d/%Y"):
        readings.append(_days_since(pd.Timestamp(0, tz="UTC"), levels, layout))
    orders = [np.diff(x) for x in readings if x is not None and not np.isnan(x).any()]
    if orders and not any((gaps > 0).all() for gaps in orders):
        raise _out_of_order(time, levels)


def _out_of_order(time: Node, labels: pd.Index) -> ValueError:
    return ValueError(
        f"The times {time.label!r} are sorted as text, in the order {_listed(labels)}. {_ADVICE}"
    )


def _listed(labels: pd.Index) -> str:
    return ", ".join(map(spell, labels[:6].tolist())) + ", ..." * (len(labels) > 6)


def _numbers_within(labels: pd.Index) -> np.ndarray | None:
    """Those in labels that differ only by a number."""
    parts = [re.fullmatch(_NUMBERED, spell(label)) for label in labels.tolist()]
    if not all(parts) or len({part.group(1, 3) for part in parts if part}) > 1:
        return None
    return np.array([float(part[2]) for part in parts if part])


def _position(levels: pd.Index, labels: pd.Index) -> np.ndarray:
    codes = recode(pd.Categorical.from_codes(np.arange(len(labels)), labels), levels)
    return np.where(codes >= 0, codes, np.nan)


def _numbers(labels: pd.Index) -> np.ndarray:
    if labels.dtype.kind in "mM":
        return np.full(len(labels), np.nan)
    return np.asarray(pd.to_numeric(labels, errors="coerce"), float)


def _dates(labels: pd.Index, layout: str = "ISO8601") -> pd.Index:
    return pd.to_datetime(labels.astype(str), errors="coerce", format=layout, utc=True)


def _days_since(origin: pd.Timestamp, labels: pd.Index, layout: str = "ISO8601") -> np.ndarray:
    return np.asarray((_dates(labels, layout) - origin) / _DAY, float)


def _days(labels: pd.Index) -> np.ndarray:
    return np.asarray(pd.to_timedelta(labels, errors="coerce") / _DAY, float)


def _periods(dtype: pd.PeriodDtype, labels: pd.Index) -> np.ndarray:
    return np.asarray(pd.PeriodIndex(labels, dtype=dtype).asi8, float)
