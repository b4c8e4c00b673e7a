"""The intensity model's scores by cluster."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._inference.cluster_covariance import ScoreReducer
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._models.intensity.likelihood import compute_spell_scores
from polars_cyclic._models.intensity.spec import IntensitySpec, select_local_coefficients
from polars_cyclic._models.intensity.spell_batches import IntensityBlock, SpellBatch


def list_type_parameters(spec: IntensitySpec, event_type_index: int) -> Array:
    """Return the sorted indices of all parameters that an active event type uses."""
    group_counts = np.array([len(columns) for columns in spec.curve_columns], np.intp)
    by_group = [
        spec.get_parameter_indices(event_type_index, group % group_counts)
        for group in range(group_counts.max(initial=1))
    ]
    indices = sort_unique(np.concatenate(by_group))
    return np.asarray(indices[indices >= 0])


def reduce_cluster_scores(
    block: IntensityBlock, estimate: Array, column_variances: Array, reduce: ScoreReducer
) -> Any:
    """`column_variances` approximates each time-varying column's variance within a spell."""
    spec, tables = block.context.spec, []
    for event_type_index in spec.active_types:
        indices = list_type_parameters(spec, event_type_index)
        batches = [batch for batch in block.batches if batch.event_type_index == event_type_index]
        sums = _sum_batches(block, batches, indices, estimate, column_variances)
        tables.append(ClusterScores(parameter_indices=indices, sums=sums))
    return reduce(tables, block.cluster_keys)


def _sum_batches(
    block: IntensityBlock,
    batches: Sequence[SpellBatch],
    indices: Array,
    estimate: Array,
    column_variances: Array,
) -> Array:
    sums = np.zeros((3 * len(indices) + 2, block.cluster_count))
    for batch in batches:
        coefficients = select_local_coefficients(estimate[None], batch.parameter_indices)
        constant, time_coefficients = np.hsplit(coefficients, [len(batch.z)])
        integrals = block.context.get_rule(batch).integrate(time_coefficients)
        mean, is_free = integrals.mean[0], batch.parameter_indices >= 0
        expected = integrals.integral[0] * np.exp(constant[0] @ batch.z + batch.offset)
        scores = compute_spell_scores(block.context, batch, time_coefficients, mean, expected)
        columns, expected = np.vstack([batch.z, mean]), expected * batch.weighted_events.weight[0]
        squares = columns**2
        if not block.context.is_interval_censored:
            squares[len(batch.z) :] += column_variances[
                batch.parameter_indices[len(batch.z) :], None
            ]
        first, last = batch.cluster.min(), batch.cluster.max()
        table = ClusterScores.from_rows(
            cluster=batch.cluster - first,
            cluster_count=last - first + 1,
            parameter_indices=batch.parameter_indices[is_free],
            scores=scores[is_free],
            loadings=columns[is_free] * expected,
            squares=squares[is_free] * expected,
            information=expected,
            residuals=scores[0],
        )
        positions = indices.searchsorted(table.parameter_indices)
        rows = np.append(positions + len(indices) * np.arange(3)[:, None], [-2, -1])
        sums[rows, first : last + 1] += table.sums
    return sums
