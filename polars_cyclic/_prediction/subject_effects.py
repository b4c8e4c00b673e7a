"""Each subject's multiplier: a permanent gamma frailty times a drifting part, by a Kalman filter.

Times are in blocks. The update is conjugate, so that without drift the multiplier is the gamma
posterior mean (1 + θ N) / (1 + θ E).
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._inference.gamma_frailty import compute_posterior_mean
from polars_cyclic._prediction.gaussian_process import compute_averaging_factor

_FRAILTY_VARIANCES = np.append(1e-9, np.geomspace(1e-3, 20, 31))
_DRIFT_VARIANCES = np.geomspace(1e-4, 1, 9)
_MEMORY_SPANS = (1 / 20, 1 / 6, 1 / 2)
# The gain in log likelihood that drift must bring.
_DRIFT_PENALTY = 2.0
_MIN_CALIBRATION_SUBJECTS = 100

Innovations = list[tuple[Array, Array, Array]]


@dataclass(frozen=True, kw_only=True, eq=False)
class SubjectPrior:
    """The population of multipliers. While they are estimated, the fields are candidate columns."""

    frailty_variance: Any = 0.0
    walk_variance: Any = 0.0
    """The variance that the permanent part gains in each block."""
    span: Any = 0.0
    """The blocks over which it had done so at the end of the fit."""
    drift_variance: Any = 0.0
    drift_memory: Any = 1.0
    dispersion: Any = 1.0
    """The variance of a subject's count in a block, over Poisson's."""
    shock_variance: Any = 0.0
    """The relative variance of a subject's own shocks that last one block."""
    calibration: Any = 1.0
    """The power of the filtered multipliers that best predicted the end of the history."""

    @property
    def is_static(self) -> bool:
        return not (self.drift_variance or self.walk_variance)

    @property
    def total_variance(self) -> float:
        """The variance of a new subject's multiplier."""
        return float(self.frailty_variance + self.drift_variance + self.walk_variance * self.span)


@dataclass(frozen=True, kw_only=True, eq=False)
class SubjectPosterior:
    """The two parts of each subject's log multiplier at the end of the history."""

    permanent: Array
    drifting: Array
    permanent_variance: Array
    drifting_variance: Array
    covariance: Array

    @staticmethod
    def from_prior(prior: SubjectPrior, subject_count: int) -> SubjectPosterior:
        zeros = np.zeros(np.broadcast_shapes(np.shape(prior.drift_variance), (subject_count,)))
        return SubjectPosterior(
            permanent=zeros,
            drifting=zeros,
            permanent_variance=zeros + prior.frailty_variance,
            drifting_variance=zeros + prior.drift_variance,
            covariance=zeros,
        )

    def raise_to_power(self, exponent: float) -> SubjectPosterior:
        return replace(self, permanent=self.permanent * exponent, drifting=self.drifting * exponent)

    @staticmethod
    def from_totals(variance: float, observed: Array, expected: Array) -> SubjectPosterior:
        """Return the exact posterior of a gamma frailty."""
        return replace(
            SubjectPosterior.from_prior(SubjectPrior(), len(observed)),
            permanent=np.log(compute_posterior_mean(variance, observed, expected)),
            permanent_variance=variance / (1 + variance * observed),
        )

    def advance_time(self, prior: SubjectPrior, elapsed: Array | float) -> SubjectPosterior:
        decay = np.exp(-elapsed / prior.drift_memory)
        return replace(
            self,
            permanent_variance=self.permanent_variance + prior.walk_variance * elapsed,
            drifting=self.drifting * decay,
            drifting_variance=(self.drifting_variance - prior.drift_variance) * decay**2
            + prior.drift_variance,
            covariance=self.covariance * decay,
        )

    @cached_property
    def multiplier(self) -> Array:
        return np.asarray(np.exp(self.permanent + self.drifting))

    @cached_property
    def relative_variance(self) -> Array:
        variance = self.permanent_variance + 2 * self.covariance + self.drifting_variance
        return np.asarray(np.maximum(variance, 1e-12))


def filter_subjects(
    prior: SubjectPrior,
    posterior: SubjectPosterior,
    edges: Array,
    observed: Array,
    expected: Array,
    *,
    start_times: Array | float,
    innovations: Innovations | None = None,
) -> SubjectPosterior:
    """Update `posterior` from `start_times` to `edges[-1]`, with counts of shape (nodes, subjects).

    Each node's counts, predictive means and variances over the means are appended to
    `innovations`, if it is given.
    """
    time = start_times
    for start, stop, counts, exposure in zip(
        edges[:-1], edges[1:], observed, expected, strict=True
    ):
        middle = np.maximum((start + stop) / 2, time)
        state, time = posterior.advance_time(prior, middle - time), middle
        variance, mean = state.relative_variance, state.multiplier * exposure
        dispersion = prior.dispersion + prior.shock_variance / max(stop - start, 1) * mean
        if innovations is not None:
            innovations.append((counts, mean, dispersion + variance * mean))
        count_information, mean_information = (
            variance * counts / dispersion,
            variance * mean / dispersion,
        )
        change = np.log((1 + count_information) / (1 + mean_information)) / variance
        reduction = count_information / (1 + count_information) / variance
        permanent_gain = state.permanent_variance + state.covariance
        drifting_gain = state.drifting_variance + state.covariance
        posterior = SubjectPosterior(
            permanent=state.permanent + permanent_gain * change,
            drifting=state.drifting + drifting_gain * change,
            permanent_variance=state.permanent_variance - permanent_gain**2 * reduction,
            drifting_variance=state.drifting_variance - drifting_gain**2 * reduction,
            covariance=state.covariance - permanent_gain * drifting_gain * reduction,
        )
    return posterior.advance_time(prior, edges[-1] - time)


def estimate_frailty_variance(observed: Array, expected: Array, dispersion: float = 1.0) -> float:
    """Return the posterior mean of the gamma variance, from subjects' totals.

    The prior is log-uniform, with half its mass at 0.
    """
    if np.count_nonzero(expected) < 2:
        return 0.0
    ratios = dispersion + _FRAILTY_VARIANCES[:, None] * expected
    log_likelihood = _compute_log_pmf(observed, expected, ratios).sum(axis=1)
    weights = np.exp(log_likelihood - log_likelihood.max())
    weights[0] *= len(weights) - 1
    return float(np.average(_FRAILTY_VARIANCES, weights=weights))


def estimate_prior(
    edges: Array, observed: Array, expected: Array, noises: Sequence[tuple[float, float]]
) -> SubjectPrior:
    """Choose the population's drift by the predictive likelihood of a sample of subjects.

    `noises` are the candidates for the dispersion and the shock variance.
    """
    span = max(edges[-1] - edges[0], 1.0)
    static_variance = estimate_frailty_variance(
        observed.sum(axis=0), expected.sum(axis=0), noises[0][0]
    )
    # An underdispersed count is a multiple of a Poisson one.
    unit = min(1.0, *(dispersion for dispersion, _ in noises))

    def build_prior(
        walk: Any, drift: Any, memory: Any, dispersion: Any, shock: Any
    ) -> SubjectPrior:
        averaged = drift * compute_averaging_factor(span / memory) + walk / 3
        return SubjectPrior(
            frailty_variance=np.maximum(static_variance - averaged, 0),
            walk_variance=walk / span,
            span=span,
            drift_variance=drift,
            drift_memory=memory,
            dispersion=dispersion,
            shock_variance=shock,
        )

    def score_candidates(candidates: Array) -> Array:
        priors, innovations = build_prior(*candidates.T[:, :, None]), Innovations()
        initial = SubjectPosterior.from_prior(priors, observed.shape[1])
        filter_subjects(
            priors,
            initial,
            edges,
            observed,
            expected,
            start_times=edges[0],
            innovations=innovations,
        )
        log_likelihood = sum(
            _compute_log_pmf(counts / unit, mean / unit, ratio / unit).sum(axis=1)
            for counts, mean, ratio in innovations
        )
        return np.asarray(
            log_likelihood - _DRIFT_PENALTY * np.count_nonzero(candidates[:, :2], axis=1)
        )

    best = np.array([0.0, 0.0, 1.0, *noises[0]])
    if _has_drift(observed, expected, noises[0][0]):
        # Each kind of change is scored alone, and then the best of each together.
        smallest = 1 / np.sqrt((observed.sum(axis=0) ** 2).sum())
        variances = _DRIFT_VARIANCES[min(smallest, 0.1) <= _DRIFT_VARIANCES]
        memories = np.maximum(np.array(_MEMORY_SPANS) * span, 1)
        walks = [(3 * variance, 0, 1, *noises[0]) for variance in variances]
        drifts = [(0, *pair, *noises[0]) for pair in itertools.product(variances, memories)]
        scores = score_candidates(np.array(walks + drifts))
        walk, (_, drift, *_) = (
            walks[scores[: len(walks)].argmax()][0],
            drifts[scores[len(walks) :].argmax()],
        )
        sizes = [
            (walk * a, drift * b)
            for a, b in (
                (0, 0),
                (1, 0),
                (0, 0.6),
                (0, 1),
                (0, 1.7),
                (0.5, 0.1),
                (0.1, 0.5),
                (0.3, 0.3),
            )
        ]
        candidates = np.array(
            [
                (*size, memory, *noise)
                for size, memory, noise in itertools.product(sizes, memories, noises)
            ]
        )
        best = candidates[score_candidates(candidates).argmax()]
    return SubjectPrior(**{name: float(value) for name, value in vars(build_prior(*best)).items()})


def calibrate_prior(
    prior: SubjectPrior, edges: Array, observed: Array, expected: Array, cycle_length: float
) -> SubjectPrior:
    """Correct a filter's over- or underreaction by Poisson regression on a held-out last cycle."""
    cut = int(np.abs(edges - edges[-1] + min(cycle_length, (edges[-1] - edges[0]) / 3)).argmin())
    if (
        prior.is_static
        or not 0 < cut < len(edges) - 1
        or observed.shape[1] < _MIN_CALIBRATION_SUBJECTS
    ):
        return prior
    initial = SubjectPosterior.from_prior(prior, observed.shape[1])
    posterior = filter_subjects(
        prior, initial, edges[: cut + 1], observed[:cut], expected[:cut], start_times=edges[0]
    )
    log_multiplier = np.log(posterior.advance_time(prior, (edges[-1] - edges[cut]) / 2).multiplier)
    counts, mean = observed[cut:].sum(axis=0), expected[cut:].sum(axis=0) * np.exp(log_multiplier)
    if not counts.any():
        return prior
    mean *= counts.sum() / mean.sum()
    weights = 1 / (prior.dispersion + posterior.relative_variance * mean)
    centred = log_multiplier - np.average(log_multiplier, weights=mean * weights)
    scores, information = (counts - mean) * weights * centred, (mean * weights) @ centred**2 + 1e-9
    reliability = max(1 - 2 * (scores @ scores) / (scores.sum() ** 2 + 1e-300), 0)
    return replace(
        prior, calibration=float(np.clip(1 + reliability * scores.sum() / information, 0.5, 1.25))
    )


def _has_drift(observed: Array, expected: Array, dispersion: float) -> bool:
    """Test whether subjects' residuals about their own means persist, over thirds or eighths."""
    fitted = expected * divide_or_zero(observed.sum(axis=0), expected.sum(axis=0))
    for part_count in (3, 8):
        totals = fitted.sum(axis=1).cumsum()
        parts = (part_count * (totals - fitted.sum(axis=1) / 2) / max(totals[-1], 1e-9)).astype(
            np.intp
        )
        counts, means = (
            sum_by_index(parts, table.T, part_count + 1) for table in (observed, fitted)
        )
        df = np.maximum(np.count_nonzero(means, axis=1) - 1, 0).sum()
        if divide_or_zero((counts - means) ** 2, means).sum() / dispersion > df + 2 * np.sqrt(
            2 * df
        ):
            return True
    return False


def _compute_log_pmf(counts: Array, mean: Array, variance_ratio: Array) -> Array:
    """Return the negative binomial's log probability, up to a term in `counts` alone."""
    excess = np.maximum(variance_ratio - 1, 1e-6)
    size = divide_or_zero(mean, excess) + 1e-12
    log_ratio = np.log1p(excess)
    log_pmf, counts = -size * log_ratio, np.broadcast_to(counts, size.shape)
    has_events = counts > 0
    counts, size, excess, log_ratio = (v[has_events] for v in (counts, size, excess, log_ratio))
    log_pmf[has_events] += (
        special.gammaln(counts + size)
        - special.gammaln(size)
        + counts * (np.log(excess) - log_ratio)
    )
    return np.asarray(log_pmf)
