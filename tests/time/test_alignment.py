from calendar import monthrange
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polars_cyclic as cy
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.folding import build_fold_table
from polars_cyclic._time.month_end import select_month_end_days
from polars_cyclic._time.resolved_cycle import resolve_cycle

DAYS = pl.date_range(date(2021, 1, 1), date(2022, 12, 31), eager=True)


def compute_expected_gap(time, origin, months, month_end_days):
    time_of_day = time - datetime(time.year, time.month, time.day)
    month_length = monthrange(time.year, time.month)[1]
    template_length = monthrange(2001, time.month)[1] if months == 12 else 31
    if month_length == 29 and months == 12 and time.day == 29 - month_end_days:
        return timedelta(365) + time_of_day
    day = time.day + (template_length - month_length) * (time.day > month_length - month_end_days)
    if months == 12:
        offset = datetime(2001, time.month, day) - origin.replace(year=2001)
        return (offset + time_of_day) % timedelta(365)
    offset = timedelta(31 * (time.month - origin.month) + day - origin.day, -3600 * origin.hour)
    return (offset + time_of_day) % timedelta(31 * months)


@given(
    months=st.sampled_from([1, 3, 12]),
    origin=st.sampled_from([(1, 1), (7, 15, 6), (1, 28, 12), (2, 27, 6), (3, 31), (4, 30, 6)]),
    month_end_days=st.integers(0, 14),
    time_zone=st.sampled_from([None, "Europe/Paris"]),
)
def test_fold_table_gaps_match_calendar(months, origin, month_end_days, time_zone):
    origin = datetime(2000, *origin)
    axis = TimeAxis(time_kind="datetime", unit="ms", time_zone=time_zone)
    times = pl.datetime_range(
        datetime(2023, 12, 20),
        datetime(2025, 4, 5),
        "11h",
        time_unit="ms",
        time_zone=time_zone,
        eager=True,
    )
    ticks = times.to_physical().to_numpy()
    cycle = resolve_cycle(cy.Cycle(f"{months}mo", origin), axis).align_dates(month_end_days)
    gaps = build_fold_table(cycle, ticks[0], ticks[-1] + 1).locate_positions(ticks + 1)[1] - 1
    assert axis.to_gaps(gaps).to_list() == [
        compute_expected_gap(time, origin, months, month_end_days)
        for time in times.dt.replace_time_zone(None)
    ]


@pytest.mark.parametrize(
    ("is_spike", "months", "expected"),
    [
        (DAYS.dt.day() == 0, 1, 3),
        (DAYS.dt.day() == 15, 1, 3),
        (DAYS.dt.day() == 28, 1, 0),
        (DAYS.dt.days_in_month() - DAYS.dt.day() == 6, 1, 7),
        (DAYS.dt.days_in_month() == DAYS.dt.day(), 12, 1),
        ((DAYS.dt.month() == 12) & (DAYS.dt.day() == 25), 12, 0),
    ],
)
def test_select_month_end_days_finds_planted_spike(is_spike, months, expected):
    weekday_factor = np.where(DAYS.dt.weekday() > 5, 0.7, 1)
    counts = np.random.default_rng(0).poisson(10 * weekday_factor + 200 * is_spike.to_numpy())
    assert select_month_end_days(months, DAYS.to_physical()[0], counts) == expected


def test_cycle_alignment_applies_to_month_based_periods_only():
    assert cy.Cycle("1y") != cy.Cycle("1y", align="gap")
    assert cy.Cycle("1w") == cy.Cycle("1w", align="gap")
    with pytest.raises(cy.ArgumentError, match="`align` must be"):
        cy.Cycle("1y", align="phase")
