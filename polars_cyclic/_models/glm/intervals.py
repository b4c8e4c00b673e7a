"""Confidence and prediction intervals on the response scale."""

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import Array
from polars_cyclic._data.model_columns import FamilyName
from polars_cyclic._inference.overdispersion import compute_count_bounds
from polars_cyclic._inference.tables import build_estimate_columns, compute_critical_value
from polars_cyclic._models.glm.family import Family
from polars_cyclic._models.glm.inference import CentredGLM

PREDICTION_BOUND_COLUMNS = ("pred_low", "pred_high")


def compute_response_interval(
    family: Family, eta: Array, std_error: Array, critical_value: Array
) -> dict[str, pl.Series]:
    """Return means whose confidence bounds are formed on the link scale."""
    half_width = critical_value * std_error
    return build_estimate_columns(
        family.compute_mean(eta),
        family.compute_mean_derivative(eta) * std_error,
        family.compute_mean(eta - half_width),
        family.compute_mean(eta + half_width),
    )


def compute_prediction_bounds(
    model: CentredGLM,
    family_name: FamilyName,
    *,
    mean: Array,
    variance: Array,
    df: Array,
    slope_sums: Array,
    duration: Array,
    trials: Array,
    level: float,
) -> tuple[Array, Array]:
    """Return the bounds of a sum of responses, given its `mean` and the `variance` of that mean.

    Squared half-widths are added, each with the degrees of freedom of its own source.
    `slope_sums` and `duration` are as in `VarianceComponents.compute_squared_half_width`.
    """
    estimates, components = model.estimates, model.variance_components
    squared_half_width = compute_critical_value(level, df) ** 2 * variance
    squared_half_width += components.compute_squared_half_width(slope_sums, duration, level)
    if family_name == "gaussian":
        residual_variance = estimates.dispersion * slope_sums[0]
        critical_value = compute_critical_value(level, estimates.residual_df)
        half_width = np.sqrt(squared_half_width + critical_value**2 * residual_variance)
        return mean - half_width, mean + half_width
    extra_variance = squared_half_width / compute_critical_value(level) ** 2
    if family_name == "binomial":
        low, high = compute_binomial_bounds(mean, slope_sums[0] + extra_variance, trials, level)
        return low, high
    unit = estimates.dispersion if family_name == "quasipoisson" else 1.0
    low, high = compute_count_bounds(mean / unit, extra_variance / unit**2, level)
    return low * unit, high * unit


def clear_boundary_bounds(columns: dict[str, pl.Series], limits: Array) -> dict[str, pl.Series]:
    """Make null what has no estimate where `limits` is infinite: the error and the open bounds."""
    if not limits.any():
        return columns
    open_masks = {"std_error": limits != 0, "low": limits > 0, "high": limits < 0}
    return {
        name: values.set(pl.Series(open_masks[suffix]), None)
        if (suffix := name.removeprefix("conf_").removeprefix("pred_")) in open_masks
        else values
        for name, values in columns.items()
    }


def compute_binomial_bounds(mean: Array, variance: Array, trials: Array, level: float) -> Array:
    """Return quantiles of a number of successes out of `trials`.

    The rarer outcome is modelled by the binomial or negative binomial with matching moments.
    """
    counts_failures = mean > trials / 2
    rare_mean = np.where(counts_failures, trials - mean, mean).clip(1e-300)
    bounds = np.array(compute_count_bounds(rare_mean, np.maximum(variance - rare_mean, 0), level))
    is_underdispersed = variance < 0.99 * rare_mean
    probability = 1 - variance[is_underdispersed] / rare_mean[is_underdispersed]
    tails = np.array([[1 - level], [1 + level]]) / 2
    bounds[:, is_underdispersed] = np.ceil(
        special.bdtrik(tails, rare_mean[is_underdispersed] / probability, probability)
    )
    bounds = np.nan_to_num(bounds).clip(0, trials)
    return np.asarray(np.where(counts_failures, trials - bounds[::-1], bounds))
