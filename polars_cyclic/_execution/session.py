"""The entry points of execution: small queries, and blocks that are released afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext

import polars as pl

from polars_cyclic._execution.blocks import Blocks, LocalBlocks, PartitionPlan
from polars_cyclic._execution.config import get_config
from polars_cyclic._execution.partitioning import compute_block_count, partition_locally
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._execution.threads import get_thread_count, limit_blas_threads
from polars_cyclic._frames import estimate_row_bytes as estimate_row_bytes
from polars_cyclic._frames import select_column, translate_polars_errors
lazy from polars_cyclic._execution.dask_partitioning import partition_on_workers
lazy from polars_cyclic._execution.dask_session import DaskSession

_MIN_PARALLEL_BLAS_WIDTH = 32
ROW_NUMBER = "polars_cyclic row number"


def collect_query(plan: pl.LazyFrame, source: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame:
    """Collect a plan over `source` that has a small result: on a worker, if there is a client."""
    with translate_polars_errors():
        if isinstance(source, pl.DataFrame):
            return plan.collect(engine="in-memory")
        config = get_config()
        return plan.collect() if config.client is None else DaskSession(config).collect_plan(plan)


def fits_in_memory(byte_count: float) -> bool:
    """Return whether work that needs `byte_count` bytes runs in this process's memory."""
    config = get_config()
    return config.client is None and byte_count <= config.budget


def drop_empty_rows(
    frame: pl.DataFrame | pl.LazyFrame, schema: pl.Schema, key: str | None
) -> tuple[pl.LazyFrame, int]:
    """Return the frame without rows that are null or blank in every column, and its old height.

    The other columns are read only if `key` has nulls or blanks, so that scans stay narrow.
    """
    # A line of spaces in a CSV file is blank text in the first column, and null in the others.
    may_be_blank = key is not None and schema[key] == pl.String and key == next(iter(schema))
    if isinstance(frame, pl.DataFrame) and not may_be_blank:
        row_count, null_count = frame.height, frame.get_column(key).null_count() if key else 0
    else:
        nulls = select_column(key).null_count() if key else pl.lit(0)
        if key and may_be_blank:
            nulls += (select_column(key).str.strip_chars() == "").sum()
        counts = collect_query(frame.lazy().select(rows=pl.len(), nulls=nulls), frame)
        row_count, null_count = counts.row(0)
    if not null_count:
        return frame.lazy(), row_count
    has_value = (
        select_column(name).str.strip_chars() != ""
        if dtype == pl.String
        else select_column(name).is_not_null()
        for name, dtype in schema.items()
        if name != ROW_NUMBER
    )
    return frame.lazy().filter(pl.any_horizontal(has_value)), row_count


@contextmanager
def open_blocks(plan: PartitionPlan) -> Iterator[Blocks[tuple[pl.DataFrame, ...]]]:
    """Partition the plan's frames as the active `Config` requires."""
    config = get_config()
    with _open_session(plan.design_width) as spill, ExitStack() as stack:
        if config.client is None:
            block_count = compute_block_count(plan, config.budget, get_thread_count())
            yield partition_locally(plan, block_count, spill)
        else:
            blocks = partition_on_workers(plan, DaskSession(config), spill)
            stack.callback(blocks.release_all)
            yield blocks


@contextmanager
def open_resident_block[T](block: T, design_width: int) -> Iterator[Blocks[T]]:
    """Open again the result of `Blocks.get_resident_block`."""
    with _open_session(design_width) as spill:
        yield LocalBlocks([block], spill)


@contextmanager
def _open_session(design_width: int) -> Iterator[SpillDirectory]:
    is_narrow = design_width < _MIN_PARALLEL_BLAS_WIDTH
    with (
        closing(SpillDirectory(get_config())) as spill,
        limit_blas_threads() if is_narrow else nullcontext(),
    ):
        yield spill
