"""The default variance between clusters: its values, its floors and its continuity."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import linalg, stats

import polars_cyclic as cy
from polars_cyclic._inference.tables import compute_critical_value
from tests.inference.logs import make_count_rows, make_history
from tests.logs import build_history

MODELS = "rate", "intensity", "glm"


def fit_model(model, rows, terms, **options):
    """Fit the Poisson regression of `count` on `terms`, clustered by subject."""
    if model == "glm":
        return rows.cyclic.fit_glm("count", terms, family="poisson", cluster="id", **options)
    if model == "rate":
        return make_history(rows).fit_rate(terms, cycle=4, **options)
    return make_history(rows).fit_intensity(terms, baseline="constant", **options)


def get_std_errors(fit):
    table = fit.coefficients().filter(~pl.col("term").str.contains("(?i)intercept"))
    return table["std_error"].to_numpy()


@pytest.mark.parametrize("variance", ["auto", "robust", "model", "jackknife"])
@pytest.mark.parametrize("subject_count", [4, 12, 60])
def test_entry_points_give_the_same_test_of_the_same_model(subject_count, variance):
    rows = make_count_rows(subject_count)
    tests = [
        fit_model(model, rows, ["x"], variance=variance).test(
            "x", **({"method": "wald"} if model == "glm" else {})
        )
        for model in MODELS
    ]
    for test in tests[1:]:
        assert_frame_equal(test, tests[0], rel_tol=1e-6)


# Below 5 clusters, a contrast within clusters also uses the times, which this GLM does not have.
@pytest.mark.parametrize(("subject_count", "tolerance"), [(4, 0.06), (12, 1e-6), (60, 1e-6)])
def test_intensity_and_glm_give_the_same_joint_test(subject_count, tolerance):
    rows = make_count_rows(subject_count)
    intensity = fit_model("intensity", rows, ["x", "load"]).test("x", "load")
    glm = fit_model("glm", rows, ["x", "load"]).test("x", "load", method="wald")
    assert_frame_equal(glm, intensity, rel_tol=tolerance)


def test_default_equals_cr2_for_clusters_of_equal_size():
    rows = make_count_rows(10).with_columns(pl.col("count").shuffle(seed=0))
    totals = rows.group_by("id", "x").agg(pl.col("count").sum())
    totals = totals.with_columns(mean=pl.col("count").mean().over("x"))
    x, mean = np.column_stack([np.ones(10), totals["x"]]), totals["mean"].to_numpy()
    inverse = linalg.inv((x.T * mean) @ x)
    leverage = mean * np.vecdot(x @ inverse, x)
    influence = (x @ inverse)[:, 1] * (totals["count"].to_numpy() - mean) / np.sqrt(1 - leverage)
    # Clusters above the mean size get slightly more than CR2.
    assert get_std_errors(fit_model("intensity", rows, ["x"])) == pytest.approx(
        np.linalg.norm(influence), rel=0.005
    )


@pytest.mark.parametrize(("treated_count", "subject_count", "df"), [(3, 6, 4), (3, 200, 2.06)])
def test_df_equals_bell_mccaffrey_df(treated_count, subject_count, df):
    rows = make_count_rows(subject_count).with_columns(
        x=(pl.col("id") < treated_count).cast(pl.Int8), count=2 + pl.col("id") % 3
    )
    test = fit_model("intensity", rows, ["x"]).test("x")
    assert test["denominator_df"].item() == pytest.approx(df, rel=0.03)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("subject_count", [49, 50])
def test_subject_as_covariate_has_at_least_the_model_variance(model, subject_count):
    rows = make_count_rows(subject_count).with_columns(
        pl.col("count") + 1, subject=pl.format("s{}", "id")
    )
    default, poisson = (
        get_std_errors(fit_model(model, rows, ["subject"], variance=variance))
        for variance in ("auto", "model")
    )
    assert (default >= poisson * (1 - 1e-9)).all()


@pytest.mark.parametrize("model", MODELS)
def test_default_is_within_2_percent_of_sandwich_with_many_clusters(model):
    rows = make_count_rows(2000, 4)
    default, robust = (
        get_std_errors(fit_model(model, rows, ["x", "load"], variance=variance))
        for variance in ("auto", "robust")
    )
    assert_allclose(default, robust, rtol=0.02)


def test_p_value_has_no_jump_where_coefficients_outnumber_clusters():
    log = cy.simulate(
        8, cycles=10, season=lambda phase: 1 + 0.4 * np.cos(2 * np.pi * phase), seed=1
    )
    p_values = [
        log.history()
        .fit_intensity(cy.PeriodicCS("time", 1, knots=knots), baseline="constant")
        .test_seasonality()["p_value"]
        .item()
        for knots in range(4, 13)
    ]
    assert np.abs(np.diff(np.log10(p_values))).max() < 1


def test_single_cluster_level_has_the_same_std_error_for_any_ids():
    log = cy.simulate(12, cycle="1w", cycles=30, start=date(2024, 1, 1), seed=0)
    exposure = log.exposure.with_columns(g=pl.Series(list("aaaaabbbbbbc")))
    poisson = build_history(log.events, exposure).fit_rate(["g"], cycle="1w", variance="model")
    for shift in (0, 5, 10):
        frames = (f.with_columns((pl.col("id") + shift) % 12) for f in (log.events, exposure))
        error = get_std_errors(build_history(*frames).fit_rate(["g"], cycle="1w"))[1]
        assert error == pytest.approx(get_std_errors(poisson)[1], rel=0.25)


def test_single_series_interval_is_at_least_the_poisson_interval():
    days = pl.date_range(date(2020, 1, 1), date(2021, 12, 31), eager=True)
    rows = pl.DataFrame({"t": days, "y": np.random.default_rng(0).poisson(6, len(days))})
    default, poisson = (
        rows.cyclic.fit_glm("y", [cy.Cosinor("t", "1y")], family="poisson", variance=v).curve()
        for v in ("auto", "model")
    )
    assert (default["conf_high"] >= poisson["conf_high"] - 1e-9).all()


def test_prediction_interval_includes_the_interval_of_the_mean():
    log = pl.DataFrame({"t": [2.0, 4, 5, 7, 8, 9]}).cyclic.events(time="t", since=0, until=10)
    row = log.fit_intensity().predict(start=10, stop=20, method="model").row(0, named=True)
    assert row["pred_high"] >= row["conf_high"] // 1 > 30


def test_interpolated_critical_values_match_student_t():
    df = np.append(np.geomspace(1, 1e6, 3000), np.inf)
    assert_allclose(compute_critical_value(0.95, df), stats.t.ppf(0.975, df), rtol=1e-8)
