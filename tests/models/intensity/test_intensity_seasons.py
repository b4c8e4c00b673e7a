from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import polars_cyclic as cy
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.likelihood import build_objective
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.parametric_baseline import ParametricBaseline
from polars_cyclic._models.intensity.quadrature import QuadratureRule
from polars_cyclic._models.intensity.spell_batches import LikelihoodContext, prepare_blocks
from polars_cyclic._models.intensity.time_terms import TimeTerms
from polars_cyclic._time.axis import TimeAxis
from tests.models.intensity.helpers import (
    collect_estimates,
    predict_model,
)

COSINOR = cy.Cosinor("time", 1.0)
BASES = [
    cy.Cosinor("time", 1.0, 2),
    cy.PeriodicCS("time", 1.0, [0.1, 0.35, 0.6, 0.9]),
    cy.PeriodicRCS("time", 1.0, [0.05, 0.3, 0.5, 0.7, 0.95]),
    cy.Steps("time", 1.0, 4),
]


def compute_season(phase):
    return np.exp(0.6 * np.cos(2 * np.pi * phase) - 0.3 * np.sin(2 * np.pi * phase))


def integrate_adaptively(function, shape, origin, start, stop, breakpoints=()):
    """The integral of function(t) times (t - origin) to the power of shape - 1."""
    edges, total = np.unique([start, stop, *(c for c in breakpoints if start < c < stop)]), 0.0
    options = {"epsabs": 0, "epsrel": 1e-11, "limit": 200}
    for low, high in pairwise((edges - origin) ** shape):
        total += integrate.quad(
            lambda v: function(origin + v ** (1 / shape)), low, high, **options
        )[0]
    return total / shape


@given(
    basis=st.sampled_from(BASES),
    shape=st.floats(0.3, 4),
    origin=st.sampled_from([0.0, 0.25, 0.4999, 0.77]),
    entry=st.sampled_from([0.0, 1e-7, 0.01, 2.3]),
    length=st.sampled_from([1e-3, 0.4, 6.1]),
    seed=st.integers(0, 99),
)
def test_integrals_agree_with_adaptive_quadrature(basis, shape, origin, entry, length, seed):
    terms = TimeTerms.from_bases(
        TimeAxis.from_dtype(pl.Float64(), "time"), (basis.bind_dtype(pl.Float64()),)
    )
    coefficients, start = (
        np.random.default_rng(seed).normal(size=terms.column_count),
        origin + entry,
    )
    mesh = Mesh.from_range(terms, ParametricBaseline.from_age_range("power_law", 0, 10), 0.0, 10.0)
    intervals = TimeIntervals.from_ticks(*np.array([[start], [start + length], [origin]]))
    rule = QuadratureRule.from_intervals(mesh, intervals)
    breakpoints = np.add.outer(np.arange(10), terms.bases[0].breakpoints).ravel()

    def compute_factor(time):
        phase = time % 1 + 1e-9 * basis.is_indicator  # cancels the rounding tolerance of Steps
        columns = np.array(terms.bases[0].build_columns(np.array([phase])))
        return np.exp(coefficients @ terms.scaling.scale_columns(columns)).item()

    expected = integrate_adaptively(
        compute_factor, shape, origin, start, start + length, breakpoints
    )
    actual = rule.compute_integral(np.append(shape - 1, coefficients)[None]).item()
    assert actual == pytest.approx(expected / 10 ** (shape - 1), rel=1e-8)


@pytest.mark.parametrize("shape", [0.3, 1.0, 2.5, 4.0])
def test_fit_recovers_parameters_and_predicts_their_integral(shape):
    options = {"entry": 0.7, "censoring": 0.3, "new_at_entry": True}
    truth, errors = (
        [shape, 12 / 4**shape / compute_season(np.arange(99) / 99).mean(), 0.5, 0.6, -0.3],
        [],
    )
    for seed in range(9):
        log = cy.simulate(
            1500,
            rate=3.0,
            effects={"x": 0.5},
            season=compute_season,
            shape=shape,
            seed=seed,
            **options,
        )
        fit = log.history().fit_intensity(["x", COSINOR], origin="start")
        table = collect_estimates(fit)
        errors.append(((table["estimate"] - pl.Series(truth)) / table["std_error"]).to_numpy())
    # No bias beyond one standard error, which is three for the mean of nine.
    assert np.abs(np.mean(errors, axis=0)).max() < 1
    power, level, x, cos, sin = table["estimate"]

    def compute_fitted_season(time):
        return np.exp(cos * np.cos(2 * np.pi * time) + sin * np.sin(2 * np.pi * time))

    rows = pl.DataFrame({"x": [1.0], "start": [0.3], "stop": [9.6]})
    expected = (
        level
        * power
        * np.exp(x)
        * integrate_adaptively(compute_fitted_season, power, 0.3, 0.3, 9.6, range(10))
    )
    assert predict_model(fit, rows)["estimate"].item() == pytest.approx(expected, rel=1e-8)
    rate = level * power * np.exp(x) * 1.9 ** (power - 1) * compute_fitted_season(2.2)
    assert fit.rate(rows, 2.2)["estimate"].item() == pytest.approx(rate, rel=1e-9)


@pytest.mark.parametrize("baseline", ["constant", "log_linear"])
def test_sharp_season_is_accurate_over_many_cycles(baseline):
    log = cy.simulate(
        5, cycles=60, rate=9.0, season=lambda p: np.exp(40 * np.cos(6.283 * p - 1)), shape=3
    )
    fit = log.history().fit_intensity(COSINOR, baseline=baseline)
    (cos, sin), values = fit.coefficients()["estimate"], fit.parameters()["estimate"]
    level, slope = (np.log(values[0]), 0) if baseline == "constant" else values

    def compute_rate(t):
        return np.exp(level + slope * t + cos * np.cos(2 * np.pi * t) + sin * np.sin(2 * np.pi * t))

    expected = integrate_adaptively(compute_rate, 1, 0, 0.2, 70.1, np.arange(0, 71, 0.5))
    assert predict_model(fit, start=0.2, stop=70.1)["estimate"].item() == pytest.approx(
        expected, rel=1e-8
    )


@pytest.mark.parametrize("baseline", ["constant", "power_law", "log_linear"])
@pytest.mark.parametrize("input_kind", ["numbers", "dates", "counts"])
@pytest.mark.parametrize("step_count", [0, 2, 14])
def test_derivatives_agree_with_finite_differences(baseline, input_kind, step_count):
    cycle, start = ("1mo", date(2020, 1, 1)) if input_kind == "dates" else (1.0, None)
    options = {"effects": {"g": 0.3, "x": 0.2}, "entry": 0.5, "new_at_entry": True}
    log = cy.simulate(25, cycle=cycle, start=start, rate={"a": 3.0, "b": 2.0}, **options)
    history, time = log.history(), "stop" if input_kind == "counts" else "time"
    if input_kind == "counts":
        history = count_by_inspection(log, 0.07).cyclic.counts(id="id", count="n")
    season = (
        [cy.Cosinor(time, cycle, by="g"), cy.Steps(time, cycle, step_count)] if step_count else []
    )
    origin = "installed" if input_kind == "counts" else "start"
    fit = history.fit_intensity(
        season, shared="x", baseline=baseline, origin=origin, variance="model"
    )
    with fit._model.open_dataset("test") as dataset:
        evaluate = build_objective(
            prepare_blocks(dataset, LikelihoodContext.from_dataset(fit._model.model.spec, dataset))
        )
        point = fit._model.model.estimate + 0.1
        steps = 1e-5 * np.eye(len(point))
        at, above, below = evaluate(point[None]), evaluate(point + steps), evaluate(point - steps)
    np.testing.assert_allclose(at.score[0], (above.value - below.value) / 2e-5, 1e-6, 1e-6)
    np.testing.assert_allclose(at.information[0], (below.score - above.score) / 2e-5, 1e-6, 1e-6)


def count_by_inspection(log, step):
    """The log as counts on rows of one length."""
    rows = log.exposure.rename({"start": "installed", "stop": "end"})
    rows = rows.join(pl.DataFrame({"k": range(round(4 / step) + 1)}), how="cross")
    slot = (pl.col("time") / step).ceil().cast(int) - 1
    counts = log.events.group_by("id", k=slot).len("n")
    return (
        rows.join(counts, ["id", "k"], "left")
        .with_columns(
            pl.col("n").fill_null(0),
            start=pl.max_horizontal("installed", pl.col("k") * step),
            stop=pl.min_horizontal("end", (pl.col("k") + 1) * step),
        )
        .filter(pl.col("stop") > pl.col("start"))
    )


def test_inspection_counts_recover_season_and_ageing():
    log = cy.simulate(300, rate=4.0, season=compute_season, shape=1.8, entry=0.5, new_at_entry=True)
    history = count_by_inspection(log, 0.3).cyclic.counts(id="id", count="n")
    fit = history.fit_intensity(cy.Cosinor("stop", 1.0), origin="installed")
    table = pl.concat([fit.parameters().head(1), fit.coefficients()], how="diagonal")
    assert ((table["estimate"] - pl.Series([1.8, 0.6, -0.3])).abs() / table["std_error"]).max() < 3
    assert fit.cycles()["observed"].sum() == log.events.height


@pytest.mark.parametrize(
    "term",
    [
        cy.Cosinor("time", "1y", 2),
        cy.Steps("time", "1y", 12),
        cy.Steps("time", "1w", 7),
        cy.RCS("time"),
    ],
)
def test_dates_match_daily_poisson_regression(term):
    log = cy.simulate(
        4,
        cycle="1y",
        cycles=2,
        rate=90.0,
        season=compute_season,
        start=date(2019, 3, 5),
        censoring=0.5,
    )
    term = term.learn(log.events)
    days = log.exposure.select("id", time=pl.date_ranges("start", "stop")).explode("time")
    days = days.join(log.events.group_by("id", "time").len(), ["id", "time"], "left").fill_null(0)
    expected = days.cyclic.fit_glm("len", term, family="poisson", variance="model").coefficients()
    fit = log.history().fit_intensity(term, baseline="constant", variance="model")
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(fit.coefficients()[column], expected[column][1:], rtol=1e-6)


def test_repeated_clock_hour_has_double_exposure():
    zone = ZoneInfo("America/New_York")
    start = datetime(2024, 11, 1, tzinfo=zone)
    log = cy.simulate(1, cycle="1d", cycles=5, rate=300.0, season=compute_season, start=start)
    fit = log.history().fit_intensity(cy.Steps("time", "1d", 24), baseline="constant")
    observed = np.bincount(log.events["time"].dt.hour())
    hours = np.where(np.arange(24) == 1, 6, 5)
    np.testing.assert_allclose(
        fit.coefficients()["ratio"], (observed / hours)[1:] / (observed[0] / 5)
    )
    noon = datetime(2025, 7, 1, 16, 30, tzinfo=UTC)
    assert fit.rate(at=noon)["estimate"].item() == pytest.approx(observed[12] / 5 * 24)
    assert predict_model(fit, start=noon, stop=noon + timedelta(minutes=6))[
        "estimate"
    ].item() == pytest.approx(observed[12] / 50)


def test_groups_and_types_have_separate_curves():
    flipped = {"a": compute_season, "b": lambda phase: 1 / compute_season(phase)}
    log = cy.simulate(
        120, rate={"a": 2.0, "b": 3.0}, effects={"g": 0.4}, season=flipped, censoring=0.5
    )
    options = {"baseline": "constant", "variance": "model"}
    fit = log.history().fit_intensity(cy.Cosinor("time", 1.0, by="g"), **options)
    for (event_type, group), curve in fit.curve().group_by("type", "g"):
        rows = log.exposure.filter(pl.col("g") == float(group))
        events = log.events.filter(type=event_type).join(rows, "id", "semi")
        single_curve_fit = events.cyclic.events(id="id", time="time", exposure=rows).fit_intensity(
            COSINOR, **options
        )
        np.testing.assert_allclose(
            curve["conf_high"], single_curve_fit.curve()["conf_high"], rtol=1e-7
        )
    peaks = fit.peaks().filter(quantity="peak")["estimate"].to_numpy()
    np.testing.assert_allclose(peaks, [0.926, 0.926, 0.426, 0.426], atol=0.04)
    assert fit.test_groups()["p_value"].item() > 0.01


def test_seasonality_matches_likelihood_ratio_and_rayleigh():
    log = cy.simulate(60, rate=2.0, season=lambda phase: compute_season(phase) ** 0.3)
    options = {"baseline": "constant", "variance": "model"}
    fit, flat = (log.history().fit_intensity(terms, **options) for terms in (COSINOR, ()))
    gain = fit.statistics()["log_likelihood"] - flat.statistics()["log_likelihood"]
    assert fit.test_seasonality(method="lrt")["statistic"].item() == pytest.approx(2 * gain.item())
    # Over whole cycles, the score test of one harmonic is Rayleigh's.
    rayleigh = (
        2 * abs(np.exp(2j * np.pi * log.events["time"].to_numpy()).sum()) ** 2 / log.events.height
    )
    assert fit.test_seasonality().row(0)[:3] == ("score", pytest.approx(rayleigh), 2)
    assert log.history().fit_intensity(COSINOR).test_seasonality()["method"].item() == "wald"


def test_aic_knots_are_tested_at_fixed_count():
    log = cy.simulate(80, rate=5.0, season=lambda phase: compute_season(2 * phase))
    fit, fixed = (log.history().fit_intensity(cy.PeriodicCS("time", 1.0, k)) for k in ("aic", 5))
    candidates = fit.candidates()
    assert candidates.filter("chosen")["aic"].item() == pytest.approx(
        fit.statistics()["aic"].item()
    )
    assert candidates.filter(knots=5)["aic"].item() == pytest.approx(
        fixed.statistics()["aic"].item()
    )
    assert candidates["aic"].min() == candidates.filter("chosen")["aic"].item()
    assert fit.test_seasonality().equals(fixed.test_seasonality())


def test_aic_chooses_covariate_knots():
    load = np.linspace(0, 1, 200)
    rows = pl.DataFrame({"load": load, "effect": np.sin(12 * load)})
    history = cy.simulate(rows, rate=3.0, effects={"effect": 1.0}, season=compute_season).history()
    fit = history.fit_intensity([cy.RCS("load", "aic"), cy.PeriodicCS("time", 1.0, "aic")])
    dose, season = fit.candidates().filter("chosen")["knots"]
    direct = history.fit_intensity([cy.RCS("load", dose), cy.PeriodicCS("time", 1.0, season)])
    assert dose > 5
    assert fit.statistics()["aic"].item() == pytest.approx(direct.statistics()["aic"].item())
