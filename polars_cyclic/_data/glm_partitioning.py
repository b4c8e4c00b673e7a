"""Estimate the memory that the rows of a regression need, and plan their partitions."""

import polars as pl

from polars_cyclic import _limits
from polars_cyclic._data.deduplication import COPIES
from polars_cyclic._data.glm_plan import GLMReadPlan
from polars_cyclic._design.design import Design
from polars_cyclic._design.levels import collect_levels
from polars_cyclic._design.splines import Spline
from polars_cyclic._errors import DataError
from polars_cyclic._execution.blocks import PartitionPlan
from polars_cyclic._execution.config import get_config
from polars_cyclic._execution.session import (
    collect_query,
    drop_empty_rows,
    estimate_row_bytes,
    fits_in_memory,
)
from polars_cyclic._frames import get_schema, select_per_row

SAMPLE_ROW_COUNT = 20_000
WORKING_COLUMN_COUNT = 16


def plan_glm_partitions(
    read_plan: GLMReadPlan, frame: pl.DataFrame | pl.LazyFrame, schema: pl.Schema
) -> PartitionPlan:
    """Partition by cluster if there are many; a few large ones may span blocks."""
    nonempty_rows, row_count = drop_empty_rows(frame, schema, read_plan.required_column)
    if not row_count:
        raise DataError("the frame has no rows", "check the filters")
    plan = select_per_row(nonempty_rows, read_plan.raw_columns)
    design, budget = read_plan.design, get_config().budget
    source = collect_query(plan, frame) if isinstance(frame, pl.DataFrame) else plan
    fixed_row_bytes = 2 * estimate_row_bytes(get_schema(source)) + 8 * WORKING_COLUMN_COUNT
    categories = {
        key: term.name
        for key, term in zip(design.keys, design.terms, strict=True)
        if term.term_kind == "category"
    }

    def estimate_bytes(count: int, levels: dict[str, int]) -> int:
        return count * (
            fixed_row_bytes
            + 8 * _estimate_column_count(design, {categories[k]: levels[k] for k in categories})
        )

    column_count = _estimate_column_count(design, dict.fromkeys(categories.values(), 2))
    max_bytes = estimate_bytes(row_count, dict.fromkeys(categories, _limits.LEVELS.maximum))
    if fits_in_memory(max_bytes):
        return PartitionPlan(
            frames=[source],
            key=None,
            row_count=row_count,
            estimated_bytes=max_bytes,
            design_width=column_count,
        )
    # An id passed as a covariate exceeds the level limit in the sample, before a full read.
    head = collect_query(source.lazy().head(SAMPLE_ROW_COUNT), source)
    levels = {
        key: len(collect_levels(head, key, name, _limits.LEVELS, None))
        for key, name in categories.items()
    }
    if fits_in_memory(estimate_bytes(row_count, {key: 4 * n for key, n in levels.items()})):
        return PartitionPlan(
            frames=[source],
            key=None,
            row_count=row_count,
            estimated_bytes=estimate_bytes(row_count, levels),
            design_width=column_count,
        )
    counted_keys = [key for key in (*categories, "cluster") if key in read_plan.raw_columns]
    cardinality_expressions = {key: pl.col(key).hash().approx_n_unique() for key in counted_keys}
    if head.hash_rows().n_unique() < 0.75 * head.height:
        cardinality_expressions["distinct"] = pl.struct(pl.all()).hash().approx_n_unique()
    cardinalities = (
        collect_query(source.lazy().select(**cardinality_expressions), source).row(0, named=True)
        if cardinality_expressions
        else {}
    )
    levels = {key: min(cardinalities[key], _limits.LEVELS.maximum) for key in categories}
    has_many_clusters = cardinalities.get("cluster", 0) > 2 * _limits.JACKKNIFE_CLUSTERS.maximum
    if (
        "distinct" in cardinalities
        and estimate_bytes(2 * cardinalities["distinct"], levels) <= budget
    ):
        source, row_count = (
            source.lazy().group_by(*read_plan.raw_columns).len(COPIES),
            cardinalities["distinct"],
        )
    return PartitionPlan(
        frames=[source],
        key="cluster" if has_many_clusters else None,
        row_count=row_count,
        estimated_bytes=estimate_bytes(row_count, levels),
        design_width=column_count,
    )


def _estimate_column_count(design: Design, levels: dict[str, int]) -> int:
    """Estimate the column count of the design after its levels and knots are fitted."""
    column_count = 0
    for term in design.terms:
        basis = term.basis
        if basis is None:
            column_count += levels.get(term.name, 1)
            continue
        if isinstance(basis, Spline) and basis.needs_data:
            basis_column_count = basis.knots if isinstance(basis.knots, int) else 10
        else:
            basis_column_count = len(basis.labels)
        column_count += basis_column_count * (levels[basis.by] if basis.by else 1)
    return column_count
