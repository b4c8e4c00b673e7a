import math
from datetime import UTC, date, datetime, time

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._frames import select_column
from tests.logs import build_history, fit_robust_rate, make_four_subject_dataset


def replace_value(frame, name, row, value):
    values = frame[name].to_list()
    values[row] = value
    return frame.with_columns(pl.Series(name, values, strict=False))


EVENTS, EXPOSURE = make_four_subject_dataset()
DATED_EVENTS = EVENTS.with_columns((pl.col("time") + 19_722).cast(pl.Date))
DATED_EXPOSURE = EXPOSURE.with_columns(start=date(2024, 1, 1), stop=date(2024, 1, 6))


@pytest.mark.parametrize(
    ("events", "exposure", "message"),
    [
        (EVENTS.rename({"time": "Time"}), EXPOSURE, "no column 'time'(.|\n)*did you mean 'Time'"),
        (replace_value(EVENTS, "time", 0, None), EXPOSURE, "event time in the log: 1 row"),
        (replace_value(EVENTS, "time", 0, math.inf), EXPOSURE, "non-finite"),
        (replace_value(EVENTS, "id", 0, None), EXPOSURE, "null id"),
        (replace_value(EVENTS, "id", 0, "Z"), EXPOSURE, "unknown subjects(.|\n)*'Z'"),
        (replace_value(EVENTS, "time", 0, 7), EXPOSURE, "outside exposure(.|\n)*time=7"),
        (EVENTS.clear(), EXPOSURE, "no events"),
        (EVENTS, EXPOSURE.clear(), "unknown subjects"),
        (EVENTS, replace_value(EXPOSURE, "x", 3, math.nan), "'x' is NaN(.|\n)*id='D'"),
        (EVENTS, replace_value(EXPOSURE, "stop", 3, None), "until="),
        (EVENTS, replace_value(EXPOSURE, "stop", 3, -1), "stop before start"),
        (EVENTS, pl.concat([EXPOSURE, EXPOSURE]), "overlapping rows in the exposure: 4 rows"),
        (EVENTS, replace_value(EXPOSURE, "id", 3, "A "), "differ by spaces"),
        (EVENTS, EXPOSURE.with_columns(x=1), "collinear"),
        (EVENTS.filter(pl.col("id") != "B"), EXPOSURE, "infinite"),
        (EVENTS, EXPOSURE.with_columns(x=pl.Series([3.0, 3.0, 3.0, 1.0])), "infinite"),
        (EVENTS.with_columns(x=1), EXPOSURE.drop("x"), "describes an event"),
        (EVENTS, EXPOSURE.with_columns(x=pl.Series(["1,5", "0,5", "NA", "2"])), "numbers as text"),
        (EVENTS, EXPOSURE.with_columns(x=pl.Series(["Wet", "wet ", "dry", "dry"])), "several ways"),
        (DATED_EVENTS, EXPOSURE, "other times are dates"),
    ],
)
@pytest.mark.parametrize("memory", [None, 600])
def test_invalid_data_is_refused_with_cause(events, exposure, message, memory):
    with cy.Config(memory=memory), pytest.raises(cy.CyclicError, match=message):
        fit_robust_rate(events.lazy(), exposure)


def test_collinear_and_common_terms_are_named():
    with pytest.raises(cy.FitError, match="collinear terms: x, y"):
        fit_robust_rate(EVENTS, EXPOSURE.with_columns(y=1 - 2 * pl.col("x")), ["x", "y"])
    halves = pl.concat(
        [
            EXPOSURE.with_columns(stop=pl.lit(3, pl.Int64), rain=0),
            EXPOSURE.with_columns(start=pl.lit(3, pl.Int64), rain=1),
        ],
        how="vertical_relaxed",
    )
    hints = [
        ("rain", r'risk_sets="pooled".*fit_intensity'),
        (cy.Cosinor("time", 6), "drop the term"),
    ]
    for term, hint in hints:
        with pytest.raises(cy.FitError, match=hint):
            fit_robust_rate(EVENTS, halves, [term])
    pooled = build_history(EVENTS, halves).fit_rate("rain", cycle=3, risk_sets="pooled")
    assert pooled.coefficients()["estimate"].item() == pytest.approx(math.log(2 / 3))


def test_non_convergence_is_reported(monkeypatch):
    monkeypatch.setattr("polars_cyclic._inference.solver.MAX_ITERATIONS", 1)
    with pytest.raises(cy.FitError, match="did not converge"):
        fit_robust_rate(EVENTS, EXPOSURE)


def test_dropped_events_are_counted():
    events = pl.concat([EVENTS, pl.DataFrame({"id": ["A", "Z"], "time": [9, 1]})])
    fitted = fit_robust_rate(events, EXPOSURE, outside="drop")
    assert fitted.statistics().select("events", "dropped_events").row(0) == (5, 2)
    assert "dropped events 2" in repr(fitted)


def test_check_lists_every_invalid_row():
    events = pl.concat([EVENTS, pl.DataFrame({"id": ["A", "Z", "B"], "time": [9, 1, None]})])
    extra = pl.DataFrame(
        {"id": list("BEF"), "start": [2, 5, 0], "stop": [3, 4, 6], "x": [0, 0, None]}
    )
    exposure = pl.concat([EXPOSURE, extra], how="vertical_relaxed")
    problems = build_history(events, exposure).check(["x"])
    assert problems.select("table", "row").rows() == [("exposure", r) for r in (4, 5, 6)] + [
        ("log", r) for r in (5, 6, 7)
    ]
    assert problems["problem"].n_unique() == 6
    assert build_history(EVENTS, EXPOSURE).check(["x"]).is_empty()


def fit_dated_log(events=DATED_EVENTS, exposure=DATED_EXPOSURE, **options):
    return fit_robust_rate(events, exposure, cycle="1w", **options).coefficients()


def test_csv_with_blank_lines_and_mixed_id_dtypes_matches_frame(tmp_path):
    numbered = pl.col("id").replace_strict({"A": 1, "B": 2, "C": 3, "D": 4})
    (tmp_path / "log.csv").write_text(DATED_EVENTS.with_columns(numbered).write_csv() + ",\n,\n")
    (tmp_path / "exposure.csv").write_text(
        DATED_EXPOSURE.with_columns(numbered).write_csv() + ",,,\n"
    )
    exposure = pl.scan_csv(tmp_path / "exposure.csv")
    for ids in (pl.Int64, pl.String, pl.Float64, pl.UInt8):
        assert_frame_equal(
            fit_dated_log(pl.scan_csv(tmp_path / "log.csv"), exposure.cast({"id": ids})),
            fit_dated_log(),
        )


@pytest.mark.parametrize(
    ("time", "message"),
    [
        (pl.col("time").dt.to_string("%d/%m/%Y"), "not one kind of ISO(.|\n)*str.to_date"),
        (pl.col("time").dt.to_string("%Y-%m-%dT10:00:00+02:00"), "time_zone="),
    ],
)
def test_non_iso_time_error_suggests_expression(time, message):
    with pytest.raises(cy.DataError, match=message):
        fit_dated_log(DATED_EVENTS.with_columns(time))


def test_naive_and_zoned_times_do_not_mix():
    events = DATED_EVENTS.with_columns(pl.col("time").dt.combine(time(10)))
    with pytest.raises(cy.DataError, match="replace_time_zone"):
        fit_dated_log(events, DATED_EXPOSURE.with_columns(start=datetime(2024, 1, 1, tzinfo=UTC)))


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ns"), pl.Datetime("ns", "Asia/Tokyo")])
@pytest.mark.parametrize("end", [date(9999, 12, 31), None])
def test_open_ends_need_until(dtype, end):
    events, exposure = DATED_EVENTS.cast({"time": dtype}), DATED_EXPOSURE.with_columns(stop=end)
    assert_frame_equal(fit_dated_log(events, exposure, until=date(2024, 1, 6)), fit_dated_log())
    with pytest.raises(cy.DataError, match="until="):
        fit_dated_log(events, exposure)


def test_overlap_of_one_day_suggests_closed():
    middle = date(2024, 1, 3)
    exposure = pl.concat(
        [DATED_EXPOSURE.with_columns(stop=middle), DATED_EXPOSURE.with_columns(start=middle)]
    )
    with pytest.raises(cy.DataError, match="closed="):
        fit_dated_log(exposure=exposure)
    assert_frame_equal(fit_dated_log(exposure=exposure, closed="left"), fit_dated_log())


def test_variant_type_spellings_and_text_flags_are_refused():
    with pytest.raises(cy.DataError, match="several ways"):
        fit_robust_rate(
            EVENTS.with_columns(type=pl.Series(["Leak", "leak "] * 2 + ["Leak"])),
            EXPOSURE,
            type="type",
        )
    rows = EXPOSURE.with_columns(event=pl.Series(["yes", "no"] * 2))
    with pytest.raises(cy.DataError, match="flags as text"):
        rows.cyclic.intervals(id="id", event="event").fit_rate(cycle=6)


@pytest.mark.parametrize(
    "names",
    [
        ("*", "^t.*$", "début", "a b", "^.*$"),
        ("estimate", "x0", "stop", "start", "type"),
        ("time", "id", "place", "key0", "period"),
    ],
)
def test_reserved_and_regex_column_names_are_accepted(names):
    subject, time, start, stop, x = names
    events, exposure = EVENTS.clone(), EXPOSURE.clone()
    events.columns, exposure.columns = [subject, time], [subject, start, stop, x]
    odd = cy.Cyclic(events.lazy()).events(
        id=subject, time=time, exposure=exposure.lazy(), start=start, stop=stop
    )
    fitted, plain = odd.fit_rate([x], cycle=6, variance="robust"), fit_robust_rate(EVENTS, EXPOSURE)
    assert fitted.predict(exposure.lazy()).collect().rows() == plain.predict(EXPOSURE).rows()
    assert (
        fitted.predict(exposure, by=x, every=3).rows()
        == plain.predict(EXPOSURE, by="x", every=3).rows()
    )
    assert fitted.residuals().rows() == plain.residuals().rows()
    assert odd.rate_table(x).rows() == build_history(EVENTS, EXPOSURE).rate_table("x").rows()
    assert (
        odd.to_intervals().collect().rows()
        == build_history(EVENTS, EXPOSURE).to_intervals().collect().rows()
    )
    assert odd.fit_rate(cycle=6, by=x).statistics()["events"].to_list() == [1, 4]
    assert exposure.select(select_column(x)).width == 1


def test_html_escapes_column_names():
    page = fit_robust_rate(EVENTS, EXPOSURE.rename({"x": "<script>"}), ["<script>"])._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_limits_are_refused():
    many = pl.DataFrame({"id": [f"pump {i}" for i in range(5000)], "start": 0, "stop": 6})
    with pytest.raises(cy.LimitError, match="levels"):
        fit_robust_rate(EVENTS, many, ["id"])
    with pytest.raises(cy.LimitError, match="cycles"):
        fit_robust_rate(EVENTS, EXPOSURE, cycle=1e-12)
    with pytest.raises(cy.LimitError, match="knots"):
        cy.PeriodicCS("time", 6, knots=10**6)
    with pytest.raises(cy.LimitError, match="output rows"):
        fit_robust_rate(EVENTS, EXPOSURE).predict(many.with_columns(x=1), every=1e-5)


WEIGHTED_EVENTS = EVENTS.with_columns(n=1).cast({pl.selectors.integer(): pl.Float64})
WEIGHTED_EXPOSURE = EXPOSURE.with_columns(w=1, o=0).cast({pl.selectors.integer(): pl.Float64})


def predict_error(name, row, value):
    """Return the message for `value` in this row, or None if the data are then still valid."""
    is_finite = value is not None and abs(value) < 1e100
    if name == "time":
        if value is None or not math.isfinite(value):
            return "unreadable event time"
        return None if 0 < value <= 6 else "outside exposure"
    if name == "n":
        return None if is_finite and value >= 0 and value % 1 == 0 else "event count"
    if name in ("start", "stop"):
        if value is None or math.isnan(value):
            return f"unreadable {name}"
        start, stop = (value, 6) if name == "start" else (0, value)
        if stop < start or not is_finite:
            return "stop before start" if stop < start else "placeholder"
        times = EVENTS.filter(id=EXPOSURE["id"][row])["time"]
        return None if all(start < time <= stop for time in times) else "outside exposure"
    if not is_finite:
        return f"'{name}' is null" if value is None else f"'{name}' is NaN, infinite or huge"
    return "negative weight" if name == "w" and value < 0 else None


@settings(max_examples=120)
@given(
    name=st.sampled_from(["time", "n", "start", "stop", "x", "w", "o"]),
    row=st.integers(0, 3),
    value=st.sampled_from([None, math.nan, math.inf, -math.inf, 1e300, -1, 0, 0.5, 2, 5, 7]),
)
def test_changed_value_gives_closed_form_or_expected_error(name, row, value):
    events, exposure = (
        replace_value(frame, name, row, value).cast(frame.schema) if name in frame else frame
        for frame in (WEIGHTED_EVENTS, WEIGHTED_EXPOSURE)
    )
    changed_history = build_history(events, exposure, count="n")
    options = {"weights": "w", "offset": "o"}
    issues = changed_history.check("x", **options)
    if message := predict_error(name, row, value):
        assert issues["problem"].str.contains(message).any()
        with pytest.raises(cy.DataError, match=message):
            changed_history.fit_rate("x", cycle=3, **options)
        return
    assert issues.is_empty()
    weighted_events = events.join(exposure, "id").select(pl.col("n").dot("w")).item()
    time_at_risk = (pl.col("stop") - pl.col("start")) * pl.col("o").exp()
    expected_rate = weighted_events / exposure.select(time_at_risk.dot("w")).item()
    fitted = changed_history.fit_intensity(baseline="constant", **options)
    assert fitted.parameters()["estimate"].item() == pytest.approx(expected_rate)


@pytest.mark.parametrize("name", ["time", "n", "start", "stop", "x", "w", "o"])
def test_changed_dtype_gives_same_fit_or_names_column(name):
    def fit_as(dtype):
        events, exposure = (
            frame.with_columns(pl.col(name).cast(pl.Int64).cast(dtype)) if name in frame else frame
            for frame in (WEIGHTED_EVENTS, WEIGHTED_EXPOSURE)
        )
        return build_history(events, exposure, count="n").fit_rate(
            "x", cycle=6, weights="w", offset="o"
        )

    for dtype in (pl.Float32, pl.Int8, pl.UInt64, pl.Decimal(9, 2)):
        assert fit_as(dtype).coefficients()["estimate"].item() == pytest.approx(math.log(4))
    for dtype in (pl.String, pl.Date, pl.Duration, pl.Time, pl.Binary):
        with pytest.raises(cy.DataError, match="'(time|start)'" if name == "time" else f"'{name}'"):
            fit_as(dtype)
