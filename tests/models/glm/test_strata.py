"""The conditional Poisson model, against the Poisson model with a coefficient for each stratum."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import polars_cyclic as cy

TERMS = ["x", cy.Cosinor("t", 12)]


@pytest.fixture(scope="module")
def matched(rows):
    """Forty sets of ten rows, each within one cluster."""
    frame = rows.sort("id").with_columns(index=pl.int_range(pl.len()))
    return frame.with_columns(
        set=pl.format("s{}", pl.col("index") // 10), site=pl.col("index") // 50
    )


def fit_both(rows, family="poisson", **options):
    conditional = rows.cyclic.fit_glm("poisson", TERMS, family=family, strata="set", **options)
    return conditional, rows.cyclic.fit_glm("poisson", [*TERMS, "set"], family=family, **options)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
@pytest.mark.parametrize(
    "options", [{"variance": "model"}, {"variance": "robust", "cluster": "site"}]
)
def test_strata_match_indicator_columns(matched, family, options):
    conditional, full = fit_both(matched, family, weights="w", offset="o", **options)
    assert_frame_equal(conditional.coefficients(), full.coefficients()[1:4])
    for method in ("wald", "score", "lrt"):
        assert_frame_equal(
            conditional.test_seasonality(method=method), full.test_seasonality(method=method)
        )
    assert_frame_equal(conditional.residuals(), full.residuals())
    assert conditional.statistics()["deviance"].item() == pytest.approx(
        full.statistics()["deviance"].item()
    )
    link = full.curve(scale="link")["estimate"]
    assert_allclose(conditional.curve(scale="link")["estimate"], link - link[1:].mean(), atol=1e-7)
    assert_frame_equal(conditional.peaks().head(3), full.peaks().head(3))


def test_log_likelihood_is_multinomial(matched):
    fit = fit_both(matched)[0]
    totals = matched.group_by("set").agg(pl.col("poisson").sum())["poisson"]
    joint = stats.poisson.logpmf(matched["poisson"], fit.residuals()["fitted"]).sum()
    expected = joint - stats.poisson.logpmf(totals, totals).sum()
    statistics = fit.statistics().select("log_likelihood", "parameters", "strata").row(0)
    assert statistics == pytest.approx((expected, 3, 40))


def test_jackknife_leaves_out_whole_strata(matched):
    rows = matched.head(80)
    refits = [
        rows.filter(pl.col("set") != name).cyclic.fit_glm(
            "poisson", TERMS, family="poisson", strata="set"
        )
        for name in rows["set"].unique()
    ]
    expected = np.std([refit.coefficients()["estimate"] for refit in refits], axis=0) * np.sqrt(7)
    fit = rows.cyclic.fit_glm(
        "poisson", TERMS, family="poisson", strata="set", variance="jackknife"
    )
    assert_allclose(fit.coefficients()["std_error"], expected, rtol=1e-6)


def test_matched_pairs_give_mcnemar_estimate():
    """Of 6,000 pairs, 3,000 have an exposed case, 1,000 an exposed control, and 500 no case."""
    is_case_exposed = np.repeat([1, 0, 1, 1], [3_000, 1_000, 1_500, 500])
    is_control_exposed = np.repeat([0, 1, 1, 0], [3_000, 1_000, 1_500, 500])
    rows = pl.DataFrame(
        {
            "pair": np.tile(np.arange(6_000), 2),
            "exposed": np.append(is_case_exposed, is_control_exposed),
            "case": np.arange(12_000) < 5_500,
        }
    )
    fit = rows.cyclic.fit_glm(
        "case", ["exposed"], family="poisson", strata="pair", variance="model"
    )
    expected = np.log(3), np.sqrt(1 / 3_000 + 1 / 1_000)
    assert fit.coefficients().select("estimate", "std_error").rows() == [pytest.approx(expected)]
    assert fit.statistics()["strata"].item() == 5_500


@pytest.mark.parametrize("term", [TERMS[1], cy.PeriodicCS("t", 12, 8, penalty="reml")])
def test_out_of_core_and_loaded_fits_match(matched, term, tmp_path):
    def fit_rows(rows):
        return rows.cyclic.fit_glm("poisson", ["x", term], family="poisson", strata="set")

    with cy.Config(memory=100_000):
        fit_rows(matched.lazy()).save(tmp_path / "fit.json")
    loaded, expected = cy.load(tmp_path / "fit.json"), fit_rows(matched)
    assert_frame_equal(loaded.curve(), expected.curve(), rel_tol=1e-4)
    assert_frame_equal(loaded.test_seasonality(), expected.test_seasonality(), rel_tol=1e-4)
    with pytest.raises(cy.ArgumentError, match="levels of the strata"):
        loaded.predict(matched)


def test_default_variance_allows_for_fitted_totals():
    generator, t = np.random.default_rng(0), np.arange(2_000)
    y = generator.poisson(100 * generator.gamma(25, 1 / 25, len(t)))
    rows = pl.DataFrame(
        {"t": t, "pair": t // 14 * 7 + t % 7, "x": generator.normal(size=len(t)), "y": y}
    )
    default, quasi = (
        rows.cyclic.fit_glm(
            "y", ["x", cy.Cosinor("t", 28)], strata="pair", **options
        ).coefficients()
        for options in ({"family": "poisson"}, {"family": "quasipoisson", "variance": "model"})
    )
    assert default["std_error"][0] == pytest.approx(quasi["std_error"][0], rel=0.1)


def test_spline_curve_is_relative_to_its_mean(matched):
    term, options = cy.RCS("x", 4), {"family": "poisson", "variance": "model"}
    conditional = matched.cyclic.fit_glm("poisson", [term], strata="set", **options)
    full = matched.cyclic.fit_glm("poisson", [term, "set"], **options)
    actual, expected = (
        fit.curve("x", at=matched["x"], scale="link")["estimate"] for fit in (conditional, full)
    )
    assert_allclose(actual, expected - expected.mean(), atol=1e-7)


def test_invalid_use_of_strata_is_refused(matched):
    fit, options = fit_both(matched)[0], {"family": "poisson", "strata": "set"}
    for call in (lambda: fit.predict(matched), lambda: fit.score(matched), fit.cross_validate):
        with pytest.raises(cy.ArgumentError, match="strata"):
            call()
    with pytest.raises(cy.FitError, match="site is constant within"):
        matched.cyclic.fit_glm("poisson", ["x", "site"], **options)
    with pytest.raises(cy.ArgumentError, match="poisson or quasipoisson"):
        matched.cyclic.fit_glm("flag", ["x"], strata="set")
    with pytest.raises(cy.ArgumentError, match="at least one covariate"):
        matched.cyclic.fit_glm("poisson", **options)
    with pytest.raises(cy.DataError, match="'set' is null: 10 rows"):
        matched.with_columns(pl.col("set").replace("s3", None)).cyclic.fit_glm(
            "poisson", TERMS, **options
        )
