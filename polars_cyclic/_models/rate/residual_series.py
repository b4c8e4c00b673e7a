"""The rate model's residuals in calendar order, from which common shocks are estimated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted, sum_by_index
from polars_cyclic._data.binned_totals import integrate_between
from polars_cyclic._data.cell_sums import integrate_rows_by_cell, list_window_limits
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._inference.common_shocks import (
    ResidualSeries,
    ShockCovariance,
    estimate_shock_covariance,
)
from polars_cyclic._inference.within_dispersion import WindowSums, select_window_pairs
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.cycles import extend_over_cycles
from polars_cyclic._models.rate.risk_block import RiskSetBlock
from polars_cyclic._time.folding import FoldTable

_MIN_BINS, _MAX_BINS = 12, 192
_EVENTS_PER_CELL = 4
_MAX_LOADINGS = 400_000
"""A bound on bins × cells, which `_MIN_BINS` overrides."""
_MAX_CELLS = 1 << 18


@dataclass(frozen=True, eq=False, kw_only=True)
class RateSeries:
    """One event type's series. Its parameters are the coefficients, and then the log level of
    each phase bin."""

    series: ResidualSeries
    mean_edges: Array
    """The baseline's value at the edges of the phase bins."""
    bin_information: Array
    inverse_information: Array
    """Of the type's coefficients, if common shocks can move them; otherwise empty."""

    def select_coefficients(self, parameter_indices: Array) -> ResidualSeries:
        """Return the series for the covariance of the coefficients alone."""
        loadings, bin_loadings = np.split(self.series.loadings, [len(self.inverse_information)])
        return replace(
            self.series,
            parameter_indices=parameter_indices,
            loadings=loadings,
            nuisance_columns=divide_or_zero(bin_loadings, self.series.information),
        )


def compute_bin_increments(mean_edges: Array, means: Array) -> Array:
    """Return (bins, values): each bin's part of the baseline values `means`."""
    return np.asarray(np.clip(means - mean_edges[:-1, None], 0, np.diff(mean_edges)[:, None]))


def tabulate_rate_series(estimator: BaselineEstimator) -> list[RateSeries | None]:
    """Return each event type's series, or None if it has no cycle or no events."""
    event_count, model = estimator.summary.event_counts.max(), estimator.model
    requests: list[_SeriesRequest | None] = []
    for time_scale, baseline in zip(estimator.time_scales, estimator.baselines, strict=True):
        if (folding := time_scale.folding) is None or not baseline.mean[-1]:
            requests.append(None)
            continue
        edges, bin_count = _build_cell_edges(folding, event_count, estimator)
        requests.append(
            _SeriesRequest(
                edges=edges,
                bin_count=bin_count,
                cumulative=extend_over_cycles(folding, baseline.evaluate, edges),
                window_pairs=select_window_pairs(len(edges) - 1, bin_count),
            )
        )
    tables = estimator.blocks.sum(
        _tabulate_cells,
        requests,
        estimator.time_scales,
        estimator.baselines,
        model.split_coefficients(),
        model.spec.risk_sets == "pooled",
    )
    return [
        _build_series(estimator, index, request, *table) if request else None
        for index, (request, table) in enumerate(zip(requests, tables, strict=True))
    ]


def estimate_bin_shocks(
    series_by_type: Sequence[RateSeries], parameter_indices: Sequence[Array], inverse: Array
) -> ShockCovariance | None:
    """Return the shocks' covariance of all coefficients, and then of each given type's bins.

    `inverse` is the coefficients' inverse information.
    """
    all_series, offset = [], len(inverse)
    for rate_series, indices in zip(series_by_type, parameter_indices, strict=True):
        bins = offset + np.arange(len(rate_series.bin_information))
        indices = np.append(indices[: len(rate_series.inverse_information)], bins)
        all_series.append(replace(rate_series.series, parameter_indices=indices))
        offset += len(bins)
    bin_information = np.concatenate([series.bin_information for series in series_by_type])
    inverse = block_diag(inverse, np.diag(divide_or_zero(1.0, bin_information)))
    return estimate_shock_covariance(all_series, inverse)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SeriesRequest:
    edges: Array
    bin_count: int
    cumulative: Array
    """The baseline, extended over the cycles, at `edges`."""
    window_pairs: Array


def _build_cell_edges(
    folding: FoldTable, event_count: float, estimator: BaselineEstimator
) -> tuple[Array, int]:
    """Return the edges of equal parts of each observed cycle, and the parts in a cycle."""
    ticks = np.array([estimator.summary.first_tick, estimator.summary.last_tick])
    (low, high), cycle_edges = folding.to_positions(ticks), folding.cycle_edges
    first = int(np.clip(cycle_edges.searchsorted(low, "right") - 1, 0, len(cycle_edges) - 2))
    cycle_count = max(min(int(cycle_edges.searchsorted(high)), len(cycle_edges) - 1) - first, 1)
    count = min(
        event_count / (_EVENTS_PER_CELL * cycle_count), (_MAX_LOADINGS / cycle_count) ** 0.5
    )
    count = min(np.clip(count, _MIN_BINS, _MAX_BINS), _MAX_CELLS // cycle_count)
    count = max(int(min(count, np.diff(cycle_edges).min())), 1)
    edges = folding.split_cycles_evenly(count)
    return edges[first * count : (first + cycle_count) * count + 1], count


def _tabulate_cells(
    block: RiskSetBlock,
    requests: Sequence[_SeriesRequest | None],
    time_scales: Sequence[TimeScale],
    baselines: Sequence[RateBaseline],
    betas: Sequence[Array],
    with_columns: bool,
) -> tuple[tuple[Array, WindowSums] | tuple[()], ...]:
    """Return by type the cells' observed counts, expected counts and column sums."""
    tables: list[tuple[Array, WindowSums] | tuple[()]] = []
    for index, request in enumerate(requests):
        if request is None:
            tables.append(())
            continue
        risks, edges = block.compute_risks(index, betas[index]), request.edges
        data, times = risks.data, risks.compute_positions(time_scales[index])
        extend = partial(extend_over_cycles, time_scales[index].folding, baselines[index].evaluate)
        first, last = extend(times.start), extend(times.stop)
        cell = search_sorted(edges[1:-1], times.event, "left")
        weights = data.weight.take(data.event_spell)
        sums = [sum_by_index(cell, weights * data.event_count, len(edges) - 1)]
        ends, cumulative = (times.start, times.stop), (first, last, request.cumulative)
        sums.append(integrate_between(edges, ends, risks.compute_part_risks()[0], cumulative))
        if with_columns:
            moments = risks.compute_part_moments()[0, 1:]
            sums.extend(integrate_rows_by_cell(edges, ends, moments, cumulative) * (sums[1] > 0))
        windows = WindowSums.from_events(
            request.window_pairs,
            event_cell=cell,
            event_cluster=data.cluster.take(data.event_spell),
            event_counts=data.event_count,
            event_weights=weights,
            expected=np.array(
                [
                    sum_by_index(
                        data.cluster,
                        risks.compute_expected(last.clip(low, high) - first.clip(low, high))[0],
                        block.cluster_count,
                    )
                    for low, high in list_window_limits(request.window_pairs, request.cumulative)
                ]
            ).reshape(-1, block.cluster_count),
        )
        tables.append((np.array(sums), windows))
    return tuple(tables)


def _build_series(
    estimator: BaselineEstimator,
    event_type_index: int,
    request: _SeriesRequest,
    table: Array,
    windows: WindowSums,
) -> RateSeries:
    observed, expected, column_sums = table[0], table[1], table[2:]
    increments = np.diff(request.cumulative).reshape(-1, request.bin_count)
    stops = increments.cumsum(axis=1)
    # Cycles differ in length, so bins are defined on the baseline and cells may straddle them.
    mean_edges = np.append(0, stops[stops[:, -1].argmax()])
    mean_edges[-1] = max(mean_edges[-1], estimator.baselines[event_type_index].mean[-1])
    overlap = compute_bin_increments(mean_edges, stops.ravel())
    overlap -= compute_bin_increments(mean_edges, (stops - increments).ravel())
    shares = divide_or_zero(overlap, increments.ravel())
    shares[shares < 1e-9] = 0
    bin_information = shares @ expected
    loadings = (
        column_sums - divide_or_zero(column_sums @ shares.T, bin_information) @ shares * expected
    )
    indices = estimator.model.get_parameter_indices(event_type_index)[: len(loadings)]
    cluster_count = estimator.summary.cluster_count
    return RateSeries(
        series=ResidualSeries(
            residuals=observed - expected,
            information=expected,
            parameter_indices=np.arange(len(loadings) + len(shares)),
            loadings=np.vstack([loadings, shares * expected]),
            noise_dispersion=windows.estimate_dispersion(cluster_count),
            cluster_overlap=windows.estimate_overlap(cluster_count),
        ),
        mean_edges=mean_edges,
        bin_information=bin_information,
        inverse_information=estimator.model.inverse_information[np.ix_(indices, indices)],
    )
