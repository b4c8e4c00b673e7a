"""A GLM's inputs to `estimate_covariance`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._data.glm_rows import ClusterEncoding
from polars_cyclic._inference.cluster_covariance import ScoreReducer
from polars_cyclic._inference.cluster_layout import ClusterLayout, KeyedSums, encode_keys
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._inference.covariance import CovarianceProblem
from polars_cyclic._inference.jackknife import JackknifeProblem
from polars_cyclic._models.glm.family import Family
from polars_cyclic._models.glm.likelihood import DesignBlock, compute_row_terms
from polars_cyclic._models.glm.objective import GLMObjective, GLMSolution
from polars_cyclic._models.glm.residual_series import tabulate_glm_series


def build_covariance_problem(
    objective: GLMObjective,
    solution: GLMSolution,
    *,
    scale: float,
    dispersion: float,
    residual_df: float,
) -> CovarianceProblem:
    """The keyword arguments are the fields of the same names."""
    dataset, size = objective.dataset, len(solution.theta)
    layout, cluster_count = _find_cluster_layout(objective)
    return CovarianceProblem(
        information=solution.information,
        report=objective.build_unscaling(0.0)[0][objective.reported_coefficients],
        cluster_count=cluster_count,
        layout=layout,
        score_source=partial(_apply_reducer, objective, solution),
        build_jackknife=lambda: JackknifeProblem(
            estimate=solution.theta,
            build_objective=partial(objective.create_evaluator, solution.family),
            cells_per_refit=(min(dataset.totals.unique_row_count, 1_000) + size) * size,
        ),
        tabulate_series=partial(
            tabulate_glm_series, objective, solution, scale=scale, dispersion=dispersion
        ),
        compute_row_meat=partial(
            objective.blocks.sum, _sum_row_meat, solution.family, solution.theta
        ),
        scale=scale,
        dispersion=dispersion,
        residual_df=residual_df,
    )


def _find_cluster_layout(objective: GLMObjective) -> tuple[ClusterLayout, int]:
    """Return the layout of the clusters, and their number: the smaller one, if two-way."""
    dataset, columns = objective.dataset, objective.dataset.columns
    if columns.first_key is None:
        return ClusterLayout(), dataset.variance_cluster_count
    is_first_key_local = dataset.read_plan.has_whole_clusters and columns.radius is None
    layout = ClusterLayout(key_count=2, local_keys=(0,) * is_first_key_local, radius=columns.radius)
    span = dataset.timeline.span if dataset.timeline else (0.0, 1.0)
    return layout.measure_clusters(objective.blocks.map(_sum_time_moments, layout, *span))


def _sum_time_moments(
    block: DesignBlock, layout: ClusterLayout, first_tick: float, last_tick: float
) -> list[Array | KeyedSums]:
    rows = block.rows
    assert rows.cluster_keys is not None
    time = 0.0 if rows.time is None else (rows.time - first_tick) / (last_tick - first_tick)
    moments = rows.total_weight * time ** np.arange(3)[:, None]
    return layout.reduce_time_moments(moments, rows.cluster_keys)


def _apply_reducer(
    objective: GLMObjective, solution: GLMSolution, reduce: ScoreReducer
) -> Iterable[Any]:
    unscaling = objective.build_unscaling(objective.scaling.centre)[0][objective.is_free]
    scorer = _ClusterScorer(
        family=solution.family,
        theta=solution.theta,
        encoding=objective.dataset.encoding,
        unmixing=np.linalg.inv(unscaling.T / np.linalg.norm(unscaling, axis=1)),
    )
    if scorer.encoding.cluster_ids is None or objective.dataset.columns.first_key is not None:
        return objective.blocks.map(_reduce_block, scorer, reduce)
    return [reduce([scorer.build_table(objective.blocks.sum(_sum_by_cluster, scorer))], None)]


@dataclass(frozen=True, eq=False, kw_only=True)
class _ClusterScorer:
    family: Family
    theta: Array
    encoding: ClusterEncoding
    unmixing: Array
    """See `ClusterScores.unmixing`."""

    def sum_by_code(self, block: DesignBlock, codes: Array, code_count: int) -> Array:
        """Return `ClusterScores.sums`, one column at a time to bound the memory."""
        row_terms = compute_row_terms(block, self.family, self.theta)
        score, information = (values * block.rows.copies for values in row_terms)
        total = partial(sum_by_index, codes, size=code_count)
        scores = [total(column * score) for column in block.x]
        loadings = [total(column * information) for column in block.x]
        mixed_rows = (slice(row.nonzero()[0][0], row.nonzero()[0][-1] + 1) for row in self.unmixing)
        squares = [
            total((weights[rows] @ block.x[rows]) ** 2 * information)
            for weights, rows in zip(self.unmixing, mixed_rows, strict=True)
        ]
        return np.array([*scores, *loadings, *squares, total(information), total(score)])

    def build_table(self, sums: Array) -> ClusterScores:
        indices = np.arange(len(self.theta))
        return ClusterScores(parameter_indices=indices, sums=sums, unmixing=self.unmixing)


def _reduce_block(block: DesignBlock, scorer: _ClusterScorer, reduce: ScoreReducer) -> Any:
    if block.rows.cluster_keys is None:
        return reduce([scorer.build_table(_sum_by_cluster(block, scorer))], None)
    keys, codes = encode_keys(block.rows.cluster_keys)
    return reduce([scorer.build_table(scorer.sum_by_code(block, codes, keys.shape[1]))], keys)


def _sum_by_cluster(block: DesignBlock, scorer: _ClusterScorer) -> Array:
    cluster = block.rows.cluster
    assert cluster is not None
    return scorer.sum_by_code(block, cluster, scorer.encoding.count_clusters(cluster))


def _sum_row_meat(block: DesignBlock, family: Family, theta: Array) -> Array:
    score, _ = compute_row_terms(block, family, theta)
    return np.asarray((block.x * (score**2 * block.rows.copies)) @ block.x.T)
