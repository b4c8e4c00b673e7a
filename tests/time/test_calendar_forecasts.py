"""The mean function of the rate model on real calendars."""

from datetime import date, datetime, time, timedelta

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy

DAY = pl.col("time")
IS_MONTH_END = DAY.dt.day() == DAY.dt.days_in_month()


def build_history(count, first=date(2021, 1, 1), last=date(2023, 12, 31), time_zone=None):
    days = pl.DataFrame({"time": pl.date_range(first, last, eager=True)})
    log = days.select(DAY.repeat_by(count.cast(pl.Int64) + 0 * DAY.dt.day()).explode())
    if time_zone is not None:
        log = log.select(DAY.dt.combine(time(23, 30)).dt.replace_time_zone(time_zone))
    return log.cyclic.events(time="time", since=first, until=last)


def predict_means(fit, start, stop, every):
    return fit.predict(start=start, stop=stop, every=every, method="model")["estimate"].to_numpy()


@pytest.mark.parametrize("time_zone", [None, "America/New_York"])
@pytest.mark.parametrize("first_year", [2020, 2021])
@pytest.mark.parametrize("is_event_day", [DAY.dt.day() == 1, IS_MONTH_END])
def test_yearly_cycle_keeps_monthly_totals_in_their_months(is_event_day, first_year, time_zone):
    history = build_history(100 * is_event_day, date(first_year, 1, 1), time_zone=time_zone)
    means = predict_means(history.fit_rate(cycle="1y"), date(2024, 1, 1), date(2025, 12, 31), "1mo")
    np.testing.assert_allclose(means, np.full(24, 100))


@pytest.mark.parametrize("origin", [None, date(2020, 7, 1), date(2020, 2, 29)])
def test_yearly_cycle_keeps_fixed_date_spike(origin):
    history = build_history(10 + 190 * ((DAY.dt.month() == 12) & (DAY.dt.day() == 25)))
    fit = history.fit_rate(cycle=cy.Cycle("1y", origin))
    means = predict_means(fit, date(2024, 1, 1), date(2024, 12, 31), "1d")
    np.testing.assert_allclose(means, np.where(np.arange(366) == 359, 200, 10))


def test_leap_day_has_its_own_estimate():
    history = build_history(1 + 4 * (date(2020, 2, 29) == DAY), date(2020, 1, 1))
    fit = history.fit_rate(cycle="1y")
    np.testing.assert_allclose(predict_means(fit, "2024-02-28", "2024-03-01", "1d"), [1, 5, 1])
    np.testing.assert_allclose(predict_means(fit, "2025-02-28", "2025-03-01", "1d"), [1, 1])
    at = [timedelta(365), timedelta(366)]
    np.testing.assert_allclose(fit.baseline(at=at)["estimate"], [365, 370])


@pytest.mark.parametrize("cycle", ["1mo", "1q", cy.Cycle("1mo", date(2020, 1, 15))])
@pytest.mark.parametrize(
    "is_spike",
    [
        IS_MONTH_END,
        DAY.dt.day() == 25,
        DAY.dt.day() == 28,
        DAY.dt.days_in_month() - DAY.dt.day() == 5,
    ],
)
def test_monthly_cycle_keeps_spike_on_its_day(cycle, is_spike, tmp_path):
    fit = build_history(10 + 90 * is_spike).fit_rate(cycle=cycle)
    days = pl.DataFrame({"time": pl.date_range(date(2025, 1, 1), date(2025, 4, 30), eager=True)})
    fit.save(tmp_path / "fit.json")
    for model in (fit, cy.load(tmp_path / "fit.json")):
        means = predict_means(model, date(2025, 1, 1), date(2025, 4, 30), "1d")
        np.testing.assert_allclose(means, days.select(10 + 90 * is_spike.cast(int)).to_series())


def test_days_missing_from_short_months_are_imputed():
    history = build_history(10 + 90 * IS_MONTH_END, date(2025, 2, 1), date(2025, 2, 28))
    means = predict_means(history.fit_rate(cycle="1mo"), date(2025, 3, 1), date(2025, 4, 30), "1mo")
    np.testing.assert_allclose(means, [400, 390])


def test_gap_alignment_matches_elapsed_time():
    fit = build_history(10 + 90 * IS_MONTH_END, last=date(2024, 12, 31)).fit_rate(
        cycle=cy.Cycle("1mo", align="gap")
    )
    days = pl.date_range(date(2021, 1, 1), date(2024, 12, 31), eager=True).to_frame("time")
    by_day = days.group_by(DAY.dt.day()).agg(mean=(10 + 90 * IS_MONTH_END).mean()).sort("time")
    np.testing.assert_allclose(predict_means(fit, "2025-01-01", "2025-01-31", "1d"), by_day["mean"])


def test_monthly_curve_includes_month_end():
    fit = build_history(10 + 90 * IS_MONTH_END).fit_rate(cycle="1mo")
    assert fit.peaks()["when"][0] == "day 31"


def test_risk_sets_pool_equal_dates():
    history = build_history(DAY.dt.strftime("%m%d") == "1225", date(2020, 1, 1))
    risk_sets = history.risk_sets(cycle="1y").collect()
    assert risk_sets.select("gap", "events", "at_risk").rows() == [(timedelta(358), 4, 4)]


@pytest.mark.parametrize("model", ["rate", "intensity"])
def test_every_starts_at_origin_of_fit_or_of_cycle(model):
    week = cy.Cycle("1w", origin=date(2023, 1, 1))  # a Sunday
    history = build_history(pl.lit(1), date(2023, 1, 1), date(2023, 3, 25))
    if model == "rate":
        fit = history.fit_rate(cycle=week)
    else:
        terms = [cy.Cosinor("time", "4w"), cy.Cosinor("time", week)]
        fit = history.fit_intensity(terms, baseline="constant")
    for every, expected in [("1w", [7, 7]), ("7d", [7, 7]), (cy.Cycle("1w"), [1, 7, 6])]:
        np.testing.assert_allclose(predict_means(fit, "2023-04-02", "2023-04-15", every), expected)


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [("2099-01", "2099-12", 365), ("2000-01", "2099-12", 36_525), ("2020-W53", "2020-W53", 7)],
)
def test_predict_covers_whole_months_and_weeks(start, stop, expected):
    fit = build_history(pl.lit(1)).fit_rate(cycle="1y")
    np.testing.assert_allclose(predict_means(fit, start, stop, None), [expected])


def test_predict_rejects_placeholder_stop():
    fit = build_history(pl.lit(1)).fit_rate(cycle="1y")
    for start, stop in [("2025-01-01", "2099-12-31"), ("9999-01-01", "9999-12-31")]:
        with pytest.raises(cy.DataError, match="placeholder"):
            fit.predict(
                pl.DataFrame({"start": [start], "stop": [stop]}), start="start", stop="stop"
            )


def test_epoch_nanoseconds_give_results_of_datetimes():
    log = cy.simulate(
        30, cycle="1d", rate=5.0, effects={"x": 0.5}, start=datetime(2024, 5, 1), entry=0.3
    )
    to_epoch = pl.selectors.datetime().dt.epoch("ns")
    exposure = log.exposure.with_columns(to_epoch)
    history = log.events.with_columns(to_epoch).cyclic.events(
        id="id", time="time", exposure=exposure, closed="left"
    )
    fit, expected = (
        history.fit_rate("x", cycle=86_400 * 10**9),
        log.history().fit_rate("x", cycle="1d"),
    )
    np.testing.assert_allclose(fit.coefficients()["estimate"], expected.coefficients()["estimate"])
    np.testing.assert_allclose(
        fit.predict(exposure, method="model")["estimate"],
        expected.predict(log.exposure, method="model")["estimate"],
    )
    with pytest.raises(cy.DataError, match="placeholder"):
        fit.predict(exposure.with_columns(stop=2**63 - 1))


def test_leap_days_in_different_years_of_cycle_are_distinct():
    history = build_history(1 + 4 * (date(2020, 2, 29) == DAY), date(2018, 1, 1))
    fit = history.fit_rate(cycle="3y")
    for year, expected in [(2024, 1), (2028, 1), (2032, 5)]:
        leap_day = date(year, 2, 29)
        np.testing.assert_allclose(predict_means(fit, leap_day, leap_day, None), [expected])


@pytest.mark.parametrize("time_zone", [None, "Europe/Paris"])
@pytest.mark.parametrize(
    ("term", "count", "expected"),
    [
        (cy.Steps("time", "1y", 12), 1 + 3 * (DAY.dt.day() == 1), [34, 32, 34, 33]),
        (cy.Steps("time", "1mo", 31), 1 + 9 * IS_MONTH_END, [40, 38, 40, 39]),
    ],
)
def test_intensity_steps_follow_calendar(term, count, expected, time_zone):
    fit = build_history(count, time_zone=time_zone).fit_intensity(term, baseline="constant")
    means = predict_means(fit, date(2024, 1, 1), date(2024, 4, 30), "1mo")
    # The model is per unit of time: a leap day or a 23-hour day changes a month's total.
    np.testing.assert_allclose(means, expected, rtol=0.012)
