"""The history and the outcomes in forecast charts, and the chart of anomalies."""

import io
from datetime import date

import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy
from tests.charts import get_tables, render_labels

FIRST_DAY, LAST_FITTED_DAY, LAST_DAY = date(2024, 1, 1), date(2024, 6, 2), date(2024, 6, 30)
WINDOW = {"start": date(2024, 6, 3), "stop": LAST_DAY}
SITES = pl.DataFrame({"site": ["east", "west"] * 15})
SIMULATION = cy.simulate(SITES, cycle="1w", cycles=26, start=FIRST_DAY, rate={"a": 3.0, "b": 1.0})
HOSTS = SIMULATION.exposure.drop("start", "stop")
BURST = pl.DataFrame({"id": 7, "time": [date(2024, 6, 12)] * 90, "type": "a"})
EVENTS = pl.concat([SIMULATION.events, BURST], how="diagonal_relaxed")


def create_history(start, stop):
    events = EVENTS.filter(pl.col("time").is_between(start, stop))
    return events.cyclic.events(
        id="id", time="time", type="type", exposure=HOSTS, start=start, stop=stop
    )


def count_by_week(events):
    weeks = events.group_by(pl.col("time").dt.truncate("1w")).len().sort("time")
    return weeks["len"].to_numpy()


def get_outcomes(chart):
    return pl.concat(get_tables(chart, "is_flagged")).sort("time")


@pytest.fixture(scope="module")
def fit():
    return create_history(FIRST_DAY, LAST_FITTED_DAY).fit_rate(cycle="1w")


@pytest.fixture(scope="module")
def june():
    return create_history(*WINDOW.values())


def test_history_and_outcomes_count_the_subjects_of_each_panel(fit, june):
    hosts = HOSTS.filter(pl.col("id") < 20)
    options = {"every": "1w", "types": "a", "outcomes": june, **WINDOW}
    chart = fit.plot.forecast(hosts, "site", past=10, **options)
    for site, panel in zip(["east", "west"], chart.concat, strict=True):
        events = EVENTS.filter(type="a").join(hosts.filter(site=site), "id", "semi")
        expected = count_by_week(events)
        assert_allclose(get_tables(panel, "past")[0]["past"], expected[12:22])
        assert_allclose(get_outcomes(panel)["observed"], expected[22:])
    assert get_outcomes(chart.concat[1]).filter(when="2024-06-10")["is_flagged"].item()
    forecast = fit.predict(hosts, "site", every="1w", **WINDOW).filter(site="west", type="a")
    assert_allclose(get_tables(chart.concat[1], "estimate")[0]["estimate"], forecast["estimate"])


def test_cumulative_total_accumulates_outcomes_of_all_types(fit, june):
    chart = fit.plot.forecast(
        HOSTS, every="1w", cumulative=True, total=True, outcomes=june, **WINDOW
    )
    assert_allclose(get_outcomes(chart)["observed"], count_by_week(EVENTS)[22:].cumsum())
    assert get_tables(chart, "past") == []


def test_partly_observed_periods_are_omitted(fit):
    outcomes = create_history(date(2024, 6, 3), date(2024, 6, 19))
    chart = fit.plot.forecast(HOSTS, every="1w", types="b", outcomes=outcomes, **WINDOW)
    assert get_outcomes(chart)["when"].to_list() == ["2024-06-03", "2024-06-10"]
    chart = fit.plot.forecast(
        HOSTS, every="1mo", types="b", start=date(2024, 8, 1), stop=date(2024, 9, 30)
    )
    assert get_tables(chart, "past")[0]["when"].to_list() == [f"2024-0{m}-01" for m in range(1, 6)]


def test_forecast_without_frame_shows_mean_history_per_subject(fit):
    (past,) = get_tables(fit.plot.forecast(every="1w", types="b", **WINDOW), "past")
    assert_allclose(past["past"], count_by_week(EVENTS.filter(type="b"))[:22] / 30)


def test_rows_without_ids_have_no_history(fit, june):
    assert get_tables(fit.plot.forecast(SITES, **WINDOW), "past") == []
    with pytest.raises(cy.ArgumentError, match="`outcomes` requires the id column 'id'"):
        fit.plot.forecast(SITES, outcomes=june, **WINDOW)


def test_loaded_fit_draws_history_argument(fit, june):
    file = io.StringIO()
    fit.save(file)
    plots = cy.load(io.StringIO(file.getvalue())).plot
    july = {"start": date(2024, 7, 1), "stop": date(2024, 7, 14), "every": "1w", "types": "b"}
    assert get_tables(plots.forecast(HOSTS, **july), "past") == []
    (past,) = get_tables(plots.forecast(HOSTS, history=june, **july), "past")
    assert_allclose(past["past"], count_by_week(EVENTS.filter(type="b"))[22:])


def test_loaded_fit_draws_forecast_with_time_covariates(june):
    days = pl.date_range(FIRST_DAY, LAST_DAY, eager=True)
    weather = pl.DataFrame({"day": days, "wet": days.dt.day() % 3 == 0})
    history = create_history(FIRST_DAY, LAST_FITTED_DAY).with_time_covariates(weather, time="day")
    file = io.StringIO()
    history.fit_rate(["wet"], cycle="1w").save(file)
    loaded = cy.load(io.StringIO(file.getvalue()))
    options = {"every": "1w", "time_covariates": weather, **WINDOW}
    chart = loaded.plot.forecast(HOSTS, outcomes=june, types="b", **options)
    expected = loaded.predict(HOSTS, by=[], **options).filter(type="b")
    assert_allclose(get_tables(chart, "estimate")[0]["estimate"], expected["estimate"])
    assert_allclose(get_outcomes(chart)["observed"], count_by_week(EVENTS.filter(type="b"))[22:])


@pytest.mark.parametrize(("every", "period"), [(None, "1d"), ("1w", "1w")])
def test_glm_forecast_shows_fitted_and_new_responses(every, period):
    days = EVENTS.group_by("time").agg(calls=pl.len()).sort("time")
    fitted, new = days.filter(pl.col("time") <= LAST_FITTED_DAY), days.tail(28)
    fit = fitted.cyclic.fit_glm("calls", [cy.Cosinor("time", "1w")], family="poisson")
    expected = days.group_by_dynamic("time", every=period).agg(pl.col("calls").sum())["calls"]
    chart = fit.plot.forecast(new, every=every, past=5)
    past, outcomes = get_tables(chart, "past")[0]["past"], get_outcomes(chart)["observed"]
    assert_allclose(pl.concat([past, outcomes]), expected.tail(5 + len(outcomes)))
    assert get_tables(fit.plot.forecast(new.drop("calls"), every=every), "is_flagged") == []
    twice = pl.concat([new, new])
    assert get_tables(fit.plot.forecast(twice, every=every), "past") == []


def test_anomaly_chart_flags_rows_of_detect_anomalies(fit, june):
    expected = fit.detect_anomalies(june).filter(type="a")
    points = get_outcomes(fit.plot.anomalies(june, types="a"))
    assert points["observed"].to_list() == expected["observed"].to_list()
    assert points["is_flagged"].to_list() == expected["is_anomaly"].to_list()
    assert "2024-06-12" in points.filter("is_flagged")["when"]


def test_anomaly_chart_ranks_many_groups(fit, june):
    panels = fit.plot.anomalies(june, "1w", "id").concat
    assert (len(panels), panels[0].title.text) == (12, "7, a")
    chart = fit.plot.anomalies(june, None, "id")
    (rows,) = get_tables(chart, "q_value")
    assert (rows.height, rows["label"][0], rows["is_flagged"][0]) == (30, "7, a", True)
    assert "7, a" in render_labels(chart)
