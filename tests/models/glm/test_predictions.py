import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import polars_cyclic as cy
from polars_cyclic._models.glm.intervals import compute_binomial_bounds

ROOT = Path(__file__).parents[3]


def test_total_has_delta_method_error(rows):
    fit = rows.cyclic.fit_glm("poisson", ["x"], family="poisson", offset="o", cluster="id")
    totals, each = fit.predict(rows, by="g"), fit.predict(rows).filter(g="b")
    gradient = np.array([each["estimate"].sum(), each["estimate"].dot(each["x"])])
    error = np.sqrt(gradient @ fit.covariance().drop("term").to_numpy() @ gradient)
    assert totals.row(1)[:3] == pytest.approx(("b", gradient[0], error))


@pytest.mark.parametrize("by", [None, [], ["g", "w"]])
def test_lazy_prediction_matches_eager(rows, fit_family, by):
    fit = fit_family(rows, cluster="id")
    table = fit.predict(rows.lazy(), by).collect()
    assert_frame_equal(table, fit.predict(rows, by))
    assert (table["conf_low"] < table["estimate"]).all()
    assert (table["estimate"] < table["conf_high"]).all()
    assert fit.predict(rows.clear(), by).schema == table.schema


def test_gaussian_bounds_match_t_interval(rows):
    fit = rows.head(10).cyclic.fit_glm("gaussian", family="gaussian")
    y = rows["gaussian"].head(10)
    half_width = stats.t.ppf(0.975, 9) * y.std() * np.sqrt(1.1)
    bounds = fit.predict(rows.head(1)).select("pred_low", "pred_high").row(0)
    assert bounds == pytest.approx((y.mean() - half_width, y.mean() + half_width))


def test_binomial_bounds_match_scipy_quantiles():
    trials, probability = np.array([1.0, 10, 10, 40, 5000]), np.array([0.3, 0.02, 0.5, 0.9, 0.2])
    actual = compute_binomial_bounds(
        trials * probability, trials * probability * (1 - probability), trials, 0.95
    )
    np.testing.assert_array_equal(actual, stats.binom.ppf([[0.025], [0.975]], trials, probability))


def test_score_matches_brute_force(rows):
    fit, test = rows.head(200).cyclic.fit_glm("flag", ["w", "g"]), rows.tail(200)
    probability, y = fit.predict(test)["estimate"].to_numpy(), test["flag"].to_numpy()
    test = test.with_columns(eta=np.log(probability / (1 - probability)))
    joint = test.cyclic.fit_glm("flag", ["eta"]).coefficients()["estimate"]
    expected = {
        "brier": np.mean((y - probability) ** 2),
        "c_index": (np.sign((probability[y, None] - probability[~y]).round(12)).mean() + 1) / 2,
        "calibration_intercept": test.cyclic.fit_glm("flag", offset="eta").coefficients()[0, 1],
        "calibration_slope": joint[1],
        "calibration_intercept_joint": joint[0],
        "mean_deviance": -2 * np.log(np.where(y, probability, 1 - probability)).mean(),
    }
    assert fit.score(test).row(0, named=True) == pytest.approx(expected)


def test_undefined_measure_is_null(rows):
    scores = rows.cyclic.fit_glm("flag", ["x"]).score(rows.filter("flag"))
    assert scores.select("c_index", "calibration_slope").row(0) == (None, None)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_cluster_folds_match_refits(rows, fit_family):
    options = {"cluster": "id", "offset": "o", "weights": "w"}
    actual = fit_family(rows, **options).cross_validate(by_fold=True)
    expected = pl.concat(
        fit_family(rows.filter(pl.col("id") != g), **options).score(rows.filter(id=g))
        for g in range(8)
    )
    assert_frame_equal(
        actual.select(expected.columns).sort("mean_deviance"), expected.sort("mean_deviance")
    )


def test_cross_validation_selects_knots_per_fold(rows):
    def fit(frame, knots):
        return frame.cyclic.fit_glm("flag", [cy.PeriodicCS("t", 24, knots)], cluster="id")

    lists = [cy.PeriodicCS("t", 24, k).learn(rows).knots for k in range(3, 11)]
    expected = []
    for g in range(8):
        fits = [fit(rows.filter(pl.col("id") != g), knots) for knots in lists]
        best = min(fits, key=lambda fit: fit.statistics()["aic"].item())
        expected.append(best.score(rows.filter(id=g))["brier"].item())
    actual = fit(rows, "aic").cross_validate(by_fold=True)
    assert actual["coefficients"].n_unique() > 1
    assert sorted(actual["brier"]) == pytest.approx(sorted(expected))


def test_cross_validation_is_seeded(rows):
    fit = rows.cyclic.fit_glm("flag", ["x"])
    first, again, other = (fit.cross_validate(5, 2, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_default_intervals_cover_autocorrelated_counts():
    study = runpy.run_path(str(ROOT / "studies" / "glm_levels.py"))
    generator = np.random.default_rng(0)
    runs = pl.DataFrame(
        [study["run_count_series"](generator, 8, 0.7, 0.15) for _ in range(200)]
    ).mean()
    assert min(runs.select("coefficient", "curve", "peak", "week", "quarter", "year").row(0)) > 0.88
    assert runs["size"].item() < 0.12
    assert runs["week width"].item() < 1.5


def test_variance_components_recover_simulated_values():
    generator, subject = np.random.default_rng(0), np.arange(2_000).repeat(6)
    level = generator.gamma(4, 1 / 4, 2_000)[subject]
    y = generator.poisson(20 * level * generator.gamma(10, 1 / 10, len(subject)))
    frame = pl.DataFrame({"id": subject, "y": y})
    fit = frame.cyclic.fit_glm("y", family="poisson", cluster="id")
    components = fit._model.predictor.variance_components
    assert (components.cluster, components.row) == pytest.approx((0.25, 0.125), rel=0.1)
    # A total's variance has 0.25 of each cluster's squared mean, and 0.125 of each row's.
    for cluster_count in (1, 6):
        rows = pl.DataFrame({"id": np.arange(6) % cluster_count})
        variance = 120 + 0.25 * 120**2 / cluster_count + 0.125 * 6 * 20**2
        shape = 120**2 / (variance - 120)
        expected = stats.nbinom.interval(0.95, shape, shape / (shape + 120))
        bounds = fit.predict(rows, by=[]).select("pred_low", "pred_high").row(0)
        assert bounds == pytest.approx(expected, rel=0.08)


def test_residuals_match_definitions(rows):
    fit = rows.cyclic.fit_glm("negative_binomial", ["x"], family="negative_binomial")
    y, alpha = rows["negative_binomial"].to_numpy(), fit.statistics()["alpha"].item()
    mean, size = fit.predict(rows)["estimate"].to_numpy(), 1 / alpha
    saturated, fitted = (stats.nbinom.logpmf(y, size, size / (size + m)) for m in (y, mean))
    expected = {
        "pearson": (y - mean) / np.sqrt(mean + alpha * mean**2),
        "deviance": np.sign(y - mean) * np.sqrt(2 * (saturated - fitted)),
    }
    for residual_kind, values in expected.items():
        np.testing.assert_allclose(fit.residuals(residual_kind)["residual"], values, atol=1e-7)


def test_fit_over_several_chunks_solves_score_equations():
    generator = np.random.default_rng(0)
    x = np.sort(generator.normal(size=20_000))
    frame = pl.DataFrame(
        {"x": x, "y": generator.poisson(np.exp(x) * generator.gamma(2, 0.5, len(x)))}
    )
    fit = frame.cyclic.fit_glm("y", ["x"], family="negative_binomial", variance="model")
    mean, size = fit.predict(frame)["estimate"].to_numpy(), 1 / fit.statistics()["alpha"].item()
    columns, y = np.array([np.ones(len(x)), x]), frame["y"].to_numpy()
    np.testing.assert_allclose(columns @ ((y - mean) / (size + mean)), 0, atol=1e-6)
    information = (columns * (mean * size / (size + mean))) @ columns.T
    np.testing.assert_allclose(fit.covariance().drop("term"), np.linalg.inv(information))
    expected = stats.nbinom.logpmf(y, size, size / (size + mean)).sum()
    assert fit.statistics()["log_likelihood"].item() == pytest.approx(expected)
