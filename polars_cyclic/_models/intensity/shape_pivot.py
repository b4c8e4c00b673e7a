"""Intervals and tests for a power law's shape β that allow for its skewed sampling distribution.

For one system observed from age 0, n β / β̂ has the Gamma(n) distribution, or Gamma(n − 1) if the
last failure ends the observation (Crow). In general the pivot is a (β + c) / (β̂ + c), where
a = ((β̂ + c) / standard error)², and the shift c matches the log-likelihood's third derivative. It
is 0 for subjects observed from age 0 to a common age, and grows with delayed entry.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._inference.trend_tests import mark_truncating_events
from polars_cyclic._models.intensity.likelihood import evaluate_log_likelihood
from polars_cyclic._models.intensity.solve import IntensitySolution
from polars_cyclic._time.axis import TimeAxis

_SLOPE_STEP = 1e-3
# With more events in every type, the shift changes no bound by 2% of a standard error.
_MAX_SHIFTED_EVENTS = 20_000
# The least skewness, as a fraction of that of observation from age 0.
_MIN_SKEWNESS = 1e-3


@dataclass(frozen=True, eq=False, kw_only=True)
class ShapePivot:
    """Arrays have one entry per event type that has events."""

    shape: Array
    shift: Array
    retained_fraction: Array
    """(n − 1) / n for one system whose last failure ended its observation, and otherwise 1."""

    @classmethod
    def from_solution(
        cls, solved: IntensitySolution, dataset: Dataset, truncating_counts: Array | None
    ) -> Self:
        spec, estimate, summary = solved.context.spec, solved.solution.estimate[0], dataset.summary
        levels = np.array([spec.get_level_index(index) for index in spec.active_types])
        slopes, counts = levels + 1, summary.event_counts[spec.active_types]
        shape, shift = 1 + estimate[slopes] / spec.baseline.scale, np.zeros(len(levels))
        if counts.min() <= _MAX_SHIFTED_EVENTS:
            points = np.tile(estimate, (2, 1))
            points[1, slopes] += _SLOPE_STEP
            information = solved.blocks.sum(evaluate_log_likelihood, points, None, True).information
            total = information[:, levels, levels]
            variance = (
                information[:, slopes, slopes] / total
                - (information[:, levels, slopes] / total) ** 2
            )
            # From age 0, u is exponential, and 1 / sd(u) equals β x scale: it has slope 1 in θ.
            precision, perturbed = variance**-0.5
            skewness = np.maximum((perturbed - precision) / _SLOPE_STEP, _MIN_SKEWNESS)
            shift = np.maximum(precision / skewness / spec.baseline.scale - shape, 0)
        retained_fraction = np.ones(len(levels))
        if truncating_counts is not None:
            retained_fraction -= truncating_counts[spec.active_types] / np.maximum(counts, 2)
        return cls(shape=shape, shift=shift, retained_fraction=retained_fraction)

    def compute_bounds(self, std_error: Array, critical_value: Array) -> tuple[Array, Array]:
        """Return the shapes at which the pivot's normal score is ∓`critical_value`."""
        size, tail = self._compute_size(std_error), special.ndtr(-critical_value)
        quantiles = (
            invert(size * self.retained_fraction, tail)
            for invert in (special.gammaincinv, special.gammainccinv)
        )
        low, high = (value / size * (self.shape + self.shift) - self.shift for value in quantiles)
        return low.clip(0), high

    def compute_null_scores(self, std_error: Array) -> Array:
        """Return the normal scores of the hypothesis β = 1; positive where the shape is above 1."""
        size = self._compute_size(std_error)
        pivot = size * (1 + self.shift) / (self.shape + self.shift)
        order = size * self.retained_fraction
        lower, upper = special.gammainc(order, pivot), special.gammaincc(order, pivot)
        scores = np.where(lower < upper, -special.ndtri(lower), special.ndtri(upper))
        # Where a tail underflows, the signed root of the likelihood ratio has the same limit.
        root = np.sign(order - pivot) * np.sqrt(2 * special.kl_div(order, pivot))
        return np.asarray(np.where(np.isfinite(scores), scores, root))

    def _compute_size(self, std_error: Array) -> Array:
        return np.asarray(((self.shape + self.shift) / std_error) ** 2)


def count_truncating_events(dataset: Dataset) -> Array | None:
    """Return by type how many events end the observation of a single system; None for others."""
    if dataset.summary.subject_count > 1 or dataset.read_plan.event_schema.input_format == "counts":
        return None
    counts: Array = dataset.blocks.sum(
        _count_in_block, dataset.read_plan.axis, dataset.summary.last_tick
    )
    return counts


def _count_in_block(block: EventBlock, axis: TimeAxis, last_tick: Any) -> Array:
    return np.array(
        [
            mark_truncating_events(spells, axis, last_tick, 1, None).sum()
            for spells in block.event_types
        ]
    )
