from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import polars_cyclic as cy
from polars_cyclic._prediction.distribution import compute_prediction_bounds
from polars_cyclic._prediction.gaussian_process import (
    compute_posteriors,
    compute_restricted_likelihood,
)
from tests.prediction.helpers import (
    DAYS,
    NEXT_YEAR,
    build_panel_history,
    build_series_history,
    draw_panel,
)


def fit_model(history, model):
    if model == "rate":
        return history.fit_rate(cycle="1y")
    return history.fit_intensity([cy.Cosinor("time", "1y")], baseline="constant")


@pytest.mark.parametrize("model", ["rate", "intensity"])
def test_level_shift_is_followed_inside_and_after_log(model):
    counts = np.random.default_rng(0).poisson(np.where(date(2023, 3, 1) > DAYS, 20, 40))
    fit = fit_model(build_series_history(counts), model)
    assert fit.predict(**NEXT_YEAR)["estimate"].item() == pytest.approx(40 * 366, rel=0.08)
    past = fit.predict(start=date(2021, 1, 1), stop=date(2021, 12, 31))
    assert past["estimate"].item() == pytest.approx(20 * 365, rel=0.04)


@pytest.mark.parametrize("model", ["rate", "intensity"])
def test_stationary_log_gives_mean_with_nearly_poisson_bounds(model):
    counts = np.random.default_rng(1).poisson(np.full(len(DAYS), 5))
    table = fit_model(build_series_history(counts), model).predict(every="1mo", **NEXT_YEAR)
    days = table["period"].dt.month_end().dt.day().cast(pl.Int64).to_numpy()
    assert_allclose(table["estimate"], counts.mean() * days, rtol=0.04)
    widths = (table["pred_high"] - table["pred_low"]) / (2 * 1.96 * np.sqrt(5 * days))
    assert widths.is_between(0.9, 1.3).all()


def test_rare_type_has_own_dispersion():
    rng = np.random.default_rng(0)
    busy = pl.DataFrame(
        {"time": DAYS, "type": "busy", "count": rng.negative_binomial(0.5, 0.01, len(DAYS))}
    )
    rare = pl.DataFrame({"time": DAYS.gather([50, 400, 900]), "type": "rare", "count": [1, 1, 1]})
    history = cy.Cyclic(pl.concat([busy, rare])).events(
        time="time", type="type", count="count", since=DAYS[0], until=DAYS[-1]
    )
    table = history.fit_rate(cycle="1y").predict(every="1mo", **NEXT_YEAR).filter(type="rare")
    assert table["pred_high"].is_between(1, 2).all()
    assert table["estimate"].sum() == pytest.approx(1, rel=0.3)


def test_inspection_counts_forecast_their_rate():
    rows = pl.DataFrame({"start": [date(2023, 1, 1)], "stop": date(2023, 1, 31), "count": 3})
    fit = cy.Cyclic(rows).counts(count="count", closed="both").fit_intensity(baseline="constant")
    assert fit.predict(rows, by=[])["estimate"].item() == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("is_shared", [False, True])
def test_total_over_groups_allows_for_common_shocks(is_shared):
    shocks = np.random.default_rng(0).lognormal(0, 0.3, (1 if is_shared else 6, 36))
    months = (DAYS.dt.year() - 2021) * 12 + DAYS.dt.month() - 1
    events, subjects = draw_panel(30 * np.broadcast_to(shocks[:, months], (6, len(DAYS))))
    subjects = subjects.with_columns(site="id")
    fits = build_panel_history(events, subjects).fit_rate(cycle="1y", by="site")
    window = {"start": date(2024, 1, 1), "stop": date(2024, 1, 31)}
    parts, total = fits.predict(subjects, **window), fits.predict(subjects, total=True, **window)
    assert total["estimate"].item() == pytest.approx(parts["estimate"].sum())
    ratio = (total["pred_high"] - total["pred_low"]).item() / (
        parts["pred_high"] - parts["pred_low"]
    ).sum()
    assert ratio == pytest.approx(1 if is_shared else 6**-0.5, abs=0.12)


def test_kriging_matches_gaussian_process_with_wide_constant():
    rng = np.random.default_rng(0)
    factor, values, wide = rng.normal(size=(2, 7, 7)), rng.normal(size=6), 1e6
    joint = factor @ factor.mT + np.eye(7)
    means, variances = compute_posteriors(
        joint[:, :6, :6], joint[:, 6:, :6], joint[:, 6:, 6], values
    )
    weights = np.linalg.solve(joint[:, :6, :6] + wide, joint[:, :6, 6:] + wide)[..., 0]
    assert_allclose(means[:, 0], weights @ values, rtol=1e-4)
    assert_allclose(
        variances[:, 0],
        joint[:, 6, 6] + wide - (weights * (joint[:, 6, :6] + wide)).sum(1),
        rtol=1e-4,
    )
    expected = [stats.multivariate_normal(cov=one[:6, :6] + wide).logpdf(values) for one in joint]
    assert_allclose(
        np.diff(compute_restricted_likelihood(joint[:, :6, :6], values)),
        np.diff(expected),
        rtol=1e-4,
    )


def test_prediction_bounds_match_negative_binomial():
    rng = np.random.default_rng(0)
    mean, shape = np.exp(rng.uniform(-3, 8, 500)), np.exp(rng.uniform(-1, 8, 500))
    expected = stats.nbinom.ppf([[0.025], [0.975]], shape, shape / (shape + mean))
    std = np.sqrt(mean + mean**2 / shape)
    assert (
        np.abs(compute_prediction_bounds(mean, std**2, 0.95) - expected) <= 1 + 0.02 * std
    ).all()


DAY_INDICES = np.arange(len(DAYS))


@pytest.mark.parametrize("cycle", ["1y", "1w"])
@pytest.mark.parametrize(
    ("means", "expected"),
    [
        pytest.param(5 + 2000 * np.exp(-(((DAY_INDICES - 480) / 15) ** 2)), 5 * 91, id="epidemic"),
        pytest.param(
            np.exp(DAY_INDICES / 150), np.exp((1095 + np.arange(91)) / 150).sum(), id="growth"
        ),
        pytest.param(100 * (np.random.default_rng(0).random(len(DAYS)) < 0.05), 455, id="bursts"),
    ],
)
def test_extreme_logs_give_forecast_of_right_size(means, expected, cycle):
    fit = build_series_history(np.random.default_rng(1).poisson(means)).fit_rate(cycle=cycle)
    row = fit.predict(start=date(2024, 1, 1), stop=date(2024, 3, 31)).row(0, named=True)
    assert row["estimate"] == pytest.approx(expected, rel=0.3)
    assert row["pred_low"] < expected < row["pred_high"]
