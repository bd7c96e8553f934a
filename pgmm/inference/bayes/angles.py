"""Coordinates for ``pm.LKJCholeskyCov`` in which its posterior has a mode, and no funnel.

PyMC's are the factor's own entries. A row of those shrinks with its sd, so from the third row on
their density grows without bound as that sd goes to zero.
"""

from __future__ import annotations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CholeskyCovPacked
from pymc.logprob.transforms import Transform
from pytensor.tensor.variable import TensorVariable

from pgmm.structure.pymc.copies import snapshot
from pgmm.structure.tracing.tracer import Tracer


class SdsAndAngles(Transform):
    """A row's log sd stands on the diagonal, after the arctanh of each partial correlation."""

    name, ndim_supp = "sds-and-angles", 1

    def __init__(self, size: int) -> None:
        self.size = size

    def backward(self, value: TensorVariable, *inputs: object) -> TensorVariable:
        rows, columns, diagonal, is_earlier = self._layout()
        lengths = pt.exp(value[diagonal] + _log_sech(value) @ is_earlier.T)
        return lengths * pt.where(rows == columns, 1, pt.tanh(value))

    def forward(self, value: TensorVariable, *inputs: object) -> TensorVariable:
        rows, columns, _, is_earlier = self._layout()
        after = value**2 @ is_earlier + (rows == columns)
        log_sds = pt.log(value**2 @ np.equal.outer(rows, rows).astype(float)) / 2
        return pt.where(rows == columns, log_sds, pt.arcsinh(value / pt.sqrt(after)))

    def log_jac_det(self, value: TensorVariable, *inputs: object) -> TensorVariable:
        rows, columns, *_ = self._layout()
        return pt.sum((rows == columns) * (rows + 1) * value + (rows - columns) * _log_sech(value))

    def _layout(self) -> tuple[np.ndarray, ...]:
        """For each entry: its row, its column, its row's last entry, and those before it there."""
        rows, columns = np.tril_indices(self.size)
        is_earlier = np.equal.outer(rows, rows) & np.greater.outer(columns, columns)
        return rows, columns, np.flatnonzero(rows == columns)[rows], is_earlier.astype(float)


def _log_sech(x: TensorVariable) -> TensorVariable:
    return np.log(2) + x - pt.softplus(2 * x)


def with_angles(model: pm.Model) -> pm.Model:
    """The same model, with `SdsAndAngles` for each such factor."""
    transforms = model.rvs_to_transforms.items()
    packed = {rv.name: x for rv, x in transforms if isinstance(x, CholeskyCovPacked)}
    if not packed:
        return model
    model = snapshot(model)
    for name, transform in packed.items():
        size = np.size(Tracer({})(transform.diag_idxs))
        model.rvs_to_transforms[model[name]] = SdsAndAngles(size)
    return model
