"""The level common to all subjects: a posterior average of Gaussian processes for its logarithm.

Times are in blocks, counted from the end of the history, so that the past is negative.
"""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._prediction.gaussian_process import (
    compute_averaging_factor,
    compute_posteriors,
    compute_restricted_likelihood,
)
from polars_cyclic._prediction.level_models import LevelModels

_MAX_NODES, _MIN_NODE_EVENTS = 48, 8
# A node this far from its neighbours, in logs and in standard deviations, is a past epidemic.
_MIN_EPIDEMIC_LOG_RATIO, _MIN_EPIDEMIC_SCORE = 1.0, 6
_MAX_MODELS, _RECENT_BLOCKS = 24, 9
# A lognormal's mean exceeds its median without bound, by a tail that no data have shown.
_MAX_MEAN_CORRECTION, _MAX_SMEARED_RATIO = 0.1, 4
# No model is true, so the likelihood is tempered and the average rests on more of them.
_LIKELIHOOD_WEIGHT = 0.7
_HORIZONS = np.concatenate([np.arange(0.5, 6), np.geomspace(7, 1e5, 32)])


@dataclass(frozen=True, kw_only=True, eq=False)
class LevelCounts:
    """All subjects' counts by block, where `expected` holds every effect but the level."""

    observed: Array
    expected: Array
    times: Array
    lengths: Array
    renewal: float
    """The time at which one cycle begins."""
    cycle_length: float
    dispersion: float
    """The variance of counts over Poisson's."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Level:
    """The posterior of the level at past and future `times`."""

    times: Array
    mean: Array
    persistent_variance: Array
    """The relative variance that is shared by all times up to each of `times`."""
    transient_variance: Array
    """The relative variance of shocks that fade within `transient_memory` blocks."""
    transient_memory: float
    block_variance: float
    """The relative variance of shocks that last one block."""

    def evaluate_mean(self, times: Array) -> Array:
        return np.asarray(np.exp(np.interp(times, self.times, np.log(self.mean))))

    def compute_variances(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """Return the relative variances of the mean level and of block shocks over each window."""
        length = np.maximum(stop - start, 1e-9)
        persistent = np.interp(start + 0.45 * length, self.times, self.persistent_variance)
        transient = np.interp(start + 0.5 * length, self.times, self.transient_variance)
        transient = transient * compute_averaging_factor(
            np.maximum(length - 1, 0) / self.transient_memory
        )
        return persistent + transient, self.block_variance / np.maximum(length, 1)


def merge_blocks(block_count: int, node_count: int, min_size: int = 1) -> Array:
    """Return the first block of each node. Recent nodes are short, and older ones longer."""
    if block_count <= node_count * min_size:
        sizes = np.full(node_count, min_size)
    else:
        growth = np.geomspace(1e-3, 1, 200)[:, None]
        exponents = np.minimum(growth * np.arange(node_count) ** 2 / node_count, 20)
        candidates = (min_size * np.exp(exponents)).astype(int)
        sizes = candidates[(candidates.sum(axis=1) >= block_count).argmax()]
    return np.unique(np.append((block_count - sizes.cumsum()).clip(0), 0))


def estimate_level(level_counts: LevelCounts, *, force_trend: bool = False) -> Level:
    """Fit the level to the counts. With `force_trend`, every model has an undamped trend."""
    mean_ratio = max(level_counts.observed.sum(), 0.5) / level_counts.expected.sum()
    models, counts, exposure = _build_models(level_counts, mean_ratio, force_trend)
    sizes, priors, block_variances = models.list_models()
    covariance = np.tensordot(sizes, models.build_node_kernels(), 1)
    diagonal = np.arange(len(exposure))
    covariance[:, diagonal, diagonal] += (
        models.count_noise + block_variances[:, None] / models.lengths + 1e-10
    )
    log_likelihood = compute_restricted_likelihood(covariance, models.log_ratios)
    log_posterior = np.log(priors) + _LIKELIHOOD_WEIGHT * log_likelihood
    best = np.argsort(-log_posterior)[:_MAX_MODELS]
    weights = np.exp(log_posterior[best] - log_posterior[best[0]])
    weights, sizes = weights / weights.sum(), sizes[best]

    targets = np.append(models.times, _HORIZONS)
    means, variances = compute_posteriors(
        covariance[best],
        np.tensordot(sizes, models.build_kernels(targets), 1),
        sizes @ models.build_kernel_diagonals(targets),
        models.log_ratios,
    )
    log_mean = weights @ means
    variance = weights @ (variances + (means - log_mean) ** 2)
    memories = models.transient_memories
    transient_sizes = weights @ sizes[:, : len(memories)] + 1e-15
    transient = transient_sizes @ -np.expm1(-2 * (targets.clip(-0.5) + 0.5) / memories[:, None])
    transient = np.minimum(transient, variance)
    # Duan's smearing turns the mean of a logarithm into the mean of a count.
    fitted = exposure * np.exp(log_mean[: len(exposure)])
    shock_variance = weights @ block_variances[best] + transient_sizes.sum()
    node_weights = 1 / (1 + shock_variance * fitted / models.lengths)
    counts = np.minimum(counts, _MAX_SMEARED_RATIO * (fitted + 1))
    smearing = (node_weights @ counts + 1e-9) / (node_weights @ fitted + 1e-9)
    return Level(
        times=targets,
        mean=mean_ratio
        * smearing
        * np.exp((log_mean + np.minimum(transient / 2, _MAX_MEAN_CORRECTION)).clip(-30, 30)),
        persistent_variance=np.expm1(np.minimum(variance - transient, 3)),
        transient_variance=np.expm1(transient),
        transient_memory=float(np.average(memories, weights=transient_sizes)),
        block_variance=float(np.expm1(weights @ block_variances[best])),
    )


def _build_models(
    level_counts: LevelCounts, mean_ratio: float, force_trend: bool
) -> tuple[LevelModels, Array, Array]:
    """Merge blocks into nodes with enough events. Also return observed and expected counts."""
    observed, expected = level_counts.observed, level_counts.expected * mean_ratio
    batch_size = max(level_counts.dispersion, 1)
    block_events = max(observed.sum() / batch_size, 1) / np.count_nonzero(expected)
    # A log that has only lately become busy needs short nodes all the same.
    block_events = max(block_events, float(np.median(observed[-_RECENT_BLOCKS:])) / batch_size)
    min_size = int(np.ceil(_MIN_NODE_EVENTS / block_events))
    starts = merge_blocks(len(observed), _MAX_NODES, min_size)
    rows = (
        observed,
        expected,
        expected * level_counts.times,
        expected**2 / level_counts.lengths.clip(0.1, 1),
    )
    sums = np.add.reduceat(rows, starts, axis=1)
    counts, exposure, moments, squares = sums[:, sums[1] > 0]
    log_ratios = np.log((counts + batch_size / 2) / (exposure + batch_size / 2))
    excess = _compute_epidemic_excess(log_ratios, batch_size / (counts + batch_size))
    log_ratios, counts = log_ratios - excess, counts * np.exp(-excess)
    local_ratios = np.exp(np.convolve(np.pad(log_ratios, 2, "edge"), np.full(5, 0.2), "valid"))
    local_counts = np.minimum(exposure * local_ratios, 3 * (counts + batch_size))
    models = LevelModels(
        times=moments / exposure,
        lengths=exposure**2 / squares,
        log_ratios=log_ratios,
        count_noise=level_counts.dispersion / np.maximum(local_counts, batch_size / 2),
        renewal=level_counts.renewal,
        cycle_length=level_counts.cycle_length,
        force_trend=force_trend,
    )
    return models, counts, exposure


def _compute_epidemic_excess(log_ratios: Array, count_noise: Array) -> Array:
    """Return how far the nodes of an epidemic that is over lie above their running median."""
    if len(log_ratios) < 12:
        return np.zeros(len(log_ratios))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(log_ratios, 4, "edge"), 9)
    excess = log_ratios - np.median(windows, axis=1)
    variance = count_noise + np.median(np.diff(log_ratios) ** 2)
    limit = np.maximum(_MIN_EPIDEMIC_LOG_RATIO, _MIN_EPIDEMIC_SCORE * np.sqrt(variance))
    return np.asarray(np.where(excess > limit, excess, 0))
