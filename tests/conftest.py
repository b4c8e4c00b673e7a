import json
import os
from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, settings

# Parallel tests would otherwise spin on one another's BLAS threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def get_shared_directory(name):
    """Return a directory of outside data beside the checkout. Only CI requires it."""
    directory = Path(__file__).parents[2] / "shared" / name
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{directory} does not exist")
    return directory


@pytest.fixture(scope="session")
def reference():
    return get_shared_directory("reference")


@pytest.fixture(scope="session")
def forecasting():
    return get_shared_directory("forecasting")


@pytest.fixture(scope="session")
def load_case(reference):
    """Return a function from a model and a case of the extensions to its values and its rows."""
    directory = reference / "extensions"
    fits = json.loads((directory / "fits.json").read_text())
    return lambda model, name: (
        fits[model][name],
        pl.read_csv(directory / fits[model][name]["data"]),
    )
