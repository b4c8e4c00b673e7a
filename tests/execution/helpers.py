"""The fits that every execution mode must agree on."""

import polars as pl
from polars.testing import assert_frame_equal

import polars_cyclic as cy


def scan_history(data_directory, log=None):
    log = pl.scan_parquet(data_directory / "hive") if log is None else log
    exposure = pl.scan_parquet(data_directory / "exposure.parquet")
    return cy.Cyclic(log).events(id="id", time="time", type="type", exposure=exposure)


def compute_results(data_directory, model, cluster=None):
    exposure = pl.scan_parquet(data_directory / "exposure.parquet")
    season, history = cy.PeriodicCS("time", 1, 3), scan_history(data_directory)
    if model == "glm":
        rows = pl.scan_parquet(data_directory / "hive").join(exposure, "id")
        fit = rows.cyclic.fit_glm(pl.col("type") == "a", ["x", season], cluster=cluster)
        return [fit.coefficients(), fit.curve()]
    if model == "intensity":
        fit, extra = history.fit_intensity(["x", season], shared=["y"], cluster=cluster), []
    else:
        fit = history.fit_rate(["x"], shared=[cy.RCS("y", 3)], cycle=1, cluster=cluster, ties=model)
        extra = [fit.baseline(), fit.test_periodicity()]
    forecast = fit.predict(exposure, by="x", start=3, stop=4.5).collect()
    return [fit.coefficients(), forecast, fit.residuals().lazy().collect(), *extra]


def assert_same_tables(actual, expected):
    for actual_table, expected_table in zip(actual, expected, strict=True):
        assert_frame_equal(actual_table, expected_table, rel_tol=1e-9, abs_tol=1e-10)


def create_recording_source(rows, record_read):
    """Return a LazyFrame of `rows` that calls `record_read(column_names)` at each read."""

    def scan(names, predicate, limit, _):
        record_read(names or rows.columns)
        selected = rows if predicate is None else rows.filter(predicate)
        yield selected.select(names or rows.columns).head(limit or rows.height)

    return pl.io.plugins.register_io_source(scan, schema=rows.schema)
