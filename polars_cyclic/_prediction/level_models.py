"""The candidate models of the log level: their kernels, variances and prior probabilities.

Times are in blocks from the end of the history.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_cyclic._arrays import Array, mark_run_starts
from polars_cyclic._prediction.gaussian_process import compute_averaging_factor

_SHORT_MEMORY, _LONG_MEMORY, _SLOPE_MEMORY = 2.0, 8.0, 12.0
# Counting noise beyond this variance of a block's log count suggests no larger real changes.
_MAX_COUNT_SCALE = 0.02

# The first three kernels are transient.
_KERNELS = ("short", "long", "cycle", "walk", "slope", "trend", "shift")
# A model takes one entry from each list: a kernel, its variance as a multiple of its scale, and
# the entry's prior probability.
_TRANSIENT_CHOICES = [
    ("short", 0, 0.4),
    *((name, size, 0.2 / 3) for name in ("short", "long") for size in (0.25, 1, 4)),
    *(("cycle", size, 0.2) for size in (0.5, 1.5, 5)),
]
_WALK_CHOICES = [("walk", 0, 0.4), *(("walk", size, 0.15) for size in (0.004, 0.025, 0.15, 0.8))]
_SLOPE_CHOICES = [
    ("trend", 0, 0.5),
    *(("trend", size, 0.125) for size in (3e-4, 0.03)),
    *(("slope", size, 0.125) for size in (0.003, 0.05)),
]
# Added to the prior of the first model, in which the level is constant.
_STATIONARY_PRIOR = 1.0
# The prior weight of one shift, in place of a walk.
_SHIFT_PRIOR = 0.6


@dataclass(frozen=True, kw_only=True, eq=False)
class LevelModels:
    """The models for log observed over expected in nodes, which are runs of blocks."""

    times: Array
    lengths: Array
    log_ratios: Array
    count_noise: Array
    renewal: float
    cycle_length: float
    force_trend: bool

    @property
    def transient_memories(self) -> Array:
        return np.array([_SHORT_MEMORY, _LONG_MEMORY, self.cycle_length / 2])

    def list_models(self) -> tuple[Array, Array, Array]:
        """Return each model's kernel variances, its prior, and the variance of its block shocks."""
        scale, count_scale = self._estimate_block_scale()
        unit, cycle_scale = (
            scale - count_scale + min(count_scale, _MAX_COUNT_SCALE),
            self._estimate_cycle_scale(),
        )
        scales = dict.fromkeys(_KERNELS, unit) | {
            "cycle": max(cycle_scale, unit / 4),
            "shift": self._shift[1] ** 2,
        }
        slopes = [("trend", 1.0, 1.0)] if self.force_trend else _SLOPE_CHOICES
        models = [
            *itertools.product(_TRANSIENT_CHOICES, _WALK_CHOICES, slopes),
            *itertools.product(
                _TRANSIENT_CHOICES[:7], [("shift", 1, self._compute_shift_prior())], slopes[:3:2]
            ),
        ]
        sizes, priors = np.zeros((len(models), len(_KERNELS))), np.ones(len(models))
        for index, model in enumerate(models):
            for name, size, probability in model:
                sizes[index, _KERNELS.index(name)] = size * scales[name]
                priors[index] *= probability
        priors[0] += _STATIONARY_PRIOR
        # However smooth the level is, the steepest trend must explain its change by cycle.
        trends = sizes[:, _KERNELS.index("trend")]
        trends[trends == trends.max()] = max(trends.max(), 2 * cycle_scale / self.cycle_length**2)
        # Half the variance of each kernel's change from one block to the next.
        roughness = np.array([*-np.expm1(-1 / self.transient_memories[:2]), 0, 0.5, 0.25, 0, 0])
        return sizes, priors, np.maximum(scale - count_scale - sizes @ roughness, 0)

    def build_node_kernels(self) -> Array:
        kernels = self.build_kernels(self.times)
        # A long node averages a transient shock away.
        for kernel, memory in zip(
            kernels, (_SHORT_MEMORY, _LONG_MEMORY, self.cycle_length), strict=False
        ):
            factor = np.sqrt(compute_averaging_factor((self.lengths - 1).clip(0) / memory))
            kernel *= np.outer(factor, factor)
        return kernels

    def build_kernels(self, targets: Array) -> Array:
        """Return each kernel's covariance between `targets` and the nodes."""
        times, distance = self.times, np.abs(targets[:, None] - self.times)
        kernels: list[Array] = [
            np.exp(-distance / _SHORT_MEMORY),
            np.exp(-distance / _LONG_MEMORY),
            self._compute_cycles(targets)[:, None] == self._compute_cycles(times),
            (np.abs(targets)[:, None] + np.abs(times) - distance) / 2,
            (
                _integrate_slope(targets)[:, None]
                + _integrate_slope(times)
                - _integrate_slope(distance)
            )
            / 2,
            np.outer(self._damp_times(targets), times),
            np.outer(targets >= self._shift[0], times >= self._shift[0]),
        ]
        return np.array(kernels)

    def build_kernel_diagonals(self, targets: Array) -> Array:
        # A level that has shifted once in the span of the log may do so again at that rate.
        shift = (targets >= self._shift[0]) + targets.clip(0) / self._span
        trend = self._damp_times(targets) ** 2
        return np.vstack(
            [np.ones((3, len(targets))), np.abs(targets), _integrate_slope(targets), trend, shift]
        )

    @property
    def _span(self) -> float:
        return float(1 - self.times[0])

    @cached_property
    def _shift(self) -> tuple[float, float]:
        """The time and the size of the single shift that explains the most."""
        if len(self.times) < 4:
            return math.inf, 0.0
        weights = 1 / (self.count_noise + self._estimate_block_scale()[0] / self.lengths)
        residuals = weights * (self.log_ratios - np.average(self.log_ratios, weights=weights))
        before, sums = weights.cumsum()[:-2], residuals.cumsum()[:-2]
        information = before * (1 - before / weights.sum())
        index = int((sums**2 / information).argmax())
        return float(self.times[index + 1]), float(sums[index] / information[index])

    def _compute_shift_prior(self) -> float:
        """Share the prior among the nodes, and again among renewals, where shifts are common."""
        is_renewal = mark_run_starts(self._compute_cycles(self.times))
        share = is_renewal[self.times == self._shift[0]].any() / is_renewal.sum()
        return float(_SHIFT_PRIOR * (1 / len(self.times) + share))

    def _compute_cycles(self, times: Array) -> Array:
        return np.asarray((times - self.renewal) // self.cycle_length)

    def _damp_times(self, times: Array) -> Array:
        """A trend is continued for about as long as it was observed, unless it is forced."""
        damped: Array = np.where(
            times < 0, times, -self._span * np.expm1(-times.clip(0) / self._span)
        )
        return times if self.force_trend else damped

    def _estimate_block_scale(self) -> tuple[float, float]:
        """Return one block's variance about its neighbours, and the part due to counting."""
        log_ratios, count_noise, lengths = self.log_ratios, self.count_noise, self.lengths
        if len(log_ratios) < 3:
            return float((count_noise * lengths).mean()), float((count_noise * lengths).mean())
        steps = np.diff(log_ratios)
        inverse_lengths = 1 / lengths[1:] + 1 / lengths[:-1]
        weights = 1 / (lengths[1:] + lengths[:-1]).clip(2) ** 2
        squares = (steps - np.average(steps, weights=weights)) ** 2 / inverse_lengths
        squares = np.minimum(
            squares, 30 * np.quantile(squares, 0.75) + 1e-12
        )  # a shift is no noise
        count_scale = float(
            np.average((count_noise[1:] + count_noise[:-1]) / inverse_lengths, weights=weights)
        )
        scale = float(np.average(squares, weights=weights)) * len(steps) / (len(steps) - 1)
        scale -= count_scale * math.sqrt(
            3 / len(steps)
        )  # its standard error under pure counting noise
        return max(scale, count_scale, 1e-12), count_scale

    def _estimate_cycle_scale(self) -> float:
        """Return half the mean squared change between cycles."""
        starts = np.flatnonzero(mark_run_starts(self._compute_cycles(self.times)))
        if len(starts) < 2:
            return 0.0
        weights = np.add.reduceat(self.lengths, starts)
        changes = np.diff(np.add.reduceat(self.log_ratios * self.lengths, starts) / weights)
        return float(np.average(changes**2, weights=np.minimum(weights[1:], weights[:-1]))) / 2


def _integrate_slope(distance: Array) -> Array:
    """Return the variance of the integral of a unit Ornstein-Uhlenbeck slope."""
    ratio = np.abs(distance) / _SLOPE_MEMORY
    return np.asarray(2 * _SLOPE_MEMORY**2 * (ratio + np.expm1(-ratio)))
