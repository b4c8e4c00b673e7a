"""Exposure in which the log was not recording, and the feed faults that `check` lists."""

import json
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from tests.logs import build_history

FIRST_DAY, LAST_DAY = date(2021, 1, 1), date(2024, 12, 31)


def make_fleet(event_count=3000, subject_count=100, seed=0):
    """A seasonal log of 2021-24, in which every subject is observed throughout."""
    generator = np.random.default_rng(seed)
    weights = 1 + 0.7 * np.sin(np.arange(1461) * 2 * np.pi / 365.25)
    days = generator.choice(1461, event_count, p=weights / weights.sum())
    events = pl.DataFrame({"id": generator.integers(subject_count, size=event_count), "time": days})
    events = events.with_columns(time=pl.lit(FIRST_DAY) + pl.duration(days="time"))
    exposure = pl.DataFrame({"id": range(subject_count), "start": FIRST_DAY, "stop": LAST_DAY})
    return events, exposure


def replace_tenth(exposure, name, value):
    return exposure.with_columns(
        pl.when(pl.col("id") % 10 == 0).then(value).otherwise(name).alias(name)
    )


FAULTS = [
    ("start", date(1900, 1, 1), "since", "from 1900-01-01 to 2020-12-31"),
    ("start", date(2014, 3, 1), "since", "from 2014-03-01 to 2020-12-31"),
    ("stop", date(2099, 1, 1), "until", "from 2025-01-01 to 2099-01-01"),
]


@pytest.mark.parametrize(("column", "value", "argument", "period"), FAULTS)
def test_empty_end_is_refused_by_every_entry_point(column, value, argument, period):
    events, exposure = make_fleet()
    history = build_history(events, replace_tenth(exposure, column, value))
    intervals = history.to_intervals().cyclic.intervals(id="id", count="event")
    calls = [
        lambda: history.fit_rate(cycle="1y"),
        lambda: history.fit_intensity(baseline="constant"),
        lambda: history.find_period(["1y"]),
        lambda: history.backtest(cycle="1y", last=1),
        history.rate_table,
        history.trend_test,
        intervals.rate_table,
    ]
    for call in calls:
        with pytest.raises(cy.DataError, match=f"no events {period}(.|\n)*{argument}="):
            call()
    with cy.Config(memory=100_000), pytest.raises(cy.DataError, match=period):
        history.rate_table()
    issues = history.check()
    assert issues.select("severity", "row").rows() == [("error", None)]
    assert period in issues["problem"].item()


@pytest.mark.parametrize(("column", "value", "argument", "period"), FAULTS)
def test_since_and_until_clip_or_confirm_empty_end(column, value, argument, period):
    events, exposure = make_fleet()
    faulty = replace_tenth(exposure, column, value)
    expected = build_history(events, exposure).rate_table()
    bounds = {"since": FIRST_DAY, "until": LAST_DAY}
    assert_frame_equal(build_history(events, faulty, **bounds).rate_table(), expected)
    rows = build_history(events, faulty).to_intervals()
    clipped = rows.cyclic.intervals(id="id", count="event", **bounds).rate_table()
    assert_frame_equal(clipped, expected)
    confirmed = build_history(events, faulty, **{argument: value}).rate_table()
    extra_days = abs((value - bounds[argument]).days)
    assert confirmed["exposure"].item() == 146_100 + 10 * extra_days


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Datetime("ns")])
def test_empty_end_is_refused_on_numbers_and_datetimes(dtype):
    events, exposure = make_fleet()
    exposure = replace_tenth(exposure, "start", date(2014, 3, 1)).cast({pl.Date: dtype})
    offset = 0.5 if dtype == pl.Int64 else timedelta(hours=9)
    events = events.filter(pl.col("time") < LAST_DAY).with_columns(
        pl.col("time").cast(dtype) + offset
    )
    with pytest.raises(cy.DataError, match=r"no events from (16130|2014-03-01)"):
        build_history(events, exposure).rate_table()


def test_placeholder_is_refused_in_small_log():
    events, exposure = make_fleet(event_count=10, subject_count=10)
    with pytest.raises(cy.DataError, match="no events from 1900-01-01"):
        build_history(events, replace_tenth(exposure, "start", date(1900, 1, 1))).rate_table()


def test_placeholder_start_of_counts_is_refused():
    stops = [date(2021, 6, 30), date(2022, 6, 30)]
    rows = pl.DataFrame({"start": [date(1900, 1, 1), stops[0]], "stop": stops, "n": [4, 9]})
    with pytest.raises(cy.DataError, match="no events from 1900-01-02"):
        rows.cyclic.counts(count="n").rate_table()
    assert rows.cyclic.counts(count="n", since="2021-01").rate_table()["exposure"].item() == 546


def test_empty_end_of_one_group_fails_that_group():
    events, exposure = make_fleet(event_count=1500)
    events = events.filter((pl.col("id") % 3 > 0) | (pl.col("time").dt.year() > 2022))
    history = build_history(events, exposure.with_columns(site=pl.col("id") % 3))
    failures = history.fit_rate(cycle="1y", by="site").failures()
    assert failures["site"].to_list() == [0]
    assert "no events from 2021-01-01" in str(failures.row(0))


EVENT_DAYS = {
    "power_law_4": lambda uniform: 7300 * uniform ** (1 / 4),
    "power_law_15": lambda uniform: 7300 * uniform ** (1 / 15),
    "log_linear": lambda uniform: 7300 + 300 * np.log(uniform),
    "burn_in": lambda uniform: -60 * np.log(uniform),
    "short_season": lambda uniform: 365.25 * (uniform * 20 // 1) + 300 + 30 * (uniform * 20 % 1),
}


@pytest.mark.parametrize("shape", EVENT_DAYS)
@pytest.mark.parametrize("dtype", [pl.Date, pl.Float64])
def test_ageing_seasons_and_sparse_logs_are_accepted(shape, dtype):
    generator = np.random.default_rng(1)
    exposure = pl.DataFrame({"id": [0], "start": [-1], "stop": [7305]})
    exposure = exposure.cast({"start": dtype, "stop": dtype})
    for event_count in (3, 30, 100, 1000, 30_000):
        days = pl.Series(EVENT_DAYS[shape](generator.random(event_count)))
        events = pl.DataFrame({"id": 0, "time": days.cast(int).cast(dtype)})
        assert build_history(events, exposure).rate_table()["events"].item() == event_count


@pytest.mark.parametrize("dtype", [pl.Date, pl.Float64])
def test_single_off_season_is_accepted(dtype):
    events = pl.DataFrame({"id": 0, "time": np.repeat(np.arange(270, 330), 20)})
    exposure = pl.DataFrame({"id": [0], "start": [0], "stop": [364]})
    history = build_history(
        events.cast({"time": dtype}), exposure.cast({"start": dtype, "stop": dtype})
    )
    assert history.rate_table()["events"].item() == 1200


def test_real_logs_are_accepted(reference):
    directory = reference.parent / "forecasting"
    tasks = json.loads((directory / "tasks.json").read_text())
    assert len(tasks) == 12
    for name, task in tasks.items():
        log = pl.read_parquet(directory / f"{name}.parquet")
        for origin in (task["origins"][0], task["origins"][-1]):
            stop = pl.lit(datetime.fromisoformat(origin)).cast(log.schema["time"])
            events = log.filter(pl.col("time") < stop)
            history = events.cyclic.events(
                id="group",
                time="time",
                count="count",
                exposure=log.select("group").unique(),
                start=task["start"],
                stop=origin,
                closed="left",
            )
            assert history.rate_table()["events"].item() == events["count"].sum()
        assert "error" not in history.check()["severity"]


def make_hourly_log():
    """Eight weeks of 12 events an hour, on weekdays from 08:00 to 18:00."""
    times = pl.datetime_range(datetime(2024, 1, 1), datetime(2024, 2, 26), "5m", eager=True)
    is_open = (times.dt.weekday() <= 5) & times.dt.hour().is_between(8, 17)
    return pl.DataFrame({"time": times.filter(is_open) + timedelta(seconds=30)})


def check_system(events):
    return events.cyclic.events(time="time", since="2024-01-01", until="2024-02-25").check()


def test_check_lists_outage_but_not_nights_or_weekends():
    events = make_hourly_log()
    assert check_system(events).is_empty()
    outage = pl.col("time").is_between(datetime(2024, 1, 23, 11), datetime(2024, 1, 23, 16))
    issues = check_system(events.filter(~outage))
    assert issues.select("table", "row", "severity").rows() == [("log", None, "warning")]
    assert "no events from 2024-01-23 10:56:00 to 2024-01-23 16:00:00" in issues["problem"].item()


def test_check_lists_missing_month_and_late_feed():
    events, exposure = make_fleet(event_count=20_000)
    assert build_history(events, exposure).check().is_empty()
    is_missing = pl.col("time").is_between(date(2022, 3, 1), date(2022, 3, 31))
    history = build_history(
        events.filter(~is_missing, pl.col("time") < date(2024, 12, 10)), exposure
    )
    issues = history.check()
    assert issues["severity"].to_list() == ["warning", "warning"]
    assert "from 2022-03-01 to 2022-03-31" in issues["problem"][0]
    assert "from 2024-12-10 to 2024-12-31" in issues["problem"][1]


@pytest.mark.parametrize("memory", [None, 1_000_000])
@pytest.mark.parametrize(
    ("partition", "copy_count", "subject", "description"),
    [
        (
            pl.col("time").dt.strftime("%Y%m") == "202305",
            2,
            None,
            "2023-05-01 to 2023-05-31 occur twice",
        ),
        (pl.col("time") == date(2022, 4, 4), 3, None, "2022-04-04 to 2022-04-04 occur three times"),
        (pl.lit(True), 2, None, "2021-01-01 to 2024-12-31 occur twice"),
        (pl.col("id") == 7, 2, "7", "of the subject occur twice"),
    ],
)
def test_check_lists_repeated_partition(partition, copy_count, subject, description, memory):
    events, exposure = make_fleet(event_count=20_000)
    repeated = pl.concat([events, *[events.filter(partition)] * (copy_count - 1)]).sort("time")
    with cy.Config(memory=memory):
        issues = build_history(repeated, exposure).check()
    assert issues.select("id", "severity").rows() == [(subject, "warning")]
    assert description in issues["problem"].item()


def test_check_accepts_log_in_which_most_rows_repeat():
    events, exposure = make_fleet(event_count=30_000, subject_count=5)
    assert build_history(events, exposure).check().is_empty()
