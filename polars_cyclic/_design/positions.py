"""The distribution of a term's positions, from which its knots or levels are fitted."""

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._design.knots import sum_by_key
from polars_cyclic._execution.session import collect_query

# Beyond this many rows, positions are rounded to a millionth of their range.
MAX_EXACT_ROWS = 5_000_000


def count_positions(frame: pl.DataFrame | pl.LazyFrame, position: pl.Expr) -> tuple[Array, Array]:
    """Return the sorted distinct finite positions, and the number of rows at each."""
    value = pl.col("value")
    values = frame.lazy().select(value=position).filter(value.is_finite())
    if isinstance(frame, pl.LazyFrame) or frame.height > MAX_EXACT_ROWS:
        extent = values.select(pl.len(), low=value.min(), high=value.max())
        row_count, low, high = collect_query(extent, frame).row(0)
        if row_count > MAX_EXACT_ROWS:
            cell = ((value - low) * (2**20 / (high - low or 1))).round().cast(pl.Int32)
            cells = values.group_by(cell.alias("cell")).agg(value.min(), pl.len()).sort("cell")
            table = collect_query(cells, frame)
            return table["value"].to_numpy(), table["len"].to_numpy().astype(np.int64)
    return sum_by_key(collect_query(values, frame).to_series().to_numpy(), None)
