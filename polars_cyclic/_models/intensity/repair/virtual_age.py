"""Spells that end at repairs, and the virtual age that each of them starts from.

After a time x since the previous repair, a repair takes the virtual age v to v + q x (Kijima I) or
to q (v + x) (Kijima II). A spell's virtual age is expressed by moving its origin.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, mark_run_starts
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.intervals import split_spells
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.stratified_spells import take_spell_fields
from polars_cyclic._errors import ArgumentError, build_row_error
from polars_cyclic._models.intensity.spell_batches import get_spell_intervals
from polars_cyclic._time.axis import TimeAxis

type RepairKind = Literal["kijima1", "kijima2"]

_LOG_STEP = 1e-3


def split_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` with every event at the stop of a spell. Its blocks remain usable."""
    read_plan = dataset.read_plan
    if read_plan.event_schema.input_format == "counts" or len(read_plan.types or ()) > 1:
        raise ArgumentError(
            "`repair` needs event times of a single type",
            "filter the log to one event type; inspection counts do not show the times of repairs",
        )
    if (gaps := pl.concat(dataset.blocks.map(_find_unobserved_periods, read_plan.axis))).height:
        raise build_row_error(
            "`repair` needs every failure since `origin`, but some subjects were not observed",
            gaps.sort("id", "from"),
            "keep the subjects that were observed from new without a break, or omit `repair`",
        )
    return replace(dataset, blocks=dataset.blocks.transform(_split_block, keep=True))


def _find_unobserved_periods(block: EventBlock, axis: TimeAxis) -> pl.DataFrame:
    (spells,) = block.event_types
    origin, is_first = get_spell_intervals(spells).origin, mark_run_starts(spells.subject)
    previous_stop = np.where(is_first, origin, np.roll(spells.stop, 1))
    rows = np.flatnonzero(spells.start != previous_stop)
    ends = {"from": axis.to_times(previous_stop[rows]), "to": axis.to_times(spells.start[rows])}
    return pl.DataFrame({"id": block.ids[spells.subject[rows]], **ends})


def _split_block(block: EventBlock) -> EventBlock:
    (spells,) = block.event_types
    source, start, stop, counts = split_spells(spells)
    repaired = np.flatnonzero(counts)
    arrays = take_spell_fields(spells, source)
    arrays |= {"start": start, "stop": stop}
    events = {
        "event_spell": repaired,
        "event_time": stop[repaired],
        "event_count": counts[repaired],
    }
    return replace(block, event_types=(EventTypeData(**vars(spells) | arrays | events),))


def compute_repair_ages(spells: EventTypeData, kind: RepairKind, q: float) -> tuple[Array, Array]:
    """Return, for each split spell, the time and virtual age of the last repair up to its stop.

    Before a subject's first repair, they are its first start and 0.
    """
    is_first = mark_run_starts(spells.subject)
    first_spell = np.flatnonzero(is_first).take(is_first.cumsum() - 1)
    repaired = spells.event_spell
    subject_first = first_spell.take(repaired)
    ages = (spells.event_time - spells.start.take(subject_first)).astype(float)
    if kind == "kijima1":
        ages *= q
    else:
        continues = ~mark_run_starts(subject_first)
        ages = _solve_recurrence(q * continues, q * (ages - np.roll(ages, 1) * continues))
    last = np.full(len(is_first), -1)
    last[repaired] = np.arange(len(repaired))
    last = np.maximum.accumulate(last)
    last[np.append(repaired, -1).take(last) < first_spell] = -1
    time = np.where(
        last < 0, spells.start.take(first_spell), np.append(spells.event_time, 0).take(last)
    )
    return time, np.append(ages, 0).take(last)


def _solve_recurrence(factor: Array, addend: Array) -> Array:
    """Return v with v[i] = factor[i] v[i - 1] + addend[i], by doubling. factor[0] is 0."""
    distance = 1
    with np.errstate(over="ignore", invalid="ignore"):
        while factor.any() and distance < len(factor):
            addend[distance:] += factor[distance:] * addend[:-distance]
            factor[distance:] = factor[distance:] * factor[:-distance]
            distance *= 2
    return addend


def apply_virtual_ages(block: EventBlock, kind: RepairKind, q: float) -> EventBlock:
    """Return a split block whose origins give the virtual ages."""
    (spells,) = block.event_types
    time, age = compute_repair_ages(spells, kind, q)
    origin = np.where(mark_run_starts(spells.subject), spells.start, np.roll(time - age, 1))
    return replace(block, event_types=(replace(spells, origin=origin),))


def tabulate_final_states(block: EventBlock, kind: RepairKind, q: float) -> pl.DataFrame:
    """Return each subject's `id`, last `stop`, and the `repair_time` and `repair_age` before it.

    `elasticity` is the derivative of log `repair_age` in log q, or 0 where that age is 0.
    """
    (spells,) = block.event_types
    rows = np.flatnonzero(np.roll(mark_run_starts(spells.subject), -1))
    time, age = compute_repair_ages(spells, kind, q)
    columns = {"stop": spells.stop[rows], "repair_time": time[rows], "repair_age": age[rows]}
    perturbed = compute_repair_ages(spells, kind, q * np.exp(_LOG_STEP))[1]
    columns["elasticity"] = np.log1p(divide_or_zero(perturbed - age, age)[rows]) / _LOG_STEP
    return pl.DataFrame({"id": block.ids[spells.subject[rows]], **columns})
