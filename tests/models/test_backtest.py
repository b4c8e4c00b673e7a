from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import polars_cyclic as cy
from polars_cyclic._prediction.backtest.scores import score_forecasts
from tests.logs import build_history

FORECASTS = ["model", "no_season", "last_cycle"]
COLUMNS = ["estimate", "pred_low", "pred_high"]
YEAR = cy.Cosinor("day", "1y")
MODEL = {"cycle": "1y", "method": "model"}


@pytest.fixture(scope="module")
def tables():
    """Events of two types in 2021-24, for 60 subjects at three sites, some entering late."""
    generator, index = np.random.default_rng(0), np.arange(60)
    days = pl.date_range(date(2021, 1, 1), date(2024, 12, 31), eager=True)
    first_days = np.where(index % 5 == 0, 10 * index, 0)
    exposure = pl.DataFrame(
        {"id": index, "site": np.array(list("abc"))[index % 3], "x": index % 2},
    ).with_columns(start=days[first_days], stop=days[-1])
    season = np.exp(np.cos(2 * np.pi * days.dt.ordinal_day().to_numpy() / 365))
    rate = 0.02 * np.outer((1 + index % 3) * (1 + index % 2), season)
    subject, day = np.nonzero(
        generator.random(rate.shape) < rate * (np.arange(len(days)) >= first_days[:, None])
    )
    types = generator.choice(["leak", "trip"], len(day))
    return pl.DataFrame({"id": subject, "time": days[day], "type": types}), exposure


@pytest.fixture(scope="module")
def sales():
    days = pl.date_range(date(2021, 1, 1), date(2024, 12, 31), eager=True)
    rows = pl.DataFrame({"day": days}).join(
        pl.DataFrame({"shop": ["a", "b"], "size": [1, 3]}), how="cross"
    )
    season = np.exp(0.5 * np.cos(2 * np.pi * rows["day"].dt.ordinal_day().to_numpy() / 365))
    return rows.with_columns(
        y=np.random.default_rng(0).poisson(5 * season * rows["size"].to_numpy())
    )


def count_by_month(events, start, stop, *by):
    inside = events.filter(pl.col("time").is_between(start, stop, "left"))
    return inside.group_by(*by, period=pl.col("time").dt.truncate("1mo")).len().sort(*by, "period")


@pytest.mark.parametrize("model", ["rate", "intensity"])
def test_seasonal_model_beats_both_references(tables, model):
    terms, options = ["x", "site"], {}
    if model == "intensity":
        terms, options = [*terms, cy.Cosinor("time", "1y")], {"baseline": "constant"}
    history = build_history(*tables, type="type")
    scores = history.backtest(terms, model=model, last=2, **MODEL, **options).filter(type="leak")
    assert scores.select("forecast", "periods").rows() == [(name, 24) for name in FORECASTS]
    for name in ("mse", "deviance", "interval_score"):
        assert scores[name][0] < scores[name][1] / 2
    assert scores["mse"][0] < scores["mse"][2]
    assert scores["coverage"][0] > 0.85


@pytest.mark.parametrize("options", [{"method": "forecast"}, {"method": "model", "drift": True}])
def test_forecasts_match_fit_to_truncated_history(tables, options):
    events, exposure = tables
    origin, last_day = date(2024, 2, 10), date(2024, 2, 9)
    past = build_history(
        events.filter(pl.col("time") < origin), exposure, type="type", until=last_day
    )
    expected = past.fit_rate(["x"], cycle="1y").predict(
        exposure, by=[], start=origin, stop=date(2024, 5, 9), every="1mo", **options
    )
    history = build_history(events, exposure, type="type")
    intervals = history.to_intervals().cyclic.intervals(id="id", event="event", type="type")
    for source in (history, intervals):
        detail = source.backtest(
            ["x"], cycle="1y", origins=origin, horizon="3mo", detail=True, **options
        ).filter(forecast="model")
        assert_allclose(detail["estimate"], expected["estimate"], rtol=1e-6)
        assert detail["step"].to_list() == [1, 2, 3, 4] * 2
        counts = count_by_month(events, origin, date(2024, 5, 10), "type")
        assert detail.select("type", "period", "observed").rows() == counts.rows()


def test_groups_match_separate_backtests(tables):
    events, exposure = tables
    scores = build_history(events, exposure).backtest(["x"], by="site", last=1, **MODEL)
    group = build_history(events.filter(pl.col("id") % 3 == 1), exposure.filter(site="b"))
    assert_frame_equal(scores.filter(site="b").drop("site"), group.backtest(["x"], last=1, **MODEL))
    assert scores.filter(forecast="model")["coverage"].mean() > 0.85


def test_score_by_splits_pooled_forecast(tables):
    history = build_history(*tables)
    total, split = (
        history.backtest(["site"], last=1, score_by=by, detail=True, **MODEL)
        for by in (None, "site")
    )
    keys, sums = ["forecast", "period"], pl.col("observed", "estimate").sum()
    assert_frame_equal(
        split.group_by(keys, maintain_order=True).agg(sums),
        total.select(*keys, "observed", "estimate"),
    )


def test_last_cycle_repeats_same_dates_for_any_horizon(tables):
    events, exposure = tables
    always = pl.col("id") % 5 > 0
    history = build_history(events.filter(always), exposure.filter(always))
    detail = history.backtest(origins=["2023-01-01"], horizon="2y", detail=True, **MODEL)
    counts = count_by_month(events.filter(always), date(2022, 1, 1), date(2023, 1, 1))["len"]
    expected = np.tile(counts.to_numpy().astype(float), 2)
    expected[13] *= 29 / 28
    assert_allclose(detail.filter(forecast="last_cycle")["estimate"], expected)


def test_horizons_score_their_first_periods(tables):
    history = build_history(*tables)
    scores = history.backtest(last=2, horizon=["2mo", "1y"], **MODEL)
    assert scores.select("horizon", "periods").unique(maintain_order=True).rows() == [
        ("2mo", 4),
        ("1y", 24),
    ]
    short = history.backtest(last=2, horizon="2mo", **MODEL)
    assert_frame_equal(scores.filter(horizon="2mo").drop("horizon"), short)


@pytest.mark.parametrize(("terms", "by"), [(["site"], None), ([], "site")])
def test_new_level_is_forecast_by_fit_without_it(tables, terms, by):
    events, exposure = tables
    origin, is_new = date(2024, 1, 1), pl.col("id") % 3 == 2
    events = events.filter(~is_new | (pl.col("time") >= origin))
    exposure = exposure.with_columns(start=pl.when(is_new).then(origin).otherwise("start"))
    history = build_history(events, exposure)
    options = {"last": 1, "score_by": "site", "detail": True, **MODEL}
    detail = history.backtest(terms, by=by, **options).filter(forecast="model")
    assert detail.filter("fallback")["site"].to_list() == ["c"] * 12
    expected = history.backtest(**options).filter(forecast="model", site="c")
    assert_frame_equal(detail.filter(site="c").drop("fallback"), expected.drop("fallback"))
    assert detail["observed"].sum() == events.filter(pl.col("time") >= origin).height


def test_out_of_core_backtest_matches_in_memory(tables):
    history, options = (
        build_history(*(table.lazy() for table in tables)),
        {"last": 1, "score_by": "x"},
    )
    with cy.Config(memory=150_000):
        spilled = history.backtest(["site"], **options, **MODEL)
    assert_frame_equal(spilled, history.backtest(["site"], **options, **MODEL))


def test_last_cycle_follows_wall_clock_across_daylight_saving():
    hours = pl.datetime_range(
        datetime(2024, 3, 7),
        datetime(2024, 3, 11, 23),
        "1h",
        time_zone="America/New_York",
        eager=True,
    )
    rows = pl.DataFrame({"at": hours, "y": hours.dt.hour().cast(pl.Int64) + 1})
    detail = rows.cyclic.backtest(
        "y", [cy.Cosinor("at", "1d")], cycle="1d", family="poisson", last=2, detail=True
    )
    # On 10 March, the first day that is forecast, the hour from 01:00 ends at 03:00.
    naive = detail.filter(~pl.col("period").dt.hour().is_in([1, 2]), forecast="last_cycle")
    assert naive.height == 44
    assert_allclose(naive["estimate"], naive["observed"])


def test_numeric_time_with_fractional_cycle():
    history = cy.simulate(100, cycle=0.1, cycles=4, rate=50).history()
    detail = history.backtest(cycle=0.1, last=2, method="model", detail=True)
    assert detail["step"].to_list() == list(range(1, 13)) * 6
    naive = detail.filter(forecast="last_cycle")
    assert_allclose(naive["estimate"][12:], naive["observed"][:12], rtol=1e-5)


@pytest.mark.parametrize("mean", [0.05, 0.4, 3.0])
def test_true_distribution_minimises_expected_scores(mean):
    counts = np.arange(40)

    def compute_expected_scores(forecast_mean):
        low, high = stats.poisson.interval(0.8, forecast_mean) if forecast_mean else (0.0, 0.0)
        table = pl.DataFrame({"observed": counts}).with_columns(
            estimate=float(forecast_mean), pred_low=low, pred_high=high, fallback=False
        )
        scores = score_forecasts(table, ["observed"], level=0.8, has_count_response=True)
        return (
            stats.poisson.pmf(counts, mean)
            @ scores.select("mse", "deviance", "interval_score").to_numpy()
        )

    best = compute_expected_scores(mean)
    for factor in (0, 0.5, 0.95, 1.05, 3):
        other = compute_expected_scores(factor * mean)
        assert (best[:2] < other[:2]).all()
        assert best[2] <= other[2] + 1e-12


def test_scores_match_worked_case():
    columns = {"observed": [0.0, 9.0], "estimate": 2.0, "pred_low": 1.0, "pred_high": 4.0}
    table = pl.DataFrame(columns).with_columns(key=0, fallback=False)
    scores = score_forecasts(table, ["key"], level=0.9, has_count_response=True)
    deviance = 0.5 * np.log(0.2) + 9.5 * np.log(3.8) - 5
    assert scores.row(0)[1:] == pytest.approx((2, -2.5, 26.5, deviance, 3 + 60, 0, 3, 0))


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_glm_forecasts_match_fit_to_earlier_rows(sales, family, is_lazy):
    is_past, options = pl.col("day").dt.year() < 2024, {"family": family}
    if family == "poisson":
        options["offset"] = pl.col("size").log()
    terms = [cy.Cosinor("day", "1y", by="shop")]
    detail = (sales.lazy() if is_lazy else sales).cyclic.backtest(
        "y", terms, cycle="1y", last=1, score_by="shop", detail=True, **options
    )
    for name, covariates in (("model", terms), ("no_season", ["shop"])):
        fit = sales.filter(is_past).cyclic.fit_glm("y", covariates, **options)
        expected = fit.predict(sales.filter(~is_past), by="shop", every="1mo", time="day")
        assert_frame_equal(detail.filter(forecast=name).select(COLUMNS), expected.select(COLUMNS))
    monthly = (
        sales.group_by("shop", pl.col("day").dt.truncate("1mo"))
        .agg(pl.col("y").sum())
        .sort("shop", "day")
    )
    naive = detail.filter(forecast="last_cycle")
    assert naive["observed"].to_list() == monthly.filter(~is_past)["y"].to_list()
    assert naive["estimate"][0] == pytest.approx(monthly["y"][24])


def test_reference_model_keeps_main_effects_of_seasonal_interaction(sales):
    options = {"cycle": "1y", "family": "poisson", "last": 1}
    actual, expected = (
        sales.cyclic.backtest("y", terms, **options).filter(forecast="no_season")
        for terms in ([cy.Interaction("size", YEAR)], ["size", YEAR])
    )
    assert_frame_equal(actual, expected)


@pytest.mark.parametrize("dtype", [pl.Datetime, pl.String])
def test_glm_backtest_is_invariant_to_time_dtype(sales, dtype):
    actual, expected = (
        rows.cyclic.backtest("y", [YEAR], cycle="1y", family="poisson", last=1, detail=True)
        for rows in (sales.cast({"day": dtype}), sales)
    )
    assert_frame_equal(actual, expected)


def test_glm_groups_match_separate_backtests(sales):
    options = {"cycle": "1y", "family": "poisson"}
    scores = sales.cyclic.backtest("y", [YEAR], by="shop", **options)
    assert_frame_equal(
        scores.filter(shop="b").drop("shop"),
        sales.filter(shop="b").cyclic.backtest("y", [YEAR], **options),
    )
    assert scores["periods"].unique().to_list() == [36]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last": 0}, "`last` must be an integer of 1 or more"),
        ({"origins": ["2030-01-01"]}, "`origins` must be one or more times between"),
        ({"horizon": []}, "`horizon` must be"),
        ({"horizon": 3}, "must be a period"),
        ({"score_by": "region"}, "no column 'region'"),
        ({"cycle": "10y"}, "needs a whole cycle"),
        ({"level": 95}, "`level` must"),
        ({"weights": "size"}, "does not take weights="),
        ({"covariates": []}, "name the time column with time="),
    ],
)
def test_invalid_argument_raises_specific_error(sales, options, message):
    with pytest.raises(cy.CyclicError, match=message):
        sales.cyclic.backtest(
            "y", **{"covariates": [YEAR], "cycle": "1y", "family": "poisson"} | options
        )
