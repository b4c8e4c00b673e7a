"""The default variance under common shocks, trends and event-ended follow-up."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._models.intensity import residual_series
from studies.cells import summarise_cell
from studies.covariance_levels import (
    SEASON,
    draw_history,
    draw_log_level,
    simulate_size,
    simulate_stopping,
)
from studies.real_logs import load_histories, run_cycle_tests
from tests.inference.logs import make_count_rows, make_history


def test_seasonality_tests_rarely_reject_a_log_without_season():
    sizes = summarise_cell(lambda seed: simulate_size("shocks", 5, seed), 20)
    assert sizes["refused"] == 0
    assert max(sizes[name] for name in ("rate", "intensity", "find_period")) <= 15


def test_shape_tests_rarely_reject_if_follow_up_ends_at_the_first_event():
    sizes = summarise_cell(lambda seed: simulate_stopping(1, 5, seed), 20)
    assert max(sizes["seasonality"], sizes["periodicity"]) <= 15


def test_shocks_widen_only_estimates_that_compare_times():
    shocks = np.repeat(np.random.default_rng(0).normal(0, 0.5, 50), 4)
    rows = make_count_rows(60, 200, log_shocks=shocks)
    history = make_history(rows.with_columns(after=pl.col("start") >= 120))
    default, robust = (
        history.fit_intensity(["x", "after"], baseline="constant", variance=variance)
        for variance in ("auto", "robust")
    )
    assert default.statistics()["variance"].item() == "corrected+shocks"
    subject_ratio, time_ratio = (
        default.coefficients()["std_error"] / robust.coefficients()["std_error"]
    )
    assert subject_ratio < 1.05
    assert time_ratio > 5


@pytest.mark.parametrize("closed", ["left", "right"])
def test_times_rounded_to_the_hour_are_not_shocks(closed):
    start, stop = datetime(2024, 1, 1), datetime(2024, 1, 21)
    hours = pl.datetime_range(start, stop, "1h", closed=closed, eager=True)
    rows = pl.DataFrame({"time": hours, "n": np.random.default_rng(0).poisson(50, len(hours))})
    history = rows.cyclic.events(time="time", count="n", since=start, until=stop)
    default, poisson = (
        history.fit_intensity(
            cy.Cosinor("time", "1d"), baseline="constant", variance=variance
        ).coefficients()["std_error"]
        for variance in ("auto", "model")
    )
    assert (default / poisson).max() < 1.1


def test_event_at_the_end_of_the_log_is_not_a_shock():
    offsets = np.sort(np.random.default_rng(1).integers(0, 10**13, 300))
    log = pl.DataFrame({"time": offsets}).cast(pl.Datetime("us"))
    history = log.cyclic.events(time="time", since=datetime(1970, 1, 1), until=log["time"].max())
    fit = history.fit_intensity(cy.Cosinor("time", "1w"), baseline="constant")
    assert fit.statistics()["variance"].item() == "model"


@pytest.mark.parametrize("baseline", ["constant", "power_law"])
def test_shared_cell_integrals_match_exact_ones(baseline, monkeypatch):
    generator = np.random.default_rng(0)
    history = draw_history(generator, 2 + draw_log_level(generator, "shocks", 3), 3)
    exact = history.fit_intensity(["x", SEASON], baseline=baseline)
    monkeypatch.setattr(residual_series, "_MIN_SHARING_SPELLS", 1)
    shared = history.fit_intensity(["x", SEASON], baseline=baseline)
    assert shared.statistics()["variance"].item() == "corrected+shocks"
    assert not shared.covariance().equals(exact.covariance())
    assert_frame_equal(shared.coefficients(), exact.coefficients(), rel_tol=1e-3)


def test_periodicity_is_rejected_for_one_system_whose_cycles_differ():
    generator, levels = np.random.default_rng(0), np.geomspace(1.3, 0.08, 6)
    counts = generator.poisson(60 * levels)
    times = np.repeat(np.arange(6), counts) + generator.random(counts.sum())
    history = pl.DataFrame({"time": times}).cyclic.events(time="time", since=0, until=6)
    assert history.fit_rate(cycle=1).test_periodicity()["p_value"].item() < 0.01


def test_real_log_has_a_daily_cycle_and_none_of_11_days(forecasting):
    ((_, history, _),) = load_histories(forecasting, ["flight_delays"])
    assert max(run_cycle_tests(history, "1d").values()) < 1e-3
    assert min(run_cycle_tests(history, "11d").values()) > 0.05
    poisson = history.fit_intensity(
        cy.Cosinor("time", "11d"), baseline="constant", variance="model"
    )
    assert poisson.test_seasonality()["p_value"].item() < 1e-6
