"""Empirical-Bayes Wiener filtering of periodic series."""

from functools import lru_cache

import numpy as np

from polars_cyclic._arrays import Array

# The prior spectrum is `amplitude * frequency ** -exponent`; an amplitude of 0 is no pattern.
_AMPLITUDES = np.geomspace(1e-7, 10, 17)
_EXPONENTS = np.array([0, 1, 2, 3, 6])
_BAND_GROWTH = 1.35
# A harmonic with this multiple of the noise power is kept whatever its neighbours show.
_ISOLATED_POWER = 14


def estimate_gains(power: Array, noise: Array, null_prior: float) -> tuple[Array, Array]:
    """Return the posterior mean gain of each harmonic, and each series' probability of a pattern.

    `power` and `noise` have shape (series, harmonics), from harmonic 1. The series share one prior
    over spectra, which is estimated from all of them.
    """
    band_starts, band_sizes, spectra = _build_spectra(power.shape[1])
    band_power, band_noise = (
        np.add.reduceat(values, band_starts, axis=1) / band_sizes for values in (power, noise)
    )
    variance = spectra + band_noise[:, None]
    log_likelihood = -(np.log(variance) + band_power[:, None] / variance) @ band_sizes
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))
    base_prior = np.full(len(spectra), (1 - null_prior) / (len(spectra) - 1))
    base_prior[0] = null_prior
    prior = base_prior
    for _ in range(1 if len(power) == 1 else 4):
        posterior = likelihood * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = (posterior.sum(axis=0) + 2 * base_prior) / (len(power) + 2)
    gains = np.repeat((posterior[:, None] @ (spectra / variance))[:, 0], band_sizes, axis=1)
    isolated_gains = 1 - _ISOLATED_POWER * noise / np.maximum(power, 1e-300)
    probability = np.maximum(1 - posterior[:, 0], isolated_gains.max(axis=1))
    return np.maximum(gains, isolated_gains), probability


def smooth_spectrum(spectrum: Array) -> Array:
    """Average each harmonic with its neighbours, over a window that grows with the frequency."""
    count = spectrum.shape[1]
    index = np.arange(count)
    half_width = 1 + index // 3
    low, high = np.maximum(index - half_width, 0), np.minimum(index + half_width + 1, count)
    cumulative = np.zeros((len(spectrum), count + 1))
    spectrum.cumsum(axis=1, out=cumulative[:, 1:])
    return np.asarray((cumulative[:, high] - cumulative[:, low]) / (high - low))


@lru_cache(maxsize=64)
def _build_spectra(harmonic_count: int) -> tuple[Array, Array, Array]:
    """Group the harmonics into bands, and return each candidate's power in each band."""
    band_starts = np.unique((_BAND_GROWTH ** np.arange(30)).astype(int)) - 1
    band_starts = band_starts[band_starts < harmonic_count]
    band_sizes = np.diff(band_starts, append=harmonic_count)
    shapes = (band_starts + (band_sizes + 1) / 2) ** -_EXPONENTS[:, None]
    spectra = np.zeros((1 + len(_AMPLITUDES) * len(shapes), len(band_starts)))
    spectra[1:] = (_AMPLITUDES[:, None, None] * shapes).reshape(-1, len(band_starts))
    return band_starts, band_sizes, spectra
