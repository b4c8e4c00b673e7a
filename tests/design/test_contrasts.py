"""Contrasts, curves of RCS terms, and differences between the peaks of groups."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy

COLUMNS = ["estimate", "std_error", "conf_low", "conf_high"]


@pytest.fixture(scope="module")
def history():
    random = np.random.default_rng(0)
    subjects = pl.DataFrame({"site": [*"abc"] * 40, "dose": random.uniform(0, 2, 120)})
    return cy.simulate(subjects, rate={"p": 1.0, "q": 2.0}, effects={"dose": 0.4}).history()


def simulate_groups(peaks, amplitudes, seed, mean=20):
    hour, group = np.tile(np.arange(24), 4), np.repeat([0, 1], 48)
    wave = np.take(amplitudes, group) * np.cos(2 * np.pi * (hour - np.take(peaks, group)) / 24)
    counts = np.random.default_rng(seed).poisson(mean * np.exp(wave))
    return pl.DataFrame({"hour": hour, "group": group, "y": counts})


def fit_groups(rows, term=None):
    term = term or cy.Cosinor("hour", 24, by="group")
    return rows.cyclic.fit_glm("y", term, family="poisson", variance="model")


@pytest.mark.parametrize("variance", ["robust", "jackknife"])
def test_contrast_equals_coefficient_under_other_reference(history, variance):
    fit = history.fit_rate("site", cycle=1, variance=variance)
    refit = history.fit_rate(cy.Factor("site", reference="c"), cycle=1, variance=variance)
    for level in "ab":
        actual = fit.contrast({f"site[{level}]": 1, "site[c]": -1}, level=0.9)
        expected = refit.coefficients(level=0.9).filter(term=f"site[{level}]").drop("term")
        assert actual.schema == expected.schema
        np.testing.assert_allclose(actual.drop("type"), expected.drop("type"), rtol=1e-4)


def test_contrast_across_types_and_of_shared_coefficient(history):
    fit = history.fit_intensity("site", shared="dose")
    coefficients, covariance = fit.coefficients(), fit.covariance()
    weights = np.array([1, 0, -1, 0, 2])
    actual = fit.contrast({"p:site[b]": 1, "q:site[b]": -1, "dose": 2}).row(0, named=True)
    assert actual["type"] is None
    assert actual["estimate"] == pytest.approx(weights @ coefficients["estimate"].to_numpy())
    assert actual["std_error"] ** 2 == pytest.approx(
        weights @ covariance[:, 2:].to_numpy() @ weights
    )


def test_contrast_is_null_for_level_without_events():
    rows = pl.DataFrame({"site": [*"aabbcc"], "y": [0, 0, 5, 7, 2, 4]})
    fit = rows.cyclic.fit_glm("y", "site", family="poisson")
    assert fit.contrast({"site[b]": 1, "site[c]": -1})["ratio"].item() == pytest.approx(2)
    assert fit.contrast({"site[a]": 1, "site[c]": -1})["estimate"].item() is None


@pytest.mark.parametrize(
    ("weights", "message"),
    [({}, "must map"), ({"site[z]": 1}, "no coefficient"), ({"site[b]": np.nan}, "finite number")],
)
def test_contrast_rejects_invalid_weights(history, weights, message):
    with pytest.raises(cy.ArgumentError, match=message):
        history.fit_rate("site", cycle=1).contrast(weights)


@pytest.mark.parametrize("by", [None, "site"])
def test_glm_spline_curve_equals_prediction_at_covariate_means(by):
    random = np.random.default_rng(1)
    days = pl.date_range(date(2020, 1, 1), date(2020, 10, 26), eager=True)
    rows = pl.DataFrame(
        {"day": days, "site": [*"ab"] * 150, "x": random.random(300), "y": random.poisson(5, 300)}
    )
    fit = rows.cyclic.fit_glm("y", ["x", cy.RCS("day", by=by)], family="poisson", variance="model")
    curve = fit.curve(points=5)
    expected = fit.predict(curve.drop(COLUMNS).with_columns(x=rows["x"].mean()))
    assert curve.height == (10 if by else 5)
    np.testing.assert_allclose(curve[COLUMNS], expected[COLUMNS], rtol=1e-6)
    assert fit.curve("day", at=["2020-03-01"])["day"][0] == date(2020, 3, 1)


@pytest.mark.parametrize("method", ["fit_rate", "fit_intensity"])
def test_event_spline_curve_is_ratio_to_reference(history, method):
    term = cy.RCS("dose", [0.2, 1, 1.8])
    fit = getattr(history, method)(term, **({"cycle": 1} if method == "fit_rate" else {}))
    basis = pl.DataFrame({"dose": [0.5, 1.5]}).cyclic.with_basis(term).drop("dose")
    expected = fit.contrast({column.name: column[1] - column[0] for column in basis})
    actual = fit.curve("dose", at=[1.5], reference=0.5)
    np.testing.assert_allclose(
        actual["estimate", "conf_low", "conf_high"], expected["ratio", "ratio_low", "ratio_high"]
    )
    assert fit.curve(term, points=3).filter(dose=1.0)["estimate"].to_list() == [1, 1]


def test_curve_rejects_reference_for_periodic_term(history):
    with pytest.raises(cy.ArgumentError, match="only to the curve of an RCS"):
        history.fit_intensity(cy.Cosinor("time", 1)).curve(reference=0.5)


def test_peak_differences_match_closed_form_and_wrap():
    fit = fit_groups(simulate_groups([23, 1], [0.5, 0.8], seed=0, mean=2000))
    (cos_0, sin_0, cos_1, sin_1) = fit.coefficients()["estimate"][1:5]
    covariance = fit.covariance()[1:5, 2:6].to_numpy()
    amplitudes, hours = np.hypot([cos_0, cos_1], [sin_0, sin_1]), 24 / (2 * np.pi)
    gradients = np.array([[sin_0, -cos_0, -sin_1, cos_1], [-cos_0, -sin_0, cos_1, sin_1]])
    gradients *= [np.repeat(hours / amplitudes**2, 2), np.repeat(1 / amplitudes, 2)]
    estimates = (
        hours * (np.arctan2(sin_1, cos_1) - np.arctan2(sin_0, cos_0)),
        np.diff(amplitudes)[0],
    )
    errors = np.sqrt(np.diag(gradients @ covariance @ gradients.T))
    actual = fit.peak_differences().filter(pl.col("quantity") != "trough")
    assert actual.select("group", "reference").row(0) == ("1", "0")
    np.testing.assert_allclose(actual["estimate"], estimates, rtol=1e-6)
    np.testing.assert_allclose(actual["std_error"], errors, rtol=1e-4)
    np.testing.assert_allclose(actual["conf_high"] - actual["estimate"], 1.96 * errors, rtol=0.01)
    assert actual["conf_low"][0] < 2 < actual["conf_high"][0]


def test_peak_difference_spans_cycle_if_one_group_may_be_flat():
    fit = fit_groups(simulate_groups([6, 6], [0.5, 0.0], seed=0))
    assert fit.peak_differences().select("conf_low", "conf_high").row(0) == (-12, 12)


def test_peak_differences_of_steps_have_bounds_without_error():
    rows = simulate_groups([3, 9], [0.8, 0.8], seed=0, mean=200)
    peak = (
        fit_groups(rows, cy.Steps("hour", 24, 4, by="group")).peak_differences().row(0, named=True)
    )
    assert (peak["estimate"], peak["std_error"]) == (6, None)
    assert peak["conf_low"] < 6 < peak["conf_high"]


def test_peak_differences_need_groups():
    with pytest.raises(cy.ArgumentError, match="one curve for all rows"):
        fit_groups(
            simulate_groups([6, 6], [0.5, 0.5], seed=0), cy.Cosinor("hour", 24)
        ).peak_differences()
