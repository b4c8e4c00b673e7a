"""Split a frame or a history into the groups of `by`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from polars_cyclic import _limits
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.subject_ids import cast_ids_to_common_dtype
from polars_cyclic._data.validation import reject_spelling_variants
from polars_cyclic._errors import ArgumentError, DataError, build_row_error
from polars_cyclic._execution.session import (
    collect_query,
    drop_empty_rows,
    estimate_row_bytes,
    fits_in_memory,
)
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._execution.spilled_groups import split_lazily
from polars_cyclic._frames import get_schema, require_columns, select_column

type GroupKey = tuple[Any, ...]
type AnyFrame = pl.DataFrame | pl.LazyFrame


def split_frame(
    frame: AnyFrame, by: Sequence[str], spill: SpillDirectory | None = None
) -> Iterator[tuple[GroupKey, AnyFrame]]:
    """Yield each group's rows in key order: collected if they fit in memory, and else lazy.

    With `spill`, lazy groups share one read of the source until `spill` is closed.
    """
    if not by:
        raise ArgumentError("`by` must name at least one column")
    schema = get_schema(frame)
    for name in by:
        dtype = schema[name]
        if dtype.is_nested() or dtype in (pl.Object, pl.Binary, pl.Time, pl.Decimal):
            raise DataError(f"cannot group by {name!r}, which is {dtype}", "cast it to pl.String")
    rows, row_count = drop_empty_rows(frame, schema, by[0])
    keys = collect_query(
        rows.select(map(select_column, by))
        .unique()
        .sort(list(map(select_column, by)), nulls_last=True),
        frame,
    )
    _limits.GROUPS.check_count(
        keys.height, "is `by` an id? Use it as a covariate or a cluster instead"
    )
    reject_spelling_variants(keys)
    if any(values.dtype.is_float() and values.is_nan().any() for values in keys):
        raise DataError(f"a group in {list(by)} is NaN", "use fill_nan(None)")
    if len(set(keys.rows())) < keys.height:
        raise DataError(f"groups in {list(by)} differ by nanoseconds", "cast them to pl.String")
    if isinstance(frame, pl.DataFrame) or fits_in_memory(
        4 * row_count * estimate_row_bytes(schema)
    ):
        collected = collect_query(rows, frame)
        labels = {f"polars_cyclic group {i}": select_column(name) for i, name in enumerate(by)}
        parts = collected.with_columns(**labels).partition_by(
            list(labels), as_dict=True, include_key=False
        )
        yield from ((key, parts[key]) for key in keys.rows())
    else:
        yield from zip(keys.rows(), split_lazily(rows, keys, spill), strict=True)


def _split_events(
    history_spec: EventHistorySpec, by: tuple[str, ...], spill: SpillDirectory
) -> Iterator[tuple[GroupKey, EventHistorySpec]]:
    """Yield each group's history. Events without the `by` columns take their subject's group."""
    events, subject, labels = history_spec.events, history_spec.event_schema.id, list(by)
    exposures = dict(split_frame(history_spec.exposure_rows, by, spill))
    if not set(by) <= set(get_schema(events)):
        if subject is None:
            require_columns(get_schema(events), by, "the log")
        labels = [f"polars_cyclic by {i}" for i in range(len(by))]
        require_columns(get_schema(events), [subject or ""], "the log")
        require_columns(get_schema(history_spec.exposure_rows), [subject or ""], "the exposure")
        dtypes = [
            get_schema(frame)[subject or ""] for frame in (history_spec.exposure_rows, events)
        ]
        ids, event_ids = (
            e.alias("polars_cyclic id") for e in cast_ids_to_common_dtype(subject or "", dtypes)
        )
        named = (select_column(name).alias(label) for name, label in zip(by, labels, strict=True))
        subject_groups = collect_query(
            history_spec.exposure_rows.lazy()
            .select(ids, *named)
            .drop_nulls("polars_cyclic id")
            .unique(),
            history_spec.exposure_rows,
        )
        ambiguous_subjects = subject_groups.filter(pl.col("polars_cyclic id").is_duplicated())
        if ambiguous_subjects.height:
            invalid_rows = ambiguous_subjects.rename(
                dict(zip(ambiguous_subjects.columns, [subject or "", *by], strict=True))
            )
            raise build_row_error(
                "subjects lie in several groups",
                invalid_rows,
                f"add the columns {list(by)} to the log",
            )
        joined = drop_empty_rows(events, get_schema(events), subject)[0].with_columns(event_ids)
        joined = joined.join(
            subject_groups.lazy(), "polars_cyclic id", "left", maintain_order="left"
        )
        events = joined if isinstance(events, pl.LazyFrame) else collect_query(joined, events)
    event_groups = dict(split_frame(events, labels, spill))
    unmatched_events = [rows.lazy() for key, rows in event_groups.items() if key not in exposures]
    if unmatched_events and history_spec.outside == "error":
        invalid_rows = (
            pl.concat(unmatched_events)
            .select(map(select_column, filter(None, [subject, history_spec.event_schema.time])))
            .collect()
        )
        raise build_row_error(
            "events of unknown subjects or groups",
            invalid_rows,
            'add them to the exposure, or use outside="drop"',
        )
    for key, exposure in exposures.items():
        yield (
            key,
            replace(history_spec, events=event_groups.get(key, events.clear()), exposure=exposure),
        )
    # No fit would count these as dropped, so their groups fail with the count.
    for key, rows in event_groups.items():
        if key not in exposures:
            yield (
                key,
                replace(
                    history_spec,
                    events=rows,
                    exposure=history_spec.exposure_rows.clear(),
                    outside="error",
                ),
            )


def split_history(
    history_spec: EventHistorySpec, by: tuple[str, ...], spill: SpillDirectory
) -> dict[GroupKey, EventHistorySpec]:
    if history_spec.event_schema.type in by and history_spec.event_schema.type not in get_schema(
        history_spec.exposure_rows
    ):
        raise ArgumentError(
            f"{history_spec.event_schema.type!r} is the event type, "
            "and each event type already has its own baseline",
            "leave it out of `by`",
        )
    require_columns(get_schema(history_spec.exposure_rows), by, "the exposure")
    if history_spec.event_schema.input_format == "events":
        return dict(_split_events(history_spec, by, spill))
    return {
        key: replace(history_spec, events=rows)
        for key, rows in split_frame(history_spec.exposure_rows, by, spill)
    }
