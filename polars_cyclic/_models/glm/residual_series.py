"""A GLM's residuals in time order, from which the shocks common to its rows are estimated."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._data.glm_rows import ClusterEncoding
from polars_cyclic._data.glm_timeline import Timeline
from polars_cyclic._errors import DataError
from polars_cyclic._inference.common_shocks import ResidualSeries
from polars_cyclic._inference.within_dispersion import (
    WindowSums,
    assign_windows,
    select_window_pairs,
)
from polars_cyclic._models.glm.family import Family, create_family
from polars_cyclic._models.glm.likelihood import DesignBlock, compute_row_terms
from polars_cyclic._models.glm.objective import GLMObjective, GLMSolution

_MIN_CELLS, _MAX_CELLS = 64, 1 << 14
_CELLS_PER_CYCLE, _MAX_CYCLE_CELLS = 12, 1 << 17
_MAX_LOADINGS = 1 << 22
_MIN_WITHIN_DF = 20
_MIN_NOISE_SHARE = 0.02
"""Of an estimated scale. One row a cell cannot tell independent noise from white shocks."""
_OVERDISPERSION_P_VALUE, _MIN_OVERDISPERSION = 1e-3, 1.1


@dataclass(frozen=True, eq=False, kw_only=True)
class _CellGrid:
    """Cells centred on evenly spaced times from the first row to the last."""

    timeline: Timeline
    cell_count: int

    @property
    def width(self) -> float:
        return (self.timeline.span[1] - self.timeline.span[0]) / (self.cell_count - 1)

    def find_cells(self, block: DesignBlock) -> Array:
        assert block.rows.time is not None
        return np.asarray((block.rows.time - self.timeline.span[0]) / self.width + 0.5, np.intp)


@dataclass(frozen=True, eq=False, kw_only=True)
class _CellSums:
    residuals: Array
    loadings: Array
    """The first row, of the intercept, is the information."""
    pearson: float

    @property
    def occupied_count(self) -> int:
        return int(np.count_nonzero(self.loadings[0]))

    def compute_within_pearson(self) -> float:
        """Return the part of Pearson's statistic that is between the rows of one cell."""
        return self.pearson - float(divide_or_zero(self.residuals**2, self.loadings[0]).sum())


def tabulate_glm_series(
    objective: GLMObjective, solution: GLMSolution, *, scale: float, dispersion: float
) -> list[ResidualSeries]:
    """Return the residual series; none if the data do not show the rows' order in time."""
    dataset, timeline = objective.dataset, objective.dataset.timeline
    if timeline is None or timeline.row_order == "unordered":
        return []
    if timeline.has_wraps and dataset.columns.cluster is not None:
        return []  # the rows may be sorted by cluster, and then only their order within it is known
    grid = _build_grid(objective, timeline)
    sums = _sum_cells(objective, solution.family, solution.theta, grid)
    cycle_lengths = tuple(length / grid.width for length in timeline.cycle_lengths)
    has_scale = dataset.columns.family in ("gaussian", "quasipoisson")
    minimum, total = scale * (_MIN_NOISE_SHARE if has_scale else 1), scale * dispersion
    if solution.alpha:  # the overdispersion that alpha describes may be a shock too
        minimum = objective.blocks.sum(_sum_poisson_part, solution.family, solution.theta)
        minimum /= sums.loadings[0].sum()
    within_df = objective.total_weight - sums.occupied_count
    within = sums.compute_within_pearson() / within_df if within_df >= _MIN_WITHIN_DF else None
    noise, overlap = min(max(within or 0, minimum), total), 0.0
    if (cluster_count := dataset.variance_cluster_count) > 1:
        pairs = select_window_pairs(grid.cell_count, min(cycle_lengths, default=None))
        windows = _sum_windows(objective, solution, grid, pairs, minimum)
        noise = windows.estimate_dispersion(cluster_count) * minimum
        overlap = windows.estimate_overlap(cluster_count)
        # The clusters' own levels are noise too, as far as different cells hold different clusters.
        turnover = 1 - min(objective.total_weight / sums.occupied_count / cluster_count, 1)
        noise += turnover * max((total if within is None else within) - noise, 0)
    # Overdispersion of counts between cells is itself evidence of shocks. Elsewhere it is unknown.
    is_noise_known = cluster_count > 1 or within is not None or not has_scale
    return [
        ResidualSeries(
            residuals=sums.residuals,
            information=sums.loadings[0],
            parameter_indices=np.arange(len(solution.theta)),
            loadings=sums.loadings,
            cycle_lengths=cycle_lengths,
            noise_dispersion=noise,
            null_dispersion=noise if is_noise_known else total,
            cluster_overlap=overlap,
        )
    ]


def require_known_cycles(objective: GLMObjective, solution: GLMSolution) -> None:
    """Refuse overdispersed counts by phase whose cycles are unknown, as their errors would be."""
    dataset, timeline = objective.dataset, objective.dataset.timeline
    if timeline is None or timeline.row_order != "unordered":
        return
    if not dataset.has_count_response or dataset.columns.cluster or objective.strata:
        return
    family = create_family(dataset.columns.family)  # without a negative binomial's alpha
    sums = _sum_cells(objective, family, solution.theta, _build_grid(objective, timeline))
    pearson, df = sums.compute_within_pearson(), objective.total_weight - sums.occupied_count
    if (
        pearson > _MIN_OVERDISPERSION * df > 0
        and special.chdtrc(df, pearson) < _OVERDISPERSION_P_VALUE
    ):
        raise DataError(
            f"the counts are overdispersed (by a factor of {pearson / df:.1f}), and "
            f"{timeline.name!r} does not show which rows belong to the same cycle",
            "pass the cycle as cluster= (such as the year), sort the rows in time order, or build "
            'the term on a date; if the rows are independent, pass variance="robust"',
        )


def _build_grid(objective: GLMObjective, timeline: Timeline) -> _CellGrid:
    """Give each distinct time its own cell, where they are evenly spaced and not too many."""
    span, row_count = timeline.span[1] - timeline.span[0], objective.dataset.totals.total_weight
    cycle_count = span / min(timeline.cycle_lengths, default=math.inf)
    count = max(
        min(max(row_count, _MIN_CELLS), _MAX_CELLS),
        min(_CELLS_PER_CYCLE * cycle_count, _MAX_CYCLE_CELLS, 32 * row_count),
    )
    count = min(count, max(_MAX_LOADINGS // int(objective.is_free.sum()), _MIN_CELLS))
    return _CellGrid(timeline=timeline, cell_count=math.ceil(count))


def _sum_cells(objective: GLMObjective, family: Family, theta: Array, grid: _CellGrid) -> _CellSums:
    table, pearson = objective.blocks.sum(_sum_block_cells, family, theta, grid)
    # Each stratum's total is fitted exactly, which shrinks the residuals.
    inflation = objective.total_weight / max(objective.free_row_count, 1) if objective.strata else 1
    return _CellSums(
        residuals=table[0] * math.sqrt(inflation), loadings=table[1:], pearson=pearson * inflation
    )


def _sum_block_cells(
    block: DesignBlock, family: Family, theta: Array, grid: _CellGrid
) -> tuple[Array, float]:
    score, information = (
        terms * block.rows.copies for terms in compute_row_terms(block, family, theta)
    )
    cells = grid.find_cells(block)
    table = [sum_by_index(cells, score, grid.cell_count)]
    table += [sum_by_index(cells, column * information, grid.cell_count) for column in block.x]
    return np.array(table), float(score @ divide_or_zero(score, information))


def _sum_poisson_part(block: DesignBlock, family: Family, theta: Array) -> float:
    """Return the variance that Poisson noise alone gives a negative binomial's total score."""
    eta = theta @ block.x + block.rows.offset
    mean = family.compute_mean(eta)
    return float(block.rows.total_weight @ (mean**3 / family.compute_variance(eta) ** 2))


def _sum_windows(
    objective: GLMObjective, solution: GLMSolution, grid: _CellGrid, pairs: Array, unit: float
) -> WindowSums:
    """Return the contrasts between adjacent windows in each cluster, with variances over `unit`."""
    encoding = objective.dataset.encoding
    arguments = solution.family, solution.theta, grid, pairs, encoding
    if encoding.cluster_ids is not None:
        return _contrast_windows(objective.blocks.sum(_sum_block_windows, *arguments), unit)
    window_sums: WindowSums = objective.blocks.sum(_contrast_block_windows, unit, *arguments)
    return window_sums


def _contrast_block_windows(block: DesignBlock, unit: float, *arguments: object) -> WindowSums:
    return _contrast_windows(_sum_block_windows(block, *arguments), unit)  # type: ignore[arg-type]


def _contrast_windows(table: Array, unit: float) -> WindowSums:
    return WindowSums.from_clusters(table[0] / math.sqrt(unit), table[1], np.ones(2))


def _sum_block_windows(
    block: DesignBlock,
    family: Family,
    theta: Array,
    grid: _CellGrid,
    pairs: Array,
    encoding: ClusterEncoding,
) -> Array:
    """Return the residuals and the information, each of shape (windows, clusters)."""
    cluster, window_count = block.rows.cluster, 2 * len(pairs) + 1
    assert cluster is not None
    cluster_count = encoding.count_clusters(cluster)
    index = assign_windows(pairs, grid.find_cells(block)) * cluster_count + cluster
    terms = np.array(compute_row_terms(block, family, theta)) * block.rows.copies
    table = sum_by_index(index, terms, window_count * cluster_count)
    return table.reshape(2, window_count, cluster_count)[:, :-1]
