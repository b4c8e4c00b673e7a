"""Forecasts of batches of rows, by row or summed by group, and optionally by period."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.type_column import insert_type_column
from polars_cyclic._data.windows import TickShifts
from polars_cyclic._frames import group_rows
from polars_cyclic._inference.tables import to_float_series
from polars_cyclic._prediction.window_sums import (
    MEAN,
    SQUARES,
    RowWindows,
    TypeForecast,
    WindowSums,
    merge_windows,
    split_windows,
)
from polars_cyclic._time.axis import TimeAxis

_MAX_RISK = 1e100


@dataclass(frozen=True, kw_only=True, eq=False)
class RowBatch:
    rows: PredictionRows
    keys: pl.DataFrame
    """The columns to carry through or to group by, after a constant column `all`."""
    ids: pl.Series | None
    units: pl.Series | None
    """Rows that agree on this share one multiplier."""
    require_valid: Callable[[Array, str], None]


@dataclass(kw_only=True, eq=False)
class _GroupParts:
    """One event type's sums from each batch, until all batches are read."""

    labels: list[pl.DataFrame] = field(default_factory=list)
    sums: list[list[WindowSums]] = field(default_factory=list)
    unit_means: list[pl.DataFrame] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, eq=False)
class Aggregator:
    forecasts: Sequence[TypeForecast]
    types: Sequence[Any] | None
    axis: TimeAxis
    shifts: TickShifts
    period_edges: Array | None
    level: float
    as_moments: bool = False
    """Return the `MOMENT_COLUMNS` in place of the bounds."""
    is_cumulative: bool = True

    def tabulate_rows(self, batch: RowBatch) -> pl.DataFrame:
        """Return the batch's keys and `row` index with the results of each type and period."""
        tables = []
        for type_index, row_indices, rows in self._iter_windows(batch):
            forecast = self.forecasts[type_index]
            forecast.validate_windows(rows.windows)
            window_indices, periods, sums = self._sum_periods(forecast, rows, to_end=False)
            effects = (
                np.full(len(row_indices), np.nan)
                if rows.subject_effect is None
                else rows.subject_effect
            )
            table = self._build_table(type_index, periods, sums)
            tables.append(
                table.with_columns(
                    row=row_indices[window_indices],
                    subject_effect=to_float_series(effects[window_indices]),
                )
            )
        table = pl.concat(tables)
        if len(tables) > 1:
            table = table[table["row"].to_numpy().argsort(kind="stable")]
        return table.hstack(batch.keys[table["row"]].get_columns())

    def tabulate_groups(self, batches: Iterable[RowBatch]) -> pl.DataFrame:
        """Return the results of each distinct row of the keys, type and period."""
        parts, key_names = [_GroupParts() for _ in self.forecasts], []
        for batch in batches:
            groups, group_indices = group_rows(batch.keys)
            key_names = groups.columns
            for type_index, row_indices, rows in self._iter_windows(batch):
                if len(row_indices) or not parts[type_index].labels:
                    self._add_groups(
                        parts[type_index],
                        self.forecasts[type_index],
                        batch,
                        groups,
                        group_indices,
                        row_indices,
                        rows,
                    )
        tables = []
        for type_index, part in enumerate(parts):
            cells, cell_indices = group_rows(pl.concat(part.labels))
            sums = [
                WindowSums.concatenate(same).sum_by_group(cell_indices, cells.height)
                for same in zip(*part.sums, strict=True)
            ]
            if (
                part.unit_means
                and (means := pl.concat(part.unit_means))["unit"].n_unique() < means.height
            ):
                concentration = _compute_concentration(cells, means)
                for additive in (one.additive for one in sums):
                    additive[SQUARES] = np.maximum(
                        additive[SQUARES], concentration * additive[MEAN] ** 2
                    )
            periods = None if self.period_edges is None else cells["period"].to_numpy()
            tables.append(
                self._build_table(type_index, periods, sums).hstack(
                    cells.drop("period").get_columns()
                )
            )
        return pl.concat(tables).sort(key_names, maintain_order=True, nulls_last=True)

    def _add_groups(
        self,
        part: _GroupParts,
        forecast: TypeForecast,
        batch: RowBatch,
        groups: pl.DataFrame,
        group_indices: Array,
        row_indices: Array,
        rows: RowWindows,
    ) -> None:
        merged, merged_groups, merged_indices = merge_windows(rows, group_indices[row_indices])
        forecast.validate_windows(merged.windows)
        window_indices, periods, sums = self._sum_periods(
            forecast, merged, to_end=self.is_cumulative
        )
        if batch.units is not None:
            window_means = np.bincount(window_indices, sums[0].additive[MEAN], len(merged_groups))
            means = (
                divide_or_zero(window_means, merged.windows.risk)[merged_indices]
                * rows.windows.risk
            )
            units = batch.keys.with_columns(unit=batch.units)[row_indices]
            part.unit_means.append(units.with_columns(mean=means))
        width = 1 if self.period_edges is None else len(self.period_edges) - 1
        cells = merged_groups[window_indices] * width + (0 if periods is None else periods)
        cells, cell_indices = np.unique(cells, return_inverse=True)
        part.labels.append(groups[cells // width].with_columns(period=cells % width))
        part.sums.append([one.sum_by_group(cell_indices, len(cells)) for one in sums])

    def _iter_windows(self, batch: RowBatch) -> Iterator[tuple[int, Array, RowWindows]]:
        """Yield each event type's index, the rows that are for it, and their windows."""
        for type_index, forecast in enumerate(self.forecasts):
            row_types = batch.rows.event_type_index
            is_selected = (
                np.ones(len(batch.rows.start), bool)
                if row_types is None
                else row_types == type_index
            )
            row_indices, ids = np.flatnonzero(is_selected), batch.ids
            rows = batch.rows if row_types is None else batch.rows.select_rows(row_indices)
            with np.errstate(over="ignore"):
                windows = forecast.build_windows(
                    rows,
                    ids if ids is None or row_types is None else ids.gather(row_indices),
                    self.shifts,
                )
            is_valid = ~is_selected
            is_valid[row_indices] = windows.windows.risk < _MAX_RISK
            batch.require_valid(is_valid, "covariates or offset too large to predict at")
            yield type_index, row_indices, windows

    def _sum_periods(
        self, forecast: TypeForecast, rows: RowWindows, *, to_end: bool
    ) -> tuple[Array, Array | None, list[WindowSums]]:
        """Return each part's window and period, its sums, and the sums up to its end."""
        if self.period_edges is None:
            return (
                np.arange(len(rows.windows.start)),
                None,
                [forecast.sum_windows(rows.windows, rows.square_weights)],
            )
        window_indices, periods, parts = split_windows(
            rows.windows, self.period_edges, to_end=to_end
        )
        windows = [parts]
        if self.is_cumulative:
            windows.append(parts.extend_to_start(rows.windows.select_rows(window_indices)))
        square_weights = rows.square_weights[:, window_indices]
        return (
            window_indices,
            periods,
            [forecast.sum_windows(one, square_weights) for one in windows],
        )

    def _build_table(
        self, type_index: int, periods: Array | None, sums: list[WindowSums]
    ) -> pl.DataFrame:
        forecast, columns = self.forecasts[type_index], {}
        compute = forecast.compute_moments if self.as_moments else forecast.compute_bounds
        if periods is not None and self.period_edges is not None:
            columns["period"] = self.axis.to_times(self.period_edges[periods])
        for prefix, one in zip(("", "cumulative_"), sums, strict=False):
            columns |= {prefix + name: values for name, values in compute(one, self.level).items()}
        return insert_type_column(pl.DataFrame(columns), self.types, type_index)


def _compute_concentration(cells: pl.DataFrame, unit_means: pl.DataFrame) -> Array:
    """Return, for the group of each cell, the sum of its units' squared shares of the mean."""
    keys, mean = [name for name in cells.columns if name != "period"], pl.col("mean")
    # Each row without a unit is a subject of its own.
    anonymous_row = pl.when(pl.col("unit").is_null()).then(pl.int_range(pl.len())).alias("row")
    by_unit = unit_means.lazy().group_by(*keys, "unit", anonymous_row).agg(mean.sum())
    shares = by_unit.group_by(keys).agg(share=((mean**2).sum() / mean.sum() ** 2).fill_nan(0))
    joined = cells.lazy().join(shares, keys, "left", nulls_equal=True, maintain_order="left")
    return joined.collect(engine="in-memory")["share"].fill_null(0).to_numpy()
