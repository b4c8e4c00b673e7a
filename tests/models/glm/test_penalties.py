"""Splines with a REML penalty, and Firth's correction."""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import interpolate, optimize, special

import polars_cyclic as cy

PENALISED = cy.PeriodicCS("t", 12, knots=10, penalty="reml")
SEPARATED = pl.DataFrame({"x": [1.0, 2, 3, 4, 5, 6, 7, 9], "y": [0, 0, 0, 0, 1, 1, 1, 1]})


@pytest.mark.parametrize("family", ["poisson", "binomial", "negative_binomial"])
def test_reml_spline_matches_mgcv(reference, family):
    directory = reference / "extensions"
    expected = json.loads((directory / "fits.json").read_text())["cyclic_spline"][family]
    rows = pl.read_csv(directory / expected["data"])
    offset = None if family == "binomial" else pl.col("exposure").log()
    terms = ["z", cy.PeriodicCS("x", 365, knots=12, penalty="reml")]
    fit = rows.cyclic.fit_glm("y", terms, family=family, offset=offset, variance="model")
    statistics = fit.statistics().row(0, named=True)
    assert statistics["edf"] == pytest.approx(expected["edf"], rel=1e-6)
    assert statistics.get("alpha", 0) == pytest.approx(expected.get("alpha", 0), rel=1e-6)
    assert statistics["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-5)
    slope = fit.coefficients().select("estimate", "std_error").row(1)
    assert slope == pytest.approx((expected["estimate"][1], expected["std_error"][1]), rel=1e-6)
    grid = pl.DataFrame({"x": expected["curve"]["x"]}).with_columns(z=0.0, exposure=1.0)
    mean, std_error = fit.predict(grid).select("estimate", "std_error").to_numpy().T
    is_binomial = family == "binomial"
    assert_allclose(
        (special.logit if is_binomial else np.log)(mean), expected["curve"]["link"], atol=1e-6
    )
    link_error = std_error / mean / (1 - is_binomial * mean)
    assert_allclose(link_error, expected["curve"]["link_std_error"], rtol=1e-6)


def test_gaussian_trend_matches_direct_reml(rows):
    knots = np.linspace(-3, 3, 8)
    frame = rows.with_columns(y=pl.col("gaussian") + 6 * (2 * pl.col("x")).sin()).filter(
        pl.col("x").abs() < 3
    )
    spline = interpolate.CubicSpline(knots, np.eye(8), bc_type="natural")
    x, y, grid = spline(frame["x"]), frame["y"].to_numpy(), np.arange(-3, 3, 1e-3) + 5e-4
    roughness = spline(grid, 2).T @ spline(grid, 2) * 1e-3

    def solve_penalised(log_smoothing):
        total = x.T @ x + np.exp(log_smoothing) * roughness
        fitted = x @ np.linalg.solve(total, x.T @ y)
        criterion = (len(y) - 2) * np.log(y @ (y - fitted)) + np.linalg.slogdet(total)[1]
        return criterion - 6 * log_smoothing, fitted

    best = optimize.minimize_scalar(lambda value: solve_penalised(value)[0], (-3, 0), tol=1e-10).x
    fit = frame.cyclic.fit_glm("y", [cy.RCS("x", knots, penalty="reml")], family="gaussian")
    assert_allclose(fit.predict(frame)["estimate"], solve_penalised(best)[1], rtol=1e-6)


def test_reml_removes_absent_curves():
    rows = pl.DataFrame({"t": np.arange(240) / 2, "x": np.arange(240) // 24})
    rows = rows.with_columns(y=2 * pl.col("x") + pl.int_range(pl.len()) % 2)
    terms = [PENALISED, cy.RCS("x", np.linspace(0, 9, 40), penalty="reml")]
    fit = rows.cyclic.fit_glm("y", terms, family="gaussian")
    assert fit.statistics()["edf"].item() == pytest.approx(2, abs=1e-3)
    assert_allclose(fit.predict(rows)["estimate"], 2 * rows["x"] + 0.5, atol=1e-4)


def test_penalty_allows_more_knots_than_distinct_times(rows):
    months = rows.with_columns(pl.col("t").ceil())
    fit = months.cyclic.fit_glm(
        "poisson", [cy.PeriodicCS("t", 12, 30, penalty="reml")], family="poisson"
    )
    assert 3 < fit.statistics()["edf"].item() < 12
    assert fit.curve()["estimate"].null_count() == 0
    assert fit.peaks()["estimate"][0] == pytest.approx(4.5, abs=1)


def test_penalised_term_is_tested_with_five_unpenalised_knots(rows, fit_family, tmp_path):
    fit, expected = (fit_family(rows, ["x", term]) for term in (PENALISED, cy.PeriodicCS("t", 12)))
    fit.save(tmp_path / "fit.json")
    loaded = cy.load(tmp_path / "fit.json")
    for method in ("wald", "lrt"):
        assert_frame_equal(
            loaded.test_seasonality(method=method), expected.test_seasonality(method=method)
        )
    assert_frame_equal(fit.test("t"), expected.test("t"))
    assert_frame_equal(loaded.curve(), fit.curve())


@pytest.mark.parametrize("options", [{"cluster": "id"}, {"cluster": "id", "variance": "jackknife"}])
def test_penalised_fit_out_of_core_matches_in_memory(rows, options):
    terms = [cy.PeriodicCS("t", 12, 8, by="g", penalty="reml"), cy.RCS("x", 5, penalty="reml")]

    def compute_results():
        fit = rows.lazy().cyclic.fit_glm("poisson", terms, family="quasipoisson", **options)
        return fit.curve("t", points=7), fit.test_groups(), fit.cross_validate(4, 1)

    with cy.Config(memory=180_000):
        spilled = compute_results()
    for actual, expected in zip(spilled, compute_results(), strict=True):
        assert_frame_equal(actual, expected, rel_tol=1e-4, abs_tol=1e-6)


def test_penalised_sandwich_includes_smoothing_bias(rows):
    model, robust = (
        rows.cyclic.fit_glm("poisson", [PENALISED], family="poisson", variance=variance)
        for variance in ("model", "robust")
    )
    columns = rows.select("t").cyclic.with_basis(*model.terms.values()).drop("t")
    x, inverse = (
        np.column_stack([np.ones(rows.height), columns]),
        model.covariance().drop("term").to_numpy(),
    )
    mean, residual = model.residuals("response").select("fitted", "residual").to_numpy().T
    expected = inverse + inverse @ (x.T * (residual**2 - mean)) @ x @ inverse
    assert_allclose(robust.coefficients()["std_error"], np.sqrt(expected.diagonal()), rtol=1e-5)


def test_firth_adds_half_to_each_cell():
    table = pl.DataFrame({"g": ["a", "b"], "y": [0, 7], "n": [5, 9]})
    binomial = table.cyclic.fit_glm("y", ["g"], trials="n", penalty="firth")
    assert_allclose(binomial.predict(table)["estimate"], [0.5 / 6, 7.5 / 10], rtol=1e-6)
    poisson = table.cyclic.fit_glm("y", ["g"], family="poisson", penalty="firth")
    assert_allclose(poisson.predict(table)["estimate"], [0.5, 7.5], rtol=1e-6)


def test_firth_maximises_penalised_likelihood_under_separation(tmp_path):
    x, y = np.column_stack([np.ones(8), SEPARATED["x"]]), SEPARATED["y"].to_numpy()

    def compute_loss(coefficients):
        eta = x @ coefficients
        information = (x.T * special.expit(eta) * special.expit(-eta)) @ x
        return np.logaddexp(0, eta).sum() - y @ eta - np.linalg.slogdet(information)[1] / 2

    full = optimize.minimize(compute_loss, [0, 0], method="Nelder-Mead", tol=1e-12)
    null = optimize.minimize_scalar(lambda intercept: compute_loss([intercept, 0]))
    with pytest.raises(cy.FitError, match='penalty="firth"'):
        SEPARATED.cyclic.fit_glm("y", ["x"])
    fit = SEPARATED.cyclic.fit_glm("y", ["x"], penalty="firth")
    assert_allclose(fit.coefficients()["estimate"], full.x, rtol=1e-5)
    assert fit.test("x", method="lrt")["statistic"].item() == pytest.approx(
        2 * (null.fun - full.fun)
    )
    probability = special.expit(x @ full.x)
    covariance = np.linalg.inv((x.T * probability * (1 - probability)) @ x)
    assert_allclose(fit.coefficients()["std_error"], np.sqrt(covariance.diagonal()), rtol=1e-5)
    assert fit.cross_validate()["unstable_folds"].item() == 0
    fit.save(tmp_path / "fit.json")
    assert repr(cy.load(tmp_path / "fit.json")) == repr(fit)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: cy.RCS("x", penalty="gcv"), "`penalty` must be one of"),
        (lambda rows: cy.PeriodicCS("t", 12, "aic", penalty="reml"), 'knots="aic"'),
        (
            lambda rows: rows.cyclic.fit_glm("flag", [PENALISED], penalty="firth"),
            "cannot be combined",
        ),
        (
            lambda rows: rows.cyclic.fit_glm("x", family="gaussian", penalty="firth"),
            "binomial or poisson",
        ),
        (lambda rows: rows.cyclic.fit_glm("flag", [cy.Interaction("x", PENALISED)]), "interaction"),
        (
            lambda rows: (
                cy.simulate(20).history().fit_rate([cy.RCS("id", penalty="reml")], cycle=1)
            ),
            "penalty",
        ),
    ],
)
def test_unsupported_penalty_is_refused(rows, call, message):
    with pytest.raises(cy.ArgumentError, match=message):
        call(rows)
