"""`EventHistory.risk_sets` as a Polars plan."""

import math

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._data.source import EventReader
from tests.execution.test_retention import count_calls

LOG = cy.simulate(30, cycles=3, rate={"leak": 2.0, "wear": 1.0}, effects={"x": 0.5}, entry=0.3)
EXPOSURE = LOG.exposure.with_columns(site=pl.format("site {}", pl.col("id") % 3))


def build_history(events=LOG.events):
    return events.cyclic.events(id="id", time="time", type="type", exposure=EXPOSURE)


def test_plan_of_history_in_memory_has_no_python_source():
    plan = build_history().risk_sets(["x", "site"], cycle=1).explain()
    assert "PYTHON" not in plan.upper()
    assert "cum_sum" in plan


@pytest.mark.parametrize("memory", [None, 20_000])
@pytest.mark.parametrize("cycle", [None, 1])
def test_lazy_history_gives_the_same_sums(memory, cycle):
    arguments = ["x", "site"], [0.3, 0.1, -0.2], cycle
    with cy.Config(memory=memory):
        table = build_history(LOG.events.lazy()).risk_sets(*arguments).collect()
    assert_frame_equal(table, build_history().risk_sets(*arguments).collect(), abs_tol=1e-12)


def test_lazy_history_is_read_once_at_collect(monkeypatch):
    reads = count_calls(monkeypatch, EventReader, "read_blocks")
    plan = build_history(LOG.events.lazy()).risk_sets("x")
    assert not reads
    plan.collect()
    assert len(reads) == 1


def test_each_type_takes_its_own_beta():
    table = build_history().risk_sets("x", [0.5, -1.0]).collect()
    for row in table.iter_rows(named=True):
        x = EXPOSURE.filter(pl.col("start") < row["time"], pl.col("stop") >= row["time"])["x"]
        risk = np.exp(x.to_numpy() * {"leak": 0.5, "wear": -1.0}[row["type"]])
        assert_allclose([row["s0"], *row["s1"]], [risk.sum(), risk @ x.to_numpy()], atol=1e-12)
    assert table.height == LOG.events.height


@pytest.mark.parametrize("beta", [[1, 2, 3], [], [math.nan], "x", {"y": 1}])
def test_invalid_beta_is_refused(beta):
    with pytest.raises(cy.ArgumentError, match=r"`beta` needs a number for each of \['x'\]"):
        build_history().risk_sets("x", beta)


def test_large_risk_that_has_left_does_not_absorb_small_ones():
    rows = pl.DataFrame({"id": [0, 1, 2], "stop": [1, 2, 3], "event": 1, "o": [60.0, 0.1, -30]})
    history = rows.cyclic.intervals(id="id", start=0, event="event")
    expected = np.exp([-30, 0.1, 60]).cumsum()[::-1]
    assert_allclose(history.risk_sets(offset="o").collect()["s0"], expected, rtol=1e-14)


def test_rows_with_weight_zero_are_excluded():
    rows = pl.DataFrame({"id": [0, 1, 2], "stop": [1, 2, 3], "event": 1, "w": [2.0, 0.0, 0.5]})
    table = rows.cyclic.intervals(id="id", start=0, event="event").risk_sets(weights="w").collect()
    assert table.drop("s1", "s2").rows() == [(1, 1, 2, 2, 2.5), (3, 1, 0.5, 1, 0.5)]
