import math
from datetime import date, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import polars_cyclic as cy
from polars_cyclic._inference.overdispersion import compute_count_bounds
from tests.logs import build_history, fit_robust_rate, make_four_subject_dataset

RESULTS = ["estimate", "std_error", "conf_low", "conf_high", "pred_low", "pred_high"]
YEAR = {"start": date(2024, 1, 1), "stop": date(2024, 12, 31)}


def compute_season(phase):
    return 1 + 0.7 * np.cos(2 * np.pi * phase)


@pytest.fixture(scope="module")
def log():
    options = {
        "rate": {"a": 3.0, "b": 1.0},
        "effects": {"x": 0.4},
        "season": compute_season,
        "censoring": 0.3,
    }
    return cy.simulate(200, cycle="1y", cycles=3, start=date(2021, 1, 1), **options)


@pytest.fixture(scope="module", params=["rate", "intensity"])
def fitted(log, request):
    if request.param == "rate":
        return log.history().fit_rate(["x"], cycle="1y")
    return log.history().fit_intensity(["x", cy.Cosinor("time", "1y")], baseline="constant")


@pytest.fixture(params=["forecast", "model"])
def predict(fitted, request):
    return partial(fitted.predict, method=request.param)


def test_periods_sum_to_whole_window(log, predict):
    for frame, by in ((log.exposure, "x"), (log.exposure.head(2), None)):
        months, whole = (predict(frame, by, every=every, **YEAR) for every in ("1mo", None))
        last = months.filter(period=date(2024, 12, 1))
        assert_allclose(
            months["estimate"].to_numpy().reshape(-1, 12).sum(axis=1), whole["estimate"]
        )
        assert_allclose(last.select("^cumulative_.*$"), whole.select(RESULTS), rtol=1e-7)


def test_groups_sum_rows_for_any_batch_size(log, predict, monkeypatch):
    rows, totals = predict(log.exposure), predict(log.exposure, by="x")
    assert_allclose(
        totals["estimate"],
        rows.group_by("x", "type").agg(pl.sum("estimate")).sort("x", "type")["estimate"],
    )
    monkeypatch.setattr("polars_cyclic._prediction.driver._BATCH_ROWS", 7)
    assert_frame_equal(predict(log.exposure.lazy(), by="x").collect(), totals)
    assert_frame_equal(predict(log.exposure.lazy()).collect(), rows)
    assert_frame_equal(
        predict(log.exposure.lazy()).filter(type="b").head(3).collect(),
        rows.filter(type="b").head(3),
    )


@pytest.mark.parametrize(
    "options", [{}, {"by": []}, {"by": "x"}, {"every": "1mo"}, {"by": "x", "every": "1mo"}]
)
def test_empty_frame_gives_empty_result(log, predict, options):
    assert predict(log.exposure.clear(), **options).is_empty()


def test_total_sums_types_with_joint_bounds(log, predict):
    by_type = predict(log.exposure, by="x", every="1q", **YEAR)
    total = predict(log.exposure, by="x", every="1q", total=True, **YEAR)
    sums = by_type.group_by("x", "period").agg(pl.sum(*RESULTS)).sort("x", "period")
    assert "type" not in total.columns
    assert_allclose(total["estimate"], sums["estimate"])
    assert (total["pred_high"] - total["pred_low"] < sums["pred_high"] - sums["pred_low"]).all()


def test_cycles_and_observed_sum_to_event_count(log, fitted):
    cycles = fitted.cycles().group_by("type").agg(pl.sum("observed", "expected"))
    assert_allclose(cycles["observed"], cycles["expected"], rtol=1e-6)
    assert fitted.observed(12)["events"].sum() == log.events.height
    assert "drift" not in repr(fitted)


def test_drift_is_reported_and_extrapolated():
    log = cy.simulate(300, cycles=7, rate=4.0, season=lambda p: 1 + 0 * p, shape=1.3)
    past = build_history(log.events.filter(pl.col("time") <= 6), log.exposure, until=6).fit_rate(
        cycle=1
    )
    outcome = log.events.filter(pl.col("time") > 6).height
    flat, trended = (
        past.predict(log.exposure, by=[], start=6, stop=7, method="model", drift=drift).row(
            0, named=True
        )
        for drift in (False, True)
    )
    assert "drifts" in repr(past)
    assert abs(trended["estimate"] - outcome) < abs(flat["estimate"] - outcome)
    assert trended["pred_low"] < outcome < trended["pred_high"]
    with pytest.raises(cy.FitError, match="three or more"):
        fit_robust_rate(*make_four_subject_dataset()).predict(
            make_four_subject_dataset()[1], drift=True
        )


def test_window_without_events_has_poisson_bound():
    row = (
        fit_robust_rate(*make_four_subject_dataset(), [])
        .predict(start=11.2, stop=11.8, method="model")
        .row(0, named=True)
    )
    assert (row["estimate"], row["conf_low"], row["pred_low"]) == (0, 0, 0)
    assert row["conf_high"] == pytest.approx(-math.log(0.025) / 4)


def test_unobserved_gap_raises_data_error():
    events, exposure = make_four_subject_dataset()
    fitted = fit_robust_rate(events, exposure, cycle=10)
    assert fitted.predict(exposure, start=20, stop=26).height == 4
    with pytest.raises(cy.DataError, match=r"gaps from 6\.0 to 10\.0"):
        fitted.predict(exposure, start=20, stop=31)
    with pytest.raises(cy.DataError, match=r"at risk from 6\.0 to 7\.0"):
        fit_robust_rate(events, exposure, cycle=None).predict(exposure, stop=7)


def test_unobserved_leap_day_and_skipped_hour_are_imputed():
    days = pl.DataFrame({"time": [date(2023, 2, 28), date(2023, 12, 31)]})
    year = days.cyclic.events(
        time="time", since=date(2023, 1, 1), until=date(2023, 12, 31)
    ).fit_rate(cycle="1y")
    assert year.predict(**YEAR, method="model")["estimate"].item() == 3
    day = date(2024, 3, 10)
    hours = pl.DataFrame(
        {"time": [datetime(2024, 3, 10, 1, 30, tzinfo=ZoneInfo("America/New_York"))]}
    )
    short = hours.cyclic.events(time="time", since=day, until=day).fit_rate(cycle="1d")
    assert (
        short.predict(start=day + timedelta(1), stop=day + timedelta(1), method="model")[
            "estimate"
        ].item()
        == 2
    )


def test_grid_standard_errors_match_exact_ones():
    log = cy.simulate(
        1500, rate=2.0, effects={"x": 0.3}, season=compute_season, frailty=0.5, censoring=0.5
    )
    fitted, random = log.history().fit_rate(["x"], cycle=1), np.random.default_rng(0)
    start = 4 + random.random(2000)
    rows = pl.DataFrame({"x": 1, "start": start, "stop": start + random.uniform(0.05, 2, 2000)})
    assert_allclose(
        fitted.predict(rows, method="model")["std_error"][:200],
        fitted.predict(rows[:200], method="model")["std_error"],
        rtol=0.01,
    )


def test_invalid_prediction_rows_raise_data_error():
    events, exposure = make_four_subject_dataset()
    fitted = fit_robust_rate(events, exposure.with_columns(x=pl.Series(list("baba"))))
    with pytest.raises(cy.DataError, match=r"unseen(.|\n)*'c'"):
        fitted.predict(exposure.lazy().with_columns(x=pl.lit("c"))).collect()
    with pytest.raises(cy.DataError, match="null"):
        fitted.predict(exposure.with_columns(x=None))
    with pytest.raises(cy.DataError, match="other rows"):
        fit_robust_rate(events, exposure, [pl.col("x") - pl.col("x").mean()]).predict(
            exposure.head(1)
        )


@pytest.mark.parametrize("size", [50, 3000])
def test_count_bounds_are_negative_binomial_quantiles(size):
    random = np.random.default_rng(0)
    mean, shape = np.exp(random.uniform(-4, 9, size)), np.exp(random.uniform(-2, 8, size))
    low, high = compute_count_bounds(mean, mean**2 / shape, 0.9)
    assert_allclose([low, high], stats.nbinom.ppf([[0.05], [0.95]], shape, shape / (shape + mean)))


def test_find_period_selects_true_cycle_given_exposure():
    log = cy.simulate(100, cycle=7, cycles=40, rate=0.5, season=compute_season, censoring=0.5)
    assert log.history().find_period([3.5, 14, 7, 30])["cycle"][0] == "7"
    # A flat rate, observed for five days in seven, has no weekly cycle.
    flat = cy.simulate(100, cycle=7, cycles=40, rate=0.5)
    shifts = flat.exposure.select("id").join(
        pl.DataFrame({"start": np.arange(40) * 7.0}), how="cross"
    )
    weekday_history = build_history(
        flat.events, shifts.with_columns(stop=pl.col("start") + 5), outside="drop"
    )
    assert weekday_history.find_period([7, 30])["evidence"].max() < 0
