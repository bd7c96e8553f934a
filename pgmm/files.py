"""Replace a file whole or not at all, whoever is reading it and whenever the process is killed."""

from __future__ import annotations

import os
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


def save(path: str | os.PathLike[str], content: bytes | memoryview) -> None:
    """Write a user's file. If that fails, as on a full disk, an earlier one there stays whole."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r} to save into.")
    try:
        with replacing(target) as draft, draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # which names the draft, or nothing
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
