"""One block of a history as arrays: spells of exposure, and the events that fall in each."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, mark_run_starts, sum_by_index
from polars_cyclic._data.clustering import read_cluster_keys
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.event_validation import (
    ExposureRows,
    validate_events,
    validate_exposure_rows,
)
from polars_cyclic._data.history_spec import LOG_TABLE
from polars_cyclic._data.matching import (
    MatchedEvents,
    MergedSpells,
    build_outside_hint,
    drop_zero_weight_spells,
    match_events,
    match_row_events,
    merge_rows,
    take_rows,
)
from polars_cyclic._data.near_ties import merge_near_ties
from polars_cyclic._data.subject_ids import encode_ids
from polars_cyclic._data.terminal import mark_terminal_spells
from polars_cyclic._data.validation import ValidationReport
from polars_cyclic._frames import compute_fingerprint


@dataclass(frozen=True, eq=False, kw_only=True)
class EventTypeData:
    """One event type's spells, sorted by subject and time, and its events in no order.

    A spell is (start, stop] in ticks: a subject's adjacent rows that are equal in all columns read.
    """

    subject: Array
    cluster: Array
    start: Array
    stop: Array
    z: Array
    """Shape (design columns, spells)."""
    weight: Array
    offset: Array
    origin: Array | None
    time_key: Array | None
    """The index of each spell's key in the time covariates."""
    row: Array | None
    """Each spell's row index in `EventBlock.passthrough`."""
    is_terminal: Array | None = None
    """Whether each spell ends in a terminal event; None for a history without `terminal`."""
    cluster_keys: Array | None = None
    """(keys, spells), for clusters that may span blocks. `cluster` is then the subject."""
    event_spell: Array
    event_time: Array
    """The end of the event's tick; for inspection counts, the row's stop."""
    event_count: Array

    def compute_weighted_counts(self) -> Array:
        """Return each event's count times the weight of its spell."""
        return np.asarray(self.weight.take(self.event_spell) * self.event_count)

    def count_events_by_spell(self) -> Array:
        return sum_by_index(self.event_spell, self.event_count, len(self.start))


@dataclass(frozen=True, eq=False, kw_only=True)
class EventBlock:
    event_types: tuple[EventTypeData, ...]
    ids: pl.Series
    """The id of each subject index."""
    cluster_count: int
    subject_count: int
    """The number of subjects with exposure."""
    passthrough: pl.DataFrame | None
    dropped_event_count: int
    """Events left out under `outside="drop"`."""
    fingerprint: int
    report: ValidationReport
    has_typed_rows: bool
    """Whether each event type has its own spells. Otherwise all types share the same ones."""

    @property
    def distinct_exposures(self) -> tuple[EventTypeData, ...]:
        return self.event_types if self.has_typed_rows else self.event_types[:1]


def build_event_block(tables: tuple[pl.DataFrame, ...], read_plan: EventReadPlan) -> EventBlock:
    report = ValidationReport(keep_all_rows=read_plan.model_columns.report_all_issues)
    fingerprint = compute_fingerprint(tables)
    if read_plan.has_float_times:
        tables = merge_near_ties(tables)
    frame, event_frame = tables[0], tables[-1]
    rows = validate_exposure_rows(frame, read_plan, report)
    ids, subject, event_subject = encode_ids(
        frame.get_column("id"), event_frame.get_column("id") if len(tables) > 1 else None
    )
    _validate_id_whitespace(ids, subject, frame, read_plan, report)
    cluster, keys = subject, None
    if read_plan.key_roles:
        is_spatial = read_plan.model_columns.radius is not None
        keys = read_cluster_keys(
            [frame[role] for role in read_plan.key_roles], is_spatial=is_spatial
        )
    elif "cluster" in frame.columns:
        cluster = encode_ids(frame.get_column("cluster"))[1]
    cluster_rows = [cluster] * ("cluster" in frame.columns) if keys is None else list(keys)
    has_typed_rows = "type" in frame.columns
    unit = _get_type_codes(frame, "type") * len(ids) + subject if has_typed_rows else subject
    spells = merge_rows(frame, rows, unit, cluster_rows, read_plan, report)
    if "terminal" in frame.columns:
        is_terminal = mark_terminal_spells(frame, rows, spells, unit, read_plan, report)
        spells = replace(spells, is_terminal=is_terminal)

    counts = event_frame.get_column("count").to_numpy() if "count" in event_frame.columns else None
    event_type_indices = _get_type_codes(
        event_frame, "label" if "label" in event_frame.columns else "type"
    )
    if len(tables) > 1:
        is_valid, time = validate_events(event_frame, read_plan, report)
        if counts is not None:
            is_valid &= counts > 0
        unknown = np.flatnonzero(is_valid & (event_subject < 0))
        if not read_plan.drop_outside:
            report.add_issue(
                LOG_TABLE,
                "events of unknown subjects",
                read_plan.unknown_id_hint,
                event_frame,
                unknown,
            )
        is_valid[unknown] = False
        event_unit = (
            event_type_indices * len(ids) + event_subject if has_typed_rows else event_subject
        )
        source = np.flatnonzero(is_valid)
        spell = match_events(
            spells, take_rows(event_unit, source), take_rows(time, source), read_plan
        )
        events = MatchedEvents(source_row=source, spell=spell, time=take_rows(time, source))
    else:
        assert counts is not None
        events = match_row_events(frame, rows, spells, unit, counts, read_plan)
        unknown = np.zeros(0, np.intp)

    outside = events.source_row[events.spell < 0]
    if not read_plan.drop_outside:
        report.add_issue(
            LOG_TABLE,
            "events outside exposure",
            build_outside_hint(read_plan),
            event_frame,
            outside,
        )
    dropped_rows = np.concatenate([unknown, outside])
    dropped_event_count = len(dropped_rows) if counts is None else int(counts[dropped_rows].sum())
    if "weights" in rows.roles:
        spells, events = drop_zero_weight_spells(spells, events, rows.roles["weights"])
    if len(outside) or "weights" in rows.roles:
        events = events.select_matched()

    combined = _combine_event_types(rows, spells, events, counts, subject, cluster, read_plan)
    if keys is not None:
        combined = replace(combined, cluster_keys=keys.take(spells.row, axis=1))
    event_types = _split_by_type(
        combined,
        spells.unit // max(len(ids), 1) if has_typed_rows else None,
        take_rows(event_type_indices, events.source_row),
        read_plan,
    )
    passthrough = (
        None
        if read_plan.model_columns.passthrough_columns is None
        else frame.select(pl.col("^passthrough.*$"), "id")
    )
    cluster_count = int(combined.cluster.max(initial=-1)) + 1
    subject_count = int(np.count_nonzero(np.bincount(combined.subject)))
    return EventBlock(
        event_types=event_types,
        ids=ids,
        cluster_count=cluster_count,
        subject_count=subject_count,
        passthrough=passthrough,
        dropped_event_count=dropped_event_count,
        fingerprint=fingerprint,
        report=report,
        has_typed_rows=has_typed_rows,
    )


def _get_type_codes(frame: pl.DataFrame, key: str) -> Array:
    if key not in frame.columns:
        return np.zeros(frame.height, np.intp)
    codes = frame.get_column(key)
    return (codes.fill_null(0) if codes.has_nulls() else codes).to_numpy().astype(np.intp)


def _validate_id_whitespace(
    ids: pl.Series,
    subject: Array,
    frame: pl.DataFrame,
    read_plan: EventReadPlan,
    report: ValidationReport,
) -> None:
    if ids.dtype == pl.String and not (stripped_ids := ids.str.strip_chars()).equals(ids):
        is_ambiguous = (stripped_ids.is_duplicated() & (stripped_ids != ids)).to_numpy()
        hint = f"use pl.col({read_plan.event_schema.id!r}).str.strip_chars()"
        rows = np.flatnonzero(is_ambiguous[subject] & (subject >= 0))
        report.add_issue(
            read_plan.event_schema.exposure_table_name,
            "ids that differ by spaces only",
            hint,
            frame,
            rows,
        )


def _combine_event_types(
    rows: ExposureRows,
    spells: MergedSpells,
    events: MatchedEvents,
    counts: Array | None,
    subject: Array,
    cluster: Array,
    read_plan: EventReadPlan,
) -> EventTypeData:
    """Return the spells and events of all event types in one record."""
    first, size = spells.row, len(spells.row)
    roles = {role: values.take(first) for role, values in rows.roles.items()}
    cluster = cluster.take(first)
    return EventTypeData(
        subject=subject.take(first),
        cluster=((np.bincount(cluster) > 0).cumsum() - 1).take(cluster),
        start=spells.start,
        stop=spells.stop,
        z=read_plan.model_columns.design.build_matrix(
            [values.take(first) for values in rows.values], size
        ),
        weight=roles["weights"] if "weights" in roles else np.ones(size),
        offset=roles["offset"] if "offset" in roles else np.zeros(size),
        origin=roles.get("origin"),
        time_key=roles.get("time_key"),
        row=None if read_plan.model_columns.passthrough_columns is None else first,
        is_terminal=spells.is_terminal,
        event_spell=events.spell,
        # A fit may keep the block, so it must not share memory with the user's arrays.
        event_time=np.require(events.time, requirements="O"),
        event_count=np.ones(len(events.spell))
        if counts is None
        else np.require(take_rows(counts, events.source_row), requirements="O"),
    )


def _split_by_type(
    combined: EventTypeData, spell_type: Array | None, event_type: Array, read_plan: EventReadPlan
) -> tuple[EventTypeData, ...]:
    type_count = len(read_plan.types or (None,))
    if type_count == 1:
        return (combined,)
    if type_count <= 4:
        groups = [
            np.flatnonzero(event_type == event_type_index) for event_type_index in range(type_count)
        ]
    else:
        order = event_type.astype(np.uint16).argsort(kind="stable")
        groups = np.split(order, np.bincount(event_type, minlength=type_count).cumsum()[:-1])
    event_types = []
    for event_type_index, event_indices in enumerate(groups):
        type_data, first = combined, 0
        if spell_type is not None:
            first, end = spell_type.searchsorted([event_type_index, event_type_index + 1]).tolist()
            spell_fields = {
                name: values[..., first:end]
                for name, values in vars(combined).items()
                if values is not None and not name.startswith("event_")
            }
            type_data = replace(combined, **spell_fields)
        event_types.append(
            replace(
                type_data,
                event_spell=combined.event_spell.take(event_indices) - first,
                event_time=combined.event_time.take(event_indices),
                event_count=combined.event_count.take(event_indices),
            )
        )
    return tuple(event_types)


def mark_window_starts(type_data: EventTypeData) -> Array:
    """Return a mask of the spells that begin a contiguous observation window."""
    first = mark_run_starts(type_data.subject)
    first[1:] |= type_data.start[1:] > type_data.stop[:-1]
    return first
