"""A pass over the blocks that validates ages and sums the totals that a fit starts from."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.event_validation import restore_user_columns
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.validation import ValidationReport, raise_first_issue
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._models.intensity.parametric_baseline import BaselineKind, ParametricBaseline
from polars_cyclic._models.intensity.spell_batches import get_spell_intervals


@dataclass(frozen=True, eq=False, kw_only=True)
class EventTotals:
    """Weighted sums, by event type."""

    events: Array
    exposure: Array
    offset_exposure: Array
    """The exposure times exp(offset)."""
    times: Array
    """The sum of the event times, which distinguishes data sets in `compare`."""
    log_factorials: Array
    """Σ log n! over inspection counts."""


def summarize_events(
    dataset: Dataset, baseline_kind: BaselineKind
) -> tuple[ParametricBaseline, EventTotals]:
    """Validate the ages, and return the baseline scaled to their range and the totals."""
    read_plan = dataset.read_plan
    summaries = dataset.blocks.map(_summarize_block, read_plan, baseline_kind)
    reports, min_ages, max_ages, sums = zip(*summaries, strict=True)
    raise_first_issue(reports, partial(restore_user_columns, read_plan=read_plan))
    events, exposure, offset_exposure, times, log_factorials = np.sum(sums, axis=0).T
    totals = EventTotals(
        events=events,
        exposure=exposure,
        offset_exposure=offset_exposure,
        times=times,
        log_factorials=log_factorials,
    )
    return ParametricBaseline.from_age_range(baseline_kind, min(min_ages), max(max_ages)), totals


def _summarize_block(
    block: EventBlock, read_plan: EventReadPlan, baseline_kind: BaselineKind
) -> tuple[ValidationReport, float, float, Array]:
    report, min_age, max_age, sums = ValidationReport(), np.inf, -np.inf, []
    is_interval_censored = read_plan.event_schema.input_format == "counts"
    has_exact_times = not is_interval_censored and read_plan.axis.time_kind != "date"
    for event_type_index, spells in enumerate(block.event_types):
        intervals = get_spell_intervals(spells)
        age, length = intervals.age, intervals.length
        min_age, max_age = age.min(initial=min_age), (age + length).max(initial=max_age)
        shares_spells = event_type_index > 0 and spells.start is block.event_types[0].start
        if (baseline_kind != "constant" or spells.origin is not None) and not shares_spells:
            _report_negative_ages(block, spells, np.flatnonzero(age < 0), report)
        if baseline_kind == "power_law" and has_exact_times:
            _report_events_at_origin(block, spells, intervals.origin, read_plan, report)
        weight = spells.weight.take(spells.event_spell)
        counts, exposure = weight * spells.event_count, spells.weight * length
        with np.errstate(over="ignore"):
            offset_exposure = exposure @ np.exp(spells.offset)
        factorials = weight @ special.gammaln(spells.event_count + 1) if is_interval_censored else 0
        time_sum = counts @ spells.event_time
        sums.append([counts.sum(), exposure.sum(), offset_exposure, time_sum, factorials])
    return report, float(min_age), float(max_age), np.array(sums)


def _report_negative_ages(
    block: EventBlock, spells: EventTypeData, rows: Array, report: ValidationReport
) -> None:
    if len(rows):
        ends = {"start": spells.start[rows], "stop": spells.stop[rows]}
        invalid_rows = pl.DataFrame({"id": block.ids[spells.subject[rows]], **ends})
        hint = "`origin` (by default 0) is the time of age 0, and must not be after a row's start"
        report.add_issue("", "negative ages", hint, invalid_rows, np.arange(len(rows)))


def _report_events_at_origin(
    block: EventBlock,
    spells: EventTypeData,
    origin: Array,
    read_plan: EventReadPlan,
    report: ValidationReport,
) -> None:
    """Report events at age 0. Their ticks end one step after the origin."""
    if not read_plan.axis.is_calendar and not read_plan.shifts.event:
        return
    rows = np.flatnonzero(spells.event_time <= shift_ticks(origin, 1).take(spells.event_spell))
    if len(rows):
        spell = spells.event_spell[rows]
        time = spells.event_time[rows] if read_plan.axis.is_calendar else origin[spell]
        report.add_issue(
            "",
            "events at age 0, where a power law's rate is 0 or infinite",
            'cast the times to pl.Date if they have no time of day, or use baseline="log_linear"',
            pl.DataFrame({"id": block.ids[spells.subject[spell]], "time": time}),
            np.arange(len(rows)),
        )
