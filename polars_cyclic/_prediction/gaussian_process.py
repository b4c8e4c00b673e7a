"""Gaussian processes with an unknown constant mean, for a batch of covariance matrices."""

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero


def compute_averaging_factor(length: Array) -> Array:
    """Return the variance of a unit Ornstein-Uhlenbeck process's mean over `length` memories."""
    length = np.maximum(length, 1e-4)
    return np.asarray(2 * (length + np.expm1(-length)) / length**2)


def compute_restricted_likelihood(covariance: Array, values: Array) -> Array:
    """Return the log likelihood of each covariance, with the constant integrated out."""
    model_count, size, _ = covariance.shape
    # Two extra rows make the Cholesky factorisation solve for the constant and the values.
    bordered = np.zeros((model_count, size + 2, size + 2))
    bordered[:, :size, :size] = covariance
    bordered[:, size, :size], bordered[:, size + 1, :size] = 1, values - values.mean()
    bordered[:, [size, size + 1], [size, size + 1]] = 1e30
    factor = np.linalg.cholesky(bordered)
    constant, whitened = factor[:, size, :size], factor[:, size + 1, :size]
    information = (constant**2).sum(axis=1)
    squares = (whitened**2).sum(axis=1) - (constant * whitened).sum(axis=1) ** 2 / information
    log_determinant = 2 * np.log(factor.diagonal(axis1=1, axis2=2)[:, :size]).sum(axis=1)
    return np.asarray(-(squares + log_determinant + np.log(information)) / 2)


def compute_posteriors(
    covariance: Array, cross: Array, prior_variance: Array, values: Array
) -> tuple[Array, Array]:
    """Return each model's posterior mean and variance at the targets, by universal kriging."""
    precision = np.linalg.inv(covariance)
    kriging_weights, constant_weights = cross @ precision, precision.sum(axis=2)
    information = constant_weights.sum(axis=1, keepdims=True)
    constant = divide_or_zero(constant_weights @ values[:, None], information)
    remainder = 1 - kriging_weights.sum(axis=2)
    variance = prior_variance - (kriging_weights * cross).sum(axis=2) + remainder**2 / information
    return kriging_weights @ values + remainder * constant, variance.clip(0)
