"""Terms of time give the results of rows that are split at every step."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._models.rate import cluster_influence, influence

SITES = ["a", "b", "c"]
FIRST_DAY = date(2021, 1, 4)


def make_numeric_data(seed=0, subject_count=24):
    """Return events, exposure with gaps, and a table with its own change points at each site."""
    rng = np.random.default_rng(seed)
    edges = np.sort(rng.permuted(np.tile(np.arange(49), (subject_count, 1)), axis=1)[:, :4]) / 4
    ids = np.arange(subject_count).repeat(2)
    exposure = pl.DataFrame(
        {
            "id": ids,
            "start": edges[:, ::2].ravel(),
            "stop": edges[:, 1::2].ravel(),
            "site": np.array(SITES)[ids % 3],
            "x": rng.normal(size=len(ids)),
            "w": rng.choice([0.5, 1, 2], len(ids)),
            "o": rng.choice([0, 0.3], len(ids)),
        }
    )
    rows = rng.choice(len(ids), 400)
    start, stop = exposure["start"].to_numpy()[rows], exposure["stop"].to_numpy()[rows]
    time = start + np.ceil(rng.random(400) * (stop - start) * 4) / 4
    events = pl.DataFrame({"id": ids[rows], "time": time, "type": rng.choice(["p", "q"], 400)})
    times = [np.append(0, np.sort(rng.choice(np.arange(1, 80), 35, False)) / 4) for _ in SITES]
    table = pl.DataFrame(
        {
            "site": np.repeat(SITES, 36),
            "since": np.concatenate(times),
            "heat": rng.normal(20, 5, 108),
            "sky": rng.choice(["clear", "rain", "snow"], 108),
        }
    )
    return events, exposure, table


def split_rows(rows, table):
    """Split rows into steps of 0.25, with the table's values and the step of a cycle of 2."""
    steps = rows.with_columns(step=pl.int_ranges(pl.col("start") * 4, pl.col("stop") * 4)).explode(
        "step"
    )
    return (
        steps.with_columns(
            start=pl.col("step") / 4,
            stop=(pl.col("step") + 1) / 4,
            part=pl.col("step") % 8 >= 4,
        )
        .sort("start")
        .join_asof(
            table.sort("since"),
            left_on="start",
            right_on="since",
            by="site",
            check_sortedness=False,
        )
    )


def fit_both(data, **options):
    events, exposure, table = data
    options = {"cycle": 3.0, "weights": "w", "offset": "o", "variance": "robust"} | options
    columns = {"id": "id", "time": "time", "type": "type"}
    history = cy.Cyclic(events).events(**columns, exposure=exposure)
    history = history.with_time_covariates(table, time="since", on="site", max_gap=100)
    fit = history.fit_rate(["heat", "x", cy.Steps("time", 2, 2)], shared="sky", **options)
    split_history = cy.Cyclic(events).events(**columns, exposure=split_rows(exposure, table))
    options.setdefault("risk_sets", "pooled" if options["cycle"] else "calendar")
    return fit, split_history.fit_rate(["heat", "x", "part"], shared="sky", **options)


def assert_same_numbers(table, expected, rtol=1e-7):
    numbers = pl.selectors.float()
    assert_allclose(table.select(numbers), expected.select(numbers), rtol=rtol, atol=1e-8)


WINDOWS = pl.DataFrame(
    {
        "site": ["a", "b", "c", "a"],
        "start": [1.0, 3.25, 10.5, 5.0],
        "stop": [19.0, 3.5, 17.75, 11.0],
        "x": [0.0, 1.0, -1.0, 0.5],
        "o": 0.1,
        "row": range(4),
    }
)
MODEL_COLUMNS = "estimate", "std_error"


def predict_model(fit, rows=None, **options):
    return fit.predict(rows, method="model", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ties": "efron"},
        {"variance": "jackknife"},
        {"variance": "model", "resolution": 0.5},
        {"cluster": pl.col("id") % 7},
    ],
    ids=lambda options: "-".join(options),
)
def test_time_terms_match_split_rows(options, monkeypatch):
    monkeypatch.setattr(cluster_influence, "MAX_DENSE_CELLS", 100)
    data = make_numeric_data()
    fit, expected = fit_both(data, **options)
    # The baseline's jackknife is linearised about the columns' centre, which differs.
    rtol = 2e-3 if options.get("variance") == "jackknife" else 1e-6
    for get_table in (
        lambda f: f.coefficients(),
        lambda f: f.statistics().select("log_likelihood", "aic"),
        lambda f: f.baseline(),
        lambda f: f.baseline_covariance([1.0, 2.5]),
        lambda f: f.cycles(),
        lambda f: f.observed(6),
        lambda f: f.residuals(),
        lambda f: f.residuals("dfbeta"),
        lambda f: f.test_periodicity(),
        lambda f: f.test_constant("heat", "x"),
    ):
        assert_same_numbers(get_table(fit), get_table(expected), rtol)
    forecast = predict_model(fit, WINDOWS, by="row").select(MODEL_COLUMNS)
    split = predict_model(expected, split_rows(WINDOWS, data[2]), by="row").select(MODEL_COLUMNS)
    assert_same_numbers(forecast, split, rtol)


@pytest.mark.parametrize("cycle", [None, 3.0])
def test_time_covariates_in_calendar_risk_sets_match_split_rows(cycle):
    events, exposure, table = make_numeric_data(1)
    history = cy.Cyclic(events).events(id="id", time="time", exposure=exposure)
    history = history.with_time_covariates(table, time="since", on="site", max_gap=100)
    split = cy.Cyclic(events).events(id="id", time="time", exposure=split_rows(exposure, table))
    options = {"cycle": cycle, "risk_sets": "auto" if cycle is None else "calendar"}
    options["variance"] = "robust"
    fit, expected = (
        h.fit_rate(["x", cy.RCS("heat", [15, 20, 25])], **options) for h in (history, split)
    )
    assert_same_numbers(fit.coefficients(), expected.coefficients())
    assert_same_numbers(fit.baseline(), expected.baseline())


def test_automatic_variance_of_time_terms_matches_split_rows():
    # The leverage correction is approximate, and depends slightly on how columns are centred.
    fit, expected = fit_both(make_numeric_data(), variance="auto")
    for get_table in (lambda f: f.coefficients(), lambda f: f.baseline(), lambda f: f.curve()):
        errors, expected_errors = (get_table(f)["std_error"] for f in (fit, expected))
        assert_allclose(errors, expected_errors, rtol=0.01)


def test_time_terms_out_of_core_match_in_memory():
    data = make_numeric_data(2)
    expected, _ = fit_both(data)
    with cy.Config(memory=20_000):
        fit, _ = fit_both(data)
        assert_same_numbers(fit.coefficients(), expected.coefficients(), 1e-9)
        assert_same_numbers(fit.baseline(), expected.baseline(), 1e-9)


def test_interpolated_jump_variances_are_near_the_exact_ones(monkeypatch):
    history = cy.simulate(100, rate=5.0, frailty=0.3, entry=0.3).history()
    options = {"covariates": cy.Steps("time", 0.7, 2), "cycle": 1, "variance": "robust"}
    exact = history.fit_rate(**options).baseline()
    monkeypatch.setattr(influence, "MAX_EXACT_CELLS", 0)
    errors = history.fit_rate(**options).baseline()["std_error"]
    assert exact.height > 3 * influence.MIN_EXACT_VALUES
    assert 0 < (errors / exact["std_error"] - 1).abs().max() < 0.03


def test_loaded_model_predicts_with_a_given_table(tmp_path):
    data = make_numeric_data(3)
    fit, _ = fit_both(data)
    fit.save(tmp_path / "fit.json")
    loaded, warmer = cy.load(tmp_path / "fit.json"), data[2].with_columns(pl.col("heat") + 1)
    with pytest.raises(cy.DataError, match="does not hold their table"):
        predict_model(loaded, WINDOWS)
    slopes = fit.coefficients().filter(term="heat")["estimate"]
    expected = predict_model(fit, WINDOWS)["estimate"] * np.tile(np.exp(slopes), WINDOWS.height)
    for model in (fit, loaded):
        forecast = predict_model(model, WINDOWS, time_covariates=warmer)
        assert_allclose(forecast["estimate"], expected, rtol=1e-9)


def test_default_forecast_follows_the_time_covariates():
    data = make_numeric_data(3)
    fit, _ = fit_both(data)
    rain, snow = (data[2].with_columns(sky=pl.lit(sky)) for sky in ("rain", "snow"))
    wet, cold = (fit.predict(WINDOWS, time_covariates=table)["estimate"] for table in (rain, snow))
    rain_ratio, snow_ratio = fit.coefficients().filter(pl.col("type").is_null())["ratio"]
    assert_allclose(cold / wet, snow_ratio / rain_ratio, rtol=1e-9)


def test_base_rate_profile_integrates_the_multiplier():
    data = make_numeric_data(4)
    fit, expected = fit_both(data)
    base_rate = fit._model.build_base_rate(0, fit._model.time_covariates)
    profiles = base_rate.integrate_profiles(np.arange(3), np.array([1.0, 2.5, 2.5, 9.25]))
    rows = pl.DataFrame({"start": [1.0, 2.5], "stop": [2.5, 9.25]})
    steps = split_rows(
        rows.with_row_index().join(pl.DataFrame({"site": SITES}), how="cross"), data[2]
    )
    beta = dict(
        expected.coefficients()
        .filter(pl.col("type").ne_missing("q"))
        .select("term", "estimate")
        .rows()
    )
    linear = pl.col("heat") * beta["heat"]
    for name in ("sky", "part"):
        linear += pl.format(f"{name}[{{}}]", name).replace_strict(beta, default=0.0)
    sums = steps.group_by("site", "index").agg(linear.exp().sum()).sort("site", "index")["heat"]
    assert not profiles[:, 1].any()
    assert_allclose(profiles[:, ::2].ravel() / profiles[0, 0], sums / sums[0], rtol=1e-7)


def make_daily_history(count_events, day_count=3 * 364):
    days = pl.date_range(FIRST_DAY, FIRST_DAY + timedelta(day_count - 1), eager=True)
    events = pl.DataFrame({"day": days, "n": [count_events(day) for day in days]})
    return cy.Cyclic(events).events(time="day", count="n", start=days[0], stop=days[-1])


def test_holidays_and_weekdays_are_recovered_under_a_yearly_cycle():
    easter = [date(2021, 4, 4), date(2022, 4, 17), date(2023, 4, 9), date(2024, 3, 31)]
    names = dict.fromkeys(easter, "Easter") | {date(y, 7, 4): "July" for y in range(2021, 2025)}
    names |= {day + timedelta(1): "Closed" for day in easter}

    def count_events(day):
        factor = {"Easter": 3, "July": 2, "Closed": 0, None: 1}[names.get(day)]
        return (10 + day.month) * (2 if day.weekday() >= 5 else 1) * factor

    terms = [cy.Steps("day", "1w", 7, name="on"), cy.Holidays("day", names, name="is")]
    fit = make_daily_history(count_events).fit_rate(terms, cycle="1y")
    ratios = dict(fit.coefficients().select("term", "ratio").rows())
    weekdays = dict.fromkeys(["on_Tue", "on_Wed", "on_Thu", "on_Fri"], 1) | {
        "on_Sat": 2,
        "on_Sun": 2,
    }
    assert ratios == pytest.approx(weekdays | {"is_Closed": None, "is_Easter": 3, "is_July": None})
    assert "the baseline includes it" in repr(fit)
    forecast = predict_model(fit, start=date(2024, 3, 1), stop=date(2024, 12, 31), every="1d")
    assert_allclose(forecast["estimate"], list(map(count_events, forecast["period"])), rtol=1e-7)


def test_first_step_without_events_has_rate_zero():
    history = make_daily_history(lambda day: day.weekday(), 28)
    fit = history.fit_rate(cy.Steps("day", "1w", 7, name="on"), cycle="1d")
    table = fit.coefficients()
    assert table["term"].to_list() == ["on_Mon", "on_Wed", "on_Thu", "on_Fri", "on_Sat", "on_Sun"]
    assert table["ratio"].to_list() == pytest.approx([None, 2, 3, 4, 5, 6])
    forecast = predict_model(fit, start=date(2021, 2, 1), stop=date(2021, 2, 7), every="1d")
    assert_allclose(forecast["estimate"], range(7), atol=1e-9)


def test_step_without_exposure_is_refused_in_predictions():
    mondays = [FIRST_DAY + timedelta(7 * week) for week in range(4)]
    exposure = pl.DataFrame({"start": mondays}).with_columns(stop=pl.col("start") + timedelta(4))
    events = pl.DataFrame({"day": [day + timedelta(k) for day in mondays for k in range(5)]})
    history = cy.Cyclic(events).events(time="day", exposure=exposure)
    fit = history.fit_rate(cy.Steps("day", "1w", 7, name="on"), cycle="1d")
    week = predict_model(fit, start=date(2021, 2, 1), stop=date(2021, 2, 5))
    assert week["estimate"].item() == pytest.approx(5)
    with pytest.raises(cy.DataError, match=r"nobody was ever at risk in on_Sat.*2021-02-06"):
        predict_model(fit, start=date(2021, 2, 1), stop=date(2021, 2, 7))


def test_smooth_bases_by_group_on_datetimes_match_hourly_rows():
    rng, start, hour = np.random.default_rng(0), datetime(2024, 1, 1), timedelta(hours=1)
    hours = pl.DataFrame({"start": pl.datetime_range(start, start + 503 * hour, "1h", eager=True)})
    subjects = pl.DataFrame({"id": range(4), "site": ["a", "b"] * 2})
    times = [start + hour * float(offset) for offset in rng.random(600) * 504]
    events = pl.DataFrame({"id": rng.integers(0, 4, 600), "time": times})
    rows = subjects.join(hours, how="cross").with_columns(
        stop=pl.col("start") + hour, centre=pl.col("start") + hour / 2
    )
    whole = cy.Cyclic(events).events(
        id="id", time="time", exposure=subjects, start=start, stop=start + 504 * hour
    )
    split = cy.Cyclic(events).events(id="id", time="time", exposure=rows)
    options = {"cycle": "1d", "risk_sets": "pooled", "variance": "model"}
    fit, expected = (
        history.fit_rate(cy.Cosinor(column, "1w", 2, by="site", name="week"), **options)
        for history, column in ((whole, "time"), (split, "centre"))
    )
    assert_frame_equal(fit.coefficients(), expected.coefficients(), rel_tol=1e-7)
    totals = predict_model(fit, subjects, by="site", start=start, stop=start + 30 * hour)
    split_totals = predict_model(
        expected, rows.filter(pl.col("start") < start + 30 * hour), by="site"
    )
    assert_same_numbers(totals.select(MODEL_COLUMNS), split_totals.select(MODEL_COLUMNS))


def test_trend_basis_recovers_a_log_linear_trend():
    time = np.log1p(np.arange(0.5, 4_000) / 4_000 * np.expm1(0.1 * 10)) / 0.1
    history = cy.Cyclic(pl.DataFrame({"t": time.round(2).clip(0.01)})).events(time="t", stop=10)
    fit = history.fit_rate(cy.RCS("t", knots=[1, 5, 9]), cycle=1)
    growth = predict_model(fit, start=10, stop=12, every=1)["estimate"].pct_change()[1]
    assert growth == pytest.approx(np.expm1(0.1), rel=0.03)


def test_uncovered_times_are_refused():
    events, exposure, table = make_numeric_data()
    history = cy.Cyclic(events).events(id="id", time="time", exposure=exposure)
    options = {"time": "since", "on": "site", "max_gap": 4}
    gapped = table.filter(~pl.col("since").is_between(3, 9))
    with pytest.raises(cy.DataError, match="gap between the rows"):
        history.with_time_covariates(gapped, **options).fit_rate("heat", cycle=3)
    fit = history.with_time_covariates(table, **options).fit_rate("heat", cycle=3)
    with pytest.raises(cy.DataError, match="the last row holds until"):
        fit.predict(WINDOWS, start=20, stop=40)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"cycle": "1w"}, "the baseline already includes it: drop the term"),
        ({"cycle": "1y", "risk_sets": "calendar"}, 'use risk_sets="pooled"'),
        ({"cycle": None}, "a baseline in calendar time already includes it"),
    ],
)
def test_term_that_cancels_gets_the_hint_for_its_risk_sets(options, hint):
    history = make_daily_history(lambda day: 1 + day.weekday())
    with pytest.raises(cy.FitError, match="cancels out of the risk sets") as error:
        history.fit_rate(cy.Steps("day", "1w", 7), **options)
    assert hint in str(error.value)
    assert ("pooled" in str(error.value)) == ("pooled" in hint)


def test_unsupported_terms_of_time_are_refused():
    history = make_daily_history(lambda day: 1, 28)
    with pytest.raises(cy.FitError, match="has no value between events"):
        history.fit_rate(pl.col("day").dt.weekday(), cycle="1w")
    with pytest.raises(cy.ArgumentError, match="which fit_rate does not select"):
        history.fit_rate(cy.RCS("day", knots="aic"), cycle="1w")
    with pytest.raises(cy.LimitError, match="steps times columns"):
        cy.simulate(5).history().fit_rate(cy.Cosinor("time", 1e-6), cycle=1)


def test_events_on_decimal_step_edges_belong_to_the_step_that_ends_there():
    tenths = np.arange(1, 211)
    events = pl.DataFrame({"time": tenths / 10, "n": (tenths - 1) % 7 + 1})
    history = cy.Cyclic(events).events(time="time", count="n", start=0.0, stop=21.0)
    fit = history.fit_rate(cy.Steps("time", 0.7, 7), cycle=1.0)
    assert_allclose(fit.coefficients()["ratio"], range(2, 8), rtol=1e-6)
