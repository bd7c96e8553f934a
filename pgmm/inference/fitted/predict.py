"""Predictions with intervals, for the fitted rows or for new ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from pgmm.algebra.expression import Expr
from pgmm.algebra.functions import log, log1p
from pgmm.arguments import check_choice, check_probability
from pgmm.frames import as_frame, is_foreign_frame
from pgmm.inference.fitted.effects import undetermined
from pgmm.inference.fitted.link import Link, find_link
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.restricted.errors import Errors
from pgmm.inference.restricted.estimation import Estimation
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.models import Formula, formula_of
from pgmm.results.facts import Support
from pgmm.results.wald import t_quantile
from pgmm.structure.arrays import Rows, Traced, has_effects
from pgmm.structure.errors import StructureError
from pgmm.structure.predictors import is_linear
from pgmm.structure.roles import distribution, quote
from pgmm.structure.structure import Structure
from pgmm.structure.trace import BadIndex, Tracer

Scale = Literal["response", "link"]
Cluster = Literal["known", "new", "either", "population", "zero"]
_MAX_NODES = 400
_HINT = "For a new cluster, use cluster='new' with the index of any fitted one."

type Moments = tuple[np.ndarray, np.ndarray]
type Data = dict[Variable, Any]


def predict(
    estimation: Estimation, new: Any, scale: Scale, cluster: Cluster, prob: float, name: str | None
) -> pd.DataFrame:
    structure = estimation.solution.structure
    formula = formula_of(structure.model)
    if new is None or formula is None:
        prediction = prepare(estimation, new, scale, cluster, prob, name)
        columns = prediction.columns(scale)
        axes = row_index(
            structure, prediction.link.name, columns["mean"].shape or (1,), new is None
        )
        table = _table(columns, axes, formula)
    else:
        frame = as_frame(new)
        keep = formula.is_complete(frame, with_groups=cluster == "known")
        # If no row is complete, a fitted one shows the shape of the answer.
        rows = frame[keep] if keep.any() or not len(frame) else formula.first_row
        found = prepare(estimation, rows, scale, cluster, prob, name).columns(scale)
        columns = {key: np.full((len(frame), *x.shape[1:]), np.nan) for key, x in found.items()}
        for key, values in found.items():
            columns[key][keep] = values[: keep.sum()]
        axes = [frame.index, *map(pd.RangeIndex, columns["mean"].shape[1:])]
        table = _beside(_table(columns, axes, formula), frame)
    table.attrs = {"scale": scale, "cluster": cluster, "prob": prob}
    return table


def _table(
    columns: dict[str, np.ndarray], axes: list[pd.Index], formula: Formula | None
) -> pd.DataFrame:
    if formula and formula.levels is not None and len(axes) == 2:
        axes = [axes[0], formula.levels[-len(axes[1]) :].rename("level")]  # log odds skip the first
    return pd.DataFrame({key: values.ravel() for key, values in columns.items()}, flat_index(axes))


def _beside(table: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """The predictions, then the new rows' own columns. One called ``mean`` is ``mean_data``."""
    own = frame.take(np.arange(len(frame)).repeat(len(table) // len(frame)))
    own = own.rename(columns={name: f"{name}_data" for name in table.columns})
    return pd.concat([table, own.set_axis(table.index)], axis=1)


def prepare(
    estimation: Estimation,
    new: Any,
    scale: Scale,
    cluster: Cluster,
    prob: float,
    name: str | None = None,
    cells: int | None = None,
) -> Prediction:
    """Trace what is to be predicted. With ``cells``, a formula's rows are averaged into so many."""
    check_choice("scale", scale, get_args(Scale))
    check_choice("cluster", cluster, get_args(Cluster))
    check_probability(prob)
    solution = estimation.solution
    structure, link = solution.structure, find_link(solution.structure, name)
    if cluster in ("new", "either", "population"):
        _check_normal(structure, cluster)
    if scale == "link" and link.predictor is None:
        raise StructureError(
            f"{link.name!r} has no single linear predictor. Use scale='response', or name a "
            "pm.Deterministic in var_name=."
        )
    tracer = structure.tracer()
    if new is None:
        data: Data = {}
    elif formula := formula_of(structure.model):
        data = _encoded(structure, formula, tracer, as_frame(new), cluster)
    else:
        data = _given(structure, link, new)
    if cells:
        data = {container: _averaged(values, cells) for container, values in data.items()}
    tracer.known |= data
    by_predictor = scale == "link" or link.has_inverse
    x = _traced(structure, tracer, link.predictor if by_predictor else link.mean)
    data = structure.data | data
    return Prediction(solution, estimation.errors, link, tracer, x, data, cluster, prob)


def _averaged(values: np.ndarray, cells: int) -> np.ndarray:
    """The mean of each run of rows. Whole numbers, such as a new cluster's index, are all alike."""
    runs = values.reshape(cells, -1, *values.shape[1:])
    return runs.mean(axis=1) if values.dtype.kind == "f" else runs[:, 0]


def _smooths(structure: Structure) -> np.ndarray:
    """The coefficients of basis functions: effects behind a field of more values than they."""
    fields = structure.fields.members if structure.fields else ()
    smooths = (field.sources for field in fields if field.size > len(field.sources))
    return np.concatenate([np.zeros(0, int), *smooths])


def _check_normal(structure: Structure, cluster: str) -> None:
    for rv, form in structure.graphs.standard.items():
        is_normal = distribution(rv)[0] in ("normal", "multivariate_normal", "ZeroSumNormal")
        if not is_normal or form.variable is form.value:
            raise StructureError(
                f"cluster={cluster!r} is for normal effects, and {rv.name!r} is not. Average over "
                "fit.simulate(draws), which draws new effects from any distribution."
            )


def _encoded(
    structure: Structure, formula: Formula, tracer: Tracer, frame: pd.DataFrame, cluster: str
) -> Data:
    """A formula's data. Each effect gains a level, beyond the fitted vector, for new clusters."""
    model, size = structure.model, structure.effects.size
    if not len(frame):
        raise ValueError("There are no rows to predict.")
    arrays = formula.encode(frame)
    for name, at in structure.effects.slices.items():
        levels, *rest = shape = structure.effects.shapes[name]
        container = formula.clusters[name]
        unseen = (arrays[container] < 0) | (arrays[container] == levels)
        if cluster == "known" and unseen.any():
            raise ValueError(
                f"Row {frame.index[unseen.argmax()]} has no fitted level of "
                f"{structure.labels.dims(name, shape)[0]!r}. Use cluster='either' to treat such "
                "rows as from new clusters, or cluster='new' or 'population' for all rows."
            )
        arrays[container] = np.where(unseen, levels, arrays[container])
        own = np.arange(at.start, at.stop)
        column = tracer.arrays.column("effect", np.append(own, size + own[: len(own) // levels]))
        variable = structure.graphs.standard[model[name]].variable
        tracer.known[variable] = Rows((levels + 1, *rest), (column,))
    return {model[name]: values for name, values in arrays.items()}


def _given(structure: Structure, link: Link, new: Any) -> Data:
    """New values for the ``pm.Data`` of a model that was written by hand."""
    containers = {x.name: x for x in structure.model.data_vars}
    read = _containers(structure, link.mean)
    if not read:
        raise ValueError("The model holds its covariates as constants. Declare them as pm.Data.")
    new = as_frame(new) if is_foreign_frame(new) else new
    if not isinstance(new, Mapping | pd.DataFrame) or not set(new) & set(read):
        raise ValueError(
            f"New data must map some of the model's pm.Data, {quote(read)}, to values."
        )
    data = {}
    for name, given in new.items():
        if name not in containers:
            raise ValueError(f"{name!r} is not a pm.Data of the model. It reads {quote(read)}.")
        old, values = np.asarray(structure.data[containers[name]]), np.asarray(given)
        is_whole = old.dtype.kind in "iub"
        if values.dtype.kind not in "iubf" or not np.isfinite(values).all():
            raise ValueError(f"The new values of {name!r} must be finite numbers.")
        if values.ndim != old.ndim or not values.size:
            raise ValueError(f"{name!r} was fitted with the shape {old.shape}, not {values.shape}.")
        if is_whole and (values != values.astype(old.dtype)).any():
            raise ValueError(f"{name!r} holds whole numbers. Declare it as floats to give others.")
        # pandas codes an unseen label as -1, which as an index would pick the last level.
        if values.min() < 0 <= old.min() and containers[name] in _indices(link.mean):
            raise ValueError(f"The index {name!r} holds {values.min()}, which is no level. {_HINT}")
        data[containers[name]] = values.astype(old.dtype)
    return data


def _indices(graph: Variable) -> set[Variable]:
    nodes = (x.owner for x in ancestors([graph]) if x.owner)
    return {
        x for n in nodes if isinstance(n.op, AdvancedSubtensor) for x in ancestors(n.inputs[1:])
    }


def _containers(structure: Structure, graph: Variable) -> list[str]:
    values = [form.value for form in structure.graphs.standard.values()]
    read = set(ancestors([graph, *values]))
    return [x.name for x in structure.model.data_vars if x in read]


def _traced(structure: Structure, tracer: Tracer, graph: Any) -> Traced:
    try:
        return tracer(graph)
    except BadIndex as error:
        _, source, value, size = error.args
        raise ValueError(
            f"The index {quote(_containers(structure, source)[:1])} holds {value}, and only {size} "
            f"levels were fitted. {_HINT}"
        ) from None
    except ValueError as error:
        names = _containers(structure, graph)
        shapes = {name: np.shape(tracer(structure.model[name])) for name in names}
        raise ValueError(
            f"The shapes of the data do not agree: {shapes}. Give new values for all that has a "
            "value in each row, and hold none of that as a constant."
        ) from error


@dataclass(frozen=True)
class Prediction:
    """``x`` is the linear predictor of the rows in ``data``, or their mean if that takes more."""

    solution: Solution
    errors: Errors
    link: Link
    tracer: Tracer
    x: Traced
    data: Data
    cluster: Cluster
    prob: float

    def columns(self, scale: Scale) -> dict[str, np.ndarray]:
        """The ``mean``, and the ``lower`` and ``upper`` ends of its interval."""
        if scale == "response" and not self.link.has_inverse:
            return self.without_predictor(self.tracer, self.x)
        return self.response(self.x) if self.needs_inverse(scale) else self.linear(self.x)

    def expectation(self, scale: Scale) -> Callable[[np.ndarray], np.ndarray]:
        """That ``mean`` as a function of ``theta``."""
        if self.needs_inverse(scale):
            return self.averager(self.x)
        return lambda theta: self.moments(self.x, theta, False)[0]

    def needs_inverse(self, scale: Scale) -> bool:
        link = self.link
        return scale == "response" and link.has_inverse and link.predictor is not link.mean

    def conditional(
        self, theta: np.ndarray, with_uncertainty: bool = True
    ) -> ConditionalDistribution:
        """The fitted effects, which vary only ``with_uncertainty``, then as many new ones.

        A smooth belongs to no cluster, so it stays as fitted whichever clusters are asked for.
        """
        structure, spread = self.solution.structure, float(self.cluster != "zero")
        is_fitted, mean = (
            np.zeros(2 * structure.effects.size, bool),
            np.zeros(2 * structure.effects.size),
        )
        is_known = self.cluster in ("known", "either")
        is_fitted[slice(structure.effects.size) if is_known else _smooths(structure)] = True
        if not is_fitted.any():
            return ConditionalDistribution(mean, lambda a, b: (a == b) * spread)
        fitted = self.solution.integral.conditional(theta)
        mean[is_fitted] = fitted.mean[is_fitted[: len(fitted.mean)]]

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            known, result = is_fitted[a] & is_fitted[b], (a == b) * spread
            result[known] = fitted.covariance(a[known], b[known]) if with_uncertainty else 0
            return result

        return ConditionalDistribution(mean, covariance)

    def smooth_variance(self, x: Traced, theta: np.ndarray) -> np.ndarray | float:
        """The part of the conditional variance that no average over clusters removes."""
        if not len(_smooths(self.solution.structure)):
            return 0.0
        return np.maximum(self.moments(x, theta)[1] - self.moments(x, theta, False)[1], 0)

    def moments(self, x: Traced, theta: np.ndarray, with_uncertainty: bool = True) -> Moments:
        return self.conditional(theta, with_uncertainty).moments(self.solution.structure, x, theta)

    def half_width(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        own: Callable[[np.ndarray], Any] = lambda theta: 0.0,
    ) -> np.ndarray:
        """Of the interval for a function of the parameters, with any variance of its ``own``."""
        variance, df = self.errors.spread(lambda theta: (function(theta), own(theta)))
        return t_quantile(self.prob, df) * np.sqrt(variance)

    def linear(self, x: Traced) -> dict[str, np.ndarray]:
        def moments(theta: np.ndarray) -> Moments:
            mean, variance = self.moments(x, theta)
            if self.cluster == "population":
                variance = 0 * variance + self.smooth_variance(x, theta)
            return mean, variance

        variance, df = self.errors.spread(moments)
        sd = np.sqrt(variance)
        lost = undetermined(self.solution, lambda theta: moments(theta)[0], sd)
        mean, sd = np.where(lost, np.nan, [moments(self.solution.theta)[0], sd])
        half = t_quantile(self.prob, df) * sd
        return {"mean": mean, "sd": sd, "lower": mean - half, "upper": mean + half}

    def inverse(self, theta: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return self.link.inverse(self.solution.structure, self.data, theta, eta)

    def support(self, mean: np.ndarray) -> Support:
        if self.link.is_probability:
            return Support(0, 1)
        return (
            Support(0)
            if self.link.family not in ("normal", "t") and not (mean < 0).any()
            else Support()
        )

    def response(self, x: Traced) -> dict[str, np.ndarray]:
        theta, eta = self.solution.theta, self.linear(x)
        average = self.averager(x)
        mean = average(theta) + 0 * self.inverse(theta, eta["mean"])  # NaN where that is
        support = self.support(mean)
        if self.cluster == "population":
            return self.around(average, mean, support, x)
        # The image of the predictor's interval, which for a monotone link is that of its ends.
        ends = self.inverse(theta, eta["lower"]), self.inverse(theta, eta["upper"])
        moved = theta + self.errors.axes.sum(axis=0)
        is_fixed = np.allclose(self.inverse(moved, eta["lower"]), ends[0], 1e-6, 0, equal_nan=True)
        if is_fixed and self.link.family != "categorical":
            return {"mean": mean, "lower": np.minimum(*ends), "upper": np.maximum(*ends)}
        # Otherwise the effects' part and the parameters' part of each side add in quadrature.
        low = high = centre = support.free(self.inverse(theta, eta["mean"]))
        quantile = (eta["upper"] - eta["mean"]) / np.maximum(eta["sd"], 1e-300)
        half = quantile * np.sqrt(self.moments(x, self.errors.theta)[1])
        for share in np.linspace(-1, 1, 9):
            image = support.free(self.inverse(theta, eta["mean"] + share * half))
            low, high = np.minimum(low, image), np.maximum(high, image)
        shared = self.half_width(
            lambda theta: support.free(self.inverse(theta, self.moments(x, theta)[0]))
        )
        with np.errstate(invalid="ignore"):
            lower = support.back(centre - np.sqrt((centre - low) ** 2 + shared**2))
            upper = support.back(centre + np.sqrt((high - centre) ** 2 + shared**2))
        return {"mean": mean, "lower": lower, "upper": upper}

    def averager(self, x: Traced) -> Callable[[np.ndarray], np.ndarray]:
        """The mean over new effects, by the trapezoid rule, which suits any width of the link."""
        thetas = self.solution.theta, self.errors.theta
        widest = max(float(np.sqrt(self.moments(x, at, False)[1].max())) for at in thetas)
        reach = 6.5 + min(widest, 6) * (not self.link.is_probability)  # exp(eta) leans upward
        count = int(min(2 * reach * max(widest, 1) / 0.8, _MAX_NODES))
        nodes = np.linspace(-reach, reach, count) if widest else np.zeros(1)
        weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()

        def average(theta: np.ndarray) -> np.ndarray:
            mean, variance = self.moments(x, theta, False)
            sd, pairs = np.sqrt(variance), zip(nodes, weights, strict=True)
            return np.asarray(sum(w * self.inverse(theta, mean + node * sd) for node, w in pairs))

        return average

    def around(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        mean: np.ndarray,
        support: Support,
        x: Traced,
    ) -> dict[str, np.ndarray]:
        """The delta method's interval, on a scale like that of ``x``, which keeps it in range."""
        centre = support.free(mean)
        half = self.half_width(
            lambda theta: support.free(function(theta)),
            lambda theta: self.smooth_variance(x, theta),
        )
        half = np.where(np.isinf(centre), 0, half)
        return {
            "mean": mean,
            "lower": support.back(centre - half),
            "upper": support.back(centre + half),
        }

    def without_predictor(self, tracer: Tracer, x: Traced) -> dict[str, np.ndarray]:
        """Where the effects take several ways to the mean, its log or logit is taken as normal."""
        if is_linear(x) and (has_effects(x) or not self.link.is_probability):
            return self.linear(x)

        def average(theta: np.ndarray) -> np.ndarray:
            return self.moments(x, theta, False)[0]

        mean = average(self.solution.theta)
        support = self.support(mean)

        def freed(m: Expr) -> Expr:
            return log(m) - log1p(-m) if self.link.is_probability else log(m)

        unbounded = x if support.is_line else tracer.arrays.map(freed, x)
        free = self.linear(unbounded)
        mean = mean + 0 * free["mean"]
        if self.cluster == "population":
            return self.around(average, mean, support, unbounded)
        return {"mean": mean} | {key: support.back(free[key]) for key in ("lower", "upper")}


def row_index(
    structure: Structure, name: str, shape: tuple[int, ...], fitted: bool
) -> list[pd.Index]:
    """The labels along each axis of a variable."""
    formula = formula_of(structure.model)
    if fitted and formula and shape[:1] == (len(rows := formula.index),):
        return [rows, *map(pd.RangeIndex, shape[1:])]
    dims = structure.labels.dims(name, shape)
    return [
        pd.Index(
            structure.labels.coords(dim, n) if fitted else range(n), name=dim, tupleize_cols=False
        )
        for dim, n in zip(dims, shape, strict=True)
    ]


def flat_index(axes: list[pd.Index]) -> pd.Index:
    if len(axes) == 1:
        return axes[0]
    return pd.MultiIndex.from_product([axis.to_flat_index() for axis in axes])
