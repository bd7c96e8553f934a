"""Marginal means, their slopes and their differences, as tables."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice, check_probability
from pgmm.inference.errors.errors import Errors
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.expectation import shared_effects
from pgmm.inference.fitted.means import captions
from pgmm.inference.fitted.means.average import Means, Population, Scale, cell_means
from pgmm.inference.fitted.means.delta import Estimated, Points
from pgmm.inference.fitted.means.grid import Grid, Names, Over, column_names, make_grid
from pgmm.inference.fitted.means.scales import Response
from pgmm.models.formula.columns import spell
from pgmm.results.letters import letters
from pgmm.results.multiplicity import ADJUSTMENTS, Adjust, adjusted
from pgmm.results.table import Table, captioned, intervals, sentences
from pgmm.results.wald import t_quantile, t_tails
from pgmm.structure.pymc.roles import quote

MAX_CONTRASTS = 20_000
_STEP = 1e-3  # of a slope's central difference, in sds of its variable


@dataclass(frozen=True)
class Request:
    """Which means are wanted. With a ``trend``, it is their slopes in that variable."""

    estimation: Estimation
    errors: Errors
    terms: Names
    by: Names
    at: Mapping[str, Any] | None
    over: Over
    scale: Scale
    cluster: Population
    prob: float
    trend: str | None = None

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, get_args(Scale))
        check_choice("cluster", self.cluster, get_args(Population))
        check_probability(self.prob)

    @cached_property
    def response(self) -> Response:
        return Response.of(self.estimation.solution.structure)

    @cached_property
    def grid(self) -> Grid:
        named = self.terms, self.by, self.at, self.over
        return make_grid(self.response.formula, *named, self.moving, self.with_slopes)

    @property
    def with_slopes(self) -> bool:
        """Whether the effects' variance, and so what they multiply, moves the means."""
        return self.cluster == "population" and not self.response.is_linear

    @cached_property
    def moving(self) -> list[str]:
        """The columns that the means depend on."""
        covariates = self.response.formula.covariates
        found = [x for part in self.response.parts(self.scale) for x in covariates.in_part(part)]
        if self.with_slopes:
            found += covariates.random
        return covariates.columns(found)

    @cached_property
    def points(self) -> Points:
        solution = self.estimation.solution
        return Points.around(solution, self.errors, shared_effects(solution.structure))

    @cached_property
    def means(self) -> Means:
        def on(grid: Grid) -> Means:
            return cell_means(self.estimation.solution, grid, self.cluster, self.scale, self.points)

        if self.trend is None:
            return on(self.grid)
        step, grids = self._shifted(self.trend)
        up, down = map(on, grids)
        return replace(up, values=(up.values - down.values) / (2 * step))

    @cached_property
    def labels(self) -> pd.DataFrame:
        """Those of each mean: its cell's, and then any level of the response."""
        cells, levels = self.grid.cells, self.means.levels
        if levels is None:
            return cells
        name = f"{levels.name}_" if levels.name in cells else str(levels.name)
        repeated = cells.take(np.arange(len(cells)).repeat(len(levels))).reset_index(drop=True)
        return repeated.assign(**{name: np.tile(levels, len(cells))})

    def check_moves(self, names: list[str]) -> None:
        """Refuse to compare means along a variable that they do not depend on."""
        covariates = self.response.formula.covariates
        for name in (name for name in names if name not in self.moving):
            in_zero = name in covariates.columns(covariates.in_part("zero"))
            advice = "Use scale='link' or 'response'" if in_zero else "anova() tests its terms"
            raise ValueError(
                f"{name!r} is not in the mean's linear predictor, so on scale={self.scale!r} it "
                f"changes no mean. {advice}."
            )

    def _shifted(self, variable: str) -> tuple[float, list[Grid]]:
        """A small step, and the grids with the variable moved up and down by it.

        Any classes that are cut from the variable stay as they are: a jump is no part of a slope.
        """
        covariates, grid = self.response.formula.covariates, self.grid
        known = dict.fromkeys(covariates.columns(covariates.fixed))
        name, *others = column_names("variable", [variable], known)
        uses = [x for x in covariates.fixed if name in covariates.columns([x])]
        classes = [x for x in uses if covariates.is_factor(x)]
        if others or len(classes) == len(uses) or not covariates.is_number(name):
            raise ValueError(
                f"A trend needs one number, and the fixed terms take {variable!r} for levels. "
                "Use contrasts()."
            )
        self.check_moves([name])
        values, sd = grid.rows[name], covariates.rows[name].std()
        # A positive variable may be inside a log, whose curve is as tight as the value is small.
        step = _STEP * (np.clip(values.min(), _STEP * sd, sd) if values.min() > 0 else sd)
        given = grid.given | covariates.values(classes, grid.rows)
        slopes = [x for x in covariates.random if covariates.columns([x]) == [name]]
        slopes = [x for x in slopes if not (covariates.is_factor(x) or covariates.labels([x]))]
        moved = (grid.rows.assign(**{name: values + x}) for x in (step, -step))
        return step, [
            replace(grid, rows=x, given=given | covariates.values(slopes, x)) for x in moved
        ]


def means(request: Request, with_letters: bool) -> Table:
    found, points = request.means, request.points
    mean, free = (points.estimated(_flat(x)) for x in (found.values, found.free))
    half = t_quantile(request.prob, free.df) * free.se + 0 * mean.value
    lower, upper = np.sort([found.back(free.value - half), found.back(free.value + half)], axis=0)
    columns = {"mean": mean.value, "se": mean.se, "df": mean.df, "lower": lower, "upper": upper}
    table, remark = pd.DataFrame(columns, _index(request.labels)), ""
    if with_letters:
        table["letters"], remark = _letters(request, mean.value), captions.letters(request.prob)
    return _finished(request, table, _subject(request), remark)


def trends(request: Request) -> Table:
    found = request.points.estimated(_flat(request.means.values))
    with np.errstate(divide="ignore", invalid="ignore"):
        p = t_tails(found.value / found.se, found.df)
    columns = _tests(found, p, t_quantile(request.prob, found.df))
    table = pd.DataFrame(columns, _index(request.labels, str(request.trend)))
    return _finished(request, table, _subject(request))


def contrasts(request: Request, against: Any, adjust: Adjust | None, exponentiate: bool) -> Table:
    adjust = adjust or ("tukey" if against is None else "dunnett")
    check_choice("adjust", adjust, ADJUSTMENTS)
    if adjust == "dunnett" and against is None:
        raise ValueError("Dunnett's method compares each level with one. Name that by against=.")
    if exponentiate and request.trend:
        raise ValueError("A difference of slopes is not given as a ratio. Leave exponentiate= out.")
    ratio, unit = request.response.ratio(request.scale) if exponentiate else (None, 1.0)
    request.check_moves(request.grid.terms)
    families = list(_families(request, against))
    found, p, half = _compared(request, families, adjust, unit)
    columns = _tests(found, p, half)
    if ratio:
        columns |= {key: np.exp(columns[key]) for key in ("estimate", "lower", "upper")}
        columns["se"] = columns["estimate"] * found.se
    table = pd.DataFrame(columns, _pairs(request, families, "/" if ratio else "-"))
    subject = f"differences in the {_subject(request)}"
    if ratio:
        subject = captions.ratios(ratio, request.response, request.scale)
    remark = captions.adjustment(adjust, max(family.shape[1] for family in families))
    return _finished(request, table, subject, remark, adjust=adjust, ratio=ratio)


def _pairs(request: Request, families: list[np.ndarray], sign: str) -> pd.Index:
    """The label of each comparison, after those of its family."""
    (first, second), labels, terms = np.hstack(families), request.labels, request.grid.terms
    names = [" ".join(map(_spelt, cell)) for cell in labels[terms].to_numpy(object)]
    pairs = [f"{names[i]} {sign} {names[j]}" for i, j in zip(first, second, strict=True)]
    rows = labels.drop(columns=terms).take(first)
    rows.insert(rows.shape[1], "contrast", pairs, allow_duplicates=True)
    return _index(rows)


def _families(request: Request, against: Any) -> Iterator[np.ndarray]:
    """The places (2, pair) of the means that are compared, within each level of ``by``."""
    labels, terms = request.labels, request.grid.terms
    if not terms:
        raise ValueError("Name a variable whose levels are to be compared.")
    cells = list(zip(*(labels[name] for name in terms), strict=True))
    groups = [rows for rows in _groups(labels.drop(columns=terms)) if len(rows) > 1]
    if not groups:
        advice = "Give several with at=" if len(set(cells)) < 2 else "Leave a variable out of by="
        raise ValueError(f"{quote(terms)} has one value, so nothing to compare. {advice}.")
    count = sum((len(x) - 1) * (len(x) / 2 if against is None else 1) for x in groups)
    if count > MAX_CONTRASTS:
        raise ValueError(
            f"That would be {count:,.0f} contrasts, and the limit is {MAX_CONTRASTS:,}. Compare "
            "with one level by against=, or choose levels with at=."
        )
    if against is None:
        yield from (rows[np.array(np.triu_indices(len(rows), 1))] for rows in groups)
        return
    reference = tuple(against) if isinstance(against, tuple | list) else (against,)
    is_reference = np.array([cell == reference for cell in cells])
    if not any(is_reference[rows].any() for rows in groups):
        shown = [each if len(each) > 1 else each[0] for each in dict.fromkeys(cells)][:30]
        raise ValueError(
            f"against must be a level of {quote(terms)}, one of {shown}, not {against!r}."
        )
    for rows in (rows for rows in groups if is_reference[rows].any()):
        yield np.array(np.broadcast_arrays(rows[~is_reference[rows]], rows[is_reference[rows]]))


def _groups(labels: pd.DataFrame) -> list[np.ndarray]:
    """The places of the rows that share their labels, in the order in which they first occur."""
    codes = np.broadcast_to(pd.factorize(_index(labels))[0], len(labels))
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])


def _compared(
    request: Request, families: list[np.ndarray], adjust: Adjust, unit: float = 1.0
) -> tuple[Estimated, np.ndarray, np.ndarray]:
    """The differences times a ``unit``, their p-values, and their half widths in errors."""
    values, (first, second) = _flat(request.means.values), np.hstack(families)
    with np.errstate(divide="ignore", invalid="ignore"):
        found = request.points.estimated(unit * (values[:, first] - values[:, second]))
        t = found.value / found.se
    p, half = np.empty((2, len(t)))
    ends = np.cumsum([family.shape[1] for family in families])
    for family, at in zip(families, np.split(np.arange(len(t)), ends[:-1]), strict=True):
        compared = max(len(np.unique(family[:, np.isfinite(t[at])])), 2)
        covariance = partial(_covariance, found, at)
        p[at], half[at] = adjusted(t[at], found.df[at], compared, adjust, request.prob, covariance)
    return found, p, half


def _covariance(found: Estimated, family: np.ndarray, places: np.ndarray) -> np.ndarray:
    return found.covariance(family[places])


def _letters(request: Request, means: np.ndarray) -> np.ndarray:
    """By Tukey's tests of all pairs: on the link scale, unless each level has its own mean."""
    is_own = request.scale != "response" or request.response.has_levels
    tested = request if is_own else replace(request, scale="link")
    families, found = (
        list(_families(tested, None)),
        np.where(np.isnan(means), "", "a").astype(object),
    )
    p = _compared(tested, families, "tukey")[1]
    for family in families:
        own, p = np.split(p, [family.shape[1]])
        rows, pairs = np.unique(family, return_inverse=True)
        differs = np.zeros((len(rows), len(rows)), bool)
        differs[tuple(pairs)] = differs[tuple(pairs[::-1])] = own < 1 - request.prob
        is_known = np.isfinite(means[rows])
        found[rows[is_known]] = letters(means[rows[is_known]], differs[np.ix_(is_known, is_known)])
    return found


def _subject(request: Request) -> str:
    response, scale = request.response, request.scale
    is_predictor = response.is_predictor(scale, request.cluster, request.over)
    quantity = response.quantity("predictor" if is_predictor else scale)
    return f"slope in {request.trend} of the {quantity}" if request.trend else quantity


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)


def _spelt(label: Any) -> str:
    return f"{label:.10g}" if isinstance(label, float) else spell(label)


def _index(labels: pd.DataFrame, only: str = "overall") -> pd.Index:
    """Without any labels, there is ``only`` one row."""
    if labels.columns.empty:
        return pd.Index([only])
    return pd.MultiIndex.from_frame(labels) if labels.shape[1] > 1 else pd.Index(labels.iloc[:, 0])


def _tests(found: Estimated, p: np.ndarray, half: np.ndarray) -> dict[str, np.ndarray]:
    lower, upper = found.value - half * found.se, found.value + half * found.se
    return {
        "estimate": found.value,
        "se": found.se,
        "df": found.df,
        "lower": lower,
        "upper": upper,
        "p": p,
    }


def _finished(
    request: Request, table: pd.DataFrame, quantity: str, remark: str = "", **settings: Any
) -> Table:
    """With its caption and its settings, and the reason for any row that is NaN."""
    messages: tuple[str, ...] = ()
    if len(lost := table.index[table["se"].isna()]):
        reasons = " ".join(request.estimation.messages)
        messages = (
            f"The data do not determine {len(lost)} of the {len(table)} rows, such as "
            f"{lost.tolist()[0]!r}, which are NaN. A combination of levels that has no rows, or "
            f"responses that are all alike, is the usual cause. {reasons}",
        )
        warnings.warn(messages[0], stacklevel=4)
    grid, errors = request.grid, request.errors.name
    has_clusters = bool(request.response.formula.clusters)
    which = captions.which(grid, request.cluster if has_clusters else None)
    caption = sentences(f"{quantity}{which}", intervals(request.prob, errors), remark)
    settings |= {key: getattr(request, key) for key in ("scale", "cluster", "over", "prob")}
    settings |= {"terms": grid.terms, "by": grid.by, "quantity": quantity, "which": which}
    return captioned(
        table, caption, response=request.response.name, errors=errors, messages=messages, **settings
    )
