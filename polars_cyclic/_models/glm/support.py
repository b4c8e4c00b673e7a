"""Levels and steps without rows or without variation, and unobserved phases, in a GLM.

A level with only zeros has a mean of 0, which no finite coefficient gives. Its rows add nothing to
the likelihood in that limit, so the other coefficients are fitted without them. The same holds
for a binomial level with only successes.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._data.glm_rows import UniqueRows
from polars_cyclic._design.design import Design, Term
from polars_cyclic._design.support import (
    COMPLETE_SUPPORT,
    PHASE_BIN_COUNT,
    LevelState,
    TermSupport,
    find_level_indices,
    find_phase_bins,
)
from polars_cyclic._errors import DataError, FitError, build_row_error
from polars_cyclic._execution.blocks import Blocks

BOUNDARY_STATES = (LevelState.ONLY_ZEROS, LevelState.ONLY_SUCCESSES)


@dataclass(frozen=True, kw_only=True)
class DesignSupport:
    """By term name, the support of each group. Terms with complete support are absent."""

    terms: dict[str, tuple[TermSupport, ...]]

    def get_support(self, name: str, group_index: int | None) -> TermSupport:
        return self.terms[name][group_index or 0] if name in self.terms else COMPLETE_SUPPORT

    def count_boundary_levels(self, names: Collection[str] | None = None) -> int:
        """Count the levels of these terms (default: all) whose coefficient is infinite."""
        return sum(
            state in BOUNDARY_STATES
            for name, supports in self.terms.items()
            if names is None or name in names
            for support in supports
            if LevelState.ESTIMATED in support.level_states  # else its group is counted
            for state in support.level_states
        )

    def compute_limits(self, design: Design, rows: UniqueRows) -> Array:
        """Return each row's addend to the linear predictor: 0, ±inf, or NaN if undetermined."""
        if not self.terms:
            return np.zeros(len(rows.y))
        has_state = np.zeros((len(LevelState), len(rows.y)), bool)
        for row_indices, states in self._iter_states(design, rows.values):
            has_state[states, row_indices] = True
        _, is_zero, is_one, is_unobserved = has_state
        conditions = [is_zero & is_one, is_zero, is_one, is_unobserved]
        return np.select(conditions, [np.nan, -np.inf, np.inf, np.nan], 0.0)

    def find_free_columns(self, design: Design) -> Array:
        """Return the mask of the design columns that have a finite estimate."""
        mask = np.ones(len(design.column_names), bool)
        for term, column_slice in zip(design.terms, design.column_slices, strict=True):
            if term.name in self.terms:
                states = np.array([support.level_states for support in self.terms[term.name]])
                is_free = states[:, int(_has_levels(term)) :] == LevelState.ESTIMATED
                mask[column_slice].reshape(len(states), -1)[:] = is_free
        return mask

    def _iter_states(
        self, design: Design, values: Sequence[Array]
    ) -> Iterator[tuple[Array, Array]]:
        for term, positions in zip(design.terms, values, strict=True):
            for group_index, support in enumerate(self.terms.get(term.name, ())):
                if term.basis is None:
                    levels = _find_category_columns(term, positions)
                    yield np.arange(len(levels)), np.array(support.level_states)[levels]
                elif not support.is_complete:
                    rows = np.flatnonzero(_get_groups(design, term, values) == group_index)
                    yield rows, support.get_states(term.basis, positions[rows])


def find_design_support(
    blocks: Blocks[UniqueRows], design: Design, boundary_states: Collection[LevelState]
) -> tuple[Design, DesignSupport]:
    """Return the design with estimable reference levels, and its support.

    `boundary_states` are the states that the family and the penalty allow.
    """
    states = _find_level_states(blocks, design, boundary_states)
    terms = [_move_reference(term, states.get(term.name)) for term in design.terms]
    if terms != list(design.terms):
        design = replace(design, terms=tuple(terms))
        states = _find_level_states(blocks, design, boundary_states)
    supports = {
        name: tuple(TermSupport(level_states=tuple(row)) for row in table.tolist())
        for name, table in states.items()
    }
    smooth_terms = [t for t in design.terms if t.basis and t.basis.cycle and not _has_levels(t)]
    if smooth_terms:
        occupancy = blocks.sum(_mark_phase_bins, design, smooth_terms, _drop_complete(supports))
        for term, is_occupied in zip(smooth_terms, occupancy, strict=True):
            assert term.basis is not None
            groups = zip(supports.get(term.name, [COMPLETE_SUPPORT]), is_occupied, strict=True)
            supports[term.name] = tuple(s.with_occupied_bins(term.basis, row) for s, row in groups)
    return design, _drop_complete(supports)


def drop_boundary_rows(rows: UniqueRows, design: Design, support: DesignSupport) -> UniqueRows:
    return rows.select_rows(np.flatnonzero(~np.isinf(support.compute_limits(design, rows))))


def build_support_error(design: Design, rows: pl.DataFrame | None = None) -> DataError:
    """Return the error for rows, given by their working columns, whose limit is NaN."""
    message = "the fit has no data at or near the phase or level of these rows"
    hint = "filter them out; curve() is null at the phases that were not observed"
    if rows is None:
        return DataError(message, hint)
    terms = zip(design.keys, design.terms, strict=True)
    return build_row_error(message, rows.select(**{t.variable.name: key for key, t in terms}), hint)


def _drop_complete(supports: dict[str, tuple[TermSupport, ...]]) -> DesignSupport:
    return DesignSupport(
        terms={
            n: groups for n, groups in supports.items() if not all(s.is_complete for s in groups)
        }
    )


def _has_levels(term: Term) -> bool:
    return term.term_kind == "category" or (term.basis is not None and term.basis.is_indicator)


def _count_groups(term: Term) -> int:
    return len(term.levels) if term.basis and term.basis.by else 1


def _get_groups(design: Design, term: Term, values: Sequence[Array]) -> Array:
    if term.basis is None or term.basis.by is None:
        return np.broadcast_to(0, len(values[0]))
    return values[design.get_term_index(term.basis.by)].astype(np.intp)


def _find_category_columns(term: Term, codes: Array) -> Array:
    """Return 0 for the reference level, and j for the level of column j."""
    codes = codes.astype(np.intp)
    if not term.reference:
        return codes
    return np.where(codes == term.reference, 0, codes + (codes < term.reference))


def _find_level_states(
    blocks: Blocks[UniqueRows], design: Design, boundary_states: Collection[LevelState]
) -> dict[str, Array]:
    """Return, by term name, a `LevelState` for each group and level."""
    terms = [term for term in design.terms if _has_levels(term)]
    states = {}
    for term, counts in zip(
        terms, blocks.sum(_count_levels, design, terms) if terms else (), strict=True
    ):
        row_count, success_count, failure_count = counts
        conditions = [
            row_count == 0,
            (success_count == 0) & (LevelState.ONLY_ZEROS in boundary_states),
            (failure_count == 0) & (LevelState.ONLY_SUCCESSES in boundary_states),
        ]
        states[term.name] = np.select(conditions, [LevelState.UNOBSERVED, *BOUNDARY_STATES], 0)
    for term in design.terms:
        if term.basis and term.basis.by:
            group_term = design.terms[design.get_term_index(term.basis.by)]
            columns = _find_category_columns(group_term, np.arange(len(term.levels)))
            group_states = states[group_term.name][0, columns, None]
            states[term.name] = np.where(group_states, group_states, states.get(term.name, 0))
    return states


def _count_levels(rows: UniqueRows, design: Design, terms: Sequence[Term]) -> tuple[Array, ...]:
    """Count, by group and level, the rows, those with a success and those with a failure."""
    indicators = np.array([np.ones(len(rows.y), bool), rows.y != 0, rows.y != rows.trials])
    tables = []
    for term in terms:
        positions, group_count = rows.values[design.get_term_index(term.name)], _count_groups(term)
        level_count = len(term.column_names) // group_count + 1
        if term.basis is None:
            cells = _find_category_columns(term, positions)
        else:
            cells = find_level_indices(term.basis, positions)
            cells += _get_groups(design, term, rows.values) * level_count
        counts = sum_by_index(cells, indicators, group_count * level_count)
        tables.append(counts.reshape(3, group_count, level_count))
    return tuple(tables)


def _mark_phase_bins(
    rows: UniqueRows, design: Design, terms: Sequence[Term], support: DesignSupport
) -> tuple[Array, ...]:
    if support.terms:
        rows = drop_boundary_rows(rows, design, support)
    tables = tuple(np.zeros((_count_groups(term), PHASE_BIN_COUNT), bool) for term in terms)
    for term, table in zip(terms, tables, strict=True):
        bins = find_phase_bins(rows.values[design.get_term_index(term.name)])
        table[_get_groups(design, term, rows.values) if len(table) > 1 else 0, bins] = True
    return tables


def _move_reference(term: Term, states: Array | None) -> Term:
    """Return the term with a reference level that is estimated in every estimated group."""
    if states is None or not _has_levels(term):
        return term
    is_estimated = states == LevelState.ESTIMATED
    is_shared = is_estimated[is_estimated.any(axis=1)].all(axis=0)
    if not is_estimated.any():
        raise FitError(
            f"separation: {term.name} determines the response, since each of its levels has only "
            "events, or none",
            'drop the term, or pass penalty="firth"',
            code="infinite_coefficient",
        )
    if (states != LevelState.UNOBSERVED).sum(axis=1).max() < 2:
        raise FitError(
            f"collinear terms: {term.name} is constant: its column has too few distinct values",
            "drop the term, or check the unit of its cycle",
            code="collinear",
        )
    if not is_shared.any():
        raise FitError(
            f"the groups of {term.name} have no step in which all of them have events",
            "fit each group separately, with fit_glm(by=...)",
        )
    return term if is_shared[0] else term.move_reference(int(is_shared.argmax()))
