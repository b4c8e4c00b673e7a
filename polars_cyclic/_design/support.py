"""The levels and phases of a term at which the data determine a finite value."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Basis, Cosinor

PHASE_BIN_COUNT = 2_048


class LevelState(IntEnum):
    ESTIMATED = 0
    ONLY_ZEROS = 1
    ONLY_SUCCESSES = 2
    UNOBSERVED = 3


LIMITS = np.array([0.0, -math.inf, math.inf, math.nan])
"""By `LevelState`: what is added to the linear predictor."""


@dataclass(frozen=True, kw_only=True)
class TermSupport:
    """The support of one category, or of one group's curve. The default is complete."""

    level_states: tuple[int, ...] = (LevelState.ESTIMATED.value,)
    """The state of the reference level and then of each indicator column. A smooth curve has one
    state, which is that of its group."""
    unobserved_arcs: tuple[tuple[float, float], ...] = ()
    """The start and length, as phases, of each gap that a smooth curve cannot interpolate."""

    @property
    def is_complete(self) -> bool:
        return not self.unobserved_arcs and not any(self.level_states)

    def with_occupied_bins(self, basis: Basis, is_occupied: Array) -> TermSupport:
        """Return this support with the arcs of `basis` that are empty among equal phase bins.

        A curve with k columns is unstable over a gap longer than 1/k of the cycle. For a cosinor
        that is half of the shortest wavelength, the bound of the sampling theorem.
        """
        bin_count, occupied = len(is_occupied), np.flatnonzero(is_occupied)
        lengths = np.diff(occupied, append=occupied[:1] + bin_count) - 1
        is_long = lengths * _count_free_columns(basis) > bin_count
        starts, widths = (occupied[is_long] + 1) / bin_count, lengths[is_long] / bin_count
        return replace(
            self, unobserved_arcs=tuple(zip(starts.tolist(), widths.tolist(), strict=True))
        )

    @staticmethod
    def get_margin(basis: Basis) -> float:
        """Return the fraction of a cycle by which a smooth curve extends into each gap."""
        return 1 / (8 * _count_free_columns(basis))

    def get_states(self, basis: Basis, positions: Array, *, extrapolate: bool = True) -> Array:
        """Return the `LevelState` at each position.

        With `extrapolate`, a smooth curve extends `get_margin` into each gap.
        """
        if len(self.level_states) > 1:
            return np.asarray(np.array(self.level_states)[find_level_indices(basis, positions)])
        states = np.full(len(positions), self.level_states[0])
        margin = extrapolate * self.get_margin(basis)
        for start, length in self.unobserved_arcs:
            into_arc = (positions - start) % 1
            states[(into_arc > margin) & (into_arc < length - margin)] = LevelState.UNOBSERVED
        return states


COMPLETE_SUPPORT = TermSupport()


def _count_free_columns(basis: Basis) -> int:
    """A penalty bridges the gaps that a curve of four columns can."""
    return min(len(basis.labels), 4) if basis.is_penalised else len(basis.labels)


def find_level_indices(basis: Basis, positions: Array) -> Array:
    """Return 0 in the reference level of an indicator basis, and j where column j is 1."""
    indices = np.zeros(len(positions), np.intp)
    for index, column in enumerate(basis.build_columns(positions), 1):
        indices[column > 0] = index
    return indices


def find_phase_bins(phases: Array) -> Array:
    return np.asarray((phases * PHASE_BIN_COUNT).astype(np.intp) % PHASE_BIN_COUNT)


def compute_cycle_mean(basis: Basis, support: TermSupport = COMPLETE_SUPPORT) -> Array:
    """Return each column's mean over the estimated phases. It is exact for cubic pieces."""
    edges = np.append(basis.breakpoints, [0, 1])
    if support.unobserved_arcs:
        ends = np.cumsum(support.unobserved_arcs, axis=1).ravel() % 1
        edges = np.concatenate([edges, ends, np.linspace(0, 1, 16 * len(basis.labels) + 1)])
    elif isinstance(basis, Cosinor):
        return np.zeros(2 * basis.harmonics)
    edges = np.unique(edges)
    half_widths = np.diff(edges) / 2
    nodes = (edges[:-1] + half_widths * (1 + np.array([[-1], [1]]) / math.sqrt(3))).ravel()
    weights = np.tile(half_widths, 2)
    if not support.is_complete:
        weights *= support.get_states(basis, nodes, extrapolate=False) == LevelState.ESTIMATED
        weights /= weights.sum() or 1
    return np.asarray(np.array(basis.build_columns(nodes)) @ weights)
