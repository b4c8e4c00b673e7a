import polars as pl
import pytest

import polars_cyclic as cy


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """One unsorted log with string ids, as Hive-partitioned Parquet, CSV and Arrow IPC."""
    directory = tmp_path_factory.mktemp("log")
    log = cy.simulate(
        120,
        cycles=3,
        rate={"a": 2.0, "b": 1.0},
        effects={"x": 0.4, "y": -0.2},
        frailty=0.3,
        censoring=0.5,
    )
    ids = pl.format("pump {}", "id").alias("id")
    events = log.events.with_columns(ids).sample(fraction=1, shuffle=True, seed=0)
    events.write_parquet(directory / "hive", partition_by="type")
    events.write_csv(directory / "log.csv")
    events.write_ipc(directory / "log.arrow")
    exposure = log.exposure.with_columns(ids, site=pl.col("id") % 9)
    exposure.write_parquet(directory / "exposure.parquet")
    return directory
