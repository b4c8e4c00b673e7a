"""A Dask cluster gives the results of one process."""

import os
from collections import Counter
from functools import partial

import polars as pl
import pytest
from distributed import Client, LocalCluster, get_client
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._execution import dask_partitioning, dask_session
from polars_cyclic._execution.blocks import PartitionPlan
from polars_cyclic._execution.session import open_blocks
from tests.execution.helpers import (
    assert_same_tables,
    compute_results,
    create_recording_source,
    scan_history,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def create_cluster(**options):
    return LocalCluster(
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        threads_per_worker=1,
        **options,
    )


@pytest.fixture(scope="module")
def client():
    with create_cluster(n_workers=2) as cluster, Client(cluster) as client:
        yield client


def plan_rows(frame, key=None):
    return PartitionPlan(frames=[frame], key=key, row_count=3_000, estimated_bytes=300_000)


def gather_rows(blocks):
    return pl.concat(tables[0] for tables in blocks.gather())


def lose_all_blocks(client):
    client.restart_workers(list(client.nthreads()))


@pytest.mark.parametrize(
    ("model", "cluster"), [("breslow", None), ("efron", "site"), ("intensity", None), ("glm", None)]
)
def test_dask_fit_matches_in_memory_fit(client, data_directory, tmp_path, model, cluster):
    expected = compute_results(data_directory, model, cluster)
    with cy.Config(client=client, temp_dir=tmp_path):
        assert_same_tables(compute_results(data_directory, model, cluster), expected)
    assert not list(tmp_path.iterdir())


def test_dask_frailty_and_terminal_models_match_in_memory_fits(client):
    log = cy.simulate(60, rate=2.0, effects={"x": 0.4}, frailty=0.5, censoring=0.5)
    exposure = log.exposure.with_columns(died=pl.col("id") % 3 == 0)

    def compute_tables():
        history = log.events.cyclic.events(id="id", time="time", exposure=exposure, terminal="died")
        mixed = history.fit_intensity(["x"], frailty="gamma")
        shared = history.fit_rate(["x"], cycle=1.0, frailty="gamma")
        marginal = history.fit_rate(["x"], cycle=None, estimand="marginal", censoring_by="x")
        forecast = history.fit_rate(cycle=1.0).predict(exposure, start=4, stop=5)
        return [mixed.coefficients(), forecast, shared.coefficients(), marginal.baseline()]

    expected = compute_tables()
    with cy.Config(client=client):
        for table, expected_table in zip(compute_tables(), expected, strict=True):
            assert_frame_equal(table, expected_table)


def test_each_input_partition_is_read_once(client, tmp_path):
    def record_read(index, _):
        (tmp_path / f"{index} {os.urandom(8).hex()}").touch()

    rows = pl.DataFrame({"x": range(3_000)}).with_columns(id=pl.col("x") % 50)
    parts = [
        create_recording_source(part, partial(record_read, index))
        for index, part in enumerate(rows.iter_slices(1_000))
    ]
    plan = plan_rows(pl.concat(parts).with_columns(y=pl.col("x") * 2), "id")
    with cy.Config(client=client, memory=100_000), open_blocks(plan) as blocks:
        assert blocks.sum(lambda tables: (tables[0]["y"].sum(), tables[0]["id"].n_unique())) == (
            2 * sum(range(3_000)),
            50,
        )
        assert len(blocks.gather()) > 4
    assert Counter(path.name[0] for path in tmp_path.iterdir()) == {"0": 1, "1": 1, "2": 1}


@pytest.mark.parametrize("is_sliceable", [True, False])
def test_source_beyond_worker_memory_keeps_every_row(client, tmp_path, monkeypatch, is_sliceable):
    monkeypatch.setattr(dask_session.DaskSession, "get_resources", lambda _: (2, 1, 20_000))
    rows = pl.DataFrame({"x": [0] * 1_000 + list(range(2_000))})
    rows.write_parquet(tmp_path / "rows.parquet")
    frame = pl.scan_parquet(tmp_path / "rows.parquet")
    frame = frame if is_sliceable else frame.select(pl.col("x").shuffle())
    assert (
        len(
            dask_partitioning._split_input(
                0, frame, dask_session.DaskSession(cy.Config(client=client)), 2, 20_000
            )
        )
        == 4
    )
    with cy.Config(client=client, memory=200_000), open_blocks(plan_rows(frame)) as blocks:
        assert gather_rows(blocks).sort("x").equals(rows)
        assert max(blocks.map(lambda tables: tables[0].height)) < 1_000


def test_shards_that_see_different_rows_are_refused(client, monkeypatch):
    monkeypatch.setattr(dask_session.DaskSession, "get_resources", lambda _: (2, 1, 10_000))
    sample = pl.LazyFrame({"x": range(3_000)}).select(pl.col("x").sample(1_000))
    with (
        cy.Config(client=client),
        pytest.raises(cy.DataError, match="other rows at each reading"),
        open_blocks(plan_rows(sample)),
    ):
        pass


def test_lost_blocks_are_recomputed_unless_source_changed(client, tmp_path):
    paths = tmp_path / "constant.csv", tmp_path / "changed.csv"
    rows = pl.DataFrame({"x": range(3_000)})
    for path in paths:
        rows.write_csv(path)
    with (
        cy.Config(client=client),
        open_blocks(plan_rows(pl.scan_csv(paths[0]).select(pl.col("x").shuffle()))) as constant,
        open_blocks(plan_rows(pl.scan_csv(paths[1]))) as changed,
    ):
        sums = constant.transform(lambda tables, shift: tables[0]["x"].sum() + shift, 7)
        expected = sums.gather()
        assert gather_rows(changed).height == 3_000
        rows.head(2_999).write_csv(paths[1])
        lose_all_blocks(client)
        assert sums.gather() == expected
        with pytest.raises(cy.DataError, match="source changed"):
            changed.gather()


def test_relative_path_is_read_from_clients_directory(client, data_directory, monkeypatch):
    expected = scan_history(data_directory).fit_rate(["x"], cycle=1).coefficients()
    monkeypatch.chdir(data_directory)
    assert str(data_directory) not in client.run(os.getcwd).values()
    with cy.Config(client=client):
        fit = scan_history(data_directory, pl.scan_csv("log.csv")).fit_rate(["x"], cycle=1)
    assert_same_tables([fit.coefficients()], [expected])


def test_lazy_result_can_be_fitted_on_workers(client, data_directory):
    def fit_intervals():
        rows = scan_history(data_directory).to_intervals()
        history = rows.cyclic.intervals(id="id", count="event", type="type")
        return [history.fit_rate(["x"], cycle=1).coefficients()]

    expected = fit_intervals()
    with cy.Config(client=client):
        assert_same_tables(fit_intervals(), expected)


def test_fits_from_tasks_that_occupy_every_thread_finish(client):
    def fit_in_task(value):
        rows = pl.LazyFrame({"y": [value - 1.0, value + 1.0] * 5})
        with cy.Config(client=get_client()):
            return rows.cyclic.fit_glm("y", family="gaussian").coefficients()["estimate"].item()

    futures = client.map(fit_in_task, [3, 5])
    assert [future.result(timeout=120) for future in futures] == pytest.approx([3, 5])


def test_worker_with_other_versions_is_refused(client, data_directory, monkeypatch):
    monkeypatch.setattr(dask_session, "_get_versions", lambda: "Polars 0.1")
    with cy.Config(client=client), pytest.raises(cy.CyclicError, match=r"client has Polars 0\.1"):
        scan_history(data_directory).fit_rate(cycle=1)


def test_cluster_without_workers_is_refused(data_directory, monkeypatch):
    monkeypatch.setattr(dask_session, "STARTUP_TIMEOUT_SECONDS", 0.1)
    with (
        create_cluster(n_workers=0) as cluster,
        Client(cluster, set_as_default=False) as client,
        cy.Config(client=client),
        pytest.raises(cy.CyclicError, match="no workers"),
    ):
        scan_history(data_directory).fit_rate(cycle=1)


@pytest.mark.parametrize(
    ("covariate", "options"),
    [
        ("x", {"cycle": 1.0, "strata": pl.col("id") % 3}),
        ("x", {"cycle": None, "strata": pl.col("id") // 2}),
        ("x", {"cycle": None, "strata": cy.EventNumber(3), "time_scale": "since_event"}),
        (cy.Steps("time", 0.3, 3), {"cycle": 1.0}),
    ],
    ids=["separate_strata", "stacked_strata", "gap_time", "terms_of_time"],
)
def test_strata_and_terms_of_time_match_in_memory(client, covariate, options):
    log = cy.simulate(300, rate=3, effects={"x": 0.5}, censoring=0.3)
    history = cy.Cyclic(log.events.lazy()).events(id="id", time="time", exposure=log.exposure)
    expected = history.fit_rate(covariate, **options).coefficients()
    with cy.Config(client=client):
        assert_frame_equal(history.fit_rate(covariate, **options).coefficients(), expected)
