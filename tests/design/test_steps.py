from datetime import date, datetime

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy

DAYS = pl.date_range(date(2023, 1, 1), date(2025, 12, 31), eager=True)


def compute_step_indices(values, cycle, steps, **options):
    frame = pl.DataFrame({"x": values})
    columns = frame.cyclic.with_basis(cy.Steps("x", cycle, steps, **options)).drop("x")
    expression = pl.col("x").cyclic.steps(cycle, steps, **options)
    np.testing.assert_array_equal(
        frame.select(expression).unnest("x").to_numpy(), columns.to_numpy()
    )
    return (columns.to_numpy() @ np.arange(1, steps)).astype(int).tolist()


@pytest.mark.parametrize(
    ("values", "cycle", "options", "expected"),
    [
        ([1, 13, 14, 52], cy.Cycle(52, origin=1), {}, [0, 0, 1, 3]),
        ([13, 14, 40], cy.Cycle(52, origin=1), {}, [0, 1, 3]),
        ([0, 5, 6, 23], 24, {}, [0, 0, 1, 3]),
        ([9, 11, 12, 16], 24, {}, [1, 1, 2, 2]),
        ([0, 6, 24, 30], 24, {}, [0, 1, 0, 1]),
        ([1, 6, 7, 24], 24, {}, [0, 0, 1, 3]),
        ([1, 3, 4, 12, 13], 12, {}, [0, 0, 1, 3, 0]),
        ([1, 3, 4, 9], 12, {}, [0, 0, 1, 2]),
        ([0, 2, 3, 11], 12, {}, [0, 0, 1, 3]),
        ([3, 4, 12], 12, {"closed": "left"}, [1, 1, 0]),
        ([0, 6, 7], 24, {"closed": "right"}, [3, 0, 1]),
    ],
)
def test_steps_closure_on_numbers(values, cycle, options, expected):
    assert compute_step_indices(values, cycle, 4, **options) == expected


def test_learned_steps_keep_closure_on_other_data():
    term = cy.Steps("x", 12, 4).learn(pl.DataFrame({"x": range(12)}))
    assert pl.DataFrame({"x": [3]}).cyclic.with_basis(term).row(0) == (3, 1, 0, 0)


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ms", "America/Sao_Paulo")])
@pytest.mark.parametrize(
    ("cycle", "steps", "expected"),
    [
        ("1y", 12, DAYS.dt.month() - 1),
        ("1y", 4, DAYS.dt.quarter() - 1),
        ("1q", 3, (DAYS.dt.month() - 1) % 3),
        (cy.Cycle("1y", date(2000, 4, 6)), 12, (DAYS.dt.month() + 8 - (DAYS.dt.day() < 6)) % 12),
        ("1y", 366, DAYS.dt.replace(year=2024).dt.ordinal_day() - 1),
    ],
)
def test_steps_follow_calendar_dates(dtype, cycle, steps, expected):
    times = DAYS
    if dtype != pl.Date:
        times = DAYS.cast(pl.Datetime("ms")).dt.offset_by("23h")
        times = times.dt.replace_time_zone(dtype.time_zone)
    assert compute_step_indices(times, cycle, steps) == expected.to_list()


def test_monthly_steps_count_last_days_from_month_end():
    days = [date(2025, 2, day) for day in (15, 25, 26, 28)] + [date(2025, 4, 30), date(2025, 5, 31)]
    assert compute_step_indices(days, "1mo", 31) == [14, 24, 28, 30, 30, 30]


def test_steps_aligned_by_gap_are_equal_parts():
    days = [date(2025, 1, 31), date(2025, 2, 1), date(2025, 3, 1)]
    assert compute_step_indices(days, cy.Cycle("1y", align="gap"), 12) == [0, 1, 1]


@pytest.mark.parametrize(
    ("values", "cycle", "steps", "expected"),
    [
        ([1], cy.Cycle(52, origin=1), 4, ["14-26", "27-39", "40-52"]),
        ([1], 12, 4, ["4-6", "7-9", "10-12"]),
        ([0], 3, 3, ["1", "2"]),
        ([0.3], 1, 2, ["(0.5,1]"]),
        ([0.0], 1, 2, ["[0.5,1)"]),
        (DAYS, "1w", 7, ["Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]),
        (DAYS, "1y", 4, ["Apr-Jun", "Jul-Sep", "Oct-Dec"]),
        (DAYS, cy.Cycle("1y", date(2020, 12, 1)), 4, ["Mar-May", "Jun-Aug", "Sep-Nov"]),
        (DAYS, "1y", 5, ["15 Mar", "27 May", "8 Aug", "20 Oct"]),
        (DAYS, "1q", 3, ["month 2", "month 3"]),
        (DAYS, "1mo", 3, ["day 12", "day 22"]),
        ([datetime(2025, 1, 1, 9)], "1d", 4, ["06:00", "12:00", "18:00"]),
        ([datetime(2025, 1, 1, 9)], "1w", 7, ["Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]),
    ],
)
def test_steps_labels(values, cycle, steps, expected):
    frame = pl.DataFrame({"x": values}).cyclic.with_basis(cy.Steps("x", cycle, steps, name="s"))
    assert frame.columns[1:] == [f"s_{label}" for label in expected]


def test_steps_reject_closed_right_on_dates():
    with pytest.raises(cy.ArgumentError, match="applies to numbers"):
        compute_step_indices(DAYS, "1w", 7, closed="right")


@pytest.mark.parametrize("method", ["fit_intensity", "fit_rate"])
@pytest.mark.parametrize(
    ("first", "cycle", "options", "label"),
    [
        (1, cy.Cycle(12, origin=1), {}, "4-6"),
        (1, 12, {}, "4-6"),
        (0, 12, {"closed": "left"}, "3-5"),
    ],
)
def test_steps_on_integer_event_times_start_at_first_value(method, first, cycle, options, label):
    times = np.repeat(np.arange(first, first + 36), np.tile(np.repeat([1, 2, 3, 4], 3), 3))
    history = pl.DataFrame({"t": times}).cyclic.events(time="t", since=0, until=36, **options)
    term = cy.Steps("t", cycle, 4, name="s")
    if method == "fit_rate":
        fit = history.fit_rate(term, cycle=1)
    else:
        fit = history.fit_intensity(term, baseline="constant")
    assert fit.coefficients()["term"][0] == f"s_{label}"
    np.testing.assert_allclose(fit.coefficients()["ratio"], [2, 3, 4], rtol=1e-6)
