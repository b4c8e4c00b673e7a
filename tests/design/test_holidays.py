from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy

NAMES = {date(2024, 12, 25): "Christmas", "2024-12-26": "Boxing", date(2025, 1, 1): "New Year"}


def list_levels(times, term):
    columns = pl.DataFrame({"time": times}).cyclic.with_basis(term).drop("time")
    assert columns.sum_horizontal().max() <= 1
    return [
        next((name.removeprefix("time_holidays_") for name, value in row.items() if value), None)
        for row in columns.iter_rows(named=True)
    ]


def test_holidays_assign_each_day_to_nearest_holiday():
    days = pl.date_range(date(2024, 12, 23), date(2025, 1, 1), eager=True)[1:]
    assert list_levels(days, cy.Holidays("time", NAMES, before=3, after=3)) == [
        *("Christmas-1", "Christmas", "Boxing", "Boxing+1", "Boxing+2", "Boxing+3"),
        *("New Year-2", "New Year-1", "New Year"),
    ]


def test_listed_holidays_share_one_level():
    days = [date(2024, 12, 24), date(2024, 12, 25), date(2024, 12, 27), date(2025, 1, 1)]
    assert list_levels(days, cy.Holidays("time", list(NAMES), after=1)) == [
        None,
        "day",
        "day+1",
        "day",
    ]


def test_holidays_use_local_days():
    zone = ZoneInfo("Pacific/Auckland")
    times = [
        datetime(2024, 12, day, hour, tzinfo=zone) for day, hour in [(24, 23), (25, 0), (25, 23)]
    ]
    assert list_levels(times, cy.Holidays("time", NAMES)) == [None, "Christmas", "Christmas"]


def test_holidays_give_null_for_null_time():
    frame = pl.DataFrame({"time": [None, date(2024, 1, 1)]})
    assert frame.cyclic.with_basis(cy.Holidays("time", NAMES)).drop("time").rows() == [
        (None, None, None),
        (0, 0, 0),
    ]


def test_fit_glm_estimates_observed_holidays(tmp_path):
    days = pl.date_range(date(2024, 12, 1), date(2024, 12, 31), eager=True)
    counts = days.dt.day().replace_strict({25: 5, 26: 40}, default=10)
    fit = pl.DataFrame({"time": days, "count": counts}).cyclic.fit_glm(
        "count", cy.Holidays("time", NAMES), family="poisson"
    )
    np.testing.assert_allclose(fit.coefficients()["ratio"], [10, 4, 0.5])
    fit.save(tmp_path / "fit.json")
    future = pl.DataFrame({"time": [date(2024, 12, 26), date(2025, 1, 1), date(2025, 1, 2)]})
    for model in (fit, cy.load(tmp_path / "fit.json")):
        np.testing.assert_allclose(model.predict(future)["estimate"], [40, 10, 10])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), "is empty"),
        (("2024-12-25",), "list of dates"),
        (([3],), "must hold dates"),
        ((["25/12/2024"],), "not an ISO date"),
        ((NAMES, -1), "`before` must be"),
        ((NAMES, 100, 100), "too many holiday columns"),
    ],
)
def test_holidays_reject_invalid_argument(arguments, message):
    with pytest.raises(cy.CyclicError, match=message):
        cy.Holidays("time", *arguments)


@pytest.mark.parametrize(
    ("times", "message"),
    [([1.0, 2.0], "needs dates"), ([date(2020, 1, 1), date(2020, 1, 2)], "no observed day")],
)
def test_fit_glm_rejects_unusable_holidays(times, message):
    frame = pl.DataFrame({"time": times, "count": [1, 2]})
    with pytest.raises(cy.DataError, match=message):
        frame.cyclic.fit_glm("count", cy.Holidays("time", NAMES), family="poisson")
