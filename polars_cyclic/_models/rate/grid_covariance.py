"""The variance of any linear combination of a rate model's coefficients and baseline values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted, sum_by_index


@dataclass(frozen=True, eq=False, kw_only=True)
class GridCovariance(ABC):
    """The covariance of one type's coefficients and of its baseline on a grid of its values.

    A gradient has a column for each coefficient, and then one for each of the baseline's values.
    Between grid points the baseline's error is a Brownian bridge in its Poisson variance.
    """

    columns: Array
    """The sorted indices of the values on the grid, from 0."""

    @abstractmethod
    def compute_rows(
        self, gradient: sparse.csr_array, poisson_variance: Array, *, for_smoothing: bool = False
    ) -> Array:
        """Return rows whose cross-products are the covariance of `gradient` on the grid.

        With `for_smoothing`, only smooth combinations of adjacent rows need be accurate.
        """

    @abstractmethod
    def _compute_grid_variance(self, gradient: sparse.csr_array) -> Array:
        """Return the variance of each row of a gradient in the coefficients and grid values."""

    @abstractmethod
    def _sum_step_variances(self) -> float:
        """Return the sum of the variances of the increments between adjacent grid points."""

    def contains_values(self, columns: Array) -> bool:
        return bool(np.isin(columns, self.columns).all())

    def compute_variance(self, gradient: sparse.csr_array, poisson_variance: Array) -> Array:
        grid_gradient = self._project_onto_grid(gradient, poisson_variance)
        variance = self._compute_grid_variance(grid_gradient)
        parameter_count = gradient.shape[1] - len(poisson_variance)
        if len(self.columns) == len(poisson_variance) or self.contains_values(
            find_used_values(gradient, parameter_count)
        ):
            return variance
        grid_variance = poisson_variance[self.columns]
        dispersion = self._sum_step_variances() / (grid_variance[-1] - grid_variance[0])
        bridge = _compute_brownian_variance(gradient[:, parameter_count:], poisson_variance)
        bridge -= _compute_brownian_variance(grid_gradient[:, parameter_count:], grid_variance)
        return np.asarray(variance + dispersion * np.maximum(bridge, 0))

    def _project_onto_grid(
        self, gradient: sparse.csr_array, poisson_variance: Array
    ) -> sparse.csr_array:
        if len(self.columns) == len(poisson_variance):
            return gradient
        parameter_count = gradient.shape[1] - len(poisson_variance)
        entries = gradient.tocoo()
        is_coefficient = entries.col < parameter_count
        value = np.maximum(entries.col - parameter_count, 0).astype(np.intp)
        low = (search_sorted(self.columns, value, "right") - 1).clip(0)
        high = np.minimum(low + 1, len(self.columns) - 1)
        before, after = poisson_variance[self.columns[low]], poisson_variance[self.columns[high]]
        fraction = divide_or_zero(poisson_variance[value] - before, after - before).clip(0)
        fraction[is_coefficient] = 0
        columns = np.append(
            np.where(is_coefficient, entries.col, low + parameter_count), high + parameter_count
        )
        data = np.append(entries.data * (1 - fraction), entries.data * fraction)
        shape = gradient.shape[0], parameter_count + len(self.columns)
        return sparse.csr_array((data, (np.tile(entries.row, 2), columns)), shape)


def find_used_values(gradient: sparse.csr_array, parameter_count: int) -> Array:
    """Which of the baseline's values a gradient depends on."""
    used = np.zeros(gradient.shape[1], bool)
    used[gradient.indices] = True
    return np.flatnonzero(used[parameter_count:])


def _compute_brownian_variance(weights: sparse.csr_array, time: Array) -> Array:
    """The variance of each row's weighted sum of a Brownian motion at these times."""
    weights.sum_duplicates()
    sizes = np.diff(weights.indptr)
    row = np.repeat(np.arange(len(sizes)), sizes)
    totals = np.append(0, weights.data.cumsum())
    remaining_weight = totals[weights.indptr[1:]][row] - totals[1:]
    return sum_by_index(
        row,
        time[weights.indices] * weights.data * (weights.data + 2 * remaining_weight),
        len(sizes),
    )
