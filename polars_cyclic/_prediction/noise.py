"""The split of the variance of counts into subjects' own noise and shocks common to all."""

from dataclasses import replace

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, mark_run_starts
from polars_cyclic._prediction.dispersion import (
    MAX_SQUARED_SCORE,
    Dispersion,
    compute_within_block_squares,
    estimate_variance_ratios,
    fit_variance_function,
    list_window_bins,
)
from polars_cyclic._prediction.series import TotalSeries
from polars_cyclic._prediction.state import CountNoise
from polars_cyclic._prediction.subject_effects import SubjectPrior
from polars_cyclic._prediction.subject_estimation import Panel

_MIN_RESIDUALS = 8


def estimate_noise(
    series: TotalSeries,
    panel: Panel | None,
    prior: SubjectPrior,
    concentration: float,
    *,
    usual: bool,
) -> tuple[CountNoise, Array | None]:
    """Return the noise, and each panel subject's multiple of its own part within blocks.

    `concentration` is the sum of the subjects' squared shares of the events. With `usual`, past
    outbreaks and outages are left out.
    """
    grid, blocks, ratios = series.exposure_grid.grid, series.block_indices, None
    total = series.shape.cleaned if usual else series.observed[None]
    rows: list[tuple[float, float, float, float]] = []
    for window_bins in (
        [] if series.is_interval_censored else list_window_bins(grid.block_bins, grid.bins_per_day)
    ):
        total_squares, total_means, _ = compute_within_block_squares(
            total, series.expected[None], blocks, window_bins
        )
        if len(total_means) < _MIN_RESIDUALS:
            continue
        linear, quadratic = prior.dispersion, 0.0
        if panel is not None:
            observed = panel.shape.cleaned if usual else panel.observed
            squares, means, indices = compute_within_block_squares(
                observed, panel.own_expected, blocks, window_bins
            )
            squares /= max(1 - concentration, 0.2)
            linear, quadratic = fit_variance_function(squares, means)
            if not rows:
                scores = squares / (linear * means + quadratic * means**2)
                ratios = estimate_variance_ratios(scores, indices, len(observed))
        elif concentration == 1:
            linear = fit_variance_function(total_squares, total_means)[0]
        common = fit_variance_function(total_squares, total_means, linear)[1]
        length = window_bins / grid.block_bins
        rows.append(
            (
                length,
                linear * (1 - length) + prior.dispersion * length,
                quadratic * (1 - length) + prior.shock_variance,
                max(common - concentration * quadratic, 0) * (1 - length),
            )
        )
    rows.append((1, prior.dispersion, prior.shock_variance, 0))
    lengths, linears, quadratics, commons = np.array(rows).T
    noise = CountNoise(
        own=Dispersion(lengths=lengths, linear=linears, quadratic=quadratics),
        common=Dispersion(lengths=lengths, linear=np.zeros(len(lengths)), quadratic=commons),
    )
    return noise if usual else _add_outliers(noise, series), ratios


def _add_outliers(noise: CountNoise, series: TotalSeries) -> CountNoise:
    """Add the mean and the variance of what the level was estimated without."""
    raw, cleaned = series.sum_blocks(series.observed), series.sum_blocks(series.shape.cleaned[0])
    # The largest episode is left out: happening once is no evidence that it recurs.
    excess = raw - cleaned
    episodes = np.add.reduceat(excess, np.flatnonzero(mark_run_starts(np.abs(excess) > 1e-9)))
    recurring = episodes.sum() - episodes[np.abs(episodes).argmax()]
    multiplier = max(float(1 + divide_or_zero(recurring, cleaned.sum())), 0.5)
    typical = np.convolve(np.pad(cleaned, 3, "edge"), np.full(7, 1 / 7), "valid")
    squares = np.minimum(
        (raw - cleaned) ** 2, MAX_SQUARED_SCORE * ((cleaned - typical) ** 2).mean()
    )
    variance = float(divide_or_zero(squares.sum(), (typical**2).sum())) / multiplier**2
    variance = max(variance, 2 * (1 - 1 / multiplier) ** 2)  # the bounds must hold a usual block
    common = replace(noise.common, quadratic=noise.common.quadratic + variance)
    return replace(noise, common=common, mean_multiplier=multiplier)
