"""The error for a model that pgmm cannot integrate."""


class StructureError(ValueError):
    """The model's effects cannot be integrated out in the way that was asked for."""
