"""Plan the narrow exposure and event tables of a history, with working column names."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._data.clustering import KEY_ROLES
from polars_cyclic._data.event_types import (
    collect_event_types,
    encode_event_types,
    get_type_column,
    match_fitted_types,
)
from polars_cyclic._data.history_spec import LOG_TABLE, EventHistorySpec, EventSchema
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.near_ties import snap_to_decimals
from polars_cyclic._data.subject_ids import cast_ids_to_common_dtype
from polars_cyclic._data.time_columns import HistoryTimeColumns, read_time_columns
from polars_cyclic._data.windows import (
    TickShifts,
    build_window_columns,
    excludes_start,
    includes_stop,
)
from polars_cyclic._design.variable import is_text_dtype
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._execution.blocks import PartitionPlan
from polars_cyclic._execution.session import (
    ROW_NUMBER,
    collect_query,
    drop_empty_rows,
    estimate_row_bytes,
    fits_in_memory,
)
from polars_cyclic._frames import get_schema, require_columns, select_column, select_per_row
from polars_cyclic._time.axis import TimeAxis

# Working bytes for each event and each row, beyond their own columns, as measured on fits.
_EVENT_BYTES, _ROW_BYTES, _COLUMN_BYTES = 130, 220, 48
ROW_HASH = "row_hash"


@dataclass(frozen=True, eq=False, kw_only=True)
class EventReadPlan:
    """The settings that `build_event_block` needs to convert tables to arrays."""

    event_schema: EventSchema
    model_columns: ModelColumns
    axis: TimeAxis
    types: tuple[Any, ...] | None
    since: Any
    until: Any
    """The ticks to which exposure is clipped, or None."""
    inclusive_ends: Literal["never", "stops", "until", "both"]
    """Which open ends are datetimes, where an event on the end is still inside the window."""
    drop_outside: bool
    cutoff: float | None
    unknown_id_hint: str
    flag_name: str | None
    """The name of `event`, whose values must be 0 or 1."""
    has_default_closure: bool
    has_float_times: bool
    key_roles: tuple[str, ...] = ()
    """The columns of `EventTypeData.cluster_keys`, if clusters may lie in several blocks."""

    @property
    def shifts(self) -> TickShifts:
        return TickShifts.from_closure(
            self.axis, self.event_schema.closed, self.event_schema.closed
        )


def plan_event_tables(
    history_spec: EventHistorySpec, model_columns: ModelColumns
) -> tuple[EventReadPlan, PartitionPlan]:
    """Validate the schemas, collect the event types, levels and knots, and plan the tables."""
    event_schema = history_spec.event_schema
    time_columns = read_time_columns(
        history_spec,
        model_columns.origin,
        strict=not model_columns.report_all_issues,
        fitted_axis=model_columns.fitted_axis,
    )
    if (fitted_axis := model_columns.fitted_axis) is not None:
        fitted_axis.merge_axis(time_columns.axis, event_schema.time)
        time_columns = replace(time_columns, axis=fitted_axis)
    sources = (
        [history_spec.exposure_rows, history_spec.events]
        if event_schema.input_format == "events"
        else [history_spec.exposure_rows]
    )
    schemas = [get_schema(source) for source in sources]
    _reject_event_columns(history_spec, model_columns, schemas)
    design, inputs = model_columns.design.bind_frame(
        history_spec.exposure_rows,
        schemas[0],
        event_schema.exposure_table_name,
        new=fitted_axis is not None,
    )
    columns = [
        _build_exposure_columns(history_spec, model_columns, time_columns, schemas[0]) | inputs
    ]
    if event_schema.input_format == "events":
        columns.append(
            {
                "time": time_columns.axis.to_ticks(
                    time_columns.time.values, time_columns.time.dtype, after=True
                )
            }
        )
    _add_event_columns(history_spec, columns, schemas)
    if model_columns.report_all_issues and event_schema.input_format == "events":
        names = [name for name, dtype in schemas[-1].items() if dtype != pl.Object]
        columns[-1][ROW_HASH] = pl.struct(map(select_column, names)).hash()
    id_hint = _add_ids(event_schema, columns, schemas)

    required_columns = [
        event_schema.start if event_schema.start in schemas[0].names() else event_schema.id,
        event_schema.time,
    ]
    frames, row_counts = _build_table_plans(
        sources, schemas, columns, required_columns, model_columns.report_all_issues
    )
    estimated_bytes = sum(
        n * estimate_row_bytes(get_schema(f)) * 2 for n, f in zip(row_counts, frames, strict=True)
    )
    estimated_bytes += row_counts[0] * _ROW_BYTES + row_counts[-1] * _EVENT_BYTES
    tables: list[pl.DataFrame | pl.LazyFrame] = list(frames)
    if fits_in_memory(estimated_bytes):
        tables = [
            collect_query(frame, source) for frame, source in zip(frames, sources, strict=True)
        ]

    since, until = _compute_clip_ticks(history_spec, time_columns)
    until = until if history_spec.cutoff is None else history_spec.cutoff
    observed_rows = tables[0]
    if design.terms and since is not None:
        observed_rows = observed_rows.lazy().filter(pl.col("stop") > since)
    if design.terms and until is not None:
        observed_rows = observed_rows.lazy().filter(pl.col("start") < until)
    design = design.fit_encoding(
        observed_rows, None if model_columns.report_all_issues else "covariate"
    )
    types = collect_event_types(history_spec, tables, model_columns.report_all_issues)
    if fitted_axis is not None:
        types = match_fitted_types(types, model_columns.fitted_types)
    if types is not None:
        _limits.COEFFICIENTS.check_count(
            sum(len(t.column_names) * (1 if t.shared else len(types)) for t in design.terms),
            "move terms to shared=, or use fewer types",
        )
        tables = [encode_event_types(table, types) for table in tables]
    exposure_copies = len(types) if types and "type" not in columns[0] else 1
    estimated_bytes += row_counts[0] * (
        len(design.column_names) * _COLUMN_BYTES + (exposure_copies - 1) * 100
    )
    estimated_bytes += row_counts[0] * exposure_copies * model_columns.time_column_count * 16

    key_roles: tuple[str, ...] = KEY_ROLES if model_columns.first_key else ()
    if "cluster" in columns[0] and not fits_in_memory(estimated_bytes):
        cluster_counts = frames[0].group_by("id").agg(pl.col("cluster").n_unique())
        if collect_query(cluster_counts.select(pl.col("cluster").gt(1).any()), sources[0]).item():
            key_roles = ("cluster",)

    read_plan = EventReadPlan(
        key_roles=key_roles,
        event_schema=event_schema,
        model_columns=replace(model_columns, design=design),
        axis=time_columns.axis,
        types=types,
        since=since,
        until=until,
        inclusive_ends=_find_inclusive_ends(history_spec, time_columns),
        drop_outside=history_spec.outside == "drop",
        cutoff=history_spec.cutoff,
        unknown_id_hint=id_hint,
        flag_name=count.name
        if (count := history_spec.count) and history_spec.count_is_flag
        else None,
        has_default_closure=history_spec.has_default_closure,
        has_float_times=any(
            column.dtype.is_float()
            for column in (time_columns.time, time_columns.start, time_columns.stop)
        ),
    )
    group = "cluster" if "cluster" in columns[0] and not key_roles else None
    return read_plan, PartitionPlan(
        frames=tables,
        key="id",
        row_count=sum(row_counts),
        estimated_bytes=estimated_bytes,
        group_column=group,
        design_width=len(design.column_names),
    )


def _reject_event_columns(
    history_spec: EventHistorySpec, model_columns: ModelColumns, schemas: list[pl.Schema]
) -> None:
    variables = [term.variable for term in model_columns.design.terms]
    for variable in model_columns.variables.values():
        for name in variable.input_columns:
            if name not in schemas[0] and name in schemas[-1]:
                raise DataError(
                    f"{name!r} is a column of the events: it describes an event, "
                    "and has no value between events, so it cannot be a covariate",
                    "put covariates in the exposure frame, or pass this column as type=",
                )
    is_event_log = history_spec.event_schema.input_format == "events"
    for flag in filter(None, [history_spec.terminal, None if is_event_log else history_spec.count]):
        if flag.text is None and any(flag.name in other.input_columns for other in variables):
            raise DataError(f"{flag.name!r} describes the event, so it is not a covariate")


def _build_exposure_columns(
    history_spec: EventHistorySpec,
    model_columns: ModelColumns,
    time_columns: HistoryTimeColumns,
    schema: pl.Schema,
) -> dict[str, pl.Expr]:
    event_schema = history_spec.event_schema
    table = event_schema.exposure_table_name
    open_ends = history_spec.since is not None, history_spec.until is not None
    columns = build_window_columns(
        time_columns.axis, time_columns.start, time_columns.stop, event_schema.closed, open_ends
    )
    cluster = model_columns.cluster
    for role, values in model_columns.build_role_expressions(schema, table).items():
        if role not in model_columns.identifier_roles:
            columns[role] = values.cast(pl.Float64)
        elif cluster is None or cluster.text is not None or cluster.name != event_schema.id:
            columns[role] = values
    if time_columns.origin is not None:
        after = excludes_start(event_schema.closed, time_columns.origin.dtype)
        columns["origin"] = time_columns.origin.to_ticks(time_columns.axis, after=after)
    if model_columns.time_covariates is not None:
        columns["time_key"] = model_columns.time_covariates.schema.build_key(schema, table)
    if history_spec.terminal is not None:
        columns["terminal"] = history_spec.terminal.build_numeric_expression(schema, table)
    require_columns(schema, model_columns.passthrough_columns or (), table)
    return columns | {
        f"passthrough{i}": select_column(name)
        for i, name in enumerate(model_columns.passthrough_columns or ())
    }


def _add_event_columns(
    history_spec: EventHistorySpec, columns: list[dict[str, pl.Expr]], schemas: list[pl.Schema]
) -> None:
    """Add `count`, and `type` (the type at risk) or `label` (the type of the event at `stop`)."""
    type_column, name = get_type_column(history_spec), history_spec.event_schema.type
    if type_column is not None and name is None:
        label = type_column[0].cast(pl.String)
        label = pl.when(label.str.strip_chars() != "").then(type_column[0])
        columns[0] |= {"label": label, "count": label.is_not_null().cast(pl.Float64)}
        return
    if history_spec.count is not None:
        columns[-1]["count"] = history_spec.count.build_numeric_expression(schemas[-1], LOG_TABLE)
    for table, schema in zip(columns, schemas, strict=True):
        if name is not None and name in schema:
            table["type"] = select_column(name)


def _add_ids(
    event_schema: EventSchema, columns: list[dict[str, pl.Expr]], schemas: list[pl.Schema]
) -> str:
    """Add `id` to both tables in one dtype, and return the hint for unmatched ids."""
    hint = 'add these subjects to the exposure, or exclude their events with outside="drop"'
    if event_schema.id is None:
        for table in columns:
            table["id"] = pl.lit(0, pl.Int8)
        return hint
    for schema, table_name in zip(
        schemas, (event_schema.exposure_table_name, LOG_TABLE), strict=False
    ):
        require_columns(schema, [event_schema.id], table_name)
    dtypes = [schema[event_schema.id] for schema in schemas]
    for table, ids in zip(columns, cast_ids_to_common_dtype(event_schema.id, dtypes), strict=True):
        table["id"] = ids
    if is_text_dtype(dtypes[0]) != is_text_dtype(dtypes[-1]):
        return (
            f"{event_schema.id!r} is {dtypes[-1]} in the log and {dtypes[0]} in the exposure, "
            "and was compared as text, where '007' is not 7; cast both to one type"
        )
    return hint


def _build_table_plans(
    sources: list[pl.DataFrame | pl.LazyFrame],
    schemas: list[pl.Schema],
    columns: list[dict[str, pl.Expr]],
    required_columns: list[Any],
    with_row_index: bool,
) -> tuple[list[pl.LazyFrame], list[int]]:
    frames, counts = [], []
    for source, schema, table, key in zip(
        sources, schemas, columns, required_columns, strict=False
    ):
        if with_row_index:
            source = source.with_columns(pl.int_range(pl.len()).alias(ROW_NUMBER))
            table["row"] = pl.col(ROW_NUMBER)
        frame, count = drop_empty_rows(source, schema, key)
        frames.append(select_per_row(frame, table))
        counts.append(count)
    return frames, counts


def _compute_clip_ticks(
    history_spec: EventHistorySpec, time_columns: HistoryTimeColumns
) -> tuple[Any, Any]:
    event_schema, axis = history_spec.event_schema, time_columns.axis
    closed = event_schema.closed if event_schema.input_format == "events" else None
    bounds = (time_columns.since, excludes_start), (time_columns.until, includes_stop)
    ticks: list[Any] = [
        column and pl.select(column.to_ticks(axis, after=is_after(closed, column.dtype))).item()
        for column, is_after in bounds
    ]
    if axis.time_kind == "number":
        ticks = [None if tick is None else snap_to_decimals(np.array([tick]))[0] for tick in ticks]
    if None not in ticks and ticks[0] > ticks[1]:
        raise ArgumentError(
            f"`since` ({history_spec.since}) is after `until` ({history_spec.until})"
        )
    return ticks[0], ticks[1]


def _find_inclusive_ends(
    history_spec: EventHistorySpec, time_columns: HistoryTimeColumns
) -> Literal["never", "stops", "until", "both"]:
    if history_spec.event_schema.closed not in (None, "left"):
        return "never"
    until = time_columns.until is not None and time_columns.until.dtype == pl.Datetime
    if time_columns.stop.dtype == pl.Datetime:
        return "both" if until else "stops"
    return "until" if until else "never"
