"""The rows of a regression as the data of a backtest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.glm_dataset import open_glm_dataset
from polars_cyclic._data.model_columns import GLMColumns
from polars_cyclic._errors import ArgumentError
from polars_cyclic._execution.session import collect_query, drop_empty_rows
from polars_cyclic._frames import get_schema
from polars_cyclic._models.glm.family import LOG_LINK_FAMILIES
from polars_cyclic._models.glm.row_times import RowTimes
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle

_TIME = "polars_cyclic time"


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMBacktestData:
    frame: pl.DataFrame | pl.LazyFrame
    times: RowTimes
    response: pl.Expr
    exposure: pl.Expr
    """What a row's mean is proportional to: its trials, or the exponential of its offset."""
    span: tuple[Any, Any]
    has_count_response: bool
    event_types: None = None

    @property
    def axis(self) -> TimeAxis:
        return self.times.axis

    def tabulate_totals(self, edges: Array, groups: Mapping[str, pl.Expr]) -> pl.DataFrame:
        bins = pl.lit(pl.Series(edges)).search_sorted(self.times.end_ticks, "left")
        plan = self._filter_window(edges[0], edges[-1]).select(
            **groups, bin=bins.cast(pl.Int64) - 1, observed=self.response, exposure=self.exposure
        )
        totals = plan.group_by(*groups, "bin").sum().filter(pl.col("exposure") > 0)
        return collect_query(totals, self.frame).with_columns(type_index=pl.lit(0, pl.Int64))

    def select_rows(self, start: Any, stop: Any) -> pl.DataFrame:
        times = self.times.ticks.cast(self.axis.dtype).alias(_TIME)
        return collect_query(self._filter_window(start, stop).with_columns(times), self.frame)

    def select_past_values(self, origin: Any, columns: Mapping[str, pl.Expr]) -> pl.DataFrame:
        return collect_query(self.truncate(origin).lazy().select(**columns).unique(), self.frame)

    def truncate(self, origin: Any) -> pl.DataFrame | pl.LazyFrame:
        return self.frame.filter(self.times.end_ticks <= origin)

    def get_window_arguments(self, every: Cycle) -> dict[str, Any]:
        return {"every": every, "time": _TIME}

    def _filter_window(self, start: Any, stop: Any) -> pl.LazyFrame:
        return self.frame.lazy().filter(self.times.end_ticks.is_between(start, stop, "right"))


def read_glm_backtest_data(
    frame: pl.DataFrame | pl.LazyFrame, columns: GLMColumns, time: str | None
) -> GLMBacktestData:
    if columns.weights is not None:
        raise ArgumentError(
            "backtest does not take weights=, since it scores sums of unweighted rows",
            "pass counts as the response, with trials= or an offset",
        )
    # This validates the rows of the last window too, which no refit reads.
    with open_glm_dataset(frame, columns, columns.design, "model", "backtest") as dataset:
        times = RowTimes.from_frame(frame, dataset.design, time)
    schema = get_schema(frame)
    nonempty_rows = drop_empty_rows(frame, schema, times.name)[0]
    rows = collect_query(nonempty_rows, frame) if isinstance(frame, pl.DataFrame) else nonempty_rows
    distinct_ticks = collect_query(rows.lazy().select(times.end_ticks.unique().sort()), frame)
    times.require_valid(distinct_ticks.to_series())
    ticks = distinct_ticks.to_series().to_numpy()
    # A row stands for the time since the previous one, so weekly rows can start a whole year.
    spacing = np.diff(ticks[:3]).max(initial=0)
    exposure = pl.lit(1.0)
    if columns.trials is not None:
        exposure = columns.trials.build_numeric_expression(schema)
    elif columns.offset is not None and columns.family in LOG_LINK_FAMILIES:
        exposure = columns.offset.build_numeric_expression(schema).exp()
    return GLMBacktestData(
        frame=rows,
        times=times,
        response=columns.response.build_numeric_expression(schema),
        exposure=exposure,
        span=(ticks[0] - spacing, ticks[-1]),
        has_count_response=columns.family != "gaussian",
    )
