import gc
import json
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(100_000)  # or collecting the compilers' objects takes a tenth of the time
matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DATA = Path(__file__).parent / "data"
LONG = (Path(__file__).parent / "long.txt").read_text().splitlines()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that long.txt names, where a star stands for any text."""
    names = re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in LONG))
    for item in items:
        if names.fullmatch(item.name):
            item.add_marker(pytest.mark.long)


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture(scope="session")
def reference():
    return json.loads((DATA / "reference.json").read_text())
