"""The record of a comparison. It holds numbers and labels, and nothing of the model."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd
import xarray as xr

from pgmm.comparison.verdict import answer
from pgmm.plots.text import overview, overview_html
from pgmm.results import storage
from pgmm.results.storage import PathLike

_COLUMNS = ["mean", "sd", "mcse_mean", "mcse_sd", "shift", "sd_ratio", "differs"]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """How methods differ from a reference, which comes first in every table.

    Attributes
    ----------
    level : str
    trees : dict
        Each answering method's draws, in the form that ArviZ's plots take. At the level of fits
        they come from the estimates' normal approximation.
    notes : tuple of str
    tables : dict
        The numbers behind the tables and the figures.

    Examples
    --------
    >>> import pgmm
    >>> model = pgmm.models.cbpp()
    >>> result = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False)
    >>> result.level, result.reference
    ('fit', 'AGHQ()')
    """

    level: str
    trees: dict[str, xr.DataTree]
    notes: tuple[str, ...]
    tables: dict[str, xr.Dataset]

    @property
    def reference(self) -> str:
        """The reference's name."""
        return self.summary().index[0]

    def summary(self) -> pd.DataFrame:
        """A row for each method.

        Returns
        -------
        DataFrame
            ``log_marginal`` (``log_evidence`` for posteriors) with its ``error``, ``mcse``,
            ``kind`` and ``difference`` from the reference's; for fits, ``likelihood_lost`` under
            the exact likelihood; ``max_shift``, the largest shift in the reference's sds, and its
            ``parameter``; ``sd_ratio``, the ratio of sds that is farthest from one; the like for
            the effects; ``seconds`` and ``compile_seconds``; ``status``; ``will_do``, with the
            ``verdict`` that says why; and ``messages``.

        Examples
        --------
        >>> import pgmm
        >>> model = pgmm.models.cbpp()
        >>> result = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False)
        >>> result.summary().loc["Laplace()", "will_do"]
        'for the parameters'
        """
        return storage.to_frame(self.tables["summary"])

    def parameters(self) -> pd.DataFrame:
        """A row for each method and parameter. For a fit, ``sd`` is the standard error.

        ``shift`` is in the reference's sds, and ``differs`` says whether it or ``sd_ratio`` is
        beyond Monte Carlo error. At the conditional level the table is empty.

        Examples
        --------
        >>> import pgmm
        >>> model = pgmm.models.cbpp()
        >>> result = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False)
        >>> round(float(result.parameters().loc[("Laplace()", "sd_herd"), "shift"]), 2)
        -0.03
        """
        return _frame(self.tables["parameters"], "parameter")

    def effects(self) -> pd.DataFrame:
        """A row for each method and effect, with the columns of `parameters`.

        Examples
        --------
        >>> import pgmm
        >>> model = pgmm.models.cbpp()
        >>> result = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False)
        >>> len(result.effects().loc["Laplace()"])
        15
        """
        return _frame(self.tables["effects"], "effect")

    def save(self, path: PathLike) -> None:
        """Write a netCDF file for `pgmm.load`.

        Examples
        --------
        >>> import tempfile
        >>> import pgmm
        >>> model = pgmm.models.cbpp()
        >>> result = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(f"{folder}/cbpp.nc")
        ...     again = pgmm.load(f"{folder}/cbpp.nc")
        >>> again.reference
        'AGHQ()'
        """
        about = {"level": self.level, "notes": self.notes, "trees": list(self.trees)}
        groups = {"/": xr.Dataset(attrs=about)}
        groups |= {f"/tables/{name}": table for name, table in self.tables.items()}
        for i, tree in enumerate(self.trees.values()):
            for node in tree.subtree:
                groups[f"/trees/{i}{node.path}".rstrip("/")] = node.to_dataset(inherit=False)
        storage.write(groups, path, "comparison")

    def report(self, path: PathLike) -> None:
        """Write the verdicts, tables and figures as one self-contained HTML file.

        Examples
        --------
        >>> import tempfile
        >>> import pgmm
        >>> model = pgmm.models.cbpp()
        >>> result = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.report(f"{folder}/cbpp.html")
        """
        from pgmm.plots.page import report  # Matplotlib is slow to load, and tables need none.

        report(self, path)

    def __repr__(self) -> str:
        return overview(self)

    def _repr_html_(self) -> str:
        return overview_html(self)


def restore(tree: xr.DataTree) -> Comparison:
    """The comparison that `Comparison.save` wrote."""
    stored = tree.children["trees"].children
    trees = {name: stored[str(i)].copy() for i, name in enumerate(tree.attrs["trees"])}
    for each in trees.values():
        each.name = None
    tables = {name: node.to_dataset() for name, node in tree["tables"].children.items()}
    if "will_do" not in (summary := storage.to_frame(tables["summary"])):  # an earlier format
        summary.insert(summary.shape[1] - 2, "will_do", summary["verdict"].map(answer))
        tables["summary"] = storage.from_frame(summary)
    return Comparison(tree.attrs["level"], trees, tree.attrs["notes"], tables)


def _frame(table: xr.Dataset, name: str) -> pd.DataFrame:
    table = table.assign(differs=table["shift_differs"] | table["sd_differs"])
    index = pd.MultiIndex.from_product(
        [table["method"].values, table["label"].values], names=["method", name]
    )
    return pd.DataFrame({column: table[column].values.ravel() for column in _COLUMNS}, index)
