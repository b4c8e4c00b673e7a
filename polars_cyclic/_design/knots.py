"""Default knots, by the rule of Harrell's rms and Hmisc packages."""

import numpy as np

from polars_cyclic._arrays import Array, mark_run_starts
from polars_cyclic._errors import DataError

_TIE_SHARE = 0.05


def sum_by_key(keys: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return the sorted distinct keys, and each key's count or sum of `weights` (last axis)."""
    if weights is None:
        ordered = np.sort(keys)
        starts = np.flatnonzero(mark_run_starts(ordered.round(11)))
        return ordered[starts], np.diff(starts, append=len(ordered))
    order = keys.argsort()
    starts = np.flatnonzero(mark_run_starts(keys[order].round(11)))
    return keys[order[starts]], np.add.reduceat(weights[..., order], starts, axis=-1)


def merge_key_sums(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(parts) == 1:
        return parts[0]
    keys, weights = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
    return sum_by_key(keys, weights)


def compute_default_knots(values: Array, counts: Array, knot_count: int, name: str) -> Array:
    """Return knots for sorted distinct `values` and counts. Ties may reduce `knot_count`."""
    error = DataError(
        f"{name!r} has too few distinct values for {knot_count} knots: "
        f"{len(values):,} in {int(counts.sum()):,} rows",
        "use fewer knots, list the knots, or use cy.Cosinor or cy.Steps",
    )
    if counts.sum() < 6:
        raise error
    knots = (
        values[1:-1]
        if len(values) <= knot_count + 2
        else _compute_quantile_knots(values, counts, knot_count)
    )
    knots = _deduplicate_knots(knots)
    if len(knots) < 3:
        raise error
    return knots


def _compute_quantile_knots(values: Array, counts: Array, knot_count: int) -> Array:
    outer_quantile = 0.1 if knot_count == 3 else 0.05 if knot_count <= 6 else 0.025
    is_tied = counts >= _TIE_SHARE * counts.sum()
    low, high = (False, False) if is_tied[1:-1].any() else (bool(is_tied[0]), bool(is_tied[-1]))
    fixed = [values[1]] * low + [values[-2]] * high
    inner_slice = slice(2 * low, len(values) - 2 * high)
    values, cumulative_counts = values[inner_slice], counts[inner_slice].cumsum()
    size, free_count = cumulative_counts[-1], knot_count - len(fixed)

    def get_order_statistic(rank: Array | int) -> Array:
        return np.asarray(
            values[cumulative_counts.searchsorted(np.clip(rank, 0, size - 1), "right")]
        )

    def compute_quantiles(probabilities: Array) -> Array:
        rank = probabilities * (size - 1)
        below = get_order_statistic(np.floor(rank))
        return np.asarray(below + rank % 1 * (get_order_statistic(np.ceil(rank)) - below))

    if free_count == 1:
        return np.append(fixed, compute_quantiles(np.array([0.5])))
    knots = compute_quantiles(
        np.linspace(0.5 if free_count == 2 else outer_quantile, 1 - outer_quantile, free_count)
    )
    if len(_deduplicate_knots(knots)) < min(free_count, 3):
        knots = compute_quantiles(np.linspace(outer_quantile, 1 - outer_quantile, 2 * free_count))
        if len(_deduplicate_knots(knots)) < 3:
            return knots
    if size < 100:
        if not low:
            knots[0] = get_order_statistic(4)
        if not high:
            knots[free_count - 1] = get_order_statistic(size - 5)
    return np.append(fixed, knots)


def _deduplicate_knots(knots: Array) -> Array:
    knots = np.sort(knots)
    if not len(knots):
        return knots
    return np.asarray(knots[np.append(True, np.diff(knots) > 1e-11 * (knots[-1] - knots[0]))])
