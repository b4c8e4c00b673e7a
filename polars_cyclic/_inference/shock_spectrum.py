"""The power spectrum of the shocks that are common to all clusters, from a residual series.

The working model is independent noise plus an AR(1) process, which includes white noise and a
random walk as limits. It is fitted by Whittle's likelihood on a grid: once to all frequencies, for
the evidence that shocks exist, and once around each frequency, for their size there.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft

from polars_cyclic._arrays import Array, divide_or_zero, sort_unique
from polars_cyclic._inference.matrices import compute_smooth_step

_BAND_RATIO = 1.25
_AMPLITUDE_RATIO = 1.2
_MIN_AMPLITUDE = 0.05
_LOG_AMPLITUDE_RANGE = 5.0
"""The prior's width in log amplitude."""
_MIN_CORNER_FREQUENCY = 0.7
"""In cycles per observed span."""
_LOG_BAYES_FACTOR_LIMITS = (-1.1, 0.4)
"""The shock term's weight rises from 0 to 1 between these. It is 0 for 9 in 10 shock-free logs."""
_WINDOW_SHARE = 0.4
"""A local fit's half-width, as a share of its frequency."""
_MIN_WINDOW_DF, _MAX_WINDOW_DF = 24, 200
_MIN_RESIDUAL_DF = 4
_MIN_RELATIVE_INFORMATION = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class ShockSpectrum:
    """Arrays have one entry for each frequency of `transform_series`."""

    weight: float
    """In (0, 1]: the evidence for shocks. `power` and `uncertainty` include this factor."""
    power: Array
    """The variance of the shocks' Fourier coefficients, on the link scale."""
    uncertainty: Array
    """The estimated spectrum, noise included, over its degrees of freedom."""
    signal_share: Array
    """The share of the spectrum that is not noise."""
    coefficients: Array
    """The residuals' Fourier coefficients, over their estimated standard deviations."""
    residual_df: Array


def transform_series(series: Array) -> Array:
    """Return the real Fourier transform of the last axis, scaled to keep sums of squares."""
    coefficients = fft.rfft(series, norm="ortho")
    coefficients[..., 1 : (series.shape[-1] + 1) // 2] *= math.sqrt(2)
    return np.asarray(coefficients)


def estimate_shock_spectrum(
    residuals: Array,
    information: Array,
    fitted_columns: Array,
    *,
    noise_dispersion: float,
    null_dispersion: float,
) -> ShockSpectrum | None:
    """Return the spectrum, or None if the series gives no evidence of shocks.

    Parameters
    ----------
    residuals, information : ndarray of shape (n_cells,)
        The score and the information of each cell's level: O - E and E for counts.
    fitted_columns : ndarray of shape (n_columns, n_cells)
        Functions of time that are not shocks. They are projected out.
    noise_dispersion, null_dispersion
        The residuals' variance over `information`: the part that is independent noise if there
        are shocks, and the total if there are none.
    """
    # One event in a cell with almost no exposure, as where follow-up ends, would dominate.
    is_used = information > _MIN_RELATIVE_INFORMATION * information.mean()
    residuals, information, cell_count = residuals * is_used, information * is_used, len(residuals)
    if np.count_nonzero(information) <= _MIN_RESIDUAL_DF:
        return None
    # Noise grows with `information` and shocks with its square: equalise the sum of the two.
    excess = residuals @ residuals - noise_dispersion * information.sum()
    cell_variance = max(excess / (information @ information), 0)
    scale = np.sqrt(information * (noise_dispersion + cell_variance * information))
    gain = divide_or_zero(information, scale)
    noise_gain, shock_gain = np.mean(divide_or_zero(gain, scale)), np.mean(gain**2)

    basis = _orthonormalise_rows(fitted_columns * gain)
    if np.count_nonzero(information) - len(basis) < _MIN_RESIDUAL_DF:
        return None
    standardised = divide_or_zero(residuals, scale)
    coefficients = transform_series(standardised - (basis @ standardised) @ basis)
    coefficients /= math.sqrt(noise_gain)
    frequencies = np.arange(len(coefficients))
    residual_df = np.where((frequencies == 0) | (2 * frequencies == cell_count), 1.0, 2.0)
    residual_df = (residual_df - (np.abs(transform_series(basis)) ** 2).sum(axis=0)).clip(0)

    band_count = math.log(len(frequencies)) / math.log(_BAND_RATIO)
    starts = sort_unique((_BAND_RATIO ** np.arange(band_count)).astype(np.intp))
    starts = starts[starts < len(frequencies)]
    band_power = np.add.reduceat(np.abs(coefficients) ** 2, starts) / null_dispersion
    band_df = np.add.reduceat(residual_df, starts)
    centres = (starts + np.append(starts[1:], len(frequencies)) - 1) / 2

    peak = (band_power / np.maximum(band_df, 1)).max()
    spectra, prior = _build_candidates(centres, cell_count, peak)
    spectra += noise_dispersion / null_dispersion
    log_likelihood = -(band_df * np.log(spectra[:, 1:]) + band_power / spectra[:, 1:]) / 2
    log_ratio = log_likelihood.sum(axis=1) + band_power.sum() / 2
    log_bayes_factor = log_ratio.max() + math.log(prior @ np.exp(log_ratio - log_ratio.max()))
    weight = float(compute_smooth_step(log_bayes_factor, _LOG_BAYES_FACTOR_LIMITS))
    if not weight:
        return None

    band_level, band_inverse_df = _fit_local_spectra(spectra, log_likelihood, band_df)
    positions = np.log(np.maximum(frequencies, 0.5)), np.log(np.append(0.5, centres))
    level = null_dispersion * np.exp(np.interp(*positions, np.log(band_level)))
    to_link_scale = weight * noise_gain / shock_gain
    return ShockSpectrum(
        weight=weight,
        power=(level - noise_dispersion).clip(0) * to_link_scale,
        uncertainty=level * np.interp(*positions, band_inverse_df) * to_link_scale,
        signal_share=(1 - noise_dispersion / level).clip(0),
        coefficients=coefficients / np.sqrt(level),
        residual_df=residual_df,
    )


def _orthonormalise_rows(rows: Array) -> Array:
    rows = divide_or_zero(rows, np.linalg.norm(rows, axis=1, keepdims=True))
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T)
    is_independent = eigenvalues > 1e-8
    return np.asarray(
        (eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])).T @ rows
    )


def _build_candidates(centres: Array, cell_count: int, peak: float) -> tuple[Array, Array]:
    """Return AR(1) spectra at frequency 0 and at `centres`, and the prior mass of each."""
    frequencies = np.append(0, np.sin(np.pi * centres / cell_count) * cell_count / np.pi)
    corners = _MIN_CORNER_FREQUENCY * 2.0 ** np.arange(math.log2(cell_count))
    shapes = 1 / (1 + (frequencies / np.append(corners, np.inf)[:, None]) ** 2)
    shapes /= shapes[:, 1:2]
    step = math.log(_AMPLITUDE_RATIO)
    amplitudes = np.exp(np.arange(math.log(_MIN_AMPLITUDE), math.log(10 * max(peak, 3)), step))
    # Amplitudes well below the noise cannot be told from none, and would only dilute the evidence.
    prior = np.minimum(amplitudes, 1) ** 2 * step / (_LOG_AMPLITUDE_RANGE * len(shapes))
    spectra = (amplitudes[:, None, None] * shapes).reshape(-1, len(frequencies))
    return spectra, prior.repeat(len(shapes))


def _fit_local_spectra(
    spectra: Array, log_likelihood: Array, band_df: Array
) -> tuple[Array, Array]:
    """Return the level and 1 / df at frequency 0 and in each band.

    They are those of the scaled inverse chi-squared distribution that has the posterior's mean and
    variance of the precision, so that a t interval matches the posterior predictive interval.
    """
    band_stops = band_df.cumsum()
    band_starts = band_stops - band_df
    centres = np.append(0, band_stops - band_df / 2)[:, None]
    half_widths = np.maximum(_MIN_WINDOW_DF, _WINDOW_SHARE * centres)
    overlap = np.minimum(band_stops, centres + half_widths)
    overlap = (overlap - np.maximum(band_starts, centres - half_widths)).clip(0)
    # Tempering keeps the posterior wider than the grid's step.
    overlap /= np.maximum(overlap.sum(axis=1, keepdims=True) / _MAX_WINDOW_DF, 1)
    log_posterior = log_likelihood @ divide_or_zero(overlap, band_df).T
    posterior = np.exp(log_posterior - log_posterior.max(axis=0))
    posterior /= posterior.sum(axis=0)
    precision = (posterior / spectra).sum(axis=0)
    relative_variance = (posterior / spectra**2).sum(axis=0) / precision**2 - 1
    return 1 / precision, (relative_variance / 2).clip(0, 1)
