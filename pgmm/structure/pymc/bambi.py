"""Bambi's intercepts.

Bambi centres the covariates in its PyMC model, and converts the intercept back only after its own
sampling. So that model's ``Intercept`` is Bambi's plus ``mean(X) @ coefficients``.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot

from pgmm.structure.pymc.copies import snapshot
from pgmm.structure.pymc.dependence import LOCATION, distribution
from pgmm.structure.pymc.roles import quote

if TYPE_CHECKING:
    import bambi

_SHIFTED = LOCATION.keys() - {"lognormal"}  # whose location is that of its log
_ROWS = "__obs__"  # Bambi's name for the dim of the rows
_ROUNDING = 1e-9  # the most that a centred column's mean can be, as a share of its largest value


class _Start(NamedTuple):
    """An intercept, and the product ``centred matrix @ coefficients`` that is added to it."""

    intercept: Variable
    product: Apply


def uncentred(spec: bambi.Model) -> pm.Model:
    """Bambi's PyMC model in the parameters that Bambi reports, with the same posterior."""
    if not spec.built:
        spec.build()
    model = snapshot(spec.backend.model)
    matrices = {
        term.alias or term.name: part.design_matrix_without_intercept
        for part in spec.backend.distributional_components.values()
        if (term := part.component.intercept_term)
    }
    for intercept, product in _beside_products(model):
        matrix, coefficients = product.inputs
        if (design := matrices.get(intercept.name)) is None:  # Bambi did not centre it
            design = np.zeros((1, matrix.type.shape[1]))
        means, name = design.mean(axis=0).astype(matrix.dtype), intercept.name
        shift = pt.dot(means, coefficients).reshape([-1] * intercept.ndim)
        family, arguments = distribution(intercept)
        if not means.any() or family == "flat" or family in _SHIFTED:
            product.inputs[0] = matrix + means  # no longer a constant, so `_centred` passes it by
            if means.any() and family != "flat":
                # Bambi's prior is that of the centred intercept, so it moves with the coefficients.
                inputs = intercept.owner.inputs
                at = len(inputs) - len(arguments) + LOCATION[family]
                inputs[at] = inputs[at] - shift.astype(inputs[at].dtype)
        else:
            # The support of such a prior may be bounded, and then only the centred one's is fixed.
            _rename(model, intercept)
            dims = model.named_vars_to_dims.get(intercept.name)
            pm.Deterministic(name, intercept - shift, model=model, dims=dims)
    return model


def named_as_centred(model: pm.Model) -> pm.Model:
    """The model, or if it is Bambi's inner one, a copy whose centred intercepts say that they are.

    That model no longer holds the covariates' means, so Bambi's own intercept cannot be found.
    """
    if _ROWS not in model.coords or not _centred(model):
        return model
    model = snapshot(model)
    intercepts = _centred(model)
    for intercept in intercepts:
        _rename(model, intercept)
    warnings.warn(
        "Bambi's inner PyMC model has centred covariates, so pgmm calls its intercept "
        f"{quote(intercepts)}. For Bambi's own intercept, pass the bambi.Model itself.",
        stacklevel=4,
    )
    return model


def _centred(model: pm.Model) -> list[Variable]:
    def is_centred(matrix: np.ndarray) -> bool:
        return bool((abs(matrix.mean(axis=0)) <= _ROUNDING * abs(matrix).max(axis=0)).all())

    return [
        intercept
        for intercept, product in _beside_products(model)
        if is_centred(product.inputs[0].data) and not intercept.name.endswith("_centered")
    ]


def _beside_products(model: pm.Model) -> list[_Start]:
    """Bambi starts each predictor with ``intercept + offsets + constant matrix @ coefficients``."""
    found, free = [], set(model.free_RVs)
    for node in toposort(model.observed_RVs):
        if not isinstance(getattr(node.op, "scalar_op", None), ps.Add):
            continue
        intercepts = free.intersection(ancestors(node.inputs[:1], blockers=free))
        product = node.inputs[-1].owner
        while product and isinstance(product.op, DimShuffle):
            product = product.inputs[0].owner
        is_product = product and isinstance(product.op, Dot)
        if len(intercepts) == 1 and is_product and isinstance(product.inputs[0], Constant):
            found.append(_Start(intercepts.pop(), product))
    return found


def _rename(model: pm.Model, rv: Variable) -> None:
    """Append ``_centered``, in Bambi's spelling, to the name of a free variable."""
    old, value = rv.name, model.rvs_to_values[rv]
    rv.name = f"{old}_centered"
    value.name = value.name.replace(old, rv.name, 1)
    del model.named_vars[old]
    model.add_named_variable(rv, model.named_vars_to_dims.pop(old, None))
