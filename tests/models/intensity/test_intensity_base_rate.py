from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy
from polars_cyclic._models.intensity.expected_counts import TimeBins, tabulate_expected_events

TABLE = pl.DataFrame({"g": [0.0, 1.0]}).join(pl.DataFrame({"at": np.arange(20.0)}), how="cross")


@pytest.mark.parametrize(
    ("terms", "baseline"),
    [
        (["x"], "power_law"),
        (["x", cy.Cosinor("time", 1.0, by="g")], "constant"),
        (["x", "load", cy.Steps("time", 1.0, 3, by="g")], "constant"),
    ],
)
def test_base_rate_factors_multiply_to_expected_events(terms, baseline):
    log = cy.simulate(12, cycles=20, rate=2.0, shape=1.3, effects={"g": 0.4, "x": 0.3})
    table = TABLE.with_columns(load=np.random.default_rng(0).random(40))
    history = log.history().with_time_covariates(table, time="at", on="g")
    state = history.fit_intensity(terms, baseline=baseline, variance="model")._model
    with state.open_dataset("test") as dataset:
        (spells,) = next(iter(dataset.blocks.gather())).event_types
    edges, base_rate = (
        np.array([0, 0.3, 0.3, 7.7, 20]),
        state.build_base_rate(0, state.time_covariates),
    )
    profiles = base_rate.integrate_profiles(base_rate.build_profile_keys(spells), edges)
    by_bin = (
        base_rate.compute_risk(spells) @ profiles * base_rate.average_ageing(edges[:-1], edges[1:])
    )
    bins = TimeBins.from_edges(state.model.spec, edges, 0.0, 20.0)
    expected_by_bin, expected_by_spell = tabulate_expected_events(state.model, 0, spells, bins)
    np.testing.assert_allclose(by_bin, expected_by_bin, rtol=1e-8)
    assert by_bin.sum() == pytest.approx(log.events.height)
    assert expected_by_spell.sum() == pytest.approx(log.events.height)


def test_profile_beyond_time_covariates_uses_nearest_row():
    start = datetime(2024, 1, 1)
    hours = [start + timedelta(hours=hour) for hour in (0, 1, 2, 3)]
    log = pl.DataFrame({"time": [hours[0], hours[1], hours[2], hours[2], hours[3], hours[3]]})
    table = pl.DataFrame({"at": hours, "wet": [False, False, True, True]})
    history = log.cyclic.events(time="time", start=start, stop=start + timedelta(hours=4))
    state = (
        history.with_time_covariates(table, time="at")
        .fit_intensity("wet", baseline="constant")
        ._model
    )
    edges = state.time_covariates.start[0] + np.array([-3, 0, 4, 9]) * 3_600_000_000
    profiles = state.build_base_rate(0, state.time_covariates).integrate_profiles(
        np.array([0]), edges
    )
    np.testing.assert_allclose(profiles, [[3, 6, 10]])
