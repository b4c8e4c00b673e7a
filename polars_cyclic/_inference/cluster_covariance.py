"""The sandwich covariance of a model's cluster scores, plain and corrected, for any layout."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._errors import ArgumentError
from polars_cyclic._inference.cluster_layout import (
    ClusterLayout,
    Grouping,
    KeyedSums,
    compute_gram_matrix,
)
from polars_cyclic._inference.cluster_scores import (
    ClusterScores,
    ClusterSummary,
    stack_scores,
    summarise_clusters,
)
from polars_cyclic._inference.matrices import (
    Whitening,
    clip_negative_eigenvalues,
    compute_matrix_maximum,
)
from polars_cyclic._inference.sandwich import correct_sandwich
from polars_cyclic._inference.uncertainty import CovarianceUncertainty

type ScoreReducer = Callable[[Sequence[ClusterScores], Array | None], Any]
"""A picklable function of one block's tables, one for each event type, and its clusters' keys."""
type ScoreSource = Callable[[ScoreReducer], Iterable[Any]]
"""Applies a reducer to every block, where the block is."""

_MAX_KERNEL_MASS = 0.9


@dataclass(frozen=True, kw_only=True, eq=False)
class ClusterCovariance:
    covariance: Array
    uncertainty: CovarianceUncertainty
    coefficient_inverse_df: Array
    uncorrected: Array
    """The plain sandwich."""
    within_inflation: float
    """The factor that corrects the plain sandwich for a contrast within clusters."""
    between_information: Array
    """The part of the information that comes from the clusters' totals."""


def estimate_plain_sandwich(
    source: ScoreSource, layout: ClusterLayout, information: Array
) -> Array:
    """Return the sandwich with no small-sample factor (CR0)."""
    meat = layout.sum_meat(source(partial(_reduce_to_meat, layout, len(information))))
    whitening = Whitening.from_information(information)
    whitened = whitening.whiten_meat(meat)
    if layout.key_count > 1:  # two-way and spatial sums need not be positive semidefinite
        whitened = clip_negative_eigenvalues(whitened)
    return whitening.restore_covariance(whitened)


def estimate_corrected_sandwich(
    source: ScoreSource,
    layout: ClusterLayout,
    information: Array,
    report: Array,
    *,
    scale: float,
    dispersion: float,
) -> ClusterCovariance:
    """Return the leverage-corrected sandwich. The arguments are those of `correct_sandwich`."""
    whitening = Whitening.from_information(information)
    groupings = _summarise_groupings(source, layout, whitening)
    summaries = [ClusterSummary.concatenate(grouping.parts) for grouping in groupings]
    sandwiches = [
        correct_sandwich(summary, whitening, report, scale=scale, dispersion=dispersion)
        for summary in summaries
    ]
    signs = np.array([grouping.sign for grouping in groupings])
    whitened = np.tensordot(signs, [sandwich.whitened for sandwich in sandwiches], 1)
    meat = np.tensordot(signs, [summary.meat for summary in summaries], 1)
    leverage = [sandwich.get_leverage_moments() for sandwich in sandwiches[:2]]
    inflation = max(summary.within_inflation for summary in summaries)
    if layout.is_two_way:
        one_way = compute_matrix_maximum(sandwiches[0].whitened, sandwiches[1].whitened)
        whitened = compute_matrix_maximum(whitened, one_way)
    elif layout.radius is not None:
        products, bias_factor, df = _sum_spatial_terms(groupings[0], layout, len(information))
        spatial = (whitened + whitening.whiten_meat(products)) * bias_factor
        whitened, meat = compute_matrix_maximum(spatial, whitened), meat + products
        leverage = [replace(leverage[0], max_df=min(leverage[0].max_df, df))]
        inflation *= bias_factor
    return ClusterCovariance(
        covariance=whitening.restore_covariance(whitened),
        uncertainty=CovarianceUncertainty(leverage=tuple(leverage)),
        coefficient_inverse_df=np.max([s.coefficient_inverse_df for s in sandwiches[:2]], axis=0),
        uncorrected=whitening.restore_covariance(whitening.whiten_meat(meat)),
        within_inflation=float(inflation),
        between_information=summaries[0].between_information,
    )


def _reduce_to_meat(
    layout: ClusterLayout, size: int, tables: Sequence[ClusterScores], keys: Array | None
) -> list[Array | KeyedSums]:
    return layout.reduce_block(stack_scores(tables, size), keys, compute_gram_matrix)


def _summarise_groupings(
    source: ScoreSource, layout: ClusterLayout, whitening: Whitening
) -> list[Grouping[ClusterSummary]]:
    matrices = whitening.information, whitening.matrix.T @ whitening.matrix
    if not layout.key_count:
        parts = list(source(partial(_summarise_whole_clusters, *matrices)))
        return [Grouping(sign=1, parts=parts, merged=None)]
    blocks = iter(source(partial(_summarise_keyed_clusters, layout, *matrices)))
    templates, first_block = next(blocks)
    reduce = partial(_summarise_stacked_tables, templates, *matrices)
    return layout.collect_blocks(_chain_blocks(first_block, blocks), reduce)


def _chain_blocks(first_block: Any, blocks: Iterable[tuple[Any, Any]]) -> Iterable[Any]:
    yield first_block
    yield from (block for _, block in blocks)


def _summarise_whole_clusters(
    information: Array, inverse: Array, tables: Sequence[ClusterScores], _: Array | None
) -> ClusterSummary:
    return summarise_clusters(tables, information, inverse)


def _summarise_keyed_clusters(
    layout: ClusterLayout,
    information: Array,
    inverse: Array,
    tables: Sequence[ClusterScores],
    keys: Array | None,
) -> tuple[list[ClusterScores], list[ClusterSummary | KeyedSums]]:
    """Stack the total scores, the total information and each table, so that they merge by key."""
    templates = [replace(table, sums=table.sums[:, :0]) for table in tables]
    totals = stack_scores(tables, len(information)), sum(t.information for t in tables)
    stacked = np.vstack([*totals, *(table.sums for table in tables)])
    reduce = partial(_summarise_stacked_tables, templates, information, inverse)
    return templates, layout.reduce_block(stacked, keys, reduce)


def _summarise_stacked_tables(
    templates: list[ClusterScores], information: Array, inverse: Array, stacked: Array
) -> ClusterSummary:
    offsets = np.cumsum([len(information) + 1, *(len(template.sums) for template in templates)])
    tables = [
        replace(template, sums=stacked[start:stop])
        for template, start, stop in zip(templates, offsets, offsets[1:], strict=False)
    ]
    return summarise_clusters(tables, information, inverse)


def _sum_spatial_terms(
    grouping: Grouping[ClusterSummary], layout: ClusterLayout, size: int
) -> tuple[Array, float, float]:
    """Return the neighbours' part of the meat, the factor that removes its bias, and its df."""
    locations = grouping.merged
    assert locations is not None
    shares = divide_or_zero(locations.sums[size], locations.sums[size].sum())
    rows = np.vstack([locations.sums[:size], shares])
    products = layout.sum_neighbour_products(replace(locations, sums=rows))
    kernel_mass = products[size, size] / (1 - shares @ shares)
    if kernel_mass > _MAX_KERNEL_MASS:
        raise ArgumentError(
            f"radius={layout.radius:g} makes all locations neighbours, so no variance can be "
            "estimated between them",
            "use a radius well below the extent of the coordinates, in their unit",
        )
    squared_mass = layout.sum_neighbour_products(replace(locations, sums=shares[None]), power=2)
    df = max(1 / (squared_mass.item() + shares @ shares) - 1, 1)
    return products[:size, :size], 1 / (1 - kernel_mass), float(df)
