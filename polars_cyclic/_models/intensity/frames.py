"""Rates and simulated events for the rows of a user's frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import CLOSURES, Closed, TimeBound
from polars_cyclic._data.prediction_rows import (
    PredictionRowReader,
    PredictionRows,
    PredictionSchema,
)
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._data.type_column import build_type_series, insert_type_column
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._execution.session import collect_query, drop_empty_rows
from polars_cyclic._frames import (
    FrameLike,
    create_lazy_source,
    get_schema,
    iter_batches,
    make_unique_name,
    select_column,
)
from polars_cyclic._inference.tables import (
    ESTIMATE_COLUMNS,
    compute_critical_value,
    compute_log_interval,
)
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.predictor import build_prediction_intervals, compute_rates
from polars_cyclic._time.axis import TimeValue

_BATCH_ROWS = 100_000


def _iter_row_batches(
    data: pl.DataFrame | pl.LazyFrame, reader: PredictionRowReader, keys: dict[str, pl.Expr]
) -> Iterator[tuple[pl.DataFrame, PredictionRows]]:
    rows, _ = drop_empty_rows(data, get_schema(data), reader.required_column)
    for batch in iter_batches(reader.build_plan(rows, keys), data, _BATCH_ROWS):
        yield batch.select(list(keys)), reader.read_batch(batch)


def _match_event_type(rows: PredictionRows, event_type_index: int) -> Array:
    if rows.event_type_index is None:
        return np.ones(len(rows.start), bool)
    return np.asarray(rows.event_type_index == event_type_index)


def build_rate_frame(
    model: IntensityModel,
    prediction_schema: PredictionSchema,
    frame: FrameLike,
    at: TimeBound | Sequence[TimeValue] | Array | pl.Series | None,
    level: float,
    max_df: float,
) -> Any:
    """Return the frame's rows, once per event type and listed time, with the rate per `unit`."""
    data, types = prediction_schema.convert_frame(frame), prediction_schema.types
    time_column = prediction_schema.event_schema.time
    names = [] if frame is None else get_schema(data).names()
    if isinstance(at, pl.Series | np.ndarray | list | tuple | range):
        times = pl.Series(time_column, at, strict=False).to_frame().lazy()
        crossed = data.lazy().drop(time_column, strict=False)
        crossed = crossed.join(times, how="cross", maintain_order="left_right")
        data = crossed if isinstance(data, pl.LazyFrame) else crossed.collect()
        names, at = [*(name for name in names if name != time_column), time_column], None
    if at is None and time_column not in names:
        raise ArgumentError(f"the frame has no column {time_column!r}", "give the time with at=")
    time: Any = time_column if at is None else at
    added: dict[str, pl.DataType] = dict.fromkeys(ESTIMATE_COLUMNS, pl.Float64())
    if types is not None:
        added = {"type": pl.Series(types).dtype, **added}
        names = [
            name for name in names if not name == prediction_schema.event_schema.type == "type"
        ]
    schema = get_schema(data)
    keys = {f"key{index}": select_column(name) for index, name in enumerate(names)}
    output_names = [make_unique_name(n, [*added, *schema]) if n in added else n for n in names]
    dtypes = {output: schema[name] for output, name in zip(output_names, names, strict=True)}

    def produce_batches() -> Iterator[pl.DataFrame]:
        reader = PredictionRowReader.from_frame(
            prediction_schema, data, time, time, "both", model.required_origin
        )
        for key_columns, rows in _iter_row_batches(data, reader, keys):
            rows = replace(rows, stop=shift_ticks(rows.stop, reader.shifts.stop))
            row_indices, rates = _tabulate_rates(model, types, rows, level, max_df)
            columns = zip(output_names, key_columns.get_columns(), strict=True)
            yield pl.DataFrame({n: values[row_indices] for n, values in columns} | rates.to_dict())

    return create_lazy_source(produce_batches, pl.Schema(dtypes | added), data)


def _tabulate_rates(
    model: IntensityModel,
    types: tuple[Any, ...] | None,
    rows: PredictionRows,
    level: float,
    max_df: float,
) -> tuple[Array, pl.DataFrame]:
    """Return the input row of each output row, and the output's type and estimate columns."""
    tables, matches = [], []
    for event_type_index in range(len(model.spec.has_events)):
        mean, gradient = compute_rates(model, event_type_index, rows)
        variance = model.compute_variance(gradient)
        error = np.where(mean > 0, np.sqrt(variance), np.nan)
        critical_value = compute_critical_value(level, model.compute_df(gradient, variance, max_df))
        columns = compute_log_interval(mean * model.unit, error * model.unit, critical_value)
        tables.append(insert_type_column(pl.DataFrame(columns), types, event_type_index))
        matches.append(_match_event_type(rows, event_type_index))
    row_indices, event_type_indices = np.nonzero(np.array(matches).T)
    return row_indices, pl.concat(tables)[event_type_indices * len(rows.start) + row_indices]


def simulate_event_log(
    model: IntensityModel,
    prediction_schema: PredictionSchema,
    frame: FrameLike,
    bounds: tuple[TimeBound | None, TimeBound | None],
    closed: Closed | None,
    draw_events: Callable[[int, TimeIntervals, Array, Array], Iterator[tuple[Array, Array]]],
    draw_frailties: Callable[[int], Array] | None = None,
) -> pl.DataFrame:
    """Return simulated events for the frame's rows, under the history's column names."""
    require_choice("closed", closed, CLOSURES)
    data, types = prediction_schema.convert_frame(frame), prediction_schema.types
    event_schema, axis = prediction_schema.event_schema, prediction_schema.axis
    reader = PredictionRowReader.from_frame(
        prediction_schema, data, *bounds, closed, model.required_origin
    )
    ids, tables = pl.int_range(pl.len()), []
    if event_schema.id is not None and event_schema.id in get_schema(data):
        ids = select_column(event_schema.id)
    if draw_frailties is not None:
        subjects = collect_query(data.lazy().select(ids.unique().sort()), data).to_series()
        log_frailties = np.log(draw_frailties(len(subjects)).clip(1e-300))
    for key_columns, rows in _iter_row_batches(data, reader, {"id": ids}):
        intervals = build_prediction_intervals(model, rows)
        for index in range(len(model.spec.has_events)):
            offset = np.where(_match_event_type(rows, index), rows.offset, -np.inf)
            if draw_frailties is not None:
                offset += log_frailties[index, find_ids(subjects, key_columns["id"])]
            for row, ends in draw_events(index, intervals, rows.z, offset):
                time = axis.to_times(ends - int(axis.is_calendar))
                events = {"id": key_columns["id"][row], "time": time}
                if types is not None:
                    events["type"] = build_type_series(types, np.full(len(row), index))
                tables.append(pl.DataFrame(events))
    log = pl.concat(tables).sort("id", "time", maintain_order=True)
    names = {"id": event_schema.id or "row", "time": event_schema.time}
    names["type"] = event_schema.type or "type"
    return log.drop(["id"] * (frame is None)).rename(names, strict=False)
