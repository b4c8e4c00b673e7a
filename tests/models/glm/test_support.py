"""Unobserved phases, levels without variation, and the quasipoisson family."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import polars_cyclic as cy

SITES = pl.DataFrame({"site": list("aabbcc"), "y": [2, 4, 5, 7, 0, 0]})
HOURLY_STEPS = cy.Steps("hour", 24, 24, name="hour_step")


@pytest.fixture(scope="module")
def office_hours():
    hours = pl.DataFrame({"hour": list(range(9, 17)) * 10})
    return hours.with_columns(y=pl.when(pl.col("hour") == 12).then(300).otherwise(200))


@pytest.fixture(scope="module")
def zero_filled():
    """Twenty days of hourly counts, which are 0 outside hours 9-16."""
    hour, generator = np.tile(np.arange(24), 20), np.random.default_rng(0)
    mean = np.where((hour >= 9) & (hour <= 16), 20 + 15 * (hour == 12), 0)
    columns = {"day": np.arange(480) // 24, "hour": hour, "x": generator.normal(size=480)}
    return pl.DataFrame(columns).with_columns(y=generator.poisson(mean))


def get_peak(fit, quantity, term=None):
    return fit.peaks(term).filter(quantity=quantity).row(0, named=True)


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
def test_unobserved_phases_have_no_estimate(office_hours, family, tmp_path):
    original = office_hours.cyclic.fit_glm("y", [cy.Cosinor("hour", 24, 2)], family=family)
    original.save(tmp_path / "fit.json")
    for fit in (original, cy.load(tmp_path / "fit.json")):
        peak = get_peak(fit, "peak")
        assert 9 <= peak["conf_low"] <= peak["estimate"] <= peak["conf_high"] <= 16.1
        assert peak["estimate"] == pytest.approx(12, abs=0.5)
        assert get_peak(fit, "mesor")["estimate"] is None
        curve = fit.curve(at=range(24)).drop_nulls("estimate")
        assert curve["gap"].round().to_list() == list(range(9, 17))
        assert_allclose(curve["estimate"], fit.predict(office_hours.head(8))["estimate"])
        with pytest.raises(cy.DataError, match=r"no data at or near.*: 1 row, such as\n  hour=0"):
            fit.predict(pl.DataFrame({"hour": [12, 0]}))
        with pytest.raises(cy.DataError, match="no data at or near"):
            fit.score(pl.DataFrame({"hour": [0], "y": [1]}))


def test_extreme_at_edge_of_observed_phases_is_null(office_hours):
    rows = office_hours.with_columns(y=10 + ((pl.col("hour") - 12) * np.pi / 12).cos())
    peaks = rows.cyclic.fit_glm("y", [cy.Cosinor("hour", 24)], family="gaussian").peaks()
    assert peaks["estimate"].head(3).to_list() == [pytest.approx(12), None, None]


@pytest.mark.parametrize(("point_count", "harmonics"), [(3, 1), (4, 1), (12, 5)])
def test_evenly_spaced_phases_support_whole_cycle(point_count, harmonics):
    rows = pl.DataFrame({"t": range(3 * point_count)}).with_columns(y=pl.col("t") % 5)
    fit = rows.cyclic.fit_glm("y", [cy.Cosinor("t", point_count, harmonics)], family="gaussian")
    assert fit.curve()["estimate"].null_count() == 0


def test_each_group_has_its_own_observed_phases():
    rows = pl.DataFrame(
        {"hour": [*range(9, 17), *range(24)] * 3, "shop": list("a" * 8 + "b" * 24) * 3}
    )
    rows = rows.with_columns(y=pl.int_range(pl.len()) % 7)
    fit = rows.cyclic.fit_glm("y", [cy.Cosinor("hour", 24, by="shop")], family="poisson")
    assert fit.curve(at=[0])["estimate"].is_null().to_list() == [True, False]


def test_other_terms_are_averaged_over_observed_phases(office_hours):
    rows = office_hours.with_columns(day=pl.int_range(pl.len()) // 8)
    terms = [cy.Cosinor("hour", 24, 2), cy.Cosinor("day", 5)]
    curve = rows.cyclic.fit_glm("y", terms, family="poisson").curve("day")
    assert_allclose(curve["estimate"], rows["y"].mean(), rtol=0.03)


@pytest.mark.parametrize("weekdays", [[1, 2, 3, 4, 5], [2, 3, 6]])
@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gaussian"])
def test_steps_without_rows_give_observed_means(weekdays, family):
    days = pl.DataFrame({"day": pl.date_range(date(2024, 1, 1), date(2024, 3, 31), eager=True)})
    weekday = pl.col("day").dt.weekday()
    rows = days.filter(weekday.is_in(weekdays)).with_columns(
        y=3 * weekday + pl.col("day").dt.day() % 4
    )
    fit = rows.cyclic.fit_glm("y", [cy.Steps("day", "1w", 7)], family=family)
    assert_allclose(
        fit.predict(rows)["estimate"], rows.select(pl.col("y").mean().over(weekday))["y"]
    )
    assert fit.coefficients()["estimate"].null_count() == 7 - len(weekdays)
    assert fit.test_seasonality()["df"].item() == len(weekdays) - 1
    peaks = fit.peaks()["estimate"]
    assert (peaks[0] // 1, peaks[1] // 1) == (weekdays[-1] - 1, weekdays[0] - 1)
    with pytest.raises(cy.DataError, match="no data at or near"):
        fit.predict(days)


@pytest.mark.parametrize(
    "options", [{}, {"cluster": "day"}, {"variance": "jackknife", "cluster": "day"}]
)
def test_zero_steps_match_fit_without_their_rows(zero_filled, options):
    open_rows = zero_filled.filter(pl.col("hour").is_between(9, 16))
    fit = zero_filled.cyclic.fit_glm("y", ["x", HOURLY_STEPS], family="poisson", **options)
    expected = open_rows.with_columns(
        pl.format("h{}", pl.col("hour") + 10).alias("level")
    ).cyclic.fit_glm("y", ["x", "level"], family="poisson", **options)
    assert_allclose(
        fit.coefficients()["estimate"].drop_nulls(), expected.coefficients()["estimate"]
    )
    if "variance" in options:
        assert_allclose(
            fit.coefficients()["std_error"].drop_nulls(), expected.coefficients()["std_error"]
        )
    for name in ("log_likelihood", "deviance"):
        assert fit.statistics()[name].item() == pytest.approx(expected.statistics()[name].item())
    night = fit.predict(zero_filled).filter(hour=3)
    assert night.select("estimate", "conf_low", "conf_high", "pred_high").unique().rows() == [
        (0, 0, None, None)
    ]
    totals = fit.predict(zero_filled, by="day")
    assert totals["estimate"].sum() == pytest.approx(zero_filled["y"].sum())
    assert totals["pred_high"].null_count() == 0
    assert fit.curve(at=[3.5]).select("estimate", "conf_low", "conf_high").row(0) == (0, 0, None)
    assert get_peak(fit, "peak")["estimate"] == pytest.approx(12.5)
    trough = get_peak(fit, "trough")
    assert (trough["conf_low"], trough["conf_high"]) == pytest.approx((17, 9))
    assert get_peak(fit, "amplitude")["estimate"] is None


def test_zero_steps_are_evidence_of_seasonality(zero_filled, tmp_path):
    rows = zero_filled.with_columns(y=5 * pl.col("hour").is_between(9, 16))
    fit = rows.cyclic.fit_glm("y", [HOURLY_STEPS], family="poisson", variance="model")
    fit.save(tmp_path / "fit.json")
    for method in ("score", "lrt", "wald"):
        test = cy.load(tmp_path / "fit.json").test_seasonality(method=method)
        assert test.select("statistic", "df").row(0) == pytest.approx((2 * 800 * np.log(3), 23))


def test_zero_steps_out_of_core_match_in_memory(zero_filled):
    def compute_results():
        fit = zero_filled.lazy().cyclic.fit_glm(
            "y", [HOURLY_STEPS], family="poisson", cluster="day"
        )
        return fit.coefficients(), fit.test_seasonality(), fit.cross_validate(4, 1)

    with cy.Config(memory=40_000):
        spilled = compute_results()
    for actual, expected in zip(spilled, compute_results(), strict=True):
        assert_frame_equal(actual, expected, abs_tol=1e-8)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negative_binomial"])
def test_level_with_only_zeros_has_mean_zero(family):
    fit = SITES.cyclic.fit_glm("y", ["site"], family=family)
    assert fit.coefficients()["estimate"].to_list() == [
        pytest.approx(np.log(3)),
        pytest.approx(np.log(2)),
        None,
    ]
    assert_allclose(fit.predict(SITES)["estimate"], [3, 3, 6, 6, 0, 0])
    assert fit.predict(SITES, by="site").row(2) == ("c", 0, None, 0, None, 0, None)
    for residual_kind in ("deviance", "pearson", "response"):
        assert fit.residuals(residual_kind)["residual"].tail(2).to_list() == [0, 0]
    assert fit.score(SITES)["mean_squared_error"].item() == pytest.approx(4 / 6)
    assert fit.score(SITES.with_columns(y=1))["mean_deviance"].item() == np.inf


def test_likelihood_ratio_includes_level_with_only_zeros():
    fit = SITES.cyclic.fit_glm("y", ["site"], family="poisson", variance="model")
    full, null = (stats.poisson.logpmf(SITES["y"], m).sum() for m in ([3, 3, 6, 6, 0, 0], 3))
    test = fit.test("site", method="lrt")
    assert test.select("statistic", "df").row(0) == pytest.approx((2 * (full - null), 2))
    assert fit.statistics()["aic"].item() == pytest.approx(6 - 2 * full)


def test_reference_level_with_only_zeros_is_replaced():
    rows = SITES.with_columns(pl.col("y").reverse())
    fit = rows.cyclic.fit_glm("y", ["site"], family="poisson")
    assert fit.coefficients().select("term", pl.col("ratio").round(6)).rows() == [
        ("intercept", 6),
        ("site[a]", None),
        ("site[c]", 0.5),
    ]
    assert_allclose(fit.predict(rows)["estimate"], [0, 0, 6, 6, 3, 3])


def test_binomial_levels_reach_both_bounds():
    rows = pl.DataFrame({"site": list("aabbccdd"), "y": [0, 0, 1, 3, 4, 4, 1, 1], "n": 4})
    fit = rows.cyclic.fit_glm("y", ["site"], trials="n")
    assert_allclose(fit.predict(rows)["estimate"], np.repeat([0, 0.5, 1, 0.25], 2))
    assert_allclose(fit.predict(rows, by="site")["estimate"], [0, 4, 8, 2])
    assert fit.predict(rows).select("conf_low", "conf_high").row(4) == (None, 1)


def test_group_with_only_zeros_has_zero_curve(rows):
    frame = rows.with_columns(
        g=pl.when(pl.col("id") == 0).then(pl.lit("A0")).otherwise("g"),
        poisson=pl.col("poisson") * (pl.col("id") > 0),
    )
    fit, expected = (
        data.cyclic.fit_glm(
            "poisson", [cy.Cosinor("t", 12, by="g")], family="poisson", variance="model"
        )
        for data in (frame, frame.filter(pl.col("id") > 0))
    )
    assert fit.curve().filter(g="A0")["estimate"].unique().to_list() == [0]
    assert_frame_equal(fit.curve().filter(pl.col("g") != "A0"), expected.curve())
    assert_frame_equal(fit.peaks().filter(pl.col("g") != "A0"), expected.peaks())
    assert_frame_equal(fit.test_groups(), expected.test_groups())


def test_curve_averages_groups_with_replaced_reference(zero_filled):
    rows = zero_filled.filter(pl.col("hour").is_between(9, 16)).with_columns(
        shop=pl.when(pl.col("day") < 2)
        .then(pl.lit("a"))
        .otherwise(pl.format("b{}", pl.col("day") // 15)),
        y=pl.col("y") * (pl.col("day") >= 2),
    )
    terms = [cy.Steps("hour", 24, 24, by="shop"), cy.Cosinor("day", 5)]
    actual, expected = (
        data.cyclic.fit_glm("y", terms, family="poisson", variance="model").curve("day")
        for data in (rows, rows.filter(pl.col("day") >= 2))
    )
    assert_frame_equal(actual, expected)


def test_holiday_with_only_zeros_has_mean_zero():
    days = pl.DataFrame({"day": pl.date_range(date(2024, 12, 20), date(2024, 12, 29), eager=True)})
    rows = days.with_columns(y=4 * (pl.col("day").dt.day() != 25))
    fit = rows.cyclic.fit_glm("y", [cy.Holidays("day", [date(2024, 12, 25)])], family="poisson")
    assert_allclose(fit.predict(rows)["estimate"], rows["y"])


def test_quasipoisson_fits_non_integers():
    rows = pl.DataFrame({"y": [1.5, 2.5, 5.0]})
    fit = rows.cyclic.fit_glm("y", family="quasipoisson")
    dispersion = ((rows["y"] - 3) ** 2 / 3).sum() / 2
    estimate, std_error, high = (
        fit.coefficients().select("estimate", "std_error", "conf_high").row(0)
    )
    assert (estimate, std_error) == pytest.approx((np.log(3), np.sqrt(dispersion / 9)))
    assert high == pytest.approx(estimate + stats.t.ppf(0.975, 2) * std_error)
    assert fit.statistics().select("aic", "dispersion").row(0) == (None, pytest.approx(dispersion))
    with pytest.raises(cy.DataError, match="quasipoisson"):
        rows.cyclic.fit_glm("y", family="poisson")
    with pytest.raises(cy.ArgumentError, match="no likelihood"):
        cy.compare(first=fit, second=fit)


@pytest.mark.parametrize("options", [{}, {"cluster": "id"}, {"variance": "model"}])
def test_quasipoisson_is_equivariant_to_response_unit(rows, options):
    fit, scaled = (
        rows.cyclic.fit_glm(
            pl.col("negative_binomial") * unit,
            ["x", cy.Cosinor("t", 12)],
            family="quasipoisson",
            **options,
        )
        for unit in (1.0, 0.001)
    )
    assert_frame_equal(fit.coefficients().tail(3), scaled.coefficients().tail(3))
    for method in ("score", "lrt", "wald"):
        assert_frame_equal(fit.test("x", method=method), scaled.test("x", method=method))
    prediction = fit.predict(rows)
    assert_allclose(prediction["pred_high"], 1000 * scaled.predict(rows)["pred_high"])
    is_covered = rows["negative_binomial"].is_between(
        prediction["pred_low"], prediction["pred_high"]
    )
    assert 0.92 < is_covered.mean() < 0.99
