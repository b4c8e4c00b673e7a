"""`EventHistory.risk_sets`: the fit's validated spells and time scales, under a Polars plan.

The plan shares no sums with the solver, so tests compare the two.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.cycle_scales import build_cycle_scales
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.event_plan import EventReadPlan, plan_event_tables
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import open_history
from polars_cyclic._data.time_columns import read_time_columns
from polars_cyclic._data.time_scale import ScaledTimes, TimeScale
from polars_cyclic._data.type_column import get_type_schema, insert_type_column
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._design.design import Design
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import create_lazy_source, get_schema
from polars_cyclic._models.rate.risk_set_plan import plan_risk_sums
from polars_cyclic._time.cycle import Cycle, IntoCycle, to_cycle
from polars_cyclic._time.resolved_cycle import resolve_cycle

type IntoBeta = float | Sequence[float] | Mapping[str, float] | Array | None


def build_risk_set_table(
    history_spec: EventHistorySpec, columns: ModelColumns, beta: IntoBeta, cycle: IntoCycle | None
) -> pl.LazyFrame:
    if history_spec.event_schema.input_format == "counts":
        raise DataError("risk sets need event times, and these are counts")
    axis = read_time_columns(history_spec).axis
    parsed_cycle = None if cycle is None else resolve_cycle(to_cycle(cycle), axis).cycle
    columns = replace(columns, design=_fit_design(history_spec, columns))
    betas = _parse_beta(beta, columns.design.column_names)
    labels = get_type_schema(history_spec)
    labels |= {"time": axis.dtype} if cycle is None else {"gap": axis.gap_dtype}
    is_float = axis.time_kind == "number" and cycle is None
    numbers = ["weighted_events", "weight", "offset", *(f"z{i}" for i in range(betas.shape[1]))]
    schema = pl.Schema(
        labels
        | {"type_index": pl.UInt16(), "at": pl.Float64() if is_float else pl.Int64()}
        | dict.fromkeys(["events", "copies"], pl.Int64())
        | dict.fromkeys(numbers, pl.Float64())
    )
    frames = history_spec.events, history_spec.exposure_rows
    changes = create_lazy_source(
        partial(_iter_changes, history_spec, columns, parsed_cycle, len(betas), schema),
        schema,
        next((frame for frame in frames if isinstance(frame, pl.LazyFrame)), None),
    )
    counts = ["events", *["weighted_events"] * (columns.weights is not None), "at_risk"]
    sums = plan_risk_sums(changes.lazy(), betas, list(labels))
    return sums.select(*labels, *counts, "s0", "s1", "s2")


def _fit_design(history_spec: EventHistorySpec, columns: ModelColumns) -> Design:
    """Return the design with its columns. Only levels and default knots need the rows."""
    rows, table = history_spec.exposure_rows, history_spec.event_schema.exposure_table_name
    schema = get_schema(rows)
    if {name for term in columns.design.terms for name in term.variable.input_columns} <= {*schema}:
        design, _ = columns.design.bind_frame(rows, schema, table)
        if not any(
            t.basis.needs_data if t.basis else t.term_kind == "category" for t in design.terms
        ):
            return design
    return plan_event_tables(history_spec, columns)[0].model_columns.design


def _parse_beta(beta: Any, names: list[str]) -> Array:
    """Return one row of coefficients, or several."""
    if isinstance(beta, Mapping) and set(beta) == set(names):
        beta = [beta[name] for name in names]
    try:
        values = np.zeros(len(names)) if beta is None else np.array(beta, float).ravel()
        betas = values.reshape(max(len(values) // max(len(names), 1), 1), len(names))
    except (TypeError, ValueError) as error:
        raise _build_beta_error(names) from error
    if not np.isfinite(betas).all():
        raise _build_beta_error(names)
    return betas


def _build_beta_error(names: list[str]) -> ArgumentError:
    return ArgumentError(f"`beta` needs a number for each of {names}, or such a set for each type")


def _iter_changes(
    history_spec: EventHistorySpec,
    columns: ModelColumns,
    cycle: Cycle | None,
    beta_count: int,
    schema: pl.Schema,
) -> Iterator[pl.DataFrame]:
    with open_history(history_spec, columns, "risk_sets") as dataset:
        type_count = len(dataset.summary.event_counts)
        if beta_count not in (1, type_count):
            raise _build_beta_error(columns.design.column_names)
        if dataset.summary.spell_count:
            time_scales = build_cycle_scales(dataset, [cycle] * type_count)
            yield from dataset.blocks.map(_tabulate_changes, dataset.read_plan, time_scales, schema)


def _tabulate_changes(
    block: EventBlock, read_plan: EventReadPlan, time_scales: list[TimeScale], schema: pl.Schema
) -> pl.DataFrame:
    """Return the input of `plan_risk_sums`."""
    tables = [pl.DataFrame(schema=schema)]
    for index, (data, time_scale) in enumerate(zip(block.event_types, time_scales, strict=True)):
        times = time_scale.transform_times(data)
        events = pl.DataFrame(
            {
                "at": times.event,
                "events": data.event_count.astype(np.int64),
                "weighted_events": data.compute_weighted_counts(),
            }
        ).with_columns(_build_labels(times.event, read_plan, time_scale))
        spells = _tabulate_spells(data, times, time_scale)
        for table in (insert_type_column(events, read_plan.types, index), *spells):
            tables.append(table.with_columns(type_index=pl.lit(index, pl.UInt16)))
    return pl.concat(tables, how="diagonal")


def _tabulate_spells(
    data: EventTypeData, times: ScaledTimes, time_scale: TimeScale
) -> Iterator[pl.DataFrame]:
    """Yield the entries, the exits, and the whole pieces of cycles between them."""
    columns = {f"z{i}": z for i, z in enumerate(data.z)}
    spells = pl.DataFrame({"weight": data.weight, "offset": data.offset} | columns)
    yield spells.with_columns(at=times.start, copies=pl.lit(1, pl.Int64))
    yield spells.with_columns(at=times.stop, copies=pl.lit(-1, pl.Int64))
    if (folding := time_scale.folding) is not None and times.pieces is not None:
        for gap, counts in zip(folding.anchor_gaps, folding.cumulative_cycle_counts.T, strict=True):
            copies = (counts[times.pieces[0]] - counts[times.pieces[1]]).astype(np.int64)
            yield spells.with_columns(at=pl.lit(gap, pl.Int64), copies=copies).filter(copies != 0)


def _build_labels(at: Array, read_plan: EventReadPlan, time_scale: TimeScale) -> pl.Series:
    """Return the `time` or the `gap` of events at these positions."""
    axis = read_plan.axis
    ticks = shift_ticks(at, -1 if axis.is_calendar else -read_plan.shifts.event)
    if time_scale.folding is None:
        return axis.to_times(ticks).alias("time")
    if axis.time_kind == "number":
        ticks = (at - time_scale.shifts.event) / time_scale.folding.resolved_cycle.steps_per_tick
    return axis.to_gaps(ticks).alias("gap")
