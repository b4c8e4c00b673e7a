"""Efron's baseline and martingale residuals, against R's survival 3.5-3."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy

ROWS = pl.DataFrame(
    {
        "id": [1, 1, 2, 3, 3, 4, 5, 5, 6, 7],
        "start": [0, 2, 0, 1, 4, 0, 0, 2, 3, 0],
        "stop": [2, 6, 4, 4, 7, 2, 2, 6, 7, 5],
        "event": [1, 1, 1, 1, 0, 1, 0, 1, 1, 0],
        "x": [1.0, 1, 0, 1, 0, 0, 1, 0, 1, 0.5],
        "w": [1.0, 1, 2, 1, 1, 3, 0.5, 0.5, 1, 2],
    }
)
TIMES = [2, 4, 6, 7]
# survfit(coxph(Surv(start, stop, event) ~ x, robust = FALSE), data.frame(x = 0)), and
# residuals(fit, collapse = id, weighted = TRUE).
R_VALUES = {
    None: {
        "estimate": [0.34791773168, 0.69583546336, 1.25370877148, 1.73188589272],
        "std_error": [0.300991742833, 0.490257416401, 0.785741027506, 1.059197534745],
        "residual": [
            0.9092805474,
            0.3989902850,
            -0.691917483,
            0.7469080167,
            -0.1260726911,
            -0.5102902624,
            -0.7268984126,
        ],
    },
    "w": {
        "estimate": [0.531913278281, 1.060747945638, 1.630325645676, 2.205130222500],
        "std_error": [0.299052223687, 0.527075420461, 0.821972698244, 1.111611821384],
        "residual": [
            1.0219871144,
            0.1743944415,
            -0.8196023075,
            1.8520491,
            -0.1664768749,
            -0.2377148954,
            -1.824636578,
        ],
    },
}


def fit_efron(rows=ROWS, **options):
    history = cy.Cyclic(rows).intervals(id="id", event="event")
    options = {"covariates": "x", "cycle": None, "variance": "model"} | options
    return history.fit_rate(ties="efron", **options)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("options", [{}, {"cycle": 10}, {"resolution": 1}], ids=str)
def test_baseline_and_residuals_match_coxph(weights, options):
    fit, expected = fit_efron(weights=weights, **options), R_VALUES[weights]
    jumps = fit.baseline().filter(pl.first().is_in(np.array(TIMES, float)))
    for table in (jumps, fit.baseline(TIMES)):
        assert_allclose(table["estimate"], expected["estimate"], rtol=1e-8)
        assert_allclose(table["std_error"], expected["std_error"], rtol=1e-8)
    assert_allclose(fit.residuals()["residual"], expected["residual"], rtol=1e-8)


def test_baseline_at_the_mean_offset_matches_basehaz():
    rows = ROWS.with_columns(o=pl.Series([0, 0, 0.2, 0, 0, 0.5, 0, 0, 0.1, 0], dtype=pl.Float64))
    baseline = fit_efron(rows, offset="o").baseline()["estimate"] * np.exp(rows["o"].mean())
    assert_allclose(baseline, [0.325834134118, 0.672683123864, 1.238969713093, 1.713848133231])


def test_robust_baseline_error_is_the_derivative_in_subject_weights():
    def estimate_baseline(subject, change):
        weights = pl.col("w") * (1 + change * (pl.col("id") == subject))
        return fit_efron(covariates=(), weights=weights).baseline()["estimate"].to_numpy()

    derivatives = [
        (estimate_baseline(i, 1e-5) - estimate_baseline(i, -1e-5)) / 2e-5 for i in range(1, 8)
    ]
    fit = fit_efron(covariates=(), weights="w", variance="robust")
    for table in (fit.baseline(), fit.baseline(TIMES)):
        assert_allclose(table["std_error"], np.linalg.norm(derivatives, axis=0), rtol=1e-7)


def test_jackknife_baseline_matches_efron_refits():
    refits = [
        fit_efron(ROWS.filter(pl.col("id") != i), covariates=()).baseline(4) for i in range(1, 8)
    ]
    error = fit_efron(covariates=(), variance="jackknife").baseline(4)["std_error"].item()
    assert error == pytest.approx(np.std(pl.concat(refits)["estimate"].to_numpy()) * 6**0.5)


def test_loaded_model_keeps_the_efron_baseline(tmp_path):
    fit_efron().save(tmp_path / "fit.json")
    baseline = cy.load(tmp_path / "fit.json").baseline()
    assert_allclose(baseline["estimate"], R_VALUES[None]["estimate"], rtol=1e-8)


def test_predictions_are_not_inflated_by_ties():
    events = pl.DataFrame({"id": np.arange(4).repeat(6), "time": np.tile(np.arange(1, 7), 4)})
    history = cy.Cyclic(events).events(
        id="id", time="time", exposure=events.select("id").unique(), start=0, stop=6
    )
    fit = history.fit_rate(cycle=6, ties="efron")
    assert fit.baseline(6)["estimate"].item() == pytest.approx(6 * (1 / 4 + 1 / 3 + 1 / 2 + 1))
    assert fit.predict(start=6, stop=12, method="model")["estimate"].item() == pytest.approx(6)


def test_pooled_ties_match_rows_that_are_folded_by_hand():
    rows = ROWS.with_columns(pl.col("start", "stop") / 2)
    cycles = rows.with_columns(cycle=pl.int_ranges(pl.col("start").floor(), pl.col("stop").ceil()))
    folded = (
        cycles.explode("cycle")
        .with_row_index("row")
        .with_columns(
            id="row",
            start=(pl.col("start") - pl.col("cycle")).clip(0),
            stop=(pl.col("stop") - pl.col("cycle")).clip(0, 1),
            event=pl.col("event") * (pl.col("stop") <= pl.col("cycle") + 1),
        )
    )
    fit, expected = fit_efron(rows, cycle=1, risk_sets="pooled"), fit_efron(folded)
    assert_allclose(fit.coefficients()["estimate"], expected.coefficients()["estimate"], rtol=1e-8)
    assert_allclose(fit.baseline(), expected.baseline(), rtol=1e-8)


def test_proportionality_and_schoenfeld_residuals_match_cox_zph():
    fit = fit_efron()
    for transform, expected in (("km", 0.682378170802), ("identity", 0.615633411292)):
        assert_allclose(fit.test_proportionality(transform=transform)["statistic"], expected)
    high, low = [0.391367159067, 0.478177121243], [-0.608632840933, -0.521822878757]
    expected = [high[0], low[0], low[0], high[0], high[1], low[1], high[1]]
    assert_allclose(fit.residuals("schoenfeld")["residual"], expected)


def test_rank_transform_uses_the_midranks_of_the_events():
    ranks = dict(enumerate([0.0, 0.5, 1.5, 2.0, 3.5, 4.0, 5.5, 7.0]))
    ranked = ROWS.with_columns(
        pl.col("start", "stop").replace_strict(ranks, return_dtype=pl.Float64)
    )
    expected = fit_efron(ranked).test_proportionality(transform="identity")["statistic"]
    assert_allclose(fit_efron().test_proportionality(transform="rank")["statistic"], expected)
