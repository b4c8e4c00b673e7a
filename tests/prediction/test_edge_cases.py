"""Forecasts from degenerate histories and prediction rows."""

import itertools
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from tests.saved.helpers import save_and_load

NEXT_CYCLE = {"by": [], "start": 4, "stop": 5}


@pytest.fixture(scope="module")
def log():
    return cy.simulate(30, rate=6.0, frailty=0.5, shape=1.5)


@pytest.fixture(scope="module")
def fit(log):
    return log.history().fit_rate(cycle=1.0)


def test_history_without_events_in_a_time_zone_matches_naive_times():
    forecasts = []
    for zone in (None, ZoneInfo("Europe/Paris")):
        days = [datetime(2025, 1, day, tzinfo=zone) for day in (1, 11, 12, 13)]
        events = pl.DataFrame({"time": [days[0] + timedelta(hours=7 * i + 1) for i in range(34)]})
        fit = events.cyclic.events(time="time", since=days[0], until=days[1]).fit_rate(cycle="1d")
        history = events.clear().cyclic.events(time="time", since=days[1], until=days[2])
        forecasts.append(fit.predict(start=days[2], stop=days[3], history=history))
    assert_frame_equal(*forecasts)


def test_history_without_exposure_to_a_type_keeps_its_forecast(log):
    event_type = pl.when(pl.col("id") < 20).then(pl.lit("a")).otherwise(pl.lit("b")).alias("type")
    events, exposure = log.events.with_columns(event_type), log.exposure.with_columns(event_type)
    columns = {"id": "id", "time": "time", "type": "type"}
    loaded = save_and_load(events.cyclic.events(exposure=exposure, **columns).fit_rate(cycle=1.0))
    history = events.filter(type="a").cyclic.events(exposure=exposure.filter(type="a"), **columns)
    rows = exposure.filter(type="b")
    assert_frame_equal(
        loaded.predict(rows, history=history, **NEXT_CYCLE), loaded.predict(rows, **NEXT_CYCLE)
    )
    assert loaded.subject_effects(history=history)["id"].to_list() == list(range(20))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_history_apportions_an_inspection_that_spans_the_end_of_the_fit(is_loaded):
    def build_history(edges):
        rows = pl.DataFrame({"start": edges[:-1], "stop": edges[1:], "count": 10 * np.diff(edges)})
        rows = rows.join(pl.DataFrame({"id": range(3)}), how="cross")
        return rows.cyclic.counts(id="id", count="count")

    fit = build_history(np.arange(0, 41, 5)).fit_intensity(baseline="constant")
    fit, history = save_and_load(fit) if is_loaded else fit, build_history([0, 43])
    assert fit.subject_effects(history=history)["observed"].to_list() == pytest.approx([430] * 3)
    forecast = fit.predict(pl.DataFrame({"id": [0]}), start=43, stop=44, history=history)
    assert forecast["estimate"].item() == pytest.approx(10, rel=0.01)


def test_predict_treats_rows_with_null_ids_as_distinct_subjects(log, fit):
    null_ids = log.exposure.with_columns(id=pl.lit(None, pl.Int64))
    assert_frame_equal(
        fit.predict(null_ids, **NEXT_CYCLE), fit.predict(null_ids.drop("id"), **NEXT_CYCLE)
    )


def test_predict_is_invariant_to_the_unit_of_weights(log):
    weights = 1 + pl.col("id") % 3
    small, large = (
        log.history()
        .fit_rate(cycle=1.0, weights=weights * unit)
        .predict(log.exposure, **NEXT_CYCLE)
        for unit in (1e-3, 1e3)
    )
    assert_frame_equal(small, large, rel_tol=1e-4)


@pytest.mark.parametrize("method", ["forecast", "model"])
def test_predict_refuses_a_rate_that_overflows(log, method):
    fit = log.history().fit_intensity(baseline="log_linear")
    with pytest.raises(cy.DataError, match="overflows"):
        fit.predict(log.exposure, by=[], start=1e5, stop=1e5 + 1, method=method)


def test_detect_anomalies_without_periods_or_groups_tests_the_total(log, fit):
    result = fit.detect_anomalies(log.history(), every=None)
    assert result.select("observed", "is_anomaly").rows() == [(log.events.height, False)]


def test_detect_anomalies_refuses_spelling_variants_of_a_group(log, fit):
    exposure = log.exposure.with_columns(site=pl.Series(["East", "east "] * 15))
    history = log.events.cyclic.events(id="id", time="time", exposure=exposure)
    with pytest.raises(cy.DataError, match="spells one value in several ways"):
        fit.detect_anomalies(history, every=1, by="site")


def test_total_over_fits_accumulates_groups_whose_windows_end_early(log):
    exposure = log.exposure.with_columns(site=pl.col("id") % 2)
    history = log.events.cyclic.events(id="id", time="time", exposure=exposure)
    fits = history.fit_rate(cycle=1.0, by="site")
    rows = exposure.with_columns(start=4 + 2 * pl.col("site"), stop=5 + 2 * pl.col("site"))
    first, second = fits.predict(rows, by=[])["estimate"]
    total = fits.predict(rows, total=True, every=1)
    assert total["estimate"].to_list() == pytest.approx([first, 0, second])
    assert total["cumulative_estimate"].to_list() == pytest.approx([first, first, first + second])


@pytest.mark.parametrize("day", [datetime(2025, 3, 30), datetime(2025, 10, 26)])
def test_predict_is_proportional_to_elapsed_time_at_a_clock_change(day):
    def list_times(start, stop, interval):
        times = pl.datetime_range(start, stop, interval, time_zone="UTC", eager=True)
        return times.dt.convert_time_zone("Europe/Paris").alias("time")

    times = list_times(datetime(2025, 1, 1), datetime(2025, 1, 9), "1m")
    history = times[:-1].to_frame().cyclic.events(time="time", since=times[0], until=times[-1])
    fit = history.fit_intensity(baseline="constant")
    edges = list_times(day, day + timedelta(hours=3), "20m")
    estimates = [
        fit.predict(start=start, stop=stop)["estimate"].item()
        for start, stop in itertools.pairwise(edges)
    ]
    assert estimates == pytest.approx([20] * 9, rel=1e-3)


@pytest.mark.parametrize("by", [None, "site"])
@pytest.mark.parametrize("cycle", ["1d", "1w"], ids=["datetimes", "dates"])
def test_history_accepts_a_csv_file_with_only_a_header(by, cycle):
    first_day = datetime(2024, 1, 1) if cycle == "1d" else date(2024, 1, 1)
    sites = pl.DataFrame({"site": ["east", "west"] * 3})
    log = cy.simulate(sites, cycle=cycle, rate=6.0, start=first_day)
    fit = log.history().fit_rate(cycle=cycle, by=by)
    results = []
    for events in (pl.read_csv(b"id,time\n"), log.events.clear()):
        history = events.cyclic.events(
            id="id", time="time", exposure=log.exposure, start="2024-02-01", stop="2024-02-02"
        )
        forecast = fit.predict(log.exposure, start="2024-03", stop="2024-03", history=history)
        results.append((forecast, fit.detect_anomalies(history)))
    for from_text, from_times in zip(*results, strict=True):
        assert_frame_equal(from_text, from_times)
    assert results[0][1]["observed"].to_list() == [0] * (4 if by else 2)
