"""Automatic differentiation variational inference (Kucukelbir et al., 2017)."""

from __future__ import annotations

from dataclasses import dataclass

from pgmm.integrators.sampler import Sampler


@dataclass(frozen=True, repr=False)
class ADVI(Sampler):
    """Independent normals on PyMC's unconstrained scale, fitted until they stop moving.

    At fixed parameters, with one effect in each cluster, it is `GVA` found by sampling.
    """

    kind = "lower_bound"
    refuses = {"fit": "GVA()", "marginalize": "GVA()"}  # noqa: RUF012
