"""The multiplicative pattern of one cycle, estimated from a table of cycles by phases."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._prediction.spectral import estimate_gains, smooth_spectrum

_MAX_VALIDATION_CYCLES = 24
_MAX_EXACT_CYCLES = 128
# Degrees of freedom given to a white noise spectrum, beside the one measured between cycles.
_WHITE_NOISE_DF = 2
_MIN_PHASE_WEIGHT = 0.3
_MAX_CYCLE_SHARE = 0.95
# The fall in Pearson's statistic, in units of the dispersion, that a stepped level must bring.
_STEP_EVIDENCE = 8
_MIN_ROBUST_CYCLES, _ROBUST_LIMIT = 12, 3
# Older cycles are discounted only if that predicts better by this many standard errors.
_MIN_DECAY_SCORE = 1.5


@dataclass(frozen=True, kw_only=True)
class PatternFit:
    factors: Array
    """(series, phases): the multipliers for future cycles."""
    held_out_factors: Array
    """(series, cycles, phases): the multipliers for each past cycle, from the other cycles."""
    probability: Array
    """(series,): the posterior probability that there is a pattern."""


def fit_pattern(
    observed: Array, expected: Array, initial_factors: Array, lead: int, null_prior: float
) -> PatternFit:
    """Estimate the pattern of each series, from counts with shape (series, cycles, phases).

    `expected` holds all other effects but the level. Older cycles are discounted at the rate that
    best predicts `lead` cycles ahead, and each harmonic is shrunk by its noise between cycles.
    """
    phase_count = expected.shape[2]
    open_phases = np.flatnonzero(expected.any(axis=(0, 1)))
    is_exposed = expected[..., open_phases] > 0
    expected = expected * _choose_trend(observed, expected, initial_factors[:, None])
    observed, expected = observed[..., open_phases], expected[..., open_phases]
    cycle_weights = _compute_robust_weights(observed, expected)
    residuals, expected = (observed - expected) * cycle_weights, expected * cycle_weights

    decay = _choose_decay(residuals, expected, lead)
    weights = decay ** np.arange(expected.shape[1])[::-1]
    total_expected = weights @ expected
    excess = divide_or_zero(weights @ residuals, total_expected)
    # On the Pearson scale, all phases have about the same noise.
    phase_weights = np.sqrt(
        divide_or_zero(total_expected, total_expected.mean(axis=1, keepdims=True))
    )
    scale = phase_weights / np.maximum(total_expected, 1e-300)
    transform = _compute_harmonics(excess * phase_weights)
    noise = _estimate_noise(residuals, expected, excess, weights, scale, transform)
    power = np.abs(transform) ** 2
    noise = np.where(_mark_single_cycle(expected, is_exposed), np.maximum(noise, 2 * power), noise)
    gains, probability = estimate_gains(power, noise, null_prior)
    divisor = np.maximum(phase_weights, _MIN_PHASE_WEIGHT)
    std_error = np.sqrt(2 * (gains * noise).sum(axis=1, keepdims=True)) / divisor

    def shrink_excess(values: Array) -> Array:
        spectrum = np.fft.rfft(values * phase_weights[:, None])
        spectrum[..., 1:] *= gains[:, None]
        filtered = np.fft.irfft(spectrum, len(open_phases)) / divisor[:, None]
        factors = _truncate_at_zero(1 + filtered, std_error[:, None])
        mean = divide_or_zero(
            factors @ total_expected[..., None], total_expected.sum(1)[:, None, None]
        )
        factors = factors / np.where(mean > 0, mean, 1)
        return _interpolate_phases(factors, open_phases, phase_count)

    other_expected = _sum_other_cycles(expected, decay)
    other_excess = divide_or_zero(_sum_other_cycles(residuals, decay), other_expected)
    is_replicated = other_expected > 1e-6 * expected
    return PatternFit(
        factors=shrink_excess(excess[:, None])[:, 0],
        held_out_factors=shrink_excess(np.where(is_replicated, other_excess, excess[:, None])),
        probability=probability,
    )


def _choose_trend(observed: Array, expected: Array, factors: Array) -> Array:
    """Return a continuous trend, unless a level that steps at each renewal fits clearly better."""
    trend = compute_trend(observed, expected * factors)
    _, cycle_count, phase_count = expected.shape
    if not 3 <= cycle_count < _MIN_ROBUST_CYCLES:
        return trend
    steps = divide_or_zero(observed.sum(axis=2), (expected * factors).sum(axis=2))[..., None]
    # A short part of a cycle cannot tell its level from its phases' factors.
    is_partial = (expected > 0).sum(axis=2, keepdims=True) < 0.5 * (expected > 0).sum(axis=2).max()
    steps = np.where(is_partial, trend, steps)
    starts, distances = np.arange(0, phase_count, max(phase_count // 12, 1)), []
    for candidate in (trend, steps):
        counts, means = (
            np.add.reduceat(table, starts, axis=2) for table in (observed, expected * candidate)
        )
        means *= divide_or_zero(counts.sum(axis=1), means.sum(axis=1))[:, None]
        distances.append(divide_or_zero((counts - means) ** 2, means).sum())
    df = max(np.count_nonzero(means) * (1 - 1 / cycle_count), 1)
    return steps if distances[0] > distances[1] * (1 + _STEP_EVIDENCE / df) else trend


def compute_trend(observed: Array, expected: Array) -> Array:
    """Return observed over expected in a centred window of one cycle, which holds no season.

    Within half a cycle of either end it is continued at the slope of the nearest cycle.
    """
    series_count, _, width = observed.shape
    flat_observed, flat_expected = (
        table.reshape(series_count, -1) for table in (observed, expected)
    )
    exposed = np.flatnonzero(flat_expected.any(axis=0))
    first, stop = exposed[0], exposed[-1] + 1
    width = min(width, stop - first)
    window_sums = []
    for values in (flat_observed, flat_expected):
        cumulative = np.zeros((series_count, stop - first + 1))
        values[:, first:stop].cumsum(axis=1, out=cumulative[:, 1:])
        window_sums.append(np.maximum(cumulative[:, width:] - cumulative[:, :-width], 0))
    counts, exposure = window_sums
    overall = divide_or_zero(flat_observed.sum(axis=1), flat_expected.sum(axis=1))[:, None]
    ratio = (counts + 1) * divide_or_zero(overall, exposure * overall + 1)
    index = np.arange(flat_observed.shape[1]) - first - width // 2
    trend = ratio[:, index.clip(0, ratio.shape[1] - 1)]
    lag = min(width, ratio.shape[1] - 1)
    if 2 * lag >= width > 1:
        for end, inner, distance in ((0, lag, -index), (-1, -1 - lag, index - ratio.shape[1] + 1)):
            change = np.log(np.maximum(divide_or_zero(ratio[:, end], ratio[:, inner]), 1e-3))
            noise = 1 / (counts[:, end] + 0.5) + 1 / (counts[:, inner] + 0.5)
            change = (change**3 / (change**2 + noise)).clip(-5, 5)
            is_outside = distance > 0
            trend[:, is_outside] *= np.exp(np.outer(change / lag, distance[is_outside]))
    return np.asarray(trend.reshape(observed.shape))


def _mark_single_cycle(expected: Array, is_exposed: Array) -> Array:
    """Flag series with nearly all events in one of several cycles: a level change, no season."""
    totals = expected.sum(axis=2)
    is_repeated = is_exposed.mean(axis=2).sum(axis=1) >= 1.99
    return np.asarray(is_repeated & (totals.max(axis=1) > _MAX_CYCLE_SHARE * totals.sum(axis=1)))[
        :, None
    ]


def _compute_robust_weights(observed: Array, expected: Array) -> Array | float:
    """Return weights that fade out the cycles with a holiday, a storm or another extreme."""
    if expected.shape[1] < _MIN_ROBUST_CYCLES:
        return 1.0
    fitted = expected * divide_or_zero(observed.sum(axis=1), expected.sum(axis=1))[:, None]
    distances = ((np.sqrt(observed + 1) - np.sqrt(fitted + 1)) ** 2).sum(axis=2)
    limit = (
        _ROBUST_LIMIT * np.quantile(distances, 0.75, axis=1, keepdims=True)
        + 0.5 * expected.shape[2]
        + 2
    )
    return np.asarray((limit / np.maximum(distances, limit))[..., None] ** 2)


def _choose_decay(residuals: Array, expected: Array, lead: int) -> float:
    """Return the weight of a cycle relative to the next, by rolling-origin validation."""
    series_count, cycle_count, _ = expected.shape
    first_target = max(lead + 2, cycle_count // 3)
    if cycle_count - first_target < 2:
        return 1.0
    targets = np.unique(
        np.linspace(first_target, cycle_count - 1, _MAX_VALIDATION_CYCLES).astype(int)
    )
    half_lives = np.geomspace(4 * cycle_count, 1, 6)
    ages = targets[:, None] - lead - np.arange(cycle_count)
    weights = np.where(ages >= 0, 0.5 ** (ages.clip(0) / half_lives[:, None, None]), 0)
    weights = weights.reshape(-1, cycle_count)
    shape = series_count, len(half_lives), len(targets), -1
    predicted = ((weights @ residuals) / (weights @ expected + 0.5)).reshape(shape)
    target_expected = expected[:, None, targets]
    errors = (residuals[:, None, targets] - predicted * target_expected) ** 2 / (
        target_expected + 1
    )
    # Square roots keep one abnormal cycle from deciding.
    part_starts = np.arange(0, errors.shape[3], max(errors.shape[3] // 4, 3))
    losses = (
        np.sqrt(np.add.reduceat(errors, part_starts, axis=3))
        .swapaxes(0, 1)
        .reshape(len(half_lives), -1)
    )
    gains = losses[0] - losses
    if not (
        gains.mean(axis=1) > _MIN_DECAY_SCORE * gains.std(axis=1) / math.sqrt(gains.shape[1])
    ).any():
        return 1.0
    totals = losses.sum(axis=1) + 1e-9
    evidence = (totals.min() / totals) ** (2 * losses.shape[1])
    return float(0.5 ** np.exp(-np.average(np.log(half_lives), weights=evidence)))


def _compute_harmonics(values: Array) -> Array:
    return np.fft.rfft(values, norm="forward")[..., 1:]


def _estimate_noise(
    residuals: Array, expected: Array, excess: Array, weights: Array, scale: Array, transform: Array
) -> Array:
    """Return the variance of each harmonic of the weighted mean cycle."""
    phase_count = expected.shape[2]
    poisson_noise = (((weights**2 @ expected) * scale**2).sum(axis=1) / phase_count**2)[:, None]
    cycle_weights = expected.sum(axis=2) * weights
    shares = divide_or_zero(cycle_weights, cycle_weights.sum(axis=1, keepdims=True))
    leverage = (shares**2).sum(axis=1, keepdims=True).clip(1e-9, 1)
    df = 1 / leverage - 1
    deviations = (residuals - excess[:, None] * expected) * scale[:, None] * weights[:, None]
    measured = (np.abs(_compute_harmonics(deviations)) ** 2).sum(axis=1) / np.maximum(
        1 - leverage, 0.05
    )
    measured = smooth_spectrum(measured)
    # With one cycle, only the highest harmonics show the noise.
    roughness = np.median(np.abs(transform[:, transform.shape[1] // 2 :]) ** 2, axis=1) / math.log(
        2
    )
    single_cycle_noise = np.maximum(poisson_noise, roughness[:, None] * (phase_count > 40))
    cell_df = df * (phase_count - 1)
    white = (cell_df * measured.mean(axis=1, keepdims=True) + single_cycle_noise) / (cell_df + 1)
    return np.asarray(
        (3 * df * measured + _WHITE_NOISE_DF * white) / (3 * df + _WHITE_NOISE_DF) + 1e-30
    )


def _sum_other_cycles(values: Array, decay: float) -> Array:
    """Return, for each cycle, the sum of the others weighted by `decay` to the distance."""
    cycle_count = values.shape[1]
    if cycle_count <= _MAX_EXACT_CYCLES:
        distance = np.abs(np.subtract.outer(np.arange(cycle_count), np.arange(cycle_count)))
        return np.asarray(np.where(distance > 0, decay**distance, 0) @ values)
    # A prefix scan that doubles its stride does the two exponential filters in log time.
    forward, backward, stride = values.copy(), values.copy(), 1
    while stride < cycle_count:
        forward[:, stride:] += decay**stride * forward[:, :-stride]
        backward[:, :-stride] += decay**stride * backward[:, stride:]
        stride *= 2
    return np.asarray(forward + backward - 2 * values)


def _truncate_at_zero(mean: Array, std_error: Array) -> Array:
    """Return the mean of a normal posterior restricted to positive values."""
    std_error = np.broadcast_to(np.maximum(std_error, 1e-9), mean.shape)
    is_near_zero = mean < 4 * std_error
    z = mean[is_near_zero] / std_error[is_near_zero]
    inverse_mills = math.sqrt(2 / math.pi) / special.erfcx(-z.clip(-1e3) / math.sqrt(2))
    mean[is_near_zero] = std_error[is_near_zero] * (z.clip(-1e3) + inverse_mills)
    return mean


def _interpolate_phases(values: Array, known_phases: Array, phase_count: int) -> Array:
    """Fill the phases without exposure, such as an unseen leap day, round the cycle."""
    if len(known_phases) == phase_count:
        return values
    nodes = np.concatenate(
        [known_phases[-1:] - phase_count, known_phases, known_phases[:1] + phase_count]
    )
    index, fraction = np.divmod(
        np.interp(np.arange(phase_count), nodes, np.arange(len(nodes)) - 1), 1
    )
    index = index.astype(np.intp)
    before, after = values.take(index, -1, mode="wrap"), values.take(index + 1, -1, mode="wrap")
    return np.asarray(before + (after - before) * fraction)
