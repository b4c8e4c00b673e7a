"""The default variance on rows that are correlated in time."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import signal

import polars_cyclic as cy

WEEKLY = cy.Cosinor("week", 52)


@pytest.fixture(scope="module")
def weeks():
    """Ten years of a strongly autocorrelated series without a season."""
    generator, index = np.random.default_rng(0), np.arange(520)
    latent = signal.lfilter([1], [1, -0.8], generator.normal(0, 0.6, 520))
    columns = {"t": index + 1, "year": index // 52, "week": index % 52 + 1, "gaussian": latent}
    counts = generator.poisson(30 * np.exp(0.3 * latent))
    return pl.DataFrame(columns).with_columns(binomial=latent > 0, poisson=counts)


def fit_counts(rows, term=WEEKLY, **options):
    return rows.cyclic.fit_glm("poisson", [term], **{"family": "poisson"} | options)


def get_std_errors(fit):
    return fit.coefficients()["std_error"].to_numpy()


def test_gaussian_errors_match_autoregressive_spectrum(weeks):
    fit = weeks.cyclic.fit_glm("gaussian", [cy.Cosinor("t", 52)], family="gaussian")
    spectrum = 0.36 / np.abs(1 - 0.8 * np.exp(2j * np.pi * np.array([0, 1, 1]) / 52)) ** 2
    np.testing.assert_allclose(get_std_errors(fit), np.sqrt(spectrum * [1, 2, 2] / 520), rtol=0.25)


@pytest.mark.parametrize("family", ["binomial", "poisson", "quasipoisson", "negative_binomial"])
def test_autocorrelation_widens_errors_and_selects_wald_test(weeks, family):
    response = "binomial" if family == "binomial" else "poisson"
    default, independent = (
        weeks.cyclic.fit_glm(response, [cy.Cosinor("t", 52)], family=family, variance=variance)
        for variance in ("auto", "robust")
    )
    assert (get_std_errors(default) > 1.6 * get_std_errors(independent)).all()
    assert default.test_seasonality().select("method", "variance").row(0) == (
        "wald",
        "model+shocks",
    )


@pytest.mark.parametrize("layout", ["ascending", "descending", "repeated", "lazy"])
def test_week_numbers_in_time_order_match_times(weeks, layout):
    rows = {
        "ascending": weeks,
        "descending": weeks.reverse(),
        "repeated": weeks[np.arange(520).repeat(5)],
        "lazy": weeks.lazy(),
    }[layout]
    with cy.Config(memory=40_000 if layout == "lazy" else "1GB"):
        fit, expected = fit_counts(rows), fit_counts(rows, cy.Cosinor("t", 52, name=WEEKLY.name))
        assert_frame_equal(fit.coefficients(), expected.coefficients())
        assert_frame_equal(
            fit.test_seasonality(method="lrt"), expected.test_seasonality(method="lrt")
        )
    assert_frame_equal(fit.predict(weeks.tail(52), by=[]), expected.predict(weeks.tail(52), by=[]))


@pytest.mark.parametrize("order", ["week", "gaussian"])
def test_overdispersed_counts_without_time_order_need_cluster(weeks, order):
    rows = weeks.sort(order)
    with pytest.raises(cy.DataError, match=r"(?s)overdispersed.*'week'.*cluster="):
        fit_counts(rows)
    clustered = fit_counts(rows, cluster="year")
    assert_frame_equal(clustered.coefficients(), fit_counts(weeks, cluster="year").coefficients())


def test_poisson_counts_without_time_order_use_model_variance(weeks):
    rows = weeks.sort("week").with_columns(poisson=np.random.default_rng(0).poisson(30, 520))
    assert fit_counts(rows).test_seasonality().select("method", "variance").row(0) == (
        "score",
        "model",
    )


@pytest.mark.parametrize("is_balanced", [True, False])
def test_cluster_levels_are_not_shocks(is_balanced):
    generator = np.random.default_rng(0)
    subject = np.arange(1_000).repeat(24 if is_balanced else 3)
    t = np.tile(np.arange(24), 1_000) if is_balanced else generator.uniform(0, 48, 3_000)
    y = generator.normal(0, 2, 1_000)[subject] + generator.normal(size=len(t))
    rows = pl.DataFrame({"id": subject, "t": t, "y": y})
    default, robust = (
        rows.cyclic.fit_glm(
            "y", [cy.Cosinor("t", 12)], family="gaussian", cluster="id", variance=variance
        )
        for variance in ("auto", "robust")
    )
    np.testing.assert_allclose(get_std_errors(default), get_std_errors(robust), rtol=0.05)


def test_shocks_common_to_clusters_widen_errors(weeks):
    generator = np.random.default_rng(1)
    rows = weeks.join(
        pl.DataFrame({"id": range(20), "level": generator.gamma(2, 0.5, 20)}), how="cross"
    )
    mean = rows["level"] * (0.3 * rows["gaussian"]).exp() * 10
    rows, term = rows.with_columns(poisson=generator.poisson(mean)), cy.Cosinor("t", 52)
    errors = get_std_errors(fit_counts(rows, term, cluster="id"))
    expected = 0.3 * np.sqrt(0.36 / np.abs(1 - 0.8 * np.exp(2j * np.pi / 52)) ** 2 * 2 / 520)
    np.testing.assert_allclose(errors[1:], expected, rtol=0.3)
    with cy.Config(memory="300kB"):
        np.testing.assert_allclose(
            get_std_errors(fit_counts(rows.lazy(), term, cluster="id")), errors
        )


def test_negative_binomial_alpha_is_not_taken_as_independent_noise(weeks):
    rows = weeks.with_columns(odd=pl.col("t") % 2)
    poisson, negative_binomial = (
        rows.cyclic.fit_glm("poisson", ["odd", cy.Cosinor("t", 52)], family=family)
        for family in ("poisson", "negative_binomial")
    )
    np.testing.assert_allclose(
        get_std_errors(negative_binomial), get_std_errors(poisson), rtol=0.15
    )
