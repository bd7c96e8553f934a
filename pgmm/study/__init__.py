"""Simulation studies, on local cores or on a Dask cluster."""

from pgmm.study.published import coverage
from pgmm.study.refits import recovery

__all__ = ["coverage", "recovery"]
