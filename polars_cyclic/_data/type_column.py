"""The `type` column of results."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_types import get_type_column
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._design.variable import is_text_dtype


def get_type_schema(history_spec: EventHistorySpec) -> dict[str, pl.DataType]:
    """Return the name and dtype of the `type` column, or nothing if there are no event types."""
    if (type_column := get_type_column(history_spec)) is None:
        return {}
    _, dtype = type_column
    if is_text_dtype(dtype):
        return {"type": pl.String()}
    return {"type": pl.Int64() if dtype.is_integer() else dtype}


def insert_type_column(
    table: pl.DataFrame, types: Sequence[object] | None, event_type_index: int
) -> pl.DataFrame:
    """Return `table` with a constant first column `type`, unless `types` is None."""
    if types is None:
        return table
    table = table if types else table.clear()  # a log without events has no types
    return table.insert_column(0, build_type_series(types, np.full(table.height, event_type_index)))


def build_type_series(types: Sequence[object], event_type_indices: Array | pl.Series) -> pl.Series:
    return pl.Series("type", types).gather(event_type_indices)
