"""Frailty models with cycles, event types, strata, weights and clusters, against brute force."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import optimize, stats

import polars_cyclic as cy
from polars_cyclic._inference.gamma_frailty import compute_variance_terms

MEMORY = 130_000
SEASON = cy.Cosinor("time", 1.0)
MODELS = {
    "calendar": lambda h, **o: h.fit_rate(["x"], cycle=1.0, **o),
    "pooled": lambda h, **o: h.fit_rate(["x", cy.Steps("time", 0.7, 2)], cycle=1.0, **o),
    "strata": lambda h, **o: h.fit_rate(["x"], cycle=None, strata=cy.EventNumber(maximum=2), **o),
    "intensity": lambda h, **o: h.fit_intensity(["x", SEASON], **o),
    "shared_rate": lambda h, **o: h.fit_rate(shared=["x"], cycle=1.0, **o),
    "shared_intensity": lambda h, **o: h.fit_intensity(shared=["x"], **o),
}


def simulate_log(subjects, name="", **options):
    rate = {"a": 3.0, "b": 2.0} if name.startswith("shared") else 3.0
    options = {"frailty": 0.8, "entry": 0.5, "censoring": 0.3, "rate": rate} | options
    return cy.simulate(subjects, effects={"x": 0.4}, cycles=3, **options)


def build_history(log, *columns, lazy=False):
    exposure, events = log.exposure.with_columns(*columns), log.events
    return (events.lazy() if lazy else events).cyclic.events(
        id="id", time="time", exposure=exposure, type="type" if "type" in events else None
    )


def stack_results(fit):
    """Return the estimates and standard errors of the coefficients, θ and the baseline."""
    is_rate = isinstance(fit, cy.RateFit)
    tables = (
        fit.coefficients(),
        fit.frailty(),
        fit.baseline([0.4, 1.0]) if is_rate else fit.parameters(),
    )
    return pl.concat(table.select("estimate", "std_error") for table in tables).to_numpy().T


@pytest.mark.parametrize("variance", [0, 1e-5, 1e-3, 0.7, 40])
def test_variance_terms_match_negative_binomial(variance):
    observed, expected = np.array([0.0, 1, 7, 300, 70_000]), np.array([0.3, 2, 5, 350, 69_000])
    value, score, curvature = compute_variance_terms(observed, expected, variance)
    null = compute_variance_terms(observed, expected, 0)
    assert_allclose(null[1], ((observed - expected) ** 2 - observed) / 2, rtol=1e-9)
    if variance:
        log_pmf = stats.nbinom.logpmf(observed, 1 / variance, 1 / (1 + variance * expected))
        assert_allclose(
            value - null[0], log_pmf - stats.poisson.logpmf(observed, expected), atol=1e-5
        )
        above, below = (
            compute_variance_terms(observed, expected, variance * f) for f in (1.001, 0.999)
        )
        assert_allclose(
            (above - below)[:2] / (0.002 * variance), [score, curvature], rtol=1e-4, atol=1e-7
        )


@pytest.mark.parametrize("name", ["calendar", "pooled", "intensity"])
def test_estimates_are_a_fixed_point_of_em(name):
    log = simulate_log(60)
    fit = MODELS[name](build_history(log), frailty="gamma")
    effects = fit.subject_effects()
    offset = pl.col("id").replace_strict(effects["id"], effects["estimate"].log()).alias("log_u")
    conditional = MODELS[name](build_history(log, offset), offset="log_u")
    assert_allclose(
        fit.coefficients()["estimate"], conditional.coefficients()["estimate"], rtol=1e-6
    )
    assert_frame_equal(fit.residuals(), conditional.residuals(), abs_tol=1e-5)
    observed, expected = effects.select("observed", "expected").to_numpy().T
    best = optimize.minimize_scalar(
        lambda v: -stats.nbinom.logpmf(observed, 1 / v, 1 / (1 + v * expected)).sum(),
        bounds=(0.01, 10),
        options={"xatol": 1e-9},
    )
    assert fit.frailty()["estimate"].item() == pytest.approx(best.x, rel=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_sandwich_matches_derivatives_in_cluster_weights(name, monkeypatch):
    log, cluster = simulate_log(40, name), (pl.col("id") % 3).alias("site")
    options = {"frailty": "gamma", "cluster": "site", "weights": "w"}
    monkeypatch.setattr("polars_cyclic._models.frailty.profile._MAX_ROOT", 0.1)

    def fit_with_weight(site, factor, variance):
        weight = (1 + pl.col("id") % 2) * pl.when(cluster == site).then(factor).otherwise(1)
        history = build_history(log, cluster, weight.alias("w"))
        return stack_results(MODELS[name](history, variance=variance, **options))

    estimates, errors = fit_with_weight(0, 1.0, "robust")
    influence = [
        (fit_with_weight(site, 1.001, "model")[0] - estimates) / 0.001 for site in range(3)
    ]
    assert_allclose(errors, np.linalg.norm(influence, axis=0), rtol=3e-3)


@pytest.mark.parametrize("name", ["calendar", "intensity"])
def test_integer_weights_equal_repeated_subjects(name):
    log = simulate_log(25)
    weighted = MODELS[name](
        build_history(log, pl.lit(2).alias("w")), frailty="gamma", weights="w", variance="model"
    )
    events, exposure = (
        pl.concat([t, t.with_columns(pl.col("id") + 100)]) for t in (log.events, log.exposure)
    )
    history = events.cyclic.events(id="id", time="time", exposure=exposure)
    repeated = MODELS[name](history, frailty="gamma", variance="model")
    assert_allclose(stack_results(weighted), stack_results(repeated), rtol=1e-6)
    assert_frame_equal(weighted.frailty(), repeated.frailty())


@pytest.mark.parametrize("variance", ["model", "auto"])
def test_interpolated_baseline_errors_match_exact_ones(variance, monkeypatch):
    history = build_history(simulate_log(50, season=lambda phase: 1 + np.sin(2 * np.pi * phase)))
    exact = MODELS["calendar"](history, frailty="gamma", variance=variance).baseline()
    monkeypatch.setattr("polars_cyclic._models.rate.anchored_errors._MAX_ANCHOR_CELLS", 0)
    interpolated = MODELS["calendar"](history, frailty="gamma", variance=variance).baseline()
    assert_allclose(interpolated["std_error"], exact["std_error"], rtol=0.01)


@pytest.mark.parametrize("name", ["pooled", "strata", "shared_intensity"])
def test_out_of_core_and_loaded_fits_match_in_memory_fit(name, tmp_path):
    log = simulate_log(60, name)
    fit = MODELS[name](build_history(log), frailty="gamma")
    with cy.Config(memory=MEMORY):
        spilled = MODELS[name](build_history(log, lazy=True), frailty="gamma")
    assert_allclose(stack_results(spilled), stack_results(fit), rtol=1e-5)
    fit.save(tmp_path / "model.json", include_subjects=True)
    loaded = cy.load(tmp_path / "model.json")
    assert_frame_equal(loaded.frailty(level=0.8), spilled.frailty(level=0.8))
    assert "Gamma frailty variance" in str(loaded)
    if name != "strata":
        assert_frame_equal(loaded.subject_effects(), spilled.subject_effects())


def test_each_type_and_group_has_its_own_variance():
    log = simulate_log(60, "shared")
    history = build_history(log, (pl.col("id") % 2).alias("site"))
    table = history.fit_rate(["x"], cycle=1.0, frailty="gamma", by="site").frailty()
    events, exposure = (t.filter(pl.col("id") % 2 == 1) for t in (log.events, log.exposure))
    alone = events.filter(type="b").cyclic.events(id="id", time="time", exposure=exposure)
    expected = alone.fit_rate(["x"], cycle=1.0, frailty="gamma").frailty()
    assert table.height == 4
    assert_frame_equal(table.filter(site=1, type="b").drop("site", "type"), expected)


@pytest.mark.parametrize("name", ["calendar", "intensity"])
def test_variance_of_zero_gives_the_fit_without_frailty(name):
    history = build_history(simulate_log(40, frailty=0.0, seed=2))
    fit, plain = (
        MODELS[name](history, frailty="gamma", variance="robust"),
        MODELS[name](history, variance="robust"),
    )
    assert fit.frailty().select("estimate", "conf_low", "p_value").row(0) == (0, 0, 1)
    assert_frame_equal(fit.coefficients(), plain.coefficients())
    assert cy.compare(fit, plain)["delta_aic"].to_list() == pytest.approx([0, 2])


def test_inspection_counts_give_negative_binomial_regression():
    log = simulate_log(80)
    rows = log.exposure.join(log.events.group_by("id").len("n"), "id", "left").fill_null(0)
    fit = rows.cyclic.counts(id="id", count="n").fit_intensity(
        ["x"], baseline="constant", frailty="gamma"
    )
    offset = (pl.col("stop") - pl.col("start")).log()
    glm = rows.cyclic.fit_glm("n", ["x"], family="negative_binomial", offset=offset)
    assert fit.coefficients()["estimate"].item() == pytest.approx(
        glm.coefficients()["estimate"][-1]
    )
    assert fit.statistics()["aic"].item() == pytest.approx(glm.statistics()["aic"].item())


def test_prediction_and_simulation_use_the_fitted_variance():
    history = cy.simulate(300, cycle="1y", start=date(2020, 1, 1), rate=5.0, frailty=0.7).history()
    fit = history.fit_intensity(baseline="constant", frailty="gamma")
    variance, window = (
        fit.frailty()["estimate"].item(),
        {"start": date(2024, 1, 1), "stop": date(2026, 1, 1)},
    )
    counts = np.bincount(fit.simulate(pl.DataFrame({"id": range(5_000)}), **window)["id"])
    assert (counts.var() - counts.mean()) / counts.mean() ** 2 == pytest.approx(variance, rel=0.1)
    for model in (fit, history.fit_rate(cycle="1y", frailty="gamma")):
        for method in ("model", "forecast"):
            new_subject = model.predict(pl.DataFrame({"id": [-1]}), method=method, **window)
            assert new_subject["pred_high"].item() == pytest.approx(
                np.quantile(counts, 0.975), rel=0.1
            )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: h.fit_rate(cycle=1, frailty="lognormal"), "`frailty` must be one of"),
        (lambda h: h.fit_rate(cycle=1, frailty="gamma", ties="efron"), "no full likelihood"),
        (
            lambda h: h.fit_intensity(frailty="gamma", variance="jackknife"),
            "not available with a frailty",
        ),
        (lambda h: h.fit_intensity(frailty="gamma", repair="kijima1"), "cannot be combined"),
        (lambda h: h.fit_intensity().frailty(), "needs a frailty model"),
        (lambda h: h.fit_intensity(frailty="gamma").goodness_of_fit(), "with a frailty"),
        (lambda h: h.fit_rate(cycle=1, frailty="gamma").test_seasonality(), "with a frailty"),
        (
            lambda h: h.fit_rate(["x"], cycle=1, frailty="gamma").residuals("dfbeta"),
            "with a frailty",
        ),
    ],
)
def test_unsupported_options_are_refused(call, message):
    with pytest.raises(cy.ArgumentError, match=message):
        call(build_history(simulate_log(10)))


@pytest.mark.parametrize("role", ["weights", "cluster"])
def test_role_that_changes_within_a_subject_is_refused(role):
    rows = pl.DataFrame(
        {"id": [1, 1, 2], "start": [0, 2, 0], "stop": [2, 5, 4], "event": 1, "w": [1, 2, 1]}
    )
    with pytest.raises(cy.DataError, match=rf"(?s)`{role}` must have one value.*id=1"):
        rows.cyclic.intervals(id="id", event="event").fit_rate(
            cycle=None, frailty="gamma", **{role: "w"}
        )
