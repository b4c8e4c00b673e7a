"""Refitting at each origin, and assembling the forecasts and their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.type_column import build_type_series
from polars_cyclic._errors import ArgumentError, CyclicError, DataError
from polars_cyclic._execution.progress import track_items, track_progress
from polars_cyclic._frames import make_unique_name, normalize_names, require_columns, select_column
from polars_cyclic._inference.tables import validate_level
from polars_cyclic._prediction.backtest.data import BacktestData, BacktestModel
from polars_cyclic._prediction.backtest.forecasts import FORECAST_COLUMNS, WindowForecaster
from polars_cyclic._prediction.backtest.scores import score_forecasts
from polars_cyclic._prediction.backtest.windows import (
    Origins,
    Span,
    build_window,
    select_default_period,
    select_origins,
)
from polars_cyclic._time.cycle import IntoCycle, to_cycle
from polars_cyclic._time.folding import find_cycle_edges
from polars_cyclic._time.periods import resolve_period
from polars_cyclic._time.resolved_cycle import ResolvedCycle, resolve_cycle

_DETAIL_COLUMNS = ("cycle", "period", "observed", *FORECAST_COLUMNS)
_ORIGIN_COLUMNS = ("forecast_origin", "step", "fallback")


@dataclass(frozen=True, eq=False, kw_only=True)
class BacktestOptions:
    """The arguments of `backtest` that do not depend on the model."""

    cycle: IntoCycle
    last: int
    origins: Origins | None
    horizon: Span | Sequence[Span] | None
    every: IntoCycle | None
    by: str | Sequence[str] | None
    score_by: str | Sequence[str] | None
    detail: bool
    level: float


def run_backtest(
    data: BacktestData, models: Mapping[str, BacktestModel], options: BacktestOptions
) -> pl.DataFrame:
    """Score each of `models`, and then the seasonal naive forecast."""
    validate_level(options.level)
    cycle = resolve_cycle(to_cycle(options.cycle), data.axis)
    every = select_default_period(cycle) if options.every is None else options.every
    period = resolve_period(every, data.axis, [cycle.cycle])
    horizons, has_horizon_column = _list_horizons(options.horizon)
    by = list(dict.fromkeys(normalize_names(options.by or [])))
    names = list(dict.fromkeys([*by, *normalize_names(options.score_by or [])]))
    groups = {f"polars_cyclic key {index}": select_column(n) for index, n in enumerate(names)}
    origins, tables = select_origins(cycle, *data.span, options.last, options.origins), []
    with track_progress("backtest"):
        for origin in track_items(origins.tolist(), len(origins), "origins"):
            window = build_window(origin, cycle, period, horizons, data.span[1])
            rows = data.select_rows(origin, window.edges[-1])
            require_columns(rows.schema, names)
            if rows.height:
                forecaster = WindowForecaster(
                    data=data,
                    window=window,
                    period=period,
                    groups=groups,
                    by=by,
                    rows=rows.with_columns(**groups),
                    outcomes=data.tabulate_totals(window.edges, groups),
                    level=options.level,
                )
                tables.append(_forecast_window(forecaster, models, cycle))
    if not tables:
        raise DataError("nothing was observed within the horizon of any origin")

    table, keys = pl.concat(tables), [*groups, "type_index", "forecast"]
    if has_horizon_column and not options.detail:
        labels = pl.Series(list(map(str, horizons)))
        table = table.explode("horizon").with_columns(
            horizon_index="horizon", horizon=pl.lit(labels).gather("horizon")
        )
        keys[-1:-1] = ["horizon_index", "horizon"]
    table = table.sort(*keys, "forecast_origin", "step", nulls_last=True)
    if options.detail:
        table = table.select(*keys, *_DETAIL_COLUMNS, *_ORIGIN_COLUMNS)
    else:
        table = score_forecasts(
            table, keys, level=options.level, has_count_response=data.has_count_response
        )
    if data.event_types is not None:
        table.insert_column(len(groups), build_type_series(data.event_types, table["type_index"]))
    table = table.drop("type_index", "horizon_index", strict=False).cast({"forecast": pl.String})
    output_names = (make_unique_name(name, table.columns) for name in names)
    return table.rename(dict(zip(groups, output_names, strict=True)))


def _list_horizons(horizon: Span | Sequence[Span] | None) -> tuple[list[Span], bool]:
    """Return the horizons, and whether they were given as a list."""
    if isinstance(horizon, str) or not isinstance(horizon, Sequence):
        return [] if horizon is None else [horizon], False
    if not horizon:
        raise ArgumentError("`horizon` must be a length of time, or a non-empty list of them")
    return list(dict.fromkeys(horizon)), True


def _forecast_window(
    forecaster: WindowForecaster, models: Mapping[str, BacktestModel], cycle: ResolvedCycle
) -> pl.DataFrame:
    edges, to_times = forecaster.window.edges, cycle.axis.to_times
    try:
        tables = {name: forecaster.forecast_with_model(model) for name, model in models.items()}
    except CyclicError as error:
        error.add_note(f"Raised by the backtest from the origin {to_times(edges[:1]).item()}.")
        raise
    tables["last_cycle"] = forecaster.forecast_last_cycle(cycle)
    renewals = find_cycle_edges(cycle, edges[0], edges[-1])
    cycle_indices = (renewals.searchsorted(edges[:-1] + np.diff(edges) / 2) - 1).clip(0)
    periods = {
        "bin": np.arange(len(edges) - 1),
        "step": np.arange(1, len(edges)),
        "forecast_origin": to_times(np.repeat(edges[0], len(edges) - 1)),
        "cycle": to_times(renewals[cycle_indices]),
        "period": to_times(forecaster.window.period_starts),
        "horizon": _list_containing_horizons(edges[:-1], forecaster.window.horizon_stops),
    }
    dtype = pl.Enum(list(tables))
    labelled = (table.with_columns(forecast=pl.lit(name, dtype)) for name, table in tables.items())
    return pl.concat(labelled).join(pl.DataFrame(periods), "bin")


def _list_containing_horizons(starts: Array, horizon_stops: Array) -> pl.Series:
    """Return, for each period, the indices of the horizons within which it starts."""
    return (
        pl.Series(starts[:, None] < horizon_stops).arr.to_list().list.eval(pl.element().arg_true())
    )
