"""Objects that hold a PyMC model, and can be pickled and deep-copied all the same."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Self, SupportsIndex

import cloudpickle

_is_inside = ContextVar("is_inside", default=False)


class Portable:
    """Pickled by cloudpickle, whichever pickler asks: a PyMC model holds local functions.

    The outermost `Portable` is written in one piece, so what its parts share stays shared.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if _is_inside.get():
            return super().__reduce_ex__(protocol)
        token = _is_inside.set(True)
        try:
            return cloudpickle.loads, (cloudpickle.dumps(self),)
        finally:
            _is_inside.reset(token)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other
