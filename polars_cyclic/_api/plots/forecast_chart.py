"""The forecast chart: totals of `predict` by period, joined to the observed totals."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._api.history_argument import HistoryLike, get_history_spec
from polars_cyclic._api.plots.observed_data import ForecastWindow, SubjectGroups, tabulate_observed
from polars_cyclic._data.groups import AnyFrame
from polars_cyclic._data.period_totals import choose_period
from polars_cyclic._data.prediction_rows import PredictionRowReader
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import FrameLike, get_schema, group_rows, select_column
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.glm.row_times import RowPeriods, RowTimes
from polars_cyclic._plot.binning import collect_plan
from polars_cyclic._plot.canvas import (
    Chart,
    arrange_panels,
    draw_panels,
    filter_event_types,
    format_percent,
)
from polars_cyclic._plot.forecasts import FORECAST_FIELDS, MAX_MARKED_PERIODS, draw_forecast
from polars_cyclic._plot.time_axis import format_period
from polars_cyclic._prediction.methods import open_new_history
from polars_cyclic._time.cycle import IntoCycle
from polars_cyclic._time.periods import resolve_period
from polars_cyclic._time.text import read_time_column

_MIN_PAST_PERIODS, _PAST_PER_FORECAST_PERIOD = 24, 2
_LABELS = {"type": "type", "period": "time"}


@dataclass(frozen=True, eq=False, kw_only=True)
class ForecastChart:
    """The arguments of one `plot.forecast` call."""

    predict: Callable[..., AnyFrame]
    frame: FrameLike
    by: list[str]
    every: IntoCycle | None
    cumulative: bool
    past: int | None
    types: Any
    level: float
    options: Mapping[str, Any]
    """Further arguments of `predict`."""

    def __post_init__(self) -> None:
        if self.past is not None:
            if isinstance(self.past, bool) or not isinstance(self.past, int) or self.past < 0:
                raise ArgumentError(f"`past` must be a number of periods, not {self.past!r}")
            _limits.CHART_PERIODS.check_count(self.past, "use a smaller `past`")

    def draw_events(self, model: FittedEventModel, outcomes: HistoryLike | None) -> Chart:
        model = model.bind_time_covariates(self.options.get("time_covariates"))
        data = model.convert_prediction_rows(self.frame)
        first_tick, last_tick = self._find_extent(model, data)
        every = self.every
        if every is None:
            every = choose_period(model.axis, last_tick - first_tick, MAX_MARKED_PERIODS)
        period = resolve_period(every, model.axis, model.list_cycles())
        _limits.CHART_PERIODS.check_count(
            (last_tick - first_tick) / period.length, "use a longer `every`"
        )
        by = [name for name in dict.fromkeys(self.by) if name != model.event_schema.type]
        forecast = self._tabulate_forecast(by, every=every)
        window = ForecastWindow(
            axis=model.axis, period=period, first_tick=first_tick, last_tick=last_tick
        )
        groups, observed = self._find_subject_groups(model, data, by), []
        if groups is not None:
            past_count = self._count_past_periods(forecast)
            observed = list(self._iter_observed(model, outcomes, groups, window, past_count))
        elif outcomes is not None:
            raise ArgumentError(
                f"`outcomes` requires the id column {model.event_schema.id!r} in `frame`, "
                "with each id in one group"
            )
        y_title = "cumulative events" if self.cumulative else f"events per {format_period(every)}"
        y_title += ", one subject" if self.frame is None and model.event_schema.id else ""
        return self._draw_chart(
            forecast, observed, model.event_schema.time, y_title, from_zero=True
        )

    def draw_glm(self, model: FittedGLM, along: str | None) -> Chart:
        along = along or next((basis.column for basis in model.bases.values()), None)
        if self.frame is None or along is None:
            raise ArgumentError(
                "plot.forecast() of a GLM requires `frame` and a time column `along`",
                'for example, fit.plot.forecast(frame, along="week")',
            )
        if self.cumulative and self.every is None:
            raise ArgumentError("`cumulative` requires `every` for a GLM")
        data = model.convert_prediction_rows(self.frame)
        by = [name for name in dict.fromkeys(self.by) if name != along]
        y_title = f"total {model.columns.response.name}"
        if self.every is None:
            forecast = self._tabulate_forecast([*by, along]).rename({f"key{len(by)}": "time"})
            times, dtype = read_time_column(forecast, "time", forecast["time"].dtype)
            if not (dtype.is_numeric() or dtype in (pl.Date, pl.Datetime, pl.Duration)):
                raise ArgumentError(f"`along` must name times or numbers: {along!r} is {dtype}")
            forecast = forecast.with_columns(time=times)
        else:
            forecast = self._tabulate_forecast(by, every=self.every, time=along)
            y_title += " to date" if self.cumulative else f" per {format_period(self.every)}"
        _limits.CHART_PERIODS.check_count(forecast["time"].n_unique(), "use a longer `every`")
        observed = self._sum_responses(model, data, by, along)
        past_count = self._count_past_periods(forecast)
        keys = [f"key{index}" for index in range(len(by))]
        tables = [observed.drop("row_count")]
        if past_count and model.source is not None:
            fitted = self._sum_responses(model, model.source.reader.frame, by, along)
            # A past total is comparable only if it has as many rows as one of the forecast's.
            past = fitted.filter(pl.col("time") < forecast["time"].min()).join(
                observed, [*keys, "row_count"], "semi", nulls_equal=True
            )
            recent = pl.col("time").rank("dense", descending=True) <= past_count
            tables.append(past.filter(recent).drop("row_count"))
        from_zero = model.columns.family != "gaussian"
        return self._draw_chart(forecast, tables, along, y_title, from_zero=from_zero)

    def _tabulate_forecast(self, by: list[str], **options: Any) -> pl.DataFrame:
        """Return `key0`, `key1`, ..., `type`, `time` and `FORECAST_FIELDS`."""
        result = self.predict(self.frame, by, level=self.level, **self.options, **options)
        table = collect_plan(result.lazy())
        keys = {f"key{index}": table.to_series(index) for index in range(len(by))}
        labels = table.columns[len(by) :]
        keys |= {new: table[old] for old, new in _LABELS.items() if old in labels}
        prefix = "cumulative_" if self.cumulative else ""
        return pl.DataFrame(keys | {name: table[prefix + name] for name in FORECAST_FIELDS})

    def _count_past_periods(self, forecast: pl.DataFrame) -> int:
        if self.cumulative:
            return 0
        if self.past is not None:
            return self.past
        return max(_PAST_PER_FORECAST_PERIOD * forecast["time"].n_unique(), _MIN_PAST_PERIODS)

    def _find_extent(self, model: FittedEventModel, data: AnyFrame) -> tuple[Any, Any]:
        start, stop, closed = (self.options.get(name) for name in ("start", "stop", "closed"))
        schema = model.build_prediction_schema()
        reader = PredictionRowReader.from_frame(schema, data, start, stop, closed, None)
        plan = reader.build_plan(data.lazy(), {})
        extent = plan.select(pl.col("start").min(), pl.col("stop").max())
        return reader.validate_extent(collect_plan(extent))

    def _find_subject_groups(
        self, model: FittedEventModel, data: AnyFrame, by: list[str]
    ) -> SubjectGroups | None:
        """Return None if the rows do not identify subjects of the log, each in one group."""
        id_name, no_indices = model.event_schema.id, np.zeros(0, np.intp)
        if not by and (self.frame is None or id_name is None):
            return SubjectGroups(keys=pl.DataFrame(), ids=None, group_indices=no_indices)
        if id_name is None or id_name not in get_schema(data):
            return None
        keys = {f"key{index}": select_column(name) for index, name in enumerate(by)}
        rows = data.lazy().select(id=select_column(id_name), **keys).drop_nulls("id").unique()
        subjects = collect_plan(rows)
        if subjects["id"].is_duplicated().any():
            return None
        distinct_keys, indices = pl.DataFrame(), np.zeros(subjects.height, np.intp)
        if by:
            distinct_keys, indices = group_rows(subjects.drop("id"))
            _limits.CHART_PANELS.check_count(distinct_keys.height, "use fewer groups")
        return SubjectGroups(keys=distinct_keys, ids=subjects["id"], group_indices=indices)

    def _iter_observed(
        self,
        model: FittedEventModel,
        outcomes: HistoryLike | None,
        groups: SubjectGroups,
        window: ForecastWindow,
        past_count: int,
    ) -> Iterator[pl.DataFrame]:
        """Yield the totals of each log, the newest first."""
        for history in filter(None, (outcomes, self.options.get("history"))):
            with open_new_history(model, get_history_spec(history), "plot") as dataset:
                yield tabulate_observed(dataset, groups, window, past_count)
        if model.source is not None:
            try:
                with model.open_dataset("plot") as dataset:
                    yield tabulate_observed(dataset, groups, window, past_count)
            except DataError as error:
                if error.code != "source_changed":  # the forecast itself does not need the log
                    raise

    def _sum_responses(
        self, model: FittedGLM, data: AnyFrame, by: list[str], along: str
    ) -> pl.DataFrame:
        """Return the keys, `time`, `row_count` and `observed`, null if a response is missing."""
        schema, response = get_schema(data), model.columns.response
        keys = {f"key{index}": select_column(name) for index, name in enumerate(by)}
        if not {*by, along} <= set(schema):
            return pl.DataFrame(schema=dict.fromkeys([*keys, "time", "row_count"], pl.Null))
        if self.every is None:
            times = read_time_column(data, along, schema[along])[0]
        else:
            row_times = RowTimes.from_frame(data, model.design, along)
            closed = self.options.get("closed")
            times = RowPeriods.from_times(row_times, model.design, self.every, closed).starts
        values = pl.lit(None, pl.Float64)
        if set(response.input_columns) <= set(schema):
            values = response.build_numeric_expression(schema)
        is_complete = pl.col("observed").is_finite().fill_null(False).all()
        return collect_plan(
            data.lazy()
            .select(**keys, time=times, observed=values)
            .group_by(*keys, "time")
            .agg(row_count=pl.len(), observed=pl.when(is_complete).then(pl.col("observed").sum()))
        )

    def _draw_chart(
        self,
        forecast: pl.DataFrame,
        observed_tables: list[pl.DataFrame],
        time_name: str,
        y_title: str,
        *,
        from_zero: bool,
    ) -> Chart:
        keys = [name for name in forecast.columns if name not in ("time", *FORECAST_FIELDS)]
        table = self._join_observed(forecast, observed_tables, keys)
        panels = draw_panels(
            filter_event_types(table, self.types),
            keys,
            lambda rows: draw_forecast(
                rows, time_name=time_name, y_title=y_title, from_zero=from_zero
            ),
        )
        subtitle = f"{format_percent(self.level)} confidence (dark) and prediction (pale) intervals"
        if table["estimate"].has_nulls():
            subtitle += ". Grey: history"
        if table["is_flagged"].is_not_null().any():
            subtitle += ". Points: outcomes, red if outside"
        return arrange_panels(panels, "Forecast", subtitle)

    def _join_observed(
        self, forecast: pl.DataFrame, observed_tables: list[pl.DataFrame], keys: list[str]
    ) -> pl.DataFrame:
        labels, observed = [*keys, "time"], pl.col("observed")
        schema = {name: forecast.schema[name] for name in labels} | {"observed": pl.Float64()}
        # Grouping sums over the event types if the forecast does.
        totals = [
            table.drop_nulls("observed")
            .group_by(labels)
            .agg(observed.sum())
            .cast(pl.Schema(schema))
            for table in observed_tables
            if table.height
        ]
        merged = pl.concat([pl.DataFrame(schema=schema), *totals]).unique(labels, keep="first")
        if keys:
            merged = merged.join(forecast, keys, "semi", nulls_equal=True)
        table = forecast.join(
            merged, labels, "full", nulls_equal=True, coalesce=True, maintain_order="left_right"
        )
        if self.cumulative:
            running = pl.when(observed.is_null().cum_sum() == 0).then(observed.cum_sum())
            table = table.with_columns(observed=running.over(keys) if keys else running)
        is_outside = (observed < pl.col("pred_low")) | (observed > pl.col("pred_high"))
        return table.with_columns(is_flagged=is_outside)
