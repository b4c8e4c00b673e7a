"""Open input data as validated blocks, and reopen the same data after a fit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import polars as pl

from polars_cyclic._data.empty_stretches import ENDS, EmptyStretch, EventTimeline, TimeSpans
from polars_cyclic._data.event_blocks import EventBlock, build_event_block
from polars_cyclic._data.event_plan import EventReadPlan, plan_event_tables
from polars_cyclic._data.event_summary import DatasetSummary, merge_summaries, summarize_block
from polars_cyclic._data.event_validation import restore_user_columns
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.retention import (
    RetainedRead,
    Snapshot,
    get_retention_limit,
    get_retention_scope,
)
from polars_cyclic._data.validation import raise_first_issue
from polars_cyclic._errors import DataError
from polars_cyclic._execution.blocks import Blocks, PartitionPlan
from polars_cyclic._execution.config import Config, get_config
from polars_cyclic._execution.progress import track_progress
from polars_cyclic._execution.session import open_blocks, open_resident_block


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset[Plan = EventReadPlan, Block = EventBlock, Summary = DatasetSummary]:
    """Validated blocks, which exist until the `open_dataset` context exits."""

    read_plan: Plan
    blocks: Blocks[Block]
    summary: Summary
    source: DataSource[Any, Any]
    """The source with the fingerprint of these rows, for `reopen_dataset`."""
    design_width: int = 0


class Reader[D](Protocol):
    """The steps of `DataSource.open_dataset` that depend on the input format."""

    def plan_tables(self, model_columns: Any) -> tuple[Any, PartitionPlan]:
        """Validate the schema, and return the read plan and the narrow tables to partition."""

    def read_blocks(self, tables: Blocks[tuple[pl.DataFrame, ...]], read_plan: Any) -> D:
        """Validate the rows of each partition, and convert them to arrays."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DataSource[R: Reader[Any] = EventReader, D: Dataset[Any, Any, Any] = Dataset]:
    """The user's data. A dataset's `source` also records what was read, in the other fields."""

    reader: R
    model_columns: ModelColumns = field(default_factory=ModelColumns)
    types: tuple[Any, ...] | None = None
    fingerprint: int | None = None
    """None for rows that cannot change."""
    config: Config | None = None
    retained: RetainedRead | None = None
    """What the fit read."""

    @property
    def is_stable(self) -> bool:
        """Whether `reopen_dataset(use_retained=True)` works without reading a lazy source."""
        return self.retained is None or self.retained.is_available

    @contextmanager
    def open_dataset(self, model_columns: ModelColumns, label: str) -> Iterator[D]:
        """Read `model_columns`, and raise a `DataError` for any invalid row.

        `label` names the call in progress reports.
        """
        scope = get_retention_scope()
        with ExitStack() as stack:
            if scope is not None:
                scope.begin_read()
                stack.callback(setattr, scope, "is_in_use", False)
                stack = scope.stack
            stack.enter_context(track_progress(label))
            read_plan, partition_plan = self.reader.plan_tables(model_columns)
            tables = stack.enter_context(open_blocks(partition_plan))
            design_width = partition_plan.design_width
            del partition_plan  # it may hold the collected frames
            dataset = replace(self.reader.read_blocks(tables, read_plan), design_width=design_width)
            yield dataset if scope is None else scope.retain_dataset(dataset)

    @contextmanager
    def reopen_dataset(self, label: str, *, use_retained: bool = False) -> Iterator[D]:
        """Read the same columns again, and raise a `DataError` if the rows have changed.

        With `use_retained`, rows that the fit kept take the place of the source. A result that
        users join to the source's rows must not use them.
        """
        retained = self.retained if use_retained else None
        if retained is not None and retained.dataset is not None:
            yield retained.dataset
            return
        if retained is not None and (snapshot := retained.snapshot) is not None:
            with (
                get_config(self.config),
                track_progress(label),
                open_resident_block(snapshot.block, snapshot.design_width) as blocks,
            ):
                yield replace(snapshot.dataset, blocks=blocks)
            return
        with get_config(self.config), ExitStack() as stack:
            try:
                dataset = stack.enter_context(self.open_dataset(self.model_columns, label))
            except DataError as error:
                raise _build_source_changed_error(label) from error
            current = dataset.source
            if self.fingerprint not in (None, current.fingerprint) or self.types != current.types:
                raise _build_source_changed_error(label)
            if retained is not None and not retained.is_lazy:
                retained.keep_snapshot(Snapshot.from_dataset(dataset, get_retention_limit()))
            yield dataset


def _build_source_changed_error(label: str) -> DataError:
    return DataError(
        f"{label} must read the data again, and the source has changed or gone since the fit",
        "fit again, and leave the source unchanged while the fit is in use; "
        "if a plan returns different rows each time it is collected, write it to a file first",
        code="source_changed",
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class EventReader:
    """Read a history into blocks that each hold whole clusters."""

    history_spec: EventHistorySpec

    def plan_tables(self, model_columns: ModelColumns) -> tuple[EventReadPlan, PartitionPlan]:
        return plan_event_tables(self.history_spec, model_columns)

    def read_blocks(
        self, tables: Blocks[tuple[pl.DataFrame, ...]], read_plan: EventReadPlan
    ) -> Dataset:
        blocks = tables.transform(build_event_block, read_plan)
        model_columns = read_plan.model_columns
        reports, summaries = zip(*blocks.map(summarize_block, read_plan), strict=True)
        if not model_columns.report_all_issues:
            raise_first_issue(reports, partial(restore_user_columns, read_plan=read_plan))
        summary = merge_summaries(summaries)
        source: DataSource = DataSource(
            reader=self,
            model_columns=model_columns,
            types=read_plan.types,
            fingerprint=summary.fingerprint,
            config=get_config(),
        )
        dataset = Dataset(read_plan=read_plan, blocks=blocks, summary=summary, source=source)
        if not (model_columns.report_all_issues or self.history_spec.allows_empty_ends):
            for stretch in find_empty_stretches(dataset, errors_only=True):
                raise DataError(stretch.format_description(read_plan.axis), stretch.hint)
        return dataset


def find_empty_stretches(dataset: Dataset, *, errors_only: bool) -> list[EmptyStretch]:
    """Return the suspect stretches without events. `since` and `until` confirm their ends."""
    read_plan, summary = dataset.read_plan, dataset.summary
    if summary.event_range is None:
        return []
    spans = TimeSpans(
        axis=read_plan.axis,
        exposure=(summary.first_tick, summary.last_tick),
        events=summary.event_range,
    )
    bounds = {"start": read_plan.since, "end": read_plan.until}
    ends = [end for end in (spans.list_long_ends() if errors_only else ENDS) if bounds[end] is None]
    if errors_only and not (ends and spans.can_test_ends(summary.event_counts.sum())):
        return []
    timeline = EventTimeline(dataset.blocks, spans)
    stretches = [stretch for end in ends if (stretch := timeline.find_empty_end(end))]
    if errors_only:
        return [stretch for stretch in stretches if stretch.is_error]
    return stretches + timeline.gaps


def open_history(
    history_spec: EventHistorySpec, model_columns: ModelColumns, label: str
) -> AbstractContextManager[Dataset]:
    source: DataSource = DataSource(reader=EventReader(history_spec=history_spec))
    return source.open_dataset(model_columns, label)


def require_events(summary: DatasetSummary) -> None:
    if not summary.event_counts.sum():
        raise DataError(
            "the history has no events", "check the filters and the event column", code="no_events"
        )
