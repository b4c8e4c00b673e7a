"""Grids longer than one chunk, and baselines with more jumps than are stored."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._models.rate import baseline_estimator, cluster_influence, influence, risk_grid
from tests.models.rate.random_rows import draw_rows, fit_rows, stack_estimates

WINDOWS = pl.DataFrame({"start": [10.3, 14], "stop": [14.0, 22.6], "a": 1, "b": 0.5, "o": 0.2})


def collect_results(fit):
    columns = "estimate", "std_error"
    return np.concatenate(
        [
            fit.statistics()["log_likelihood"],
            stack_estimates(fit).ravel(),
            fit.predict(WINDOWS, method="model").select(columns).to_numpy().ravel(),
            fit.curve(points=5).select(columns).to_numpy().ravel(),
            fit.residuals()["residual"],
            fit.residuals("score")["residual"],
        ]
    )


@pytest.mark.parametrize(
    ("ties", "risk_sets", "variance", "memory"),
    [
        ("breslow", "calendar", "robust", None),
        ("breslow", "pooled", "jackknife", None),
        ("efron", "calendar", "robust", None),
        ("breslow", "calendar", "robust", 10_000),
    ],
)
def test_results_do_not_depend_on_chunk_size(monkeypatch, ties, risk_sets, variance, memory):
    rows, options = draw_rows(6), {"ties": ties, "risk_sets": risk_sets, "variance": variance}
    expected = collect_results(fit_rows(rows, **options))
    monkeypatch.setattr(risk_grid, "CHUNK_SIZE", 5)
    monkeypatch.setattr(cluster_influence, "MAX_DENSE_CELLS", 50)
    monkeypatch.setattr(influence, "MAX_DENSE_CELLS", 1_000)
    with cy.Config(memory=memory):
        assert_allclose(collect_results(fit_rows(rows, **options)), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("memory", [None, 20_000])
def test_baseline_is_binned_only_for_types_above_max_jumps(monkeypatch, memory):
    history = cy.simulate(30, rate={"frequent": 4.0, "rare": 0.5}).history()
    exact = history.fit_rate(cycle=1, variance="robust")
    rare = exact.baseline().filter(type="rare")
    frequent = exact.baseline(np.arange(11) / 10).filter(type="frequent")
    monkeypatch.setattr(baseline_estimator, "MAX_JUMPS", rare.height)
    monkeypatch.setattr(baseline_estimator, "DEFAULT_BINS", 10)
    with cy.Config(memory=memory):
        table = history.fit_rate(cycle=1, variance="robust").baseline()
    columns = "gap", "estimate", "std_error"
    assert_allclose(table.select(columns), pl.concat([frequent, rare]).select(columns), rtol=1e-9)


def test_merged_points_are_distinct_across_chunks(monkeypatch):
    monkeypatch.setattr(risk_grid, "CHUNK_SIZE", 5)
    (points,) = risk_grid.merge_grid_points([[np.arange(9)]] * 3, SpillDirectory(cy.Config()))
    assert points.tolist() == list(range(9))
