import polars as pl
from polars.testing import assert_frame_equal


def create_history(events, exposure, **options):
    type_column = "type" if "type" in events.collect_schema() else None
    return events.cyclic.events(
        id="id", time="time", type=type_column, exposure=exposure, **options
    )


def collect_estimates(fit):
    """Return the baseline's parameters, followed by the coefficients."""
    return pl.concat([fit.parameters(), fit.coefficients()], how="diagonal")


def predict_model(fit, *arguments, **options):
    return fit.predict(*arguments, method="model", **options)


def assert_close(actual, expected, tolerance=1e-6):
    assert_frame_equal(actual, expected, rel_tol=tolerance, abs_tol=tolerance / 100)
