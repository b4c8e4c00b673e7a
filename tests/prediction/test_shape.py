from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from polars_cyclic._prediction.special_days import _compute_easter_days
from tests.prediction.helpers import DAYS, NEXT_YEAR, build_series_history


def forecast_days(counts, cycle="1y", **window):
    fit = build_series_history(counts).fit_rate(cycle=cycle)
    return fit.predict(every="1d", **NEXT_YEAR | window)


def test_monthly_totals_stay_on_first_day():
    table = forecast_days(np.where(DAYS.dt.day() == 1, 100, 0))
    assert_allclose(table["estimate"], np.where(table["period"].dt.day() == 1, 100, 0), rtol=1e-3)


def test_month_end_spike_follows_month_length():
    counts = np.where(DAYS.dt.month_end() == DAYS, 100, 10)
    fit = build_series_history(counts).fit_rate(cycle="1mo")
    table = fit.predict(start=date(2025, 1, 1), stop=date(2025, 4, 30), every="1mo")
    assert_allclose(table["estimate"], [400, 370, 400, 390], rtol=2e-3)


@pytest.mark.parametrize("is_noisy", [False, True])
def test_fixed_date_spike_survives_leap_year(is_noisy):
    means = np.where((DAYS.dt.month() == 12) & (DAYS.dt.day() == 25), 200, 10)
    counts = np.random.default_rng(0).poisson(means) if is_noisy else means
    table = forecast_days(counts, start=date(2024, 12, 24), stop=date(2024, 12, 26))
    assert_allclose(table["estimate"], [10, 200, 10], rtol=0.1 if is_noisy else 0.01)


def test_moving_holiday_is_found_by_its_weekday():
    is_holiday = (DAYS.dt.month() == 9) & (DAYS.dt.weekday() == 1) & (DAYS.dt.day() <= 7)
    table = forecast_days(np.random.default_rng(0).poisson(np.where(is_holiday, 20, 100)))
    assert table.filter(pl.col("estimate") < 60)["period"].to_list() == [date(2024, 9, 2)]


def test_easter_matches_published_dates():
    days = _compute_easter_days(np.array([1981, 2000, 2008, 2011, 2024, 2038, 2049]))
    expected = [
        "1981-04-19",
        "2000-04-23",
        "2008-03-23",
        "2011-04-24",
        "2024-03-31",
        "2038-04-25",
        "2049-04-18",
    ]
    assert days.astype("datetime64[D]").astype(str).tolist() == expected


def test_sparse_log_gives_smooth_positive_shape():
    means = 150 / len(DAYS) * (1 + 0.8 * np.cos(2 * np.pi * np.arange(len(DAYS)) / 365.25))
    errors = []
    for seed in range(5):
        estimate = forecast_days(np.random.default_rng(seed).poisson(means))["estimate"].to_numpy()
        assert estimate.min() > 0
        errors.append(np.sqrt(np.mean((estimate - means[:366]) ** 2)) / means.mean())
    assert np.mean(errors) < 0.25


def test_yearly_fit_finds_weekday_pattern():
    counts = np.random.default_rng(0).poisson(np.where(DAYS.dt.weekday() > 5, 10, 40))
    table = forecast_days(counts)
    weekdays = DAYS.dt.weekday().to_numpy() - 1
    means = np.bincount(weekdays, counts) / np.bincount(weekdays)
    assert_allclose(table["estimate"], means[table["period"].dt.weekday() - 1], rtol=0.05)


def test_trend_does_not_enter_shape():
    means = 200 * 1.1 ** (np.arange(len(DAYS) + 366) / 365.25)
    table = forecast_days(np.random.default_rng(0).poisson(means[: len(DAYS)]))
    assert_allclose(table["estimate"], means[len(DAYS) :], rtol=0.04)


@pytest.mark.parametrize("time_zone", [None, "America/New_York"])
def test_closed_hours_stay_closed_and_scheduled_hours_are_sharp(time_zone):
    hours = pl.datetime_range(
        datetime(2023, 1, 2), datetime(2023, 6, 4, 23), "1h", time_zone=time_zone, eager=True
    )
    counts = np.where(hours.dt.hour().is_between(9, 16), np.where(hours.dt.hour() == 9, 4, 30), 0)
    history = build_series_history(counts, hours, since=date(2023, 1, 2), until=date(2023, 6, 4))
    table = history.fit_rate(cycle="1w").predict(
        start=date(2023, 6, 5), stop=date(2023, 6, 5), every="1h"
    )
    assert_allclose(table["estimate"], counts[:24], rtol=0.01)
    assert (table["pred_high"] <= counts[:24] * 1.25).all()


def test_past_outbreak_does_not_recur():
    means = np.where(DAYS.is_between(date(2022, 6, 1), date(2022, 6, 21)), 100, 20)
    table = forecast_days(np.random.default_rng(0).poisson(means))
    assert table["estimate"].max() < 1.1 * table["estimate"].min()


def test_spike_in_last_bin_of_log_survives():
    weeks = np.arange(1, 209)
    history = build_series_history(
        np.where(weeks % 52, 10, 50), weeks, since=1, until=209, closed="left"
    )
    table = history.fit_rate(cycle=52).predict(start=260, stop=262, every=1)
    assert_allclose(table["estimate"], [50, 10], rtol=0.05)
