"""Variances and covariances of baseline values, under each variance method.

A cluster's influence on the baseline is its influence at fixed coefficients less c(u)'b, where b
is its influence on the coefficients (Theorem 2).
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.linalg import block_diag

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks, sort_unique
from polars_cyclic._execution.progress import track_items
from polars_cyclic._inference.cluster_layout import ClusterLayout, KeyedSums, compute_gram_matrix
from polars_cyclic._inference.jackknife import compute_jackknife_influence
from polars_cyclic._inference.matrices import clip_negative_eigenvalues, factor_covariance
from polars_cyclic._models.rate.anchored_errors import AnchoredBaselineEstimator
from polars_cyclic._models.rate.baseline_correction import AutomaticVariance
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.cluster_influence import (
    MAX_DENSE_CELLS,
    InfluenceRequest,
    iter_influence_rows,
    sum_influence_moments,
    sum_sparse_covariance,
)
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.risk_block import RiskSetBlock
from polars_cyclic._models.rate.risk_grid import accumulate_in_place
from polars_cyclic._models.rate.risk_sums import compute_risk_sums, sum_events_by_slot
from polars_cyclic._models.rate.ties import compute_slot_terms

# With terms of time the exact variance costs clusters * values; beyond this it is interpolated.
MAX_EXACT_CELLS = 20_000_000
MIN_EXACT_VALUES = 512


def compute_reference_variance(
    estimator: BaselineEstimator,
    automatic: AutomaticVariance | None,
    event_type_index: int,
    reference: Array,
) -> Array:
    """Return the variance of each baseline value at the scaled covariates `reference`.

    The factor exp(2 β'reference) is omitted.
    """
    model, mean = estimator.model, estimator.baselines[event_type_index].mean
    if isinstance(estimator, AnchoredBaselineEstimator):
        g, values = (
            estimator.baselines[event_type_index].poisson_variance,
            _select_exact_values(len(mean), MIN_EXACT_VALUES),
        )
        indices = model.get_parameter_indices(event_type_index)
        factor = compute_influence_factor(estimator, automatic, {event_type_index: values}, indices)
        rows = factor[:, len(indices) :] + np.outer(
            factor[:, : len(indices)] @ reference, mean[values]
        )
        return np.asarray(np.interp(g, g[values], (rows**2).sum(axis=0)))
    slope = estimator.grid_terms[event_type_index].slope - reference[:, None] * mean
    variance = _compute_plain_variance(estimator, event_type_index, reference, slope)
    if automatic is None:
        return variance
    correction = automatic.build_correction((event_type_index,))
    indices = model.get_parameter_indices(event_type_index)
    added = correction.compute_variance(event_type_index, mean, indices, slope)
    return np.asarray(variance * _get_inflation(model) + added)


def _get_inflation(model: RateModel) -> float:
    return model.clusters.within_inflation if model.clusters else 1.0


def _get_plain_covariance(model: RateModel, indices: Array) -> Array:
    """Return the coefficients' covariance without what `variance="auto"` adds."""
    covariance = model.clusters.uncorrected if model.clusters else model.covariance
    if model.method == "model":
        covariance = model.inverse_information * model.dispersion
    return np.asarray(covariance[np.ix_(indices, indices)])


def _compute_plain_variance(
    estimator: BaselineEstimator, event_type_index: int, reference: Array, slope: Array
) -> Array:
    model, baseline = estimator.model, estimator.baselines[event_type_index]
    indices, g = model.get_parameter_indices(event_type_index), baseline.poisson_variance
    if model.method == "jackknife":
        sums = np.zeros((2, len(baseline.mean)))
        for batch, means in _iter_jackknife_baselines(estimator, [event_type_index]):
            shift = (estimator.refits[batch] - model.beta)[:, indices] @ reference
            change = means[0] - baseline.mean + shift[:, None] * baseline.mean
            sums += [change.sum(axis=0), (change**2).sum(axis=0)]
        cluster_count = len(estimator.refits)
        variance = (sums[1] - sums[0] ** 2 / cluster_count) * (1 - 1 / cluster_count)
        floor = ((model.variance_floor_rows[:, indices] @ slope) ** 2).sum(axis=0)
        return np.asarray(variance + floor)
    through_beta = (slope * (_get_plain_covariance(model, indices) @ slope)).sum(axis=0)
    if model.method == "model":
        return np.asarray(g * model.dispersion + through_beta)
    if estimator.grids[event_type_index].time_cells is None and not estimator.layout.key_count:
        request = _build_request(estimator, event_type_index, slice(None))
        sums = accumulate_in_place(estimator.blocks.sum(sum_influence_moments, request, indices))
        aa, ar, rr, ab, rb = np.split(sums[:, :-1], [1, 2, 3, 3 + len(indices)])
        squares, products = aa[0] + g * (2 * ar[0] + g * rr[0]), ab + g * rb
    else:
        is_keyed = estimator.layout.key_count > 0
        count = 0 if is_keyed else MAX_EXACT_CELLS // estimator.summary.cluster_count
        values = _select_exact_values(len(g), max(count, MIN_EXACT_VALUES))
        request = _build_request(estimator, event_type_index, values)
        if is_keyed:
            covariance, size = _sum_keyed_covariance(estimator, [request], indices), len(indices)
            sums = np.vstack([covariance.diagonal()[size:], covariance[:size, size:]])
            through_beta = (slope * (covariance[:size, :size] @ slope)).sum(axis=0)
        else:
            sums = estimator.blocks.sum(_sum_influence_squares, request, indices)
        if len(values) < len(g):
            sums = np.array([np.interp(g, g[values], row) for row in sums])
        squares, products = sums[0], sums[1:]
    return np.asarray(squares - 2 * (slope * products).sum(axis=0) + through_beta)


def _select_exact_values(value_count: int, count: int) -> Array:
    if value_count <= count:
        return np.arange(value_count)
    # The variance changes fastest, relative to its size, over the first events.
    spaced = (
        np.linspace(0, value_count - 1, count // 2),
        np.geomspace(1, value_count - 1, count // 2),
    )
    return sort_unique(np.rint(np.concatenate(spaced)).astype(np.intp))


def _sum_influence_squares(
    block: RiskSetBlock, request: InfluenceRequest, parameter_indices: Array
) -> Array:
    """Return the sums over clusters of (A + R G)², and of b (A + R G), by value."""
    sums = np.zeros((1 + len(parameter_indices), len(request.value_indices)))
    for rows in iter_influence_rows(block, [request], parameter_indices):
        b, influence = np.split(rows, [len(parameter_indices)], axis=1)
        sums += np.vstack([(influence**2).sum(axis=0), b.T @ influence])
    return sums


def compute_influence_factor(
    estimator: BaselineEstimator,
    automatic: AutomaticVariance | None,
    requested_values: Mapping[int, Array],
    parameter_indices: Array,
) -> Array:
    """Return F such that F'F is the joint covariance of coefficients and baseline values.

    The columns of F are `parameter_indices` and then the sorted indices of baseline values that
    `requested_values` lists by event type.
    """
    model, parameter_count, slopes = estimator.model, len(parameter_indices), []
    for event_type_index, values in requested_values.items():
        slope = np.zeros((len(model.beta), len(values)))
        type_slope = estimator.grid_terms[event_type_index].slope[:, values]
        slope[model.get_parameter_indices(event_type_index)] = type_slope
        slopes.append(slope[parameter_indices])
    jacobian = np.concatenate([np.eye(parameter_count), -np.concatenate(slopes, axis=1)], axis=1)

    if model.method == "jackknife":
        refits = []
        for batch, means in _iter_jackknife_baselines(estimator, list(requested_values)):
            selected = (m[:, v] for m, v in zip(means, requested_values.values(), strict=True))
            refits.append(
                np.column_stack([estimator.refits[batch][:, parameter_indices], *selected])
            )
        floor_rows = model.variance_floor_rows[:, parameter_indices] @ jacobian
        return np.concatenate([compute_jackknife_influence(np.concatenate(refits)), floor_rows])
    columns, anchored = parameter_indices, None
    if isinstance(estimator, AnchoredBaselineEstimator):
        anchored = estimator.prepare_errors(requested_values)
        columns = np.append(columns, len(model.beta) + np.arange(len(anchored.interpolation)))
    if model.method == "model":
        factors = [
            factor_covariance(_get_plain_covariance(model, columns))
            if anchored is None
            else anchored.factor_model_covariance(columns)
        ]
        for event_type_index, values in requested_values.items():
            g = estimator.baselines[event_type_index].poisson_variance[values]
            errors = np.sqrt(np.diff(g, prepend=0) * model.dispersion)
            factors.append(np.triu(errors[:, None] * np.ones(len(g))))
        factor = block_diag(*factors)
    else:
        blocks = estimator.blocks
        requests = [_build_request(estimator, *item) for item in requested_values.items()]
        if estimator.layout.key_count:
            factor = factor_covariance(_sum_keyed_covariance(estimator, requests, columns))
        elif estimator.summary.cluster_count <= jacobian.shape[1]:
            factor = np.concatenate(list(blocks.map(_stack_influence, requests, columns)))
        else:
            factor = factor_covariance(blocks.sum(_sum_covariance, requests, columns))
    if anchored is not None:
        factor = anchored.add_to_values(factor, parameter_count)
    if automatic is not None:
        correction = automatic.build_correction(tuple(requested_values))
        added = [correction.coefficient_rows[:, parameter_indices]] + [
            correction.evaluate(index, estimator.baselines[index].mean[values])
            for index, values in requested_values.items()
        ]
        factor = np.vstack([factor * _get_inflation(model) ** 0.5, np.hstack(added)])
    factor[:, parameter_count:] += factor[:, :parameter_count] @ jacobian[:, parameter_count:]
    return np.asarray(factor)


def _build_request(
    estimator: BaselineEstimator, event_type_index: int, values: Array | slice
) -> InfluenceRequest:
    terms = estimator.grid_terms[event_type_index]
    return InfluenceRequest(
        event_type_index=event_type_index,
        beta=estimator.model.split_coefficients()[event_type_index],
        hazard_per_event=terms.hazard_per_event,
        poisson_variance=terms.poisson_variance,
        tied_variance=terms.tied_variance,
        value_indices=terms.value_indices[values],
    )


def _stack_influence(
    block: RiskSetBlock, requests: Sequence[InfluenceRequest], parameter_indices: Array
) -> Array:
    return np.concatenate(list(iter_influence_rows(block, requests, parameter_indices)))


def _sum_covariance(
    block: RiskSetBlock, requests: Sequence[InfluenceRequest], parameter_indices: Array
) -> Array:
    if len(requests) == 1:
        covariance = sum_sparse_covariance(block, requests[0], parameter_indices)
        if covariance is not None:
            return covariance
    chunks = iter_influence_rows(block, requests, parameter_indices)
    return np.asarray(sum(rows.T @ rows for rows in chunks))


def _sum_keyed_covariance(
    estimator: BaselineEstimator, requests: Sequence[InfluenceRequest], parameter_indices: Array
) -> Array:
    """Return `_sum_covariance` for clusters that are merged across blocks by their keys."""
    layout = estimator.layout
    blocks = estimator.blocks.map(_reduce_keyed_influence, layout, requests, parameter_indices)
    covariance = layout.sum_meat(blocks)
    if layout.key_count == 1:
        return covariance
    scale = np.sqrt(np.abs(covariance.diagonal()))
    scales = np.outer(scale, scale)
    return np.asarray(clip_negative_eigenvalues(divide_or_zero(covariance, scales)) * scales)


def _reduce_keyed_influence(
    block: RiskSetBlock,
    layout: ClusterLayout,
    requests: Sequence[InfluenceRequest],
    parameter_indices: Array,
) -> list[Array | KeyedSums]:
    block, keys = block.regroup_by_keys()
    rows = _stack_influence(block, requests, parameter_indices)
    return layout.reduce_block(rows.T, keys, compute_gram_matrix)


def _iter_jackknife_baselines(
    estimator: BaselineEstimator, event_type_indices: Sequence[int]
) -> Iterator[tuple[slice, list[Array]]]:
    """Yield a batch of clusters, and each event type's baseline values without each of them."""
    blocks, grids, summary = estimator.blocks, estimator.grids, estimator.summary
    cluster_count, use_efron = len(estimator.refits), grids[0].has_tie_groups
    cell_count = sum(grid.size for grid in grids) + summary.spell_count
    cell_count += int(summary.event_counts.sum())
    cell_count += sum(len(grid.time_cells.start) for grid in grids if grid.time_cells)
    batches = list(iter_chunks(cluster_count, MAX_DENSE_CELLS // cell_count))
    for batch in track_items(batches, len(batches), "jackknife"):
        excluded = np.arange(cluster_count)[batch]
        events = sum_events_by_slot(blocks, grids, excluded)
        betas = estimator.model.split_coefficients(estimator.refits[batch])
        sums = compute_risk_sums(
            blocks, events, betas, excluded, use_efron=use_efron, with_s1=False
        )
        means = []
        for index in event_type_indices:
            increments = np.zeros(events[index].shape)
            increments[:, 1:] = compute_slot_terms(events[index], sums, index, slice(-1)).hazard
            value_indices = estimator.grid_terms[index].value_indices
            means.append(accumulate_in_place(increments).take(value_indices, axis=1))
        yield batch, means
