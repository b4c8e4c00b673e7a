"""The options of `fit_rate`, and their resolution against a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import numpy as np

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset, require_events
from polars_cyclic._data.strata import Stratification
from polars_cyclic._data.time_design import bind_time_terms
from polars_cyclic._design.design import Design
from polars_cyclic._design.scaling import ColumnScaling, DesignMoments
from polars_cyclic._design.selection import find_aic_terms
from polars_cyclic._errors import ArgumentError, DataError, FitError, require_choice
from polars_cyclic._inference.covariance import Variance, validate_variance
from polars_cyclic._models.frailty.estimate import Frailty, validate_frailty
from polars_cyclic._models.parameters import ParameterLayout
from polars_cyclic._models.rate.model import RateSpec
from polars_cyclic._models.rate.spell_parts import TimeCells
from polars_cyclic._models.rate.stratified_reader import get_baseline_types
from polars_cyclic._models.rate.time_terms import RateTimeTerms
from polars_cyclic._time.cycle import Cycle, IntoCycle, convert_span_to_ticks, to_cycle
from polars_cyclic._time.resolved_cycle import resolve_cycle

type IntoCycles = IntoCycle | Mapping[Any, IntoCycle | None] | None
type Ties = Literal["breslow", "efron"]
type RiskSets = Literal["auto", "calendar", "pooled"]
type Estimand = Literal["survivors", "marginal"]


@dataclass(frozen=True, eq=False, kw_only=True)
class RateOptions:
    cycle: IntoCycles
    ties: Ties
    risk_sets: RiskSets
    variance: Variance
    resolution: str | float | timedelta | None
    frailty: Frailty = None
    estimand: Estimand = "survivors"

    def validate_model(self, history_spec: EventHistorySpec, design: Design) -> None:
        require_choice("ties", self.ties, ("breslow", "efron"))
        require_choice("risk_sets", self.risk_sets, ("auto", "calendar", "pooled"))
        validate_variance(self.variance)
        require_choice("estimand", self.estimand, ("survivors", "marginal"))
        validate_frailty(self.frailty, history_spec.event_schema.id, self.variance)
        if self.frailty is not None and self.ties == "efron":
            raise ArgumentError(
                'ties="efron" has no full likelihood, which a frailty needs', 'use ties="breslow"'
            )
        if history_spec.event_schema.input_format == "counts":
            raise DataError("fit_rate needs event times, and these are counts", "use fit_intensity")
        if self.cycle is None and self.risk_sets == "pooled":
            raise ArgumentError('risk_sets="pooled" compares cycles, so it needs a cycle')
        for term_index in find_aic_terms(design):
            raise ArgumentError(
                f'{design.terms[term_index].name} has knots="aic", which fit_rate does not select',
                "give a number of knots, and rank the fits with cy.compare",
            )
        time = history_spec.event_schema.time
        for term in design.terms:
            if term.basis is None and time in term.variable.input_columns:
                raise FitError(
                    f"{term.name} depends on the event time {time!r}, and has no value "
                    "between events",
                    f'use a basis such as cy.Steps({time!r}, "1w", 7), cy.Holidays, or '
                    "with_time_covariates",
                )

    def validate_estimand(
        self,
        history_spec: EventHistorySpec,
        model_columns: ModelColumns,
        stratification: Stratification | None,
    ) -> None:
        if self.estimand == "survivors":
            if model_columns.passthrough_columns:
                raise ArgumentError('`censoring_by` applies only to estimand="marginal"')
            return
        if history_spec.terminal is None:
            raise ArgumentError(
                'estimand="marginal" needs terminal events', "describe the history with terminal="
            )
        design, row_columns = bind_time_terms(history_spec, model_columns)
        unsupported = {
            "a cycle": self.cycle is not None,
            "terms of time": len(row_columns.design.terms) < len(design.terms),
            'ties="efron"': self.ties == "efron",
            "a frailty": self.frailty is not None,
            f"variance={self.variance!r}": self.variance in ("model", "jackknife"),
            'cy.EventNumber or time_scale="since_event"': stratification is not None
            and (
                stratification.event_number is not None
                or stratification.time_scale == "since_event"
            ),
        }
        if names := [name for name, is_given in unsupported.items() if is_given]:
            raise ArgumentError(
                f'estimand="marginal" is not available with {" or ".join(names)}',
                "it models the mean count since a common start, with a sandwich variance",
            )


def build_spec(
    dataset: Dataset, options: RateOptions, time_terms: RateTimeTerms | None = None
) -> RateSpec:
    model_columns, summary = dataset.read_plan.model_columns, dataset.summary
    require_events(summary)
    types, type_indices = get_baseline_types(dataset)
    type_cycles = _resolve_cycles(options.cycle, types)
    cycles = tuple(type_cycles[index] for index in type_indices)
    is_pooled = options.risk_sets == "pooled"
    is_pooled |= options.risk_sets == "auto" and time_terms is not None and any(cycles)
    design, event_sums, is_binary = (
        model_columns.design,
        summary.event_column_sums,
        summary.is_binary,
    )
    scaling = ColumnScaling.from_moments(design, summary.moments)
    time_columns, observed_z = np.zeros(0, np.intp), np.zeros((0, 0))
    if time_terms is not None:
        cells = time_terms.build_cells(summary.first_tick, summary.last_tick)
        cell_events, overlaps = dataset.blocks.sum(_count_by_cell, time_terms, cells)
        design, observed_z = time_terms.design, cells.z[:, overlaps > 0]
        is_time = np.array([t.depends_on_time(time_terms.time_column) for t in design.column_terms])
        time_columns, order = np.flatnonzero(is_time), is_time.argsort(kind="stable").argsort()
        event_sums = np.concatenate([event_sums, cell_events @ cells.z.T], axis=1)[:, order]
        is_binary = np.append(is_binary, (observed_z == (observed_z > 0)).all(axis=1))[order]
        moments = DesignMoments.from_matrix(time_terms.time_design, observed_z)
        time_scaling = ColumnScaling.from_moments(time_terms.time_design, [moments])
        scaling = ColumnScaling.concatenate([scaling, time_scaling]).select_columns(order)
    is_of_type = np.arange(len(type_cycles))[:, None] == type_indices
    parameters = ParameterLayout.from_event_counts(
        design, is_of_type @ summary.event_counts, is_of_type @ event_sums, is_binary
    )
    spec = RateSpec(
        cycles=cycles,
        ties=options.ties,
        risk_sets="pooled" if is_pooled else "calendar",
        resolution=_resolve_resolution(options.resolution, cycles, dataset),
        parameters=parameters.select_types(type_indices),
        scaling=scaling,
        offset_centre=max(dataset.blocks.map(_find_max_offset)) if model_columns.offset else 0.0,
        time_columns=tuple(time_columns.tolist()),
        estimand=options.estimand,
    )
    unobserved_levels = tuple(
        level
        for level in sorted(set().union(*spec.parameters.zero_event_levels))
        if level[0] in spec.time_columns
        and not spec.time_subset.mark_level_rows((level,), observed_z).any()
    )
    return replace(spec, unobserved_levels=unobserved_levels)


def _count_by_cell(
    block: EventBlock, time_terms: RateTimeTerms, cells: TimeCells
) -> tuple[Array, Array]:
    """Return the events by event type and cell, and the number of spells that overlap each cell."""
    size, events = len(cells.start), []
    changes = np.zeros(size + 1, np.int64)
    for data in block.event_types:
        key = time_terms.compute_keys(data.time_key, data.z)
        event_cell = cells.locate_cells(key.take(data.event_spell), data.event_time, "left")
        events.append(sum_by_index(event_cell, data.event_count, size))
        changes += np.bincount(cells.locate_cells(key, data.start, "right"), minlength=size + 1)
        changes -= np.bincount(cells.locate_cells(key, data.stop, "left") + 1, minlength=size + 1)
    return np.array(events), changes[:-1].cumsum()


def _resolve_cycles(cycle: IntoCycles, types: tuple[Any, ...] | None) -> tuple[Cycle | None, ...]:
    cycle_by_type = [cycle] * len(types or (None,))
    if isinstance(cycle, Mapping):
        if types is None or set(types) - set(cycle):
            raise ArgumentError(f"`cycle` must have an entry for each event type: {types}")
        cycle_by_type = [cycle[event_type] for event_type in types]
    return tuple(
        None if type_cycle is None or isinstance(type_cycle, Mapping) else to_cycle(type_cycle)
        for type_cycle in cycle_by_type
    )


def _find_max_offset(block: EventBlock) -> float:
    return max(float(data.offset.max(initial=-np.inf)) for data in block.event_types)


def _resolve_resolution(
    resolution: str | float | timedelta | None, cycles: Sequence[Cycle | None], dataset: Dataset
) -> float | None:
    if resolution is None:
        return None
    axis, summary = dataset.read_plan.axis, dataset.summary
    step = convert_span_to_ticks(resolution, axis, "resolution")
    for cycle in cycles:
        length = (
            summary.last_tick - summary.first_tick
            if cycle is None
            else resolve_cycle(cycle, axis).length
        )
        _limits.BASELINE_STEPS.check_count(length / step, "use a coarser resolution")
    return step
