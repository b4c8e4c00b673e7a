"""Charts, checked by their embedded data and their rendered text."""

import json
import subprocess
import sys
from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
import vl_convert
from numpy.testing import assert_allclose

import polars_cyclic as cy
from tests.charts import get_tables, render_labels

NEXT_YEAR = {"start": date(2024, 1, 1), "stop": date(2024, 12, 31)}


def compute_summer_factor(phase):
    return 1 + 0.6 * np.cos(2 * np.pi * (phase - 0.5))


@pytest.fixture(scope="module")
def simulation():
    return cy.simulate(
        400,
        cycle="1y",
        start=date(2020, 1, 1),
        rate={"seal": 12.0, "bearing": 6.0},
        effects={"coastal": 0.5},
        season=compute_summer_factor,
        entry=0.3,
    )


@pytest.fixture(scope="module")
def fit(simulation):
    return simulation.history().fit_rate(["coastal"], cycle="1y")


@pytest.fixture(scope="module")
def weeks():
    random = np.random.default_rng(0)
    week, x = random.integers(1, 53, 4_000), random.normal(size=4_000)
    cosine = np.cos(2 * np.pi * week / 52)
    return pl.DataFrame(
        {
            "week": week,
            "x": x,
            "site": random.choice(["north", "south"], 4_000),
            "ill": random.random(4_000) < 0.3 + 0.2 * cosine,
            "calls": random.poisson(np.exp(1 + cosine + 0.3 * x)),
            "level": 20 + 5 * cosine + x,
        }
    )


def test_event_bars_match_monthly_counts(simulation):
    (bars,) = get_tables(simulation.history().plot.events(types="seal"), "events")
    months = simulation.events.filter(type="seal").group_by(pl.col("time").dt.truncate("1mo")).len()
    assert bars.select("when", "events").rows() == months.sort("time").cast({"time": str}).rows()
    assert bars["at_risk"][0] < 320 < 399 < bars["at_risk"][-1] <= 400


def test_event_bars_use_local_days_and_include_last_instant():
    zone = ZoneInfo("America/New_York")
    times = [
        datetime(2024, 3, day, hour, tzinfo=zone) for day, hour in [(9, 23), (10, 23), (12, 0)]
    ]
    history = pl.DataFrame({"at": times}).cyclic.events(
        time="at", since=datetime(2024, 3, 9, tzinfo=zone), until=times[-1]
    )
    (bars,) = get_tables(history.plot.events("rate", every="1d"), "rate")
    assert bars["when"].to_list()[:3] == ["2024-03-09", "2024-03-10", "2024-03-11"]
    assert_allclose(bars["rate"][:2], [1, 24 / 23])
    assert bars["events"].sum() == 3


def test_chart_size_is_bounded():
    history = cy.simulate(2_000, rate=30.0).history()
    assert len(history.plot.events().to_json()) < 40_000
    assert len(history.fit_rate(cycle=1.0).plot.baseline().to_json()) < 200_000


def test_rate_points_match_simulated_rate(fit):
    chart = fit.plot.rate(types="seal")
    (points,), (curve,) = get_tables(chart, "observed"), get_tables(chart, "estimate")
    assert_allclose(
        points["observed"], 12 / 365.25 * compute_summer_factor(points["phase"]), rtol=0.15
    )
    assert_allclose(curve["conf_high"], fit.curve(points=337).filter(type="seal")["conf_high"])


def test_clock_angle_is_clockwise_from_top(fit):
    (points,) = get_tables(fit.plot.clock(types="seal"), "observed")
    x, y = points["x"].to_numpy(), points["y"].to_numpy()
    assert_allclose(np.arctan2(x, y) / (2 * np.pi) % 1, points["phase"])
    assert np.ptp(np.hypot(x, y) / points["observed"].to_numpy()) < 1e-9


def test_baseline_has_one_line_per_cycle():
    events = pl.DataFrame({"at": [1.0, 2.0, 3.0, 12.5, 21.0, 29.0]})
    chart = events.cyclic.events(time="at", since=0, until=30).fit_rate(cycle=10).plot.baseline()
    ends = get_tables(chart, "cycle_baseline")[0].filter(phase=1)
    assert ends["label"].to_list() == ["0", "10", "20"]
    assert_allclose(ends["cycle_baseline"], [3, 1, 2], rtol=1e-6)
    assert get_tables(chart, "band_low")[0]["estimate"][-1] == pytest.approx(2)


def test_forecast_ratio_and_cycle_charts_match_result_frames(fit, simulation):
    totals = fit.predict(simulation.exposure, by=[], every="1mo", **NEXT_YEAR).filter(type="seal")
    for cumulative, name in ((False, "pred_high"), (True, "cumulative_pred_high")):
        chart = fit.plot.forecast(
            simulation.exposure, cumulative=cumulative, types="seal", **NEXT_YEAR
        )
        assert_allclose(get_tables(chart, "pred_high")[0]["pred_high"], totals[name])
    assert len(fit.plot.forecast(simulation.exposure.lazy(), "coastal", **NEXT_YEAR).concat) == 4
    assert_allclose(get_tables(fit.plot.ratios(), "low")[0]["low"], fit.coefficients()["ratio_low"])
    (cycles,) = get_tables(fit.plot.cycles(types="seal"), "ratio")
    assert_allclose(cycles["ratio"], fit.cycles().filter(type="seal")["ratio"])
    assert_allclose(cycles["high"] - 1, 1.96 / cycles["expected"].sqrt(), rtol=0.03)


def test_merged_residuals_count_every_subject(fit):
    residuals = fit.residuals().filter(type="seal")
    (cells,) = get_tables(fit.plot.residuals(types="seal"), "count")
    assert cells.height < cells["count"].sum() == residuals.height
    (groups,) = get_tables(fit.plot.calibration(types="seal"), "count")
    assert groups["observed"].dot(groups["count"]) == pytest.approx(residuals["observed"].sum())


def test_duane_slope_matches_power_law_shape():
    fit = cy.simulate(40, rate=5.0, shape=1.8).history().fit_intensity()
    (table,) = get_tables(fit.plot.duane(), "fitted")
    slope = np.polyfit(table["age"].log(), table["fitted"].log(), 1)[0]
    assert slope == pytest.approx(1 - fit.parameters().filter(term="alpha")["estimate"].item())
    assert table["observed"].drop_nulls()[-1] == pytest.approx(table["fitted"][-1], rel=0.02)


def test_duane_axis_title_names_age_unit(simulation):
    fit = simulation.history().fit_intensity(origin=date(2020, 1, 1), unit="1y")
    assert "age (years)" in render_labels(fit.plot.duane(types="seal"))


def test_intensity_points_are_on_curve_scale(simulation):
    season = cy.Cosinor("time", "1y", harmonics=3)
    fit = simulation.history().fit_intensity(["coastal", season], baseline="constant")
    chart = fit.plot.rate(types="seal")
    (points,), (curve,) = get_tables(chart, "observed"), get_tables(chart, "estimate")
    expected = np.interp(points["phase"], curve["phase"], curve["estimate"])
    assert_allclose(points["observed"], expected, rtol=0.15)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("response", "family"), [("ill", "binomial"), ("calls", "poisson"), ("level", "gaussian")]
)
def test_glm_points_equal_means_without_other_terms(weeks, response, family, lazy):
    rows = weeks.with_columns(residual=1.0)
    fit = (rows.lazy() if lazy else rows).cyclic.fit_glm(
        response, [cy.Cosinor("week", 52, by="site")], family=family, variance="robust"
    )
    panels = fit.plot.curve().concat
    assert [panel.title.text for panel in panels] == ["north", "south"]
    means = weeks.filter(site="south").group_by("week").agg(pl.col(response).mean()).sort("week")
    assert_allclose(get_tables(panels[1], "observed")[0]["observed"], means[response], rtol=2e-3)


def test_glm_points_are_adjusted_for_other_terms(weeks):
    fit = weeks.cyclic.fit_glm("level", ["x", cy.Cosinor("week", 52)], family="gaussian")
    (points,) = get_tables(fit.plot.curve(), "observed")
    expected = 20 + weeks["x"].mean() + 5 * np.cos(2 * np.pi * points["phase"])
    assert_allclose(points["observed"], expected, atol=0.01)
    assert get_tables(fit.plot.ratios(), "low")[0]["label"].to_list() == ["x"]


def test_glm_points_reject_changed_source(weeks, tmp_path):
    weeks.write_csv(path := tmp_path / "weeks.csv")
    terms = [pl.col("x") - pl.col("x").mean(), cy.Cosinor("week", 52)]
    fit = pl.scan_csv(path).cyclic.fit_glm("calls", terms, family="poisson")
    assert get_tables(fit.plot.residuals(), "count")[0]["count"].sum() == weeks.height
    weeks.head(100).write_csv(path)
    with pytest.raises(cy.DataError, match="changed"):
        fit.plot.curve()


def test_calibration_weights_by_trials_and_accepts_new_rows(weeks):
    totals = weeks.group_by("week").agg(pl.col("ill").sum(), tested=pl.len())
    term = [cy.Cosinor("week", 52)]
    fit = totals.cyclic.fit_glm("ill", term, trials="tested")
    (pooled,) = get_tables(fit.plot.calibration(bins=1), "count")
    assert pooled["observed"].item() == pytest.approx(weeks["ill"].mean())
    (no_cases,) = get_tables(fit.plot.calibration(totals.with_columns(ill=0)), "count")
    assert_allclose(no_cases["observed"], 0, atol=1e-12)
    (forecast,) = get_tables(fit.plot.forecast(totals), "pred_low")
    assert_allclose(forecast["estimate"], fit.predict(totals, by="week")["estimate"])


@pytest.mark.parametrize(
    ("cycle", "start", "labels"),
    [
        ("1y", date(2020, 1, 1), "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"),
        (cy.Cycle("1y", origin=date(2020, 7, 1)), datetime(2020, 1, 1), "Jul Aug Sep Oct Nov Dec"),
        ("1w", date(2024, 1, 1), "Mon Tue Wed Thu Fri Sat Sun"),
        ("1w", datetime(2024, 1, 1), "Mon Tue Wed Thu Fri Sat Sun"),
        ("1d", datetime(2024, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")), "00:00 03:00 06:00 09:00"),
        (24, 0, "0 4 8 12 16 20"),
    ],
)
def test_phase_axis_has_calendar_labels(cycle, start, labels):
    fit = cy.simulate(20, cycle=cycle, start=start, rate=5.0).history().fit_rate(cycle=cycle)
    assert " ".join(render_labels(fit.plot.rate())).startswith(labels)


@pytest.mark.parametrize(
    ("cycle", "unit", "units_per_day"),
    [("1w", "day", 1), ("1d", "hour", 24), ("1h", "hour", 24), ("10m", "minute", 1440)],
)
def test_rate_unit_follows_cycle_length(cycle, unit, units_per_day):
    history = cy.simulate(20, cycle=cycle, start=datetime(2024, 1, 1), rate=50.0).history()
    fit = history.fit_rate(cycle=cycle)
    chart = fit.plot.rate()
    assert f"events per subject per {unit}" in render_labels(chart)
    (curve,), (points,) = get_tables(chart, "estimate"), get_tables(chart, "observed")
    assert_allclose(curve["estimate"] * units_per_day, fit.curve(points=337)["estimate"])
    assert points["observed"].mean() == pytest.approx(curve["estimate"].mean(), rel=0.02)


def test_equal_expected_values_have_round_ticks():
    plots = cy.simulate(29, rate=57.3).history().fit_rate(cycle=1).plot
    for chart in (plots.residuals(), plots.calibration()):
        numbers = [label for label in render_labels(chart) if label[-1].isdigit()]
        assert len(numbers) > 8
        assert max(map(len, numbers)) <= 5


def test_single_system_residuals_are_by_cycle():
    events = pl.DataFrame({"at": [1.0, 2.0, 3.0, 12.5, 21.0, 29.0]})
    fit = events.cyclic.events(time="at", since=0, until=30).fit_rate(cycle=10)
    (cells,) = get_tables(fit.plot.residuals(), "count")
    assert_allclose(cells["residual"].sort(), [-1, 0, 1], atol=1e-12)


def test_bandwidth_is_passed_to_curve(fit):
    (curve,) = get_tables(fit.plot.rate(bandwidth=0.2, types="seal"), "estimate")
    expected = fit.curve(points=337, bandwidth=0.2).filter(type="seal")
    assert_allclose(curve["estimate"], expected["estimate"])


def test_ratios_include_holidays(simulation):
    holidays = cy.Holidays("time", [date(year, 7, 4) for year in range(2020, 2024)])
    terms = ["coastal", holidays, cy.Cosinor("time", "1y")]
    fit = simulation.history().fit_intensity(terms, baseline="constant")
    labels = get_tables(fit.plot.ratios(types="seal"), "low")[0]["label"]
    assert labels.to_list() == ["coastal · seal", "time_holidays_day · seal"]


def test_types_select_all_strata_of_a_type(simulation):
    plots = simulation.history().fit_rate(cycle="1y", strata="coastal").plot
    titles = [panel.title.text for panel in plots.cycles(types="seal").concat]
    assert [("seal" in title, "coastal" in title) for title in titles] == [(True, True)] * 2
    with pytest.raises(cy.ArgumentError, match="choose from 'bearing', 'seal'"):
        plots.cycles(types="valve")


def test_baseline_axes_follow_cycle_of_each_type(simulation):
    fit = simulation.history().fit_rate(cycle={"seal": "1y", "bearing": "1w"})
    assert {"Feb", "Tue"} <= set(render_labels(fit.plot.baseline()))


@pytest.mark.parametrize(
    "name", ["a.b[0]", 'it\'s "x" \\', "</script><b>", "constructor", "^.*$", "datum.x + 1"]
)
def test_user_text_is_displayed_and_not_evaluated(weeks, name):
    rows = weeks.head(300).select(
        "week", pl.col("calls").alias(name), pl.col("x").alias(f"{name}2"), site=pl.lit(name)
    )
    fit = rows.cyclic.fit_glm(name, [f"{name}2", cy.Cosinor("week", 52)], family="poisson")
    history = cy.simulate(20, rate={name: 2.0, "other": 1.0}, effects={name: 0.1}).history()
    for chart, label in [
        (fit.plot.curve(), f"mean count of {name}"),
        (fit.plot.forecast(rows, by="site"), f"Forecast: {name}"),
        (fit.plot.ratios(), f"{name}2"),
        (history.plot.events(), name),
        (history.fit_rate(shared=[name], cycle=1.0).plot.ratios(), name),
    ]:
        assert label in render_labels(chart)
        assert "</script><b>" not in chart.to_html()
        compiled = vl_convert.vegalite_to_vega(chart.to_json())
        assert not any(name in expression for expression in iter_expressions(compiled))


def iter_expressions(node):
    """The strings that Vega evaluates or uses as field names."""
    pairs = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in pairs:
        if isinstance(value, dict | list):
            yield from iter_expressions(value)
        elif key in ("signal", "expr", "update", "test", "field"):
            yield json.dumps(value)


def test_loaded_fit_draws_curves_without_points(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    plot = cy.load(tmp_path / "fit.json").plot
    assert [len(get_tables(plot.rate(), field)) for field in ("estimate", "observed")] == [2, 0]
    assert [
        len(get_tables(plot.baseline(), field)) for field in ("estimate", "cycle_baseline")
    ] == [2, 0]
    with pytest.raises(cy.CyclicError, match="needs the data"):
        plot.residuals()


def test_inapplicable_chart_raises_error(fit, simulation, weeks):
    regression = weeks.cyclic.fit_glm("ill", [cy.Cosinor("week", 52)]).plot
    for call, message in [
        (fit.plot.duane, "fit_intensity"),
        (regression.baseline, "fit_rate"),
        (regression.cycles, "fit_rate"),
        (regression.ratios, "no covariates"),
        (regression.forecast, "requires `frame`"),
        (lambda: regression.forecast(weeks, drift=True), "`drift` applies to"),
        (lambda: regression.anomalies(simulation.history()), "fit_rate"),
        (lambda: fit.plot.forecast(simulation.exposure, past=-1), "`past` must be"),
        (lambda: regression.forecast(weeks, along="ill"), "times or numbers"),
        (lambda: fit.plot.rate(types="valve"), "'bearing', 'seal'"),
        (lambda: fit.plot.rate(bins=0), "integer from 1"),
        (lambda: fit.plot.forecast(simulation.exposure, by="id", **NEXT_YEAR), "too many panels"),
        (
            lambda: weeks.cyclic.events(time="week", since=0, until=52).plot.events(every=1e-3),
            "many",
        ),
        (simulation.history().fit_rate(cycle=None).plot.rate, "needs a cycle"),
    ]:
        with pytest.raises(cy.CyclicError, match=message):
            call()


def test_missing_altair_error_names_plot_extra():
    program = (
        "import sys; sys.modules['altair'] = None\n"
        "import polars_cyclic as cy; cy.simulate(5).history().plot"
    )
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "install the `plot` extra" in failed.stderr
