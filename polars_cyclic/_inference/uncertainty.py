"""The sampling error of an estimated covariance, as Satterthwaite's degrees of freedom."""

import math
from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.common_shocks import ShockCovariance
from polars_cyclic._inference.matrices import compute_quadratic_forms


def format_variance_name(method: str, shocks: ShockCovariance | None) -> str:
    return f"{method}+shocks" if shocks and shocks.weight else method


@dataclass(frozen=True, kw_only=True, eq=False)
class LeverageMoments:
    """How evenly the clusters share the variance of any contrast. Nothing is kept by cluster."""

    max_df: float
    basis: Array
    """Maps a contrast to its coordinates along the principal axes of leverage."""
    moments: Array
    """With s the shares of the squared coordinates, 1 / df is `s @ moments @ s`."""

    def compute_inverse_df(self, contrasts: Array) -> Array:
        squares = (contrasts @ self.basis.T) ** 2
        shares = divide_or_zero(squares, squares.sum(axis=1, keepdims=True))
        return compute_quadratic_forms(shares, self.moments)


@dataclass(frozen=True, kw_only=True, eq=False)
class CovarianceUncertainty:
    """What `variance="auto"` keeps to give each contrast its own degrees of freedom."""

    leverage: tuple[LeverageMoments, ...] = ()
    """One for each clustering variable; none for the model-based covariance."""
    shocks: ShockCovariance | None = None
    residual_df: float = math.inf
    """Finite where the model-based variance is an estimate, as a Gaussian's is."""
    coefficient_inverse_df: Array | None = None
    """The clusters' 1 / df of each parameter alone, without the approximation in `leverage`."""

    @property
    def max_df(self) -> float:
        return min((moments.max_df for moments in self.leverage), default=self.residual_df)

    @property
    def is_constant(self) -> bool:
        """Whether every contrast has `max_df` degrees of freedom."""
        return self.shocks is None and not any(part.moments.any() for part in self.leverage)

    def transform(self, matrix: Array) -> CovarianceUncertainty:
        """Return the uncertainty of the covariance of `matrix @ parameters`."""
        return CovarianceUncertainty(
            leverage=tuple(replace(part, basis=part.basis @ matrix.T) for part in self.leverage),
            shocks=self.shocks and self.shocks.transform(matrix),
            residual_df=self.residual_df,
        )

    def compute_base_inverse_df(self, contrasts: Array) -> Array:
        """Return 1 / df of the part of each contrast's variance that is not from shocks."""
        inverse_df = np.zeros(len(contrasts))
        for moments in self.leverage:
            inverse_df = np.maximum(inverse_df, moments.compute_inverse_df(contrasts))
        if self.coefficient_inverse_df is not None:
            is_used = contrasts != 0
            is_single = is_used.sum(axis=1) == 1
            inverse_df = np.where(is_single, is_used @ self.coefficient_inverse_df, inverse_df)
        return np.asarray(inverse_df.clip(1 / self.max_df, 1))

    def compute_df(self, contrasts: Array, variances: Array) -> Array:
        """Return the degrees of freedom of `variances`, the total variances of the contrasts."""
        inverse_df = self.compute_base_inverse_df(contrasts)
        if self.shocks is not None:
            shock_share, shock_inverse_df = (
                divide_or_zero(compute_quadratic_forms(contrasts, matrix), variances).clip(0, 1)
                for matrix in (self.shocks.covariance, self.shocks.uncertainty)
            )
            inverse_df = (inverse_df * (1 - shock_share) ** 2 + shock_inverse_df).clip(0, 1)
        with np.errstate(divide="ignore"):
            return np.asarray(1 / inverse_df)
