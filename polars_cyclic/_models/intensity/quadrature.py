"""Integrals of the baseline times the time terms over intervals, to about ten digits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks, mark_run_starts, sum_by_index
from polars_cyclic._models.intensity.decomposition import (
    CellPattern,
    PanelPieces,
    decompose_intervals,
)
from polars_cyclic._models.intensity.intervals import IntervalIntegrals, TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh

# The size of the largest array of nodes by columns that is aggregated at once.
_CHUNK_VALUES = 1_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class QuadratureRule:
    """Nodes for a set of intervals. Coefficients are (B, k), as in `IntervalIntegrals`."""

    mesh: Mesh
    unique_index: Array
    """The index of each given interval among the distinct ones."""
    unique_count: int
    cells: CellPattern
    pieces: PanelPieces

    @classmethod
    def from_intervals(cls, mesh: Mesh, intervals: TimeIntervals) -> Self:
        """Build the rule for intervals that lie within the mesh."""
        start, stop, origin = (
            (ticks - mesh.first_tick).astype(float)
            for ticks in (intervals.start, intervals.stop, intervals.origin)
        )
        keys = [stop, start, *[origin] * mesh.baseline.slope_count]
        keys += [intervals.time_key] * (len(mesh.key_offsets) > 2)
        order = np.lexsort(keys)
        is_first = mark_run_starts(*(key.take(order) for key in keys))
        unique_index = np.empty(len(order), np.intp)
        unique_index[order] = is_first.cumsum() - 1
        relative = TimeIntervals.from_ticks(start, stop, origin, intervals.time_key)
        cells, pieces = decompose_intervals(mesh, relative.select_rows(order[is_first]))
        unique_count = int(is_first.sum())
        return cls(
            mesh=mesh,
            unique_index=unique_index,
            unique_count=unique_count,
            cells=cells,
            pieces=pieces,
        )

    @property
    def nbytes(self) -> int:
        arrays = (*vars(self.cells).values(), *vars(self.pieces).values())
        return sum(array.nbytes for array in arrays)

    def compute_integral(self, coefficients: Array) -> Array:
        """Return the integral over each interval, (B, n)."""
        return _Integrand(rule=self, coefficients=coefficients).integral[:, self.unique_index]

    def sum_by_panel(self, coefficients: Array, multiplier: Array) -> tuple[Array, Array]:
        """Return each panel's integral, summed over the intervals times `multiplier` (n,).

        The second result is that of `compute_integral`.
        """
        integrand = _Integrand(rule=self, coefficients=coefficients)
        nodes, pieces = integrand.weight_nodes(np.tile(multiplier, (len(coefficients), 1)))
        piece_sums = sum_by_index(self.pieces.panel, pieces.sum(axis=1), self.mesh.panel_count)
        return nodes[0].sum(axis=2) + piece_sums, integrand.integral[:, self.unique_index]

    def integrate(self, coefficients: Array) -> IntervalIntegrals:
        integrand = _Integrand(rule=self, coefficients=coefficients)
        return IntervalIntegrals(
            integral=integrand.integral.take(self.unique_index, axis=1),
            compute_mean=integrand.compute_mean,
            sum_first_moments=integrand.sum_first_moments,
            sum_second_moments=integrand.sum_second_moments,
        )


class _Integrand:
    """A rule's integrand at its nodes, for B coefficient vectors.

    The node columns (u and the smooth columns) are stored per node. The step columns are stored
    per distinct value, so their cost does not depend on the number of nodes.
    """

    def __init__(self, *, rule: QuadratureRule, coefficients: Array) -> None:
        mesh, pieces, slope_count = rule.mesh, rule.pieces, rule.mesh.baseline.slope_count
        self._rule, self._mesh, self._coefficients = rule, mesh, coefficients
        self._step_indices = slope_count + mesh.time_terms.step_indices
        self._node_indices = np.append(
            np.arange(slope_count), slope_count + mesh.time_terms.smooth_indices
        )
        self._season = mesh.compute_weighted_season(coefficients[:, slope_count:])
        self._piece_steps = mesh.step_index.take(pieces.panel)
        self._piece_features = pieces.features.reshape(len(pieces.features), pieces.log_weight.size)
        log_values = coefficients[:, self._node_indices] @ self._piece_features
        log_values = log_values.reshape(len(coefficients), *pieces.log_weight.shape)
        log_values += pieces.log_weight
        if len(self._step_indices):
            log_steps = mesh.compute_log_steps(coefficients[:, slope_count:])
            log_values += log_steps[:, None, self._piece_steps]
        self._piece_values: Array = np.exp(log_values, out=log_values)
        self._baseline = self._build_baseline_matrix()

    @cached_property
    def integral(self) -> Array:
        """(B, distinct intervals)."""
        piece_sums = self._sum_pieces(self._piece_values.sum(axis=1))
        cell_sums = self._baseline @ self._cell_weights
        return np.asarray(piece_sums + cell_sums.reshape(piece_sums.shape))

    def compute_mean(self) -> Array:
        rule, (batch_size, column_count) = self._rule, self._coefficients.shape
        sums = np.empty((batch_size, column_count, rule.unique_count))
        node_sums = np.einsum("bnp,knp->bkp", self._piece_values, rule.pieces.features)
        sums[:, self._node_indices] = self._sum_pieces(node_sums)
        if len(self._step_indices):
            steps = self._mesh.step_columns.take(self._piece_steps, axis=1)
            step_sums = self._piece_values.sum(axis=1, keepdims=True) * steps
            sums[:, self._step_indices] = self._sum_pieces(step_sums)
        if self._mesh.baseline.slope_count:
            sums[:, 0] += (self._baseline_times_u @ self._cell_weights).reshape(batch_size, -1)
        for indices, values in self._iter_weighted_columns():
            cell_sums = self._baseline @ self._mesh.aggregate_to_cells(values)
            sums[:, indices] += cell_sums.reshape(batch_size, rule.unique_count, len(indices)).mT
        return divide_or_zero(sums, self.integral[:, None]).take(rule.unique_index, axis=2)

    def weight_nodes(self, multiplier: Array, *, with_u: bool = False) -> tuple[list[Array], Array]:
        """Sum the integrand over the intervals, times `multiplier` (B, n), at each node.

        Returns the values at the mesh's nodes (followed by those times u, if `with_u`) and the
        values at the pieces' nodes.
        """
        multiplier = sum_by_index(self._rule.unique_index, multiplier, self._rule.unique_count)
        matrices = [self._baseline]
        if with_u and self._mesh.baseline.slope_count:
            matrices.append(self._baseline_times_u)
        nodes = [
            self._mesh.distribute_to_panels(multiplier.ravel() @ matrix) * self._season
            for matrix in matrices
        ]
        piece_multiplier = multiplier.take(self._rule.pieces.interval, axis=1)
        return nodes, self._piece_values * piece_multiplier[:, None]

    def sum_first_moments(self, multiplier: Array) -> Array:
        moments = self._sum_moments_by_step(*self.weight_nodes(multiplier, with_u=True))
        total = np.empty(self._coefficients.shape)
        total[:, self._node_indices] = moments[:, 1:].sum(axis=2)
        total[:, self._step_indices] = moments[:, 0] @ self._mesh.step_columns.T
        return total

    def sum_second_moments(self, multiplier: Array) -> Array:
        mesh, (batch_size, column_count) = self._mesh, self._coefficients.shape
        nodes, pieces = self.weight_nodes(multiplier, with_u=True)
        features, slope_count = self._piece_features, mesh.baseline.slope_count
        smooth = mesh.smooth_columns.reshape(len(mesh.smooth_columns), self._season[0].size)
        node_block = (pieces.reshape(batch_size, 1, -1) * features) @ features.T
        weighted = nodes[0].reshape(batch_size, 1, -1) * smooth
        node_block[:, slope_count:, slope_count:] += weighted @ smooth.T
        if slope_count:
            cross = nodes[1].reshape(batch_size, -1) @ smooth.T
            node_block[:, 0, 1:] += cross
            node_block[:, 1:, 0] += cross
            squares = self._multiply_by_u(self._baseline_times_u) @ self._cell_weights
            squares = squares.reshape(batch_size, -1).take(self._rule.unique_index, axis=1)
            node_block[:, 0, 0] += (multiplier * squares).sum(axis=1)
        if not len(self._step_indices):
            return np.asarray(node_block)
        total = np.empty((batch_size, column_count, column_count))
        moments, steps = self._sum_moments_by_step(nodes, pieces), mesh.step_columns
        node_rows, step_rows = self._node_indices[:, None], self._step_indices[:, None]
        total[:, node_rows, node_rows.T] = node_block
        total[:, step_rows, step_rows.T] = (moments[:, :1] * steps) @ steps.T
        total[:, node_rows, step_rows.T] = cross = moments[:, 1:] @ steps.T
        total[:, step_rows, node_rows.T] = cross.mT
        return total

    def _sum_moments_by_step(self, nodes: list[Array], pieces: Array) -> Array:
        """Integrate 1 and the node columns for each distinct value of the step columns."""
        mesh, size = self._mesh, self._mesh.step_columns.shape[1]
        by_panel = [values.sum(axis=2)[:, None] for values in nodes]
        by_panel.append(np.einsum("bpn,kpn->bkp", nodes[0], mesh.smooth_columns))
        features = np.einsum("bnp,knp->bkp", pieces, self._rule.pieces.features)
        by_piece = np.hstack([pieces.sum(axis=1, keepdims=True), features])
        panel_sums = sum_by_index(mesh.step_index, np.hstack(by_panel), size)
        return np.asarray(panel_sums + sum_by_index(self._piece_steps, by_piece, size))

    def _iter_weighted_columns(self) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of time-term columns: their indices, and their values times the season."""
        mesh, season = self._mesh, self._season
        smooth_indices = self._node_indices[mesh.baseline.slope_count :]
        for chunk in iter_chunks(len(smooth_indices), _CHUNK_VALUES // season.size):
            columns = mesh.smooth_columns[chunk].transpose(1, 2, 0)
            yield smooth_indices[chunk], season[..., None] * columns
        if not mesh.baseline.slope_count:
            season = season.sum(axis=2, keepdims=True)
        for chunk in iter_chunks(len(self._step_indices), _CHUNK_VALUES // season.size):
            columns = mesh.step_columns[chunk].T.take(mesh.step_index, axis=0)
            yield self._step_indices[chunk], season[..., None] * columns[:, None]

    def _sum_pieces(self, values: Array) -> Array:
        return sum_by_index(self._rule.pieces.interval, values, self._rule.unique_count)

    @cached_property
    def _cell_weights(self) -> Array:
        return self._mesh.aggregate_to_cells(self._season[..., None]).ravel()

    @cached_property
    def _baseline_times_u(self) -> sparse.csr_array:
        return self._multiply_by_u(self._baseline)

    def _multiply_by_u(self, matrix: sparse.csr_array) -> sparse.csr_array:
        values = matrix.data * np.tile(self._rule.cells.u, len(self._coefficients))
        return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)

    def _build_baseline_matrix(self) -> sparse.csr_array:
        """Build the baseline by intervals and cell nodes, with one diagonal block per vector."""
        mesh, cells, batch_size = self._mesh, self._rule.cells, len(self._coefficients)
        node, pointer = cells.node, cells.pointer
        node_count = int(mesh.level_offsets[-1]) * mesh.cell_order
        slope = (
            self._coefficients[:, :1] if mesh.baseline.slope_count else np.zeros((batch_size, 1))
        )
        if batch_size > 1:
            is_small = batch_size * max(node_count, len(cells.u)) < 1 << 31
            copies = np.arange(batch_size, dtype=np.int32 if is_small else np.int64)[:, None]
            node = (node + copies * node_count).ravel()
            pointer = np.append(pointer[:1], pointer[1:] + copies * len(cells.u))
        shape = (batch_size * self._rule.unique_count, batch_size * node_count)
        values = slope * cells.u
        return sparse.csr_array((np.exp(values, out=values).ravel(), node, pointer), shape)
