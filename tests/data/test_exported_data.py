"""Data as spreadsheets, R and pandas hand them over."""

import itertools
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from tests.logs import build_history, fit_robust_rate, make_four_subject_dataset

EVENTS, EXPOSURE = make_four_subject_dataset()


@pytest.mark.parametrize("lazy_log", [False, True])
def test_dates_from_pandas_are_dates(lazy_log):
    log = cy.simulate(60, cycle="1w", cycles=8, start=date(2024, 1, 1), effects={"x": 0.3})
    events = log.events.lazy() if lazy_log else log.events.to_pandas()
    plain = build_history(log.events, log.exposure).fit_rate(["x"], cycle="1w")
    other = build_history(events, log.exposure.to_pandas()).fit_rate(["x"], cycle="1w")
    assert_frame_equal(other.curve(), plain.curve())
    assert_frame_equal(other.predict(log.exposure.to_pandas()), plain.predict(log.exposure))


def test_all_null_pandas_stop_is_open_ended():
    dated = EVENTS.with_columns((pl.col("time") + 19_722).cast(pl.Date))
    exposure = EXPOSURE.with_columns(start=date(2024, 1, 1)).to_pandas().assign(stop=float("nan"))
    table = build_history(dated, exposure, until=date(2024, 1, 6)).rate_table()
    assert table.select("events", "exposure").row(0) == (5, 24)
    with pytest.raises(cy.DataError, match="could not convert"):
        build_history(dated, exposure.assign(note=[1, "a", None, 2.0]))


@pytest.mark.parametrize("mark", ["NA", "-", "none", "0"])
def test_missing_value_marker_is_refused_as_label(mark):
    rows = pl.DataFrame({"id": [1, 1, 2, 2], "start": [0, 2, 0, 3], "stop": [2, 6, 3, 6]})
    rows = rows.with_columns(what=pl.Series(["leak", mark, "wear", mark]))
    marked = rows.cyclic.intervals(id="id", event="what")
    with pytest.raises(cy.DataError, match="marks of a missing value"):
        marked.rate_table()
    assert marked.check()["row"].to_list() == [1, 3]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("odd", ["Café", "café.", "cafe\u0301", "ｃafé", "café\u200b", " "])
def test_rarer_spelling_is_refused_and_listed(odd, dtype):
    events = EVENTS.with_columns(kind=pl.Series(["café", "café", odd, "café", "café"], dtype=dtype))
    with pytest.raises(cy.DataError, match=r"several ways|blank"):
        fit_robust_rate(events, EXPOSURE, type="kind")
    problems = build_history(events, EXPOSURE, type="kind").check()
    assert problems.select("table", "row", "id").rows() == [("log", 2, "B")]


def test_check_lists_text_among_numbers_and_datetime_among_dates():
    exposure = EXPOSURE.with_columns(x=pl.Series(["1", "NA", "1", "0"]))
    assert build_history(EVENTS, exposure).check(["x"])["row"].to_list() == [None, 1]
    times = ["2024-01-01", "2024-01-04", "2024-01-02 10:00", "2024-01-03", "2024-01-05"]
    days = EXPOSURE.with_columns(start=date(2024, 1, 1), stop=date(2024, 1, 6))
    mixed = build_history(EVENTS.with_columns(time=pl.Series(times)), days)
    assert mixed.check()["row"].to_list() == [2]
    with pytest.raises(cy.DataError, match="dates and datetimes are mixed"):
        mixed.rate_table()


def test_types_match_between_numbers_and_text():
    events, exposure = EVENTS.with_columns(kind=1), EXPOSURE.with_columns(kind=pl.lit("1"))
    for log, rows in (
        (events, exposure),
        (
            events.cast({"kind": pl.String}).cast({"kind": pl.Categorical}),
            exposure.cast({"kind": pl.Int8}),
        ),
    ):
        assert build_history(log, rows, type="kind").rate_table()["events"].to_list() == [5]


def test_typed_log_without_events_has_empty_tables():
    empty = build_history(EVENTS.with_columns(kind=pl.lit("a")).clear(), EXPOSURE, type="kind")
    tables = empty.rate_table(), empty.to_intervals().collect(), empty.risk_sets().collect()
    assert [table.height for table in tables] == [0, 0, 0]


def test_placeholder_error_shows_input_value():
    dated = EVENTS.with_columns((pl.col("time") + 19_722).cast(pl.Date))
    endless = EXPOSURE.with_columns(start=date(2024, 1, 1), stop=date(9999, 12, 31))
    with pytest.raises(cy.DataError, match="stop=9999-12-31"):
        fit_robust_rate(dated, endless, cycle="1w")


def test_numpy_ufunc_covariate_matches_expression():
    native, through_numpy = (
        fit_robust_rate(EVENTS, EXPOSURE, [term]).predict(EXPOSURE)
        for term in (pl.col("x").exp(), np.exp(pl.col("x").cast(pl.Float64)))
    )
    assert_frame_equal(through_numpy, native)


def test_pandas_timestamps_beside_dates_are_dates():
    log = cy.simulate(60, cycle="1w", cycles=8, start=date(2024, 1, 1), effects={"x": 0.3})
    forecasts = []
    for day, convert in ((date, pl.DataFrame), (pd.Timestamp, pl.DataFrame.to_pandas)):
        events, exposure = convert(log.events), convert(log.exposure)
        own = build_history(events, exposure, until=day(2024, 2, 20), outside="drop")
        window = {"by": [], "start": day(2024, 3, 1), "stop": day(2024, 3, 3)}
        fits = (
            own.fit_rate(["x"], cycle=cy.Cycle("1w", origin=day(2024, 1, 3))),
            own.fit_intensity(["x"], origin=day(2023, 12, 1)),
        )
        forecasts.append(pl.concat(fitted.predict(exposure, **window) for fitted in fits))
    assert_frame_equal(*forecasts)
    glm = log.events.cyclic.fit_glm(pl.col("id") < 20, [cy.Cosinor("time", "1w")])
    assert_frame_equal(glm.predict(log.events.to_pandas()), glm.predict(log.events))


def test_arrow_stream_is_read_once():
    assert build_history(EVENTS.to_arrow().to_reader(), EXPOSURE).rate_table()["events"].item() == 5


def test_level_outside_since_is_ignored():
    exposure = EXPOSURE.with_columns(x=pl.Series(list("baba")))
    old = exposure.head(1).with_columns(
        start=pl.col("start") - 9, stop=pl.col("start"), x=pl.lit("z")
    )
    found = fit_robust_rate(EVENTS, pl.concat([exposure, old]), since=0).coefficients()
    assert_frame_equal(found, fit_robust_rate(EVENTS, exposure).coefficients())


def test_fingerprint_ignores_covariate_rounding():
    readings = itertools.count()
    jitter = pl.col("x").map_batches(lambda x: x + 0.1 + 1e-15 * next(readings), pl.Float64)
    fitted = fit_robust_rate(EVENTS, EXPOSURE.lazy().with_columns(jitter))
    assert fitted.predict(EXPOSURE.with_columns(pl.col("x") + 0.1), by=[], method="model")[
        "estimate"
    ].item() == pytest.approx(5)
