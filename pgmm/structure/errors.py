"""The errors for a model that pgmm cannot integrate, and for data that no method could use."""


class StructureError(ValueError):
    """The model's effects cannot be integrated out in the way that was asked for."""


class NoEffects(StructureError):
    """No variable is clearly a random effect, though one may have been meant as such."""


class DataError(ValueError):
    """The model's data are at fault, as an index out of range or a missing covariate is."""
