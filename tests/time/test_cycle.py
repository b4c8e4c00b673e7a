from calendar import isleap, monthrange
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polars_cyclic as cy
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.folding import find_cycle_edges
from polars_cyclic._time.resolved_cycle import resolve_cycle

# Time zones, each with a day on which its UTC offset changed.
OFFSET_CHANGES = [
    ("America/New_York", date(2024, 3, 10)),
    ("America/New_York", date(2024, 11, 3)),
    ("America/Sao_Paulo", date(2017, 10, 15)),
    ("America/Sao_Paulo", date(2018, 2, 18)),
    ("America/Havana", date(2017, 11, 5)),
    ("America/Lima", date(1994, 1, 1)),
    ("Australia/Lord_Howe", date(2023, 10, 1)),
    ("Pacific/Apia", date(2011, 12, 30)),
    ("UTC", date(1969, 12, 31)),
]
CYCLES = [
    ("1y", None),
    ("1q", None),
    ("1mo", None),
    ("1w", None),
    ("1d", None),
    ("8h", None),
    ("1h", None),
]
CYCLES += [
    ("1y", datetime(2000, 7, 1)),
    ("1mo", datetime(2000, 1, 31, 6)),
    ("2w", datetime(2000, 1, 5)),
]
MONTHS = {"1y": 12, "1q": 3, "1mo": 1}
HOURS = {"2w": 336, "1w": 168, "1d": 24, "8h": 8, "1h": 1}


def to_wall_clock(moment, zone):
    return moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None)


def find_renewals(wall_time, period, origin):
    """Return the renewals before and after `wall_time`."""
    origin = origin or datetime(2001, 1, 1)  # a Monday
    if period in HOURS:
        length = timedelta(hours=HOURS[period])
        return wall_time - (wall_time - origin) % length, wall_time - (
            wall_time - origin
        ) % length + length
    months = [
        (year, month)
        for year in range(wall_time.year - 1, wall_time.year + 2)
        for month in range(1, 13)
    ]
    times = [
        origin.replace(year, month, min(origin.day, monthrange(year, month)[1]))
        for year, month in months
        if (month - origin.month) % MONTHS[period] == 0
    ]
    return max(t for t in times if t <= wall_time), min(t for t in times if t > wall_time)


def compute_gap(moment, zone, period, origin):
    return (
        to_wall_clock(moment, zone) - find_renewals(to_wall_clock(moment, zone), period, origin)[0]
    )


def list_quarter_hours(day, numbers):
    return [
        datetime(day.year, day.month, day.day, tzinfo=UTC) + timedelta(minutes=15 * n)
        for n in numbers
    ]


cases = (
    st.sampled_from(OFFSET_CHANGES),
    st.sampled_from(CYCLES),
    st.sampled_from(["ms", "us", "ns"]),
)


@given(*cases, st.lists(st.integers(-100, 100) | st.integers(-(10**5), 10**5), min_size=1))
def test_fold_agrees_with_zoneinfo(offset_change, cycle, unit, numbers):
    (zone, day), times = offset_change, list_quarter_hours(offset_change[1], numbers)
    frame = pl.DataFrame(
        {"at": pl.Series(times).dt.convert_time_zone(zone).dt.cast_time_unit(unit)}
    )
    folded = frame.cyclic.fold("at", cy.Cycle(*cycle))
    for moment, row in zip(times, folded.iter_rows(named=True), strict=True):
        before, after = find_renewals(to_wall_clock(moment, zone), *cycle)
        assert row["gap"] == to_wall_clock(moment, zone) - before
        assert row["phase"] == pytest.approx(row["gap"] / (after - before))
        start = row["cycle"].astimezone(UTC)
        assert (
            to_wall_clock(start - timedelta(seconds=1), zone) < before <= to_wall_clock(start, zone)
        ), day


@given(*cases, st.integers(-200, 0), st.integers(20, 300))
def test_folded_risk_sets_agree_with_zoneinfo(offset_change, cycle, unit, first, count):
    (zone, day), dtype = offset_change, pl.Datetime(unit, offset_change[0])
    *times, stop = list_quarter_hours(day, range(first, first + count + 1))
    log = pl.DataFrame({"at": pl.Series(times).cast(dtype)})
    risk_sets = (
        log.cyclic.events(time="at", start=times[0], stop=stop)
        .risk_sets(cycle=cy.Cycle(*cycle, align="gap"))
        .collect()
    )
    gaps = [compute_gap(moment, zone, *cycle) for moment in times]
    assert risk_sets.select("gap", "events", "at_risk").rows() == [
        (g, gaps.count(g), gaps.count(g)) for g in sorted(set(gaps))
    ]


def test_new_year_has_phase_zero():
    days = [date(2023, 1, 1), date(2024, 1, 1), date(2025, 1, 1), date(2024, 12, 31)]
    folded = pl.LazyFrame({"at": days}).cyclic.fold("at", "1y").collect()
    assert folded["phase"].to_list() == [0, 0, 0, 365 / 366]
    assert folded.row(3)[1:3] == (date(2024, 1, 1), timedelta(365))


@pytest.mark.parametrize("cycle", [cy.Cycle(4, origin=1), cy.Cycle.at([-3, 1, 5, 9])])
def test_fold_number_on_renewal_ends_cycle_unless_closed_left(cycle):
    frame = pl.DataFrame({"t": [0.5, 5, None]})
    assert frame.cyclic.fold("t", cycle).drop("t").rows() == [
        (-3, 3.5, 0.875),
        (1, 4, 1),
        (None, None, None),
    ]
    assert frame.cyclic.fold("t", cycle, closed="left").row(1)[1:] == (5, 0, 0)


@pytest.mark.parametrize(
    "period", [0, -1, float("nan"), True, None, "", "year", "1y1d", "0d", timedelta(0)]
)
def test_cycle_rejects_invalid_period(period):
    with pytest.raises(cy.ArgumentError, match="period"):
        cy.Cycle(period)


def test_fold_rejects_cycle_incompatible_with_column():
    for values, cycle, message in (
        ([1.0], "1y", "must be a number"),
        ([date(2024, 1, 1)], 365, "must be a period"),
        ([date(2024, 1, 1)], "8h", "finer"),
        ([12.0], cy.Cycle.at([0, 5, 10]), "outside"),
    ):
        with pytest.raises(cy.CyclicError, match=message):
            pl.DataFrame({"t": values}).cyclic.fold("t", cycle)


@pytest.mark.parametrize("year", [1600, 1900, 2000, 2100])
def test_fold_follows_gregorian_century_rule(year):
    folded = pl.DataFrame({"at": [date(year, 3, 1)]}).cyclic.fold("at", "1y")
    assert folded["gap"].item() == date(year, 3, 1) - date(year, 1, 1)
    assert folded["phase"].item() == pytest.approx(folded["gap"].item().days / (365 + isleap(year)))


def test_fold_reads_float32_as_its_decimal_value():
    folded = pl.DataFrame({"t": pl.Series([0.3, 1.3], dtype=pl.Float32)}).cyclic.fold("t", 1)
    assert folded["gap"].to_list() == [0.3, 0.3]


@pytest.mark.parametrize(("first", "last", "expected"), [(4, 8, [4, 8]), (3, 9, [0, 4, 8, 12])])
def test_find_cycle_edges_returns_only_overlapping_cycles(first, last, expected):
    cycle = resolve_cycle(cy.Cycle(4), TimeAxis(time_kind="number"))
    assert find_cycle_edges(cycle, first, last).tolist() == expected
