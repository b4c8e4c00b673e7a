"""Read and validate the prediction rows of an event model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import Closed, EventSchema, TimeBound
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.near_ties import merge_near_ties
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._data.validation import RowValidator, ValidationReport, raise_first_issue
from polars_cyclic._data.windows import (
    TickShifts,
    TimeColumn,
    build_window_columns,
    convert_ticks,
    excludes_start,
    find_placeholder_windows,
    shift_ticks,
)
from polars_cyclic._design.design import Design, encode_levels
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import (
    FrameLike,
    convert_to_polars,
    get_schema,
    select_column,
    select_per_row,
)
from polars_cyclic._time.axis import TimeAxis

_WINDOW_HINT = "pass the forecast window as start= and stop="
_TABLE = "the prediction rows"


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionSchema:
    """The columns that a fit reads from prediction rows."""

    event_schema: EventSchema
    axis: TimeAxis
    design: Design
    types: tuple[Any, ...] | None
    offset: Variable | None
    cluster: Variable | None
    time_covariates: TimeCovariates | None = None

    @property
    def model_columns(self) -> ModelColumns:
        return ModelColumns(design=self.design, offset=self.offset)

    def convert_frame(self, frame: FrameLike) -> pl.DataFrame | pl.LazyFrame:
        """Return `frame` as a Polars frame, or a single row if it is None."""
        if frame is not None:
            return convert_to_polars(frame, dates=self.axis.time_kind == "date")
        variables = [*(term.variable for term in self.design.terms), self.offset]
        names = [name for one in filter(None, variables) for name in one.input_columns]
        if names:
            raise DataError(
                f"no frame was given, and the model reads the columns {list(dict.fromkeys(names))}",
                "pass a frame with these columns and one row per subject",
            )
        return pl.DataFrame({"row": [0]})


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionRows:
    start: Array
    stop: Array
    z: Array
    """The unscaled design matrix, of shape (design columns, rows)."""
    offset: Array
    origin: Array | None
    time_key: Array | None
    """The index of each row's key in the time covariates."""
    event_type_index: Array | None
    """The event type of each row, if the frame has the type column."""

    def select_rows(self, rows: Array) -> PredictionRows:
        arrays = {name: values for name, values in vars(self).items() if values is not None}
        return replace(self, **{name: values[..., rows] for name, values in arrays.items()})


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionRowReader:
    prediction_schema: PredictionSchema
    columns: dict[str, pl.Expr]
    display_columns: dict[str, pl.Expr]
    """The user's own columns, for error messages."""
    shifts: TickShifts
    is_literal_stop: bool

    @staticmethod
    def from_frame(
        prediction_schema: PredictionSchema,
        frame: pl.DataFrame | pl.LazyFrame,
        start: TimeBound | None,
        stop: TimeBound | None,
        closed: Closed | None,
        origin: TimeBound | None,
    ) -> PredictionRowReader:
        event_schema, axis, schema = (
            prediction_schema.event_schema,
            prediction_schema.axis,
            get_schema(frame),
        )

        def read_bound(bound: TimeBound | None, role: str) -> TimeColumn:
            absent = isinstance(bound, str) and bound not in schema and not bound[:4].isdigit()
            if bound is None or (absent and role != "origin"):
                raise ArgumentError(f"the frame has no {role} column {bound or ''!r}", _WINDOW_HINT)
            time_column = TimeColumn.from_bound(bound, role, frame, schema, "the frame")
            time_column = time_column.cast_if_empty(replace(time_column, dtype=axis.dtype))
            if axis.time_kind == "date" and time_column.dtype == pl.Datetime:
                return time_column.convert_midnights()
            axis.merge_axis(
                TimeAxis.from_dtype(time_column.dtype, time_column.name), time_column.name
            )
            return time_column

        start, stop = (
            event_schema.start if start is None else start,
            event_schema.stop if stop is None else stop,
        )
        closed = closed or event_schema.closed
        ends = read_bound(start, "start"), read_bound(stop, "stop")
        columns = build_window_columns(axis, *ends, closed, (False, False))
        if axis.time_kind == "date" and any(end.dtype == pl.Datetime for end in ends):
            columns["lacks_midnight"] = (columns["stop"] <= columns["start"]).fill_null(False)
        columns |= prediction_schema.design.bind_frame(frame, schema, new=True)[1]
        if prediction_schema.offset is not None:
            columns["offset"] = prediction_schema.offset.build_numeric_expression(schema, new=True)
        if prediction_schema.time_covariates is not None:
            columns["time_key"] = prediction_schema.time_covariates.schema.build_key(
                schema, "the frame"
            )
        if origin is not None:
            origin_column = read_bound(origin, "origin")
            columns["origin"] = origin_column.to_ticks(
                axis,
                after=excludes_start(event_schema.closed, origin_column.dtype),
            )
        if (
            prediction_schema.types is not None
            and event_schema.type is not None
            and event_schema.type in schema
        ):
            columns["type"] = select_column(event_schema.type)
        units = [
            *(prediction_schema.cluster.input_columns[:1] if prediction_schema.cluster else ()),
            event_schema.id,
        ]
        if unit := next((name for name in units if name is not None and name in schema), None):
            columns["unit"] = select_column(unit)
        elif event_schema.id is None:
            columns["unit"] = pl.lit(0)
        used_names = [
            event_schema.id,
            start,
            stop,
            *(n for t in prediction_schema.design.terms for n in t.variable.input_columns),
        ]
        display_columns = {
            name: select_column(name)
            for name in used_names
            if isinstance(name, str) and name in schema
        }
        return PredictionRowReader(
            prediction_schema=prediction_schema,
            columns=columns,
            display_columns=display_columns,
            shifts=TickShifts.from_closure(axis, closed, event_schema.closed),
            is_literal_stop=not (isinstance(stop, str) and stop in schema),
        )

    @property
    def required_column(self) -> str | None:
        """A column that is null in a blank line of the input."""
        return next(iter(self.display_columns), None)

    def build_plan(self, rows: pl.LazyFrame, keys: dict[str, pl.Expr]) -> pl.LazyFrame:
        display_columns = {
            f"display{index}": values for index, values in enumerate(self.display_columns.values())
        }
        return select_per_row(rows, self.columns | display_columns | keys)

    def read_batch(self, batch: pl.DataFrame) -> PredictionRows:
        model_columns, report = self.prediction_schema.model_columns, ValidationReport()
        if batch.schema["start"].is_float():
            (batch,) = merge_near_ties([batch])
        design, validator = model_columns.design, RowValidator(batch, _TABLE, report)
        start, stop = validator.read_windows(_WINDOW_HINT, _WINDOW_HINT)
        validator.reject_rows(
            self._find_placeholders(start, stop),
            "placeholder start or stop",
            _WINDOW_HINT,
        )
        if "lacks_midnight" in self.columns:
            validator.reject_rows(
                batch["lacks_midnight"].to_numpy(),
                "windows within one day",
                "the fitted events are dates, or all at midnight, so predict whole days",
            )
        validator.validate_variables(model_columns.variables)
        validator.reject_nulls("type", "null event type")
        origin = validator.read_ticks("origin", "origin") if "origin" in self.columns else None
        time_key = self._read_time_keys(validator, start, stop)
        raise_first_issue([report], self._restore_user_columns)
        values = design.extract_values(batch)
        offset = batch["offset"].to_numpy() if "offset" in self.columns else np.zeros(batch.height)
        event_type_index = None
        if "type" in self.columns:
            event_type_index = encode_levels(
                batch["type"], self.prediction_schema.types or (), "type"
            ).to_numpy()
        return PredictionRows(
            start=start,
            stop=np.maximum(stop, start),
            z=design.build_matrix(values, batch.height),
            offset=offset,
            origin=origin,
            time_key=time_key,
            event_type_index=event_type_index,
        )

    def _find_placeholders(self, start: Array, stop: Array) -> Array:
        axis = self.prediction_schema.axis
        return find_placeholder_windows(axis, start, stop, is_literal_stop=self.is_literal_stop)

    def _read_time_keys(self, validator: RowValidator, start: Array, stop: Array) -> Array | None:
        if (covariates := self.prediction_schema.time_covariates) is None:
            return None
        # A closed window of one number has no length, and still needs that time's values.
        is_point = start == stop
        start = np.where(is_point, shift_ticks(start, self.shifts.start), start)
        stop = np.where(is_point, shift_ticks(stop, self.shifts.stop), stop)
        keys = validator.frame["time_key"]
        return covariates.validate_intervals(
            keys, start, stop, validator.is_valid, validator.reject_rows
        )

    def require_valid(
        self,
        is_valid: Array,
        batch: pl.DataFrame,
        description: str,
        hint: str = "correct these rows, or filter them out",
    ) -> None:
        report = ValidationReport()
        RowValidator(batch, _TABLE, report).reject_rows(~is_valid, description, hint)
        raise_first_issue([report], self._restore_user_columns)

    def _restore_user_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        columns = {name: rows[f"display{index}"] for index, name in enumerate(self.display_columns)}
        return pl.DataFrame(columns) if columns else rows.select("start", "stop")

    def validate_extent(self, extent: pl.DataFrame) -> tuple[Any, Any]:
        (first, no_first), (last, no_last) = map(convert_ticks, extent.iter_columns())
        if (no_first | no_last | self._find_placeholders(first, last) | (last < first)).any():
            raise ArgumentError(
                "the windows are null, reversed or end in a placeholder", _WINDOW_HINT
            )
        return first[0], last[0]
