"""An open event history as the data of a backtest."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, search_sorted, sum_by_index
from polars_cyclic._data.binned_totals import integrate_between
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset, open_history, require_events
from polars_cyclic._errors import DataError
from polars_cyclic._frames import get_schema, group_rows
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle

_START, _STOP = "polars_cyclic start", "polars_cyclic stop"


@dataclass(frozen=True, eq=False, kw_only=True)
class EventBacktestData:
    spec: EventHistorySpec
    dataset: Dataset
    column_names: tuple[str, ...]
    has_count_response: bool = True

    @property
    def axis(self) -> TimeAxis:
        return self.dataset.read_plan.axis

    @property
    def span(self) -> tuple[Any, Any]:
        return self.dataset.summary.first_tick, self.dataset.summary.last_tick

    @property
    def event_types(self) -> tuple[Any, ...] | None:
        return self.dataset.read_plan.types

    def tabulate_totals(self, edges: Array, groups: Mapping[str, pl.Expr]) -> pl.DataFrame:
        tables = self.dataset.blocks.map(_tabulate_block, self.column_names, edges, groups)
        return pl.concat(tables).group_by(*groups, "type_index", "bin").sum()

    def select_rows(self, start: Any, stop: Any) -> pl.DataFrame:
        arguments = self.dataset.read_plan, self.column_names, start, stop
        return pl.concat(self.dataset.blocks.map(_select_block_rows, *arguments))

    def select_past_values(self, origin: Any, columns: Mapping[str, pl.Expr]) -> pl.DataFrame:
        tables = self.dataset.blocks.map(_select_past_values, self.column_names, origin, columns)
        return pl.concat(tables).unique()

    def truncate(self, origin: Any) -> EventHistorySpec:
        return replace(self.spec, cutoff=origin)

    def get_window_arguments(self, every: Cycle) -> dict[str, Any]:
        closed = "right" if self.axis.is_calendar else None
        # The rows are the exposure that occurred, which already ends at any terminal event.
        return {
            "start": _START,
            "stop": _STOP,
            "closed": closed,
            "every": every,
            "assume_survival": True,
        }


@contextmanager
def open_event_backtest_data(spec: EventHistorySpec) -> Iterator[EventBacktestData]:
    if spec.event_schema.input_format == "counts":
        raise DataError(
            "backtest needs event times, and these are counts",
            "backtest the rows as a regression, with frame.cyclic.backtest(...)",
        )
    names = tuple(get_schema(spec.exposure_rows))
    with open_history(spec, ModelColumns(passthrough_columns=names), "backtest") as dataset:
        require_events(dataset.summary)
        yield EventBacktestData(spec=spec, dataset=dataset, column_names=names)


def _get_user_rows(
    block: EventBlock, spells: EventTypeData, names: tuple[str, ...], mask: Array | slice
) -> pl.DataFrame:
    assert block.passthrough is not None
    assert spells.row is not None
    columns = {name: f"passthrough{index}" for index, name in enumerate(names)}
    return block.passthrough[spells.row[mask]].select(**columns)


def _tabulate_block(
    block: EventBlock, names: tuple[str, ...], edges: Array, groups: Mapping[str, pl.Expr]
) -> pl.DataFrame:
    bin_count, tables = len(edges) - 1, []
    elapsed = (edges - edges[0]).astype(float)
    for type_index, spells in enumerate(block.event_types):
        rows = _get_user_rows(block, spells, names, slice(None))
        labels, group = group_rows(rows.select(all=pl.repeat(0, pl.len()), **groups))
        # Each group's bins follow the previous group's on one axis, in units of bins.
        first_cell, cell_count = group.astype(np.intp) * bin_count, labels.height * bin_count
        start, stop = (
            first_cell + np.interp(ticks - edges[0], elapsed, np.arange(bin_count + 1))
            for ticks in (spells.start, spells.stop)
        )
        cell_edges, is_inside = np.arange(cell_count + 1.0), (stop > start) * 1.0
        fraction = integrate_between(
            cell_edges, (start, stop), is_inside, (start, stop, cell_edges)
        )
        bins = search_sorted(edges, spells.event_time, "left") - 1
        is_counted = (bins >= 0) & (bins < bin_count)
        event_cells = (first_cell[spells.event_spell] + bins)[is_counted]
        observed = sum_by_index(event_cells, spells.event_count[is_counted], cell_count)
        cells = np.flatnonzero(fraction > 0)
        table = labels[cells // bin_count].with_columns(
            type_index=np.full(len(cells), type_index),
            bin=cells % bin_count,
            observed=observed[cells],
            exposure=fraction[cells] * np.diff(elapsed)[cells % bin_count],
        )
        tables.append(table.drop("all"))
    return pl.concat(tables)


def _select_block_rows(
    block: EventBlock, read_plan: EventReadPlan, names: tuple[str, ...], start: Any, stop: Any
) -> pl.DataFrame:
    """Return the exposure rows that overlap (start, stop], with that overlap as their window."""
    axis, has_type_column, tables = read_plan.axis, read_plan.event_schema.type in names, []
    for spells in block.event_types if has_type_column else block.event_types[:1]:
        mask = (spells.stop > start) & (spells.start < stop)
        window = {
            name: axis.to_times(ticks[mask].clip(start, stop) - axis.is_calendar)
            for name, ticks in ((_START, spells.start), (_STOP, spells.stop))
        }
        tables.append(_get_user_rows(block, spells, names, mask).with_columns(**window))
    return pl.concat(tables)


def _select_past_values(
    block: EventBlock, names: tuple[str, ...], origin: Any, columns: Mapping[str, pl.Expr]
) -> pl.DataFrame:
    return pl.concat(
        _get_user_rows(block, spells, names, spells.start < origin).select(**columns).unique()
        for spells in block.event_types
    )
