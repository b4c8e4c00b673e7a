"""Steps and levels without events or exposure, and unobserved phases."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy
from tests.models.intensity.helpers import predict_model
from tests.saved.helpers import save_and_load

MONDAY = datetime(2024, 1, 1)
DAY_COUNT = 20
HOURLY_COUNTS = dict.fromkeys(range(9, 17), 2) | {12: 3}


def get_time(day, hour):
    return MONDAY + timedelta(days=day, hours=hour)


def create_shop_history(*, opening_hours_only):
    times = [
        get_time(day, hour + (index + 0.5) / count)
        for day in range(DAY_COUNT)
        for hour, count in HOURLY_COUNTS.items()
        for index in range(count)
    ]
    windows = [(get_time(0, 0), get_time(DAY_COUNT, 0))]
    if opening_hours_only:
        windows = [(get_time(day, 9), get_time(day, 17)) for day in range(DAY_COUNT)]
    exposure = pl.DataFrame(windows, ["start", "stop"], orient="row")
    return pl.DataFrame({"time": times}).cyclic.events(time="time", exposure=exposure)


def predict_total(fit, start, stop):
    return predict_model(fit, start=start, stop=stop)["estimate"].item()


@pytest.mark.parametrize("baseline", ["constant", "log_linear"])
def test_steps_without_events_have_zero_rate(baseline):
    history = create_shop_history(opening_hours_only=False)
    fit = history.fit_intensity(
        cy.Steps("time", "1d", 24), baseline=baseline, origin=get_time(0, 0), unit="1h"
    )
    expected = np.array([HOURLY_COUNTS.get(hour, 0) for hour in range(24)])
    for model in (fit, save_and_load(fit)):
        rates = model.rate(at=[get_time(10, hour + 0.5) for hour in range(24)])["estimate"]
        np.testing.assert_allclose(rates, expected, rtol=1e-4)
        curve = model.curve(at=[timedelta(hours=hour + 0.5) for hour in range(24)])["estimate"]
        np.testing.assert_allclose(curve, expected / 2 / 1.5 ** (1 / 8), rtol=1e-4)
        assert predict_total(model, get_time(21, 17), get_time(22, 9)) == 0
        assert predict_total(model, get_time(21, 0), get_time(22, 0)) == pytest.approx(17, rel=1e-3)
    assert fit.statistics()["parameters"].item() == 8 + (baseline != "constant")
    hours = fit.simulate(start=get_time(20, 0), stop=get_time(40, 0))["time"].dt.hour()
    assert set(hours) == set(HOURLY_COUNTS)
    assert fit.peaks().filter(quantity="peak")["when"].item().startswith("12:")


@pytest.mark.parametrize("method", ["wald", "score", "lrt"])
def test_seasonality_counts_steps_without_events(method):
    times = pl.DataFrame({"time": np.add.outer(np.arange(30), [0.3, 0.6, 0.9]).ravel()})
    history = times.cyclic.events(time="time", stop=30)
    fit = history.fit_intensity(cy.Steps("time", 1.0, 4), baseline="constant", variance="model")
    test = save_and_load(fit).test_seasonality(method=method).row(0, named=True)
    assert (test["statistic"], test["df"]) == (pytest.approx(2 * 90 * np.log(4 / 3)), 3)


def test_steps_without_exposure_are_unobserved():
    days = pl.date_range(date(2024, 1, 1), date(2024, 2, 25), eager=True)
    rows = pl.DataFrame({"start": days, "stop": days, "n": days.dt.weekday()}).filter(
        pl.col("n") < 6
    )
    events = rows.select(time=pl.col("start").repeat_by("n").explode())
    history = events.cyclic.events(time="time", exposure=rows)
    fit = history.fit_intensity(cy.Steps("time", "1w", 7), baseline="constant")
    curve = fit.curve(at=[timedelta(days=day) for day in range(7)])["estimate"]
    np.testing.assert_allclose(curve[:5] / curve[0], [1, 2, 3, 4, 5])
    assert curve[5:].is_null().all()
    assert predict_total(fit, date(2024, 3, 4), date(2024, 3, 8)) == pytest.approx(15)
    with pytest.raises(cy.DataError, match="nobody was at risk"):
        predict_total(fit, date(2024, 3, 4), date(2024, 3, 9))


def test_smooth_curve_is_null_far_from_observed_phases():
    history = create_shop_history(opening_hours_only=True)
    fit = history.fit_intensity(cy.Cosinor("time", "1d", 2), baseline="constant")
    for model in (fit, save_and_load(fit)):
        assert model.peaks().filter(quantity="peak")["estimate"].item() == pytest.approx(
            12.5, abs=0.5
        )
        # Four columns extend the curve by 45 minutes beyond the hours from 9 to 17.
        curve = model.curve(at=[timedelta(hours=hour) for hour in (0, 8, 8.5, 12, 17.5, 18)])
        assert curve["estimate"].is_null().to_list() == [True, True, False, False, False, True]
        assert predict_total(model, get_time(30, 9), get_time(30, 17)) == pytest.approx(17)
        for call in (model.predict, model.simulate):
            with pytest.raises(cy.DataError, match="nobody was at risk"):
                call(start=get_time(30, 9), stop=get_time(30, 19))
        with pytest.raises(cy.DataError, match="nobody was at risk"):
            model.rate(at=get_time(30, 0))


def test_default_forecast_keeps_closed_hours_at_zero():
    history = create_shop_history(opening_hours_only=False)
    fit = history.fit_intensity(cy.Steps("time", "1d", 24), baseline="constant")
    forecast = fit.predict(start=get_time(20, 0), stop=get_time(21, 0), every="1h")["estimate"]
    np.testing.assert_allclose(
        forecast, [HOURLY_COUNTS.get(h, 0) for h in range(24)], rtol=0.05, atol=1e-9
    )


def test_support_is_kept_per_type_and_group():
    log = cy.simulate(40, rate={"a": 6.0, "b": 6.0}, effects={"g": 0.0})
    events = log.events.join(log.exposure.select("id", "g"), "id")
    step, is_b = (pl.col("time") % 1 * 3).floor(), pl.col("type") == "b"
    events = events.filter(~(is_b & (step == 2 * pl.col("g")))).drop("g")
    history = events.cyclic.events(id="id", time="time", type="type", exposure=log.exposure)
    fit = history.fit_intensity(cy.Steps("time", 1.0, 3, by="g"), baseline="constant")
    rates = fit.rate(pl.DataFrame({"g": [0.0, 1.0]}), [0.2, 0.5, 0.8])
    assert rates.filter(estimate=0).select("type", "g", "time").rows() == [
        ("b", 0, 0.2),
        ("b", 1, 0.8),
    ]
    assert fit.residuals()["residual"].sum() == pytest.approx(0, abs=1e-7)
    with cy.Config(memory=20_000):
        spilled = history.fit_intensity(cy.Steps("time", 1.0, 3, by="g"), baseline="constant")
    assert spilled.statistics()["aic"].item() == pytest.approx(fit.statistics()["aic"].item())


def test_holidays_and_time_covariate_levels_without_events_have_zero_rate():
    days = pl.date_range(date(2024, 1, 1), date(2024, 1, 30), eager=True)
    table = pl.DataFrame(
        {"time": days, "state": ["closed", "open", "sale"] * 10, "n": [0, 2, 6] * 10}
    )
    events = table.filter(pl.col("n") > 0, pl.col("time") != date(2024, 1, 2)).select(
        pl.col("time").repeat_by("n").explode()
    )
    history = events.cyclic.events(time="time", start=days[0], stop=days[-1])
    terms = ["state", cy.Holidays("time", [date(2024, 1, 2)])]
    fit = history.with_time_covariates(table, time="time").fit_intensity(terms, baseline="constant")
    np.testing.assert_allclose(fit.rate(at=days[:6])["estimate"], [0, 0, 6, 0, 2, 6])
    assert fit.coefficients().drop_nulls("ratio")["ratio"].item() == pytest.approx(3)


def test_inspection_counts_give_zero_rate_to_steps_with_only_zeros():
    rows = pl.DataFrame(
        {"start": np.arange(12) / 3, "stop": np.arange(1, 13) / 3, "n": [0, 2, 5] * 4}
    )
    fit = rows.cyclic.counts(count="n").fit_intensity(cy.Steps("stop", 1.0, 3), baseline="constant")
    np.testing.assert_allclose(fit.rate(at=[0.2, 0.5, 0.8])["estimate"], [0, 6, 15], rtol=1e-6)
