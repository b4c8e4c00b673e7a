"""What the order of the rows says about a column of phases, such as week numbers."""

from typing import Literal

import polars as pl

from polars_cyclic._execution.session import collect_query
from polars_cyclic._frames import select_column

type RowOrder = Literal["ascending", "descending", "distinct", "unordered"]

SAMPLE_ROW_COUNT = 20_000
# Monotone runs of shuffled values have a mean length of 2, and quarters in order have one of 4.
MIN_RUN_LENGTH = 2.6


def detect_row_order(frame: pl.DataFrame | pl.LazyFrame, name: str) -> RowOrder:
    """Classify a numeric column that spans at most one cycle.

    The rows are in `"ascending"` or `"descending"` time if the values run through the cycle
    repeatedly. Otherwise the values are times within one cycle if most are `"distinct"`.
    """
    values = frame.lazy().select(select_column(name).cast(pl.Float64).alias("phase")).drop_nulls()
    phase = pl.col("phase")
    counts = {
        "rows": pl.len(),
        "distinct": phase.approx_n_unique(),
        "increases": (phase.diff() > 0).sum(),
        "decreases": (phase.diff() < 0).sum(),
    }
    row_count, distinct_count, *changes = collect_query(
        values.head(SAMPLE_ROW_COUNT).select(**counts), frame
    ).row(0)
    if row_count == SAMPLE_ROW_COUNT and min(changes) < 2:
        row_count, distinct_count, *changes = collect_query(values.select(**counts), frame).row(0)
    wrap_count = min(changes)
    run_length = (sum(changes) + 1) / (wrap_count + 1)
    if wrap_count and run_length >= max(MIN_RUN_LENGTH, distinct_count / 2):
        return "ascending" if changes[0] > changes[1] else "descending"
    return "distinct" if 2 * distinct_count > row_count else "unordered"


def count_elapsed_cycles(name: str, order: RowOrder) -> pl.Expr:
    """Return the number of cycles since the first row, for rows in ascending or descending time."""
    step = select_column(name).cast(pl.Float64).diff().fill_null(0)
    wraps = (step < 0) if order == "ascending" else -(step > 0).cast(pl.Int32)
    return wraps.cast(pl.Int32).cum_sum()
