"""Time covariates and holidays, against the same model on exposure rows split at every change."""

import io
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy
from tests.models.intensity.helpers import (
    assert_close,
    collect_estimates,
    create_history,
    predict_model,
)

SITES = ["east", "north", "west"]
TERMS = ["x", "load", "state", cy.Cosinor("time", 1.0)]


def make_table(times, seed=0):
    table = pl.DataFrame({"site": SITES}).join(pl.DataFrame({"at": times}), how="cross")
    rng = np.random.default_rng(seed)
    return table.with_columns(
        load=rng.normal(1000, 1, table.height), state=rng.choice(["a", "b", "c"], table.height)
    ).sample(fraction=1, shuffle=True, seed=seed)


def split_rows(exposure, table, end, on="site"):
    periods = table.sort("at").with_columns(until=pl.col("at").shift(-1).over(on).fill_null(end))
    return (
        exposure.join(periods, on)
        .with_columns(
            start=pl.max_horizontal("start", "at"), stop=pl.min_horizontal("stop", "until")
        )
        .filter(pl.col("stop") > pl.col("start"))
    )


def select_estimates(fit):
    return collect_estimates(fit).select("term", "estimate", "std_error")


def predict_means(fit, rows, **options):
    return predict_model(fit, rows, by="id", **options).select("id", "estimate", "std_error")


@pytest.fixture(scope="module")
def data():
    options = {"shape": 1.4, "entry": 0.5, "censoring": 0.3, "new_at_entry": True}
    log = cy.simulate(30, rate={"a": 4.0, "b": 3.0}, effects={"x": 0.3}, **options)
    exposure = log.exposure.with_columns(site=pl.Series(SITES * 10), installed="start")
    return log.events, exposure, make_table(np.arange(0, 4, 0.125))


@pytest.fixture(scope="module")
def fits(data):
    events, exposure, table = data
    history = create_history(events, exposure).with_time_covariates(table, time="at", on="site")
    split = create_history(events, split_rows(exposure, table, 4.0))
    return [h.fit_intensity(TERMS, origin="installed", variance="robust") for h in (history, split)]


@pytest.mark.parametrize("baseline", ["constant", "power_law", "log_linear"])
@pytest.mark.parametrize(
    ("terms", "shared"),
    [
        (["load"], []),
        (["x", cy.Steps("time", 1.0, 3), cy.Cosinor("time", 1.0, by="site")], ["state", "load"]),
        ([cy.RCS("load", [999.0, 1000.0, 1001.0], by="site"), pl.col("state") == "b"], []),
    ],
)
def test_fit_matches_split_rows(data, baseline, terms, shared):
    events, exposure, table = data
    options = {"baseline": baseline, "origin": "installed", "variance": "robust", "shared": shared}
    history = create_history(events, exposure).with_time_covariates(table, time="at", on="site")
    fit = history.fit_intensity(terms, **options)
    expected = create_history(events, split_rows(exposure, table, 4.0)).fit_intensity(
        terms, **options
    )
    assert_close(select_estimates(fit), select_estimates(expected))
    assert fit.statistics()["aic"].item() == pytest.approx(expected.statistics()["aic"].item())


def test_diagnostics_match_split_rows(fits):
    fit, expected = fits
    assert_close(fit.residuals(), expected.residuals())
    assert_close(fit.residuals("rescaled"), expected.residuals("rescaled"))
    assert_close(fit.cycles(), expected.cycles())
    assert_close(fit.test_seasonality(method="lrt"), expected.test_seasonality(method="lrt"))
    assert_close(*(each.goodness_of_fit(1).select("statistic") for each in fits))


def test_predictions_with_new_table_match_split_rows(data, fits):
    fit, expected = fits
    future = make_table(np.arange(4, 6, 0.25), seed=1).filter(pl.col("site") != "east")
    rows = data[1].filter(pl.col("site") != "east").with_columns(start=4.1, stop=5.9)
    split = split_rows(rows, future, 6.0)
    assert_close(predict_means(fit, rows, time_covariates=future), predict_means(expected, split))
    at_five = split.filter(pl.col("stop") == 5.0).sort("id")
    assert_close(
        fit.rate(rows, 5.0, time_covariates=future).select("estimate", "std_error"),
        expected.rate(at_five, 5.0).select("estimate", "std_error"),
    )
    fitted_rows = split_rows(data[1], data[2], 4.0)
    assert_close(predict_means(fit, data[1]), predict_means(expected, fitted_rows))


def test_default_forecast_follows_time_covariates():
    hours = pl.datetime_range(datetime(2024, 1, 1), datetime(2024, 1, 25, 23), "1h", eager=True)
    table = pl.DataFrame({"at": hours, "wet": np.random.default_rng(0).random(600) < 0.3})
    counts = np.random.default_rng(1).poisson(np.where(table["wet"], 12, 3))[:500]
    events = pl.DataFrame({"time": hours.gather(np.arange(500).repeat(counts))})
    history = events.cyclic.events(time="time", start=hours[0], stop=hours[500])
    fit = history.with_time_covariates(table[:500], time="at").fit_intensity(
        "wet", baseline="constant"
    )
    forecast = fit.predict(
        start=hours[500], stop=datetime(2024, 1, 26), every="1h", time_covariates=table[500:]
    )
    np.testing.assert_allclose(forecast["estimate"], np.where(table["wet"][500:], 12, 3), rtol=0.15)


def test_simulated_events_follow_time_covariates():
    table = pl.DataFrame({"at": np.arange(40.0), "on": np.arange(40) % 2 == 1})
    times = np.append(np.arange(40) + 0.5, np.arange(1, 40, 2).repeat(3) + 0.25)
    history = pl.DataFrame({"time": times}).cyclic.events(time="time", stop=40)
    fit = history.with_time_covariates(table, time="at").fit_intensity("on", baseline="constant")
    assert fit.coefficients()["ratio"].item() == pytest.approx(4)
    future = pl.DataFrame({"at": [40.0, 1040.0], "on": [True, False]})
    events = fit.simulate(start=40, stop=2040, time_covariates=future)
    assert (events["time"] <= 1040).sum() == pytest.approx(4000, abs=200)
    assert (events["time"] > 1040).sum() == pytest.approx(1000, abs=100)


def test_out_of_core_fit_matches_in_memory_fit(data, fits):
    events, exposure, table = (frame.lazy() for frame in data)
    history = create_history(events, exposure).with_time_covariates(table, time="at", on="site")
    with cy.Config(memory=20_000):
        fit = history.fit_intensity(TERMS, origin="installed", variance="robust")
        assert_close(select_estimates(fit), select_estimates(fits[0]), 1e-9)
        assert_close(fit.residuals(), fits[0].residuals(), 1e-9)


def test_fits_by_group_take_time_covariates(data):
    events, exposure, table = data
    history = create_history(events, exposure).with_time_covariates(table, time="at", on="site")
    split = split_rows(exposure, table, 4.0)
    options = {"baseline": "constant", "variance": "model", "by": "site"}
    fits, expected = (
        h.fit_intensity("load", **options) for h in (history, create_history(events, split))
    )
    raised = pl.col("load") + 1
    assert_close(
        fits.rate(exposure, 2.0, time_covariates=table.with_columns(raised)).select("estimate"),
        expected.rate(
            exposure.join(table.filter(at=1.875), "site", maintain_order="left").with_columns(
                raised
            ),
            2.0,
        ).select("estimate"),
    )


def test_check_lists_uncovered_rows(data):
    events, exposure, table = data
    history = create_history(events, exposure)
    issues = history.with_time_covariates(
        table.filter(pl.col("site") != "east"), time="at", on="site"
    ).check("load")
    assert issues.filter(pl.col("problem").str.contains("key missing"))["row"].to_list() == [
        *range(0, 30, 3)
    ]


def test_loaded_model_needs_table_and_holds_no_keys(data, fits):
    file = io.BytesIO()
    fits[0].save(file)
    assert b"north" not in file.getvalue()
    loaded = cy.load(io.BytesIO(file.getvalue()))
    with pytest.raises(cy.CyclicError, match="time_covariates="):
        predict_model(loaded, data[1])
    assert_close(
        predict_means(loaded, data[1], time_covariates=data[2]), predict_means(fits[0], data[1])
    )


def test_knots_are_chosen_on_observed_rows(data):
    events, exposure, table = data
    distant = make_table(np.arange(4, 8, 0.125)).with_columns(
        pl.col("load") + 50, state=pl.lit("d")
    )

    def fit(rows):
        history = create_history(events, exposure).with_time_covariates(rows, time="at", on="site")
        return history.fit_intensity([cy.RCS("load", "aic"), "state"], baseline="constant")

    extended = fit(pl.concat([table, distant]))
    assert_close(extended.candidates(), fit(table).candidates())
    with pytest.raises(cy.DataError, match="level 'd' of state was not in the fit"):
        predict_model(extended, exposure, start=4, stop=5)


def test_inspection_counts_use_time_covariates():
    visits = pl.DataFrame({"start": [0.0, 2.0, 4.0], "stop": [2.0, 4.0, 6.0], "n": [2, 5, 8]})
    table = pl.DataFrame({"at": [0.0, 3.0], "hot": [0.0, 1.0]})
    history = visits.cyclic.counts(count="n").with_time_covariates(table, time="at")
    fit = history.fit_intensity("hot", baseline="constant")
    assert fit.coefficients()["ratio"].item() == pytest.approx(4)


@pytest.mark.parametrize("start", [date(2021, 1, 1), datetime(2021, 1, 1)])
@pytest.mark.parametrize("time_zone", [None, "America/New_York"])
def test_holidays_and_daily_table_match_daily_poisson_regression(start, time_zone):
    log = cy.simulate(3, cycle="1y", cycles=1, rate=500.0, start=start)
    events, exposure, days = (
        log.events,
        log.exposure,
        pl.date_range(start, date(2021, 12, 31), eager=True),
    )
    if time_zone and isinstance(start, datetime):
        localize = pl.col(pl.Datetime).dt.replace_time_zone(
            time_zone, ambiguous="earliest", non_existent="null"
        )
        events, exposure = (
            events.with_columns(localize).drop_nulls(),
            exposure.with_columns(localize),
        )
    table = pl.DataFrame({"day": days, "rain": np.random.default_rng(0).random(365)})
    dates = {date(2021, 3, 14): "pi", date(2021, 12, 25): "xmas"}
    history = create_history(events, exposure).with_time_covariates(table, time="day")
    terms = ["rain", cy.Holidays("time", dates, before=1)]
    with_unobserved = cy.Holidays("time", dates | {date(2030, 1, 1): "later"}, before=1)
    fit = history.fit_intensity(["rain", with_unobserved], baseline="constant", variance="model")
    counts = events.group_by(day=pl.col("time").dt.date()).len()
    hours = np.full(365, 24.0)
    if time_zone and isinstance(start, datetime):
        hours[[72, 310]] = 23, 25
    daily = table.with_columns(hours=hours).join(counts, "day", "left").fill_null(0)
    expected = daily.rename({"day": "time"}).cyclic.fit_glm(
        "len", terms, family="poisson", variance="model", offset=pl.col("hours").log()
    )
    columns = ["term", "estimate", "std_error"]
    assert_close(fit.coefficients().select(columns), expected.coefficients().select(columns)[1:])


def fit_daily(table, terms="rain", exposure=None, **options):
    rows = pl.DataFrame({"id": [1], "site": [7], "size": [1.0]}) if exposure is None else exposure
    days = pl.date_range(date(2024, 1, 1), date(2024, 2, 29), eager=True)
    history = pl.DataFrame({"id": 1, "time": days}).cyclic.events(
        id="id", time="time", exposure=rows, start=days[0], stop=days[-1]
    )
    history = history.with_time_covariates(table, **{"time": "day", "on": "site"} | options)
    return history.fit_intensity(terms, baseline="constant")


RAIN = pl.DataFrame(
    {
        "day": pl.date_range(date(2024, 1, 1), date(2024, 2, 29), eager=True),
        "site": "7",
        "rain": np.arange(60.0) % 5,
    }
)
FIRST_ROW = pl.int_range(pl.len()) == 0
WITH_GAP = pl.concat([RAIN[:10], RAIN[20:]])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (WITH_GAP, "for site='7', there is a gap between the rows at 2024-01-10 and 2024-01-21"),
        (RAIN[1:], "the first row is at 2024-01-02"),
        (RAIN[:-1], "the last row holds until 2024-02-29"),
        (pl.concat([RAIN, RAIN[3]]), "(?s)duplicate 'day'.*site='7', day=2024-01-04"),
        (RAIN.with_columns(pl.col("rain").replace(4, None)), "'rain' is null.* at 2024-01-05"),
        (RAIN.with_columns(pl.col("rain").replace(4, np.nan)), "'rain' is null or not finite"),
        (RAIN.with_columns(pl.when(~FIRST_ROW).then("day")), "null or non-finite time or key"),
        (RAIN.with_columns(site=pl.lit("8")), "have no row with site='7'"),
        (RAIN.with_columns(day=pl.int_range(60)), "'day' is a number"),
        (RAIN.drop("site"), "no column 'site'"),
        (RAIN.clear(), "has no rows"),
    ],
)
def test_invalid_table_is_refused(table, message):
    with pytest.raises(cy.DataError, match=message):
        fit_daily(table)


def test_rows_hold_until_next_row_within_max_gap():
    def estimate_rain(table, **options):
        return fit_daily(table, **options).coefficients()["estimate"].item()

    for sparse, options in (
        (WITH_GAP, {"max_gap": "11d"}),
        (pl.concat([RAIN[:10], RAIN[12:]]), {}),
    ):
        filled = sparse.upsample("day", every="1d").fill_null(strategy="forward")
        assert estimate_rain(sparse, **options) == pytest.approx(estimate_rain(filled))
    with pytest.raises(cy.DataError, match="gap between"):
        estimate_rain(WITH_GAP, max_gap=timedelta(days=10))
    unused = pl.DataFrame({"day": [date(2024, 3, 1)], "site": "7", "rain": None})
    assert estimate_rain(pl.concat([RAIN, unused], how="vertical_relaxed")) == pytest.approx(
        estimate_rain(RAIN)
    )


def test_uncovered_horizon_is_refused():
    fit, rows = fit_daily(RAIN), pl.DataFrame({"site": [7]})
    window = {"start": date(2024, 3, 1), "stop": date(2024, 3, 31)}
    future = RAIN.with_columns(pl.col("day") + timedelta(days=60))
    assert predict_model(fit, rows, **window, time_covariates=future)[
        "estimate"
    ].item() == pytest.approx(31)
    for table, end in ((None, "03-01"), (future[:30], "03-31"), (future[:1], "03-02")):
        with pytest.raises(cy.DataError, match=f"the last row holds until 2024-{end}"):
            predict_model(fit, rows, **window, time_covariates=table)
    with pytest.raises(cy.DataError, match="not covered"):
        fit.rate(rows, date(2024, 3, 1))


def test_ambiguous_terms_are_refused():
    with pytest.raises(cy.ArgumentError, match="exposure column 'size'"):
        fit_daily(RAIN, pl.col("rain") * pl.col("size"))
    with pytest.raises(cy.DataError, match="'size' is a column of both"):
        fit_daily(RAIN.rename({"rain": "size"}), "size")
    with pytest.raises(cy.ArgumentError, match="fit has no time covariates"):
        fit_daily(RAIN, ()).predict(
            start=date(2024, 3, 1), stop=date(2024, 3, 2), time_covariates=RAIN
        )
