"""The table of `EventHistory.mean_cumulative`."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.event_types import remove_type_column
from polars_cyclic._data.history_spec import EventHistorySpec, TimeBound
from polars_cyclic._data.near_ties import snap_to_decimals
from polars_cyclic._data.type_column import insert_type_column
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import make_unique_name
from polars_cyclic._inference.tables import (
    ESTIMATE_COLUMNS,
    compute_critical_value,
    compute_log_interval,
    validate_level,
)
from polars_cyclic._models.mean_function.curve import MeanCurve, compute_variances, estimate_curves
from polars_cyclic._models.mean_function.samples import SampleBlock, open_samples
from polars_cyclic._time.axis import TimeAxis

_RESULT_COLUMNS = ("type", "time", "at_risk", "events", *ESTIMATE_COLUMNS)


def tabulate_mean_cumulative(
    history_spec: EventHistorySpec,
    by: str | Sequence[str] | None,
    at: TimeBound | Iterable[TimeBound] | None,
    origin: TimeBound | None,
    level: float,
) -> pl.DataFrame:
    validate_level(level)
    names, tables = remove_type_column(history_spec, by), []
    with open_samples(history_spec, names, origin, "mean_cumulative") as samples:
        read_plan = samples.read_plan
        requested_ticks = None if at is None else _convert_requested_times(at, read_plan)
        labels = {name: make_unique_name(name, _RESULT_COLUMNS) for name in names}
        groups = samples.groups.rename(labels)
        for event_type_index in range(samples.type_count):
            curves = estimate_curves(samples, event_type_index)
            variances = samples.blocks.sum(compute_variances, event_type_index, curves)
            at_risk = [None] * len(curves)
            if requested_ticks is not None:
                at_risk = samples.blocks.sum(_count_at_risk, event_type_index, requested_ticks)
            for group, curve in enumerate(curves):
                if not curve.subject_count:
                    continue
                table = _tabulate_curve(
                    curve, variances[group], requested_ticks, at_risk[group], level
                )
                table = table.with_columns(_convert_ticks(table["time"].to_numpy(), read_plan))
                if names:
                    table = groups.slice(group, 1).join(table, how="cross", maintain_order="right")
                tables.append(insert_type_column(table, read_plan.types, event_type_index))
    return pl.concat(tables)


def _count_at_risk(block: SampleBlock, event_type_index: int, ticks: Array) -> tuple[Array, ...]:
    return tuple(
        np.sort(sample.start).searchsorted(ticks) - np.sort(sample.stop).searchsorted(ticks)
        for sample in block[event_type_index]
    )


def _tabulate_curve(
    curve: MeanCurve, variance: Array, ticks: Array | None, at_risk: Array | None, level: float
) -> pl.DataFrame:
    if ticks is None:
        ticks, at_risk = curve.times[curve.events > 0], curve.at_risk[curve.events > 0]
    index = curve.times.searchsorted(ticks, "right")
    events, mean, variance = (
        np.append(0, values).take(index) for values in (curve.events.cumsum(), curve.mean, variance)
    )
    # The variance between subjects is not identified by one subject.
    std_error = np.sqrt(variance.clip(0)) if curve.subject_count > 1 else mean * np.nan
    unobserved = np.where(ticks > curve.last_tick, np.nan, 0)
    critical_value = compute_critical_value(level, max(curve.subject_count - 1, 1))
    counts = {"at_risk": pl.Series(at_risk).cast(pl.Int64), "events": events.astype(np.int64)}
    estimates = compute_log_interval(mean + unobserved, std_error + unobserved, critical_value)
    table = pl.DataFrame({"time": ticks} | counts | estimates)
    return table.with_columns(
        pl.when(pl.col("std_error").is_not_null()).then(pl.col("conf_low", "conf_high"))
    )


def _convert_requested_times(
    at: TimeBound | Iterable[TimeBound], read_plan: EventReadPlan
) -> Array:
    axis = read_plan.axis
    values = [at] if isinstance(at, str) or not isinstance(at, Iterable) else list(at)
    if not values:
        raise ArgumentError("`at` must hold at least one time")
    if read_plan.model_columns.origin is None or axis.time_kind == "number":
        ticks = np.array([axis.convert_literal(value, "at", after=True) for value in values])
    else:
        duration_axis = TimeAxis.from_dtype(axis.gap_dtype, "at")
        ticks = np.array([duration_axis.convert_literal(value, "at") for value in values])
        ticks //= duration_axis.ticks_per_day // axis.ticks_per_day
    if axis.time_kind == "number":
        ticks = snap_to_decimals(ticks)
    if read_plan.model_columns.origin is None:
        ticks = shift_ticks(ticks, read_plan.shifts.event)
    return ticks


def _convert_ticks(ticks: Array, read_plan: EventReadPlan) -> pl.Series:
    axis = read_plan.axis
    if read_plan.model_columns.origin is not None:
        return axis.to_gaps(ticks).alias("time")
    return axis.to_times(shift_ticks(ticks, -axis.is_calendar - read_plan.shifts.event)).alias(
        "time"
    )
