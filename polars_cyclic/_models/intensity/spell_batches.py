"""Blocks of spells in the form that the likelihood reads: sufficient statistics and rules."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from polars_cyclic._arrays import Array, iter_chunks, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.source import Dataset
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._execution.config import get_config
from polars_cyclic._models.cluster_keys import regroup_spells
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.parametric_baseline import AgeIntervals
from polars_cyclic._models.intensity.spec import IntegrationRule, IntensitySpec

# The events times columns that are evaluated at once.
_EVENT_CELLS = 500_000
# The fraction of the memory budget that a block's quadrature rules may use between passes.
_RULE_CACHE_FRACTION = 0.2


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedEventStatistics:
    """The sufficient statistics of a batch's events, for each of B weightings of its spells."""

    weight: Array
    counts: Array
    """(B, spells)."""
    sums: Array
    """(B, k): the events' sums of the time-varying columns."""
    days: Array | None
    """(B, ages): the events on each day of age. On dates they replace the sum of u."""


@dataclass(frozen=True, eq=False, kw_only=True)
class EventStatistics:
    """The fields of `WeightedEventStatistics`, by spell and without weights."""

    counts: Array
    sums: Array
    days: sparse.csr_array | None

    def select_rows(self, rows: Array) -> EventStatistics:
        days = None if self.days is None else self.days[rows]
        counts, sums = self.counts.take(rows), self.sums.take(rows, axis=1)
        return EventStatistics(counts=counts, sums=sums, days=days)

    def apply_weights(self, weight: Array) -> WeightedEventStatistics:
        days = None if self.days is None else weight @ self.days
        return WeightedEventStatistics(
            weight=weight, counts=weight * self.counts, sums=weight @ self.sums.T, days=days
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SpellBatch:
    """Spells of one event type that share their curves."""

    event_type_index: int
    spell_indices: Array
    parameter_indices: Array
    subject: Array
    cluster: Array
    z: Array
    """The scaled constant columns by spells."""
    offset: Array
    intervals: TimeIntervals
    cached_rule: IntegrationRule | None
    events: EventStatistics
    weighted_events: WeightedEventStatistics


@dataclass(frozen=True, eq=False, kw_only=True)
class LikelihoodContext:
    spec: IntensitySpec
    mesh: Mesh | None
    is_interval_censored: bool
    left_closed: bool
    """See `TimeTerms.build_event_columns`."""

    @classmethod
    def from_dataset(cls, spec: IntensitySpec, dataset: Dataset) -> Self:
        return cls(
            spec=spec,
            mesh=spec.build_mesh(dataset.summary.first_tick, dataset.summary.last_tick),
            is_interval_censored=dataset.read_plan.event_schema.input_format == "counts",
            left_closed=bool(dataset.read_plan.shifts.event),
        )

    @property
    def integrates_event_days(self) -> bool:
        """Whether an event contributes the baseline's integral over its date."""
        is_dated = (
            self.spec.time_terms.axis.time_kind == "date" and not self.spec.baseline.is_virtual
        )
        return is_dated and self.spec.baseline.slope_count > 0 and not self.is_interval_censored

    def sum_events_by_spell(
        self, intervals: TimeIntervals, spell: Array, time: Array, count: Array
    ) -> EventStatistics:
        baseline, time_terms = self.spec.baseline, self.spec.time_terms
        origin, spell_count = intervals.origin, len(intervals.origin)
        sums, days = np.zeros((baseline.slope_count + time_terms.column_count, spell_count)), None
        chunk_size = max(_EVENT_CELLS // (1 + len(sums)), spell_count)
        for chunk in iter_chunks(0 if self.is_interval_censored else len(time), chunk_size):
            chunk_spells, ends, counts = spell[chunk], time[chunk], count[chunk]
            if baseline.slope_count and not self.integrates_event_days:
                age = ends - origin.take(chunk_spells) - time_terms.axis.is_calendar / 2
                sums[0] += sum_by_index(chunk_spells, baseline.scale_age(age) * counts, spell_count)
            if time_terms.column_count:
                columns = time_terms.build_event_columns(
                    ends, intervals.time_key.take(chunk_spells), left_closed=self.left_closed
                )
                columns *= counts
                sums[baseline.slope_count :] += sum_by_index(chunk_spells, columns, spell_count)
        if self.integrates_event_days:
            coordinates = spell.astype(np.int32), (time - origin.take(spell) - 1).astype(np.int32)
            days = sparse.csr_array((count, coordinates), (spell_count, int(baseline.max_age)))
        return EventStatistics(counts=sum_by_index(spell, count, spell_count), sums=sums, days=days)

    def get_rule(self, batch: SpellBatch) -> IntegrationRule:
        return batch.cached_rule or self.spec.build_rule(self.mesh, batch.intervals)

    def build_day_intervals(self, ages: Array) -> AgeIntervals:
        return self.spec.baseline.build_age_intervals(ages.astype(float), np.ones(len(ages)))


@dataclass(frozen=True, eq=False, kw_only=True)
class IntensityBlock:
    context: LikelihoodContext
    batches: list[SpellBatch]
    ids: pl.Series
    cluster_count: int
    first_cluster: int
    """The index among all blocks' clusters of this block's cluster 0."""
    cluster_keys: Array | None = None


def get_spell_intervals(spells: EventTypeData) -> TimeIntervals:
    return TimeIntervals.from_ticks(spells.start, spells.stop, spells.origin, spells.time_key)


def prepare_blocks(dataset: Dataset, context: LikelihoodContext) -> Blocks[IntensityBlock]:
    cache_bytes = get_config().budget * _RULE_CACHE_FRACTION
    return dataset.blocks.transform(
        prepare_block, context, dataset.summary.cluster_offsets, cache_bytes, keep=True
    )


def prepare_block(
    block: EventBlock,
    context: LikelihoodContext,
    cluster_offsets: dict[int, int],
    cache_bytes: float,
) -> IntensityBlock:
    spec, mesh, batches = context.spec, context.mesh, []
    # Event types with the first type's spells share its columns, intervals and rules.
    shared_arrays: dict[tuple[int, bytes], tuple[Array, TimeIntervals, IntegrationRule | None]] = {}
    event_types, keys = regroup_spells(block.event_types)
    for event_type_index, spells in enumerate(event_types):
        exposure_index = 0 if spells.start is block.event_types[0].start else event_type_index
        all_intervals, groups = get_spell_intervals(spells), spec.compute_curve_groups(spells.z)
        all_events = context.sum_events_by_spell(
            all_intervals, spells.event_spell, spells.event_time, spells.event_count
        )
        active_rows = np.flatnonzero(~spec.has_zero_rate(event_type_index, spells.z))
        for rows, indices in spec.iter_batches(event_type_index, groups, active_rows, mesh):
            if (key := (exposure_index, rows.tobytes())) not in shared_arrays:
                intervals, rule = all_intervals.select_rows(rows), None
                if mesh is None or cache_bytes > 0:
                    rule = spec.build_rule(mesh, intervals)
                    cache_bytes -= 0 if isinstance(rule, AgeIntervals) else rule.nbytes
                z = spec.build_constant_columns(spells.z.take(rows, axis=1))
                shared_arrays[key] = z, intervals, rule
            (z, intervals, rule), events = shared_arrays[key], all_events.select_rows(rows)
            batch = SpellBatch(
                event_type_index=event_type_index,
                spell_indices=rows,
                parameter_indices=indices,
                subject=spells.subject.take(rows),
                cluster=spells.cluster.take(rows),
                z=z,
                offset=spells.offset.take(rows),
                intervals=intervals,
                cached_rule=rule,
                events=events,
                weighted_events=events.apply_weights(spells.weight.take(rows)[None]),
            )
            batches.append(batch)
    return IntensityBlock(
        context=context,
        batches=batches,
        ids=block.ids,
        cluster_count=block.cluster_count if keys is None else keys.shape[1],
        cluster_keys=keys,
        first_cluster=cluster_offsets[block.fingerprint],
    )


def estimate_problem_size(block: IntensityBlock) -> int:
    """Return the approximate number of array elements in one evaluation of the likelihood."""
    mesh, size = block.context.mesh, 1
    for batch in block.batches:
        size += batch.z.size + (0 if batch.events.days is None else batch.events.days.shape[1])
        if mesh is not None:
            spell_count = len(batch.spell_indices)
            node_count = mesh.panel_order * (mesh.panel_count + 5 * spell_count)
            size += (1 + len(mesh.smooth_columns)) * node_count + mesh.step_columns.size
            size += 3 * len(mesh.step_columns) * spell_count
    return size
