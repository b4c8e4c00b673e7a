import json
from datetime import date

import polars as pl
import pytest
from scipy import stats

import polars_cyclic as cy


@pytest.mark.parametrize(
    "name", ["fleet", "failure_truncated", "delayed_entry", "gapped", "valve_seat", "cgd"]
)
def test_trend_test_matches_reference(reference, name):
    directory = reference / "intensity"
    known = json.loads((directory / "fits.json").read_text())["datasets"][name]
    events, rows = (pl.read_csv(directory / file) for file in known["files"])
    history = events.cyclic.events(id="id", time="time", exposure=rows)
    for key, truncated in (("trend", None), ("trend_all_events", False)):
        expected = known.get(key) or known["trend"]
        for row in history.trend_test(failure_truncated=truncated).to_dicts():
            test = expected[row["method"]]
            assert (row["events"], row["df"]) == (expected["n_events_used"], test.get("dof"))
            assert row["p_value"] == pytest.approx(test["p_two_sided"], rel=1e-6)
            for column in ("statistic", "p_increasing", "p_decreasing"):
                assert row[column] == pytest.approx(test[column], rel=1e-6)


def test_trend_test_is_invariant_to_row_splits():
    log = cy.simulate(30, rate={"a": 1.0, "b": 2.0}, shape={"a": 2.0})
    halves = [log.exposure.with_columns(stop=1.5), log.exposure.with_columns(start=1.5)]
    split = log.events.cyclic.events(id="id", time="time", type="type", exposure=pl.concat(halves))
    table = log.history().trend_test()
    assert table["type"].to_list() == ["a", "a", "b", "b"]
    assert (table["p_increasing"] < 0.001).to_list() == [True, True, False, False]
    assert split.trend_test()["statistic"].to_list() == pytest.approx(table["statistic"].to_list())


def test_trend_test_is_unbiased_in_short_date_windows():
    log = cy.simulate(5000, cycle="1w", cycles=2, rate=3.0, start=date(2024, 1, 1))
    assert log.history().trend_test()["p_value"].min() > 2 * stats.norm.sf(3)


def test_trend_test_refuses_counts_and_truncating_events():
    rows = pl.DataFrame({"start": [0.0], "stop": [2.0], "n": [1]})
    with pytest.raises(cy.DataError, match="only counts"):
        rows.cyclic.counts(count="n").trend_test()
    with pytest.raises(cy.FitError, match="ends its subject's observation"):
        rows.cyclic.intervals(event="n").trend_test()
