"""Operations on symmetric matrices. Leading axes are batch axes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack

from polars_cyclic._arrays import Array, divide_or_zero


def get_diagonal(matrix: Array) -> Array:
    return matrix.diagonal(axis1=-2, axis2=-1)


def map_eigenvalues(matrix: Array, function: Callable[[Array], Array]) -> Array:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return np.asarray((eigenvectors * function(eigenvalues)[..., None, :]) @ eigenvectors.mT)


def clip_negative_eigenvalues(matrix: Array) -> Array:
    return map_eigenvalues(matrix, lambda eigenvalues: eigenvalues.clip(0))


def compute_matrix_maximum(first: Array, second: Array) -> Array:
    """Return a matrix whose quadratic form is at least that of each argument."""
    return np.asarray(first + clip_negative_eigenvalues(second - first))


def compute_quadratic_forms(rows: Array, matrix: Array) -> Array:
    """Return the diagonal of `rows @ matrix @ rows.T`, with rounding error below 0 removed."""
    return np.asarray(np.vecdot(rows @ matrix, rows).clip(0))


def factor_covariance(covariance: Array) -> Array:
    """Return F of full row rank with F'F = `covariance`, by pivoted Cholesky factorisation."""
    scale = np.sqrt(covariance.diagonal().clip(0))
    if not scale.any():
        return np.zeros((0, len(scale)))
    upper, order, rank, _ = lapack.dpstrf(divide_or_zero(covariance, np.outer(scale, scale)))
    return np.asarray(np.triu(upper)[:rank, order.argsort()] * scale)


def compute_smooth_step(values: Array | float, limits: tuple[float, float]) -> Array:
    """Return 0 below `limits`, 1 above them, and a linear interpolation between."""
    low, high = limits
    return np.asarray(np.clip((values - low) / (high - low), 0, 1))


@dataclass(frozen=True, kw_only=True, eq=False)
class Whitening:
    """Coordinates in which the information matrix is the identity."""

    matrix: Array
    """L, where L'L is the inverse information. It whitens scores and contrasts."""
    information: Array

    @classmethod
    def from_information(cls, information: Array) -> Self:
        scale = np.sqrt(get_diagonal(information))[..., None, :]
        root = map_eigenvalues(
            information / (scale * scale.mT), lambda eigenvalues: eigenvalues.clip(1e-16) ** -0.5
        )
        return cls(matrix=root / scale, information=information)

    def whiten_meat(self, meat: Array) -> Array:
        """Transform a covariance of scores."""
        return np.asarray(self.matrix @ meat @ self.matrix.mT)

    def whiten_covariance(self, covariance: Array) -> Array:
        """Transform a covariance of parameters."""
        inverse_transpose = self.matrix @ self.information
        return np.asarray(inverse_transpose @ covariance @ inverse_transpose.mT)

    def restore_covariance(self, whitened: Array) -> Array:
        """Return the covariance of the parameters."""
        return np.asarray(self.matrix.mT @ whitened @ self.matrix)
