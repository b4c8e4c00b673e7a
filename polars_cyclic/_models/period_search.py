"""`find_period`: the evidence that a log has each of several cycles."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._data.binned_totals import tabulate_types
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import open_history, require_events
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._data.type_column import insert_type_column
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._inference.harmonic_test import run_harmonic_test
from polars_cyclic._inference.tables import TEST_SCHEMA
from polars_cyclic._time.cycle import IntoCycle, to_cycle
from polars_cyclic._time.folding import FoldTable, build_fold_table
from polars_cyclic._time.resolved_cycle import resolve_cycle

_MIN_PARTS, _MAX_PARTS = 36, 168
"""The cells in a cycle, between which there are `_TARGET_CELLS` in all."""
_TARGET_CELLS, _MAX_CELLS = 1 << 15, 1 << 17
_RESULT_SCHEMA = {"cycle": pl.String, "harmonics": pl.Int64, "evidence": pl.Float64} | TEST_SCHEMA


def find_period(spec: EventHistorySpec, candidates: Iterable[IntoCycle]) -> pl.DataFrame:
    cycles = (
        []
        if isinstance(candidates, str) or not isinstance(candidates, Iterable)
        else list(map(to_cycle, candidates))
    )
    if not cycles:
        raise ArgumentError("`candidates` must be a list of cycles", 'such as ["1d", "1w", "1y"]')
    if spec.event_schema.input_format == "counts":
        raise DataError("find_period needs event times, and these are counts")
    with open_history(spec, ModelColumns(), "find_period") as dataset:
        read_plan, summary = dataset.read_plan, dataset.summary
        require_events(summary)
        rows: list[list[tuple[object, ...]]] = [[] for _ in summary.event_counts]
        for cycle in cycles:
            folding = build_fold_table(
                resolve_cycle(cycle, read_plan.axis), summary.first_tick, summary.last_tick
            )
            edges = sort_unique(folding.split_cycles_evenly(_choose_part_count(folding)))
            time_scale = TimeScale(
                folding=folding, shifts=read_plan.shifts.get_folding_shifts(read_plan.axis)
            )
            name = str(cycle.period) if cycle.period and cycle.origin is None else repr(cycle)
            for type_rows, (observed, exposure) in zip(
                rows, dataset.blocks.sum(tabulate_types, time_scale, edges), strict=True
            ):
                type_rows.append((name, *_test_harmonics(folding, edges, observed, exposure)))
    tables = (
        pl.DataFrame(type_rows, _RESULT_SCHEMA, orient="row").sort(
            "evidence", descending=True, nulls_last=True, maintain_order=True
        )
        for type_rows in rows
    )
    return pl.concat(
        insert_type_column(table, read_plan.types, event_type_index)
        for event_type_index, table in enumerate(tables)
    )


def _choose_part_count(folding: FoldTable) -> int:
    cycle, cycle_count = folding.resolved_cycle, len(folding.renewals)
    days = cycle.length / cycle.axis.ticks_per_day
    # Cells of whole days keep a daily pattern from passing as a harmonic of a longer cycle.
    if cycle.axis.time_kind == "datetime" and days in range(2, _MAX_PARTS + 1):
        return int(days)
    # Other cells would alias totals that are dated once a week or month.
    if cycle.axis.time_kind == "date" and days * cycle_count <= _MAX_CELLS:
        return int(np.diff(folding.cycle_edges).max())
    count = min(max(_TARGET_CELLS // cycle_count, _MIN_PARTS), _MAX_PARTS)
    return max(min(count, _MAX_CELLS // cycle_count), 4)


def _test_harmonics(
    folding: FoldTable, edges: Array, observed: Array, exposure: Array
) -> Sequence[object]:
    """Return the result's columns after `cycle`."""
    cells = np.flatnonzero(exposure > 0)
    stops, widths = edges[1:][cells], np.diff(edges)[cells]
    piece, gap = folding.locate_positions(stops)
    cycles = (gap - widths / 2) / np.diff(folding.renewals)[folding.cycle_indices[piece]]
    cycle_count = widths.sum() / np.diff(folding.renewals).mean()
    result = run_harmonic_test(
        observed[cells], exposure[cells], stops.astype(float), cycles % 1, cycle_count
    )
    if result is None:
        return None, None, "score", None, None, None, None, "model"
    return result.harmonics, result.evidence, *result.test.to_row()
