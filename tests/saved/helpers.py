"""Saving to memory, and comparing a loaded model's results with the original's."""

import io

import polars as pl
from polars.testing import assert_frame_equal

import polars_cyclic as cy

_UNCERTAINTY = r"^.*(std_error|_low|_high)$"


def save_to_text(fit, **options):
    file = io.StringIO()
    fit.save(file, **options)
    return file.getvalue()


def save_and_load(fit, expressions=(), **options):
    return cy.load(io.StringIO(save_to_text(fit, **options)), expressions=expressions)


def assert_same_results(actual, expected, *, is_compressed, tolerance=0.03):
    """Only a rate model's covariance is compressed: its standard errors are within 3%."""
    if not is_compressed:
        assert_frame_equal(actual, expected, rel_tol=1e-9)
        return
    assert actual.schema == expected.schema
    assert_frame_equal(actual.drop(_UNCERTAINTY), expected.drop(_UNCERTAINTY), rel_tol=1e-9)
    errors = pl.col("^.*std_error$")
    assert_frame_equal(
        actual.select(errors), expected.select(errors), rel_tol=tolerance, abs_tol=1e-12
    )
