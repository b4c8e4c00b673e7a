"""Read the frame of a regression into blocks of deduplicated rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._data.clustering import KEY_ROLES
from polars_cyclic._data.glm_partitioning import plan_glm_partitions
from polars_cyclic._data.glm_plan import (
    GLMReadPlan,
    build_glm_read_plan,
    get_cycle_key,
    resolve_term_cycle,
)
from polars_cyclic._data.glm_rows import (
    ClusterEncoding,
    GLMBlockSummary,
    GLMTotals,
    UniqueRows,
    ValidatedGLMBlock,
    encode_unique_rows,
    get_cluster_ids,
    validate_glm_block,
)
from polars_cyclic._data.glm_timeline import Timeline, get_time_key, select_timeline
from polars_cyclic._data.model_columns import GLMColumns
from polars_cyclic._data.row_periods import fit_row_periods
from polars_cyclic._data.source import Dataset, DataSource
from polars_cyclic._design.design import Design
from polars_cyclic._design.interactions import convert_to_group_curves
from polars_cyclic._design.knots import merge_key_sums, sum_by_key
from polars_cyclic._design.positions import MAX_EXACT_ROWS
from polars_cyclic._design.selection import (
    FIXED_KNOTS,
    find_aic_terms,
    replace_basis,
    set_knot_count,
)
from polars_cyclic._design.splines import Spline
from polars_cyclic._errors import DataError, FitError
from polars_cyclic._execution.blocks import Blocks, PartitionPlan
from polars_cyclic._execution.config import get_config
from polars_cyclic._execution.session import collect_query
from polars_cyclic._frames import get_schema

POSITION_GRID_SIZE = 2**17

type GLMSource = DataSource[GLMReader, GLMDataset]
type Ranges = dict[str, tuple[float, float]]


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMDataset(Dataset[GLMReadPlan, UniqueRows, GLMTotals]):
    design: Design
    """The design with its levels, but without its default knots."""
    ranges: Ranges
    encoding: ClusterEncoding
    cluster_count: int
    """0 if the rows are independent."""
    timeline: Timeline | None
    """None under an explicit `variance`, and if no term is built on a time."""

    @property
    def variance_cluster_count(self) -> int:
        return 0 if self.encoding.clusters_are_cycles else self.cluster_count

    @property
    def columns(self) -> GLMColumns:
        return self.read_plan.columns

    @property
    def totals(self) -> GLMTotals:
        return self.summary

    @property
    def has_count_response(self) -> bool:
        return _has_count_response(self.columns, self.ranges)

    def count_positions(self, term_index: int) -> tuple[Array, Array]:
        """Return the distinct positions of a term, and the row count of each."""
        grid = None
        if self.totals.unique_row_count > MAX_EXACT_ROWS:
            block_ranges = np.array(list(self.blocks.map(_compute_position_range, term_index)))
            minimum, maximum = block_ranges[:, 0].min(), block_ranges[:, 1].max()
            grid = minimum, (maximum - minimum) / POSITION_GRID_SIZE or 1
        return merge_key_sums(list(self.blocks.map(_count_positions, term_index, grid)))

    def fit_default_knots(self) -> Design:
        """Return the design with every basis fitted, using `FIXED_KNOTS` where `knots="aic"`."""
        design = self.design
        for term_index, term in enumerate(design.terms):
            if isinstance(term.basis, Spline) and term.basis.needs_data:
                knot_count = term.basis.knots if isinstance(term.basis.knots, int) else FIXED_KNOTS
                design = set_knot_count(
                    design, term_index, knot_count, self.count_positions(term_index)
                )
            elif term.basis is not None and term.basis.needs_data:
                basis = term.basis.fit_position_counts(*self.count_positions(term_index))
                design = replace_basis(design, term_index, basis)
        _limits.COEFFICIENTS.check_count(
            len(design.column_names), "use fewer terms, levels or knots"
        )
        return design

    def count_knot_selection_positions(self) -> dict[int, tuple[Array, Array]]:
        return {
            term_index: self.count_positions(term_index)
            for term_index in find_aic_terms(self.design)
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMReader:
    frame: pl.DataFrame | pl.LazyFrame
    variance: str | None
    """The fit's `variance`, which determines the default clusters; None for rows to score."""
    wrapped: Timeline | None = None
    """A column of phases whose cycles the order of the rows shows."""

    def plan_tables(self, model_columns: GLMColumns) -> tuple[GLMReadPlan, PartitionPlan]:
        schema, is_new = get_schema(self.frame), self.variance is None
        roles = [
            role for role in model_columns.ROLES if not (is_new and role in ("cluster", *KEY_ROLES))
        ]
        if not is_new:
            weekly = model_columns.has_count_response
            design = convert_to_group_curves(model_columns.design, schema)
            design = fit_row_periods(design, self.frame, schema, weekly=weekly)
            model_columns = replace(model_columns, design=design)
        read_plan = build_glm_read_plan(
            model_columns,
            self.frame,
            schema,
            roles,
            new=is_new,
            reads_times=self.variance == "auto",
            wrapped=self.wrapped,
        )
        clusters_are_rows = self.variance == "jackknife" and model_columns.cluster is None
        if clusters_are_rows:
            read_plan.raw_columns["cluster"] = pl.int_range(pl.len())
        partition_plan = plan_glm_partitions(read_plan, self.frame, schema)
        if clusters_are_rows:
            _limits.JACKKNIFE_CLUSTERS.check_count(
                partition_plan.row_count, 'pass cluster=, or use variance="robust"'
            )
            # Collect once, so that every worker gets the same row indices.
            rows = collect_query(partition_plan.frames[0].lazy(), self.frame)
            partition_plan = replace(partition_plan, frames=[rows])
        return replace(read_plan, has_whole_clusters=partition_plan.key is not None), partition_plan

    def read_blocks(
        self, tables: Blocks[tuple[pl.DataFrame, ...]], read_plan: GLMReadPlan
    ) -> GLMDataset:
        blocks = tables.transform(validate_glm_block, read_plan)
        summaries = list(blocks.map(_get_block_summary))
        read_plan.require_valid(summary.report for summary in summaries)
        totals = sum((summary.totals for summary in summaries), GLMTotals())
        if not totals.row_count:
            raise DataError("no row has `weights` and `trials` above 0", "check the filters")
        ranges, distinct_values = _merge_summaries(summaries)
        design = read_plan.design.fit_levels(lambda key: distinct_values[key].to_frame(key))

        timeline = None
        if self.wrapped is not None:
            timeline = replace(self.wrapped, span=ranges[get_time_key(self.wrapped.term_index)])
            for key, term in zip(design.keys, design.terms, strict=True):
                if key in ranges and term.variable.name == timeline.name:
                    ranges[key] = timeline.span
        elif self.variance == "auto":
            timeline = select_timeline(self.frame, design, ranges)

        columns, cycle_starts = read_plan.columns, np.zeros(0)
        cycle_term_index, has_several_cycles = (
            (None, False) if self.variance is None else _select_cycle_term(design, ranges)
        )
        if cycle_term_index is not None and columns.has_count_response:
            cycle_starts = sort_unique(distinct_values[get_cycle_key(cycle_term_index)].to_numpy())
        cluster_ids, clusters_are_cycles = None, False
        if "cluster" not in read_plan.raw_columns:
            clusters_are_cycles = (
                self.variance == "auto"
                and has_several_cycles
                and _has_count_response(columns, ranges)
            )
            cluster_ids = cycle_starts if clusters_are_cycles else None
        elif not read_plan.has_whole_clusters:
            cluster_ids = sort_unique(np.concatenate(list(blocks.map(get_cluster_ids))))
        cluster_count = 0 if cluster_ids is None else len(cluster_ids)
        if read_plan.has_whole_clusters:
            cluster_count = blocks.sum(_count_clusters)
        stratum_ids = None
        if columns.strata is not None:
            stratum_ids = sort_unique(np.concatenate(list(blocks.map(get_cluster_ids, "strata"))))
        encoding = ClusterEncoding(
            stratum_ids=stratum_ids,
            cluster_ids=cluster_ids,
            cycle_term_index=cycle_term_index if len(cycle_starts) else None,
            cycle_starts=cycle_starts,
            clusters_are_cycles=clusters_are_cycles,
        )
        return GLMDataset(
            read_plan=read_plan,
            blocks=blocks.transform(encode_unique_rows, design, encoding, timeline, columns),
            summary=totals,
            source=DataSource(
                reader=self,
                model_columns=columns,
                fingerprint=totals.fingerprint,
                config=get_config(),
            ),
            design=design,
            ranges=ranges,
            encoding=encoding,
            cluster_count=cluster_count,
            timeline=timeline,
        )


@contextmanager
def open_glm_dataset(
    frame: pl.DataFrame | pl.LazyFrame,
    columns: GLMColumns,
    design: Design,
    variance: str | None,
    label: str,
) -> Iterator[GLMDataset]:
    columns, reader = replace(columns, design=design), GLMReader(frame=frame, variance=variance)
    source: GLMSource = DataSource(reader=reader)
    with source.open_dataset(columns, label) as dataset:
        if dataset.timeline is None or not dataset.timeline.has_wraps:
            yield dataset
            return
    # Deduplication has lost the order of the rows, so they are read again with their cycles.
    source = DataSource(reader=replace(reader, wrapped=dataset.timeline))
    with source.open_dataset(columns, label) as dataset:
        yield dataset


def _merge_summaries(summaries: Sequence[GLMBlockSummary]) -> tuple[Ranges, dict[str, pl.Series]]:
    parts = [summary for summary in summaries if summary.totals.row_count]
    ranges = {
        key: (
            min(part.ranges[key][0] for part in parts),
            max(part.ranges[key][1] for part in parts),
        )
        for key in parts[0].ranges
    }
    distinct_values = {
        key: pl.concat(part.distinct_values[key] for part in parts)
        for key in parts[0].distinct_values
    }
    return ranges, distinct_values


def _has_count_response(columns: GLMColumns, ranges: Ranges) -> bool:
    return columns.has_count_response and (columns.family != "binomial" or ranges["trials"][1] > 1)


def _select_cycle_term(design: Design, ranges: Ranges) -> tuple[int | None, bool]:
    """Return the term with the longest well-replicated cycle, and whether that cycle repeats."""
    spans = []
    for term_index, (key, term) in enumerate(zip(design.keys, design.terms, strict=True)):
        if key in ranges:
            cycle_count = (ranges[key][1] - ranges[key][0]) / resolve_term_cycle(term).length
            _limits.CYCLES.check_count(
                cycle_count, f"is the cycle in the unit of {term.variable.name!r}?"
            )
            spans.append((cycle_count, term_index))
    for min_cycle_count in (2.5, 1.5, 0):
        if eligible_spans := [span for span in spans if span[0] >= min_cycle_count]:
            return min(eligible_spans)[1], min_cycle_count > 0
    return None, False


def require_variation(dataset: GLMDataset) -> None:
    (low, high), columns = dataset.ranges["response"], dataset.columns
    is_on_boundary = low == 0 or (low == 1 and columns.family == "binomial")
    if low == high and (columns.offset is None or is_on_boundary or columns.family == "gaussian"):
        raise FitError(
            f"the response {columns.response.name!r} is constant ({low:g})",
            "check the filters and the name of the response column",
        )


def _get_block_summary(block: ValidatedGLMBlock) -> GLMBlockSummary:
    return block.summary


def _count_clusters(block: ValidatedGLMBlock) -> int:
    return len(get_cluster_ids(block))


def _compute_position_range(unique_rows: UniqueRows, term_index: int) -> tuple[float, float]:
    positions = unique_rows.values[term_index]
    return positions.min(initial=np.inf), positions.max(initial=-np.inf)


def _count_positions(
    unique_rows: UniqueRows, term_index: int, grid: tuple[float, float] | None
) -> tuple[Array, Array]:
    positions, copies = unique_rows.values[term_index], unique_rows.copies
    if grid is not None:
        origin, step = grid
        positions = origin + ((positions - origin) / step).round() * step
    return sum_by_key(positions, None if copies.max(initial=1) == 1 else copies.astype(np.int64))
