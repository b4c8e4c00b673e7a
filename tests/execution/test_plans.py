"""Splitting lazy plans by input partition, and sending them to other processes."""

import pickle

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_cyclic._plans import SerializedPlan, pickle_portably
from tests.execution.helpers import scan_history

X = pl.col("x")


@pytest.fixture
def scans(tmp_path):
    for index in range(3):
        pl.DataFrame({"x": range(5 * index, 5 * index + 5)}).write_parquet(tmp_path / f"{index}.pq")
    return [pl.scan_parquet(tmp_path / f"{index}.pq") for index in range(3)]


def add_row_wise_steps(frame):
    return frame.with_columns(y=X * 1.5, z=pl.lit(0, pl.Int8)).filter(X != 6).select("y", "z")


def test_row_wise_plan_over_concat_is_split_by_input(scans):
    inputs = [scans[0], scans[1].join(scans[1], "x", maintain_order="left"), scans[2]]
    parts = SerializedPlan(add_row_wise_steps(pl.concat(inputs))).split_union()
    for part, source in zip(parts, inputs, strict=True):
        assert_frame_equal(part.collect(), add_row_wise_steps(source).collect())


def test_row_wise_plan_over_parquet_is_split_by_slice(scans, tmp_path):
    frame = add_row_wise_steps(pl.scan_parquet(tmp_path / "*.pq"))
    plan = SerializedPlan(frame)
    assert plan.find_sliceable_scan().collect().height == 15
    parts = [plan.slice_scan(offset, 4).collect() for offset in range(0, 15, 4)]
    assert [part.height for part in parts] == [4, 3, 4, 3]
    assert_frame_equal(pl.concat(parts), frame.collect())


@pytest.mark.parametrize(
    "add_step",
    [
        lambda frame: frame.with_columns(X - X.mean()),
        lambda frame: frame.with_columns(row=pl.int_range(pl.len())),
        lambda frame: frame.filter(X.median() < X),
        lambda frame: frame.select(y=pl.lit(1)),
        lambda frame: frame.select(X.cum_sum()),
        lambda frame: frame.head(7),
        lambda frame: frame.unique(),
    ],
)
def test_plan_that_depends_on_other_rows_is_not_split(scans, add_step):
    assert SerializedPlan(add_step(pl.concat(scans))).split_union() == []
    assert SerializedPlan(add_step(scans[0])).find_sliceable_scan() is None


def test_relative_paths_resolve_in_the_senders_directory(scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pl.concat([scans[0], pl.scan_parquet(["1.pq", "2.pq"])]).join(
        pl.scan_parquet("*.pq"), "x"
    )
    data = pickle_portably({"frame": frame})
    monkeypatch.chdir(tmp_path.parent)
    assert sorted(pickle.loads(data)["frame"].collect()["x"]) == list(range(15))


def test_lazy_results_pickle(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(data_directory)
    history = scan_history(data_directory, pl.scan_csv("log.csv"))
    exposure = pl.scan_parquet("exposure.parquet")
    frames = [history.to_intervals(), history.fit_rate(["x"], cycle=1).predict(exposure)]
    data, expected = pickle.dumps(frames), [frame.collect() for frame in frames]
    monkeypatch.chdir(tmp_path)
    for frame, table in zip(pickle.loads(data), expected, strict=True):
        assert_frame_equal(frame.collect(), table)
