"""Methods side by side."""

from pgmm.comparison.result import Comparison, restore

__all__ = ["Comparison", "restore"]
