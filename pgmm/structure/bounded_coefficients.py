"""Regression coefficients whose priors bound them, as ``pm.Uniform("slope", -10, 10)`` does.

PyMC transforms such a variable, so no predictor is linear in its coordinate. A fit does not use the
priors, and so can treat it as an ordinary coefficient for as long as the estimate is within bounds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform

from pgmm.algebra.calculus import is_affine
from pgmm.algebra.expression import walk
from pgmm.structure.pymc.copies import snapshot
from pgmm.structure.reading import read
from pgmm.structure.responses.response import is_mean_parameter
from pgmm.structure.structure import Structure
from pgmm.structure.supports import supports

_BOUNDS = IntervalTransform | LogOddsTransform | LogTransform


def without_bounds(structure: Structure) -> Structure | None:
    """The same likelihood with those coefficients untransformed, or ``None`` if there are none."""
    slices, transforms = structure.parameters.slices, structure.model.rvs_to_transforms
    is_candidate = _in_predictors(structure) & ~structure.is_covariance
    names = [
        str(rv.name)
        for rv in structure.roles.parameters
        if isinstance(transforms[rv], _BOUNDS) and is_candidate[slices[rv.name]].all()
    ]
    names = [name for name in names if is_mean_parameter(structure)[slices[name]].all()]
    while names:
        model = snapshot(structure.model)
        model.rvs_to_transforms.update({model[name]: None for name in names})
        other = read(model, list(structure.effects.shapes))
        linear = [name for name in names if other.is_coefficient[slices[name]].all()]
        if linear == names:
            return other
        names = linear
    return None


def is_within_bounds(structure: Structure, estimates: Mapping[Any, Any]) -> bool:
    """Whether the parameters can take these values. One that is NaN has no value to object to."""
    for name in structure.parameters.shapes:
        floor, ceiling = supports(structure.named[name], structure.parameters.size)
        values = np.ravel(estimates[name])
        if ((values < floor) | (values > ceiling)).any():
            return False
    return True


def _in_predictors(structure: Structure) -> np.ndarray:
    """Which transformed parameters are added to the effects in some predictor."""
    found, expressions = np.zeros(structure.parameters.size, bool), structure.inputs.expressions
    for term in structure.terms:
        for x in walk([term.outer or term.density]):
            if x.op == "sum" and "random" in x.kinds and is_affine(x, "random"):
                inputs = (each for leaf in x.symbols for each in expressions[term.inputs_of(leaf)])
                found[[leaf.index for each in inputs for leaf in each.symbols]] = True
    return found
