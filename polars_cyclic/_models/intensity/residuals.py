"""Martingale residuals by subject, and time-rescaling residuals by event."""

from dataclasses import replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import (
    Array,
    argsort_by_group,
    cumsum_within_runs,
    mark_run_starts,
    sum_by_index,
)
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._models.intensity.expected_counts import compute_spell_risk, count_spell_events
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.spell_batches import get_spell_intervals


def rescale_event_times(
    model: IntensityModel,
    event_type_index: int,
    spells: EventTypeData,
    mesh: Mesh | None,
    spell: Array,
    time: Array,
    day_fraction: Array | float = 0.5,
) -> tuple[Array, Array]:
    """Integrate the fitted intensity over the exposure of each event's subject.

    Returns the integral up to the event (on dates, to `day_fraction` of its day), and the total.
    """
    intervals, groups = get_spell_intervals(spells), model.spec.compute_curve_groups(spells.z)
    risk = compute_spell_risk(model, event_type_index, spells)
    expected = risk * model.integrate_time_effects(event_type_index, groups, intervals, mesh)
    is_first = mark_run_starts(spells.subject)
    before = np.where(is_first, 0, np.roll(cumsum_within_runs(expected, is_first), 1))
    total = np.bincount(spells.subject, expected).take(spells.subject.take(spell))
    order = argsort_by_group(spell, time)
    order = np.arange(len(time)) if order is None else order
    sorted_spell, stop = spell.take(order), time.take(order)
    intervals, groups = intervals.select_rows(sorted_spell), groups.take(sorted_spell, axis=1)

    def integrate_from(start: Array) -> Array:
        steps = replace(intervals, start=start, stop=stop)
        return model.integrate_time_effects(event_type_index, groups, steps, mesh)

    # The step from the previous event lies in one or two panels, unlike the whole spell so far.
    is_first = mark_run_starts(sorted_spell)
    steps, integral = (
        integrate_from(np.where(is_first, intervals.start, np.roll(stop, 1))),
        np.empty(len(time)),
    )
    integral[order] = cumsum_within_runs(steps * risk.take(sorted_spell), is_first)
    if model.spec.time_terms.axis.time_kind == "date":
        day_integral = np.empty(len(time))
        day_integral[order] = integrate_from(stop - 1)
        integral -= (1 - day_fraction) * day_integral * risk.take(spell)
    return before.take(spell) + integral.clip(0), total


def compute_martingale_residuals(
    block: EventBlock, model: IntensityModel, mesh: Mesh | None
) -> pl.DataFrame:
    tables = []
    for event_type_index, spells in enumerate(block.event_types):
        subjects = spells.subject[mark_run_starts(spells.subject)]
        counts = np.array(count_spell_events(model, event_type_index, spells, mesh))
        observed, expected = sum_by_index(spells.subject, counts, len(block.ids))[:, subjects]
        columns = {"observed": observed, "expected": expected, "residual": observed - expected}
        tables.append(pl.DataFrame({"id": block.ids[subjects], **columns}))
    return _concat_event_types(tables)


def compute_rescaled_residuals(
    block: EventBlock, model: IntensityModel, mesh: Mesh | None
) -> pl.DataFrame:
    tables, axis = [], model.spec.time_terms.axis
    for event_type_index, spells in enumerate(block.event_types):
        order = argsort_by_group(spells.event_spell, spells.event_time)
        order = np.arange(len(spells.event_time)) if order is None else order
        events = order.repeat(spells.event_count[order].astype(np.intp))
        spell, time = spells.event_spell[events], spells.event_time[events]
        subject = spells.subject[spell]
        cumulative, _ = rescale_event_times(model, event_type_index, spells, mesh, spell, time)
        increments = np.diff(cumulative, prepend=0).clip(0)
        columns = {
            "id": block.ids[subject],
            "time": axis.to_times(time - int(axis.is_calendar)),
            "residual": np.where(mark_run_starts(subject), cumulative, increments),
        }
        tables.append(pl.DataFrame(columns))
    return _concat_event_types(tables)


def _concat_event_types(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(
        table.with_columns(event_type_index=pl.lit(index)) for index, table in enumerate(tables)
    )
