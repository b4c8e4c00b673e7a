"""A history as counting-process (start, stop] rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, argsort_by_group, mark_run_starts, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import open_history
from polars_cyclic._data.time_columns import read_time_columns
from polars_cyclic._data.type_column import get_type_schema, insert_type_column
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._frames import (
    create_lazy_source,
    get_schema,
    make_unique_name,
    normalize_names,
    select_column,
)


def build_intervals(history_spec: EventHistorySpec) -> pl.LazyFrame:
    event_schema, schema, dtype = (
        history_spec.event_schema,
        get_schema(history_spec.exposure_rows),
        read_time_columns(history_spec).axis.dtype,
    )
    role_names = [event_schema.id, event_schema.type, event_schema.start, event_schema.stop]
    if (
        event_schema.input_format != "events"
        and history_spec.count is not None
        and history_spec.count.text is None
    ):
        role_names.append(history_spec.count.name)
    terminal = history_spec.terminal
    terminal_name = "terminal" if terminal is None or terminal.text else terminal.name
    role_names += [terminal_name] * (terminal is not None and terminal.text is None)
    passthrough_names = [
        name
        for name in schema
        if name not in role_names
        and (history_spec.exposure is not None or event_schema.input_format != "events")
    ]
    result = {**get_type_schema(history_spec), "start": dtype, "stop": dtype, "event": pl.Int64()}
    keys = {}
    if terminal is not None:
        keys["terminal"] = make_unique_name(terminal_name, result)
        result[keys["terminal"]] = pl.Boolean()
    if event_schema.id is not None:
        keys["id"] = make_unique_name(event_schema.id, result)
        result = {keys["id"]: schema[event_schema.id], **result}
    for index, name in enumerate(passthrough_names):
        keys[f"passthrough{index}"] = (
            make_unique_name(name, [*result, *schema]) if name in result else name
        )
        result[keys[f"passthrough{index}"]] = schema[name]
    model_columns = ModelColumns(
        passthrough_columns=(*passthrough_names, *normalize_names(event_schema.id))
    )
    if event_schema.id is not None:
        keys[f"passthrough{len(passthrough_names)}"] = keys.pop("id")

    def produce_batches() -> Iterator[pl.DataFrame]:
        with open_history(
            replace(history_spec, allows_empty_ends=True), model_columns, "to_intervals"
        ) as dataset:
            for table in dataset.blocks.map(_split_block_at_events, dataset.read_plan):
                yield table.drop("id").rename(keys).select(map(select_column, result))

    lazy: pl.LazyFrame = create_lazy_source(
        produce_batches, pl.Schema(result), history_spec.events.lazy()
    )
    return lazy


def _split_block_at_events(block: EventBlock, read_plan: EventReadPlan) -> pl.DataFrame:
    assert block.passthrough is not None
    axis, tables = read_plan.axis, []
    for event_type_index, type_data in enumerate(block.event_types):
        spell, start, stop, count = split_spells(type_data)
        # The dates or datetimes of a (start, stop] row are the ticks that end at these edges.
        ends = {
            name: axis.to_times(shift_ticks(ticks, -axis.is_calendar))
            for name, ticks in (("start", start), ("stop", stop))
        }
        rows = block.passthrough[np.asarray(type_data.row).take(spell)].with_columns(
            **ends, event=count.astype(np.int64), subject=type_data.subject.take(spell)
        )
        if type_data.is_terminal is not None:
            ends_spell = stop == type_data.stop.take(spell)
            rows = rows.with_columns(terminal=type_data.is_terminal.take(spell) & ends_spell)
        tables.append(insert_type_column(rows, read_plan.types, event_type_index))
    return pl.concat(tables).sort("subject", maintain_order=True).drop("subject")


def split_spells(type_data: EventTypeData) -> tuple[Array, Array, Array, Array]:
    """Split spells at event times, and return the spell, start, stop and count of each row."""
    size = len(type_data.start)
    spell, stop = (
        np.append(np.arange(size), type_data.event_spell),
        np.append(type_data.stop, type_data.event_time),
    )
    count = np.append(np.zeros(size), type_data.event_count)
    if (order := argsort_by_group(spell, stop)) is not None:
        spell, stop, count = spell.take(order), stop.take(order), count.take(order)
    is_new_row = mark_run_starts(spell, stop)
    count, spell, stop = (
        sum_by_index(is_new_row.cumsum() - 1, count, 0),
        spell[is_new_row],
        stop[is_new_row],
    )
    return (
        spell,
        np.where(mark_run_starts(spell), type_data.start.take(spell), np.roll(stop, 1)),
        stop,
        count,
    )
