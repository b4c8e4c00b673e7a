"""Cases small enough to work by hand."""

import math
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from numpy.testing import assert_allclose
from pytest import approx  # noqa: PT013

import polars_cyclic as cy
from tests.logs import build_history, fit_robust_rate, make_four_subject_dataset

NEW_YORK = ZoneInfo("America/New_York")


def assert_four_subject_fit(fitted, end=6):
    assert fitted.coefficients().select("estimate", "std_error").row(0) == approx(
        (math.log(4), 0.5**0.5)
    )
    assert fitted.baseline(end)["estimate"].item() == approx(0.5)


def test_events_and_intervals_match_closed_form():
    assert_four_subject_fit(fit_robust_rate(*make_four_subject_dataset()))
    rows = (
        build_history(*make_four_subject_dataset())
        .to_intervals()
        .cyclic.intervals(id="id", event="event")
    )
    assert_four_subject_fit(rows.fit_rate("x", cycle=6, variance="robust"))
    assert rows.fit_rate("x", cycle=6, variance="model").coefficients()[
        "std_error"
    ].item() == approx(1.118034)


@pytest.mark.parametrize("x", [pl.col("x") + 2000, pl.col("x") * 1e-9])
def test_tests_and_predictions_are_invariant_to_covariate_scale(x):
    events, exposure = make_four_subject_dataset()
    plain, moved = (
        fit_robust_rate(events, exposure),
        fit_robust_rate(events, exposure.with_columns(x)),
    )
    assert moved.test("x")["statistic"].item() == approx(plain.test("x")["statistic"].item())
    assert_allclose(
        moved.predict(exposure.with_columns(x))[:, -6:], plain.predict(exposure)[:, -6:], atol=1e-8
    )


def test_event_types_have_separate_baselines_and_cycles():
    events, exposure = make_four_subject_dataset()
    typed = pl.concat(events.with_columns(type=pl.lit(kind)) for kind in "abb")
    assert_allclose(
        fit_robust_rate(typed, exposure, type="type").baseline(6)["estimate"], [0.5, 1.0]
    )
    own = fit_robust_rate(typed, exposure, cycle={"a": 6, "b": 3}, type="type")
    assert_allclose(own.baseline(3)["estimate"], [0.3, 0.5])


def test_type_without_events_is_marked_not_estimable():
    events, exposure = make_four_subject_dataset()
    fitted = fit_robust_rate(
        events.with_columns(type=pl.lit("a", pl.Enum(["a", "z"]))), exposure, type="type"
    )
    assert fitted.coefficients()["estimate"].to_list() == [approx(math.log(4)), None]
    never = fitted.predict(exposure, by=[]).row(1, named=True)
    assert never["estimate"] == 0
    assert never["conf_high"] == approx(-math.log(0.025))
    for table in (
        fitted.curve(),
        fitted.peaks(),
        fitted.baseline(6, band=True),
        fitted.test_seasonality(),
        fitted.residuals("dfbeta"),
    ):
        assert not table.select(pl.col(pl.Float64).is_nan().any()).sum_horizontal().item()
    assert "null" in repr(fitted)


@pytest.mark.parametrize("level", ["0-first", "last"])
def test_level_without_events_in_one_type_is_marked(level):
    events, exposure = make_four_subject_dataset()
    extra = pl.DataFrame({"id": ["E"], "start": 0, "stop": 6, "x": 1})
    exposure = pl.concat(
        [exposure.with_columns(g=pl.lit("a")), extra.with_columns(g=pl.lit(level))],
        how="vertical_relaxed",
    )
    other = pl.concat([events, pl.DataFrame({"id": ["E"], "time": [2]})])
    typed = pl.concat([events.with_columns(type=pl.lit("a")), other.with_columns(type=pl.lit("b"))])
    fitted = fit_robust_rate(typed, exposure, ["x", "g"], type="type")
    table = fitted.coefficients()
    assert table["estimate"].is_null().to_list() == [False, True, False, False]
    assert table.select("estimate", "std_error").row(0) == approx((math.log(4), 0.5**0.5))
    assert_allclose(
        fitted.predict(exposure, method="model").filter(type="a")["estimate"], [2, 0.5, 2, 0.5, 0]
    )


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_tied_events_of_one_subject_all_count(ties):
    rows = pl.DataFrame(
        {
            "id": list("AAABB"),
            "start": [0, 1, 1, 0, 2],
            "stop": [1, 1, 6, 2, 6],
            "event": [1, 1, 0, 1, 0],
            "x": [1, 1, 1, 0, 0],
        }
    )
    table = (
        rows.cyclic.intervals(id="id", event="event")
        .fit_rate("x", cycle=6, ties=ties)
        .coefficients()
    )
    assert table["estimate"].item() == approx(math.log(2))
    assert table["std_error"].item() >= 1.5**0.5 - 1e-9  # two subjects cannot jackknife it to 0


def test_exposure_gap_removes_subject_from_risk_set():
    exposure = pl.DataFrame({"id": list("AAB"), "start": [0, 4, 0], "stop": [1, 6, 6]})
    events = pl.DataFrame({"id": list("AAB"), "time": [1, 5, 2]})
    assert fit_robust_rate(events, exposure, []).baseline()["estimate"].to_list() == [0.5, 1.5, 2.0]


def test_event_on_open_boundary_suggests_closed():
    events, exposure = (
        pl.DataFrame({"id": [1], "time": [5]}),
        pl.DataFrame({"id": [1], "start": 5, "stop": 10}),
    )
    with pytest.raises(cy.DataError, match="closed"):
        fit_robust_rate(events, exposure, [], 5)
    for closed in ("left", "both"):
        fitted = build_history(events, exposure, closed=closed).fit_rate(cycle=10)
        assert fitted.predict(exposure, method="model")["estimate"].item() == 1
        assert fitted.predict(exposure, closed="none", method="model")["estimate"].item() == 0


def test_event_on_start_date_counts():
    events = pl.DataFrame({"id": [1], "time": [date(2024, 3, 1)]})
    exposure = pl.DataFrame({"id": [1], "start": [date(2024, 3, 1)], "stop": [date(2024, 3, 10)]})
    assert build_history(events, exposure).rate_table().select("events", "exposure").row(0) == (
        1,
        10,
    )


def test_gaps_that_differ_by_rounding_are_tied():
    log = pl.DataFrame({"time": [0.3, 1.3, 2.3]})
    sets = log.cyclic.events(time="time", until=3).risk_sets(cycle=1).collect()
    assert sets.select("gap", "events", "at_risk").rows() == [(0.3, 3, 3)]
    assert log.cyclic.fold("time", 1)["gap"].to_list() == [0.3] * 3


@pytest.mark.parametrize(("day", "hours"), [(date(2024, 3, 10), 23), (date(2024, 11, 3), 25)])
def test_exposure_is_elapsed_time_and_gaps_are_wall_clock(day, hours):
    times = [
        datetime(day.year, day.month, day.day, *time, tzinfo=NEW_YORK) for time in ((1, 30), (9, 0))
    ]
    system = pl.DataFrame({"time": times}).cyclic.events(time="time", start=day, stop=day)
    assert system.rate_table()["exposure"].item() == approx(hours / 24)
    sets = system.risk_sets(cycle="1d").collect()
    assert sets.select("gap", "at_risk").rows() == [
        (timedelta(hours=1.5), 1 + (hours == 25)),
        (timedelta(hours=9), 1),
    ]


def test_event_on_final_datetime_stop_counts():
    start, stop = datetime(2024, 1, 1), datetime(2024, 1, 3)
    log = pl.DataFrame({"time": [start, stop]})
    assert log.cyclic.events(time="time", start=start, stop=stop).rate_table()["events"].item() == 2
    with pytest.raises(cy.DataError, match="outside exposure"):
        log.cyclic.events(time="time", since=start, until=date(2024, 1, 2)).rate_table()


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.UInt64, pl.Float32, pl.Decimal(10, 2)])
def test_fit_is_invariant_to_numeric_dtype(dtype):
    events, exposure = make_four_subject_dataset()
    assert_four_subject_fit(
        fit_robust_rate(events.cast({"time": dtype}), exposure.cast({"x": dtype}))
    )
    assert_four_subject_fit(fit_robust_rate(events, exposure.cast({"start": dtype, "stop": dtype})))


def test_float32_event_matches_float64_boundary():
    log = pl.DataFrame({"time": pl.Series([0.3], dtype=pl.Float32)})
    assert log.cyclic.events(time="time", until=0.3).rate_table()["events"].item() == 1


@pytest.mark.parametrize("kind", [pl.Duration, pl.Datetime])
@pytest.mark.parametrize(("one", "other"), [("ms", "ns"), ("ns", "us"), ("us", "ms")])
def test_fit_is_invariant_to_time_units(kind, one, other):
    def convert_times(names, unit):
        return (pl.col(names) * 3_600_000).cast(kind("ms")).cast(kind(unit))

    events, exposure = make_four_subject_dataset()
    fitted = fit_robust_rate(
        events.with_columns(convert_times("time", one)),
        exposure.with_columns(convert_times(["start", "stop"], other)),
        cycle="6h",
    )
    assert_four_subject_fit(fitted, timedelta(hours=6))


def test_nanosecond_datetimes_keep_precision():
    base = 1_700_000_000_000_000_000
    events, exposure = make_four_subject_dataset()
    events = events.with_columns((pl.col("time") + base).cast(pl.Datetime("ns")))
    exposure = exposure.with_columns((pl.col("start", "stop") + base).cast(pl.Datetime("ns")))
    assert fit_robust_rate(events, exposure, cycle="1s").baseline().height == 5
    with pytest.raises(cy.DataError, match="outside exposure"):
        fit_robust_rate(
            events.cast({"time": pl.Int64}), exposure.cast({"start": pl.Int64, "stop": pl.Int64})
        )


def test_labels_give_types_and_counts_give_multiplicity():
    events, exposure = make_four_subject_dataset()
    rows = (
        build_history(events, exposure)
        .to_intervals()
        .with_columns(mode=pl.when(pl.col("event") > 0).then(pl.lit("leak")))
    )
    labelled = rows.cyclic.intervals(id="id", event="mode").fit_rate(
        "x", cycle=6, variance="robust"
    )
    assert_four_subject_fit(labelled)
    assert labelled.coefficients()["type"].item() == "leak"
    assert fit_robust_rate(events.with_columns(n=3), exposure, count="n").baseline(6)[
        "estimate"
    ].item() == approx(1.5)


def test_lazy_results_read_nothing_before_collect():
    def refuse_read(_):
        raise AssertionError("read")

    events, exposure = make_four_subject_dataset()
    lazy = build_history(
        events.lazy().map_batches(refuse_read), exposure.lazy().map_batches(refuse_read)
    )
    plans = (
        lazy.risk_sets("x"),
        lazy.to_intervals(),
        fit_robust_rate(events, exposure).predict(exposure.lazy().map_batches(refuse_read)),
    )
    for plan in plans:
        assert plan.collect_schema()
        with pytest.raises(AssertionError, match="read"):
            plan.collect()
