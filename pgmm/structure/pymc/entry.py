"""Where a model enters pgmm: Bambi's become plain PyMC, and a fit takes a copy of its own."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import pymc as pm

from pgmm.structure.pymc.bambi import named_as_centred, uncentred

if TYPE_CHECKING:
    import bambi

type Model = pm.Model | bambi.Model


def as_pymc(model: Model) -> pm.Model:
    """The PyMC model whose variables mean what the user takes their names to mean."""
    if isinstance(model, pm.Model):
        return named_as_centred(model)
    # Bambi is optional and slow to import. Whoever holds one of its models has imported it.
    if "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model):
        return uncentred(model)
    raise TypeError(f"Expected a pm.Model or a bambi.Model, not {type(model).__name__}.")
