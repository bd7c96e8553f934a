"""``matern(x, y)``: a Gaussian field with Matérn's correlation, at each distinct place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from pytensor.tensor import TensorVariable
from scipy import special

from pgmm.precision.fields import ExactField, Places, VecchiaField

from ..formula.columns import spell
from ..formula.syntax import TermCall
from ..formula.timeline import NewLevels
from .contract import PenalisedTerm, TermDesign, TermRows, settings_of
from .correlated import Correlated, range_prior

NEIGHBOURS, FEWER_NEIGHBOURS, MANY_PLACES = 30, 20, 5000  # half as many serve one coordinate
MOST_EXACT = 500  # places in a copy whose correlations are not approximated
_MOST_EXACT_PAIRS = 1_000_000  # in all copies
MOST_NEIGHBOURS = 100
MOST_PLACES = 200_000
_MOST_WORK = MOST_PLACES * FEWER_NEIGHBOURS**2  # places times the square of their neighbours
_HIGHEST_CORRELATION = 0.99  # between opposite corners
LARGEST_NU = 5.0  # a smoother field's correlations are singular in floating point


def matern(nu: float, distances: np.ndarray, length: float) -> tuple[np.ndarray, np.ndarray]:
    """The correlation at ``a = sqrt(2 nu) distance / range``, and its slope in the range."""
    a = np.sqrt(2 * nu) / length * distances
    if nu in (0.5, 1.5, 2.5):
        decay = np.exp(-a)
        if nu == 0.5:
            return decay, a * decay / length
        if nu == 1.5:
            return (1 + a) * decay, a**2 * decay / length
        return (1 + a + a**2 / 3) * decay, a**2 * (1 + a) * decay / (3 * length)
    a = a.clip(1e-50, 1e3)
    power = 2 ** (1 - nu) / special.gamma(nu) * a**nu
    correlation = np.where(distances > 0, power * special.kv(nu, a), 1)
    return correlation, np.where(distances > 0, power * a * special.kv(nu - 1, a) / length, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Matern(PenalisedTerm):
    """A factor in ``by=`` gives independent copies with the same parameters; a number, a slope."""

    call: TermCall
    field: ExactField | VecchiaField
    copies: pd.Index | None

    def design(self, rows: TermRows) -> TermDesign:
        fitted, keys = self.field.places, _keys(self.call, rows)
        known = pd.MultiIndex.from_arrays([fitted.copy.astype(float), *fitted.coordinates.T])
        index = known.get_indexer(pd.MultiIndex.from_arrays(list(keys.T)))
        if not (is_new := index < 0).any():
            return TermDesign(index, _slopes(self.call, rows))
        new, codes = _places(keys[is_new])
        index[is_new] = len(fitted) + codes
        new_levels = NewLevels(len(new), "range", self.field.kriging(new))
        return TermDesign(index, _slopes(self.call, rows), new_levels=new_levels)


def learn_matern(call: TermCall, rows: TermRows) -> list[tuple[PenalisedTerm, TermDesign]]:
    if call.group or not 1 <= len(call.variables) <= 3:
        raise ValueError(
            f"{call.label!r} needs one to three coordinates, as in matern(x, y). For a copy of "
            "the field in each group, write matern(x, y, by = group)."
        )
    nu, neighbours = _settings(call)
    places, index = _places(_keys(call, rows))
    sizes = np.bincount(places.copy)
    if sizes.max() < 3 or len(places) > MOST_PLACES:
        raise ValueError(
            f"{call.label!r} has {len(places):,} distinct places, and needs from 3 in a copy to "
            f"{MOST_PLACES:,} in all." + " Round the coordinates." * (len(places) > MOST_PLACES)
        )
    is_small = sizes.max() <= MOST_EXACT and (sizes**2).sum() <= _MOST_EXACT_PAIRS
    usual = FEWER_NEIGHBOURS if len(places) > MANY_PLACES else NEIGHBOURS
    others = int(sizes.max()) - 1
    count = min(neighbours or (usual // 2 if len(call.variables) == 1 else usual), others)
    field: ExactField | VecchiaField
    if neighbours is None and is_small and count < others:
        field = ExactField(places, partial(matern, nu))
    else:
        most = 0 if neighbours else min(MOST_NEIGHBOURS, int((_MOST_WORK / len(places)) ** 0.5))
        field = VecchiaField(places, partial(matern, nu), count, most)
    slopes = _slopes(call, rows)
    term = Matern(
        label=call.label,
        name="matern",
        penalty=Correlated(field, "range", _range_prior(places, nu)),
        levels=_labels(call, rows, places),
        sd_scale=1.0 if slopes is None else 1 / (np.sqrt(np.mean(slopes**2)) or 1.0),
        holds_data=True,
        call=call,
        field=field,
        copies=_copies(call, rows),
    )
    return [(term, TermDesign(index, slopes))]


def _range_prior(places: Places, nu: float) -> Callable[[str], TensorVariable]:
    """The range ends where the farthest places are all but perfectly correlated.

    A trend in the data would otherwise take the range and the sd to infinity together, until the
    tiny share of the variance that each place has to itself stood in for the residual.
    """
    across = float(np.linalg.norm(np.ptp(places.coordinates, axis=0)))
    spacing = across / np.bincount(places.copy).max() ** (1 / places.coordinates.shape[1])
    lengths = across * np.geomspace(1, 1e6, 121)
    is_allowed = matern(nu, across / lengths, 1.0)[0] < _HIGHEST_CORRELATION
    return partial(range_prior, shortest=spacing, longest=across / 4, limit=lengths[is_allowed][-1])


def _settings(call: TermCall) -> tuple[float, int | None]:
    settings = settings_of(call, ("nu", "neighbours"))
    nu, neighbours = settings.get("nu", 1.5), settings.get("neighbours")
    if not isinstance(nu, float) or not 0 < nu <= LARGEST_NU:
        raise ValueError(
            f"In {call.label!r}, nu must be a number above 0 and up to {LARGEST_NU:g}."
        )
    if neighbours is not None and (
        not isinstance(neighbours, float) or neighbours not in range(1, MOST_NEIGHBOURS + 1)
    ):
        raise ValueError(
            f"In {call.label!r}, neighbours must be a whole number from 1 to {MOST_NEIGHBOURS}."
        )
    return nu, None if neighbours is None else int(neighbours)


def _copies(call: TermCall, rows: TermRows) -> pd.Index | None:
    return rows.codings[call.by].levels if call.by else None


def _slopes(call: TermCall, rows: TermRows) -> np.ndarray | None:
    return rows.numbers(call.by, call) if call.by and _copies(call, rows) is None else None


def _keys(call: TermCall, rows: TermRows) -> np.ndarray:
    """Each row's copy, and then its coordinates."""
    coordinates = [rows.numbers(variable, call) for variable in call.variables]
    has_copies = call.by and _copies(call, rows) is not None
    copy = rows.values[call.by] if call.by and has_copies else np.zeros(len(coordinates[0]))
    return np.column_stack([copy, *coordinates]) + 0.0  # -0.0 and 0.0 are one place


def _places(keys: np.ndarray) -> tuple[Places, np.ndarray]:
    """The distinct ones, and each row's position among them."""
    order = np.lexsort(keys.T[::-1])
    is_first = np.append(True, np.diff(keys[order], axis=0).any(axis=1))
    index, distinct = np.empty(len(keys), int), keys[order[is_first]]
    index[order] = is_first.cumsum() - 1
    return Places(distinct[:, 1:], distinct[:, 0].astype(int)), index


def _labels(call: TermCall, rows: TermRows, places: Places) -> list[str]:
    """Such as "3.5, 12", or with copies "2020: 3.5, 12"."""
    labels = [", ".join(map(spell, place)) for place in places.coordinates.tolist()]
    if (copies := _copies(call, rows)) is None:
        return labels
    names = list(map(spell, copies.tolist()))
    return [f"{names[copy]}: {label}" for copy, label in zip(places.copy, labels, strict=True)]
