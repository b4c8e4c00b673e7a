"""Ghosh and Lin's regression, against reference values that agree with R's mets."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import polars_cyclic as cy

TIMES = [5, 15, 30]


@pytest.fixture
def rows(load_case):
    return load_case("ghosh_lin", "terminal_tied_pooled")[1]


def build_history(rows, **options):
    return rows.cyclic.intervals(id="id", event="event", terminal="terminal", **options)


def fit_marginal(rows, covariates=("treated", "x"), **options):
    options = {"cycle": None, "estimand": "marginal"} | options
    return build_history(rows).fit_rate(list(covariates), **options)


def stack_results(fit, times=TIMES):
    tables = fit.coefficients(), fit.baseline(times)
    return pl.concat(table.select("estimate", "std_error") for table in tables).to_numpy()


@pytest.mark.parametrize("name", ["pooled", "by_treated", "tied_pooled", "tied_by_treated"])
def test_estimates_match_reference(load_case, name):
    case, rows = load_case("ghosh_lin", f"terminal_{name}")
    fit = fit_marginal(
        rows, variance="robust", censoring_by="treated" if "treated" in name else None
    )
    baseline = fit.baseline(case["baseline"]["times"])
    assert_allclose(fit.coefficients()["estimate"], case["estimate"], rtol=1e-7)
    assert_allclose(fit.covariance().drop("term"), case["covariance"], rtol=1e-7)
    assert_allclose(baseline["estimate"], case["baseline"]["mean"], rtol=1e-7)
    assert_allclose(baseline["std_error"], case["baseline"]["std_error"], rtol=1e-7)


def test_baseline_without_covariates_is_the_marginal_mean(rows):
    expected = build_history(rows).mean_cumulative("treated", at=TIMES)["estimate"]
    for options in ({"by": "treated"}, {"strata": "treated"}):
        assert_allclose(fit_marginal(rows, [], **options).baseline(TIMES)["estimate"], expected)


def test_fit_without_deaths_is_the_rate_model(rows):
    rows = rows.with_columns(terminal=0)
    assert_allclose(
        stack_results(fit_marginal(rows)), stack_results(fit_marginal(rows, estimand="survivors"))
    )


def test_weights_equal_repeated_subjects_in_one_cluster(rows):
    rows = rows.with_columns(w=1 + pl.col("id") % 2, site=pl.col("id") // 3)
    repeated = pl.concat([rows, rows.filter(w=2).with_columns(pl.col("id") + 1000)])
    options = {"cluster": "site", "variance": "robust"}
    expected = stack_results(fit_marginal(repeated, **options))
    assert_allclose(stack_results(fit_marginal(rows, weights="w", **options)), expected, rtol=1e-6)
    two_way = fit_marginal(repeated, cluster=["site", "id"], variance="robust")
    assert_allclose(stack_results(two_way), expected, rtol=1e-6)


def test_event_types_equal_separate_fits(rows):
    other = rows.with_columns(event=pl.col("event") * (pl.col("stop") % 2))
    typed = pl.concat(
        [rows.with_columns(type=pl.lit("a")), other.with_columns(type=pl.lit("b"))],
        how="vertical_relaxed",
    )
    fit = build_history(typed, type="type").fit_rate(
        ["x"], cycle=None, estimand="marginal", variance="robust"
    )
    assert_allclose(
        stack_results(fit)[[1, 5, 6, 7]],
        stack_results(fit_marginal(other, ["x"], variance="robust")),
        rtol=1e-6,
    )


def test_staggered_dates_need_time_since_entry(rows):
    dated = rows.with_columns(
        (pl.lit(date(2020, 1, 1)) + pl.duration(days=pl.col(name) + pl.col("id"))).alias(name)
        for name in ("start", "stop")
    )
    with pytest.raises(cy.DataError, match=r"(?s)late entry.*id=2.*since_entry"):
        fit_marginal(dated)
    fit = fit_marginal(dated, time_scale="since_entry")
    assert_frame_equal(fit.coefficients(), fit_marginal(rows).coefficients())


def test_out_of_core_and_loaded_fits_predict_the_marginal_mean(rows, tmp_path):
    fit = fit_marginal(rows, censoring_by="treated")
    with cy.Config(memory=100_000):
        spilled = fit_marginal(rows.lazy(), censoring_by="treated")
    assert_allclose(stack_results(spilled), stack_results(fit), rtol=1e-6)
    spilled.save(tmp_path / "model.json")
    loaded, subject = cy.load(tmp_path / "model.json"), pl.DataFrame({"treated": [1], "x": 0.0})
    expected = fit.baseline(30)["estimate"].item() * np.exp(fit.coefficients()["estimate"][0])
    for model in (fit, loaded):
        assert model.predict(subject, start=0, stop=30)["estimate"].item() == pytest.approx(
            expected
        )
        assert "Ghosh and Lin" in str(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: fit_marginal(r, cycle=10), "cycle"),
        (lambda r: fit_marginal(r, variance="model"), "variance"),
        (lambda r: fit_marginal(r, ties="efron"), "efron"),
        (lambda r: fit_marginal(r, frailty="gamma"), "frailty"),
        (lambda r: fit_marginal(r, [cy.Steps("stop", 10, 2)]), "terms of time"),
        (lambda r: fit_marginal(r, strata=cy.EventNumber()), "EventNumber"),
        (lambda r: fit_marginal(r, estimand="survivors", censoring_by="treated"), "censoring_by"),
        (
            lambda r: fit_marginal(r.with_columns(y=pl.col("start")), ["y"]),
            "change within a subject",
        ),
        (
            lambda r: r.cyclic.intervals(id="id", event="event").fit_rate(
                cycle=None, estimand="marginal"
            ),
            "terminal=",
        ),
        (lambda r: fit_marginal(r).residuals("score"), "marginal"),
        (lambda r: fit_marginal(r).subject_effects(), "marginal"),
        (lambda r: fit_marginal(r).detect_anomalies(build_history(r), every=10), "marginal"),
        (lambda r: cy.compare(fit_marginal(r), fit_marginal(r, ["x"])), "no likelihood"),
    ],
)
def test_unsupported_options_are_refused(rows, call, message):
    with pytest.raises(cy.CyclicError, match=message):
        call(rows)
