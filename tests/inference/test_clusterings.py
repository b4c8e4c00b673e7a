"""Two-way clusters, spatial clusters, and clusters that change within a subject."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from tests.inference.logs import (
    compute_poisson_influences,
    get_covariance,
    make_count_rows,
    make_history,
    mark_equal_pairs,
    sum_weighted_products,
)

ROWS, TERMS = make_count_rows(), ["x", "load"]
SPATIAL = cy.Spatial("east", "north", radius=3)
CLUSTERS = {"changing": "site", "two-way": ["id", "start"], "spatial": SPATIAL}


def fit_model(model, cluster, rows=ROWS, **options):
    if model == "glm":
        return rows.cyclic.fit_glm("count", TERMS, family="poisson", cluster=cluster, **options)
    if model == "rate":
        return make_history(rows).fit_rate(TERMS, cycle=4, cluster=cluster, **options)
    return make_history(rows).fit_intensity(TERMS, baseline="constant", cluster=cluster, **options)


def build_pair_weights(name):
    if name == "changing":
        return mark_equal_pairs(ROWS["site"])
    if name == "two-way":
        return np.maximum(mark_equal_pairs(ROWS["id"]), mark_equal_pairs(ROWS["start"]))
    points = ROWS.select("east", "north").to_numpy()
    return (1 - np.linalg.norm(points[:, None] - points, axis=2) / SPATIAL.radius).clip(0)


@pytest.mark.parametrize("model", ["rate", "intensity", "glm"])
@pytest.mark.parametrize("name", CLUSTERS)
def test_robust_covariance_matches_sum_over_row_pairs(model, name):
    influences = compute_poisson_influences(ROWS, TERMS, by_period=model == "rate")
    expected = sum_weighted_products(influences, build_pair_weights(name))
    fit = fit_model(model, CLUSTERS[name], variance="robust")
    np.testing.assert_allclose(get_covariance(fit, TERMS), expected, rtol=1e-6)
    assert (
        fit.statistics()["clusters"].item() == {"changing": 7, "two-way": 12, "spatial": 30}[name]
    )


@pytest.mark.parametrize("name", CLUSTERS)
def test_robust_baseline_matches_sum_over_row_pairs(name):
    fit = make_history(ROWS).fit_rate(cycle=4, cluster=CLUSTERS[name], variance="robust")
    residuals = ROWS.select(pl.col("count") - pl.col("count").mean().over(pl.col("start") % 4))
    influences = residuals.to_numpy() / (ROWS.height / 4)
    expected = np.sqrt(sum_weighted_products(influences, build_pair_weights(name)).item())
    # Removing the negative eigenvalues of a two-way sum can only add variance.
    max_ratio = 1.05 if name == "two-way" else 1 + 1e-9
    for table in (fit.baseline([4]), fit.baseline()):
        assert 1 - 1e-9 <= table["std_error"][-1] / expected <= max_ratio


@pytest.mark.parametrize("model", ["rate", "intensity", "glm"])
@pytest.mark.parametrize("name", CLUSTERS)
def test_out_of_core_fit_matches_in_memory_fit(model, name):
    def list_results(rows):
        fit = fit_model(model, CLUSTERS[name], rows)
        if model == "glm":
            baseline = fit.predict(ROWS, by="x")
        else:
            baseline = fit.baseline([1, 4]) if model == "rate" else fit.parameters()
        return fit.coefficients(), fit.test(), baseline, fit.statistics().select("clusters")

    with cy.Config(memory="64KiB"):
        partitioned = list_results(ROWS.lazy())
    # Out of core, the noise that the shock term excludes is measured by subject, not by site.
    tolerance = 0.01 if (model, name) == ("intensity", "changing") else 1e-7
    for actual, expected in zip(partitioned, list_results(ROWS), strict=True):
        assert_frame_equal(actual, expected, rel_tol=tolerance)


@pytest.mark.parametrize("name", CLUSTERS)
def test_loaded_glm_keeps_its_clusters_variance(name, tmp_path):
    terms = [*TERMS, cy.Cosinor("stop", 4)]
    fit = ROWS.cyclic.fit_glm("count", terms, family="poisson", cluster=CLUSTERS[name])
    fit.save(tmp_path / "fit.json")
    loaded = cy.load(tmp_path / "fit.json")
    assert_frame_equal(loaded.test_seasonality(), fit.test_seasonality())
    assert_frame_equal(loaded.predict(ROWS, by="x"), fit.predict(ROWS, by="x"))


def test_radius_below_all_distances_gives_one_way_clusters():
    spatial = fit_model("rate", cy.Spatial("east", "north", radius=1e-6))
    assert_frame_equal(spatial.coefficients(), fit_model("rate", None).coefficients(), rel_tol=0.01)


def test_two_way_default_is_at_least_each_one_way_default():
    two_way, *one_way = (
        fit_model("rate", cluster).coefficients()["std_error"].to_numpy()
        for cluster in (["id", "start"], "id", "start")
    )
    assert (two_way >= np.max(one_way, axis=0) * (1 - 1e-9)).all()


@pytest.mark.parametrize(
    ("cluster", "options", "error", "message"),
    [
        (["id", "site", "x"], {}, cy.ArgumentError, "one or two columns, not 3"),
        (["id", pl.lit(1)], {}, cy.DataError, "two or more values of each variable"),
        (["id", "start"], {"variance": "jackknife"}, cy.ArgumentError, "one cluster variable"),
        (["id", pl.col("site").replace(0, None)], {}, cy.DataError, "'site' is null"),
        (cy.Spatial("east", "north", 1e4), {}, cy.ArgumentError, "makes all locations neighbours"),
        (cy.Spatial(pl.col("east").cast(str), "north", 1), {}, cy.DataError, "must be numeric"),
    ],
)
@pytest.mark.parametrize("model", ["rate", "glm"])
def test_invalid_cluster_is_refused(model, cluster, options, error, message):
    with pytest.raises(error, match=message):
        fit_model(model, cluster, **options)


@pytest.mark.parametrize("radius", [0, -1.0, float("nan"), float("inf"), "3", True])
def test_spatial_refuses_invalid_radius(radius):
    with pytest.raises(cy.ArgumentError, match="`radius` must be a positive finite number"):
        cy.Spatial("east", "north", radius)
