"""Blocks on disk give the results of one block in memory."""

import pickle
from contextlib import closing

import polars as pl
import pyarrow.dataset
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._execution import partitioning
from polars_cyclic._execution.blocks import PartitionPlan
from polars_cyclic._execution.spill import SpillDirectory, SpilledTables
from tests.execution.helpers import (
    assert_same_tables,
    compute_results,
    create_recording_source,
    scan_history,
)


@pytest.mark.parametrize("model", ["breslow", "efron", "intensity", "glm"])
@pytest.mark.parametrize("cluster", [None, "site"])
def test_out_of_core_fit_matches_in_memory_fit(data_directory, tmp_path, model, cluster):
    expected = compute_results(data_directory, model, cluster)
    with cy.Config(memory=60_000, temp_dir=tmp_path):
        assert_same_tables(compute_results(data_directory, model, cluster), expected)
    assert not list(tmp_path.iterdir())


def test_every_source_type_gives_same_fit(data_directory):
    rows = pl.read_csv(data_directory / "log.csv")
    sources = (
        pl.scan_csv(data_directory / "log.csv"),
        pl.scan_ipc(data_directory / "log.arrow"),
        [rows[:100].lazy(), rows[100:].lazy()],
        rows.to_arrow(),
        rows.to_pandas(),
        pyarrow.dataset.dataset(data_directory / "log.arrow", format="ipc"),
    )
    expected = scan_history(data_directory).fit_rate(["x"], cycle=1).coefficients()
    for source in sources:
        with cy.Config(memory=100_000):
            fit = scan_history(data_directory, source).fit_rate(["x"], cycle=1)
        assert_same_tables([fit.coefficients()], [expected])


def test_fit_reads_only_used_columns_a_few_times(data_directory):
    rows, reads = pl.read_csv(data_directory / "log.csv").with_columns(notes=pl.lit("unused")), []
    with cy.Config(memory=60_000):
        history = scan_history(data_directory, create_recording_source(rows, reads.append))
        history.fit_rate(["x", "y"], cycle=1)
    assert 1 <= len(reads) <= 4
    assert not any("notes" in names for names in reads)


def test_groups_share_one_read_and_outlive_their_spill_files(data_directory, tmp_path):
    rows, reads = pl.read_csv(data_directory / "log.csv"), []
    expected = scan_history(data_directory, rows).fit_rate(["y"], cycle=1, by="site")
    with cy.Config(memory=40_000, temp_dir=tmp_path):
        history = scan_history(data_directory, create_recording_source(rows, reads.append))
        fits = history.fit_rate(["y"], cycle=1, by="site")
        assert len(fits) == 9
        assert sum("type" in names for names in reads) == 1
        assert not list(tmp_path.iterdir())
        assert_same_tables(
            [fits.coefficients(), fits[3].residuals().lazy().collect()],
            [expected.coefficients(), expected[3].residuals().lazy().collect()],
        )


def test_grouped_totals_share_one_read():
    rows = pl.DataFrame({"y": [n * n % 7 for n in range(900)], "site": [0, 1, 2] * 300})
    fits, reads = rows.cyclic.fit_glm("y", family="gaussian", by="site"), []
    with cy.Config(memory=20_000):
        totals = fits.predict(create_recording_source(rows, reads.append), by=[]).collect()
    assert_same_tables([totals], [fits.predict(rows, by=[])])
    assert sum("y" in names for names in reads) == 1
    assert len(reads) <= 3


def test_null_group_is_kept_out_of_core():
    rows = pl.DataFrame({"y": [n * n % 7 for n in range(900)], "site": ["a", None, "b"] * 300})
    expected = rows.cyclic.fit_glm("y", family="poisson", by="site").coefficients()
    with cy.Config(memory=20_000):
        actual = rows.lazy().cyclic.fit_glm("y", family="poisson", by="site").coefficients()
    assert actual["site"].to_list() == ["a", "b", None]
    assert_same_tables([actual], [expected])


@pytest.mark.parametrize("key", ["id", None])
def test_multilevel_partitioning_keeps_every_row_and_bounds_writes(monkeypatch, key):
    append, write_sizes = SpilledTables.append, []

    def record_append(self, table_index, rows):
        write_sizes.append(rows.height)
        append(self, table_index, rows)

    monkeypatch.setattr(SpilledTables, "append", record_append)
    monkeypatch.setattr(partitioning, "_MAX_FAN_OUT", 4)
    frames = [
        pl.DataFrame({"row": range(n)}).with_columns(id=pl.col("row") % 997) for n in (20_000, 9)
    ]
    plan = PartitionPlan(frames=frames, key=key, row_count=20_009, estimated_bytes=0)
    with closing(SpillDirectory(cy.Config())) as spill:
        blocks = partitioning.partition_locally(plan, 61, spill).gather()
    assert len(blocks) == 61
    for index, frame in enumerate(frames):
        assert_frame_equal(pl.concat(block[index] for block in blocks).sort("row"), frame)
    if key:
        assert sum(pl.concat(block)["id"].n_unique() for block in blocks) == 997
    # One level would write each of the 20 batches to all 61 blocks.
    assert len(write_sizes) < 20 * 61 / 3


def test_pickled_fit_holds_no_rows_and_detects_changed_source(data_directory, tmp_path):
    rows, path = pl.read_csv(data_directory / "log.csv"), tmp_path / "log.parquet"
    rows.write_parquet(path)
    fit = scan_history(data_directory, pl.scan_parquet(path)).fit_rate(["x"], cycle=1)
    assert b"pump" not in pickle.dumps(fit)
    rows.with_columns(pl.col("time") * 0.999).write_parquet(path)
    with pytest.raises(cy.DataError, match="source has changed"):
        fit.residuals("score").lazy().collect()


def test_invalid_rows_are_counted_over_all_blocks(data_directory):
    late_events = pl.scan_parquet(data_directory / "hive").with_columns(pl.col("time") + 5)
    count = late_events.select(pl.len()).collect().item()
    with cy.Config(memory=60_000), pytest.raises(cy.DataError, match=f"{count:,} rows"):
        scan_history(data_directory, late_events).fit_rate(cycle=1)


def test_more_than_2_to_the_32_rows_names_the_64_bit_runtime():
    if pl.get_index_type() == pl.UInt64:
        pytest.skip("the 64-bit runtime is installed")
    rows = pl.concat([pl.select(y=pl.repeat(True, 2**26)).lazy()] * 65)
    with pytest.raises(cy.LimitError, match=r"polars\[rt64\]"):
        rows.cyclic.fit_glm("y")
