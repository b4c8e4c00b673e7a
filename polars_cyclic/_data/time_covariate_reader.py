"""Reading a table of time covariates, and finding its gaps."""

from dataclasses import replace

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, mark_run_starts
from polars_cyclic._data.time_covariate_table import TIME_COVARIATE_TABLE
from polars_cyclic._data.time_covariates import KEY_SEPARATOR, TimeCovariates, TimeCovariateSchema
from polars_cyclic._data.windows import TimeColumn, convert_ticks
from polars_cyclic._design.design import Design
from polars_cyclic._errors import DataError, build_row_error
from polars_cyclic._execution.session import collect_query, drop_empty_rows
from polars_cyclic._frames import get_schema, require_columns, select_per_row
from polars_cyclic._time.axis import MAX_TICK, TimeAxis

# A row holds for at most this many typical steps, which spans weekends and short sensor outages.
_MAX_GAP_STEPS = 7
# A table is regular if this fraction of its steps is within the tolerance of their median. The
# tolerance admits months of 28 to 31 days, and days of 23 to 25 hours.
_REGULAR_FRACTION, _STEP_TOLERANCE = 0.75, 0.11


def read_time_covariates(
    frame: pl.DataFrame | pl.LazyFrame,
    schema: TimeCovariateSchema,
    design: Design,
    axis: TimeAxis,
    *,
    new: bool = False,
) -> TimeCovariates:
    """Read and validate the columns that `design` needs. With `new`, `design` is a fit's."""
    design, rows = _collect_rows(frame, schema, design, axis, new)
    start = rows["start"].to_numpy()
    is_first = rows["key"].is_first_distinct().to_numpy()
    if not (is_distinct := mark_run_starts(is_first.cumsum(), start)).all():
        raise build_row_error(
            f"duplicate {schema.time!r} in {TIME_COVARIATE_TABLE}",
            _restore_columns(rows.filter(~is_distinct), schema, axis),
            "keep one row for each time and key; name the key columns with on=",
        )
    duration, max_gap = _infer_row_duration(start, is_first, schema)
    stop, valid_stop = _compute_row_stops(start, is_first, duration, max_gap)
    issues = [pl.lit(None, pl.String)]
    for key, term in zip(design.keys, design.terms, strict=True):
        is_finite = pl.col(key).is_finite() if rows[key].dtype.is_float() else pl.lit(True)
        issue = pl.lit(f"{term.variable.name!r} is null or not finite")
        issues.append(pl.when(pl.col(key).is_null() | ~is_finite).then(issue))
    row_issue = rows.with_columns(issue=pl.coalesce(issues))["issue"]
    covariates = TimeCovariates(
        schema=replace(schema, row_duration=duration if np.isfinite(duration) else None),
        axis=axis,
        design=design,
        keys=rows["key"].filter(is_first),
        key_offsets=np.append(np.flatnonzero(is_first), len(start)),
        start=start,
        stop=stop,
        valid_stop=np.where(row_issue.is_null().to_numpy(), valid_stop, start),
        values=rows.select(design.keys),
        row_issue=row_issue,
    )
    return covariates.encode_terms(design) if new else covariates


def _collect_rows(
    frame: pl.DataFrame | pl.LazyFrame,
    covariate_schema: TimeCovariateSchema,
    design: Design,
    axis: TimeAxis,
    new: bool,
) -> tuple[Design, pl.DataFrame]:
    """Return `design` bound to the table, and the sorted columns `key`, `start` and its keys."""
    name, schema = covariate_schema.time, get_schema(frame)
    require_columns(schema, [name], TIME_COVARIATE_TABLE)
    plan, row_count = drop_empty_rows(frame, schema, name)
    if not row_count:
        raise DataError("the table of time covariates has no rows", "check its filters")
    _limits.TIME_COVARIATE_ROWS.check_count(row_count, "aggregate them to longer periods")
    times = TimeColumn.from_bound(name, "time", frame, schema, TIME_COVARIATE_TABLE)
    times = times.convert_midnights() if axis.time_kind == "date" else times
    axis.merge_axis(TimeAxis.from_dtype(times.dtype, name), name)
    design, inputs = design.bind_frame(frame, schema, TIME_COVARIATE_TABLE, new=new)
    columns = {
        "key": covariate_schema.build_key(schema, TIME_COVARIATE_TABLE),
        "start": axis.to_ticks(times.values, times.dtype),
    }
    rows = collect_query(select_per_row(plan, columns | inputs).sort("key", "start"), frame)
    start, is_missing = convert_ticks(rows["start"])
    if (is_invalid := is_missing | np.isinf(start) | rows["key"].is_null().to_numpy()).any():
        raise build_row_error(
            f"null or non-finite time or key in {TIME_COVARIATE_TABLE}",
            _restore_columns(rows.filter(is_invalid), covariate_schema, axis),
            "fill these in, or filter the rows out",
        )
    return design, rows


def _restore_columns(
    rows: pl.DataFrame, schema: TimeCovariateSchema, axis: TimeAxis
) -> pl.DataFrame:
    parts = pl.col("key").str.split(KEY_SEPARATOR)
    keys = {name: parts.list.get(index) for index, name in enumerate(schema.on)}
    return rows.select(**keys, **{schema.time: pl.col("start").cast(axis.dtype)})


def _infer_row_duration(
    start: Array, is_first: Array, schema: TimeCovariateSchema
) -> tuple[float, float]:
    """Return how long a row without a successor holds, and the longest step that is no gap."""
    if schema.max_gap is not None:
        return schema.max_gap, schema.max_gap
    is_last = np.roll(is_first, -1)
    steps = np.diff(start)[~is_last[:-1]]
    if not (~is_first & ~is_last).any():
        # At most two rows per key show no sampling interval, so they count as change points.
        return max(float(steps.max(initial=0)), schema.row_duration or np.inf), np.inf
    median = np.median(steps)
    regular_steps = steps[np.abs(steps - median) <= _STEP_TOLERANCE * median]
    if len(regular_steps) < _REGULAR_FRACTION * len(steps):
        return _MAX_GAP_STEPS * float(steps.max()), np.inf
    return float(regular_steps.max()), _MAX_GAP_STEPS * float(regular_steps.max())


def _compute_row_stops(
    start: Array, is_first: Array, duration: float, max_gap: float
) -> tuple[Array, Array]:
    """Return `TimeCovariates.stop`, and `valid_stop` for rows that have values."""
    is_last, next_start = np.roll(is_first, -1), np.roll(start, -1)
    if start.dtype.kind == "f":
        expiry = start + duration * (1 + 1e-9)
    else:
        expiry = start + np.minimum(int(min(np.ceil(duration), MAX_TICK)), MAX_TICK - start.clip(0))
    is_complete = ~is_last & (next_start - start <= max_gap * (1 + 1e-9))
    return np.where(is_last, expiry, next_start), np.where(is_complete, next_start, expiry)
