from datetime import date

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy

DAY = pl.col("day")
DAYS = pl.DataFrame({"day": pl.date_range(date(2021, 1, 1), date(2023, 12, 31), eager=True)})
RATE = (6 + 0.4 * (2 * np.pi * (DAY.dt.ordinal_day() - 196) / 365).cos()).exp()  # 15 July


def sum_by_period(period, label, offset="0d"):
    rows = DAYS.group_by(DAY.dt.offset_by(offset).dt.truncate(period).alias("period")).agg(
        count=RATE.sum().round(), days=pl.len(), day=label
    )
    return rows.filter(pl.col("days") >= 7).sort("day")


def fit_counts(rows, term=None):
    term = term or cy.Cosinor("day", "1y")
    return rows.cyclic.fit_glm("count", term, family="poisson", offset=pl.col("days").log())


@pytest.mark.parametrize("label", [DAY.min(), DAY.max()])
@pytest.mark.parametrize("period", ["1w", "1mo", "1q"])
def test_peak_of_period_counts_is_independent_of_label(period, label):
    peak = fit_counts(sum_by_period(period, label)).peaks().row(0, named=True)
    assert peak["when"] == "15 Jul"
    assert peak["estimate"] == pytest.approx(195, abs=0.3)


@pytest.mark.parametrize(
    "rows",
    [
        sum_by_period("1w", DAY.max(), offset="1d"),  # weeks that end on Saturday
        sum_by_period("1mo", DAY.min().dt.strftime("%Y-%m")).lazy(),
        sum_by_period("1mo", DAY.min().cast(pl.Datetime).dt.replace_time_zone("Asia/Tokyo")),
    ],
)
def test_peak_of_period_counts_in_other_encodings(rows):
    assert fit_counts(rows).peaks()["when"][0] == "15 Jul"


def test_spline_fit_predicts_same_month_for_any_label(tmp_path):
    first, last = sum_by_period("1mo", DAY.min()), sum_by_period("1mo", DAY.max())
    fit_counts(first, cy.PeriodicCS("day", "1y")).save(tmp_path / "fit.json")
    fit = cy.load(tmp_path / "fit.json", expressions=pl.col("days").log())
    np.testing.assert_allclose(fit.predict(last)["estimate"], first["count"], rtol=0.01)


def test_gap_alignment_takes_dates_as_given():
    term = cy.Cosinor("day", cy.Cycle("1y", align="gap"))
    assert fit_counts(sum_by_period("1mo", DAY.min()), term).peaks()["when"][0] == "30 Jun"


def test_reused_term_drops_row_period_on_daily_rows():
    (term,) = fit_counts(sum_by_period("1mo", DAY.min())).terms.values()
    daily = DAYS.with_columns(count=RATE.round(), days=1)
    expected = fit_counts(daily).coefficients()["estimate"]
    np.testing.assert_allclose(fit_counts(daily, term).coefficients()["estimate"], expected)


def test_basis_of_monthly_fit_is_evaluated_at_midpoints():
    (term,) = fit_counts(sum_by_period("1mo", DAY.min())).terms.values()
    rows = pl.DataFrame({"day": [date(2023, 1, 1), date(2023, 2, 1)]}).cyclic.with_basis(term)
    np.testing.assert_allclose(rows[:, 2], np.sin(2 * np.pi * np.array([15, 44.5]) / 365))
