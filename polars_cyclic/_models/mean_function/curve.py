"""The Nelson-Aalen mean function, or with terminal events the marginal mean of Ghosh and Lin."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from polars_cyclic._arrays import (
    Array,
    argsort_by_group,
    cumsum_within_runs,
    divide_or_zero,
    mark_run_starts,
    sort_unique,
    sum_by_index,
)
from polars_cyclic._models.mean_function.samples import GroupedSamples, Sample, SampleBlock


@dataclass(frozen=True, eq=False, kw_only=True)
class MeanCurve:
    """The risk sets of one sample at sorted `times`, which include every event time."""

    times: Array
    at_risk: Array
    events: Array
    deaths: Array
    subject_count: int
    last_tick: Any

    @cached_property
    def event_rate(self) -> Array:
        return divide_or_zero(self.events, self.at_risk)

    @cached_property
    def death_rate(self) -> Array:
        return divide_or_zero(self.deaths, self.at_risk)

    @cached_property
    def survival(self) -> Array:
        """The Kaplan-Meier estimate S(t-): at a tied time, events precede terminal events."""
        return np.append(1.0, np.cumprod(1 - self.death_rate))[:-1]

    @cached_property
    def increments(self) -> Array:
        return np.asarray(self.survival * self.event_rate)

    @cached_property
    def mean(self) -> Array:
        return self.increments.cumsum()


def estimate_curves(
    samples: GroupedSamples, event_type_index: int, *, common_times: bool = False
) -> list[MeanCurve]:
    """Return the curve of each group; with `common_times`, at the times of all the groups."""
    parts = list(zip(*samples.blocks.map(_summarize_samples, event_type_index), strict=True))
    grids = [_merge_times(times for times, _, _ in part) for part in parts]
    if common_times:
        grids = [_merge_times(grids)] * len(grids)
    counts = samples.blocks.sum(_count_risk_sets, event_type_index, grids)
    return [
        MeanCurve(
            times=times,
            at_risk=at_risk,
            events=events,
            deaths=deaths,
            subject_count=sum(subject_count for _, subject_count, _ in part),
            last_tick=max((stop for _, count, stop in part if count), default=None),
        )
        for times, (at_risk, events, deaths), part in zip(grids, counts, parts, strict=True)
    ]


def _merge_times(parts: Iterable[Array]) -> Array:
    return sort_unique(np.concatenate(list(parts)))


def _summarize_samples(block: SampleBlock, event_type_index: int) -> list[tuple[Array, int, Any]]:
    return [
        (
            _merge_times([sample.event_time, sample.stop[sample.is_terminal]]),
            sample.subject_count,
            sample.stop.max() if len(sample.stop) else None,
        )
        for sample in block[event_type_index]
    ]


def _count_risk_sets(
    block: SampleBlock, event_type_index: int, grids: Sequence[Array]
) -> tuple[Array, ...]:
    return tuple(map(Sample.count_risk_sets, block[event_type_index], grids, strict=True))


def compute_variances(
    block: SampleBlock, event_type_index: int, curves: Sequence[MeanCurve]
) -> tuple[Array, ...]:
    """Return the block's share of each group's variance, at every time of its curve."""
    return tuple(map(_sum_squared_influence, block[event_type_index], curves, strict=True))


def _sum_squared_influence(sample: Sample, curve: MeanCurve) -> Array:
    """Return Σ_i ψ_i(t)² at every time, in O(n log n).

    ψ_i(t) = A_i(t) - μ(t) B_i(t), with A_i = ∫ (S dM_i + μ dMD_i) / Y and B_i = ∫ dMD_i / Y.
    Between a subject's entries, exits and events, A_i = a_i - y_i CA(t) and B_i = b_i - y_i CB(t),
    where y_i is its at-risk indicator and CA and CB are common compensators. So the sum is a
    quadratic form in (1, -μ, μ CB - CA), whose matrix changes only at those breakpoints.
    """
    size = len(curve.times)
    if not size or not len(sample.subject):
        return np.zeros(size)
    inverse_at_risk = divide_or_zero(1.0, curve.at_risk)
    death_steps = inverse_at_risk * curve.death_rate
    steps_a = inverse_at_risk * curve.increments + curve.mean * death_steps
    compensator_a, compensator_b = (
        np.append(0, steps.cumsum()) for steps in (steps_a, death_steps)
    )

    first, end = sample.locate_spells(curve.times)
    event_index, death_index = (
        curve.times.searchsorted(sample.event_time),
        end[sample.is_terminal] - 1,
    )
    event_jumps = (curve.survival * inverse_at_risk).take(event_index) * sample.event_count
    death_jumps, entries = inverse_at_risk.take(death_index), np.ones(len(first))
    subjects = [sample.subject] * 2 + [sample.event_subject, sample.subject[sample.is_terminal]]
    subject, index = (
        np.concatenate(subjects),
        np.concatenate([first, end, event_index, death_index]),
    )
    changes = (
        [
            compensator_a[first],
            -compensator_a[end],
            event_jumps,
            death_jumps * curve.mean[death_index],
        ],
        [compensator_b[first], -compensator_b[end], 0 * event_jumps, death_jumps],
        [entries, -entries, 0 * event_jumps, 0 * death_jumps],
    )
    order = argsort_by_group(subject, index)
    order = np.arange(len(index)) if order is None else order
    index, is_first = index.take(order), mark_run_starts(subject.take(order))
    states = [cumsum_within_runs(np.concatenate(parts).take(order), is_first) for parts in changes]
    factors = np.ones(size), -curve.mean, curve.mean * compensator_b[1:] - compensator_a[1:]

    variance = np.zeros(size)
    terms = (0, 1, 2) if curve.deaths.any() else (0, 2)
    for row, column in combinations_with_replacement(terms, 2):
        products = states[row] * states[column]
        differences = products - np.where(is_first, 0, np.roll(products, 1))
        sums = sum_by_index(index, differences, size + 1)[:-1].cumsum()
        variance += (1 + (row != column)) * factors[row] * factors[column] * sums
    return variance
