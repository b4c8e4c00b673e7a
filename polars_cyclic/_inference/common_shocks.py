"""The covariance that shocks common to all clusters add to a model's estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.matrices import clip_negative_eigenvalues, factor_covariance
from polars_cyclic._inference.shock_spectrum import (
    ShockSpectrum,
    estimate_shock_spectrum,
    transform_series,
)

_MIN_ABSORBED_SHARE = 0.2
"""A function of time counts as fitted if the parameters absorb this share of a shock like it."""
_HARMONIC_COUNT = 6
_CORRELATION_SHRINKAGE = 0.9
MIN_CYCLES = 1.9
"""The cycles that a log must span for a repeating pattern to be told from a shock."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ResidualSeries:
    """One event type's sums over all clusters, in consecutive time cells of about equal length."""

    residuals: Array
    """The score of each cell's level: observed less expected, for counts."""
    information: Array
    """The information about each cell's level: the expected count."""
    parameter_indices: Array
    loadings: Array
    """(parameters, cells): the derivative of each score in the cell's level."""
    cycle_lengths: tuple[float, ...] = ()
    """In cells. A pattern that repeats with one of these cycles is lack of fit, not a shock."""
    nuisance_columns: Array | None = None
    """(columns, cells): further functions of time that the model has fitted."""
    noise_dispersion: float = 1.0
    """The variance of the independent noise in `residuals`, over `information`."""
    null_dispersion: float | None = None
    """The same if there are no shocks; by default `noise_dispersion`."""
    cluster_overlap: float = 0.0
    """In [0, 1]: 1 if each cell lies in one cluster, so that the sandwich includes its shock."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ShockCovariance:
    covariance: Array
    uncertainty: Array
    """For a contrast c, `c' uncertainty c` over its total variance is this term's 1 / df."""
    weight: float
    """The largest weight of any event type's spectrum."""

    def transform(self, matrix: Array) -> ShockCovariance:
        """Return the covariance of `matrix @ parameters`."""
        return ShockCovariance(
            covariance=matrix @ self.covariance @ matrix.T,
            uncertainty=matrix @ self.uncertainty @ matrix.T,
            weight=self.weight,
        )


def estimate_shock_covariance(
    series_by_type: Sequence[ResidualSeries], inverse_information: Array | None
) -> ShockCovariance | None:
    """Return the shocks' term, or None without evidence of shocks.

    Without `inverse_information`, return the covariance of the scores at parameters that were not
    fitted. The shocks of event types with the same cells may be correlated.
    """
    groups: dict[int, list[ResidualSeries]] = {}
    for series in series_by_type:
        groups.setdefault(len(series.residuals), []).append(series)
    parts = [_estimate_on_common_cells(group, inverse_information) for group in groups.values()]
    if not (terms := [part for part in parts if part is not None]):
        return None
    return ShockCovariance(
        covariance=np.sum([term.covariance for term in terms], axis=0),
        uncertainty=np.sum([term.uncertainty for term in terms], axis=0),
        weight=max(term.weight for term in terms),
    )


def _estimate_on_common_cells(
    series_by_type: Sequence[ResidualSeries], inverse_information: Array | None
) -> ShockCovariance | None:
    # Empty cells would repeat the spectrum at higher frequencies, as if they were more data.
    cells = np.flatnonzero(sum(series.information for series in series_by_type))
    pairs = [
        (series, spectrum)
        for series in series_by_type
        if (spectrum := _estimate_spectrum(series, cells, inverse_information)) is not None
    ]
    if not pairs:
        return None
    spectra = [spectrum for _, spectrum in pairs]
    transforms = [transform_series(series.loadings.take(cells, axis=1)) for series, _ in pairs]
    type_indices = np.repeat(np.arange(len(pairs)), [len(rows) for rows in transforms])
    correlation = _correlate_shocks(spectra)[np.ix_(type_indices, type_indices)]
    indices = np.concatenate([series.parameter_indices for series, _ in pairs])
    bread = np.eye(indices.max() + 1) if inverse_information is None else inverse_information
    bread = bread[:, indices]

    def integrate_spectra(densities: list[Array]) -> Array:
        scaled = [rows * np.sqrt(power) for rows, power in zip(transforms, densities, strict=True)]
        rows = np.ascontiguousarray(np.concatenate(scaled)).view(float)
        return np.asarray(bread @ (rows @ rows.T * correlation) @ bread.T)

    return ShockCovariance(
        covariance=integrate_spectra([spectrum.power for spectrum in spectra]),
        uncertainty=integrate_spectra([spectrum.uncertainty for spectrum in spectra]),
        weight=max(spectrum.weight for spectrum in spectra),
    )


def _estimate_spectrum(
    series: ResidualSeries, cells: Array, inverse_information: Array | None
) -> ShockSpectrum | None:
    information = series.information
    columns = [np.ones((1, len(information)))]
    if inverse_information is not None:
        columns.append(_find_fitted_columns(series, inverse_information))
    if series.nuisance_columns is not None:
        columns.append(series.nuisance_columns)
    for length in series.cycle_lengths:
        if len(cells) and np.ptp(cells) >= MIN_CYCLES * length:
            harmonics = np.arange(1, min(_HARMONIC_COUNT, length // 2) + 1)
            angles = np.outer(harmonics, np.arange(len(information)) + 0.25) * (2 * np.pi / length)
            columns += [np.cos(angles), np.sin(angles)]
    return estimate_shock_spectrum(
        series.residuals[cells],
        information[cells],
        np.concatenate(columns).take(cells, axis=1),
        noise_dispersion=series.noise_dispersion,
        null_dispersion=series.null_dispersion or series.noise_dispersion,
    )


def _find_fitted_columns(series: ResidualSeries, inverse_information: Array) -> Array:
    """Return the functions of time that the parameters absorb. Covariates that vary mainly
    between subjects absorb none."""
    indices, root_information = series.parameter_indices, np.sqrt(series.information)
    root = factor_covariance(inverse_information[np.ix_(indices, indices)])
    hat_factor = root @ divide_or_zero(series.loadings, root_information)
    shares, directions = np.linalg.eigh(hat_factor @ hat_factor.T)
    fitted = directions[:, shares > _MIN_ABSORBED_SHARE].T @ hat_factor
    return divide_or_zero(fitted, root_information)


def _correlate_shocks(spectra: Sequence[ShockSpectrum]) -> Array:
    """Return the correlation between event types' shocks, by weighted least squares."""
    if len(spectra) == 1:
        return np.ones((1, 1))
    shares = np.array([spectrum.signal_share for spectrum in spectra])
    weighted = (np.sqrt(shares) * [spectrum.coefficients for spectrum in spectra]).view(float)
    signal = shares * np.sqrt([spectrum.residual_df for spectrum in spectra])
    correlation = divide_or_zero(weighted @ weighted.T, signal @ signal.T).clip(-1, 1)
    # An estimate near 1 would leave almost no variance for differences between the types.
    correlation *= _CORRELATION_SHRINKAGE
    np.fill_diagonal(correlation, 1)
    correlation = clip_negative_eigenvalues(correlation)
    return np.asarray(correlation / np.sqrt(np.outer(*[correlation.diagonal()] * 2)))
