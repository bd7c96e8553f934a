"""A model with its effects integrated out, as a PyMC model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import joblib
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors

from pgmm.arguments import Effects
from pgmm.inference.bayes.mode import approximate
from pgmm.integrators.base import Integral, Integrator, Method
from pgmm.integrators.choice import resolve
from pgmm.results.progress import progress
from pgmm.structure.pymc.copies import copy_into, snapshot
from pgmm.structure.pymc.entry import Model, as_pymc
from pgmm.structure.pymc.roles import find_roles, quote
from pgmm.structure.reading import read


class MarginalModel(pm.Model):
    """A ``pm.Model`` that remembers how its effects were removed. Its data cannot be changed."""

    integral: Integral
    method: Method | None
    # The containers of the model that it came from, and a digest of what each held.
    sources: Sequence[tuple[SharedVariable, str]] = ()

    def set_data(self, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"Cannot change {name!r}: a marginal model keeps the data that it was made with. Call "
            "pm.set_data on the original model, then pgmm.marginalize again."
        )

    set_dim = set_data

    def logp(self, *args: Any, **kwargs: Any) -> Any:
        self.warn_if_stale()
        return super().logp(*args, **kwargs)

    def warn_if_stale(self) -> None:
        if changed := [x for x, digest in self.sources if _digest(x) != digest]:
            warnings.warn(
                f"{quote(changed)} changed in the original model after pgmm.marginalize, and the "
                "marginal model keeps the earlier data. To use the new data, marginalize again.",
                stacklevel=3,
            )


def marginalize(
    model: Model,
    method: Method | None = None,
    *,
    effects: Effects = None,
    progressbar: bool = True,
) -> pm.Model:
    """The same model without its effects, for ``pm.sample``, nutpie and ``pm.find_MAP``.

    It has the parameters with their priors, the Deterministics that depend on them alone, and the
    Potential ``log_marginal`` in place of the effects and the observed variables. `recover` draws
    the rest back in. It keeps the data as they are now: after ``pm.set_data``, marginalize again.

    A sampler needs a smooth density, so ``AGHQ()`` chooses its rules once, at the posterior's mode
    and in its tails, and `recover` checks them against the draws. ``Collapsed()`` fixes its draws
    in the same way. The model compiles to machine code, except that smooths, other dense fields and
    more than 1,000 densely linked outer effects run in Numba's object mode.

    Examples
    --------
    >>> import pgmm
    >>> marginal = pgmm.marginalize(pgmm.models.cbpp())
    >>> [rv.name for rv in marginal.free_RVs]
    ['beta', 'sd_herd']
    """
    model = as_pymc(model)
    names = [str(rv.name) for rv in find_roles(model, effects).effects]
    structure = read(snapshot(model), names)
    chosen: Integrator = resolve(method, structure, "marginalize")
    if not structure.parameters.size:
        raise ValueError(
            f"With {quote(names)} integrated out, the model has no free variable left. "
            "Use log_marginal(model, at={})."
        )
    with progress("Choosing the rules", show=progressbar):
        integral = approximate(chosen.bind(structure)).integral
    marginal = marginal_model(integral, chosen)
    marginal.sources = [(x, _digest(x)) for x in model.data_vars if isinstance(x, SharedVariable)]
    return marginal


def marginal_model(integral: Integral, method: Method | None = None) -> MarginalModel:
    """The parameters' priors, and the integral as their likelihood, with its rules as they are.

    Without the ``method``, `recover` cannot take the result.
    """
    model, roles = integral.structure.model, integral.structure.roles
    gone = {*roles.effects, *roles.likelihood, *roles.unobserved}
    others = [
        x for x in (*model.potentials, *model.deterministics) if gone.isdisjoint(ancestors([x]))
    ]
    names = {str(x.name) for x in (*roles.parameters, *others)}
    copy_into(marginal := MarginalModel(model=None), model, names)
    marginal.integral, marginal.method = integral, method
    name = "log_marginal"
    while name in model.named_vars:
        name += "_"
    pm.Potential(name, integral.graph(_unconstrained(marginal)), model=marginal)
    return marginal


def _unconstrained(marginal: MarginalModel) -> Any:
    """The parameters' unconstrained values, end to end, as a graph of their random variables."""
    parts = []
    for name in marginal.integral.structure.parameters.shapes:
        rv = marginal[name]
        transform = marginal.rvs_to_transforms[rv]
        if hasattr(rv.type, "dims"):
            # PyMC cannot differentiate a Potential through a transform of pymc.dims.
            x = (marginal.rvs_to_values[rv] if transform else rv).values
        else:
            x = transform.forward(rv, *rv.owner.inputs) if transform else rv
        parts.append(x.ravel())
    return pt.concatenate(parts)


def _digest(x: SharedVariable) -> str:
    return joblib.hash(x.get_value(borrow=True))
