"""Strata, Prentice-Williams-Peterson models, and tests of proportionality."""

import json
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._models.rate import stratified_reader
from polars_cyclic._models.rate.effects import tabulate_effects

CASES = ["sites", "sites_tied_breslow", "sites_tied_efron"]
CASES += ["pwp_total", "pwp_total_by_event", "pwp_gap", "pwp_gap_by_event"]


@pytest.fixture(params=["separate", "stacked"])
def layout(request, monkeypatch):
    if request.param == "stacked":
        monkeypatch.setattr(stratified_reader, "MAX_BASELINES", 1)
    return request.param


def fit_reference_case(directory, name, variance):
    expected = json.loads((directory / "fits.json").read_text())["cox"][name]
    rows = pl.read_csv(directory / expected["data"])
    if name.endswith("by_event"):
        by_event = {
            f"treated_{k}": pl.col("treated") * (pl.col("event_number") == k) for k in range(1, 5)
        }
        rows = rows.with_columns(**by_event)
    history = rows.drop("event_number", strict=False).cyclic.intervals(id="id", event="event")
    return expected, history.fit_rate(
        expected["names"],
        cycle=None,
        ties=expected["ties"],
        strata=cy.EventNumber(maximum=4) if "pwp" in name else "site",
        time_scale="since_event" if "gap" in name else "calendar",
        variance=variance,
    )


@pytest.mark.parametrize("name", CASES)
def test_stratified_fit_matches_coxph(reference, name, layout):
    for variance, prefix in (("model", ""), ("robust", "robust_")):
        expected, fit = fit_reference_case(reference / "extensions", name, variance)
        assert_allclose(fit.coefficients()["estimate"], expected["estimate"], rtol=1e-6)
        assert_allclose(
            fit.coefficients()["std_error"], expected[f"{variance}_std_error"], rtol=1e-6
        )
        for transform, values in expected.get("proportionality", {}).items():
            table = fit.test_proportionality(transform=transform)
            assert table["df"].to_list() == values["degrees_of_freedom"]
            assert_allclose(table["statistic"], values[f"{prefix}statistic"], rtol=1e-6)
            assert_allclose(table["p_value"], values[f"{prefix}p_value"], rtol=1e-6)
    assert fit.statistics()["log_likelihood"].item() == pytest.approx(
        expected["log_likelihood"], abs=1e-5
    )
    _, model_fit = fit_reference_case(reference / "extensions", name, "model")
    gain = expected["log_likelihood"] - expected["null_log_likelihood"]
    assert model_fit.test(method="lrt")["statistic"].item() == pytest.approx(2 * gain, abs=1e-5)
    if layout == "stacked":
        with pytest.raises(cy.FitError, match="estimated for at most"):
            fit.baseline()
    elif baseline := expected.get("baseline"):
        table = fit.baseline(baseline["times"])
        assert table[:, 0].unique(maintain_order=True).to_list() == baseline["levels"]
        assert_allclose(table["estimate"], np.ravel(baseline["cumulative"]), rtol=1e-6)


LOG = cy.simulate(
    60, cycles=3, rate={"p": 3.0, "q": 2.0}, effects={"x": 0.5, "y": -0.3}, frailty=0.2, entry=0.3
)
EXPOSURE = LOG.exposure.with_columns(
    site=pl.format("site {}", pl.col("id") % 3), w=1 + pl.col("id") % 2
)


def build_history(events=LOG.events, exposure=EXPOSURE, **options):
    return cy.Cyclic(events).events(id="id", time="time", exposure=exposure, **options)


def test_strata_equal_event_types_with_shared_terms():
    events = LOG.events.drop("type").join(EXPOSURE.select("id", "site"), "id")
    fit = build_history(events.drop("site")).fit_rate(
        ["x", "y"], cycle=1, strata="site", weights="w"
    )
    expected = build_history(events, type="site").fit_rate(shared=["x", "y"], cycle=1, weights="w")
    assert_frame_equal(fit.coefficients(), expected.coefficients().drop("type"))
    for name in ("baseline", "curve", "peaks", "cycles", "observed", "test_seasonality"):
        table = getattr(expected, name)().rename({"type": "site"})
        assert_frame_equal(getattr(fit, name)(), table, check_dtypes=False)
    for method in ("model", "forecast"):
        window = {"start": 3, "stop": 4, "method": method}
        table = fit.predict(EXPOSURE, **window)
        assert table.columns[: EXPOSURE.width + 1] == [*EXPOSURE.columns, "estimate"]
        assert_allclose(table["estimate"], expected.predict(EXPOSURE, **window)["estimate"])
        totals = expected.predict(EXPOSURE, by="x", total=True, **window)
        assert_frame_equal(fit.predict(EXPOSURE.lazy(), by="x", **window).collect(), totals)
    with pytest.raises(cy.DataError, match="no baseline for this stratum"):
        fit.predict(EXPOSURE.with_columns(site=pl.lit("new")))
    assert "site='site 2'" in fit.plot.rate().to_json()
    assert "rate ratio" in fit.plot.ratios().to_json()


def test_strata_with_event_types_keep_a_coefficient_per_type(layout):
    options = {"cycle": None, "strata": "site", "variance": "robust", "cluster": pl.col("id") // 2}
    fit = build_history(type="type").fit_rate(["x", "y"], **options)
    for event_type in ("p", "q"):
        expected = build_history(LOG.events.filter(type=event_type)).fit_rate(["x", "y"], **options)
        tables = [(fit.coefficients(), expected.coefficients())]
        tables += [
            (fit.residuals(k), expected.residuals(k))
            for k in ("martingale", "dfbeta", "schoenfeld")
        ]
        if layout == "separate":
            tables.append((fit.baseline(2), expected.baseline(2)))
            rows = EXPOSURE.head(5)
            tables += [
                tuple(f.predict(rows, by, method="model") for f in (fit, expected))
                for by in (None, "x")
            ]
        for table, expected_table in tables:
            assert_frame_equal(table.filter(type=event_type).drop("type"), expected_table)


def test_stratified_fit_out_of_core_and_by_group_matches_in_memory(layout):
    options = {"cycle": None, "strata": ["site", cy.EventNumber(3)], "time_scale": "since_event"}
    expected = build_history().fit_rate("y", **options)
    with cy.Config(memory=30_000):
        fit = build_history(LOG.events.lazy()).fit_rate("y", **options)
    assert fit.statistics()["strata"].item() == 9
    assert_frame_equal(fit.coefficients(), expected.coefficients(), rel_tol=1e-8)
    assert_frame_equal(fit.test_proportionality(), expected.test_proportionality(), rel_tol=1e-8)
    treated = EXPOSURE.filter(x=1)
    group = build_history(LOG.events.join(treated, "id", "semi"), treated).fit_rate("y", **options)
    fits = build_history().fit_rate("y", by="x", **options)
    assert_frame_equal(fits.coefficients().filter(x=1).drop("x"), group.coefficients())


def test_matched_pairs_give_the_ratio_of_discordant_pairs():
    # In each of 4,000 pairs the first subject is the case: 1,500 and 500 pairs are discordant.
    exposed = np.repeat([[1, 0], [0, 1], [1, 1]], [1_500, 500, 2_000], axis=0).ravel()
    rows = pl.DataFrame({"id": range(8_000), "x": exposed}).with_columns(
        pair=pl.col("id") // 2, event=1 - pl.col("id") % 2, start=0, stop=1
    )
    fit = rows.cyclic.intervals(id="id", event="event").fit_rate(
        "x", cycle=None, strata="pair", variance="model"
    )
    estimate, error = fit.coefficients().select("estimate", "std_error").row(0)
    assert (estimate, error) == pytest.approx((np.log(3), (1 / 1_500 + 1 / 500) ** 0.5))
    assert "4,000 baselines by pair" in repr(fit)


@pytest.mark.parametrize("entry", [date(2024, 1, 1), datetime(2024, 1, 1, 12)])
def test_gap_times_on_a_calendar_count_from_entry_and_from_each_event(entry):
    exposure = pl.DataFrame({"id": [1, 2], "start": [entry, entry + timedelta(50)]})
    exposure = exposure.with_columns(stop=pl.col("start") + timedelta(20))
    first = 0 if isinstance(entry, datetime) else 1  # An event on the date of entry is on day 1.
    days = {1: [3 - first, 6 - first], 2: [55 - first]}
    events = pl.DataFrame(
        [(i, entry + timedelta(d)) for i in days for d in days[i]], ["id", "time"], orient="row"
    )
    history = build_history(events, exposure)
    gaps = history.fit_rate(cycle=None, time_scale="since_event").baseline()
    assert gaps["time"].to_list() == [timedelta(3), timedelta(5)]
    assert_allclose(gaps["estimate"], [2 / 5, 2 / 5 + 1 / 3])
    ages = history.fit_rate(cycle=None, time_scale="since_entry").baseline()
    assert ages["time"].to_list() == [timedelta(3), timedelta(5), timedelta(6)]


def test_events_at_one_time_share_a_stratum_and_advance_the_number():
    events = pl.DataFrame({"id": 1, "time": [1.0, 1.0, 2.0]})
    history = build_history(events, pl.DataFrame({"id": [1], "start": 0.0, "stop": 3.0}))
    table = history.fit_rate(cycle=None, strata=cy.EventNumber()).baseline()
    assert table.select("event_number", "time", "estimate").rows() == [(1, 1, 2), (3, 2, 1)]


def test_saved_fit_keeps_baselines_only_for_large_strata(tmp_path):
    path = tmp_path / "fit.json"
    fit = build_history().fit_rate("y", cycle=1, strata="site")
    fit.save(path)
    loaded, window = cy.load(path, fit_class=cy.RateFit), {"by": [], "start": 3, "stop": 4}
    assert_frame_equal(
        loaded.baseline().drop("std_error", "^conf.*$"),
        fit.baseline().drop("std_error", "^conf.*$"),
    )
    rows = EXPOSURE.drop("id")
    assert_allclose(
        loaded.predict(rows, **window)["estimate"],
        fit.predict(rows, **window)["estimate"],
        rtol=1e-3,
    )
    pairs = EXPOSURE.with_columns(pair=pl.format("secret {}", pl.col("id") // 2))
    fit = build_history(exposure=pairs).fit_rate("y", cycle=1, strata="pair")
    fit.save(path)
    assert "secret" not in path.read_text()
    assert_frame_equal(cy.load(path).coefficients(), fit.coefficients())
    with pytest.raises(cy.DataError, match="fewer than 5 subjects"):
        cy.load(path).baseline()


def test_compare_needs_the_same_strata(layout):
    def fit_strata(covariates, strata):
        return build_history().fit_rate(covariates, cycle=None, strata=strata)

    assert cy.compare(fit_strata("y", "site"), fit_strata(["x", "y"], "site")).height == 2
    for other in (None, "w"):
        with pytest.raises(cy.ArgumentError, match="different risk sets"):
            cy.compare(fit_strata("y", "site"), fit_strata("y", other))


def test_invalid_strata_are_refused():
    missing = EXPOSURE.with_columns(site=pl.when(pl.col("id") != 7).then("site"))
    with pytest.raises(cy.DataError, match=r"(?s)strata=site' is null.*\b7\b"):
        build_history(exposure=missing).fit_rate("y", cycle=1, strata="site")
    with pytest.raises(cy.FitError, match="each stratum's baseline already includes it"):
        build_history().fit_rate("site", cycle=1, strata="site")
    with pytest.raises(cy.ArgumentError, match="takes no cycle"):
        build_history().fit_rate("y", cycle=1, time_scale="since_event")
    with pytest.raises(cy.ArgumentError, match="events that have not happened"):
        build_history().fit_rate("y", cycle=1, strata=cy.EventNumber(2)).predict(EXPOSURE)
    with pytest.raises(cy.ArgumentError, match="pooled risk sets mix them"):
        build_history().fit_rate("y", cycle=1, risk_sets="pooled").test_proportionality()


def test_schoenfeld_residuals_match_their_definition():
    events = LOG.events.filter(type="p").sort("time")
    fit = build_history(events).fit_rate(["x", "y"], cycle=1, weights="w")
    z, (start, stop, weight) = (
        EXPOSURE.select("x", "y").to_numpy(),
        EXPOSURE.select("start", "stop", "w").to_numpy().T,
    )
    time, subject = events["time"].to_numpy()[:, None], events["id"].to_numpy()
    risk = (
        (start < time)
        * (time <= stop)
        * weight
        * np.exp(z @ fit.coefficients()["estimate"].to_numpy())
    )
    expected = weight[subject, None] * (z[subject] - risk @ z / risk.sum(axis=1, keepdims=True))
    table = fit.residuals("schoenfeld")
    assert table.columns == ["id", "time", "term", "residual"]
    assert_allclose(table["time"], time.repeat(2))
    assert_allclose(table["residual"], expected.ravel(), atol=1e-8)


@pytest.mark.parametrize("over", ["time", "cycle"])
def test_binned_effects_follow_a_coefficient_that_changes(over):
    log = cy.simulate(2_000, cycles=2, rate=3.0, effects={"x": 0.0})
    is_late = pl.col("time") > 1 if over == "time" else pl.col("time") % 1 > 0.5
    is_kept = ~is_late | (pl.col("x") == 0) | (pl.int_range(pl.len()) % 3 > 0)
    events = log.events.join(log.exposure.select("id", "x"), "id").filter(is_kept).drop("x")
    fit = build_history(events, log.exposure).fit_rate("x", cycle=1)
    table = tabulate_effects(fit._model, fit._model, over=over, bins=4, level=0.999)
    for row, expected in ((table.row(0, named=True), 0), (table.row(3, named=True), np.log(2 / 3))):
        assert row["low"] < expected < row["high"] < row["low"] + 0.3
    assert len(fit.plot.effects(over, bins=4).layer[1].data.values) == 4
    assert (fit.test_proportionality() if over == "time" else fit.test_constant())["p_value"][
        0
    ] < 1e-3


def test_term_curve_is_labelled_by_event_type_and_not_by_stratum():
    subjects = pl.DataFrame({"site": ["east", "west"] * 150, "x": np.linspace(-1, 1, 300)})
    log = cy.simulate(subjects, rate={"a": 3.0, "b": 3.0}, effects={"x": {"a": 0.5, "b": -0.5}})
    fit = log.history().fit_rate([cy.RCS("x", 3)], cycle=1, strata="site")
    curve = fit.curve("x")
    assert "site" not in curve.columns
    is_rising = pl.col("estimate").last() > pl.col("estimate").first()
    assert dict(curve.group_by("type").agg(is_rising).rows()) == {"a": True, "b": False}
    assert set(fit.curve()["site"]) == {"east", "west"}
