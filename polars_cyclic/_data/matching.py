"""Merge exposure rows into spells, and match each event to the spell that contains it."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, argsort_by_group
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.event_validation import ExposureRows
from polars_cyclic._data.history_spec import LOG_TABLE
from polars_cyclic._data.validation import ValidationReport


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedSpells:
    row: Array
    """The index of the first row of each spell."""
    unit: Array
    """The subject or, where rows are for one type, the type and subject as one number."""
    start: Array
    stop: Array
    row_spell: Array
    """The spell of each row; -1 for a row without exposure."""
    is_terminal: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class MatchedEvents:
    source_row: Array
    """The row index of each event in its input table."""
    spell: Array
    time: Array

    def select_matched(self) -> MatchedEvents:
        is_matched = self.spell >= 0
        return MatchedEvents(**{name: array[is_matched] for name, array in vars(self).items()})


def take_rows(values: Array, rows: Array) -> Array:
    return values if len(rows) == len(values) else values.take(rows)


def merge_rows(
    frame: pl.DataFrame,
    rows: ExposureRows,
    unit: Array,
    cluster_rows: list[Array],
    read_plan: EventReadPlan,
    report: ValidationReport,
) -> MergedSpells:
    order = np.flatnonzero(rows.is_valid & (rows.stop > rows.start))
    sort_order = argsort_by_group(take_rows(unit, order), take_rows(rows.start, order))
    order = order if sort_order is None else order.take(sort_order)

    def sort_rows(values: Array) -> Array:
        return take_rows(values, order) if sort_order is None else values.take(order)

    unit, start, stop = sort_rows(unit), sort_rows(rows.start), sort_rows(rows.stop)
    is_same_unit = unit[1:] == unit[:-1]
    if (is_same_unit & (start[1:] < stop[:-1])).any():
        _report_overlaps(frame, order, unit, start, stop, read_plan, report)
    if read_plan.event_schema.input_format != "events":
        _validate_closure(frame, order, is_same_unit, start, stop, read_plan, report)
    is_continuation = is_same_unit & (start[1:] == stop[:-1])
    if (
        read_plan.model_columns.passthrough_columns is not None
        or read_plan.event_schema.input_format == "counts"
    ):
        is_continuation[:] = False
    for values in (*rows.values, *rows.roles.values(), *cluster_rows):
        if is_continuation.any():
            ordered = sort_rows(values)
            is_continuation &= ordered[1:] == ordered[:-1]
    first = np.flatnonzero(np.append(True, ~is_continuation)[: len(order)])
    last = np.append(first[1:], len(order))[: len(first)] - 1
    row_spell = np.full(frame.height, -1)
    row_spell[order] = np.repeat(np.arange(len(first)), last - first + 1)
    return MergedSpells(
        row=order.take(first),
        unit=unit.take(first),
        start=start.take(first),
        stop=stop.take(last),
        row_spell=row_spell,
    )


def _validate_closure(
    frame: pl.DataFrame,
    order: Array,
    is_same_unit: Array,
    start: Array,
    stop: Array,
    read_plan: EventReadPlan,
    report: ValidationReport,
) -> None:
    """Report rows that run from their first to their last day: (start, stop] would lose a day."""
    event_schema, time_kind = read_plan.event_schema, read_plan.axis.time_kind
    is_counts = event_schema.input_format == "counts"
    if time_kind == "date" and read_plan.has_default_closure:
        hint = 'if rows include their first day, pass closed="both"; otherwise closed="right"'
    elif (
        time_kind == "number"
        and is_counts
        and (read_plan.has_default_closure or event_schema.closed != "right")
    ):
        hint = 'if rows include their first unit, subtract 1 from `start`; otherwise closed="right"'
    else:
        return
    skips_a_unit = is_same_unit & (abs(start[1:] - stop[:-1] - 1) < 1e-6)
    invalid_rows = order[1:][skips_a_unit]
    description = "rows that start one unit after the previous row stops"
    if len(invalid_rows) < 2 or 2 * len(invalid_rows) <= is_same_unit.sum():
        if not (is_counts and time_kind == "date" and _are_month_starts(start - 1, stop)):
            return
        invalid_rows, description = order, "rows from the first to the last day of a month"
    report.add_issue(LOG_TABLE, description, hint, frame, invalid_rows)


def _are_month_starts(*day_numbers: Array) -> bool:
    dates = (days.astype("datetime64[D]") for days in day_numbers)
    return all((days == days.astype("datetime64[M]")).all() for days in dates)


def _report_overlaps(
    frame: pl.DataFrame,
    order: Array,
    unit: Array,
    start: Array,
    stop: Array,
    read_plan: EventReadPlan,
    report: ValidationReport,
) -> None:
    """Report each row that begins before an earlier one of its subject has ended."""
    previous_stop = pl.col("stop").cum_max().shift().over("unit")
    table = pl.DataFrame({"unit": unit, "start": start, "stop": stop})
    overlap = table.select((previous_stop - pl.col("start")).fill_null(0)).to_series().to_numpy()
    hint = "a subject's rows must not overlap; give type= if each is for one event type"
    if read_plan.event_schema.id is None:
        hint = "without id=, all rows belong to one system; pass id= if they are several subjects"
    day = read_plan.axis.ticks_per_day * 25 / 24 if read_plan.axis.is_calendar else 1e-300
    closed = read_plan.event_schema.closed
    if read_plan.event_schema.input_format == "events" and overlap.max() <= day:
        hint = 'if a row starts where the previous row stops, pass closed="left"'
    elif closed == "both":
        hint += '; with closed="both", a row also overlaps one that starts at its stop'
    report.add_issue(
        read_plan.event_schema.exposure_table_name,
        "overlapping rows",
        hint,
        frame,
        order[overlap > 0],
    )
    # Extend each row to the latest earlier stop, so that its events are not also reported.
    if report.keep_all_rows:
        stop[:] = table.select(pl.col("stop").cum_max().over("unit")).to_series().to_numpy()


def match_events(spells: MergedSpells, unit: Array, time: Array, read_plan: EventReadPlan) -> Array:
    """Return the index of the spell that contains each event, or -1."""
    if not len(spells.unit) or not len(unit):
        return np.full(len(unit), -1)
    sizes = np.bincount(spells.unit, minlength=int(unit.max()) + 1)
    ends = sizes.cumsum()
    spell = np.minimum(ends - sizes, len(spells.unit) - 1).take(unit)
    if (longest := int(sizes.max())) > 1:
        # A binary search within each subject's spells, for all events at once.
        last = np.maximum(ends - 1, 0).take(unit)
        for power in reversed(range((longest - 1).bit_length())):
            candidate = np.minimum(spell + (1 << power), last)
            spell += (candidate - spell) * (spells.start.take(candidate) < time)
    has_started = spells.start.take(spell) < time
    if not sizes.all():
        has_started &= spells.unit.take(spell) == unit
    stop = spells.stop.take(spell)
    inside = has_started & (time <= stop)
    if inside.all():
        return np.asarray(spell)
    if read_plan.inclusive_ends != "never":
        at_until = stop == read_plan.until
        allowed = {"both": True, "stops": ~at_until, "until": at_until}[read_plan.inclusive_ends]
        on_end = has_started & (time == stop + 1) & allowed
        spells.stop[spell[on_end]] = time[on_end]
        inside |= on_end
    return np.asarray(np.where(inside, spell, -1))


def match_row_events(
    frame: pl.DataFrame,
    rows: ExposureRows,
    spells: MergedSpells,
    unit: Array,
    counts: Array,
    read_plan: EventReadPlan,
) -> MatchedEvents:
    """Return the events of intervals or counts. Those that `since` or `until` clip get spell -1."""
    has_events = (rows.is_valid | rows.is_clipped) & (counts > 0)
    unclipped_stop = frame.get_column("stop").to_numpy()
    if read_plan.cutoff is not None:
        has_events &= unclipped_stop <= read_plan.cutoff
    source = np.flatnonzero(has_events)
    spell, time = spells.row_spell.take(source), rows.stop.take(source)
    if read_plan.event_schema.input_format == "intervals":
        if len(instant := np.flatnonzero(spell < 0)):
            spell[instant] = match_events(spells, unit[source[instant]], time[instant], read_plan)
        if read_plan.until is not None:
            spell[unclipped_stop.take(source) > read_plan.until] = -1
    return MatchedEvents(source_row=source, spell=spell, time=time)


def build_outside_hint(read_plan: EventReadPlan) -> str:
    if read_plan.event_schema.input_format != "events":
        if read_plan.since is not None or read_plan.until is not None:
            return 'exclude the events before `since` and after `until` with outside="drop"'
        hint = "a row with start = stop has no exposure"
        if read_plan.axis.time_kind == "date":
            return f'{hint}; if rows include their first day, pass closed="both"'
        if read_plan.event_schema.input_format == "counts":
            return f"{hint}; add its count to the row that ends at that time"
        return f"{hint}, so its event needs another row of its subject that contains that time"
    default = {"date": "both", "datetime": "left"}.get(read_plan.axis.time_kind, "right")
    return (
        f'rows are closed="{read_plan.event_schema.closed or default}"; set `closed` for an event '
        'on the boundary of a row, extend the exposure, or exclude such events with outside="drop"'
    )


def drop_zero_weight_spells(
    spells: MergedSpells, events: MatchedEvents, weight: Array
) -> tuple[MergedSpells, MatchedEvents]:
    keep_mask = weight.take(spells.row) > 0
    renumbered = np.append(np.where(keep_mask, keep_mask.cumsum() - 1, -1), -1)
    remaining_spells = MergedSpells(
        row=spells.row[keep_mask],
        unit=spells.unit[keep_mask],
        start=spells.start[keep_mask],
        stop=spells.stop[keep_mask],
        row_spell=renumbered[spells.row_spell],
        is_terminal=None if spells.is_terminal is None else spells.is_terminal[keep_mask],
    )
    return remaining_spells, replace(events, spell=renumbered[events.spell])
