"""The errors for a model that pgmm cannot integrate, and for data that no method could use."""

from collections.abc import Sequence


class StructureError(ValueError):
    """The model's effects cannot be integrated out in the way that was asked for.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("verbagg")
    >>> crossed = pgmm.models.glmm("yes ~ (1 | person) + (1 | item)", data, "bernoulli")
    >>> try:
    ...     pgmm.fit(crossed, pgmm.AGHQ())
    ... except pgmm.StructureError as error:
    ...     print("Collapsed()" in str(error))
    True
    """


class UnclearEffects(StructureError):
    """The model does not say which variables are effects. The ``likeliest`` could be named."""

    def __init__(self, message: str, likeliest: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.likeliest = list(likeliest)


class DataError(ValueError):
    """The model's data are at fault, as an index out of range or a missing covariate is."""
