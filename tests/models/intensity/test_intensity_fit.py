import pickle
import re
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import polars_cyclic as cy
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._models.intensity.cycle_overdispersion import _SLOPE_STEP, _adjust_for_ageing
from tests.models.intensity.helpers import (
    assert_close,
    collect_estimates,
    create_history,
    predict_model,
)

COSINOR = cy.Cosinor("time", 1.0)


def compute_season(phase):
    return np.exp(0.5 * np.cos(2 * np.pi * phase))


@pytest.fixture(scope="module")
def log():
    options = {
        "season": compute_season,
        "shape": 1.6,
        "entry": 0.5,
        "censoring": 0.3,
        "new_at_entry": True,
    }
    return cy.simulate(
        40, rate={"a": 4.0, "b": 2.0}, effects={"g": 0.4, "x": 0.3}, frailty=0.2, **options
    )


def test_jackknife_matches_refits(log):
    rows = log.exposure.with_columns(site=pl.col("id") % 5)

    def fit_subset(keep_mask, **options):
        history = create_history(log.events, rows.filter(keep_mask), outside="drop")
        return collect_estimates(
            history.fit_intensity([COSINOR], shared="x", origin="start", **options)
        )

    table = fit_subset(pl.lit(True), cluster="site", variance="jackknife").filter(
        pl.col("term") != "b"
    )
    refits = [
        fit_subset(pl.col("site") != site).filter(pl.col("term") != "b")["estimate"]
        for site in range(5)
    ]
    np.testing.assert_allclose(table["std_error"], np.std(refits, axis=0) * 2, rtol=1e-6)
    last = table.row(-1, named=True)
    assert last["conf_high"] == pytest.approx(
        last["estimate"] + stats.t.ppf(0.975, 4) * last["std_error"]
    )


@pytest.mark.parametrize(
    ("subjects", "variance"), [(1, "model"), (6, "corrected"), (50, "corrected")]
)
def test_auto_variance_depends_on_cluster_count(subjects, variance):
    fit = cy.simulate(subjects, rate=20.0).history().fit_intensity()
    assert fit.statistics()["variance"].item() == variance


def test_single_system_variance_includes_shocks():
    history = cy.simulate(1, cycles=40, rate=200.0, shock=0.3).history()
    auto, poisson = (
        history.fit_intensity(COSINOR, variance=variance) for variance in ("auto", "model")
    )
    assert auto.statistics()["variance"].item() == "model+shocks"
    errors = [fit.parameters()["std_error"][0] for fit in (auto, poisson)]
    assert (errors[0] / errors[1]) ** 2 == pytest.approx(1 + 200 * 0.09, rel=0.5)


def test_weights_repeat_rows_and_offsets_scale_the_rate(log):
    rows = log.exposure.with_columns(w=1 + pl.col("id") % 2)
    duplicated = [
        pl.concat([t, t.filter(pl.col("id") % 2 == 1).with_columns(pl.col("id") + 99)])
        for t in (log.events, rows)
    ]
    options = {"origin": "start", "variance": "model"}
    weighted = create_history(log.events, rows).fit_intensity(
        ["x", COSINOR], weights="w", **options
    )
    repeated = create_history(*duplicated).fit_intensity(["x", COSINOR], **options)
    assert_close(collect_estimates(weighted), collect_estimates(repeated))
    assert_close(
        weighted.statistics().select("aic", "bic"), repeated.statistics().select("aic", "bic")
    )
    assert_close(weighted.mean_cumulative(20), repeated.mean_cumulative(20))
    with_offset = create_history(*duplicated).fit_intensity(
        ["x", COSINOR], offset=pl.col("x") * 2, **options
    )
    assert_close(predict_model(with_offset, rows, by=[]), predict_model(repeated, rows, by=[]))


@pytest.mark.parametrize("variance", ["robust", "jackknife"])
def test_out_of_core_fit_matches_in_memory_fit(log, variance):
    def compute_results():
        terms = ["x", cy.PeriodicCS("time", 1.0, 3, by="g")]
        fit = create_history(log.events.lazy(), log.exposure.lazy()).fit_intensity(
            terms, origin="start", variance=variance
        )
        return [
            collect_estimates(fit),
            predict_model(fit, log.exposure, by="g", start=4, stop=5),
            fit.cycles(),
            fit.residuals(),
            fit.residuals("rescaled"),
            fit.mean_cumulative(20),
            fit.test_seasonality(method="lrt"),
            fit.goodness_of_fit(9),
            log.history().trend_test(),
        ]

    in_memory = compute_results()
    with cy.Config(memory=20_000):
        for spilled, expected in zip(compute_results(), in_memory, strict=True):
            assert_close(spilled, expected, 1e-9)


def test_failures_on_the_day_of_installation_do_not_bias_the_shape():
    options = {"cycle": "1mo", "start": date(2020, 1, 1), "entry": 1.0, "new_at_entry": True}
    log = cy.simulate(4000, rate=1.0, shape=0.4, seed=1, **options)
    assert log.events.join(log.exposure, "id").filter(time=pl.col("start")).height > 1000
    fit = log.history().fit_intensity(origin="start")
    shape = fit.parameters().row(0, named=True)
    assert abs(shape["estimate"] - 0.4) < 3 * shape["std_error"] < 0.02
    assert fit.goodness_of_fit(39)["p_value"].item() > 0.05
    yearly = log.history().fit_intensity(origin="start", unit="1y").parameters("crow_amsaa")
    assert yearly["estimate"][0] * 365.2425 == pytest.approx(
        fit.parameters("crow_amsaa")["estimate"][0]
    )


@pytest.mark.parametrize("dtype", [pl.Datetime("ms"), pl.Datetime("ns", "UTC"), pl.Duration("us")])
def test_temporal_dtypes_match_numbers(log, dtype):
    per_day = {"ms": 864e5, "us": 864e8, "ns": 864e11}[dtype.time_unit]

    def convert_times(frame):
        ticks = (pl.col("^(time|start|stop)$") * per_day).round().cast(pl.Int64)
        return frame.with_columns(ticks.cast(dtype))

    fit = create_history(convert_times(log.events), convert_times(log.exposure)).fit_intensity(
        cy.Cosinor("time", "1d"), origin="start"
    )
    expected = log.history().fit_intensity(COSINOR, origin="start")
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(
            collect_estimates(fit)[column], collect_estimates(expected)[column], atol=1e-5
        )
    assert fit.statistics()["aic"].item() == pytest.approx(
        expected.statistics()["aic"].item(), abs=1e-3
    )


def test_weather_common_to_all_subjects_is_estimated():
    weather = pl.DataFrame({"start": np.arange(200.0), "cold": np.arange(200) % 3 == 0})
    rows = pl.DataFrame({"id": range(5)}).join(
        weather.with_columns(stop=pl.col("start") + 1), how="cross"
    )
    rows = rows.with_columns(n=np.random.default_rng(0).poisson(1 + rows["cold"].to_numpy()))
    fit = rows.cyclic.counts(id="id", count="n").fit_intensity("cold", baseline="constant")
    warm, cold = rows.group_by("cold").agg(pl.col("n").mean()).sort("cold")["n"]
    assert fit.coefficients()["ratio"].item() == pytest.approx(cold / warm)


def test_types_and_levels_without_events_are_null(log):
    rows = log.exposure.with_columns(site=pl.Series(["n", "s", "w", "s"] * 10))
    events = log.events.filter((pl.col("type") == "a") | (pl.col("id") % 4 != 2))
    fit = create_history(events.cast({"type": pl.Enum(["a", "never", "b"])}), rows).fit_intensity(
        ["site", COSINOR], origin="start"
    )
    table = collect_estimates(fit)
    not_estimable = table.filter(pl.col("estimate").is_null(), pl.col("type") != "never")
    assert not_estimable.select("type", "term").rows() == [("b", "site[w]")]
    assert table.filter(type="never")["estimate"].is_null().all()
    single_type = create_history(events.filter(type="a"), rows).fit_intensity(
        ["site", COSINOR], origin="start"
    )
    assert_close(table.filter(type="a"), collect_estimates(single_type))
    forecast = predict_model(fit, rows, by=[]).filter(type="never")
    assert forecast.select("estimate", "conf_high").row(0) == (0, pytest.approx(-np.log(0.025)))
    assert fit.goodness_of_fit(5)["type"].to_list() == ["a", "b"]
    assert fit.residuals().group_by("type").sum()["residual"].abs().max() < 1e-7
    assert "cannot be estimated" in repr(fit)


def test_simulated_log_recovers_parameters(log):
    fit = log.history().fit_intensity(["x", COSINOR], origin="start")
    rows = pl.concat([log.exposure] * 50).with_columns(id=pl.int_range(pl.len()))
    events = fit.simulate(rows, seed=3)
    assert events.equals(fit.simulate(rows.lazy(), seed=3))
    refit = collect_estimates(
        create_history(events, rows).fit_intensity(["x", COSINOR], origin="start")
    )
    assert (
        (refit["estimate"] - collect_estimates(fit)["estimate"]).abs() / refit["std_error"]
    ).max() < 3.5


def test_goodness_of_fit_rejects_omitted_season():
    history = cy.simulate(10, cycles=1, rate=60.0, season=compute_season).history()
    seasonal, flat = history.fit_intensity(COSINOR), history.fit_intensity()
    assert seasonal.goodness_of_fit(39)["p_value"].item() > 0.05
    assert flat.goodness_of_fit(39)["p_value"].item() == 1 / 40
    assert stats.kstest(seasonal.residuals("rescaled")["residual"], "expon").pvalue > 0.01


def test_mean_cumulative_events_by_age():
    log = cy.simulate(30, rate=5.0, shape=2.0)
    fit = log.history().fit_intensity()
    table, (shape, level) = fit.mean_cumulative(50), fit.parameters()["estimate"]
    np.testing.assert_allclose(table["at_risk"], 30)
    np.testing.assert_allclose(table["expected"], level * table["age"] ** shape)
    observed = np.sort(log.events["time"]).searchsorted(table["age"], "right") / 30
    np.testing.assert_allclose(table["observed"], observed)


def test_predictions_sum_to_cycles_and_events(log):
    fit = log.history().fit_intensity(["x", COSINOR], origin="start")
    by_cycle = predict_model(fit, log.exposure, by=[], every=1.0).sort("type", "period")
    np.testing.assert_allclose(by_cycle["estimate"], fit.cycles()["expected"], rtol=1e-8)
    by_row = (
        predict_model(fit, log.exposure.lazy())
        .group_by("type")
        .agg(pl.col("estimate").sum())
        .sort("type")
    )
    np.testing.assert_allclose(
        by_row.collect()["estimate"], log.events["type"].value_counts().sort("type")["count"]
    )
    rates = fit.rate(log.exposure.head(2).with_columns(start=0.0).lazy(), [1.0, 2.0]).collect()
    assert rates.select("id", "time", "type").rows() == [
        (i, t, k) for i in (0, 1) for t in (1, 2) for k in "ab"
    ]


def test_loaded_and_pickled_fits_match_original(log, tmp_path):
    fit = log.history().fit_intensity(
        ["x", cy.PeriodicCS("time", 1.0, "aic")], origin="start", variance="robust"
    )
    fit.save(tmp_path / "fit.json")
    for copy in (cy.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        for result in (
            collect_estimates,
            lambda f: predict_model(f, log.exposure, by="g", start=4, stop=6, drift=True),
            lambda f: f.rate(log.exposure, 4.5),
            lambda f: f.test_seasonality(method="lrt"),
            lambda f: f.test_ageing(),
            lambda f: f.peaks(),
            lambda f: f.cycles(),
        ):
            assert_close(result(copy), result(fit), 1e-12)


NOON = datetime(2024, 1, 1, 12)
SYSTEM = pl.DataFrame({"at": [NOON, NOON + timedelta(hours=5)]}).cyclic.events(
    time="at", start=NOON, stop=NOON + timedelta(days=1)
)
VISITS = pl.DataFrame({"start": [0.0, 1.0], "stop": [1.0, 3.0], "n": [2, 3]})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda h: h.fit_intensity(origin=1.0), cy.DataError, "negative ages"),
        (lambda h: h.fit_intensity().predict(start=-1, stop=1), cy.DataError, "negative ages"),
        (lambda h: h.fit_intensity(["x", (pl.col("x") * 2).alias("y")]), cy.FitError, "collinear"),
        (lambda h: h.fit_intensity().parameters("log_linear"), cy.ArgumentError, "`form`"),
        (lambda h: h.fit_intensity(offset=pl.col("x") + 900), cy.FitError, "on the log scale"),
        (
            lambda h: predict_model(h.fit_intensity(baseline="log_linear"), start=0, stop=1e6),
            cy.DataError,
            "overflows",
        ),
        (lambda _: SYSTEM.fit_intensity(), cy.ArgumentError, "needs `origin`"),
        (lambda _: SYSTEM.fit_intensity(origin=NOON), cy.DataError, "age 0"),
        (
            lambda _: VISITS.cyclic.events(
                time="start", start=0, stop=2, closed="both"
            ).fit_intensity(),
            cy.DataError,
            "age 0",
        ),
        (
            lambda _: VISITS.cyclic.counts(count="n").fit_intensity().goodness_of_fit(),
            cy.DataError,
            "needs event times",
        ),
        (
            lambda _: VISITS.cyclic.counts(count="n").fit_intensity().residuals("rescaled"),
            cy.DataError,
            "needs event times",
        ),
        (
            lambda _: VISITS.head(1).cyclic.counts(count="n").fit_intensity(),
            cy.FitError,
            "collinear",
        ),
    ],
)
def test_invalid_call_is_refused(log, call, error, message):
    with pytest.raises(error, match=message):
        call(log.history())


@given(
    subjects=st.integers(1, 5),
    rate=st.sampled_from([0.1, 0.5, 3.0]),
    baseline=st.sampled_from(["constant", "power_law", "log_linear"]),
    terms=st.sampled_from([(), ("x",), ("x", COSINOR), (cy.Steps("time", 1.0, 3),)]),
    seed=st.integers(0, 999),
)
def test_tiny_log_is_fitted_or_diagnosed(subjects, rate, baseline, terms, seed):
    log = cy.simulate(subjects, rate=rate, effects={"x": 0.5}, entry=0.5, censoring=0.5, seed=seed)
    try:
        fit = log.history().fit_intensity(terms, baseline=baseline)
    except (cy.FitError, cy.DataError) as error:
        message = str(error)
    else:
        tables = [collect_estimates(fit), predict_model(fit, log.exposure), fit.goodness_of_fit(5)]
        assert tables[1]["estimate"].sum() == pytest.approx(log.events.height)
        for table in tables:
            assert not np.isnan(table.select(pl.col(pl.Float64)).fill_null(0).to_numpy()).any()
        return
    if log.events.is_empty():
        assert "no events" in message
    elif subjects == 1 and "x" in terms:
        assert "x is constant" in message
    elif "falls faster with age" in message:
        assert baseline == "power_law"
    else:
        assert log.events.height <= 2 + 2 * len(terms)
        assert re.search("is infinite|did not converge|collinear", message)


def test_model_forecast_of_ageing_fleet_covers_cycle_shocks():
    is_covered = []
    for seed in range(100):
        log = cy.simulate(300, cycles=4, rate=4.0, shape=1.3, shock=0.15, seed=seed)
        fit = create_history(log.events, log.exposure, until=3, outside="drop").fit_intensity(
            COSINOR
        )
        total = predict_model(fit, log.exposure, by=[], start=3).row(0, named=True)
        is_covered.append(total["pred_low"] <= (log.events["time"] > 3).sum() <= total["pred_high"])
    assert 0.91 <= np.mean(is_covered) <= 0.99


def test_inspection_count_is_assigned_to_the_cycle_of_its_midpoint():
    edges = [0, 0.3, 0.6, 1.1, 1.5, 1.8, 2.4, 2.7, 3.0]
    visits = pl.DataFrame({"start": edges[:-1], "stop": edges[1:]}, strict=False)
    history = visits.with_columns(n=pl.Series([9, 4, 12, 8, 5, 20, 3, 7])).cyclic.counts(count="n")
    fit = history.fit_intensity(cy.Cosinor("stop", 1.0), baseline="constant")
    assert fit.cycles()["observed"].to_list() == [25, 13, 30]


def test_ageing_adjustment_gives_the_prediction_variance_of_a_linear_trend():
    u, expected = np.arange(5.0), np.full(5, 100.0)
    observed = expected + np.array([10, -20, 0, 20, -10])  # orthogonal to 1 and u
    sum_of_squares = np.sum((observed / expected - 1) ** 2)
    unadjusted = CycleOverdispersion(
        cycle_length=1.0,
        cycle_starts=u,
        observed=observed,
        expected=expected,
        scales=np.array([[2, sum_of_squares / 4, 0.01, 4]]),
        frailty=0.0,
    )
    perturbed = expected * np.exp(np.outer([0, _SLOPE_STEP, -_SLOPE_STEP], u))
    _, variance, _, df = _adjust_for_ageing(unadjusted, observed, perturbed).scales[0]
    # Least squares on five points, predicted at u = 5. The forecast applies the factor 1 + 1/5.
    factor = 1 + 1 / 5 + (5 - 2) ** 2 / 10
    assert variance * (1 + 1 / 5) == pytest.approx(sum_of_squares / 3 * factor, rel=1e-3)
    assert df == pytest.approx(3, rel=1e-3)
