"""Nelson's mean cumulative function by age, observed and as the model expects it."""

from dataclasses import replace
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sort_unique
from polars_cyclic._data.binned_totals import integrate_between
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._models.intensity.expected_counts import count_spell_events, sum_by_bin
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.spell_batches import LikelihoodContext, get_spell_intervals


def compute_mean_cumulative(
    model: IntensityModel, dataset: Dataset, points: int
) -> tuple[Array, Array]:
    """Return ages in ticks, and a table of shape (event types, 3, ages).

    Its rows are the mean number at risk, and the cumulative observed and expected events per
    subject.
    """
    summary, spec = dataset.summary, model.spec
    default_origin, max_age = None, spec.baseline.max_age
    if model.origin is None and not spec.baseline.slope_count:
        default_origin, max_age = summary.first_tick, float(summary.last_tick - summary.first_tick)
    # A Duane plot has log axes, so half the points are spaced geometrically.
    geometric = np.geomspace(1e-3, 1, points // 2, endpoint=False)
    edges = np.append(geometric, np.linspace(0, 1, points // 2 + 1)) * max_age
    edges = sort_unique(np.ceil(edges) if spec.time_terms.axis.time_kind == "date" else edges)
    context = LikelihoodContext.from_dataset(spec, dataset)
    tables = dataset.blocks.sum(_tabulate_ages, model, context, edges, default_origin)
    tables[:, 0] /= np.diff(edges)
    tables[:, 1:] = divide_or_zero(tables[:, 1:], tables[:, :1]).cumsum(axis=2)
    return edges[1:], tables


def _tabulate_ages(
    block: EventBlock,
    model: IntensityModel,
    context: LikelihoodContext,
    edges: Array,
    default_origin: Any,
) -> Array:
    spec, tables = model.spec, np.zeros((len(block.event_types), 3, len(edges) - 1))
    for event_type_index, (spells, table) in enumerate(zip(block.event_types, tables, strict=True)):
        if default_origin is not None:
            spells = replace(spells, origin=np.full(len(spells.start), default_origin))
        intervals = get_spell_intervals(spells)
        ends = intervals.age, intervals.age + intervals.length
        table[0] = integrate_between(edges, ends, spells.weight, (*ends, edges))
        if not spec.has_events[event_type_index]:
            continue
        slope = model.estimate[None, spec.get_level_index(event_type_index) + 1 :]
        at_start, at_stop, at_edges = (
            spec.baseline.build_age_intervals(np.zeros(len(age)), age).compute_integral(slope)[0]
            for age in (*ends, edges)
        )
        # A spell's count is distributed over its ages in proportion to the baseline.
        spell_counts = count_spell_events(model, event_type_index, spells, context.mesh)
        for row, counts in zip(table[1:], spell_counts, strict=True):
            density = divide_or_zero(spells.weight * counts, at_stop - at_start)
            row[:] = integrate_between(edges, ends, density, (at_start, at_stop, at_edges))
        if not context.is_interval_censored:
            age = spells.event_time - intervals.origin.take(spells.event_spell)
            counts = spells.compute_weighted_counts()
            table[1] = sum_by_bin(edges, age.astype(float), counts)
    return tables
