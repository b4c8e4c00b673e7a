"""The total of all subjects by bin and by block, about its seasonal shape."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, mark_run_starts
from polars_cyclic._prediction.dispersion import (
    MIN_DISPERSION,
    compute_between_block_squares,
    compute_within_block_squares,
)
from polars_cyclic._prediction.exposure import ExposureGrid
from polars_cyclic._prediction.level import LevelCounts
from polars_cyclic._prediction.shape import ShapeFit, fit_common_shape

_MIN_BATCH_SIZE, _BURST_RUN_BINS = 2, 14


@dataclass(frozen=True, kw_only=True, eq=False)
class TotalSeries:
    exposure_grid: ExposureGrid
    end_position: float
    observed: Array
    exposure: Array
    is_interval_censored: bool
    """Whether events have no time within their block."""

    @cached_property
    def shape(self) -> ShapeFit:
        if self.is_interval_censored or not (self.observed.any() and self.exposure.any()):
            held_out = np.ones((1, len(self.observed)))
            return ShapeFit(components=(), held_out=held_out, cleaned=self.observed[None])
        expected = self.exposure * (self.observed.sum() / self.exposure.sum())
        return fit_common_shape(
            self.exposure_grid.grid, self.exposure_grid.bins, self.observed, expected
        )

    @cached_property
    def expected(self) -> Array:
        """Every effect but the level."""
        return np.asarray(self.exposure * self.shape.held_out[0])

    @cached_property
    def block_indices(self) -> Array:
        return self.exposure_grid.grid.compute_block_indices(self.exposure_grid.bins)

    @cached_property
    def block_starts(self) -> Array:
        return np.flatnonzero(mark_run_starts(self.block_indices))

    @property
    def block_edges(self) -> Array:
        return np.append(self.block_starts, self.end_position)

    def sum_blocks(self, values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, self.block_starts, axis=-1))

    def compute_rates(self) -> Array:
        """Return observed over exposure in each bin."""
        if not self.is_interval_censored:
            return divide_or_zero(self.observed, self.exposure)
        rates = divide_or_zero(self.sum_blocks(self.observed), self.sum_blocks(self.exposure))
        return np.repeat(rates, np.diff(self.block_starts, append=len(self.observed)))

    def estimate_dispersion(self) -> float:
        """Return the dispersion of a single subject. It exceeds 1 only if events come in bursts.

        Any other excess is left to the level's shocks.
        """
        if (batch_size := self._estimate_batch_size()) > _MIN_BATCH_SIZE:
            return batch_size
        observed, expected = (
            self.sum_blocks(self.shape.cleaned),
            self.sum_blocks(self.expected[None]),
        )
        squares, means, _ = compute_between_block_squares(observed, expected)
        if len(means) <= 5:
            return 1.0
        # Two standard errors are added, so that Poisson counts keep their variance.
        ratio = (squares / means).mean() * (1 + 2 * math.sqrt(3 / len(means)))
        return float(np.clip(ratio, MIN_DISPERSION, 1))

    def _estimate_batch_size(self) -> float:
        """Return the mean size of bursts, as both the empty bins and the variance show it."""
        observed, is_open = self.shape.cleaned, self.expected > 0
        empty_share = np.mean(observed[0, is_open] == 0)
        if not 0 < empty_share < 1:
            return 1.0
        runs = np.arange(len(is_open)) // _BURST_RUN_BINS
        squares, means, _ = compute_within_block_squares(observed, self.expected[None], runs, 1)
        dispersion = divide_or_zero(squares.sum(), means.sum())
        return float(min(observed[0, is_open].mean() / -math.log(empty_share), dispersion))

    def build_level_counts(self, dispersion: float) -> LevelCounts:
        exposure_grid, grid = self.exposure_grid, self.exposure_grid.grid
        bin_times = (np.arange(len(self.observed)) + 0.5 - self.end_position) / grid.block_bins
        expected, cycle, renewal = self.sum_blocks(self.expected), grid.resolved_cycle, 0.0
        if cycle is not None and cycle.listed_renewals is None:
            tick = cycle.get_renewal(round((exposure_grid.edges[-1] - cycle.origin) / cycle.length))
            renewal = (tick - grid.origin) / grid.step - exposure_grid.first_bin - self.end_position
        return LevelCounts(
            observed=self.sum_blocks(self.shape.cleaned[0]),
            expected=expected,
            times=divide_or_zero(self.sum_blocks(self.expected * bin_times), expected),
            lengths=np.diff(self.block_edges) / grid.block_bins,
            renewal=float(renewal) / grid.block_bins,
            cycle_length=grid.cycle_bins / grid.block_bins,
            dispersion=dispersion,
        )
