import subprocess
import sys
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy

KNOTS = [date(2021, month, 1) for month in (2, 4, 7, 9, 11)]
DAYS = pl.DataFrame({"at": pl.date_range(date(2020, 1, 1), date(2022, 1, 1), "5d", eager=True)})


@pytest.mark.parametrize(
    ("method", "basis_type", "arguments"),
    [
        ("periodic_rcs", cy.PeriodicRCS, ("1y", KNOTS)),
        ("periodic_cs", cy.PeriodicCS, ("1y", KNOTS)),
        ("rcs", cy.RCS, (KNOTS,)),
        ("cosinor", cy.Cosinor, ("1y", 2)),
        ("steps", cy.Steps, ("1w", 7)),
    ],
)
def test_expression_matches_with_basis(method, basis_type, arguments):
    struct = getattr(pl.col("at").cyclic, method)(*arguments)
    lazy = DAYS.lazy().cyclic.with_basis(basis_type("at", *arguments))
    assert "python" not in lazy.explain().lower()
    assert_frame_equal(DAYS.with_columns(struct.struct.unnest()), lazy.collect())


def test_fold_uses_wall_clock():
    times = [datetime(2024, 3, 10, 9), datetime(2024, 11, 3, 9)]
    frame = pl.DataFrame({"at": times}).with_columns(
        pl.col("at").dt.replace_time_zone("America/New_York")
    )
    folded = frame.cyclic.fold("at", "1d")
    assert folded["gap"].to_list() == [timedelta(hours=9)] * 2
    assert_frame_equal(frame.with_columns(pl.col("at").cyclic.fold("1d").struct.unnest()), folded)


def test_non_finite_time_gives_nulls():
    frame = pl.DataFrame({"t": [None, np.nan, np.inf, 1.0]})
    terms = cy.Steps("t", 4, 2), cy.Cosinor("t", 4)
    added = frame.cyclic.fold("t", 4).cyclic.with_basis(*terms).drop("t")
    assert added.null_count().row(0) == (3,) * 6


def test_by_gives_columns_per_group():
    frame = pl.DataFrame({"t": [0.0, 6.0], "g": ["a", "b"]})
    actual = frame.cyclic.with_basis(cy.Cosinor("t", 24, by="g", name="s"))
    assert actual.columns[2:] == ["s_cos1:g[a]", "s_sin1:g[a]", "s_cos1:g[b]", "s_sin1:g[b]"]
    np.testing.assert_allclose(actual[:, 2:], [[1, 0, 0, 0], [0, 0, 0, 1]], atol=1e-15)


def test_existing_column_name_raises():
    with pytest.raises(cy.DataError, match="already has 'gap'"):
        DAYS.with_columns(gap=1).cyclic.fold("at", "1y")
    term = cy.Cosinor("at", "1y")
    with pytest.raises(cy.DataError, match="already has"):
        DAYS.cyclic.with_basis(term).cyclic.with_basis(term)


def test_expression_rejects_knot_count():
    with pytest.raises(cy.ArgumentError, match="list the knots"):
        pl.col("at").cyclic.periodic_cs("1y", 5)


def test_package_import_does_not_load_scipy():
    code = "import sys, polars_cyclic; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "covariate",
    [pl.row_index(), pl.int_range(pl.len()), pl.lit(pl.Series([1, 3, 2, 4])), pl.col("x").rank()],
)
def test_predict_rejects_row_dependent_covariate(covariate):
    frame = pl.DataFrame({"x": [1.0, 2, 3, 4], "y": [1.0, 3, 4, 9]})
    fit = frame.cyclic.fit_glm("y", covariate.alias("index"), family="gaussian")
    with pytest.raises(cy.DataError, match="depends on other rows"):
        fit.predict(frame.tail(2))


def test_predict_accepts_binned_covariate():
    frame = pl.DataFrame({"x": [1.0, 2, 3, 4], "y": [1.0, 3, 4, 8]})
    bins = pl.col("x").bin_intervals([2.5], labels=["low", "high"])
    fit = frame.cyclic.fit_glm("y", bins, family="gaussian")
    np.testing.assert_allclose(fit.predict(frame.tail(1))["estimate"], [6])
