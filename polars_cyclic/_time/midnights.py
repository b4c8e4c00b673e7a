"""Recognize dates that are stored as datetimes at midnight."""

from typing import Literal

import polars as pl

from polars_cyclic._frames import translate_polars_errors
from polars_cyclic._time.axis import TICKS_PER_DAY

_SAMPLE_ROW_COUNT = 1_000


def is_midnight(times: pl.Expr, dtype: pl.Datetime) -> pl.Expr:
    """Whether each time is the first instant of its local day, even where 00:00 is skipped."""
    previous_tick = (times.to_physical() - 1).cast(dtype)
    return previous_tick.dt.date() != times.dt.date()


def count_midnights(
    frame: pl.DataFrame | pl.LazyFrame, times: pl.Expr, dtype: pl.DataType
) -> int | None:
    """Return the number of distinct `times` if all are datetimes at midnight, and else None."""
    if not isinstance(dtype, pl.Datetime):
        return None
    if isinstance(frame, pl.DataFrame) and dtype.time_zone is None and times.meta.is_column():
        ticks = frame.get_column(times.meta.output_name()).to_physical()
        if (ticks.head(10) % TICKS_PER_DAY[dtype.time_unit]).max():  # saves small fits a query
            return None
    engine: Literal["in-memory", "auto"] = (
        "auto" if isinstance(frame, pl.LazyFrame) else "in-memory"
    )
    summary = {"all": is_midnight(pl.first(), dtype).all(), "count": pl.len()}
    with translate_polars_errors():
        # Real times of day show in the first rows, without a full scan.
        for rows in (frame.lazy().head(_SAMPLE_ROW_COUNT), frame.lazy()):
            distinct = rows.select(times).drop_nulls().unique()
            are_midnights, count = distinct.select(**summary).collect(engine=engine).row(0)
            if not are_midnights:
                return None
    return int(count)
