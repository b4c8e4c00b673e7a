"""The same data give the same results as Date, Datetime, ISO text, pandas or Arrow."""

import inspect
import io
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import polars_cyclic as cy

TIMES = pl.selectors.temporal()
# Each format has a function for frames and a function for single dates or datetimes.
DATE_FORMATS = {
    "datetime": (
        lambda frame: frame.cast({pl.Date: pl.Datetime("ns")}).lazy(),
        lambda day: datetime(day.year, day.month, day.day),
    ),
    "zoned": (
        lambda frame: frame.with_columns(
            TIMES.cast(pl.Datetime).dt.replace_time_zone("Asia/Tokyo")
        ),
        lambda day: datetime(day.year, day.month, day.day, tzinfo=ZoneInfo("Asia/Tokyo")),
    ),
    "midnight_text": (
        lambda frame: frame.with_columns(TIMES.dt.to_string("%Y-%m-%d 00:00:00")),
        lambda day: f"{day}T00:00:00",
    ),
}
COMMON_FORMATS = {
    "text": (lambda frame: frame.with_columns(TIMES.dt.to_string("iso")), str),
    "pandas": (pl.DataFrame.to_pandas, np.datetime64),
    "arrow": (pl.DataFrame.to_arrow, lambda time: time),
}
IDENTITY = (lambda frame: frame, lambda time: time)
# Input columns that results pass through in the user's own dtype.
PASSTHROUGH = ("since", "until", "day")
# Each of these needs a fit of its own kind.
SPECIAL_FIT_METHODS = ("frailty", "mtbf", "test_repair")


def make_data(seed, first_day, is_hourly):
    """Twelve weeks of 12 subjects with a weekly pattern, and the daily or hourly totals."""
    generator = np.random.default_rng(seed)
    first = datetime(first_day.year, first_day.month, first_day.day, 6) if is_hourly else first_day
    exposure = pl.DataFrame(
        {"id": range(12), "since": first, "until": first + timedelta(83), "x": generator.random(12)}
    ).with_columns(site=pl.col("id") % 2)
    weights = 2 + np.cos(np.arange(83) * 2 * np.pi / 7)
    hours = generator.integers(24, size=400) * is_hourly
    offsets = pl.Series(generator.choice(83, 400, p=weights / weights.sum()) * 24 + hours)
    events = pl.DataFrame({"id": generator.integers(12, size=400), "offset": offsets})
    events = events.select("id", day=pl.lit(first) + pl.duration(hours="offset"))
    totals = events.group_by("day", site=pl.col("id") % 2).len("n").sort("day", "site")
    weather = events.select(pl.col("day").unique()).vstack(
        pl.DataFrame({"day": [first, first + timedelta(83)]})
    )
    weather = weather.unique().sort("day")
    return events, exposure, totals, weather.with_columns(heat=generator.random(weather.height))


def collect_results(data, frame_format):
    """Return the result of every public method, by class and method name."""
    (convert_frame, convert_time), first = frame_format, data[1]["since"][0]
    events, exposure, totals, weather = map(convert_frame, data)
    middle, future = (convert_time(first + timedelta(days)) for days in (30, 100))
    window = {"start": convert_time(first + timedelta(84)), "stop": future}
    history = cy.Cyclic(events).events(
        id="id", time="day", exposure=exposure, start="since", stop="until"
    )
    season = cy.PeriodicCS("day", "1w", knots=3, by="site")
    rate = history.fit_rate("x", cycle="1w")
    intensity = history.fit_intensity(["x", season], origin=convert_time(first - timedelta(9)))
    glm = cy.Cyclic(totals).fit_glm("n", [season], family="poisson")
    heat_fit = history.with_time_covariates(weather, time="day", max_gap="90d").fit_intensity(
        "heat", baseline="constant"
    )
    grouped = history.fit_rate(cycle="1w", by="site")
    forecast = {"frame": exposure, "every": "1w", **window}
    arguments = {
        history: {
            "backtest": {"cycle": "1w", "last": 1},
            "find_period": {"candidates": ["1w", "10d"]},
            "mean_cumulative": {"by": "site", "at": [middle]},
            "test_groups": {"by": "site"},
            "risk_sets": {"covariates": "x", "cycle": "1w"},
        },
        rate: {
            "predict": forecast | {"history": history},
            "detect_anomalies": {"history": history},
            "baseline_covariance": {"at": [timedelta(2), timedelta(5)]},
        },
        intensity: {
            "predict": forecast,
            "detect_anomalies": {"history": history},
            "rate": {"frame": exposure, "at": [middle]},
            "goodness_of_fit": {"replicates": 19},
            "simulate": {"exposure": exposure},
        },
        glm: {
            "predict": {"frame": totals},
            "score": {"frame": totals},
            "origin_sensitivity": {"origins": 2},
        },
    }
    origin, last = (convert_time(first + timedelta(days)) for days in (-1, 83))
    from_age_zero = {"time": "day", "start": origin, "stop": last}
    results = {
        "with_time_covariates": heat_fit.coefficients(),
        "grouped": grouped.predict(**forecast),
        "mtbf": cy.Cyclic(events).events(**from_age_zero).fit_intensity(origin=origin).mtbf(),
        "test_repair": cy.Cyclic(events)
        .events(id="id", exposure=data[1].select("id"), **from_age_zero)
        .fit_intensity(origin=origin, repair="kijima1")
        .test_repair(),
        "frailty": history.fit_rate("x", cycle="1w", frailty="gamma").frailty(),
        "grouped_glm": cy.Cyclic(totals)
        .fit_glm("n", [cy.Cosinor("day", "1w")], family="poisson", by="site")
        .peaks(),
        "fold": cy.Cyclic(events).fold("day", "1w").select("gap", "phase"),
        "with_basis": cy.Cyclic(events).with_basis(
            cy.Cosinor("day", "1y"), cy.Steps("day", "1w", 7)
        ),
        "counts": cy.Cyclic(exposure)
        .counts(id="id", start="since", stop="until", count=pl.col("id"))
        .rate_table(),
        "intervals": cy.Cyclic(exposure)
        .intervals(id="id", start="since", stop="until", event="site")
        .mean_cumulative(),
    }
    for owner, method_arguments in arguments.items():
        for name, _ in inspect.getmembers(type(owner), inspect.isfunction):
            if not name.startswith(("_", "fit_", "with_")) and name not in SPECIAL_FIT_METHODS:
                results[type(owner).__name__, name] = call_method(owner, name, method_arguments)
    return {key: normalize_result(result) for key, result in results.items()}


def call_method(owner, name, method_arguments):
    """Call a method with its entry in `method_arguments`, or with arguments that suit any fit."""
    method = getattr(owner, name)
    if name in ("test", "test_constant"):
        return method("site" if isinstance(owner, cy.GLMFit) else "x")
    if name == "contrast":
        return method({owner.coefficients()["term"][-1]: 2})
    if name == "save":
        method(file := io.BytesIO())
        return cy.load(io.BytesIO(file.getvalue())).predict(**method_arguments["predict"])
    return method(**method_arguments.get(name, {}))


def normalize_result(result):
    table = result.lazy().collect().drop(PASSTHROUGH, strict=False)
    return table.with_columns(pl.selectors.duration().dt.cast_time_unit("us"))


@pytest.mark.parametrize(
    ("seed", "first_day", "is_hourly"),
    [(1, date(2023, 12, 20), False), (2, date(2021, 3, 3), True)],
)
def test_every_method_is_independent_of_input_format(seed, first_day, is_hourly):
    data = make_data(seed, first_day, is_hourly)
    expected = collect_results(data, IDENTITY)
    assert len(expected) > 60
    for name in ("text", "pandas") if is_hourly else ("datetime", "zoned", *COMMON_FORMATS):
        for key, result in collect_results(data, (COMMON_FORMATS | DATE_FORMATS)[name]).items():
            try:
                assert_frame_equal(result, expected[key], rel_tol=1e-7)
            except AssertionError as error:
                error.add_note(f"format {name}, method {key}")
                raise


@settings(max_examples=25)
@given(
    st.integers(0, 2**16),
    st.dates(date(1950, 1, 1), date(2060, 1, 1)),
    st.sampled_from([*DATE_FORMATS.values(), *COMMON_FORMATS.values()]),
    st.sampled_from([*DATE_FORMATS.values(), *COMMON_FORMATS.values()]),
)
def test_log_and_exposure_may_have_different_formats(seed, first_day, log_format, exposure_format):
    events, exposure, *_ = make_data(seed, first_day, is_hourly=False)

    def predict_weeks(events, exposure, convert_time):
        history = cy.Cyclic(events).events(
            id="id",
            time="day",
            exposure=exposure,
            start="since",
            stop="until",
            until=convert_time(first_day + timedelta(70)),
            outside="drop",
        )
        fit = history.fit_rate("x", cycle="1w", variance="robust")
        return normalize_result(fit.predict(exposure, by=[], every="1w"))

    assert_frame_equal(
        predict_weeks(log_format[0](events), exposure_format[0](exposure), log_format[1]),
        predict_weeks(events, exposure, IDENTITY[1]),
    )


def make_june_log():
    """Four years of daily events that peak on 15 June, with no weekly pattern."""
    days = pl.date_range(date(2021, 1, 1), date(2024, 12, 31), eager=True)
    rate = 5 * np.exp(np.cos((days.dt.ordinal_day().to_numpy() - 166) * 2 * np.pi / 365))
    return pl.DataFrame({"day": days, "n": np.random.default_rng(0).poisson(rate)})


@pytest.mark.parametrize("name", DATE_FORMATS)
def test_midnights_have_june_peak_and_no_week(name):
    log = DATE_FORMATS[name][0](make_june_log())
    history = log.cyclic.events(time="day", count="n", since="2021-01", until="2024-12")
    periods = history.find_period(["1w", "1y"])
    assert (periods["evidence"] > 0).to_list() == [True, False]
    peak = history.fit_rate(cycle="1y").peaks().filter(quantity="peak")
    assert peak["estimate"].item() == pytest.approx(166, abs=10)


def test_times_of_day_beside_midnight_events_select_days_by_their_midnight():
    log = make_june_log().cast({"day": pl.Datetime})
    bounds = {"since": datetime(2020, 12, 31, 8, 30), "until": datetime(2024, 12, 31, 23, 59, 59)}
    history = log.cyclic.events(time="day", count="n", **bounds)
    assert history.rate_table()["exposure"].item() == 1461
    fit = history.fit_intensity(baseline="constant")
    noon = datetime(2025, 1, 1, 12)
    forecast = fit.predict(start=noon, stop=noon + timedelta(2), every="1d")
    assert forecast["period"].to_list() == [date(2025, 1, 2), date(2025, 1, 3)]
    with pytest.raises(cy.DataError, match="windows within one day"):
        fit.predict(start=noon, stop=noon + timedelta(hours=3))


def test_hourly_log_stays_datetimes_in_every_group():
    hours = pl.datetime_range(datetime(2024, 1, 1), datetime(2024, 1, 9), "6h", eager=True)[:-1]
    log = pl.DataFrame({"at": hours, "id": hours.dt.hour() // 6})
    exposure = pl.DataFrame({"id": range(4), "start": hours[0], "stop": datetime(2024, 1, 9)})
    history = log.cyclic.events(id="id", time="at", exposure=exposure)
    assert history.rate_table()["exposure"].item() == 32
    fits = history.fit_intensity(baseline="constant", by="id")
    forecast = fits.predict(exposure, start=hours[0], stop=hours[2], every="6h", method="model")
    assert forecast["period"].dtype == pl.Datetime
    assert forecast["estimate"].to_list() == pytest.approx([0.25] * 8)
