"""A subject's total count under a gamma frailty of mean 1 and variance θ.

With n events, and H expected at a frailty of 1, the count is negative binomial and the frailty's
posterior is gamma. The log-likelihood of θ is Σ_{j<n} log(1 + jθ) − (n + 1/θ) log(1 + θH).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from polars_cyclic._arrays import Array, divide_or_zero

_MAX_EXACT_COUNT = 1 << 16
_SERIES_LIMIT = 1e-2
_SERIES = [polynomial.polyder((-1.0) ** np.arange(9) / np.arange(1, 10), k) for k in range(3)]
_INITIAL_VARIANCES = np.append(0, np.geomspace(1e-3, 30, 10))
_INITIAL_SAMPLE_SIZE = 2_000
_MAX_STEPS, _MAX_LOG_STEP, _LOG_STEP_TOLERANCE = 30, 1.5, 1e-2


def compute_posterior_mean(variance: Any, observed: Any, expected: Any) -> Any:
    """Return the frailty's posterior mean, from arrays or from expressions."""
    return (1 + variance * observed) / (1 + variance * expected)


def compute_variance_terms(observed: Array, expected: Array, variance: float) -> Array:
    """Return each subject's log-likelihood of θ and its two derivatives, as three rows."""
    terms = _expand_logarithm(expected, variance)
    return np.asarray(_sum_logarithms(observed, variance) - observed * terms[0] - terms[1])


def _expand_logarithm(size: Array, variance: float) -> Array:
    """Return log(1 + θ size) and the same over θ, each with its two derivatives in θ."""
    x, terms = variance * size, np.empty((2, 3, len(size)))
    logarithm, slope = np.log1p(x), size / (1 + x)
    terms[0] = logarithm, slope, -(slope**2)
    if variance > 0:
        terms[1, 0] = logarithm / variance
        terms[1, 1] = (slope - terms[1, 0]) / variance
        terms[1, 2] = (terms[0, 2] - 2 * terms[1, 1]) / variance
    if len(small := np.flatnonzero(x < _SERIES_LIMIT)):  # These differences have cancelled.
        for order, series in enumerate(_SERIES):
            values = polynomial.polyval(x[small], series) if variance else series[0]
            terms[1, order, small] = size[small] ** (order + 1) * values
    return terms


def _sum_logarithms(counts: Array, variance: float) -> Array:
    """Return Σ_{j<count} log(1 + jθ) and its two derivatives in θ."""
    exact_counts = np.minimum(counts, _MAX_EXACT_COUNT).astype(np.intp)
    j = np.arange(-1.0, exact_counts.max(initial=0)).clip(0)
    slope = j / (1 + variance * j)
    sums = np.array([np.log1p(variance * j), slope, -(slope**2)]).cumsum(axis=1)
    sums = sums.take(exact_counts, axis=1)
    if len(large := np.flatnonzero(counts > _MAX_EXACT_COUNT)):  # Integrate the other terms.
        ends = np.append(counts[large], _MAX_EXACT_COUNT) - 0.5
        logarithm, ratio = _expand_logarithm(ends, variance)
        integral = ends * logarithm + ratio - ends * np.array([[1], [0], [0]])
        sums[:, large] += integral[:, :-1] - integral[:, -1:]
    return np.asarray(sums)


@dataclass(frozen=True, eq=False, kw_only=True)
class SubjectTotals:
    """One event type's counts by subject, which are not multiplied by the case weights."""

    weight: Array
    observed: Array
    expected: Array

    def evaluate_likelihood(self, variance: float) -> Array:
        """Return the log-likelihood of θ and its two derivatives."""
        terms = compute_variance_terms(self.observed, self.expected, variance)
        return np.asarray(terms @ self.weight)

    @cached_property
    def shift(self) -> float:
        """The c for which the log-likelihood is nearly quadratic in log(θ + c)."""
        return float(divide_or_zero(self.weight @ self.expected, self.weight @ self.expected**2))

    def compute_information(self, variance: float) -> Array:
        """Return an approximation of each subject's weighted expected information about θ."""
        return np.asarray(self.weight * (self.expected / (1 + variance * self.expected)) ** 2 / 2)

    def search_variance(self) -> float:
        """Return the best θ of a coarse grid, because the likelihood may have two maxima."""
        rows = slice(None, None, 1 + len(self.weight) // _INITIAL_SAMPLE_SIZE)
        sample = SubjectTotals(
            weight=self.weight[rows], observed=self.observed[rows], expected=self.expected[rows]
        )
        values = [sample.evaluate_likelihood(variance)[0] for variance in _INITIAL_VARIANCES]
        return float(_INITIAL_VARIANCES[np.argmax(values)])

    def improve_variance(self, variance: float, terms: Array) -> tuple[float, float, float]:
        """Take Newton steps in log(θ + c) from `variance`, where `evaluate` returns `terms`.

        Return θ, its log-likelihood, and the Newton decrement of the first step.
        """
        low, high, decrement = -1.0, math.inf, 0.0
        for iteration in range(_MAX_STEPS):
            scale = variance + self.shift
            score = terms[1] * scale
            if not score or (not variance and score < 0):
                break
            information = max(-terms[2] * scale**2 - score, abs(score) / _MAX_LOG_STEP)
            decrement = decrement if iteration else score**2 / information
            low, high = (variance, high) if score > 0 else (low, variance)
            trial = max(variance + scale * math.expm1(score / information), 0)
            if abs(score) < _LOG_STEP_TOLERANCE * information and trial:
                return trial, terms[0] + score**2 / information / 2, decrement
            variance = trial if low < trial < high else (max(low, 0) + high) / 2
            terms = self.evaluate_likelihood(variance)
        return variance, terms[0], decrement
