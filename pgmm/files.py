"""Replace a file whole or not at all, whoever is reading it and whenever the process is killed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of ``path`` if the block ends without an error."""
    with TemporaryDirectory(prefix=".pgmm-", dir=path.parent) as folder:
        yield (draft := Path(folder) / "draft")
        draft.replace(path)
