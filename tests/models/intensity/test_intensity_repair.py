"""Kijima's imperfect repair, against reference values and direct simulation."""

import json
from datetime import date, datetime, timedelta
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from scipy import integrate, optimize, special, stats

import polars_cyclic as cy
from studies.repair_levels import draw_failures
from tests.models.intensity.helpers import (
    assert_close,
    collect_estimates,
    create_history,
)
from tests.saved.helpers import save_and_load

CASES = [
    f"kijima{file}_type{kind}{terms}"
    for file in "12"
    for kind in "12"
    for terms in ("", "_covariates")
]


@pytest.mark.parametrize("case", CASES)
def test_fit_matches_reference(reference, case):
    document = json.loads((reference / "extensions" / "fits.json").read_text())
    expected = document["imperfect_repair"][case]
    history = pl.read_csv(reference / "extensions" / expected["data"]).cyclic.intervals(
        id="id", event="event"
    )
    for variance, key in (("robust", "robust_std_error"), ("model", "std_error")):
        fit = history.fit_intensity(
            expected["names"][2:-1], repair=f"kijima{expected['kijima_type']}", variance=variance
        )
        table = collect_estimates(fit)
        order = [table["term"].to_list().index(name) for name in expected["names"]]
        np.testing.assert_allclose(table["estimate"][order], expected["estimate"], rtol=1e-6)
        np.testing.assert_allclose(table["std_error"][order], expected[key], rtol=1e-6)
    covariance = fit.covariance(joint=True).drop("term").to_numpy()[np.ix_(order, order)]
    scale = np.outer(expected["std_error"], expected["std_error"])
    np.testing.assert_allclose(covariance / scale, expected["covariance"] / scale, atol=2e-6)
    assert fit.statistics()["log_likelihood"].item() == pytest.approx(
        expected["log_likelihood"], abs=1e-5
    )
    assert fit.statistics()["parameters"].item() == len(order)
    profile = dict(zip(*expected["profile"].values(), strict=True))
    ratios = [2 * (expected["log_likelihood"] - profile[q]) for q in (0, 1)]
    np.testing.assert_allclose(fit.test_repair()["statistic"], ratios, atol=1e-4)
    for q in (0.5, 0.75):  # a profile interval ends where the likelihood ratio is critical
        ratio = 2 * (expected["log_likelihood"] - profile[q])
        if 0.5 < ratio < 12:
            bounds = fit.parameters(level=special.chdtr(1, ratio)).row(-1, named=True)
            assert bounds["conf_low" if q < bounds["estimate"] else "conf_high"] == pytest.approx(
                q, rel=0.03
            )


@pytest.fixture(scope="module")
def fleet():
    exposure = pl.DataFrame({"id": range(60), "start": 0.0, "stop": 4.0, "x": np.arange(60) % 2})
    events = draw_failures(exposure, "kijima1", 0.3, np.random.default_rng(0), amplitude=0.5)
    return events, exposure


@pytest.fixture(scope="module")
def seasonal_fit(fleet):
    return create_history(*fleet).fit_intensity(["x", cy.Cosinor("time", 1.0)], repair="kijima1")


def test_seasonal_likelihood_matches_direct_integration(fleet, seasonal_fit):
    table = collect_estimates(seasonal_fit)
    shape, b, q, effect, cos, sin = table["estimate"]
    assert (
        (table["estimate"] - pl.Series([2.5, 2, 0.3, 0.4, 0.5, 0])).abs() / table["std_error"]
    ).max() < 3

    def compute_rate(time, origin, x):
        season = cos * np.cos(2 * np.pi * time) + sin * np.sin(2 * np.pi * time)
        return b * shape * (time - origin) ** (shape - 1) * np.exp(effect * x + season)

    total, residuals = 0.0, []
    for subject, x in fleet[1].select("id", "x").rows():
        times = [0.0, *fleet[0].filter(id=subject)["time"].sort()]
        for start, stop in pairwise([*times, 4.0]):
            integral = integrate.fixed_quad(compute_rate, start, stop, ((1 - q) * start, x), n=60)[
                0
            ]
            total += np.log(compute_rate(stop, (1 - q) * start, x)) * (stop < 4) - integral
            residuals += [integral] * (stop < 4)
    assert seasonal_fit.statistics()["log_likelihood"].item() == pytest.approx(total, abs=1e-4)
    np.testing.assert_allclose(seasonal_fit.residuals("rescaled")["residual"], residuals, rtol=1e-5)


@pytest.mark.parametrize("kind", ["kijima1", "kijima2"])
def test_forecast_matches_direct_simulation(kind):
    rng = np.random.default_rng(1)
    exposure = pl.DataFrame({"id": range(1500), "start": 0.0, "stop": 3.0, "x": 0})
    events = draw_failures(exposure, kind, 0.5, rng, amplitude=0.5)
    history = create_history(events.filter(pl.col("time") <= 2), exposure, until=2)
    fit = history.fit_intensity(cy.Cosinor("time", 1.0), repair=kind, variance="model")
    outcome = np.histogram(events["time"], [2, 2.5, 3])[0]
    for method in ("forecast", "model"):
        forecast = fit.predict(exposure.head(150), by=[], start=2, every=0.5, method=method)
        np.testing.assert_allclose(forecast["estimate"] * 10, outcome, rtol=0.07)
        assert forecast["cumulative_estimate"][-1] == pytest.approx(forecast["estimate"].sum())
    simulated = np.histogram(fit.simulate(exposure)["time"], 6, (0, 3))[0]
    np.testing.assert_allclose(simulated, np.histogram(events["time"], 6, (0, 3))[0], rtol=0.12)


def test_forecast_continues_from_each_subjects_virtual_age(fleet):
    fit = create_history(*fleet).fit_intensity(repair="kijima1", variance="robust")
    shape, b, q = fit.parameters()["estimate"]
    last = fleet[0].group_by("id").agg(pl.col("time").max()).sort("id")["time"].to_numpy()[:8]
    age, rows = 4 - (1 - q) * last, fleet[1].head(8).with_columns(start=4.0, stop=4.05)
    forecast = fit.predict(rows)
    np.testing.assert_allclose(
        forecast["estimate"], b * ((age + 0.05) ** shape - age**shape), rtol=0.12
    )
    assert forecast.equals(fit.predict(rows.lazy()).collect())
    assert forecast.equals(save_and_load(fit, include_subjects=True).predict(rows))
    loaded = save_and_load(fit)
    assert forecast.equals(loaded.predict(rows, history=create_history(*fleet)))
    assert loaded.predict(rows).equals(fit.predict(rows.drop("id")).insert_column(0, rows["id"]))
    assert_close(loaded.parameters(), fit.parameters())


def test_forecast_error_matches_delta_method_without_repeat_failures(fleet):
    fit = create_history(*fleet).fit_intensity(repair="kijima1", variance="model")
    shape, b, _ = fit.parameters()["estimate"]
    forecast = fit.predict(pl.DataFrame({"row": range(3000)}), by=[], start=0, stop=0.3).row(
        0, named=True
    )
    gradient = np.array([np.log(0.3), 1 / b, 0])
    relative_error = np.sqrt(
        gradient @ fit.covariance(joint=True).drop("term").to_numpy() @ gradient
    )
    assert forecast["estimate"] == pytest.approx(3000 * b * 0.3**shape, rel=0.07)
    assert forecast["std_error"] / forecast["estimate"] == pytest.approx(relative_error, rel=0.2)


@pytest.mark.parametrize("kind", ["kijima1", "kijima2"])
def test_forecast_error_of_known_subjects_includes_the_effect_of_q_on_past_repairs(kind):
    exposure = pl.DataFrame({"id": range(150), "start": 0.0, "stop": 4.0, "x": 0})
    events = draw_failures(exposure, kind, 0.5, np.random.default_rng(0))
    fit = create_history(events, exposure).fit_intensity(repair=kind, variance="model")
    times = events.sort("time").group_by("id").agg("time")["time"].to_list()

    def compute_log_rate(shape, b, q):
        ages = []
        for failures in times:
            age = 0.0
            for gap in np.diff([0, *failures]):
                age = age + q * gap if kind == "kijima1" else q * (age + gap)
            ages.append(age + 4 - failures[-1])
        return np.log(np.sum(b * shape * np.array(ages) ** (shape - 1)))

    gradient = optimize.approx_fprime(
        fit.parameters()["estimate"].to_numpy(), lambda values: compute_log_rate(*values)
    )
    covariance = fit.covariance(joint=True).drop("term").to_numpy()
    forecast = fit.predict(exposure, by=[], start=4, stop=4.1).row(0, named=True)
    assert forecast["std_error"] / forecast["estimate"] == pytest.approx(
        np.sqrt(gradient @ covariance @ gradient), rel=0.15
    )


def test_forecast_with_diverging_rate_is_refused():
    exposure = pl.DataFrame({"id": range(40), "start": 0.0})
    events = pl.DataFrame({"id": np.arange(40).repeat(4)})
    gaps = np.random.default_rng(0).uniform(0.5, 1.5, (40, 4)) * [0.25, 0.08, 0.03, 0.01]
    events = events.with_columns(time=gaps.cumsum(axis=1).ravel())
    exposure = exposure.with_columns(stop=gaps.sum(axis=1))
    fit = create_history(events, exposure).fit_intensity(repair="kijima2", variance="model")
    assert fit.parameters()["estimate"][-1] > 1
    with pytest.raises(cy.CyclicError, match="the rate can diverge"):
        fit.predict(exposure.head(1), start=1, stop=2)


def test_perfect_repair_is_a_boundary_result():
    gaps = np.random.default_rng(0).weibull(3, (20, 10)) * np.linspace(1, 1.3, 10)
    stops = gaps.cumsum(axis=1).ravel()
    rows = pl.DataFrame({"id": np.arange(20).repeat(10), "stop": stops, "event": 1})
    rows = rows.with_columns(start=pl.col("stop").shift().over("id").fill_null(0))
    fit = rows.cyclic.intervals(id="id", event="event").fit_intensity(repair="kijima1")
    q = fit.parameters().row(-1, named=True)
    assert (q["estimate"], q["std_error"], q["conf_low"]) == (0, None, 0)
    assert 0 < q["conf_high"] < 0.05
    assert fit.parameters()["estimate"][0] == pytest.approx(
        stats.weibull_min.fit(gaps.ravel(), floc=0)[0], rel=1e-4
    )
    assert fit.test_repair()["p_value"].to_list() == [1, pytest.approx(0, abs=1e-6)]
    assert fit.predict(start=0, stop=20)["estimate"].item() == pytest.approx(19, abs=1.5)
    assert "Repair factor q: 0 " in repr(fit)


def test_out_of_core_and_grouped_fits_match_in_memory_fit(fleet):
    def fit(events, exposure, **options):
        history = create_history(events, exposure, outside="drop")
        return history.fit_intensity(
            baseline="log_linear", repair="kijima2", variance="robust", **options
        )

    expected = fit(fleet[0], fleet[1].filter(x=1)).parameters()
    assert_close(fit(*fleet, by="x").parameters().filter(x=1).drop("x"), expected)
    with cy.Config(memory=60_000):
        assert_close(fit(fleet[0].lazy(), fleet[1].filter(x=1).lazy()).parameters(), expected, 1e-5)


def test_splitting_rows_before_the_first_failure_keeps_the_fit(fleet):
    events, exposure = fleet[0].filter(pl.col("id") < 10), fleet[1].head(10)
    # Adjacent rows with equal values would be merged, so the weights differ slightly.
    exposure = exposure.with_columns(w=1.0)
    split = pl.concat(
        [exposure.with_columns(stop=0.2, w=1 + 1e-9), exposure.with_columns(start=0.2)]
    )
    whole, parts = (
        create_history(events, rows).fit_intensity(repair="kijima2", weights="w", variance="model")
        for rows in (exposure, split)
    )
    assert_close(parts.parameters(), whole.parameters(), 1e-5)


def test_weights_repeat_subjects(fleet):
    events, exposure = fleet[0].filter(pl.col("id") < 20), fleet[1].head(20)
    copies = (
        pl.concat([t, t.filter(pl.col("id") < 9).with_columns(pl.col("id") + 99)])
        for t in (events, exposure)
    )
    options = {"repair": "kijima2", "variance": "model"}
    weighted = create_history(events, exposure).fit_intensity(
        weights=1 + (pl.col("id") < 9), **options
    )
    assert_close(
        weighted.parameters(), create_history(*copies).fit_intensity(**options).parameters(), 1e-5
    )


@pytest.mark.parametrize(
    ("start", "tolerance"), [(datetime(2020, 1, 1), 1e-5), (date(2020, 1, 1), 0.02)]
)
def test_calendar_times_match_numbers(fleet, start, tolerance):
    time = pl.lit(datetime(2020, 1, 1)) + (pl.col("time") * 1000 * 864e8).cast(pl.Int64).cast(
        pl.Duration("us")
    )
    is_dated = type(start) is date
    events = fleet[0].with_columns(time=time.dt.date() if is_dated else time)
    exposure = fleet[1].with_columns(start=start, stop=start + timedelta(days=4000 - is_dated))
    fit = create_history(events, exposure).fit_intensity(
        origin="start", unit="1000d", repair="kijima2"
    )
    expected = create_history(*fleet).fit_intensity(repair="kijima2")
    np.testing.assert_allclose(
        fit.parameters()["estimate"], expected.parameters()["estimate"], rtol=tolerance
    )
    rows = exposure.head(20).with_columns(
        next=start + timedelta(days=4000), last=start + timedelta(days=4500)
    )
    forecast = fit.predict(rows.with_columns(stop="last"), by=[], start="next")["estimate"].item()
    assert forecast == pytest.approx(
        expected.predict(fleet[1].head(20), by=[], start=4, stop=4.5)["estimate"].item(), rel=0.03
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h, _: h.fit_intensity(repair="kijima3"), "`repair` must be one of"),
        (lambda h, _: h.fit_intensity(repair="kijima1", baseline="constant"), "with `repair`"),
        (lambda h, _: h.fit_intensity(repair="kijima1", variance="jackknife"), "with `repair`"),
        (
            lambda h, _: h.fit_intensity(repair="kijima1", origin=-1),
            "(?s)every failure.*from=-1.0, to=0.0",
        ),
        (
            lambda h, _: h.fit_intensity(cy.PeriodicCS("time", 1.0, "aic"), repair="kijima1"),
            "number of knots",
        ),
        (
            lambda *_: (
                cy.simulate(9, rate={"a": 1.0, "b": 1.0}).history().fit_intensity(repair="kijima1")
            ),
            "single type",
        ),
        (lambda h, _: h.fit_intensity().test_repair(), "repair="),
        (lambda _, fit: fit.rate(at=1.0), "does not support `repair`"),
        (lambda _, fit: fit.goodness_of_fit(), "does not support `repair`"),
        (lambda _, fit: fit.subject_effects(), "does not support `repair`"),
        (lambda h, fit: fit.detect_anomalies(h, every=1.0), "does not support `repair`"),
        (
            lambda _, fit: fit.predict(pl.DataFrame({"x": [0]}), start=4, stop=5, drift=True),
            "drift",
        ),
    ],
)
def test_unsupported_combination_is_refused(fleet, seasonal_fit, call, message):
    with pytest.raises(cy.CyclicError, match=message):
        call(create_history(*fleet), seasonal_fit)
