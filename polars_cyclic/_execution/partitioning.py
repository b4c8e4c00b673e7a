"""Assigning rows to blocks, and writing the blocks to disk in time linear in the rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import polars as pl

from polars_cyclic._execution.blocks import Blocks, LocalBlocks, PartitionPlan
from polars_cyclic._execution.progress import track_items
from polars_cyclic._execution.spill import SpillDirectory, SpilledTables
from polars_cyclic._frames import translate_polars_errors

BLOCK_INDEX = "polars_cyclic block index"

_BLOCK_BUDGET_FRACTION = 0.8
_MAX_BLOCKS = 20_000
_MAX_FAN_OUT = 64
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 1_000, 1_000_000
# Without a key, this many runs of rows are dealt out in turn, so that each block is a fair sample.
_ROW_RUN_COUNT = 40_000


def compute_block_count(plan: PartitionPlan, budget: float, thread_count: int) -> int:
    """Return the block count at which `thread_count` blocks fit in `budget` bytes together."""
    if plan.estimated_bytes <= budget:
        return 1
    count = plan.estimated_bytes * max(thread_count, 2) / (budget * _BLOCK_BUDGET_FRACTION)
    return max(min(math.ceil(count), _MAX_BLOCKS, plan.row_count), 1)


def clip_batch_size(row_count: float) -> int:
    return min(max(math.ceil(row_count), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def partition_locally(
    plan: PartitionPlan, block_count: int, spill: SpillDirectory
) -> Blocks[tuple[pl.DataFrame, ...]]:
    """Read each frame once: into one block in memory, or into `block_count` blocks on disk."""
    with translate_polars_errors():
        if block_count == 1:
            tables = (f if isinstance(f, pl.DataFrame) else f.collect() for f in plan.frames)
            return LocalBlocks([tuple(tables)], spill)
        schemas = [frame.collect_schema() for frame in plan.frames]
        batch_size = clip_batch_size(plan.row_count / block_count)
        batches = _iter_assigned_batches(plan, block_count, batch_size)
        blocks = write_blocks(batches, range(block_count), schemas, spill, batch_size)
    nonempty_blocks = [block for block in blocks if block.row_count]
    if len(nonempty_blocks) > 1:
        return LocalBlocks(nonempty_blocks, spill)
    return LocalBlocks([(nonempty_blocks or blocks)[0].load()], spill)


def write_blocks(
    batches: Iterable[tuple[int, pl.DataFrame]],
    block_indices: range,
    schemas: Sequence[pl.Schema],
    spill: SpillDirectory,
    batch_size: int,
) -> list[SpilledTables]:
    """Write pairs of a table index and rows to the blocks in their column `BLOCK_INDEX`.

    A batch is split at most 64 ways, and its buckets are then split again. Splitting it into all
    blocks at once would take time quadratic in the blocks, since batches shrink with them.
    """
    level_count = math.ceil(math.log(max(len(block_indices), 2), _MAX_FAN_OUT) - 1e-9)
    width = math.ceil(len(block_indices) ** (1 - 1 / level_count))
    ranges = [block_indices[start : start + width] for start in range(0, len(block_indices), width)]
    buckets = [SpilledTables(spill.create_path(), schemas) for _ in ranges]
    bucket_index = (pl.col(BLOCK_INDEX) - block_indices.start) // width
    key = BLOCK_INDEX if width == 1 else "polars_cyclic bucket index"
    for table_index, batch in batches:
        parts = batch.with_columns(bucket_index.alias(key)).partition_by(
            key, as_dict=True, include_key=False
        )
        for (index,), rows in parts.items():
            buckets[index].append(table_index, rows)
    if width == 1:
        return buckets
    blocks = []
    for bucket, indices in zip(buckets, ranges, strict=True):
        blocks += write_blocks(bucket.iter_batches(batch_size), indices, schemas, spill, batch_size)
        spill.remove_file(bucket.path)
    return blocks


def hash_groups(
    plan: PartitionPlan, collect: Callable[[pl.LazyFrame], pl.DataFrame]
) -> pl.DataFrame | None:
    """Return each key with the `hash` of its `plan.group_column`, which must be unique."""
    if plan.key is None or plan.group_column is None:
        return None
    pairs = plan.frames[0].lazy().select(plan.key, hash=pl.col(plan.group_column).hash())
    return collect(pairs.unique())


def hash_keys(rows: pl.DataFrame, key: str, group_hashes: pl.DataFrame | None) -> pl.Series:
    """Return a hash for each row, which is equal for rows that must share a block."""
    if group_hashes is not None:
        matches = rows.select(key).join(group_hashes, key, "left", maintain_order="left")
        return matches["hash"].fill_null(0)
    keys = rows[key]
    # Validation reports ids that differ only by whitespace, so they must share a block.
    return (keys.str.strip_chars() if keys.dtype == pl.String else keys).hash()


def _iter_assigned_batches(
    plan: PartitionPlan, block_count: int, batch_size: int
) -> Iterator[tuple[int, pl.DataFrame]]:
    batches = (
        (table_index, batch)
        for table_index, frame in enumerate(plan.frames)
        for batch in frame.lazy().collect_batches(chunk_size=batch_size, engine="streaming")
    )
    group_hashes, row_offset = hash_groups(plan, pl.LazyFrame.collect), 0
    for table_index, batch in track_items(batches, math.ceil(plan.row_count / batch_size), "read"):
        if plan.key is None:
            row_numbers = pl.int_range(row_offset, row_offset + batch.height, eager=True)
            codes = row_numbers // (plan.row_count // _ROW_RUN_COUNT + 1)
            row_offset += batch.height
        else:
            codes = hash_keys(batch, plan.key, group_hashes)
        indices = (codes % block_count).cast(pl.Int32).alias(BLOCK_INDEX)
        yield table_index, batch.with_columns(indices)
