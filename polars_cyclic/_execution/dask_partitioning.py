"""Reading each input partition on one Dask worker, and shuffling its rows into blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from polars_cyclic._errors import DataError
from polars_cyclic._execution.blocks import PartitionPlan
from polars_cyclic._execution.dask_backend import DaskBlocks
from polars_cyclic._execution.dask_session import DaskSession
from polars_cyclic._execution.partitioning import (
    BLOCK_INDEX,
    compute_block_count,
    hash_groups,
    hash_keys,
)
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._frames import (
    compute_fingerprint,
    estimate_row_bytes,
    hash_rows,
    translate_polars_errors,
)
from polars_cyclic._plans import SerializedPlan

# A reader holds its rows, their copies by block, and those in transit.
_READER_COPIES = 3
_MIN_SLICE_ROWS = 100_000

type _Tables = tuple[pl.DataFrame, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class _InputPartition:
    """The rows of one table that one task reads."""

    table_index: int
    frame: pl.DataFrame | pl.LazyFrame
    scan: tuple[pl.LazyFrame, int] | None = None
    """If `frame` reads a slice of a scan: that scan, and the row count that was sliced."""
    shard_index: int = 0
    shard_count: int = 1
    """A plan that cannot be split, and exceeds a worker's memory, is read once for each shard."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Routing:
    key: str | None
    group_hashes: pl.DataFrame | None
    block_count: int
    schemas: Sequence[pl.Schema]


def partition_on_workers(
    plan: PartitionPlan, session: DaskSession, spill: SpillDirectory
) -> DaskBlocks[_Tables]:
    total_threads, worker_threads, default_budget = session.get_resources()
    budget = default_budget if session.config.memory is None else session.config.budget
    block_count = max(compute_block_count(plan, budget, worker_threads), total_threads)
    with translate_polars_errors():
        partitions = [
            partition
            for table_index, frame in enumerate(plan.frames)
            for partition in _split_input(
                table_index, frame, session, total_threads, default_budget / worker_threads
            )
        ]
        routing = _Routing(
            key=plan.key,
            group_hashes=hash_groups(plan, session.collect_plan),
            block_count=block_count,
            schemas=[frame.collect_schema() for frame in plan.frames],
        )
    submit, shared_routing = session.submit_task, session.share_value(routing)
    readers = [submit(_read_partition, session.share_value(p), shared_routing) for p in partitions]
    source_fingerprints = [submit(_get_fingerprint, reader) for reader in readers]
    blocks = [
        submit(_assemble_block, shared_routing, *(submit(_get_piece, r, index) for r in readers))
        for index in range(block_count)
    ]
    del readers
    fingerprints = session.fetch_value(
        submit(
            _pack_fingerprints,
            *source_fingerprints,
            *(submit(_get_fingerprint, block) for block in blocks),
        )
    )
    # The shards of one plan are adjacent, and must have seen the same rows.
    for index, partition in enumerate(partitions):
        if fingerprints[index] != fingerprints[index - partition.shard_index]:
            raise _build_source_error()
    # The fingerprint is part of the task, so it also checks a block that is recomputed.
    pairs = list(zip(blocks, fingerprints[len(partitions) :], strict=True))
    nonempty_pairs = [pair for pair in pairs if pair[1] is not None] or pairs[:1]
    return DaskBlocks(session, [submit(_verify_block, *pair) for pair in nonempty_pairs], spill, [])


def _split_input(
    table_index: int,
    frame: pl.DataFrame | pl.LazyFrame,
    session: DaskSession,
    total_threads: int,
    reader_budget: float,
) -> list[_InputPartition]:
    """Split a frame into plans that read disjoint rows, if its plan allows that."""
    if isinstance(frame, pl.DataFrame):
        return [_InputPartition(table_index=table_index, frame=frame)]
    serialized = SerializedPlan(frame)
    if inputs := serialized.split_union():
        return [_InputPartition(table_index=table_index, frame=part) for part in inputs]
    scan = serialized.find_sliceable_scan()
    row_count = session.collect_plan((frame if scan is None else scan).select(pl.len())).item()
    byte_count = _READER_COPIES * row_count * estimate_row_bytes(frame.collect_schema())
    count = max(math.ceil(byte_count / reader_budget), 1)
    if scan is None:
        return [
            _InputPartition(table_index=table_index, frame=frame, shard_index=i, shard_count=count)
            for i in range(count)
        ]
    count = max(count, min(total_threads, row_count // _MIN_SLICE_ROWS))
    length = max(math.ceil(row_count / count), 1)
    return [
        _InputPartition(
            table_index=table_index,
            frame=serialized.slice_scan(offset, length),
            scan=(scan, row_count),
        )
        for offset in range(0, max(row_count, 1), length)
    ]


def _read_partition(
    partition: _InputPartition, routing: _Routing
) -> tuple[dict[int, tuple[int, pl.DataFrame]], int]:
    """Return the table index and rows for each block and, if sharded, the source's fingerprint."""

    def hash_batch(rows: pl.DataFrame) -> pl.Series:
        if routing.key is None:
            return hash_rows(rows).alias(BLOCK_INDEX)
        return hash_keys(rows, routing.key, routing.group_hashes).alias(BLOCK_INDEX)

    code, fingerprint = pl.col(BLOCK_INDEX), 0
    with translate_polars_errors():
        if partition.shard_count == 1:
            rows = partition.frame.lazy().collect()
            rows = rows.with_columns(hash_batch(rows))
        else:
            batches = []
            for batch in partition.frame.lazy().collect_batches(engine="streaming"):
                fingerprint = (fingerprint + compute_fingerprint([batch])) % 2**64
                is_in_shard = code % partition.shard_count == partition.shard_index
                batches.append(batch.with_columns(hash_batch(batch)).filter(is_in_shard))
            if not batches:
                raise _build_source_error()
            rows = pl.concat(batches)
        # Each worker lists a scan's files again, so a new file would shift the slices.
        if partition.scan is not None:
            scan, row_count = partition.scan
            if scan.select(pl.len()).collect().item() != row_count:
                raise _build_source_error()
    index = code % routing.block_count
    if routing.key is None:
        # Equal rows are dealt out in turn. The blocks do not depend on the order of reading.
        index = (index + pl.int_range(pl.len(), dtype=pl.UInt64).over(code)) % routing.block_count
    parts = rows.with_columns(index).partition_by(BLOCK_INDEX, as_dict=True, include_key=False)
    return {key[0]: (partition.table_index, part) for key, part in parts.items()}, fingerprint


def _get_piece(
    partition: tuple[dict[int, tuple[int, pl.DataFrame]], int], block_index: int
) -> tuple[int, pl.DataFrame] | None:
    return partition[0].get(block_index)


def _assemble_block(
    routing: _Routing, *pieces: tuple[int, pl.DataFrame] | None
) -> tuple[_Tables, int | None]:
    """Return a block's tables, and their fingerprint, which is None if they are empty."""
    parts = [[pl.DataFrame(schema=schema)] for schema in routing.schemas]
    for table_index, rows in filter(None, pieces):
        parts[table_index].append(rows)
    tables = tuple(pl.concat(frames, rechunk=True) for frames in parts)
    return tables, compute_fingerprint(tables) if any(map(len, tables)) else None


def _get_fingerprint(result: tuple[object, int | None]) -> int | None:
    return result[1]


def _pack_fingerprints(*fingerprints: int | None) -> tuple[int | None, ...]:
    return fingerprints


def _verify_block(block: tuple[_Tables, int | None], expected_fingerprint: int | None) -> _Tables:
    if block[1] != expected_fingerprint:
        raise _build_source_error()
    return block[0]


def _build_source_error() -> DataError:
    return DataError(
        "the source changed during the fit, or gives other rows at each reading",
        "fit again; write a plan with random rows to files first",
        code="source_changed",
    )
