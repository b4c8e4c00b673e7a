"""The assignment of spells and grid slots to groups, so that one pass fits many groups."""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, sum_by_index

# From this width, BLAS's symmetric product saves more than the weights' square roots cost.
_MIN_SYMMETRIC_COLUMNS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupSegments:
    """The group of each row. With `group=None`, every row is in every problem of the batch."""

    group: Array | None = None
    group_count: int = 1

    def select_rows(self, rows: Array | slice) -> GroupSegments:
        if self.group is None:
            return self
        return GroupSegments(group=self.group[rows], group_count=self.group_count)

    def compute_linear_predictor(self, beta: Array, z: Array) -> Array:
        """Return β'z with shape (batch, rows), or (1, rows) if each row has its own group."""
        if self.group is None:
            return np.asarray(beta @ z)
        return np.asarray((beta.T.take(self.group, axis=1) * z).sum(axis=0, keepdims=True))

    def sum_products(self, left: Array, right: Array) -> Array:
        """Return `left @ right.mT` for each problem, summed over the rows of that problem."""
        if self.group is None:
            return np.asarray(left @ right.mT)
        sums = sum_by_index(self.group, left[0, :, None] * right[0], self.group_count)
        return sums.transpose(2, 0, 1)

    def sum_weighted_products(self, columns: Array, weights: Array) -> Array:
        """Return `sum_products` of `columns` with themselves, for `weights` (batch, rows) >= 0."""
        if columns.shape[-2] < _MIN_SYMMETRIC_COLUMNS:
            return self.sum_products(columns * weights[:, None], columns)
        scaled = columns * np.sqrt(weights.clip(0))[:, None]
        return self.sum_products(scaled, scaled)


UNGROUPED = GroupSegments()
