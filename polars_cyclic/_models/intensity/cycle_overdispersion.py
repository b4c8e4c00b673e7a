"""Observed and expected events in each past cycle, and the overdispersion between cycles."""

from dataclasses import replace
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._inference.overdispersion import (
    CycleOverdispersion,
    estimate_frailty_variance,
    sum_cluster_moments,
)
from polars_cyclic._inference.tables import compute_critical_value
from polars_cyclic._models.intensity.expected_counts import TimeBins, compute_spell_risk, sum_by_bin
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.spell_batches import get_spell_intervals
from polars_cyclic._time.folding import build_fold_table

_MAX_BINS_PER_CYCLE, _MAX_BINS = 256, 1 << 13
# A model without a periodic term uses equal periods of the observed span in place of cycles.
_ACYCLIC_PERIOD_COUNT, _ACYCLIC_BINS_PER_PERIOD = 8, 16
# The step in θ of the finite differences that give each cycle's moments of u.
_SLOPE_STEP = 0.01


def estimate_overdispersion(
    model: IntensityModel, dataset: Dataset
) -> tuple[CycleOverdispersion, ...]:
    spec, first, last = model.spec, dataset.summary.first_tick, dataset.summary.last_tick
    cycle_length, edges, bins_per_cycle = build_cycle_bins(model, first, last)
    # The outer edges of numeric cycles are rounded, and must include all exposure.
    outer_edges = np.concatenate([[min(edges[0], first)], edges[1:-1], [max(edges[-1], last)]])
    bins = TimeBins.from_edges(spec, outer_edges, first, last)
    is_interval_censored = dataset.read_plan.event_schema.input_format == "counts"
    tables = dataset.blocks.sum(_tabulate_cycles, model, bins, is_interval_censored)
    overdispersions = []
    for observed, expected, cluster_moments in tables:
        frailty = estimate_frailty_variance(cluster_moments, spec.constant_column_count)
        observed = observed.reshape(-1, bins_per_cycle)
        expected = expected.reshape(len(expected), -1, bins_per_cycle)
        cycle_starts = edges[:-1:bins_per_cycle]
        overdispersion = CycleOverdispersion.from_counts(
            cycle_length, cycle_starts, observed, expected[0], frailty, free_shape=False
        )
        if spec.baseline.slope_count:
            totals = observed.sum(axis=1), expected.sum(axis=2)
            overdispersion = _adjust_for_ageing(overdispersion, *totals)
        overdispersions.append(overdispersion)
    return tuple(overdispersions)


def build_cycle_bins(model: IntensityModel, first: Any, last: Any) -> tuple[float, Array, int]:
    """Return the cycle length, the edges of all cycles' bins, and the bins per cycle."""
    cycle, span = model.spec.time_terms.longest_cycle, float(last - first)
    if cycle is None:
        offsets = np.linspace(0, 1, _ACYCLIC_PERIOD_COUNT * _ACYCLIC_BINS_PER_PERIOD + 1) * span
        edges = np.append(first + offsets[:-1].astype(np.asarray(first).dtype), last)
        return span / _ACYCLIC_PERIOD_COUNT, edges, _ACYCLIC_BINS_PER_PERIOD
    table = build_fold_table(cycle, first, last)
    min_length = int(np.diff(table.renewals).min())
    max_bins = max(min(_MAX_BINS_PER_CYCLE, _MAX_BINS // len(table.renewals), min_length), 1)
    bins_per_cycle = 1 << (max_bins.bit_length() - 1)
    edges = table.to_ticks(table.split_cycles_evenly(bins_per_cycle))
    return float(cycle.length), edges, bins_per_cycle


def _tabulate_cycles(
    block: EventBlock, model: IntensityModel, bins: TimeBins, is_interval_censored: bool
) -> tuple[tuple[Array, Array, Array], ...]:
    """Return for each type: observed events by bin, expected ones, and the cluster moments.

    With an ageing baseline, the expected events have rows for θ, θ + step and θ - step.
    """
    spec, tables, edges = model.spec, [], bins.edges
    column_count = spec.baseline.slope_count + spec.time_terms.column_count
    steps = [0, _SLOPE_STEP, -_SLOPE_STEP][: 1 + 2 * spec.baseline.slope_count]
    perturbations = np.outer(steps, np.arange(column_count) == 0)
    for event_type_index, spells in enumerate(block.event_types):
        risk = compute_spell_risk(model, event_type_index, spells)
        intervals, groups = get_spell_intervals(spells), spec.compute_curve_groups(spells.z)
        observed = sum_by_index(spells.event_spell, spells.event_count, len(risk))
        expected, expected_by_bin = np.zeros(len(risk)), np.zeros((len(steps), len(edges) - 1))
        # An inspection count cannot be divided, so its row is assigned to the bin of its middle.
        middle = spells.stop - (intervals.length / 2).astype(edges.dtype)
        batches = model.iter_curve_batches(
            event_type_index, groups, np.flatnonzero(risk), bins.mesh
        )
        for rows, coefficients in batches:
            batch, perturbed = intervals.select_rows(rows), coefficients + perturbations
            if is_interval_censored:
                by_spell = risk[rows] * spec.build_rule(bins.mesh, batch).compute_integral(
                    perturbed
                )
                by_bin, expected[rows] = sum_by_bin(edges, middle[rows], by_spell), by_spell[0]
            else:
                by_bin, expected[rows] = bins.sum_integrals(batch, perturbed, risk[rows])
            expected_by_bin += by_bin
        events = (
            (middle, observed) if is_interval_censored else (spells.event_time, spells.event_count)
        )
        clusters = sum_by_index(spells.cluster, np.array([observed, expected]), block.cluster_count)
        tables.append((sum_by_bin(edges, *events), expected_by_bin, sum_cluster_moments(*clusters)))
    return tuple(tables)


def _adjust_for_ageing(
    overdispersion: CycleOverdispersion, observed: Array, perturbed_expected: Array
) -> CycleOverdispersion:
    """Correct the between-cycle variances for the trend that θ absorbs and extrapolates.

    Fitting θ removes part of any run of high or low cycles from the residuals, and adds it to the
    forecast's error. Both effects follow from each cycle's mean and variance of u.
    """
    has_exposure = perturbed_expected[0] > 0
    observed, (expected, above, below) = observed[has_exposure], perturbed_expected[:, has_exposure]
    if len(expected) < 2:
        return overdispersion
    u = np.log(above / below) / (2 * _SLOPE_STEP)
    u -= np.average(u, weights=expected)
    between = expected @ u**2
    total = between + expected @ np.log((above / expected) * (below / expected)) / _SLOPE_STEP**2
    # The fraction of a between-cycle trend that remains in the residuals.
    residual_fraction = 1 - np.minimum(divide_or_zero(between, total), 0.999)
    trend = divide_or_zero(((observed - expected) @ u) ** 2, between)
    leverage = ((divide_or_zero(expected * u, total) * (2 * u[-1] - u[-2])) ** 2).sum()
    scales = overdispersion.scales.copy()
    for row in np.flatnonzero((scales[:, 0] >= 1) & (scales[:, 3] > 0)):
        length, variance, poisson_variance, residual_df = scales[row]
        # Restoring the trend gains a degree of freedom but adds noise. Take the narrower interval.
        gain = np.array([1, 1 / residual_fraction] if length == 1 else [1])
        retained_df = residual_df - 1 + (gain * residual_fraction) ** 2
        scale = (1 + leverage / (1 + 1 / len(expected))) / retained_df
        variances = scale * (variance * residual_df + trend * poisson_variance * (gain**2 - 1))
        noise = scale * poisson_variance * (residual_df - 1 + gain**2 * residual_fraction)
        df = retained_df**2 / (residual_df - 1 + (gain * residual_fraction) ** 4)
        best = (compute_critical_value(0.95, df) ** 2 * noise).argmin()
        scales[row, 1:] = variances[best], noise[best], df[best]
    return replace(overdispersion, scales=scales)
