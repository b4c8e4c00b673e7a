"""The forecasts from one origin: a refitted model's, and the seasonal naive one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import expand_counts, sort_unique
from polars_cyclic._errors import DataError
from polars_cyclic._frames import get_schema
from polars_cyclic._inference.overdispersion import compute_count_bounds
from polars_cyclic._inference.tables import to_float_series
from polars_cyclic._prediction.backtest.data import BacktestData, BacktestModel
from polars_cyclic._prediction.backtest.windows import BacktestWindow, find_last_cycle_periods
from polars_cyclic._time.resolved_cycle import ResolvedCycle

FORECAST_COLUMNS = ("estimate", "pred_low", "pred_high")


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowForecaster:
    """Each method returns `outcomes` with `FORECAST_COLUMNS` and `fallback`."""

    data: BacktestData
    window: BacktestWindow
    period: ResolvedCycle
    groups: Mapping[str, pl.Expr]
    """The columns that are scored apart, by working name. The first are those of `by`."""
    by: Sequence[str]
    rows: pl.DataFrame
    """The rows to predict for, with the columns of `groups`."""
    outcomes: pl.DataFrame
    level: float

    @property
    def keys(self) -> list[str]:
        return [*self.groups, "type_index", "bin"]

    def forecast_with_model(self, model: BacktestModel) -> pl.DataFrame:
        parts = pl.concat(self._iter_model_forecasts(model))
        # Bounds add where two fits share a total, which assumes that their errors are correlated.
        totals = parts.group_by(self.keys).agg(
            pl.col("estimate", "pred_low").sum(),
            pl.col("pred_high").fill_null(pl.col("estimate")).sum(),
            pl.col("fallback").any(),
        )
        table = self.outcomes.join(totals, self.keys, "left", nulls_equal=True)
        # A type that is absent from a fit had no events before the origin.
        return table.with_columns(
            pl.col(FORECAST_COLUMNS).fill_null(0.0), pl.col("fallback").fill_null(True)
        )

    def forecast_last_cycle(self, cycle: ResolvedCycle) -> pl.DataFrame:
        starts, stops = find_last_cycle_periods(cycle, self.window.edges)
        edges = sort_unique(np.concatenate([starts, stops, self.window.edges[:2]]))
        first_bins = edges.searchsorted(starts)
        periods, offsets = expand_counts(edges.searchsorted(stops) - first_bins)
        mapping = pl.DataFrame({"bin": first_bins[periods] + offsets, "period": periods})
        past = self.data.tabulate_totals(edges, self.groups).join(mapping, "bin")
        past, table = past.with_columns(bin="period"), self.outcomes
        rate = pl.col("observed").sum() / pl.col("exposure").sum()
        for name, keys in (("rate", self.keys), ("pooled_rate", ["type_index", "bin"])):
            table = table.join(
                past.group_by(keys).agg(rate.alias(name)), keys, "left", nulls_equal=True
            )
        table = table.with_columns(
            estimate=pl.coalesce("rate", "pooled_rate", 0.0) * pl.col("exposure")
        )
        estimate = table["estimate"].to_numpy()
        bounds = np.full((2, len(estimate)), np.nan)
        if self.data.has_count_response:  # the past count and the outcome each have Poisson noise
            bounds[:] = compute_count_bounds(estimate, estimate, self.level)
        return table.with_columns(
            pred_low=to_float_series(bounds[0]),
            pred_high=to_float_series(bounds[1]),
            fallback=pl.col("rate").is_null(),
        ).drop("rate", "pooled_rate")

    def _iter_model_forecasts(self, model: BacktestModel) -> Iterator[pl.DataFrame]:
        """Forecast each row by the first fit that can: its group's, a pooled or a reduced one."""
        origin, rows = self.window.edges[0], self.rows
        past = self.data.truncate(origin)
        categories = _find_categories(model, rows)
        levels = self.data.select_past_values(origin, categories) if categories else pl.DataFrame()
        model = model.drop_terms([c.name for c in levels if c.n_unique() == 1])
        if self.by:
            fits, remaining = model.fit_to(past, self.by), [rows.clear()]
            fitted_keys = {key if len(self.by) > 1 else (key,) for key in fits}
            by_keys = list(self.groups)[: len(self.by)]
            for key, group_rows in rows.partition_by(by_keys, as_dict=True).items():
                try:
                    if key in fitted_keys:
                        yield self._predict_rows(fits[key], model, group_rows, is_fallback=False)
                        continue
                except DataError:  # a new level or an unobserved phase; other faults recur below
                    pass
                remaining.append(group_rows)
            rows = pl.concat(remaining)
        is_new = rows.select(
            **{c.name: ~categories[c.name].is_in(c.implode()) for c in levels if c.n_unique() > 1}
        )
        new_terms = [column.name for column in is_new if column.any()]
        if new_terms:
            mask = is_new.select(pl.any_horizontal(pl.all())).to_series()
            reduced = model.drop_terms(new_terms)
            yield self._predict_rows(
                reduced.fit_to(past), model, rows.filter(mask), is_fallback=True
            )
            rows = rows.filter(~mask)
        if rows.height:
            yield self._predict_rows(model.fit_to(past), model, rows, is_fallback=bool(self.by))

    def _predict_rows(
        self, fit: Any, model: BacktestModel, rows: pl.DataFrame, *, is_fallback: bool
    ) -> pl.DataFrame:
        arguments = self.data.get_window_arguments(self.period.cycle) | dict(model.predict_options)
        table = fit.predict(rows, by=list(self.groups), level=self.level, **arguments)
        starts, types = self.window.period_starts, self.data.event_types
        midpoints = starts[:-1] + np.diff(starts) / 2
        type_index = pl.lit(0, pl.Int64)
        if types is not None:
            type_index = pl.col("type").replace_strict(
                types, range(len(types)), return_dtype=pl.Int64
            )
        forecasts: pl.DataFrame = table.select(
            *self.groups,
            *FORECAST_COLUMNS,
            type_index=type_index,
            bin=midpoints.searchsorted(table["period"].to_physical().to_numpy()),
            fallback=is_fallback,
        )
        return forecasts


def _find_categories(model: BacktestModel, rows: pl.DataFrame) -> dict[str, pl.Expr]:
    """Return the values, as text, of each category that the model reads from `rows`."""
    schema, categories = get_schema(rows), {}
    for term in model.design.terms:
        variable = term.variable
        if term.term_kind in ("number", "category") and set(variable.input_columns) <= set(schema):
            values = variable.build_expression(schema)
            if term.is_category(variable.get_dtype(schema, values)):
                categories[term.name] = values.cast(pl.String)
    return categories
