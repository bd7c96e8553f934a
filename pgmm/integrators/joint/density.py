"""A model's joint log density as one compiled function of a flat unconstrained vector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import joblib
import numba
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Variable, clone_replace, rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pgmm.compat import numba_function
from pgmm.structure.variables import Vector

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Compiled:
    """Functions of the sampled and the fixed values, each a flat vector, with the data built in."""

    shapes: Shapes  # of the sampled variables, on the unconstrained scale
    logp_and_gradient: Callable
    recorded: list[str]
    record: Callable
    terms: dict[str, Callable]  # interpreted, to name the variable at fault


class Differentiable(Protocol):
    """A log density of named arrays, laid end to end, with a point at which it is finite."""

    @property
    def initial(self) -> np.ndarray: ...
    @property
    def slices(self) -> dict[str, slice]: ...
    def split(self, x: np.ndarray) -> dict[str, np.ndarray]: ...
    def logp(self, x: np.ndarray) -> np.ndarray: ...
    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]: ...


@dataclass(frozen=True)
class Density:
    """The log density of the sampled variables and the data, Jacobians included."""

    compiled: Compiled
    fixed: np.ndarray
    initial: np.ndarray

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and gradient at one point. Threads may call this at the same time."""
        return self.compiled.logp_and_gradient(x, self.fixed)

    def logp(self, x: np.ndarray) -> np.ndarray:
        """Values at points of shape (..., size)."""
        rows = np.ascontiguousarray(x).reshape(-1, x.shape[-1])
        return np.reshape([self(row)[0] for row in rows], x.shape[:-1])

    @property
    def slices(self) -> dict[str, slice]:
        """Where each sampled variable lies in the flat vector."""
        return Vector(self.compiled.shapes).slices

    def split(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Views of ``x``, of shape (..., size), by variable name."""
        return Vector(self.compiled.shapes).split(x)

    def natural(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Free variables and Deterministics on their own scales, for (chain, draw, size) points."""
        columns: list[np.ndarray] = []
        for index in np.ndindex(x.shape[:2]):
            values = self.compiled.record(x[index], self.fixed)
            columns = columns or [np.empty(x.shape[:2] + v.shape, v.dtype) for v in values]
            for column, value in zip(columns, values, strict=True):
                column[index] = value
        return dict(zip(self.compiled.recorded, columns, strict=True))


# For each live model, its latest functions for each set of fixed names.
_CACHE: WeakKeyDictionary[pm.Model, dict[tuple[str, ...], tuple[Any, Compiled]]]
_CACHE = WeakKeyDictionary()


def joint_density(model: pm.Model, fixed: Mapping[str, ArrayLike] | None = None) -> Density:
    """The model's density as it stands now, given natural-scale values of some free variables.

    Fixed variables lose their priors, and so do Potentials that no sampled variable reaches. The
    integral is then p(y | fixed). Missing responses that nothing depends on are left out, which
    integrates them exactly. New fixed values reuse the compiled code; new data do not.
    """
    free = {rv.name: rv for rv in model.free_RVs}
    if unknown := sorted(set(fixed or ()) - set(free)):
        raise ValueError(f"Cannot fix {unknown}: the model's free variables are {list(free)}.")
    held = {name: np.asarray(fixed[name], float) for name in free if fixed and name in fixed}
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):  # Nothing is worth compiling.
        point = model.initial_point(random_seed=0)
    start = {name: point[model.rvs_to_values[rv].name] for name, rv in free.items()}
    for name, value in held.items():
        shape = tuple(map(int, _tensor(free[name]).shape.eval(mode="FAST_COMPILE")))
        if value.shape != shape or not np.isfinite(value).all():
            raise ValueError(f"'{name}' needs finite values of shape {shape}, not {value}.")

    variables = [*model.named_vars.values(), *model.rvs_to_values.values()]
    state = variables, model.check_bounds, joblib.hash([v.get_value() for v in _data(variables)])
    cache = _CACHE.setdefault(model, {})
    if tuple(held) not in cache or cache[tuple(held)][0] != state:
        shapes = {name: value.shape for name, value in start.items() if name not in held}
        cache[tuple(held)] = state, _compile(model, shapes, {k: v.shape for k, v in held.items()})
    compiled = cache[tuple(held)][1]
    density = Density(compiled, _flat(held.values()), _flat(start[k] for k in compiled.shapes))
    _check_start(density, list(held))
    return density


def _compile(model: pm.Model, shapes: Shapes, held: Shapes) -> Compiled:
    values, transforms = dict(model.rvs_to_values), dict(model.rvs_to_transforms)
    for name in held:
        values[model[name]], transforms[model[name]] = model[name].type(name=name), None
    maps: dict[str, Any] = {"rvs_to_values": values, "rvs_to_transforms": transforms}

    def in_values(variables: Sequence[Variable]) -> dict[str, Variable]:
        return _by_name(variables, replace_rvs_by_values(variables, **maps))

    def reaches(names: Any, graph: Variable) -> bool:
        return not {values[model[name]] for name in names}.isdisjoint(ancestors([graph]))

    rvs = [rv for rv in model.basic_RVs if rv.name not in held]
    terms = _by_name(rvs, transformed_conditional_logp(rvs, **maps))
    potentials = in_values(model.potentials)
    missing = [
        name
        for name in shapes
        if name.endswith("_unobserved")
        and not any(reaches([name], t) for key, t in (terms | potentials).items() if key != name)
    ]
    shapes = {name: shape for name, shape in shapes.items() if name not in missing}
    if discrete := [name for name in shapes if model[name].dtype in pm.vartypes.discrete_types]:
        raise ValueError(f"{discrete} are discrete, so have no gradient. Sum them out or fix them.")
    if not sum(map(prod, shapes.values())):
        raise ValueError("The model has no free variable left to sample. Fix fewer of them.")

    def varying(graphs: dict[str, Variable]) -> dict[str, Variable]:
        return {name: g for name, g in graphs.items() if not held or reaches(shapes, g)}

    terms = {name: t for name, t in terms.items() if name not in missing} | varying(potentials)
    recorded = varying(in_values([*(model[name] for name in shapes), *model.deterministics]))
    recorded = {name: g for name, g in recorded.items() if not reaches(missing, g)}

    inputs = [pt.dvector("sampled"), pt.dvector("fixed")]
    graphs = [_tensor(t).sum() for t in terms.values()] + [_tensor(g) for g in recorded.values()]
    swaps: dict[Variable, Variable] = {v: pt.constant(v.get_value()) for v in _data(graphs)}
    for vector, layout in zip(inputs, (shapes, held), strict=True):
        for name, part in Vector(layout).slices.items():
            value = values[model[name]]
            swaps[value] = vector[part].reshape(layout[name]).astype(value.dtype)
    graphs = clone_replace(graphs, swaps, rebuild_strict=True)
    sums, outputs = graphs[: len(terms)], graphs[len(terms) :]

    def function(graph: Any, mode: str) -> Any:
        with model:  # which says whether parameters are checked
            return pm.compile(inputs, graph, mode=mode, on_unused_input="ignore", random_seed=0)

    logp_and_gradient = with_gradient(model, inputs, pt.add(*sums))
    interpreted = {name: function(s, "FAST_COMPILE") for name, s in zip(terms, sums, strict=True)}
    record = function(outputs, "NUMBA")
    return Compiled(shapes, logp_and_gradient, list(recorded), record, interpreted)


def with_gradient(model: pm.Model, inputs: list[Any], logp: Any) -> Callable:
    """A log density of two vectors and its gradient in the first. Threads may share it."""
    # Stabilising comes before differentiating, or the gradient keeps the unstable form.
    logp = rewrite_graph(logp, include=("lower_xtensor", "canonicalize", "stabilize"))
    with model:  # which says whether parameters are checked
        outputs = [logp, pt.grad(logp, inputs[0], disconnected_inputs="ignore")]
        options: dict[str, Any] = {"on_unused_input": "ignore", "random_seed": 0}
        inner = numba_function(pm.compile(inputs, outputs, mode="NUMBA", **options))

    @numba.njit(nogil=True)
    def logp_and_gradient(x: np.ndarray, fixed: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = inner(x, fixed)
        return value.item(), gradient

    return logp_and_gradient


def _check_start(density: Density, held: list[str]) -> None:
    """Refuse a density that is broken at the initial point, and trigger Numba's compilation."""
    faulty = []
    for name, term in density.compiled.terms.items():
        try:  # Compiled code does not check indices, so the interpreter goes first.
            with np.errstate(all="ignore"):
                if not np.isfinite(term(density.initial, density.fixed)):
                    faulty.append(name)
        except IndexError as error:
            raise ValueError(f"An index used by '{name}' is out of range.") from error
    if not np.isfinite(density(density.initial)[0]):
        raise ValueError(
            f"The log density of {faulty} is not finite at the model's initial point. Look for "
            "NaN in a covariate, and for a response outside its support."
            + (f" Check the values of {held} too." if held else "")
        )
    density.natural(density.initial[None, None])


def _data(graphs: Sequence[Variable]) -> list[SharedVariable]:
    shared = (v for v in ancestors(graphs) if isinstance(v, SharedVariable))
    return [v for v in shared if not isinstance(v.type, RandomType)]


def _by_name(variables: Sequence[Variable], graphs: Sequence[Variable]) -> dict[str, Variable]:
    return {str(v.name): graph for v, graph in zip(variables, graphs, strict=True)}


def _tensor(variable: Any) -> pt.TensorVariable:
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def _flat(arrays: Any) -> np.ndarray:
    return np.concatenate([np.empty(0), *map(np.ravel, arrays)])
