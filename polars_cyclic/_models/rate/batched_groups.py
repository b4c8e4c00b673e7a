"""Many small rate models in one pass, for `by=`.

The cost of a small fit is overhead, so the groups share one read, one grid and one solver run.
A group that needs more than the plain fit is omitted, and the caller fits it separately.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, search_sorted, sum_by_index
from polars_cyclic._data.cycle_scales import validate_cycles
from polars_cyclic._data.empty_stretches import screen_group_ends
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import Dataset, DataSource, EventReader, open_history
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._errors import CyclicError
from polars_cyclic._execution.blocks import LocalBlocks
from polars_cyclic._execution.config import get_config
from polars_cyclic._execution.progress import track_items
from polars_cyclic._frames import select_column
from polars_cyclic._inference.covariance import select_variance_method
from polars_cyclic._inference.covariance_batch import estimate_batch_covariances
from polars_cyclic._inference.solver import maximise_batch
from polars_cyclic._models.rate.cluster_scores import tabulate_cluster_scores
from polars_cyclic._models.rate.estimate import RateFitStatistics, assemble_fit
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._models.rate.likelihood import PartialLikelihood
from polars_cyclic._models.rate.model import RateModel, RateSpec
from polars_cyclic._models.rate.risk_dataset import index_block
from polars_cyclic._models.rate.risk_grid import RiskGrid, find_event_points, find_spell_points
from polars_cyclic._models.rate.segments import GroupSegments
from polars_cyclic._models.rate.specification import RateOptions, build_spec

_GROUP_ID_COLUMN = "polars_cyclic group and id"
_MAX_GROUP_ROWS, _MAX_COLUMNS, _ROW_BYTES = 5_000, 8, 2_000
_MAX_BATCH_ROWS = 500_000


def fit_groups_in_batch(
    history_specs: Sequence[EventHistorySpec], model_columns: ModelColumns, options: RateOptions
) -> dict[int, FittedRateModel]:
    """Return the fits that can be batched, keyed by their index in `history_specs`."""
    variables = [t.variable for t in model_columns.design.terms] + [
        model_columns.weights,
        model_columns.offset,
        history_specs[0].count,
        history_specs[0].terminal,
    ]
    is_supported = all(
        term.basis is None for term in model_columns.design.terms
    ) and model_columns.role_variables.keys() <= {"weights", "offset"}
    is_supported &= all(variable is None or variable.is_row_wise for variable in variables)
    is_supported &= options.risk_sets != "pooled" and options.variance != "jackknife"
    is_supported &= history_specs[0].time_covariates is None and options.frailty is None
    is_supported &= options.estimand == "survivors"
    if (
        not is_supported
        or history_specs[0].event_schema.id is None
        or history_specs[0].outside == "drop"
    ):
        return {}
    sizes = {
        group_index: history_spec.events.height + history_spec.exposure_rows.height
        for group_index, history_spec in enumerate(history_specs)
        if isinstance(history_spec.events, pl.DataFrame)
        and isinstance(history_spec.exposure_rows, pl.DataFrame)
    }
    small_sizes = {index: size for index, size in sizes.items() if size < 2 * _MAX_GROUP_ROWS}
    max_rows = min(_MAX_BATCH_ROWS, get_config().budget / _ROW_BYTES)
    batches: list[list[int]] = []
    row_count = math.inf
    for index, size in small_sizes.items():
        if row_count + size > max_rows:
            batches.append([])
            row_count = 0
        batches[-1].append(index)
        row_count += size
    fits: dict[int, FittedRateModel] = {}
    for indices in track_items(batches, len(batches), "batches of groups"):
        if len(indices) < 2 or get_config().client is not None:
            continue
        specs = [history_specs[index] for index in indices]
        with (
            suppress(CyclicError),  # The separate fit of the invalid group reports the error.
            open_history(_concatenate_histories(specs), model_columns, "fit_rate") as dataset,
        ):
            fits |= {indices[i]: fit for i, fit in _fit_batch(dataset, specs, options).items()}
    return fits


def _concatenate_histories(history_specs: Sequence[EventHistorySpec]) -> EventHistorySpec:
    """Return one history whose ids are prefixed with the index of their group."""
    subject = select_column(history_specs[0].event_schema.id or "")

    def stack_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
        group = pl.Series(np.repeat(np.arange(len(frames)), [frame.height for frame in frames]))
        combined = pl.concat(frames, rechunk=True)
        return combined.with_columns(
            pl.format("{} {}", pl.lit(group), subject).alias(_GROUP_ID_COLUMN)
        )

    events = stack_frames(
        [
            history_spec.events
            for history_spec in history_specs
            if isinstance(history_spec.events, pl.DataFrame)
        ]
    )
    exposures = [
        history_spec.exposure
        for history_spec in history_specs
        if isinstance(history_spec.exposure, pl.DataFrame)
    ]
    event_schema = replace(history_specs[0].event_schema, id=_GROUP_ID_COLUMN)
    return replace(
        history_specs[0],
        event_schema=event_schema,
        events=events,
        exposure=stack_frames(exposures) if exposures else None,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _GroupTotals:
    """Arrays indexed by group."""

    subjects: Array
    events: Array
    sums: Array
    """`RateModel.type_totals`, with shape (event types, 3, groups)."""
    is_regular: Array
    """Whether every type has events at every level, so that all coefficients are free."""


def _fit_batch(
    dataset: Dataset, history_specs: Sequence[EventHistorySpec], options: RateOptions
) -> dict[int, FittedRateModel]:
    spec, blocks = build_spec(dataset, options), dataset.blocks.gather()
    if (
        len(blocks) > 1
        or len(spec.scaling.centre) > _MAX_COLUMNS
        or not spec.parameters.free_mask.all()
    ):
        return {}
    validate_cycles(dataset, spec.cycles)
    (block,), group_count = blocks, len(history_specs)
    groups = GroupSegments(
        group=block.ids.str.extract(r"^(\d+)").cast(pl.Int64).to_numpy(), group_count=group_count
    )
    totals = _sum_by_group(block, groups, dataset)
    is_accepted = totals.is_regular & (totals.subjects > len(spec.parameters.free_mask) + 1)
    assert groups.group is not None
    if dataset.read_plan.since is None or dataset.read_plan.until is None:
        is_accepted &= ~screen_group_ends(block, groups.group, group_count, dataset.read_plan.axis)
    if not is_accepted.any():
        return {}
    event_types, grids = zip(
        *(_concatenate_group_axes(data, groups, spec) for data in block.event_types), strict=True
    )
    ranked_block = replace(block, event_types=event_types)
    indexed_block = index_block(ranked_block, grids, spec, {block.fingerprint: 0})
    indexed_block = replace(indexed_block, groups=groups)
    likelihood = PartialLikelihood(
        LocalBlocks([indexed_block], dataset.blocks.spill), grids, spec.parameter_indices
    )
    solution = maximise_batch(likelihood, np.zeros((group_count, len(spec.parameters.free_mask))))
    information, scale = (
        solution.evaluation.information,
        np.sqrt(likelihood.gram_diagonal.clip(1e-300)),
    )
    with np.errstate(all="ignore"):
        eigenvalues = np.linalg.eigvalsh(
            np.nan_to_num(information / scale[:, None] / scale[..., None])
        )
        tables = tabulate_cluster_scores(indexed_block, likelihood.compute_residual_terms())
    is_accepted &= solution.converged & (eigenvalues > 1e-4).all(axis=1)
    if not is_accepted.any():
        return {}
    cluster_groups = np.zeros(block.cluster_count, np.intp)
    for data in block.event_types:
        cluster_groups[data.cluster] = groups.group[data.subject]
    level_information = np.column_stack(
        [sum_by_index(cluster_groups, table.information, group_count) for table in tables]
    )
    unscaling_matrix = spec.parameters.build_unscaling_matrix(spec.scaling.transform)
    covariances = estimate_batch_covariances(
        select_variance_method(options.variance, block.cluster_count),
        tables,
        np.where(is_accepted, is_accepted.cumsum() - 1, -1)[cluster_groups],
        information=information[is_accepted],
        level_information=level_information[is_accepted],
        report=unscaling_matrix,
    )

    read_plan, config, fits = dataset.read_plan, get_config(), {}
    for group, covariance in zip(np.flatnonzero(is_accepted).tolist(), covariances, strict=True):
        group_totals = totals.sums[..., group]
        model = RateModel.from_estimate(
            spec, solution.estimate[group], covariance, group_totals, {}
        )
        subjects = int(totals.subjects[group])
        counts = RateFitStatistics(
            subject_count=subjects,
            cluster_count=subjects,
            event_count=int(totals.events[group]),
            dropped_event_count=0,
            log_likelihood=float(solution.evaluation.value[group]),
            iterations=int(solution.iteration_counts[group]),
        )
        # The group's rows are a private copy, so they need no fingerprint.
        source = DataSource(
            reader=EventReader(history_spec=history_specs[group]),
            model_columns=read_plan.model_columns,
            types=read_plan.types,
            fingerprint=None,
            config=config,
        )
        fits[group] = assemble_fit(
            model,
            covariance,
            unscaling_matrix,
            counts,
            source,
            read_plan.axis,
            read_plan.model_columns.design,
        )
    return fits


def _sum_by_group(block: EventBlock, groups: GroupSegments, dataset: Dataset) -> _GroupTotals:
    assert groups.group is not None
    group_count, design = groups.group_count, dataset.read_plan.model_columns.design
    events, sums, is_regular = (
        np.zeros(group_count),
        [],
        np.ones(group_count, bool),
    )
    is_present = np.zeros(len(block.ids))
    for data in block.event_types:
        group, spell_events = groups.group[data.subject], data.count_events_by_spell()
        is_present[data.subject] = 1
        observed = sum_by_index(group, spell_events, group_count)
        events, is_regular = events + observed, is_regular & (observed > 0)
        event_times = sum_by_index(data.event_spell, data.event_time * data.event_count, len(group))
        spell_totals = np.array([spell_events, data.stop - data.start, event_times])
        sums.append(sum_by_index(group, data.weight * spell_totals, group_count))
        for term, span in zip(design.terms, design.column_slices, strict=True):
            if term.term_kind == "category" or dataset.summary.is_binary[span].all():
                levels = sum_by_index(group, data.z[span] * spell_events, group_count)
                is_regular &= (levels > 0).all(axis=0) & (levels.sum(axis=0) < observed)
    return _GroupTotals(
        subjects=sum_by_index(groups.group, is_present, group_count),
        events=events,
        sums=np.array(sums),
        is_regular=is_regular,
    )


def _concatenate_group_axes(
    data: EventTypeData, groups: GroupSegments, spec: RateSpec
) -> tuple[EventTypeData, RiskGrid]:
    """Replace times by ranks on one axis, on which the groups occupy consecutive ranges."""
    assert groups.group is not None
    use_efron = spec.ties == "efron"
    find_points = find_event_points if use_efron else find_spell_points
    (times,) = find_points([data], [TimeScale()])
    span = len(times) + 1
    shift = groups.group[data.subject] * span
    ranked = replace(
        data,
        start=search_sorted(times, data.start, "right") + shift,
        stop=search_sorted(times, data.stop, "right") + shift,
        event_time=search_sorted(times, data.event_time, "left") + 1 + shift[data.event_spell],
    )
    (points,) = find_points([ranked], [TimeScale()])
    return ranked, RiskGrid(
        time_scale=TimeScale(),
        points=points,
        has_tie_groups=use_efron,
        segments=replace(groups, group=np.append(points // span, 0)),
    )
