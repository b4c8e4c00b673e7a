"""Status codes, closures, near ties and keys that used to give a silently wrong result."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy

ROWS = pl.DataFrame({"id": [1, 2, 3, 4], "start": 0, "stop": [3, 4, 5, 6], "x": [0, 1, 1, 0]})
EVENTS = pl.DataFrame({"id": [1, 1, 2, 3, 4, 4], "time": [1, 3, 2, 5, 4, 6]})


@pytest.mark.parametrize("status", [[1, 2, 2, 1], [0, 1, 3, 2]])
def test_status_codes_are_refused_as_event(status):
    rows = ROWS.with_columns(status=pl.Series(status))
    history = rows.cyclic.intervals(id="id", event="status")
    message = r"event='status' is above 1(.|\n)*count='status'(.|\n)*pl.col\('status'\) == 2"
    with pytest.raises(cy.DataError, match=message):
        history.fit_rate(cycle=None)
    assert history.check()["row"].to_list() == [i for i, code in enumerate(status) if code > 1]
    compared = rows.cyclic.intervals(id="id", event=pl.col("status") == 2)
    assert compared.rate_table()["events"].item() == status.count(2)
    counted = rows.cyclic.intervals(id="id", count="status")
    assert counted.rate_table()["events"].item() == sum(status)


@pytest.mark.parametrize("arguments", [{}, {"event": "x", "count": "x"}])
def test_intervals_require_event_or_count(arguments):
    with pytest.raises(cy.ArgumentError, match="exactly one of `event` and `count`"):
        ROWS.cyclic.intervals(id="id", **arguments)


@pytest.mark.parametrize("method", ["intervals", "counts"])
def test_events_outside_since_and_until_are_refused_or_counted(method):
    rows = pl.DataFrame({"start": [0, 2, 5, 9], "stop": [2, 5, 9, 12], "n": [1, 2, 4, 8]})
    build_history = getattr(rows.cyclic, method)
    with pytest.raises(cy.DataError, match=r'outside exposure in the log: 2 rows(.|\n)*"drop"'):
        build_history(count="n", since=2, until=9).rate_table()
    history = build_history(count="n", since=2, until=9, outside="drop")
    statistics = history.fit_intensity(baseline="constant").statistics()
    assert statistics.select("events", "dropped_events").row(0) == (6, 9)
    assert history.rate_table()["exposure"].item() == 7


def test_until_does_not_move_event_of_interval():
    rows = pl.DataFrame({"start": [0, 2], "stop": [2, 9], "event": [1, 1]})
    table = rows.cyclic.intervals(event="event", until=5, outside="drop").rate_table()
    assert table.select("events", "exposure").row(0) == (1, 5)


def make_monthly_rows(month_count):
    starts = pl.date_range(date(2023, 1, 1), date(2023, month_count, 1), "1mo", eager=True)
    return pl.DataFrame({"start": starts, "stop": starts.dt.month_end(), "n": 3})


@pytest.mark.parametrize(("month_count", "day_count"), [(1, 31), (12, 365)])
@pytest.mark.parametrize("dtype", [pl.Date, pl.String, pl.Datetime])
def test_first_to_last_day_counts_require_closed(month_count, day_count, dtype):
    rows = make_monthly_rows(month_count).cast({pl.Date: dtype})
    with pytest.raises(cy.DataError, match='closed="both"'):
        rows.cyclic.counts(count="n").fit_intensity(baseline="constant")
    for closed, exposure in (("both", day_count), ("right", day_count - month_count)):
        table = rows.cyclic.counts(count="n", closed=closed).rate_table()
        assert table.select("events", "exposure").row(0) == (3 * month_count, exposure)
    fit = rows.cyclic.counts(count="n", closed="both").fit_intensity(baseline="constant")
    assert fit.predict(rows, by=[], method="model")["estimate"].item() == pytest.approx(
        3 * month_count
    )


def test_first_to_last_day_intervals_and_numbers_are_refused():
    rows = make_monthly_rows(12)
    with pytest.raises(cy.DataError, match='closed="both"'):
        rows.cyclic.intervals(count="n").rate_table()
    assert rows.cyclic.intervals(count="n", closed="both").rate_table()["exposure"].item() == 365
    with pytest.raises(cy.DataError, match="subtract 1 from `start`"):
        rows.cast({pl.Date: pl.Int32}).cyclic.counts(count="n").rate_table()


def test_adjacent_counts_need_no_closed():
    rows = make_monthly_rows(12).with_columns(pl.col("stop").dt.offset_by("1d"))
    for closed in (None, "left"):
        assert rows.cyclic.counts(count="n", closed=closed).rate_table()["exposure"].item() == 365


@pytest.mark.parametrize(("divisor", "memory"), [(1, None), (1, 600), (365.25, None)])
def test_near_tied_stops_match_r(divisor, memory):
    stops = np.array([0.1 + 0.2, 0.3, 0.7 - 0.4, 0.9, 0.8, 1]) / divisor
    assert len(set(stops)) > 4
    rows = pl.DataFrame({"stop": stops, "event": [1, 1, 0, 1, 0, 1], "x": [1, 0, 1, 0, 1, 1]})
    history = rows.with_row_index().cyclic.intervals(id="index", start=0, event="event")
    with cy.Config(memory=memory):
        estimate = history.fit_rate("x", cycle=None).coefficients()["estimate"].item()
    assert estimate == pytest.approx(-1.1744, abs=5e-5)  # survival::coxph, Breslow ties


def test_near_tied_ends_neither_overlap_nor_exclude_event():
    rows = pl.DataFrame({"start": [0.0, 0.3, 0.1 + 0.2], "stop": [0.1 + 0.2, 1.0, 0.3], "event": 1})
    table = rows.cyclic.intervals(event="event").rate_table()
    assert table.select("events", "exposure").row(0) == (3, 1)
    system = pl.DataFrame({"time": [0.1 + 0.2]}).cyclic.events(time="time", until=0.7 - 0.4)
    assert system.rate_table()["events"].item() == 1


def test_event_just_after_start_keeps_its_time():
    events = pl.DataFrame({"id": [1, 2], "time": 5000 + np.array([1e-10, 1e-10])})
    exposure = pl.DataFrame({"id": [1, 2], "start": [5000.0, 0.0], "stop": [6000.0, 5000.0]})
    rows = events.cyclic.events(id="id", time="time", exposure=exposure).to_intervals().collect()
    assert rows.filter(event=1)["stop"].to_list() == [5000 + 1e-10, 5000]


@pytest.mark.parametrize("times", [1.7e9 + np.arange(1, 4) * 1e-6, np.arange(1, 4) * 1e-15])
def test_distinct_times_are_not_tied(times):
    history = pl.DataFrame({"time": times}).cyclic.events(time="time", until=times[-1])
    assert history.to_intervals().collect()["stop"].to_list() == times.tolist()


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_group_keys_with_variant_spellings_are_refused(dtype):
    rows = ROWS.with_columns(region=pl.Series(["East", "east ", "West", "West"], dtype=dtype))
    history = EVENTS.cyclic.events(id="id", time="time", exposure=rows)
    for call in (
        lambda: rows.cyclic.fit_glm("stop", family="poisson").predict(rows, by="region"),
        lambda: history.fit_rate(cycle=3).predict(rows, by="region"),
        lambda: history.mean_cumulative("region"),
        lambda: history.rate_table("region"),
        lambda: history.fit_rate(cycle=3, by="region"),
        lambda: history.fit_intensity(by="region"),
        lambda: rows.cyclic.fit_glm("stop", family="poisson", by="region"),
    ):
        with pytest.raises(cy.DataError, match="'region' spells one value in several ways"):
            call()


@pytest.mark.parametrize(
    "keys",
    [pl.Series(["007", "007", "010", "010"]), pl.Series(list("AAaa"), dtype=pl.Enum(["A", "a"]))],
)
def test_digit_and_enum_group_keys_are_accepted(keys):
    history = EVENTS.cyclic.events(id="id", time="time", exposure=ROWS.with_columns(key=keys))
    assert history.rate_table("key")["events"].to_list() == [3, 3]


@pytest.mark.parametrize(("event_dtype", "offset"), [(pl.UInt128, 2**127), (pl.Int64, 0)])
@pytest.mark.parametrize("memory", [None, 600])
def test_uint128_ids_are_accepted(event_dtype, offset, memory):
    def convert_ids(frame, dtype):
        return frame.with_columns(id=pl.Series([offset + i for i in frame["id"]], dtype=dtype))

    rows = convert_ids(ROWS, pl.UInt128)
    history = convert_ids(EVENTS, event_dtype).cyclic.events(id="id", time="time", exposure=rows)
    expected = EVENTS.cyclic.events(id="id", time="time", exposure=ROWS).fit_rate("x", cycle=3)
    with cy.Config(memory=memory):
        fit = history.fit_rate("x", cycle=3)
        assert_frame_equal(fit.coefficients(), expected.coefficients())
        assert_frame_equal(fit.predict(rows).drop("id"), expected.predict(ROWS).drop("id"))
        assert fit.residuals().sort("id")["id"].equals(rows["id"])
        assert history.fit_rate(cycle=3, by="x").statistics()["events"].to_list() == [4, 2]


@pytest.mark.parametrize("read_csv", [pl.read_csv, pl.scan_csv])
def test_line_of_spaces_is_ignored_by_predict(read_csv):
    rows = ROWS.with_columns(id=pl.Series(list("abcd")))
    events = EVENTS.with_columns(id=pl.Series(list("aabcdd")))
    unpadded = pl.read_csv(rows.write_csv().encode())
    padded = read_csv((rows.write_csv() + "   \n").encode())
    for fit in (
        events.cyclic.events(id="id", time="time", exposure=padded).fit_rate("x", cycle=3),
        rows.cyclic.fit_glm("stop", ["id"], family="poisson"),
    ):
        assert_frame_equal(fit.predict(padded).lazy().collect(), fit.predict(unpadded))


def test_pandas_frame_edited_after_fit_keeps_residuals():
    frame = pd.DataFrame({"y": [1.0, 3.0, 2.0, 7.0], "x": [0.0, 1.0, 2.0, 3.0]})
    fit = cy.Cyclic(frame).fit_glm("y", ["x"], family="poisson")
    residuals = fit.residuals()["residual"].to_list()
    frame.loc[0, "y"] = 50.0
    assert fit.residuals()["residual"].to_list() == residuals


def test_numpy_buffer_edited_after_fit_is_refused():
    response = np.array([1.0, 3.0, 2.0, 7.0])
    fit = pl.DataFrame({"y": response}).cyclic.fit_glm("y", family="poisson")
    response[0] = 50.0
    with pytest.raises(cy.DataError, match="source has changed"):
        fit.residuals()


def get_hint(call):
    with pytest.raises((cy.DataError, cy.FitError)) as error:
        call()
    return str(error.value).partition("Hint: ")[2]


def test_title_hint_is_given_only_for_title():
    assert get_hint(lambda: ROWS.cyclic.fit_glm("failures")) == "check the column name"
    for title in ("Pump failures", "Failures,,,"):
        titled = pl.scan_csv(f"{title}\n{ROWS.write_csv()}".encode())
        assert "skip_rows=1" in get_hint(titled.cyclic.intervals(event="x").rate_table)


def test_carriage_return_line_ends_get_their_hint():
    rows = pl.scan_csv(ROWS.write_csv(line_terminator="\r").encode())
    assert "eol_char" in get_hint(rows.cyclic.intervals(event="x").rate_table)


def test_missing_start_and_id_get_their_own_hints():
    rows = ROWS.with_columns(state=pl.lit("NY"))
    without_start = rows.drop("start").cyclic.intervals(id="id", event="x")
    assert "start=0" in get_hint(without_start.rate_table)
    assert "pass id=" in get_hint(rows.cyclic.intervals(event="x").rate_table)
    assert "pass id=" in get_hint(EVENTS.cyclic.events(time="time", exposure=rows).rate_table)
    misspelled = rows.rename({"start": "Start "}).cyclic.intervals(id="id", event="x")
    assert get_hint(misspelled.rate_table) == "did you mean 'Start '?"


def test_pooled_is_not_suggested_to_call_that_has_it():
    halves = pl.DataFrame({"start": [0, 3], "stop": [3, 6], "late": [0, 1]})
    history = EVENTS.cyclic.events(
        id="id", time="time", exposure=ROWS.select("id").join(halves, how="cross")
    )
    assert "pooled" in get_hint(lambda: history.fit_rate("late", cycle=3, risk_sets="calendar"))
    hint = get_hint(lambda: history.fit_rate("late", cycle=6, risk_sets="pooled"))
    assert "pooled" not in hint
    assert "shorter cycle" in hint


def test_prediction_past_end_of_trial_suggests_parametric_baseline():
    fit = EVENTS.cyclic.events(id="id", time="time", exposure=ROWS).fit_rate(cycle=None)
    hint = get_hint(lambda: fit.predict(ROWS, start=0, stop=9))
    assert "fit_intensity" in hint
    assert "cycle=" not in hint
