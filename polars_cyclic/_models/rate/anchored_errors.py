"""A smooth term ξ in the baseline's error, from estimating frailties or censoring weights.

It is computed exactly at some anchor values, and interpolated in proportion to the baseline.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._inference.matrices import factor_covariance
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator

# The cells are anchors times spells.
_MIN_ANCHORS, _MAX_ANCHOR_CELLS = 12, 150_000


@dataclass(frozen=True, eq=False, kw_only=True)
class AnchoredErrors:
    """The columns ξ, which follow the coefficients in each block's `influence`."""

    interpolation: Array
    """Maps ξ to the requested values, with shape (anchors, values)."""
    model_covariance: Array | None
    """Of all coefficients and ξ, under the model-based variance. The rest of the baseline's error
    is then the independent one of a Poisson process."""

    def factor_model_covariance(self, columns: Array) -> Array:
        assert self.model_covariance is not None
        return factor_covariance(self.model_covariance[np.ix_(columns, columns)])

    def add_to_values(self, factor: Array, coefficient_count: int) -> Array:
        """Convert columns of coefficients, ξ and values to columns of coefficients and values."""
        edges = coefficient_count, coefficient_count + len(self.interpolation)
        coefficients, errors, values = np.hsplit(factor, edges)
        return np.hstack([coefficients, values + errors @ self.interpolation])


class AnchoredBaselineEstimator(BaselineEstimator, ABC):
    _solved: tuple[list[tuple[int, bytes]], Array | None] = ([], None)

    @property
    def spell_count(self) -> int:
        return self.summary.spell_count

    @abstractmethod
    def solve_anchors(self, anchors: Mapping[int, Array]) -> Array | None:
        """Store each cluster's influence in the blocks, or return the model-based covariance."""

    def prepare_errors(self, requested_values: Mapping[int, Array]) -> AnchoredErrors:
        anchors = {i: self._select_anchors(i, values) for i, values in requested_values.items()}
        if (key := [(i, values.tobytes()) for i, values in anchors.items()]) != self._solved[0]:
            self._solved = key, self.solve_anchors(anchors)
        parts = []
        for index, values in requested_values.items():
            mean, size = self.baselines[index].mean, len(anchors[index])
            position = np.interp(mean[values], mean[anchors[index]], np.arange(size))
            parts.append((1 - np.abs(position - np.arange(size)[:, None])).clip(0))
        return AnchoredErrors(interpolation=block_diag(*parts), model_covariance=self._solved[1])

    def _select_anchors(self, index: int, values: Array) -> Array:
        count = max(_MIN_ANCHORS, _MAX_ANCHOR_CELLS // self.spell_count)
        if len(values) <= count:
            return values
        last = len(self.baselines[index].mean) - 1
        return sort_unique(np.rint(np.linspace(0, 1, count) ** 1.5 * last).astype(np.intp))
