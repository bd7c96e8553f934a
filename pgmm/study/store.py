"""Keep finished tasks in a folder, so that a study goes on where it was stopped."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import joblib
import numpy as np

import pgmm
from pgmm.arguments import Seed
from pgmm.files import replacing

type Folder = str | os.PathLike[str] | None
type Key = tuple[int, ...]


class Store:
    """A folder with ``study.json`` and a file for each finished task, or nothing at all.

    With no seed given, a study that is resumed goes on with the one that it began with.
    """

    def __init__(self, folder: Folder, settings: dict[str, Any], seed: Seed = None) -> None:
        self.entropy = int(np.random.default_rng(seed).integers(2**63))
        self.folder = None if folder is None else Path(folder).expanduser()
        if self.folder is None:
            return
        settings |= {"version": pgmm.__version__, "random_seed": self.entropy}
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (path := self.folder / "study.json").exists():
            with replacing(path) as draft:
                draft.write_text(json.dumps(settings, indent=1))
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{path} does not describe a study. Give another folder.") from None
        if seed is None:
            self.entropy = settings["random_seed"] = stored.get("random_seed", 0)
        if different := [name for name in settings if stored.get(name) != settings[name]]:
            raise ValueError(
                f"The folder {str(folder)!r} holds a different study: it differs in "
                f"{', '.join(different)}. Give another folder, or the same settings."
            )
        self.digest = joblib.hash(json.dumps(settings))[:12]

    def _name(self, task: Key) -> str:
        return "-".join([self.digest, *map(str, task)]) + ".npy"

    def get(self, task: Key) -> np.ndarray | None:
        """What was kept. An absent or damaged file is work to be done."""
        try:
            return np.load(self.folder / self._name(task)) if self.folder else None
        except (FileNotFoundError, EOFError, ValueError):
            return None

    def put(self, task: Key, found: np.ndarray) -> None:
        if self.folder:
            with replacing(self.folder / self._name(task)) as draft, draft.open("wb") as file:
                np.save(file, found)
