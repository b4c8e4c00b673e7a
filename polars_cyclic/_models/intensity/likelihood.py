"""The log-likelihood and its derivatives, as sums over batches of spells.

With exact times it is Σ log λ(event) − Σ m(spell), where m is the integral of λ over the spell.
With inspection counts it is Σ n log m − m. On dates, λ(event) is the integral over the event's day.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.solver import Evaluation, Objective
from polars_cyclic._models.intensity.intervals import IntervalIntegrals
from polars_cyclic._models.intensity.spec import select_local_coefficients
from polars_cyclic._models.intensity.spell_batches import (
    IntensityBlock,
    LikelihoodContext,
    SpellBatch,
)

# One call of `sum_first_moments` costs about as much as the means of this many columns.
_FIRST_MOMENT_COST = 4


def build_objective(
    blocks: Blocks[IntensityBlock], excluded_clusters: Array | None = None
) -> Objective:
    """Return the full objective, or a batch that each omit one of `excluded_clusters`."""
    return lambda estimate: blocks.sum(evaluate_log_likelihood, estimate, excluded_clusters)


def evaluate_log_likelihood(
    block: IntensityBlock,
    estimate: Array,
    excluded_clusters: Array | None = None,
    use_expected_information: bool = False,
) -> Evaluation:
    """Evaluate B parameter vectors. The expected information is never indefinite."""
    batch_size, parameter_count = estimate.shape
    value, score = np.zeros(batch_size), np.zeros(estimate.shape)
    information = np.zeros((batch_size, parameter_count, parameter_count))
    for batch in block.batches:
        if excluded_clusters is not None:
            keep_mask = batch.cluster != excluded_clusters[:, None] - block.first_cluster
            weight = batch.weighted_events.weight * keep_mask
            batch = replace(batch, weighted_events=batch.events.apply_weights(weight))
        coefficients = select_local_coefficients(estimate, batch.parameter_indices)
        with np.errstate(all="ignore"):
            local = _evaluate_batch(block.context, batch, coefficients, use_expected_information)
        free = np.flatnonzero(batch.parameter_indices >= 0)
        indices = batch.parameter_indices[free]
        value += local.value
        score[:, indices] += local.score[:, free]
        information[:, indices[:, None], indices] += local.information[:, free[:, None], free]
    return Evaluation(value=value, score=score, information=information)


def _evaluate_batch(
    context: LikelihoodContext,
    batch: SpellBatch,
    coefficients: Array,
    use_expected_information: bool,
) -> Evaluation:
    z, constant_count, events = batch.z, len(batch.z), batch.weighted_events
    linear = coefficients[:, :constant_count] @ z + batch.offset
    time_coefficients = coefficients[:, constant_count:]
    integrals = context.get_rule(batch).integrate(time_coefficients)
    risk = events.weight * np.exp(linear)
    expected = risk * integrals.integral
    value = (events.counts * linear - expected).sum(axis=1)
    cross_information = _sum_cross_moments(context, integrals, risk, z)
    if context.is_interval_censored:
        mean = integrals.mean
        value += special.xlogy(events.counts, integrals.integral).sum(axis=1)
        imputed_sums = mean * events.counts[:, None]
        time_score = imputed_sums.sum(axis=2) - cross_information[:, :, 0]
        if use_expected_information:
            time_information = (mean * expected[:, None]) @ mean.mT
        else:
            multiplier = risk - divide_or_zero(events.counts, integrals.integral)
            time_information = integrals.sum_second_moments(multiplier) + imputed_sums @ mean.mT
    else:
        value += (time_coefficients * events.sums).sum(axis=1)
        time_score = events.sums - cross_information[:, :, 0]
        time_information = integrals.sum_second_moments(risk)
    if events.days is not None:
        ages = np.flatnonzero(events.days.any(axis=0))
        day_intervals, day_counts = context.build_day_intervals(ages), events.days[:, ages]
        day_mean, day_variance = day_intervals.compute_moments(time_coefficients)
        day_integral = day_intervals.compute_integral(time_coefficients)
        value += (day_counts * np.log(day_integral)).sum(axis=1)
        time_score[:, 0] += (day_counts * day_mean).sum(axis=1)
        if not use_expected_information:
            time_information[:, 0, 0] -= (day_counts * day_variance).sum(axis=1)
    constant, varying = slice(constant_count), slice(constant_count, None)
    information = np.empty((*coefficients.shape, coefficients.shape[1]))
    information[:, constant, constant] = (z * expected[:, None]) @ z.T
    information[:, varying, constant] = cross_information
    information[:, constant, varying] = cross_information.mT
    information[:, varying, varying] = time_information
    score = np.hstack([(events.counts - expected) @ z.T, time_score])
    return Evaluation(value=value, score=score, information=information)


def _sum_cross_moments(
    context: LikelihoodContext, integrals: IntervalIntegrals, risk: Array, z: Array
) -> Array:
    """Return the integral of λ f z' over all spells, (B, time-varying, constant columns)."""
    has_many_columns = context.spec.time_terms.column_count > _FIRST_MOMENT_COST * len(z)
    if integrals.sum_first_moments and has_many_columns and not context.is_interval_censored:
        return np.stack([integrals.sum_first_moments(risk * column) for column in z], axis=2)
    return np.asarray((integrals.mean * (risk * integrals.integral)[:, None]) @ z.T)


def compute_spell_scores(
    context: LikelihoodContext,
    batch: SpellBatch,
    time_coefficients: Array,
    mean: Array,
    expected: Array,
) -> Array:
    """Return the weighted scores, local columns by spells. `expected` is without weights."""
    events = batch.events
    event_sums = mean * events.counts if context.is_interval_censored else events.sums
    time_scores = event_sums - mean * expected
    if events.days is not None:
        all_days = context.build_day_intervals(np.arange(events.days.shape[1]))
        time_scores[0] += events.days @ all_days.compute_moments(time_coefficients)[0][0]
    scores = np.vstack([batch.z * (events.counts - expected), time_scores])
    return np.asarray(scores * batch.weighted_events.weight)
