"""The mean cumulative function, the marginal mean and the test of equal means."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy


def build_history(rows):
    terminal = "terminal" if "terminal" in rows.columns else None
    return rows.cyclic.intervals(id="id", event="event", terminal=terminal)


@pytest.mark.parametrize("name", ["mixed", "frailty_tied", "sites"])
@pytest.mark.parametrize("memory", [None, 40_000])
def test_mean_and_group_test_match_reference(load_case, name, memory):
    case, rows = load_case("mean_cumulative", name)
    with cy.Config(memory=memory):
        table = build_history(rows).mean_cumulative("treated", at=case["times"])
        test = build_history(rows).test_groups("treated").row(0, named=True)
    for group in (0, 1):
        curve, expected = table.filter(treated=group), case[f"treated_{group}"]
        np.testing.assert_allclose(curve["estimate"], expected["mean"], rtol=1e-8)
        np.testing.assert_allclose(curve["std_error"], expected["std_error"], rtol=1e-8)
    assert (test["method"], test["df"]) == ("pseudo_score", 1)
    assert test["statistic"] == pytest.approx(case["test"]["statistic"], rel=1e-8)
    assert test["p_value"] == pytest.approx(case["test"]["p_value"], rel=1e-8)


def test_pooled_variance_matches_reference(load_case, monkeypatch):
    constant = "polars_cyclic._models.mean_function.group_test.MIN_SUBJECTS_FOR_SEPARATE_VARIANCE"
    monkeypatch.setattr(constant, 1000)
    case, rows = load_case("mean_cumulative", "frailty_tied")
    method, statistic, *_ = build_history(rows).test_groups("treated").row(0)
    assert method == "pooled_pseudo_score"
    assert statistic == pytest.approx(case["test"]["pooled_statistic"], rel=1e-8)


@pytest.mark.parametrize("name", ["terminal", "terminal_tied"])
@pytest.mark.parametrize("memory", [None, 40_000])
def test_marginal_mean_matches_reference(load_case, name, memory):
    case, rows = load_case("marginal_mean", f"{name}_all")
    with cy.Config(memory=memory):
        overall = build_history(rows).mean_cumulative(at=case["times"])
        grouped = build_history(rows).mean_cumulative("treated", at=case["times"])
    curves = {"all": overall} | {f"treated_{g}": grouped.filter(treated=g) for g in (0, 1)}
    for suffix, curve in curves.items():
        expected, _ = load_case("marginal_mean", f"{name}_{suffix}")
        np.testing.assert_allclose(curve["estimate"], expected["mean"], rtol=1e-8)
        np.testing.assert_allclose(curve["std_error"], expected["std_error"], rtol=1e-8)


def test_three_group_test_with_deaths_matches_dense_computation(load_case):
    _, rows = load_case("marginal_mean", "terminal_tied_all")
    rows = rows.with_columns(arm=pl.col("id") % 3)
    times, ids = np.unique(rows["stop"]), np.unique(rows["id"])
    at_risk, events, deaths = np.zeros((3, len(ids), len(times)))
    for row in rows.iter_rows(named=True):
        subject = ids.searchsorted(row["id"])
        at_risk[subject] += (row["start"] < times) & (times <= row["stop"])
        events[subject] += row["event"] * (times == row["stop"])
        deaths[subject] += row["terminal"] * (times == row["stop"])
    score, influence = np.zeros(3), []
    for arm in range(3):
        y, n, d = (array[ids % 3 == arm] for array in (at_risk, events, deaths))
        size = np.maximum(y.sum(0), 1)
        survival = np.append(1, np.cumprod(1 - d.sum(0) / size))[:-1]
        increments = survival * n.sum(0) / size
        hazard_influence = ((d - y * d.sum(0) / size) / size).cumsum(1)
        increment_influence = survival * (n - y * n.sum(0) / size) / size
        increment_influence[:, 1:] -= increments[1:] * hazard_influence[:, :-1]
        shares = np.array([at_risk[ids % 3 == g].sum(0) for g in range(3)]) / at_risk.sum(0)
        weights = y.sum(0) * ((np.arange(3) == arm)[:, None] - shares)
        score += weights @ increments
        influence.append(increment_influence @ weights.T)
    influence = np.vstack(influence)[:, :2]
    expected = score[:2] @ np.linalg.solve(influence.T @ influence, score[:2])
    statistic, df = build_history(rows).test_groups("arm").select("statistic", "df").row(0)
    assert (statistic, df) == (pytest.approx(expected), 2)


LOG = pl.DataFrame(
    {"id": list("aab"), "at": [date(2024, 1, 2), date(2024, 1, 4), date(2024, 1, 12)]}
)
FLEET = pl.DataFrame(
    {
        "id": list("abc"),
        "start": [date(2024, 1, 1), date(2024, 1, 11), date(2024, 1, 1)],
        "stop": [date(2024, 1, 5), date(2024, 1, 15), date(2024, 1, 3)],
        "scrapped": [False, False, True],
    }
)


def build_fleet(log=LOG, **options):
    return log.cyclic.events(id="id", time="at", exposure=FLEET, **options)


def test_dated_log_by_calendar_and_by_age():
    columns = "time", "at_risk", "events", "estimate"
    assert build_fleet().mean_cumulative().select(columns).rows() == [
        (date(2024, 1, 2), 2, 1, 0.5),
        (date(2024, 1, 4), 1, 2, 1.5),
        (date(2024, 1, 12), 1, 3, 2.5),
    ]
    ages = [timedelta(days) for days in (1, 2, 4, 6)]
    table = build_fleet(terminal="scrapped").mean_cumulative(at=ages, origin="start")
    assert table["time"].to_list() == ages
    assert table["at_risk"].to_list() == [3, 3, 2, 0]
    assert table["estimate"].to_list() == pytest.approx([0, 2 / 3, 2 / 3 + 2 / 3 / 2, None])


def test_until_censors_later_terminal_event():
    options = {"until": date(2024, 1, 2), "outside": "drop"}
    rows = build_fleet(terminal="scrapped", **options).to_intervals().collect()
    assert not rows["scrapped"].any()


def test_intervals_have_terminal_event_in_last_row_only():
    log = LOG.with_columns(id=pl.Series(list("cab")))
    history = build_fleet(log, terminal="scrapped")
    rows = history.to_intervals().collect()
    assert rows.filter(id="c")["scrapped"].to_list() == [False, True]
    reread = rows.cyclic.intervals(id="id", event="event", terminal="scrapped")
    assert_frame_equal(reread.mean_cumulative(), history.mean_cumulative())


def test_each_event_type_has_its_own_curve():
    log = LOG.with_columns(mode=pl.Series(["leak", "wear", "leak"]))
    table = build_fleet(log, type="mode").mean_cumulative()
    assert table.select("type", "estimate").rows() == [("leak", 0.5), ("leak", 1.5), ("wear", 1)]


def test_single_system_has_no_standard_error():
    system = LOG.cyclic.events(time="at", since="2024-01-01", until="2024-01-31")
    table = system.mean_cumulative()
    assert table["estimate"].to_list() == [1, 2, 3]
    assert table.select("std_error", "conf_low", "conf_high").null_count().row(0) == (3, 3, 3)


@pytest.mark.parametrize(
    ("stop", "terminal", "message"),
    [
        ([2, 5], [1, 0], r"followed by more exposure(.|\n)*stop=2"),
        ([2, 5], [0, 2], "neither 0 nor 1"),
        ([2, 5], [0, None], "`terminal` is null"),
        ([1, 2], [0, 1], "not at risk"),
    ],
)
def test_invalid_terminal_events_are_refused(stop, terminal, message):
    rows = pl.DataFrame(
        {"id": 1, "start": [0, 2], "stop": stop, "event": [1, 0], "terminal": terminal}
    )
    with pytest.raises(cy.DataError, match=message):
        build_history(rows).mean_cumulative()


def test_unsupported_inputs_are_refused():
    with pytest.raises(cy.DataError, match="needs event times"):
        FLEET.cyclic.counts(id="id", count="scrapped").mean_cumulative()
    with pytest.raises(cy.DataError, match="no groups to compare"):
        build_fleet(until=date(2024, 1, 5), outside="drop").test_groups("start")
    with pytest.raises(cy.DataError, match="'scrapped' describes the event"):
        build_fleet(terminal="scrapped").fit_rate("scrapped", cycle=None)


def test_chart_shows_each_group_as_text():
    fleet = FLEET.with_columns(site=pl.Series(["<b>", "east", "<b>"]))
    history = LOG.cyclic.events(id="id", time="at", exposure=fleet)
    chart = history.plot.mean_cumulative("site", origin="start")
    points = [(row["label"], row["time"], row["estimate"]) for row in chart.data.values]
    assert points == [("<\u2060b>", 2, 0.5), ("<\u2060b>", 4, 1.5), ("east", 2, 1)]
    assert "<b>" not in chart.to_json()
