"""One type's baseline mean function, equation (4) or (6), at the centre of the covariates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted


class BaselineWeights(NamedTuple):
    """Linear combinations of a baseline's values, as two arrays of shape (terms, combinations)."""

    indices: Array
    weight: Array

    def scale_by(self, factor: Array | float) -> BaselineWeights:
        return BaselineWeights(self.indices, self.weight * factor)

    @staticmethod
    def concatenate(*parts: BaselineWeights) -> BaselineWeights:
        return BaselineWeights(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def evaluate(self, values: Array) -> Array:
        return np.asarray((values.take(self.indices) * self.weight).sum(axis=0))


@dataclass(frozen=True, eq=False, kw_only=True)
class RateBaseline:
    """A step function of the gap, in positions of a `FoldTable`; without a cycle, of ticks."""

    gaps: Array
    """The jumps or, if `is_binned`, the edges of bins within which it is linear."""
    is_binned: bool
    mean: Array
    """The values: 0, and then the value at each of `gaps`."""
    poisson_variance: Array
    """For each value the sum of d / S0², which is its variance if events are Poisson."""
    unobserved_ranges: Array
    """Rows (start, stop] in which nobody was at risk, including the two unbounded ones."""
    imputed_ranges: Array
    """Rows (start, stop, source): gaps that the observed calendar lacks, and their source."""
    exposure_profile: Array
    """Two rows: some gaps, and the integral of S0 up to each."""
    month_end_days: int | None = None
    """The parameter of the `DateAlignment` that defines the gaps, if there is one."""

    def compute_weights(self, gaps: Array) -> BaselineWeights:
        """Return the weights of the value at each gap, including imputed ranges."""
        parts = [self._compute_observed_weights(gaps)]
        for start, stop, source in self.imputed_ranges:
            parts += [
                self._compute_observed_weights(gaps.clip(start, stop) + (source - start)),
                self._compute_observed_weights(np.full_like(gaps, source)).scale_by(-1),
            ]
        return BaselineWeights.concatenate(*parts)

    def evaluate(self, gaps: Array) -> Array:
        """Return the value at gaps that were observed."""
        return self._compute_observed_weights(gaps).evaluate(self.mean)

    def interpolate_exposure(self, gaps: Array) -> Array:
        return np.asarray(np.interp(gaps, *self.exposure_profile))

    def _compute_observed_weights(self, gaps: Array) -> BaselineWeights:
        index = search_sorted(self.gaps, gaps, "right")
        if not self.is_binned:
            return BaselineWeights(index[None], np.ones((1, len(gaps))))
        next_index = np.minimum(index + 1, len(self.gaps))
        low, high = self.gaps.take(np.maximum(index - 1, 0)), self.gaps.take(next_index - 1)
        fraction = divide_or_zero(gaps - low, high - low)
        return BaselineWeights(np.array([index, next_index]), np.array([1 - fraction, fraction]))
