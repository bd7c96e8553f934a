"""Python that starts in a clone imports the clone's ``pgmm/``, and not the installed package.

There ``models/`` lies beside this folder, where an installation has it inside.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from os.path import dirname


class _ModelsFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root = dirname(dirname(__file__))
        return PathFinder.find_spec(name, [root]) if name == "pgmm.models" else None


def find_models_beside() -> None:
    """The finder comes last, so it is asked only if ``pgmm.models`` is nowhere else."""
    sys.meta_path.append(_ModelsFinder())
