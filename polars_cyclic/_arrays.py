"""Array primitives that NumPy lacks, or has only in a slower form."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

_LONG_ARRAY_LENGTH = 4_000
_MIN_CONVERTED_LENGTH = 1_000
_MIN_VALUE_BITS = 16
CACHED_ARRAY_LENGTH = 1 << 15
"""A few temporary arrays of this length fit in the processor's cache."""


def search_sorted(grid: Array, values: Array, side: Literal["left", "right"]) -> Array:
    """Return `np.searchsorted`, which is several times faster on integers that fit in the cache."""
    if values.ndim != 1 or len(values) < max(_MIN_CONVERTED_LENGTH, len(grid) // 4):
        return grid.searchsorted(values, side)
    dtype = np.result_type(grid, values)
    grid, values = np.ascontiguousarray(grid, dtype), values.astype(dtype, copy=False)
    is_converted = dtype == np.float64 and not np.isnan([grid.max(initial=0), values.max()]).any()

    def convert_to_keys(array: Array) -> Array:
        return _convert_to_ordered_integers(array) if is_converted else array

    keys, indices = convert_to_keys(grid), np.empty(len(values), np.intp)
    for chunk in iter_chunks(len(values), CACHED_ARRAY_LENGTH):
        indices[chunk] = keys.searchsorted(convert_to_keys(values[chunk]), side)
    return indices


def _convert_to_ordered_integers(values: Array) -> Array:
    bits = (values + 0.0).view(np.int64)  # -0.0 becomes 0.0
    bits ^= (bits >> 63) & np.iinfo(np.int64).max
    return np.asarray(bits)


def mark_run_starts(*keys: Array) -> Array:
    """Return a mask of the rows in which any key differs from the previous row."""
    is_run_start = np.zeros(len(keys[0]), bool)
    is_run_start[:1] = True
    for key in keys:
        is_run_start[1:] |= key[1:] != key[:-1]
    return is_run_start


def sort_unique(values: Array) -> Array:
    """Return the sorted distinct values. `np.unique` hashes integers, which is slower."""
    ordered = np.sort(values)
    result: Array = ordered[mark_run_starts(ordered)]
    return result


def argsort_by_group(group: Array, values: Array) -> Array | None:
    """Return the order by `group` (non-negative) and then `values`; None if already sorted."""
    step = group[1:] - group[:-1]
    if ((step > 0) | ((step == 0) & (values[1:] >= values[:-1]))).all():
        return None
    # One plain sort of packed keys is several times faster than a stable argsort.
    row_bits, low, high = len(values).bit_length(), values.min().item(), values.max().item()
    value_bits = min(63 - row_bits - int(group.max()).bit_length(), 50)
    group = group.astype(np.int64, copy=False)
    if values.dtype.kind == "i" and high - low < 1 << value_bits:
        return _sort_keys(group << value_bits | values.astype(np.int64) - low, row_bits)[1]
    if value_bits >= _MIN_VALUE_BITS and 1e-250 < high - low < math.inf:
        quanta = (values - float(low)) * (((1 << value_bits) - 2) / (high - low))
        quanta = quanta.clip(0, (1 << value_bits) - 1, out=quanta).astype(np.int64)
        keys, order = _sort_keys(group << value_bits | quanta, row_bits)
        if len(tied := np.flatnonzero(keys[1:] == keys[:-1])) < len(keys) // 8:
            tied = sort_unique(np.append(tied, tied + 1))
            order[tied] = order[tied][np.lexsort([values[order[tied]], keys[tied]])]
            return order
    by_value = values.argsort()
    return np.asarray(by_value.take(_sort_keys(group.take(by_value), row_bits)[1]))


def _sort_keys(keys: Array, row_bits: int) -> tuple[Array, Array]:
    """Return the sorted `keys` and their stable order. The keys leave `row_bits` high bits free."""
    packed = keys << row_bits
    packed |= np.arange(len(keys))
    packed.sort()
    return packed >> row_bits, packed & ((1 << row_bits) - 1)


def sum_by_index(index: Array, values: Array, size: int) -> Array:
    """Sum the last axis of `values` into `size` bins."""
    if values.ndim == 1:
        return np.bincount(index, values, size).astype(float, copy=False)
    leading_shape = values.shape[:-1]
    row_count = math.prod(leading_shape)
    rows = values.reshape(row_count, len(index))
    if len(index) < _LONG_ARRAY_LENGTH:
        flat = (np.arange(row_count)[:, None] * size + index).ravel()
        return sum_by_index(flat, rows.ravel(), row_count * size).reshape(*leading_shape, size)
    sums = np.empty((row_count, size))
    for target, row in zip(sums, rows, strict=True):
        target[:] = np.bincount(index, row, size)
    return sums.reshape(*leading_shape, size)


def cumsum_within_runs(values: Array, is_run_start: Array) -> Array:
    """Return cumulative sums that restart wherever `is_run_start` is true."""
    starts = np.flatnonzero(is_run_start)
    # Cancelling each run as the next begins keeps the running total, and its rounding, small.
    steps = values.astype(float)
    if len(starts) > 1:
        steps[starts[1:]] -= np.add.reduceat(values, starts)[:-1]
    return steps.cumsum()


def expand_counts(counts: Array) -> tuple[Array, Array]:
    """Repeat row i `counts[i]` times. Return each copy's row index and its number from 0."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    """Return the quotient, or 0 where `denominator` is not positive."""
    result: Array = numerator / np.where(denominator > 0, denominator, np.inf)
    return result


def iter_chunks(length: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def search_within_groups(
    grid: Array, offsets: Array, group: Array, values: Array, side: Literal["left", "right"]
) -> Array:
    """Return the index of the last entry of each value's group that precedes the value.

    Group g is `grid[offsets[g]:offsets[g + 1]]`, sorted and non-empty. An equal entry precedes
    the value if `side="right"`. If no entry does, the result is the group's first index.
    """
    index, last = offsets.take(group), offsets.take(group + 1) - 1
    precedes = np.less if side == "left" else np.less_equal
    for power in reversed(range(int(np.diff(offsets).max(initial=1) - 1).bit_length())):
        candidate = np.minimum(index + (1 << power), last)
        index += (candidate - index) * precedes(grid.take(candidate), values)
    return np.asarray(index)
