"""Means and contrasts by the text of their terms, as the command and the report ask for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from pgmm.inference.fitted.means.grid import Names

if TYPE_CHECKING:
    from pgmm.inference.fitted.fit import Fit


def named_tables(fit: Fit, means: Names, contrasts: Names) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each table after its title. ``"a | b"`` is ``a`` within each level of ``b``.

    A fit without estimates has none, and its own messages say why.
    """
    for title, make, given in ("Means", fit.means, means), ("Contrasts", fit.contrasts, contrasts):
        for text in [given] if isinstance(given, str) else given or ():
            terms, _, by = map(str.strip, text.partition("|"))
            if fit.solution.is_usable:
                yield f"{title} of {text}", make(terms, by=by or None)
