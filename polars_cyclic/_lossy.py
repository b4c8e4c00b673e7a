"""Error-bounded lossy coding by hierarchical interpolation.

Each value is predicted from coarser values that are already decoded, and the residual is rounded
to a multiple of `step`. The error is at most `step / 2`, and the code is 0 wherever interpolation
is that accurate, so the codes hold little detail that the bound does not require.
Where an encoder's `mask` is false, the value is not coded at all, and is only interpolated.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero

type _Corrector = Callable[[Array, Any], Array]
"""Maps the predictions at an index to the decoded values there."""


def round_logarithm(values: Array, step: float) -> Array:
    """Round each logarithm to a multiple of `step`. Values of 0 or less become 0."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.exp(np.rint(np.log(values.clip(0)) / step) * step))


def mark_coarse_indices(size: int, stride: int) -> Array:
    """Return a mask of the indices on levels with a spacing of at least `stride`, a power of 2."""
    indices = np.arange(size)
    return np.asarray((indices % stride == 0) | (indices == size - 1))


def encode_paths(paths: Array, positions: Array, step: float, mask: Array) -> Array:
    """Return the codes of rows that start at 0. The decoder needs their last column too."""
    codes = np.zeros(paths.shape, np.int64)
    _fill_paths(paths[:, -1], positions, _create_encoder(paths, codes, step, mask[None]))
    return codes


def decode_paths(codes: Array, ends: Array, positions: Array, step: float) -> Array:
    return _fill_paths(ends, positions, lambda predicted, index: predicted + codes[index] * step)


def encode_symmetric(matrix: Array, step: Array | float, mask: Array) -> Array:
    """Return the strict upper triangle of codes of a symmetric matrix with a zero diagonal."""
    codes = np.zeros(matrix.shape, np.int64)
    _fill_symmetric(len(matrix), _create_encoder(matrix, codes, step, mask))
    return np.asarray(np.where(codes, codes, codes.T)[np.triu_indices(len(matrix), 1)])


def decode_symmetric(triangle: Array, size: int, step: Array | float) -> Array:
    codes = np.zeros((size, size))
    codes[np.triu_indices(size, 1)] = triangle
    residuals = (codes + codes.T) * step
    return _fill_symmetric(size, lambda predicted, index: predicted + residuals[index])


def _create_encoder(values: Array, codes: Array, step: Array | float, mask: Array) -> _Corrector:
    steps = np.broadcast_to(step, values.shape)

    def correct_prediction(predicted: Array, index: Any) -> Array:
        codes[index] = np.rint((values[index] - predicted) / steps[index]) * mask[index]
        return np.asarray(predicted + codes[index] * steps[index])

    return correct_prediction


def _iter_levels(size: int) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Yield the known indices, their midpoints, and each midpoint's left and right neighbour."""
    stride = 1 << max(size - 2, 0).bit_length()
    while stride > 1:
        known = np.append(np.arange(0, size - 1, stride), size - 1)
        midpoints = np.arange(stride // 2, size - 1, stride)
        yield known, midpoints, known[: len(midpoints)], known[1 : len(midpoints) + 1]
        stride //= 2


def _fill_paths(ends: Array, positions: Array, correct_prediction: _Corrector) -> Array:
    paths = np.zeros((len(ends), len(positions)))
    paths[:, -1] = ends
    for _, midpoints, left, right in _iter_levels(len(positions)):
        fraction = divide_or_zero(
            positions[midpoints] - positions[left], positions[right] - positions[left]
        )
        predicted = paths[:, left] * (1 - fraction) + paths[:, right] * fraction
        paths[:, midpoints] = correct_prediction(predicted, np.s_[:, midpoints])
    return paths


def _fill_symmetric(size: int, correct_prediction: _Corrector) -> Array:
    """The diagonal and the corners stay 0."""
    matrix = np.zeros((size, size))
    for known, midpoints, left, right in _iter_levels(size):
        index = np.ix_(midpoints, known)
        block = correct_prediction(
            (matrix[np.ix_(left, known)] + matrix[np.ix_(right, known)]) / 2, index
        )
        matrix[index], matrix[np.ix_(known, midpoints)] = block, block.T
        index = np.ix_(midpoints, midpoints)
        sums = matrix[np.ix_(left, midpoints)] + matrix[np.ix_(right, midpoints)]
        matrix[index] = correct_prediction((sums + sums.T) / 4, index)
        matrix[midpoints, midpoints] = 0
    return matrix
