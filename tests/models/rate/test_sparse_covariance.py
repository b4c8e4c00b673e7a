"""The baseline's covariance from sparse increments, against the table of clusters by values."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy
from polars_cyclic._models.rate import cluster_influence, influence

LOG = cy.simulate(300, cycles=3, rate=1.5, effects={"x": 0.5}, entry=0.5, censoring=0.5, seed=2)


def compute_covariance(monkeypatch, min_clusters, exposure, options):
    """Return the covariance of a grid of values, and whether the sparse products gave it."""
    results = []

    def record_result(*arguments):
        results.append(cluster_influence.sum_sparse_covariance(*arguments))
        return results[-1]

    monkeypatch.setattr(influence, "sum_sparse_covariance", record_result)
    monkeypatch.setattr(cluster_influence, "_MIN_SPARSE_CLUSTERS", min_clusters)
    monkeypatch.setattr(cluster_influence, "_SPARSE_TERM_COST", 0)
    events = LOG.events.with_columns(pl.col("time").mul(20).ceil() / 20)
    history = events.cyclic.events(id="id", time="time", exposure=exposure, outside="drop")
    fit = history.fit_rate("x", variance="robust", **options)
    factor = fit._model.select_reported_baseline().get_influence(0).factor
    return factor.T @ factor, results[0] is not None


@pytest.mark.parametrize(
    ("options", "is_sparse"),
    [
        ({"cycle": 1}, True),
        ({"cycle": 1, "ties": "efron", "cluster": pl.col("id") // 2}, True),
        ({"cycle": None, "weights": pl.col("id") % 3 + 0.5}, True),
        ({"cycle": None, "weights": pl.when(pl.col("stop") < 2.5).then(1e7).otherwise(1)}, False),
    ],
)
def test_sparse_products_match_dense_products(monkeypatch, options, is_sparse):
    covariance, was_sparse = compute_covariance(monkeypatch, 0, LOG.exposure, options)
    expected, _ = compute_covariance(monkeypatch, np.inf, LOG.exposure, options)
    assert was_sparse == is_sparse
    assert_allclose(covariance, expected, rtol=1e-9, atol=1e-13)
