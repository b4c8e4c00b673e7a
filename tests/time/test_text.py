from datetime import date, timedelta

import polars as pl
import pytest

import polars_cyclic as cy


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2020-W53", date(2020, 12, 28)),
        ("2020-W01", date(2019, 12, 30)),
        ("2020-W53-7", date(2021, 1, 3)),
        (" 2020-03", date(2020, 3, 1)),
    ],
)
def test_fold_reads_iso_weeks_and_months(text, expected):
    folded = pl.DataFrame({"time": [text, None]}).cyclic.fold("time", "1d")
    assert folded.select("cycle", "gap").rows() == [(expected, timedelta(0)), (None, None)]
    assert cy.Cycle("1y", origin=text.strip()).origin == expected


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [("2020-W53", "2021-W53"), ("2011-12", "2012-13"), ("2020-03", "2020-03-05")],
)
def test_fold_shows_invalid_week_or_month(valid, invalid):
    with pytest.raises(cy.DataError, match=f"1 row, such as\n  time='{invalid}'"):
        pl.DataFrame({"time": [valid, valid, invalid]}).cyclic.fold("time", "1y")


@pytest.mark.parametrize(
    ("start", "stop", "closed", "expected"),
    [
        ("2020-01", "2020-02", None, 60),
        ("2020-01", "2020-02", "left", 31),
        ("2020-W01", "2020-W02", None, 14),
    ],
)
def test_exposure_covers_whole_weeks_and_months(start, stop, closed, expected):
    log = pl.DataFrame({"id": [1], "time": [start]})
    exposure = pl.DataFrame({"id": [1], "start": [start], "stop": [stop]})
    for history in (
        log.cyclic.events(id="id", time="time", exposure=exposure, closed=closed),
        log.cyclic.events(time="time", since=start, until=stop, closed=closed),
    ):
        assert history.rate_table()["exposure"].item() == expected
