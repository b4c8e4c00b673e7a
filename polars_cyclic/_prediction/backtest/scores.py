"""Proper scores of point forecasts and prediction intervals."""

from collections.abc import Sequence

import polars as pl

# Added to the outcome and the forecast. The deviance stays a Bregman divergence, so the true mean
# minimises its expectation, and it is finite for a forecast of 0.
DEVIANCE_SHIFT = 0.5


def score_forecasts(
    table: pl.DataFrame, keys: Sequence[str], *, level: float, has_count_response: bool
) -> pl.DataFrame:
    """Return the mean scores for each value of `keys`, in order of appearance."""
    observed, estimate = pl.col("observed"), pl.col("estimate")
    low, high, error = pl.col("pred_low"), pl.col("pred_high"), estimate - observed
    shifted = observed + DEVIANCE_SHIFT
    deviance = 2 * (shifted * (shifted / (estimate + DEVIANCE_SHIFT)).log() + error)
    distance_outside = (low - observed).clip(0) + (observed - high).clip(0)
    return table.group_by(keys, maintain_order=True).agg(
        periods=pl.len().cast(pl.Int64),
        bias=error.mean(),
        mse=(error**2).mean(),
        deviance=deviance.mean() if has_count_response else pl.lit(None, pl.Float64),
        interval_score=(high - low + 2 / (1 - level) * distance_outside).mean(),
        coverage=(distance_outside == 0).mean(),
        width=(high - low).mean(),
        fallbacks=pl.col("fallback").sum().cast(pl.Int64),
    )
