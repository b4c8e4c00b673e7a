from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import polars_cyclic as cy
from tests import reference_implementation as brute_force
from tests.models.rate.random_rows import (
    PERIOD,
    build_history,
    draw_rows,
    fit_rows,
    stack_estimates,
)

seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from([(PERIOD, "calendar"), (PERIOD, "pooled"), (None, "calendar")]))
def test_coefficients_and_baseline_match_reference_implementation(seed, options):
    (cycle, risk_sets), rows = options, draw_rows(seed)
    pooled = risk_sets == "pooled"
    beta = brute_force.fit_coefficients(rows, cycle if pooled else None)
    errors = np.linalg.norm(
        brute_force.compute_influence(rows, beta, cycle if pooled else None), axis=0
    )
    _, means, psi = brute_force.compute_baseline(rows, beta, cycle, pooled)
    expected = np.column_stack(
        [np.append(beta, means), np.append(errors, np.linalg.norm(psi, axis=1))]
    )
    assert_allclose(
        stack_estimates(fit_rows(rows, cycle=cycle, risk_sets=risk_sets)),
        expected,
        rtol=1e-7,
        atol=1e-7,
    )


@given(seeds)
def test_fit_is_invariant_to_row_order_splitting_and_shifts(seed):
    rows, rng = draw_rows(seed), np.random.default_rng(seed)
    expected, labels = stack_estimates(fit_rows(rows)), rng.permutation(12) * 10**9
    halves = [
        replace(
            row, start=start, stop=stop, events=tuple(t for t in row.events if start < t <= stop)
        )
        for row in rows
        for start, stop in ((row.start, row.start + 0.125), (row.start + 0.125, row.stop))
    ]
    later = [
        replace(r, start=r.start + 3e3, stop=r.stop + 3e3, events=tuple(np.add(r.events, 3e3)))
        for r in rows
    ]
    shuffled = [rows[index] for index in rng.permutation(len(rows))]
    for equivalent in (shuffled, halves, later, [replace(row, id=labels[row.id]) for row in rows]):
        assert_allclose(stack_estimates(fit_rows(equivalent)), expected, rtol=1e-8)
    shifted = fit_rows([replace(row, z=(row.z[0], row.z[1] + 1e4)) for row in rows])
    assert_allclose(shifted.coefficients().select("estimate", "std_error"), expected[:2], rtol=1e-8)


@given(seeds, st.sampled_from(["breslow", "efron"]))
def test_intervals_fit_matches_events_fit(seed, ties):
    rows = draw_rows(seed)
    intervals = (
        build_history(rows).to_intervals().collect().sample(fraction=1, shuffle=True, seed=seed)
    )
    interval_history = intervals.cyclic.intervals(
        id="id", start="start", stop="stop", count="event"
    )
    options = {"cycle": PERIOD, "variance": "robust", "weights": "w", "offset": "o", "ties": ties}
    assert_allclose(
        stack_estimates(interval_history.fit_rate(["a", "b"], **options)),
        stack_estimates(fit_rows(rows, ties=ties)),
        rtol=1e-8,
    )


@given(seeds, st.sampled_from([None, PERIOD]))
def test_solver_sums_match_risk_set_table(seed, cycle):
    rows = draw_rows(seed)
    fitted = fit_rows(
        rows, variance="model", risk_sets="pooled" if cycle else "calendar", cycle=cycle
    )
    beta = fitted.coefficients()["estimate"]
    sets = build_history(rows).risk_sets(["a", "b"], beta, cycle, weights="w", offset="o").collect()
    names = "weighted_events", "s0", "s1", "s2"
    events, s0, s1, s2 = (np.array(sets[name].to_list()) for name in names)
    assert sets["events"].sum() == sum(len(row.events) for row in rows)
    mean = s1 / s0[:, None]
    assert_allclose(
        events @ mean, sum(len(r.events) * r.weight * np.array(r.z) for r in rows), atol=1e-8
    )
    information = np.tensordot(events / s0, s2, 1) - (mean.T * events) @ mean
    assert_allclose(np.linalg.inv(information), fitted.covariance().drop("term"), rtol=1e-7)
    assert_allclose(np.cumsum(events / s0), fitted.baseline()["estimate"], rtol=1e-8)
    assert sets["at_risk"].to_list() == [
        sum(brute_force.count_passes(row, t, cycle) for row in rows) for t in sets[:, 0]
    ]


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_jackknife_matches_leave_one_out_refits(ties):
    rows = draw_rows(1)
    refits = [
        fit_rows([row for row in rows if row.id != excluded], ties=ties) for excluded in range(12)
    ]
    betas = np.array([refit.coefficients()["estimate"] for refit in refits])
    fitted = fit_rows(rows, ties=ties, variance="jackknife")
    assert fitted.statistics()["variance"].item() == "jackknife"
    assert_allclose(fitted.covariance().drop("term"), np.cov(betas.T, ddof=0) * 11, rtol=1e-7)
    # The baseline's jackknife is linear in β, so it agrees to first order.
    ends = [refit.baseline(PERIOD)["estimate"].item() for refit in refits]
    std_error = fitted.baseline(PERIOD)["std_error"].item()
    assert std_error == pytest.approx(np.std(ends) * 11**0.5, rel=0.03)
    assert fitted.baseline()["std_error"][-1] == pytest.approx(std_error)


def test_predictions_match_reference_implementation():
    rows = draw_rows(2)
    beta = brute_force.fit_coefficients(rows)
    gaps, means, psi = brute_force.compute_baseline(rows, beta, PERIOD)
    path = [
        brute_force.Row(0, 10.3, 14.0, (1, 0.5), (), offset=0.2),
        brute_force.Row(0, 14.0, 22.6, (0, -1), ()),
    ]
    total, influence = 0, 0
    for row in path:
        risks = np.exp(beta @ row.z + row.offset) * np.array(
            [brute_force.count_passes(row, gap, PERIOD) for gap in gaps]
        )
        mean = risks @ np.diff(means, prepend=0)
        total += mean
        influence += (
            risks @ np.diff(psi, axis=0, prepend=0)
            + mean * brute_force.compute_influence(rows, beta) @ row.z
        )
    frame = pl.DataFrame(
        {"start": [10.3, 14], "stop": [14.0, 22.6], "a": [1, 0], "b": [0.5, -1], "o": [0.2, 0]}
    )
    forecast = fit_rows(rows).predict(frame, by=[], method="model")
    assert_allclose(
        forecast.select("estimate", "std_error").row(0),
        [total, np.linalg.norm(influence)],
        rtol=1e-8,
    )


def test_residuals_match_reference_implementation():
    rows = draw_rows(3)
    beta, fitted = brute_force.fit_coefficients(rows), fit_rows(rows)
    scores = brute_force.sum_by_subject(rows, brute_force.compute_scores(rows, beta)[0])
    assert_allclose(fitted.residuals("score")["residual"], scores.ravel(), atol=1e-8)
    assert_allclose(
        fitted.residuals("dfbeta")["residual"],
        brute_force.compute_influence(rows, beta).ravel(),
        atol=1e-8,
    )
    martingale = sum(
        events - risk * events.sum() / risk.sum()
        for _, events, risk in brute_force.iter_slots(rows, beta, PERIOD)
    )
    assert_allclose(
        fitted.residuals()["residual"], brute_force.sum_by_subject(rows, martingale), atol=1e-8
    )


def test_extreme_risk_ratios_keep_precision():
    early = [replace(row, offset=60.0) for row in draw_rows(4)]
    late = [
        replace(
            r,
            id=r.id + 12,
            start=r.start + 30,
            stop=r.stop + 30,
            events=tuple(np.add(r.events, 30)),
        )
        for r in draw_rows(5)
    ]
    for rows in (early + late, [replace(row, offset=-60.0) for row in early] + late):
        beta, table = brute_force.fit_coefficients(rows), fit_rows(rows).coefficients()
        assert_allclose(table["estimate"], beta, rtol=1e-8)
        assert_allclose(
            table["std_error"],
            np.linalg.norm(brute_force.compute_influence(rows, beta), axis=0),
            rtol=1e-8,
        )


def test_binned_baseline_is_exact_at_bin_edges():
    history = cy.simulate(200, rate=3.0, effects={"x": 0.3}, censoring=0.5, entry=0.3).history()
    coarse = history.fit_rate(["x"], cycle=1, resolution=0.05).baseline()
    exact = history.fit_rate(["x"], cycle=1).baseline(coarse["gap"])
    assert coarse.height == 21
    assert_allclose(
        coarse.select("estimate", "std_error"), exact.select("estimate", "std_error"), rtol=1e-8
    )
