"""`predict` for the rate and intensity models: rows in, and forecasts out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import CLOSURES, Closed, EventHistorySpec, TimeBound
from polars_cyclic._data.prediction_rows import PredictionRowReader
from polars_cyclic._data.validation import reject_spelling_variants
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._execution.progress import track_items, track_progress
from polars_cyclic._execution.session import collect_query, drop_empty_rows
from polars_cyclic._frames import (
    FrameLike,
    create_lazy_source,
    get_schema,
    iter_batches,
    make_unique_name,
    normalize_names,
    require_columns,
    select_column,
)
from polars_cyclic._inference.tables import ESTIMATE_COLUMNS, validate_level
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.intensity.repair.fitted_model import FittedRepairModel
from polars_cyclic._prediction.aggregation import Aggregator, RowBatch
from polars_cyclic._prediction.methods import Method, build_forecasts, get_states
from polars_cyclic._prediction.moments import build_total_table, estimate_correlation
from polars_cyclic._prediction.repair_forecast import RepairForecast, find_subject_states
from polars_cyclic._prediction.state import ForecastState
from polars_cyclic._time.cycle import IntoCycle
from polars_cyclic._time.folding import find_cycle_edges
from polars_cyclic._time.periods import resolve_period

_RESULTS = (*ESTIMATE_COLUMNS, "pred_low", "pred_high")
_BATCH_ROWS = 250_000

type Extent = tuple[Any, Any]
"""The first and the last tick."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _RowPlan:
    reader: PredictionRowReader
    plan: pl.LazyFrame
    row_count: int
    keys: list[str]
    """The working names of `Prediction.key_names`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PredictOptions:
    by: str | Sequence[str] | None = None
    start: TimeBound | None = None
    stop: TimeBound | None = None
    closed: Closed | None = None
    every: IntoCycle | None = None
    method: Method = "forecast"
    history: EventHistorySpec | None = None
    drift: bool = False
    assume_survival: bool = False
    total: bool = False
    level: float = 0.95

    def __post_init__(self) -> None:
        require_choice("closed", self.closed, CLOSURES)
        require_choice("method", self.method, ("forecast", "model"))
        validate_level(self.level)
        if self.history is not None and self.method == "model":
            raise ArgumentError(
                '`history` updates method="forecast", and method="model" has no use for it'
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """One call of `predict`. Its arguments are checked at once, and its rows are read on demand."""

    model: FittedEventModel
    data: pl.DataFrame | pl.LazyFrame
    options: PredictOptions
    is_grouped: bool

    @staticmethod
    def from_frame(
        model: FittedEventModel, frame: FrameLike, options: PredictOptions
    ) -> Prediction:
        if options.every is not None:
            resolve_period(options.every, model.axis)
        if options.assume_survival:
            model.reject_marginal("assume_survival=True")
        is_grouped = frame is None or options.by is not None or options.total
        data = model.convert_prediction_rows(frame)
        return Prediction(model=model, data=data, options=options, is_grouped=is_grouped)

    def compute_result(self) -> Any:
        return create_lazy_source(self._produce_tables, self.result_schema, self.data)

    @cached_property
    def key_names(self) -> list[str]:
        """The columns of the rows that the result begins with."""
        schema, type_name = get_schema(self.data), self.model.event_schema.type
        names = (
            list(dict.fromkeys(normalize_names(self.options.by)))
            if self.is_grouped
            else schema.names()
        )
        if self.model.event_types is not None and (self.is_grouped or type_name == "type"):
            names = [name for name in names if name != type_name]
        require_columns(schema, names)
        return names

    @cached_property
    def result_schema(self) -> pl.Schema:
        schema, options = get_schema(self.data), self.options
        added: dict[str, pl.DataType] = {}
        if self.model.event_types is not None and not options.total:
            added["type"] = pl.Series(self.model.event_types).dtype
        if options.every is not None:
            added["period"] = self.model.axis.dtype
        names = [
            *_RESULTS,
            *[f"cumulative_{name}" for name in _RESULTS] * (options.every is not None),
        ]
        names += ["subject_effect"] * (options.method == "forecast" and not self.is_grouped)
        added |= dict.fromkeys(names, pl.Float64())
        keys = {
            make_unique_name(name, [*added, *schema]) if name in added else name: schema[name]
            for name in self.key_names
        }
        return pl.Schema(keys | added)

    @cached_property
    def states(self) -> Sequence[ForecastState | None]:
        if self.options.method == "model" and self.model.has_forecast_states:
            return [None] * len(self.model.event_types or (None,))
        return get_states(self.model, self.options.history)

    def plan_rows(self) -> _RowPlan:
        model, data, options = self.model, self.data, self.options
        reader = PredictionRowReader.from_frame(
            model.build_prediction_schema(),
            data,
            options.start,
            options.stop,
            options.closed,
            model.get_age_origin(),
        )
        rows, row_count = drop_empty_rows(data, get_schema(data), reader.required_column)
        keys = {f"key{index}": select_column(name) for index, name in enumerate(self.key_names)}
        columns = {"all": pl.lit(0, pl.Int8), **keys}
        if (id_name := model.event_schema.id) is not None and id_name in get_schema(data):
            columns["id"] = select_column(id_name)
        plan = reader.build_plan(rows, columns)
        return _RowPlan(reader=reader, plan=plan, row_count=row_count, keys=list(keys))

    def find_extent(self, rows: _RowPlan) -> Extent | None:
        """Return the span of the windows, if there are rows and `every` splits them."""
        if self.options.every is None or not rows.row_count:
            return None
        ends = rows.plan.select(pl.col("start").min(), pl.col("stop").max())
        return rows.reader.validate_extent(collect_query(ends, self.data))

    def iter_tables(
        self, *, as_moments: bool, extent: Extent | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield results whose first columns have the working names key0, key1 and so on.

        The periods cover `extent`, which defaults to the span of the windows.
        """
        model, data, options = self.model, self.data, self.options
        is_simulated = isinstance(model, FittedRepairModel) and not as_moments
        states = self.states if not is_simulated else ()
        forecasts = build_forecasts(
            model, states, drift=options.drift, assume_survival=options.assume_survival
        )
        rows = self.plan_rows()
        reader, plan, row_count, keys = rows.reader, rows.plan, rows.row_count, rows.keys
        if not row_count:
            return
        period_edges = self._find_period_edges(extent or self.find_extent(rows))
        if is_simulated:
            yield self._simulate_repairs(plan, reader, ["all", *keys], period_edges)
            return
        aggregator = Aggregator(
            forecasts=forecasts,
            types=model.event_types,
            axis=model.axis,
            shifts=reader.shifts,
            period_edges=period_edges,
            level=options.level,
            as_moments=as_moments,
        )
        width = len(forecasts) * (
            1 if aggregator.period_edges is None else len(aggregator.period_edges) - 1
        )
        if not self.is_grouped and isinstance(data, pl.DataFrame):
            _limits.OUTPUT_ROWS.check_count(
                row_count * width, "sum the rows with by=, or use a LazyFrame"
            )
        size = _BATCH_ROWS if self.is_grouped else max(_BATCH_ROWS * 4 // max(width, 4), 1)
        frames = track_items(iter_batches(plan, data, size), math.ceil(row_count / size), "rows")
        batches = (self._read_batch(reader, frame, ["all", *keys]) for frame in frames)
        if self.is_grouped:
            table = aggregator.tabulate_groups(batches)
            reject_spelling_variants(
                table.select(keys).rename(dict(zip(keys, self.key_names, strict=True)))
            )
            yield table
        else:
            yield from map(aggregator.tabulate_rows, batches)

    def name_columns(self, table: pl.DataFrame) -> pl.DataFrame:
        names = self.result_schema.names()
        sources = [f"key{index}" for index in range(len(self.key_names))]
        sources += names[len(sources) :]
        return pl.DataFrame(
            {name: table[source] for name, source in zip(names, sources, strict=True)}
        )

    def _produce_tables(self) -> Iterator[pl.DataFrame]:
        with track_progress("predict"):
            if self.options.total and self.model.has_forecast_states:
                yield from predict_total([self])
            else:
                yield from map(self.name_columns, self.iter_tables(as_moments=False))

    def _simulate_repairs(
        self,
        plan: pl.LazyFrame,
        reader: PredictionRowReader,
        keys: list[str],
        period_edges: Array | None,
    ) -> pl.DataFrame:
        model, options = self.model, self.options
        assert isinstance(model, FittedRepairModel)
        if options.drift:
            raise ArgumentError(
                "drift=True does not support `repair`", "add cy.RCS of the time column"
            )
        uses_subjects = options.method == "forecast"
        if model.has_terminal_events and uses_subjects and not options.assume_survival:
            raise ArgumentError(
                "a forecast with `repair` cannot allow for terminal events",
                "pass assume_survival=True, with only the subjects that are in service",
            )
        forecast = RepairForecast(
            model=model,
            subject_states=find_subject_states(model, options.history) if uses_subjects else None,
            period_edges=period_edges,
            level=options.level,
        )
        frame = collect_query(plan.head(_limits.REPAIR_FORECAST_ROWS.maximum + 1), self.data)
        table = forecast.tabulate_forecast(reader, frame, keys, is_grouped=self.is_grouped)
        if self.is_grouped:
            reject_spelling_variants(
                table.select(keys[1:]).rename(dict(zip(keys[1:], self.key_names, strict=True)))
            )
        return table

    def _find_period_edges(self, extent: Extent | None) -> Array | None:
        if self.options.every is None or extent is None:
            return None
        period = resolve_period(self.options.every, self.model.axis, self.model.list_cycles())
        return find_cycle_edges(period, *extent)

    def _read_batch(
        self, reader: PredictionRowReader, frame: pl.DataFrame, keys: list[str]
    ) -> RowBatch:
        ids, units = (frame.get_column(name, default=None) for name in ("id", "unit"))
        # A subject's own history leaves it an error that its cluster does not share.
        has_effects = any(state is not None and state.subjects is not None for state in self.states)
        return RowBatch(
            rows=reader.read_batch(frame),
            keys=frame.select(keys),
            ids=ids,
            units=ids if has_effects and ids is not None else units,
            require_valid=partial(_require_valid, reader, frame),
        )


def _require_valid(
    reader: PredictionRowReader, frame: pl.DataFrame, is_valid: Array, description: str
) -> None:
    if not np.all(is_valid):
        reader.require_valid(is_valid, frame, description)


def predict_total(predictions: Sequence[Prediction]) -> Iterator[pl.DataFrame]:
    """Sum the forecasts of one or more fits over fits and event types, with joint bounds."""
    # A fit whose windows end early must still add to the later cumulative totals.
    span = None
    if len(predictions) > 1 and predictions[0].options.every is not None:
        ticks = [tick for one in predictions for tick in one.find_extent(one.plan_rows()) or ()]
        span = (min(ticks), max(ticks)) if ticks else None
    tables = [
        table for one in predictions for table in one.iter_tables(as_moments=True, extent=span)
    ]
    if not tables:
        return
    first, states = predictions[0], [state for one in predictions for state in one.states]
    known_states = [state for state in states if state is not None]
    correlation = estimate_correlation(known_states) if known_states else 1.0
    keys = [f"key{index}" for index in range(len(first.key_names))]
    moments = pl.concat([table.drop("type", strict=False) for table in tables])
    yield first.name_columns(build_total_table(moments, keys, correlation, first.options.level))
