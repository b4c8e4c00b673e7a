"""A periodic kernel smoother for the rate of the baseline."""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero

MAX_BINS = 192
_MAX_BANDWIDTH = 0.25
# The risk-minimising bandwidth leaves a bias that the intervals ignore; undersmoothing reduces it.
_UNDERSMOOTH = 0.65


@dataclass(frozen=True, eq=False, kw_only=True)
class RateBins:
    """Bins of the cycle: the central phase, the rate and the exposure of each."""

    phases: Array
    rates: Array
    exposure: Array

    def compute_weights(self, phases: Array, bandwidth: float) -> Array:
        """Return von Mises weights times exposure, as (phases, bins) with rows that sum to 1."""
        centres = _compute_unit_vectors(self.phases) / (2 * np.pi * bandwidth) ** 2
        kernel: Array = _compute_unit_vectors(phases).T @ centres
        kernel[:, self.exposure <= 0] = -np.inf
        kernel -= kernel.max(axis=1, keepdims=True)
        np.exp(np.maximum(kernel, -200, out=kernel), out=kernel)
        kernel *= self.exposure
        kernel /= kernel.sum(axis=1, keepdims=True)
        return kernel

    def select_bandwidth(self, variances: Array, shock_autocovariance: Array | None) -> float:
        """Return the kernel's standard deviation in cycles, given the variances of the rates.

        `shock_autocovariance` is of their relative errors, at equal lags around the cycle.
        """
        shock_covariance = None
        if shock_autocovariance is not None:
            lags = np.arange(len(shock_autocovariance)) / len(shock_autocovariance)
            distances = self.phases[:, None] - self.phases
            shock_covariance = np.interp(distances, lags, shock_autocovariance, period=1)
            shock_covariance *= np.outer(self.rates, self.rates)

        def estimate_risk(bandwidth: float) -> float:
            weights = self.compute_weights(self.phases, bandwidth)
            residuals = self.rates - weights @ self.rates
            noise = (2 * weights.diagonal() - np.vecdot(weights, weights.T)) * variances
            if shock_covariance is not None:
                noise += np.vecdot(2 * weights - weights @ weights, shock_covariance)
            # A penalty of 3, above the unbiased 2, reduces spurious peaks.
            return float(self.exposure @ ((residuals - weights @ residuals) ** 2 + 3 * noise))

        min_bandwidth = (0.4 if len(self.phases) < 32 else 1.2) / len(self.phases)
        return _UNDERSMOOTH * float(
            min(np.geomspace(_MAX_BANDWIDTH, min_bandwidth, 12), key=estimate_risk)
        )


class KernelSmoother:
    """A kernel estimate multiplied by a second kernel estimate of its relative error.

    The second pass removes most of the bias of the first, and keeps the rate positive.
    """

    def __init__(self, bins: RateBins, influence: Array, bandwidth: float) -> None:
        """`influence` has a row for each bin, whose cross-products are the rates' covariance."""
        self._bins, self.bandwidth = bins, bandwidth
        bin_weights = bins.compute_weights(bins.phases, bandwidth)
        first = bin_weights @ bins.rates
        first = np.where(first > 1e-60 * first.max(), first, 0)
        # Smoothing leaves an influence matrix of low rank, so the other directions are dropped.
        smoothed = bin_weights @ influence
        is_wide = smoothed.shape[1] > len(smoothed)
        gram = smoothed @ smoothed.T if is_wide else smoothed.T @ smoothed
        eigenvalues, directions = np.linalg.eigh(gram)
        is_leading = eigenvalues >= 1e-7 * eigenvalues[-1]
        leading_directions = directions[:, is_leading]
        if is_wide:  # Convert left singular vectors to right ones.
            singular_values = np.sqrt(eigenvalues[is_leading].clip(0))
            leading_directions = divide_or_zero(smoothed.T @ leading_directions, singular_values)
        self._ratio, self._influence = (
            divide_or_zero(bins.rates, first),
            influence @ leading_directions,
        )
        self._ratio_influence = divide_or_zero(
            self._influence - self._ratio[:, None] * (smoothed @ leading_directions), first[:, None]
        )
        self.covariance = np.eye(leading_directions.shape[1])

    def __call__(self, phases: Array) -> tuple[Array, Array]:
        """Return the rates, and their gradients in independent errors of variance 1."""
        weights = self._bins.compute_weights(phases, self.bandwidth)
        first, second = weights @ self._bins.rates, weights @ self._ratio
        gradient = second[:, None] * (weights @ self._influence) + first[:, None] * (
            weights @ self._ratio_influence
        )
        return first * second, gradient


def _compute_unit_vectors(phases: Array) -> Array:
    return np.array([np.cos(2 * np.pi * phases), np.sin(2 * np.pi * phases)])
