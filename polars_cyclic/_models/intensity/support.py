"""Steps and levels of time terms without events or without exposure, and unobserved phases.

A level with exposure but no events has a rate of 0, which no finite coefficient gives. Its column
keeps a fixed coefficient whose exponential is 0, and the other coefficients are fitted as usual.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.event_positions import compute_positions
from polars_cyclic._data.source import Dataset
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design, Term
from polars_cyclic._design.support import (
    COMPLETE_SUPPORT,
    PHASE_BIN_COUNT,
    LevelState,
    TermSupport,
    find_phase_bins,
)
from polars_cyclic._errors import FitError
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.intensity.spell_batches import IntensityBlock

# A level with less than this fraction of its curve's exposure counts as unobserved. An event
# exactly on a datetime stop gives the next step one tick of exposure.
_MIN_EXPOSURE_FRACTION = 1e-8
_ROUNDING_TOLERANCE = 1e-10


def find_level_support(spec: IntensitySpec, blocks: Blocks[IntensityBlock]) -> IntensitySpec:
    """Return `spec` with its empty levels fixed and its references moved; itself if none is empty.

    If a reference has moved, the result is still unfixed, and needs another call.
    """
    terms = list(_iter_level_terms(spec))
    if not terms:
        return spec
    events = blocks.sum(_sum_by_level, False)
    curves = {term.name: _get_curve_parameters(spec, term) for term, _ in terms}
    has_events = {name: _select_levels(events, rows) > 0 for name, rows in curves.items()}
    if all(has_events[name][(rows >= 0).all(axis=2)].all() for name, rows in curves.items()):
        return spec
    moved = {t.name: _move_reference(t, has_events[t.name]) for t, _ in terms}
    design_terms = tuple(moved.get(term.name, term) for term in spec.design.terms)
    if design_terms != spec.design.terms:
        return spec.replace_design(Design(terms=design_terms))
    exposure, supports = blocks.sum(_sum_by_level, True), dict(spec.supports)
    is_fixed = np.zeros(len(spec.parameters.free_mask), bool)
    for term, _ in terms:
        time, is_fitted = _select_levels(exposure, curves[term.name]), has_events[term.name]
        is_observed = time > _MIN_EXPOSURE_FRACTION * time.sum(axis=2, keepdims=True)
        states = np.where(is_fitted, LevelState.ESTIMATED, LevelState.ONLY_ZEROS)
        states[~is_observed] = LevelState.UNOBSERVED
        # A type or group without any events has a rate of 0 already.
        states[~is_fitted.any(axis=2)] = LevelState.ESTIMATED
        coefficients = spec.parameters.index[:, spec.get_term_columns(term)]
        is_empty = ~is_fitted[:, :, 1:] & is_fitted.any(axis=2, keepdims=True)
        is_fixed[coefficients[is_empty]] = True
        if states.any():
            supports[term.name] = tuple(
                tuple(TermSupport(level_states=tuple(row)) for row in table)
                for table in states.tolist()
            )
    return replace(spec, parameters=spec.parameters.fix_parameters(is_fixed), supports=supports)


def _iter_level_terms(spec: IntensitySpec) -> Iterator[tuple[Term, slice]]:
    """Yield the time terms that have levels, each with its columns among the time columns."""
    basis_slices = iter(spec.time_terms.basis_slices)
    start = spec.time_terms.basis_slices[-1].start
    for term in spec.design.terms:
        if term.is_time_covariate:
            span = slice(start, start := start + len(term.column_names))
            if term.term_kind == "category":
                yield term, span
        elif term.basis is not None and term.depends_on_time(spec.time_column):
            span = next(basis_slices)
            if term.basis.is_indicator:
                yield term, span


def _get_curve_parameters(spec: IntensitySpec, term: Term) -> Array:
    """Return the parameter indices of a term, (event types, groups, columns)."""
    return np.asarray(
        spec.coefficient_parameters[spec.parameters.index[:, spec.get_term_columns(term)]]
    )


def _select_levels(sums: Array, parameters: Array) -> Array:
    """Arrange the result of `_sum_by_level` as (event types, groups, reference + columns)."""
    levels = np.concatenate([sums[0, parameters[:, :, :1]], sums[1, parameters]], axis=2)
    return np.asarray(levels * (parameters[:, :, :1] >= 0))


def _sum_by_level(block: IntensityBlock, sums_exposure: bool) -> Array:
    """Sum the events or the exposure of each level, with shape (2, parameters).

    Row 1 has the level of each column. Row 0 has the reference level, at its curve's first column.
    """
    context, spec = block.context, block.context.spec
    sums, slope_count = np.zeros((2, spec.parameter_count)), spec.baseline.slope_count
    for batch in block.batches:
        totals, columns = batch.events.counts, batch.events.sums[slope_count:].sum(axis=1)
        if sums_exposure or context.is_interval_censored:
            # An inspection count supports every level that its row overlaps.
            totals = batch.intervals.length if sums_exposure else totals
            coefficients = np.zeros((1, len(batch.events.sums)))
            columns = context.get_rule(batch).integrate(coefficients).mean[0, slope_count:] @ totals
        columns = columns * spec.time_terms.scaling.scale
        indices = batch.parameter_indices[len(batch.z) + slope_count :]
        for _, span in _iter_level_terms(spec):
            if indices[span.start] >= 0:
                levels = np.append(totals.sum() - columns[span].sum(), columns[span])
                levels[levels < _ROUNDING_TOLERANCE * totals.sum()] = 0
                sums[0, indices[span.start]] += levels[0]
                sums[1, indices[span]] += levels[1:]
    return sums


def _move_reference(term: Term, has_events: Array) -> Term:
    """Return `term` with a reference level that has events in each of its curves."""
    is_common = has_events[has_events.any(axis=2)].all(axis=0)
    moved = term if is_common[0] else term.move_reference(int(is_common.argmax()))
    if not is_common[0] and (not is_common.any() or moved is term):
        raise FitError(
            f"the coefficients of {term.name} are infinite: it has no reference level in which "
            "every event type and group has events",
            "move the term to shared=, use fewer steps, or fit the types or groups separately",
            code="infinite_coefficient",
        )
    return moved


def find_phase_support(spec: IntensitySpec, dataset: Dataset) -> IntensitySpec:
    """Return `spec` with the arcs of its smooth periodic terms at which nobody was at risk."""
    supports = dict(spec.supports)
    for basis_index, basis in enumerate(spec.time_terms.bases):
        if basis.cycle is None or basis.is_indicator:
            continue
        is_occupied = dataset.blocks.sum(_count_phase_overlaps, spec, basis_index) > 0
        if spec.design.terms[spec.design.get_term_index(basis.name)].shared:
            is_occupied[:] = is_occupied.any(axis=0)
        if not is_occupied.all():
            supports[basis.name] = tuple(
                tuple(COMPLETE_SUPPORT.with_occupied_bins(basis, row) for row in table)
                for table in is_occupied
            )
    return spec if supports == spec.supports else replace(spec, supports=supports)


def _count_phase_overlaps(block: EventBlock, spec: IntensitySpec, basis_index: int) -> Array:
    """Return (event types, groups, phase bins), positive where some spell overlaps the bin."""
    basis, group_count = spec.time_terms.bases[basis_index], len(spec.curve_columns[basis_index])
    counts = np.zeros((len(block.event_types), group_count, PHASE_BIN_COUNT), np.int32)
    for table, spells in zip(counts, block.event_types, strict=True):
        groups = spec.compute_curve_groups(spells.z)[basis_index]
        length = (spells.stop - spells.start) / basis.resolved_cycle.length
        table[groups[length >= 1]] = 1
        if len(rows := np.flatnonzero(table[groups, 0] == 0)):
            first, end = _find_bin_ranges(basis, spells.start[rows], spells.stop[rows])
            size, offsets = 2 * PHASE_BIN_COUNT + 1, groups[rows] * (2 * PHASE_BIN_COUNT + 1)
            changes = np.bincount(offsets + first, minlength=group_count * size)
            changes -= np.bincount(offsets + end, minlength=group_count * size)
            overlaps = changes.reshape(group_count, size).cumsum(axis=1)[:, :-1]
            table += overlaps.reshape(group_count, 2, -1).any(axis=1)
    return counts


def _find_bin_ranges(basis: Basis, start: Array, stop: Array) -> tuple[Array, Array]:
    """Return the first phase bin of each spell and the end of its bins, over two cycles."""
    cycle = basis.resolved_cycle
    last = stop - int(cycle.axis.is_calendar)
    (phases,) = compute_positions((basis,), cycle.axis, np.concatenate([start, last]))
    first_bin, last_bin = find_phase_bins(phases).reshape(2, -1)
    # The elapsed time decides whether the spell wraps, since a clock change can reverse phases.
    elapsed_bins = (last - start) / cycle.length * PHASE_BIN_COUNT
    turns = np.rint((elapsed_bins - (last_bin - first_bin)) / PHASE_BIN_COUNT).astype(np.intp)
    width = (last_bin - first_bin + turns * PHASE_BIN_COUNT).clip(0, PHASE_BIN_COUNT - 1)
    return first_bin, first_bin + width + 1
