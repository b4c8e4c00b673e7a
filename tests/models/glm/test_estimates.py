from datetime import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from scipy import optimize, special, stats

import polars_cyclic as cy
from polars_cyclic._models.glm.family import NegativeBinomial
from polars_cyclic._models.glm.inference import GLMEstimates

SEASON = cy.Cosinor("t", 12)


def assert_close(actual, expected, tolerance=1e-8):
    assert_frame_equal(actual, expected, rel_tol=tolerance, abs_tol=1e-11)


def build_matrix(rows):
    angle = 2 * np.pi * rows["t"].to_numpy() / 12
    return np.column_stack([np.ones(rows.height), rows["x"], np.cos(angle), np.sin(angle)])


def get_covariance(fit):
    return fit.covariance().drop("term").to_numpy()


def compute_log_density(family, rows, eta, extra):
    y = rows[family].to_numpy()
    if family == "binomial":
        return stats.binom.logpmf(y, rows["n"].to_numpy(), special.expit(eta))
    if family == "gaussian":
        return stats.norm.logpdf(y, eta, extra)
    if family == "poisson":
        return stats.poisson.logpmf(y, np.exp(eta))
    return stats.nbinom.logpmf(y, 1 / extra, 1 / (1 + extra * np.exp(eta)))


def test_fit_maximises_scipy_likelihood(rows, family, fit_family):
    fit = fit_family(rows, weights="w", offset="o", variance="model")
    statistics, x = fit.statistics().row(0, named=True), build_matrix(rows)
    extra = statistics.get("alpha") or np.sqrt(statistics["deviance"] / rows["w"].sum())
    actual = np.append(fit.coefficients()["estimate"], extra)

    def compute_likelihood(point):
        eta = x @ point[:-1] + rows["o"].to_numpy()
        return compute_log_density(family, rows, eta, point[-1]) @ rows["w"].to_numpy()

    assert statistics["log_likelihood"] == pytest.approx(compute_likelihood(actual), rel=1e-11)
    bic = np.log(rows["w"].sum()) * statistics["parameters"] - 2 * statistics["log_likelihood"]
    assert statistics["bic"] == pytest.approx(bic)
    slopes = [
        compute_likelihood(actual + step) - compute_likelihood(actual - step)
        for step in 1e-5 * np.eye(5)
    ]
    np.testing.assert_allclose(np.array(slopes) / 2e-5, 0, atol=1e-4)
    deviance = fit.residuals().select((pl.col("residual") ** 2 * pl.col("w")).sum()).item()
    assert deviance == pytest.approx(statistics["deviance"])


@pytest.mark.parametrize("alpha", [0.7, 1e-4])
def test_alpha_derivatives_match_finite_differences(alpha):
    eta, y = np.array([0.3, 3.0, 5.0]), np.array([0.0, 31.0, 120.0])

    def value(point):
        family = NegativeBinomial(alpha * np.exp(point[1]))
        return family.compute_likelihood_terms(eta + point[0], y, 1)[
            0
        ] + family.compute_likelihood_constant(y, 1)

    def score(point):
        return NegativeBinomial(alpha * np.exp(point[1])).compute_alpha_terms(eta + point[0], y)[1]

    _, first, second, shared = NegativeBinomial(alpha).compute_alpha_terms(eta, y)
    by_value, by_score = (optimize.approx_fprime([0, 0], f, 1e-5) for f in (value, score))
    np.testing.assert_allclose(first, by_value[:, 1], rtol=1e-3, atol=1e-8)
    np.testing.assert_allclose(np.array([shared, second]).T, -by_score, rtol=1e-3, atol=1e-8)


def test_negative_binomial_equals_poisson_without_overdispersion(rows):
    frame = rows.with_columns(y=pl.col("n") // 4 + 3)
    fits = [
        frame.cyclic.fit_glm("y", ["x"], family=family, variance="model")
        for family in ("poisson", "negative_binomial")
    ]
    assert fits[1].statistics()["alpha"].item() == 0
    assert_close(*(fit.coefficients() for fit in fits))


@pytest.mark.parametrize("options", [{"variance": "model"}, {"cluster": "id"}])
def test_weights_match_repeated_rows(rows, fit_family, options):
    repeated = rows[np.repeat(np.arange(rows.height), rows["w"])]
    weighted = fit_family(rows, weights="w", **options)
    assert_close(weighted.coefficients(), fit_family(repeated, **options).coefficients())
    assert_close(weighted.curve(), fit_family(repeated, **options).curve())


@pytest.mark.parametrize("group", [pl.col("g"), pl.col("w") / 8, pl.col("g").cast(pl.Categorical)])
def test_deduplication_preserves_coefficients(rows, group):
    frame = rows.sample(6_000, with_replacement=True, seed=0).with_columns(pl.col("t").ceil())
    distinct = 1 + pl.int_range(pl.len()) * 1e-15
    merged, unmerged = (
        frame.cyclic.fit_glm("flag", [group, cy.PeriodicCS("t", 12)], weights=w, variance="robust")
        for w in (None, distinct)
    )
    assert_close(merged.coefficients(), unmerged.coefficients(), 1e-7)


def test_sampled_warm_start_solves_score_equations():
    generator, size = np.random.default_rng(0), 200_000
    frame = pl.DataFrame({"t": generator.uniform(0, 12, size), "x": generator.normal(size=size)})
    y = generator.random(size) < special.expit(frame["x"].to_numpy())
    fit = frame.with_columns(y=y).cyclic.fit_glm("y", ["x", SEASON])
    residual = fit.residuals("response")["residual"].to_numpy()
    np.testing.assert_allclose(residual @ build_matrix(frame), 0, atol=1e-6)


@pytest.mark.parametrize("cluster", ["id", None])
def test_sandwich_matches_direct_computation(rows, cluster):
    fit = rows.cyclic.fit_glm(
        "poisson", ["x", SEASON], family="poisson", cluster=cluster, variance="robust"
    )
    x = build_matrix(rows)
    mean = np.exp(x @ fit.coefficients()["estimate"].to_numpy())
    scores = x * (rows["poisson"].to_numpy() - mean)[:, None]
    if cluster:
        scores = np.array([scores[rows["id"].to_numpy() == g].sum(axis=0) for g in range(8)])
    influence = scores @ np.linalg.inv((x.T * mean) @ x)
    np.testing.assert_allclose(get_covariance(fit), influence.T @ influence, rtol=1e-7)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_jackknife_matches_refits(rows, fit_family):
    fit = fit_family(rows, cluster="id", variance="jackknife")
    refits = np.array(
        [fit_family(rows.filter(pl.col("id") != g)).coefficients()["estimate"] for g in range(8)]
    )
    expected = np.cov(refits.T) * 49 / 8
    np.testing.assert_allclose(get_covariance(fit), expected, rtol=1e-6)
    row = fit.coefficients().row(1, named=True)
    assert row["conf_high"] == pytest.approx(
        row["estimate"] + stats.t.ppf(0.975, 7) * row["std_error"]
    )
    season = fit.coefficients()["estimate"].to_numpy()[2:]
    statistic = season @ np.linalg.solve(expected[2:, 2:], season) * 6 / 14
    assert fit.test_seasonality().row(0)[1:5] == pytest.approx(
        (statistic, 2, stats.f.sf(statistic, 2, 6), 6), rel=1e-5
    )


@pytest.mark.parametrize(
    ("response", "cycle", "options", "expected"),
    [
        ("flag", 12, {}, ("model", 400)),
        ("flag", 12, {"cluster": "id"}, ("corrected", 8)),
        ("flag", 12, {"cluster": pl.col("t").ceil() % 50}, ("corrected", 50)),
        ("flag", 12, {"cluster": pl.lit(1)}, ("model", 1)),
        ("flag", 12, {"variance": "jackknife"}, ("jackknife", 400)),
        ("gaussian", 12, {"family": "gaussian"}, ("model", 400)),
        ("poisson", 12, {"family": "poisson"}, ("model", 400)),
        ("binomial", 12, {"trials": "n"}, ("model", 400)),
    ],
)
def test_auto_variance_selects_method_and_clusters(rows, response, cycle, options, expected):
    fit = rows.cyclic.fit_glm(response, [cy.Cosinor("t", cycle)], **options)
    assert fit.statistics().select("variance", "clusters").row(0) == expected


def test_auto_variance_scales_by_dispersion(rows):
    scaled, plain = (
        rows.cyclic.fit_glm("negative_binomial", ["x"], family="poisson", variance=variance)
        for variance in ("auto", "model")
    )
    ratio = (plain.residuals("pearson")["residual"] ** 2).sum() / 398
    np.testing.assert_allclose(get_covariance(scaled), ratio * get_covariance(plain))


def test_likelihood_ratio_matches_nested_fits(rows, fit_family):
    grouped = cy.Cosinor("t", 12, by="g")
    full, shared, flat = (
        fit_family(rows, terms, variance="model") for terms in ([grouped], ["g", SEASON], ["g"])
    )
    for test, smaller, df in [
        (full.test_groups(method="lrt"), shared, 2),
        (full.test_seasonality(method="lrt"), flat, 4),
        (full.test(grouped, method="lrt"), flat, 4),
    ]:
        gain = (full.statistics()["log_likelihood"] - smaller.statistics()["log_likelihood"]).item()
        assert test.select("statistic", "df").row(0) == pytest.approx((2 * gain, df), rel=1e-7)


def test_gaussian_seasonality_matches_anova(rows):
    fit = rows.head(15).cyclic.fit_glm("gaussian", [cy.Steps("t", 12, 3)], family="gaussian")
    steps = rows.head(15).group_by(pl.col("t") % 12 // 4).agg("gaussian")["gaussian"]
    expected = stats.f_oneway(*steps.to_list())
    assert fit.test_seasonality().select("statistic", "p_value").row(0) == pytest.approx(expected)


def test_gaussian_score_statistic_uses_null_variance(rows):
    full, null = (
        rows.head(15).cyclic.fit_glm("gaussian", terms, family="gaussian")
        for terms in ([SEASON], [])
    )
    full_squares, null_squares = (fit.statistics()["deviance"].item() for fit in (full, null))
    expected = (null_squares - full_squares) / (null_squares / 14)
    assert full.test_seasonality(method="score")["statistic"].item() == pytest.approx(expected)


def test_seasonality_uses_five_knots_after_aic(rows):
    chosen, fixed = (rows.cyclic.fit_glm("flag", [cy.PeriodicCS("t", 12, k)]) for k in ("aic", 5))
    assert len(chosen.terms["t_pcs_12"].knots) != 5
    for method in ("score", "lrt", "wald"):
        assert_close(chosen.test_seasonality(method=method), fixed.test_seasonality(method=method))


@pytest.mark.parametrize("transformed", [pl.col("x") + 2000, pl.col("x") * 1e-9, pl.col("x") + 1e7])
def test_fit_is_invariant_to_covariate_shift_and_scale(rows, fit_family, transformed):
    other = rows.with_columns(transformed)
    fit, refit = fit_family(rows), fit_family(other)
    assert_close(refit.test("x"), fit.test("x"), 1e-6)
    assert_close(refit.predict(other).drop("x"), fit.predict(rows).drop("x"), 1e-6)


@settings(max_examples=15)
@given(origin=st.floats(-1e4, 1e4), harmonics=st.integers(1, 3))
def test_cosinor_is_invariant_to_origin(rows, origin, harmonics):
    fits = (
        rows.cyclic.fit_glm("flag", [cy.Cosinor("t", cy.Cycle(12, origin=start), harmonics)])
        for start in (0, origin)
    )
    assert_close(*(fit.predict(rows) for fit in fits))


def test_cosinor_distinguishes_first_and_last_month():
    months = pl.DataFrame({"m": range(1, 13)})
    frame = months.with_columns(y=((pl.col("m") - 4) * np.pi / 6).cos())
    fit = frame.cyclic.fit_glm("y", [cy.Cosinor("m", 12)], family="gaussian")
    assert fit.predict(months)["estimate"].gather([0, 11]).to_list() == pytest.approx([0, -0.5])


@pytest.mark.parametrize("peak", [1, 3, 9, 15, 21, 23])
def test_peak_is_found_in_every_quadrant(peak):
    times = pl.datetime_range(
        datetime(2024, 3, 8), datetime(2024, 3, 12), "1h", eager=True, time_zone="America/New_York"
    )
    frame = pl.DataFrame({"at": times, "hour": times.dt.hour()})
    frame = frame.with_columns(y=10 + 2 * ((pl.col("hour") - peak) * np.pi / 12).cos())
    for term in (cy.Cosinor("hour", 24), cy.Cosinor("at", "1d")):
        table = frame.cyclic.fit_glm("y", [term], family="gaussian").peaks()
        assert table["estimate"].to_list() == pytest.approx(
            [peak, (peak + 12) % 24, 2, 10, 2, peak]
        )
    assert table["when"][0] == f"{peak:02}:00"


def test_group_curve_matches_separate_fit(rows):
    both = rows.cyclic.fit_glm("flag", [cy.Cosinor("t", 12, by="g")])
    alone = rows.filter(g="b").cyclic.fit_glm("flag", [SEASON])
    assert_close(both.curve().filter(g="b").drop("g"), alone.curve())
    assert_close(both.peaks().filter(g="b").drop("g"), alone.peaks(), 1e-6)


def test_origin_sensitivity_matches_refit(rows):
    fit = rows.cyclic.fit_glm("flag", [cy.PeriodicRCS("t", 12)])
    table = fit.origin_sensitivity(origins=4, points=13).filter(origin=3)
    other = rows.cyclic.fit_glm("flag", [cy.PeriodicRCS("t", cy.Cycle(12, origin=3))])
    expected = other.predict(table.select(t="gap"))
    assert_close(table.select("estimate", "std_error"), expected.select("estimate", "std_error"))
    assert table["difference"].abs().max() > 0.01


def test_joint_test_with_few_clusters_allows_for_their_differences():
    # The three clusters peak a third of a cycle apart: only their imbalance looks like a season.
    cluster, t = np.divmod(np.arange(3 * 240), 240)
    mean = 50 * np.exp((0.4 + 0.15 * cluster) * np.cos(2 * np.pi * (t / 12 - cluster / 3)))
    frame = pl.DataFrame({"id": cluster, "t": t, "y": np.random.default_rng(0).poisson(mean)})
    clustered, independent = (
        frame.cyclic.fit_glm("y", [SEASON], family="poisson", **options)
        for options in ({"cluster": "id"}, {"variance": "model"})
    )
    assert independent.test_seasonality()["p_value"].item() < 1e-10
    assert clustered.test_seasonality()["p_value"].item() > 0.3


@pytest.mark.parametrize(("design_effect", "expected"), [(9, 0.5), (1e-4, np.exp(-9))])
def test_version_1_joint_test_takes_weaker_of_model_and_rao_scott(design_effect, expected):
    estimates = GLMEstimates(
        event_type_indices=(None, None),
        names=("a", "b"),
        terms=("a", "b"),
        values=np.array([3.0, 3.0]),
        estimable=np.ones(2, bool),
        covariance=np.full((2, 2), design_effect, float),
        model_covariance=np.eye(2),
        method="jackknife",
        is_automatic=True,
        cluster_count=2,
    )
    assert estimates.run_wald_test(np.eye(2)).p_value == pytest.approx(expected)
