"""Splitting a frame that exceeds the memory budget into groups, in one read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_cyclic._errors import DataError
from polars_cyclic._execution.config import get_config
from polars_cyclic._execution.partitioning import BLOCK_INDEX, clip_batch_size, write_blocks
from polars_cyclic._execution.progress import track_items
from polars_cyclic._execution.spill import SpillDirectory, SpilledTables
from polars_cyclic._frames import (
    create_lazy_source,
    estimate_row_bytes,
    get_schema,
    iter_batches,
    select_column,
)

# Polars buffers several batches, and splitting one copies it.
_BATCH_BUDGET_FRACTION = 1 / 16


def split_lazily(
    rows: pl.LazyFrame, keys: pl.DataFrame, spill: SpillDirectory | None
) -> list[pl.LazyFrame]:
    """Return the rows of each row of `keys`, which lists the distinct values of some columns."""
    columns = [select_column(name) for name in keys.columns]
    filters = [
        rows.filter(column.eq_missing(value) for column, value in zip(columns, key, strict=True))
        for key in keys.rows()
    ]
    config, schema = get_config(), get_schema(rows)
    # Dask workers cannot read this process's files.
    if spill is None or config.client is not None or keys.height < 2:
        return filters
    batch_size = clip_batch_size(
        config.budget * _BATCH_BUDGET_FRACTION / estimate_row_bytes(schema)
    )
    indexed_keys = keys.with_row_index(BLOCK_INDEX).lazy()
    indexed_rows = rows.join(
        indexed_keys, columns, "left", nulls_equal=True, coalesce=True, maintain_order="left"
    )

    def iter_indexed_batches() -> Iterator[tuple[int, pl.DataFrame]]:
        for batch in track_items(iter_batches(indexed_rows, rows, batch_size), None, "read"):
            if batch[BLOCK_INDEX].has_nulls():
                message = f"the values of {keys.columns} changed while the source was being read"
                raise DataError(message, code="source_changed")
            yield 0, batch

    groups = write_blocks(iter_indexed_batches(), range(keys.height), [schema], spill, batch_size)
    return [
        create_lazy_source(
            _GroupReader(spilled=group, source=source, batch_size=batch_size), schema, rows
        )
        for group, source in zip(groups, filters, strict=True)
    ]


@dataclass(kw_only=True)
class _GroupReader:
    """Reads a group from its spill file while that exists, and afterwards from the source."""

    spilled: SpilledTables | None
    source: pl.LazyFrame
    batch_size: int

    def __call__(self) -> Iterator[pl.DataFrame]:
        if self.spilled is None or not self.spilled.path.exists():
            return iter_batches(self.source, self.source, self.batch_size)
        return (batch for _, batch in self.spilled.iter_batches(self.batch_size))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"spilled": None}
