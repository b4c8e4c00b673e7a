"""Read a history so that the rate model gives each stratum its own risk sets and baseline.

Up to `MAX_BASELINES` pairs of event type and stratum become event types of their own. More are
stacked on one axis, which serves the coefficients but has no baseline.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, search_sorted, sort_unique, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.event_plan import EventReadPlan, plan_event_tables
from polars_cyclic._data.event_summary import merge_summaries, summarize_block
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset, DataSource, EventReader
from polars_cyclic._data.strata import EVENT_NUMBER_COLUMN, Stratification, encode_strata
from polars_cyclic._data.stratified_spells import (
    EVENT_NUMBER_BASE,
    ElapsedTime,
    StackedAxis,
    assign_strata,
    separate_strata,
)
from polars_cyclic._design.design import Design
from polars_cyclic._design.term import Term
from polars_cyclic._execution.blocks import Blocks, PartitionPlan
from polars_cyclic._frames import get_schema, make_unique_name
from polars_cyclic._models.rate.risk_grid import merge_grid_points
from polars_cyclic._time.axis import TimeAxis

MAX_BASELINES = 100
_MILLISECONDS_PER_DAY = 86_400_000


@dataclass(frozen=True, eq=False, kw_only=True)
class StrataLayout:
    """The pairs of event type and stratum that have exposure, in that order."""

    types: tuple[Any, ...] | None
    type_indices: Array
    labels: pl.DataFrame
    """Each pair's values of the strata."""
    totals: Array
    """Each pair's `RateModel.type_totals`, and then its number of subjects."""
    stacked_axis: StackedAxis | None


@dataclass(frozen=True, eq=False, kw_only=True)
class StratifiedReader(EventReader):
    stratification: Stratification
    levels: pl.DataFrame | None
    layout: StrataLayout | None = None
    """Set in the source of a dataset."""

    def plan_tables(self, model_columns: ModelColumns) -> tuple[EventReadPlan, PartitionPlan]:
        """Read each row's level as a first covariate, which is validated like the others."""
        spec = self.history_spec
        if self.levels is None:
            return plan_event_tables(spec, model_columns)
        schema, table = get_schema(spec.exposure_rows), spec.event_schema.exposure_table_name
        name = make_unique_name(f"strata={', '.join(self.levels.columns)}", schema.names())
        level = encode_strata(self.stratification.build_values(schema, table), self.levels)
        rows = spec.exposure_rows.with_columns(level.alias(name))
        is_log = spec.event_schema.input_format == "events"
        spec = replace(spec, exposure=rows) if is_log else replace(spec, events=rows)
        design = Design(terms=(Term.from_covariate(name, shared=True), *model_columns.design.terms))
        return plan_event_tables(spec, replace(model_columns, design=design))

    def read_blocks(
        self, tables: Blocks[tuple[pl.DataFrame, ...]], read_plan: EventReadPlan
    ) -> Dataset:
        dataset, columns = super().read_blocks(tables, read_plan), read_plan.model_columns
        if not dataset.summary.event_counts.sum():
            return dataset
        if self.levels is not None:
            columns = replace(columns, design=Design(terms=columns.design.terms[1:]))
        axis, elapsed = self._plan_time_scale(dataset)
        coded = dataset.blocks.transform(_assign_block_strata, self.stratification, elapsed)
        codes, totals = zip(
            *map(_merge_totals, zip(*coded.map(_sum_by_code), strict=True)), strict=True
        )
        type_indices = np.arange(len(codes)).repeat([len(type_codes) for type_codes in codes])
        types, stacked_axis = read_plan.types, None
        labels = self._build_labels(np.concatenate(codes))
        if len(type_indices) > max(MAX_BASELINES, len(codes)):
            (times,) = merge_grid_points(coded.map(_find_times), coded.spill)
            stacked_axis = StackedAxis(times=times)
        else:
            types = _format_labels(types, type_indices, labels)
        blocks = coded.transform(_arrange_block, codes, stacked_axis)
        layout = StrataLayout(
            types=read_plan.types,
            type_indices=type_indices,
            labels=labels,
            totals=np.concatenate(totals, axis=1).T,
            stacked_axis=stacked_axis,
        )
        read_plan = replace(read_plan, model_columns=columns, types=types, axis=axis)
        summary = merge_summaries(
            [summary for _, summary in blocks.map(summarize_block, read_plan)]
        )
        reader = replace(self, layout=layout)
        source = replace(dataset.source, reader=reader, model_columns=columns, types=types)
        return Dataset(read_plan=read_plan, blocks=blocks, summary=summary, source=source)

    def _plan_time_scale(self, dataset: Dataset) -> tuple[TimeAxis, ElapsedTime]:
        axis, summary, digits = dataset.read_plan.axis, dataset.summary, None
        if axis.time_kind == "number" and not dataset.read_plan.shifts.event:
            digits = ElapsedTime.get_digits(max(abs(summary.first_tick), abs(summary.last_tick)))
        is_date = axis.time_kind == "date"
        elapsed = ElapsedTime(
            entry_shift=int(axis.time_kind == "datetime"),
            factor=_MILLISECONDS_PER_DAY if is_date else 1,
            digits=digits,
        )
        if axis.is_calendar and self.stratification.time_scale != "calendar":
            axis = TimeAxis(time_kind="duration", unit="ms" if is_date else axis.unit)
        return axis, elapsed

    def _build_labels(self, codes: Array) -> pl.DataFrame:
        level, earlier_events = np.divmod(codes, EVENT_NUMBER_BASE)
        columns = {} if self.levels is None else self.levels[level].to_dict()
        if self.stratification.event_number is not None:
            columns[EVENT_NUMBER_COLUMN] = pl.Series(earlier_events + 1)
        return pl.DataFrame(columns)


def get_strata_layout(source: DataSource[Any, Any]) -> StrataLayout | None:
    return source.reader.layout if isinstance(source.reader, StratifiedReader) else None


def get_baseline_types(dataset: Dataset) -> tuple[tuple[Any, ...] | None, Array]:
    """Return the history's event types, and the event type index of each baseline."""
    indices = np.arange(len(dataset.summary.event_counts))
    if (strata := get_strata_layout(dataset.source)) is None:
        return dataset.read_plan.types, indices
    return strata.types, indices if strata.stacked_axis else strata.type_indices


type _CodedBlock = tuple[EventBlock, list[Array]]


def _assign_block_strata(
    block: EventBlock, stratification: Stratification, elapsed: ElapsedTime
) -> _CodedBlock:
    pairs = [assign_strata(data, stratification, elapsed) for data in block.event_types]
    event_types = tuple(data for data, _ in pairs)
    return replace(block, event_types=event_types, has_typed_rows=True), [c for _, c in pairs]


def _sum_by_code(coded: _CodedBlock) -> list[tuple[Array, Array]]:
    """Return each event type's distinct codes, and their `StrataLayout.totals`."""
    block, results = coded[0], []
    for data, codes in zip(block.event_types, coded[1], strict=True):
        distinct = sort_unique(codes)
        stratum, size = search_sorted(distinct, codes, "left"), len(distinct)
        counts = data.compute_weighted_counts()
        event_stratum = stratum[data.event_spell]
        totals = [
            sum_by_index(event_stratum, counts, size),
            sum_by_index(stratum, data.weight * (data.stop - data.start), size),
            sum_by_index(event_stratum, counts * data.event_time, size),
            np.bincount(sort_unique(data.subject * size + stratum) % max(size, 1), minlength=size),
        ]
        results.append((distinct, np.array(totals)))
    return results


def _merge_totals(parts: tuple[tuple[Array, Array], ...]) -> tuple[Array, Array]:
    codes, totals = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
    distinct = sort_unique(codes)
    return distinct, sum_by_index(search_sorted(distinct, codes, "left"), totals, len(distinct))


def _find_times(coded: _CodedBlock) -> list[Array]:
    times = [t for data in coded[0].event_types for t in (data.start, data.stop, data.event_time)]
    return [sort_unique(np.concatenate(times))]


def _arrange_block(
    coded: _CodedBlock, all_codes: tuple[Array, ...], stacked_axis: StackedAxis | None
) -> EventBlock:
    block, event_types = coded[0], []
    for data, codes, distinct in zip(block.event_types, coded[1], all_codes, strict=True):
        stratum = search_sorted(distinct, codes, "left")
        if stacked_axis is not None:
            event_types.append(stacked_axis.stack_strata(data, stratum))
        elif len(distinct):
            event_types += separate_strata(data, stratum, len(distinct))
    return replace(block, event_types=tuple(event_types))


def _format_labels(
    types: tuple[Any, ...] | None, type_indices: Array, labels: pl.DataFrame
) -> tuple[str, ...]:
    """Return a distinct text for each pair, which charts show."""
    rows = labels.to_dicts() or [{}] * len(type_indices)
    texts = []
    for type_index, row in zip(type_indices, rows, strict=True):
        items = [] if types is None else [("type", types[type_index])]
        pairs = [
            f"{name}={value!r}" if isinstance(value, str) else f"{name}={value}"
            for name, value in (*items, *row.items())
        ]
        texts.append(", ".join(pairs) or "all")
    return tuple(texts)
