from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._prediction.subject_effects import (
    SubjectPosterior,
    SubjectPrior,
    filter_subjects,
)
from tests.prediction.helpers import DAYS, LAST, NEXT_YEAR, build_panel_history, draw_panel
from tests.saved.helpers import save_and_load

FRAILTIES = np.random.default_rng(0).gamma(2, 0.5, 600)


@pytest.fixture(scope="module")
def log():
    """Three years, and a fourth at twice the level."""
    return draw_panel(np.outer(FRAILTIES, np.repeat([0.01, 0.02], [len(DAYS), 366])))


@pytest.fixture(scope="module", params=["rate", "intensity"])
def fit(log, request):
    history = build_panel_history(*log)
    return (
        history.fit_rate(cycle="1y")
        if request.param == "rate"
        else history.fit_intensity(baseline="constant")
    )


def test_filter_without_drift_is_gamma_posterior():
    rng, prior = np.random.default_rng(0), SubjectPrior(frailty_variance=0.7)
    observed, expected = rng.poisson(2, (5, 20)), rng.uniform(0, 3, (5, 20))
    initial = SubjectPosterior.from_prior(prior, 20)
    posterior = filter_subjects(prior, initial, np.arange(6.0), observed, expected, start_times=0)
    assert_allclose(posterior.multiplier, (1 + 0.7 * observed.sum(0)) / (1 + 0.7 * expected.sum(0)))
    assert_allclose(posterior.relative_variance, 1 / (1 / 0.7 + observed.sum(0)))


def test_effects_cover_true_frailties(log, fit):
    effects = fit.subject_effects()
    assert effects["observed"].sum() == log[0].filter(pl.col("time") <= LAST)["count"].sum()
    is_covered = pl.Series(FRAILTIES / FRAILTIES.mean()).is_between(
        effects["conf_low"], effects["conf_high"]
    )
    assert 0.92 < is_covered.mean() < 0.98


def test_known_subjects_get_their_effect_and_new_ones_do_not(fit):
    table = fit.predict(pl.DataFrame({"id": ["7", "999", "3"]}), **NEXT_YEAR)
    effects = fit.subject_effects()["estimate"]
    assert table["subject_effect"].to_list() == [effects[7], None, effects[3]]
    assert_allclose(table["estimate"] / table["estimate"][1], table["subject_effect"].fill_null(1))


def test_loaded_model_gets_effects_from_file_or_history(log, fit):
    expected, anonymous = fit.predict(log[1], **NEXT_YEAR), save_and_load(fit)
    assert_frame_equal(
        save_and_load(fit, include_subjects=True).predict(log[1], **NEXT_YEAR), expected
    )
    assert_frame_equal(
        anonymous.predict(log[1], history=build_panel_history(*log), **NEXT_YEAR),
        expected,
        rel_tol=1e-3,
    )
    assert anonymous.predict(log[1], **NEXT_YEAR)["subject_effect"].null_count() == 600
    with pytest.raises(cy.DataError, match="include_subjects"):
        anonymous.subject_effects()


def test_history_updates_level_and_effects_from_new_part_or_whole_log(log, fit):
    stop, window = NEXT_YEAR["stop"], {"start": date(2025, 1, 1), "stop": date(2025, 12, 31)}
    new_part, whole = (
        build_panel_history(*log, LAST + timedelta(1), stop),
        build_panel_history(*log, stop=stop),
    )
    updated = fit.predict(log[1], history=new_part, **window)
    assert_frame_equal(fit.predict(log[1], history=whole, **window), updated)
    assert updated["estimate"].sum() == pytest.approx(0.02 * 365 * FRAILTIES.sum(), rel=0.1)
    assert fit.subject_effects(history=new_part)["observed"].sum() == log[0]["count"].sum()
    assert fit.predict(log[1], by=[], **window)["estimate"].item() < 0.6 * updated["estimate"].sum()


def test_incompatible_history_is_refused(log):
    events, subjects = (
        log[0].with_columns(type=pl.lit("a")),
        log[1].with_columns(x=pl.col("id") % 2),
    )
    fit = build_panel_history(events, subjects, type="type").fit_rate(["x"], cycle="1y")
    for history, message in (
        (build_panel_history(events, subjects.drop("x"), type="type"), "no column 'x'"),
        (
            build_panel_history(events.with_columns(type=pl.lit("b")), subjects, type="type"),
            "event type 'b'",
        ),
        (build_panel_history(events, subjects), "has none"),
        (cy.simulate(subjects, rate={"a": 1}).history(), "is a number"),
    ):
        with pytest.raises(cy.DataError, match=message):
            fit.predict(subjects, history=history, **NEXT_YEAR)
    with pytest.raises(cy.ArgumentError, match="EventHistory"):
        fit.predict(subjects, history=events, **NEXT_YEAR)


def test_late_busy_subject_does_not_raise_level_of_others():
    means = np.outer([1, 1, 1, 30], np.ones(len(DAYS)))
    means[3, :900] = 0
    events, subjects = draw_panel(means)
    exposure = subjects.with_columns(start=DAYS.gather([0, 0, 0, 900]), stop=LAST)
    fit = (
        cy.Cyclic(events)
        .events(id="id", time="time", count="count", exposure=exposure)
        .fit_rate(cycle="1y")
    )
    assert_allclose(fit.predict(subjects, **NEXT_YEAR)["estimate"] / 366, [1, 1, 1, 30], rtol=0.12)


def test_busy_subjects_keep_their_own_seasons():
    wave = 0.6 * np.cos(2 * np.pi * np.arange(len(DAYS)) / 365.25)
    events, subjects = draw_panel(10 * (1 + np.outer([1, -1], wave)))
    fit = build_panel_history(events, subjects).fit_rate(cycle="1y")
    table = fit.predict(subjects, start=date(2024, 1, 1), stop=date(2024, 1, 10))
    assert_allclose(table["estimate"], [160, 40], rtol=0.1)


def test_out_of_core_forecast_matches_in_memory_forecast():
    drift = np.exp(
        np.outer(np.random.default_rng(0).normal(0, 0.6, 600), np.linspace(-1, 1, len(DAYS)))
    )
    events, subjects = draw_panel(0.04 * FRAILTIES[:, None] * drift)
    expected = (
        build_panel_history(events, subjects).fit_rate(cycle="1y").predict(subjects, **NEXT_YEAR)
    )
    with cy.Config(memory="2MB"):
        fit = build_panel_history(events.lazy(), subjects).fit_rate(cycle="1y")
        assert_frame_equal(fit.predict(subjects, **NEXT_YEAR), expected, rel_tol=1e-9)
    truth = 0.04 * 366 * FRAILTIES * drift[:, -1]
    static = 366 / len(DAYS) * fit.subject_effects()["observed"].to_numpy()
    assert np.abs(expected["estimate"] - truth).mean() < 0.7 * np.abs(static - truth).mean()
