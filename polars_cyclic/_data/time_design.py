"""Terms of time in an event model: separating them from the row terms, and fitting their encoding.

A fit calls `bind_time_terms`, opens the history with the row terms, and then calls
`fit_time_encoding`.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, search_sorted, sort_unique
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.event_positions import compute_positions, tally_event_positions
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_columns import read_time_columns
from polars_cyclic._data.time_covariate_reader import read_time_covariates
from polars_cyclic._data.time_covariate_table import (
    is_time_basis,
    select_row_terms,
    select_time_covariate_terms,
)
from polars_cyclic._data.time_covariates import TimeCovariates, TimeCovariateSchema
from polars_cyclic._data.windows import excludes_start
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design, Term
from polars_cyclic._design.interactions import convert_to_group_curves, mark_time_interactions
from polars_cyclic._design.knots import sum_by_key
from polars_cyclic._design.selection import replace_basis, set_fixed_knot_counts
from polars_cyclic._design.steps import Steps
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import get_schema
from polars_cyclic._time.cycle import convert_span_to_ticks

# For the memory estimate: the columns of a term whose knots or levels are not yet known.
_TYPICAL_TERM_WIDTH = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeEncoding:
    design: Design
    """All terms, with their levels and knots."""
    position_tallies: dict[int, tuple[Array, Array]]
    """By term index: the distinct positions and counts from which a time term was fitted."""
    covariates: TimeCovariates | None
    is_row_observed: Array
    """Which rows of the time covariates overlap some exposure."""

    def encode_covariates(self) -> TimeCovariates | None:
        """Return the time covariates with the levels and knots of `design`."""
        if self.covariates is None:
            return None
        return self.covariates.encode_terms(select_time_covariate_terms(self.design))


def bind_time_terms(
    history_spec: EventHistorySpec, columns: ModelColumns
) -> tuple[Design, ModelColumns]:
    """Return all terms with the time covariates marked, and the columns to open the history with.

    Those have only the row terms. They hold the time covariates, if some term reads them.
    """
    design, table, covariates = columns.design, history_spec.time_covariates, None
    time_column = history_spec.event_schema.time
    design = _match_step_closures(design, history_spec)
    has_interactions = any(term.components for term in design.terms)
    if has_interactions:
        frames = [history_spec.exposure_rows] + ([] if table is None else [table.frame])
        dtypes = {name: dtype for frame in frames for name, dtype in get_schema(frame).items()}
        design = convert_to_group_curves(design, pl.Schema(dtypes))
    if table is None and has_interactions:
        design = mark_time_interactions(design, time_column)
    if table is not None:
        exposure_schema = get_schema(history_spec.exposure_rows)
        design = table.mark_terms(design, exposure_schema, time_column)
        design = mark_time_interactions(design, time_column)
        table_columns = set(get_schema(table.frame)) - set(exposure_schema)
        for role in ("weights", "offset", "cluster"):
            if names := table_columns.intersection(
                getattr(getattr(columns, role), "input_columns", ())
            ):
                raise ArgumentError(
                    f"`{role}` reads {min(names)!r} from the time covariates, which only terms can",
                    f"use it as a covariate, or give `{role}` a column of the exposure",
                )
        if (covariate_terms := select_time_covariate_terms(design)).terms:
            is_strict = not columns.report_all_issues
            axis = read_time_columns(
                history_spec, columns.origin, strict=is_strict, fitted_axis=columns.fitted_axis
            ).axis
            max_gap = (
                None
                if table.max_gap is None
                else convert_span_to_ticks(table.max_gap, axis, "max_gap")
            )
            schema = TimeCovariateSchema(time=table.time, on=table.on, max_gap=max_gap)
            covariates = read_time_covariates(table.frame, schema, covariate_terms, axis)
    row_terms = select_row_terms(design, time_column)
    column_count = sum(
        len(term.basis.labels) if term.basis and term.basis.is_indicator else _TYPICAL_TERM_WIDTH
        for term in design.terms
        if term.depends_on_time(time_column)
    )
    return design, replace(
        columns, design=row_terms, time_covariates=covariates, time_column_count=column_count
    )


def fit_time_encoding(design: Design, dataset: Dataset) -> TimeEncoding:
    """Fit the levels and knots of the time terms. `knots="aic"` gets the fixed default count."""
    read_plan = dataset.read_plan
    covariates, is_row_observed = read_plan.model_columns.time_covariates, np.zeros(0, bool)
    encoded = {term.name: term for term in read_plan.model_columns.design.terms}
    tallies: dict[str, tuple[Array, Array]] = {}
    if covariates is not None:
        is_row_observed = dataset.blocks.sum(_count_row_overlaps, covariates) > 0
        is_row_observed &= covariates.row_issue.is_null().to_numpy()
        values = covariates.values.filter(is_row_observed)
        covariate_design = set_fixed_knot_counts(covariates.design).fit_encoding(values)
        for key, term in zip(covariate_design.keys, covariate_design.terms, strict=True):
            encoded[term.name] = term
            if term.basis is not None:
                tallies[term.name] = sum_by_key(values[key].to_numpy(), None)
    for term in set_fixed_knot_counts(design).terms:
        if term.basis is not None and is_time_basis(term, read_plan.event_schema.time):
            basis = term.basis.bind_time_axis(read_plan.axis)
            if basis.needs_data:
                tally = _tally_exposed_positions if basis.is_indicator else tally_event_positions
                tallies[term.name] = tally(dataset, basis)
                basis = basis.fit_position_counts(*tallies[term.name])
            levels = encoded[basis.by].levels if basis.by else ()
            encoded[term.name] = replace(term, basis=basis, levels=levels)
    terms: tuple[Term, ...] = tuple(encoded[term.name] for term in design.terms)
    type_count = len(read_plan.types or (None,))
    _limits.COEFFICIENTS.check_count(
        sum(len(term.column_names) * (1 if term.shared else type_count) for term in terms),
        "move terms to shared=, or use fewer terms, levels or knots",
    )
    return TimeEncoding(
        design=Design(terms=terms),
        position_tallies={design.get_term_index(name): tally for name, tally in tallies.items()},
        covariates=covariates,
        is_row_observed=is_row_observed,
    )


def _match_step_closures(design: Design, history_spec: EventHistorySpec) -> Design:
    event_schema = history_spec.event_schema
    for term_index, term in enumerate(design.terms):
        if isinstance(term.basis, Steps) and is_time_basis(term, event_schema.time):
            dtype = get_schema(history_spec.events).get(event_schema.time)
            if dtype is not None and (dtype.is_numeric() or dtype == pl.Duration):
                is_closed_right = excludes_start(event_schema.closed, dtype)
                basis = term.basis.match_exposure_closure(
                    "right" if is_closed_right else "left", dtype
                )
                design = replace_basis(design, term_index, basis)
    return design


def _count_row_overlaps(block: EventBlock, covariates: TimeCovariates) -> Array:
    counts = np.zeros(len(covariates.start), np.int64)
    for spells in block.event_types:
        assert spells.time_key is not None
        counts += covariates.count_overlaps(spells.time_key, spells.start, spells.stop)
    return counts


def _tally_exposed_positions(dataset: Dataset, basis: Basis) -> tuple[Array, Array]:
    """Return the distinct positions of a piecewise-constant basis at times with exposure."""
    first, last = dataset.summary.first_tick, dataset.summary.last_tick
    jumps = basis.list_jump_ticks(first, last)
    assert jumps is not None
    starts = sort_unique(np.append(jumps, first))
    is_exposed = dataset.blocks.sum(_count_period_overlaps, starts) > 0
    (positions,) = compute_positions((basis,), dataset.read_plan.axis, starts[is_exposed])
    return sum_by_key(positions, None)


def _count_period_overlaps(block: EventBlock, starts: Array) -> Array:
    changes = np.zeros(len(starts) + 1, np.int64)
    for spells in block.event_types:
        first, end = (
            search_sorted(starts[1:], spells.start, "right"),
            search_sorted(starts, spells.stop, "left"),
        )
        changes += np.bincount(first, minlength=len(changes)) - np.bincount(
            end, minlength=len(changes)
        )
    return changes.cumsum()[:-1]
