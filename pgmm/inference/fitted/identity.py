"""What tells whether two fits are to the same rows, or of the same model."""

from __future__ import annotations

from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from pgmm.models import formula_of
from pgmm.structure.responses.means import trials_of
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.tracer import Tracer


def scattered_effects(structure: Structure) -> np.ndarray:
    """Effects at which nothing vanishes by chance."""
    return structure.effects_start + 0.3 * np.sin(1 + np.arange(structure.effects.size))


def _digest(*arrays: Any) -> str:
    hashed = (pd.util.hash_array(np.ravel(x)).tobytes() for x in arrays)
    return sha256(b"".join(hashed)).hexdigest()


def describe_response(structure: Structure) -> tuple[float, dict[str, Any]]:
    """The number of rows, and what tells whether another fit is to the same ones."""
    tracer, found = Tracer(structure.data), responses(structure)
    rows, families, discrete, arrays = 0.0, [], [], list[np.ndarray]()
    for target in structure.roles.likelihood:
        if (response := found.get(str(target.name))) is None:
            own = (target.name, "likelihood")
            rows += sum(term.size for term in structure.terms if (term.source, term.role) == own)
            families.append("Potential")
            continue
        rv, y, trials = response.distribution, response.values, np.ones(())
        if (given := trials_of(rv)) is not None:
            trials = tracer(structure.graphs.over_values([given])[0])
        weights = np.ones(()) if response.weights is None else response.weights
        arrays += [np.broadcast_to(x, y.shape).astype(float) + 0.0 for x in (y, trials, weights)]
        rows += response.rows
        families.append(response.family or type(rv.owner.op).__name__)
        discrete.append(np.dtype(rv.type.dtype).kind != "f")
    known, formula = len(found) == len(families), formula_of(structure.model)
    index = formula and _digest(pd.util.hash_pandas_object(formula.index).to_numpy())
    values = _digest(*arrays) if known else None
    return float(rows), {
        "values": values,
        "index": index,
        "families": families,
        "discrete": discrete,
    }


def identity(structure: Structure) -> dict[str, Any]:
    """What differs between two models, or two data sets, that have different likelihoods."""
    shapes = structure.parameters.shapes | structure.effects.shapes
    labels = [
        structure.labels.coords(dim, length).astype(object)
        for name, shape in shapes.items()
        for dim, length in zip(structure.labels.dims(name, shape), shape, strict=True)
    ]
    texts = np.array([repr(shapes), *(str(x) for each in labels for x in each)], object)
    inputs, effects = structure.inputs(structure.generic_theta), scattered_effects(structure)
    rows = np.concatenate([term.log_density(inputs, effects) for term in structure.terms])
    # No row may drown the others, as one far from this point would.
    return {"digest": _digest(texts), "density": float(np.arcsinh(np.nan_to_num(rows)).sum())}
