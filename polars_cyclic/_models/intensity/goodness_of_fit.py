"""The Cramér-von Mises test of a model's shape over time, by parametric bootstrap."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._execution.progress import track_items
from polars_cyclic._inference.solver import maximise_batch
from polars_cyclic._inference.tables import HypothesisTest
from polars_cyclic._inference.trend_tests import mark_truncating_events
from polars_cyclic._models.intensity.goodness_of_fit_limit import draw_limit_statistics
from polars_cyclic._models.intensity.likelihood import evaluate_log_likelihood
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.residuals import rescale_event_times
from polars_cyclic._models.intensity.sampling import ThinningSampler
from polars_cyclic._models.intensity.spell_batches import (
    IntensityBlock,
    LikelihoodContext,
    WeightedEventStatistics,
    estimate_problem_size,
    prepare_block,
)

# The array elements of all the replicates that are refitted at once.
_BATCH_CELLS = 400_000
# From these event counts, replicates are drawn from the statistic's large-sample distribution.
_LIMIT_EVENTS, _LIMIT_EVENTS_PER_COLUMN = 10_000, 50

type SpellEvents = tuple[Array, Array]
"""Each event's spell, and the end of its tick."""


def run_cramer_von_mises_test(
    block: EventBlock,
    model: IntensityModel,
    context: LikelihoodContext,
    failure_truncated: bool | None,
    replicates: int,
    rng: np.random.Generator,
) -> list[HypothesisTest | None]:
    """Test each event type, or give None if it has no events. `block` holds the whole history."""
    last_tick = max(spells.stop.max() for spells in block.event_types if len(spells.stop))
    axis, events = model.spec.time_terms.axis, []
    for spells in block.event_types:
        is_truncating = mark_truncating_events(
            spells, axis, last_tick, block.subject_count, failure_truncated
        )
        counts = (spells.event_count - is_truncating).astype(np.intp)
        events.append((spells.event_spell.repeat(counts), spells.event_time.repeat(counts)))
    counts = np.array([len(spell) for spell, _ in events])
    column_count = len(model.spec.design.column_names) + 2
    if (
        counts.sum() >= _LIMIT_EVENTS
        and counts[counts > 0].min() >= _LIMIT_EVENTS_PER_COLUMN * column_count
    ):
        # The limit needs continuous times, so a date gets a random time within its day.
        fractions = _compute_fractions(block, model, context, events, rng)
        drawn = draw_limit_statistics(
            block, model.estimate, context, events, fractions, replicates, rng
        )
    else:
        fractions = _compute_fractions(block, model, context, events)
        drawn = np.array(list(_iter_bootstrap_statistics(block, model, context, replicates, rng)))
    observed = np.array([_compute_statistic(values) for values in fractions])
    # A replicate in which a type has no events has no statistic for that type.
    p_values = (1 + (drawn >= observed).sum(axis=0)) / (1 + np.isfinite(drawn).sum(axis=0))
    return [
        None
        if math.isnan(statistic)
        else HypothesisTest(
            method="cramer_von_mises", statistic=statistic, df=None, p_value=p_value
        )
        for statistic, p_value in zip(observed.tolist(), p_values.tolist(), strict=True)
    ]


def _compute_fractions(
    block: EventBlock,
    model: IntensityModel,
    context: LikelihoodContext,
    events: list[SpellEvents],
    rng: np.random.Generator | None = None,
) -> list[Array]:
    """Return by event type the fraction of its subject's expected events before each event."""
    fractions = []
    for index, (spells, (spell, time)) in enumerate(zip(block.event_types, events, strict=True)):
        day_fraction = 0.5 if rng is None else rng.random(len(time))
        integrals = rescale_event_times(
            model, index, spells, context.mesh, spell, time, day_fraction
        )
        fractions.append(divide_or_zero(*integrals))
    return fractions


def _compute_statistic(fractions: Array) -> float:
    if not (count := len(fractions)):
        return math.nan
    deviations = np.sort(fractions) - (np.arange(count) + 0.5) / count
    return float(1 / (12 * count) + deviations @ deviations)


def _iter_bootstrap_statistics(
    block: EventBlock,
    model: IntensityModel,
    context: LikelihoodContext,
    replicates: int,
    rng: np.random.Generator,
) -> Iterator[Array]:
    prepared, samplers = prepare_block(block, context, {block.fingerprint: 0}, math.inf), []
    for batch in prepared.batches:
        constant_coefficients, time_coefficients = model.split_coefficients(batch.parameter_indices)
        risk = np.exp(constant_coefficients @ batch.z + batch.offset)
        samplers.append(
            ThinningSampler.from_intervals(
                model.spec, context.mesh, batch.intervals, risk, time_coefficients
            )
        )
    proposal_count = sum(int(sampler.proposal_means.sum()) for sampler in samplers)
    chunk_size = _BATCH_CELLS // (estimate_problem_size(prepared) + proposal_count)
    chunks = list(iter_chunks(replicates, chunk_size))
    for chunk in track_items(chunks, len(chunks), "bootstrap"):
        draws = [
            [sampler.draw_events(rng) for sampler in samplers]
            for _ in range(chunk.start, chunk.stop)
        ]
        estimates = _refit_replicates(prepared, model.estimate, draws)
        for draw, estimate in zip(draws, estimates, strict=True):
            events = [(s.event_spell[:0], s.event_time[:0]) for s in block.event_types]
            for batch, (rows, time) in zip(prepared.batches, draw, strict=True):
                spell, times = events[batch.event_type_index]
                spell = np.append(spell, batch.spell_indices[rows])
                events[batch.event_type_index] = spell, np.append(times, time)
            with np.errstate(all="ignore"):
                refitted = replace(model, estimate=estimate)
                fractions = _compute_fractions(block, refitted, context, events)
            yield np.array([_compute_statistic(values) for values in fractions])


def _refit_replicates(
    block: IntensityBlock, estimate: Array, draws: list[list[SpellEvents]]
) -> Array:
    """Return each replicate's estimate, or the solver's last iterate if it has no finite one."""
    batches = []
    for batch, batch_draws in zip(block.batches, zip(*draws, strict=True), strict=True):
        weight = batch.weighted_events.weight
        replicates = [
            block.context.sum_events_by_spell(
                batch.intervals, rows, time, np.ones(len(rows))
            ).apply_weights(weight)
            for rows, time in batch_draws
        ]
        days = [replicate.days for replicate in replicates if replicate.days is not None]
        events = WeightedEventStatistics(
            weight=weight,
            counts=np.vstack([replicate.counts for replicate in replicates]),
            sums=np.vstack([replicate.sums for replicate in replicates]),
            days=np.vstack(days) if days else None,
        )
        batches.append(replace(batch, weighted_events=events))
    block, start = replace(block, batches=batches), np.tile(estimate, (len(draws), 1))
    return maximise_batch(lambda trial: evaluate_log_likelihood(block, trial), start).estimate
