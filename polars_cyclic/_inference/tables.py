"""The result columns of every estimate and every test."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.polynomial import Chebyshev
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._errors import ArgumentError

ESTIMATE_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")
TEST_SCHEMA = {
    "method": pl.String,
    "statistic": pl.Float64,
    "df": pl.Int64,
    "p_value": pl.Float64,
    "denominator_df": pl.Float64,
    "variance": pl.String,
}
_MAX_EXACT_QUANTILES = 2_000
_QUANTILE_DEGREE = 28


class HypothesisTest(NamedTuple):
    method: str
    statistic: float
    df: int | None
    p_value: float
    denominator_df: float = math.inf
    """The degrees of freedom of the estimated variance. If finite, a Wald statistic is an F."""
    variance: str = "model"
    """The covariance estimator, as `statistics()` names it."""

    @classmethod
    def without_result(cls, method: str) -> Self:
        """Return the test for data that hold no information about the hypothesis."""
        return cls(method=method, statistic=math.nan, df=None, p_value=math.nan)

    def to_row(self) -> tuple[object, ...]:
        """Return the values of the columns in `TEST_SCHEMA`."""
        denominator_df = self.denominator_df if math.isfinite(self.denominator_df) else None
        return self.method, self.statistic, self.df, self.p_value, denominator_df, self.variance


def validate_level(level: float) -> None:
    if not isinstance(level, float) or not 0 < level < 1:
        raise ArgumentError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}")


def compute_critical_value(level: float, df: float | Array = math.inf) -> Array:
    """Return the two-sided quantile of Student's t, which is the normal's at infinite `df`."""
    validate_level(level)
    probability = (1 + level) / 2
    if not np.ndim(df):
        return np.asarray(special.stdtrit(min(df, 1e18), probability))
    if np.size(df) <= _MAX_EXACT_QUANTILES:
        return np.asarray(special.stdtrit(np.minimum(df, 1e18), probability))
    # The quantile's logarithm is smooth in 1 / df, and a polynomial is much faster.
    inverse_df = 1 / np.asarray(df)
    polynomial = Chebyshev.interpolate(
        lambda nodes: np.log(special.stdtrit(1 / nodes, probability)),
        _QUANTILE_DEGREE,
        domain=[0, max(np.nanmax(inverse_df), 1e-9)],
    )
    return np.asarray(np.exp(polynomial.trim(1e-14)(inverse_df)))


def compute_two_sided_p_value(statistic: Array, df: float | Array = math.inf) -> Array:
    lower = -np.abs(statistic)
    return np.asarray(2 * np.where(np.isinf(df), special.ndtr(lower), special.stdtr(df, lower)))


def build_chi_squared_test(method: str, statistic: float, df: int) -> HypothesisTest:
    statistic = max(float(statistic), 0.0)
    return HypothesisTest(
        method=method, statistic=statistic, df=df, p_value=float(special.chdtrc(df, statistic))
    )


def build_f_test(method: str, statistic: float, df: int, denominator_df: float) -> HypothesisTest:
    """Return an F test, or the chi-squared test that it equals at infinite `denominator_df`."""
    if math.isinf(denominator_df):
        return build_chi_squared_test(method, statistic * df, df)
    statistic = max(float(statistic), 0.0)
    return HypothesisTest(
        method=method,
        statistic=statistic,
        df=df,
        p_value=float(special.fdtrc(df, denominator_df, statistic)),
        denominator_df=float(denominator_df),
    )


def build_estimate_columns(
    estimate: Array, std_error: Array, low: Array, high: Array
) -> dict[str, pl.Series]:
    """Return the `ESTIMATE_COLUMNS`. NaN, which marks what cannot be estimated, becomes null."""
    columns = zip(ESTIMATE_COLUMNS, (estimate, std_error, low, high), strict=True)
    return {name: to_float_series(values) for name, values in columns}


def compute_wald_interval(
    estimate: Array, std_error: Array, critical_value: Array | float
) -> dict[str, pl.Series]:
    half_width = critical_value * std_error
    return build_estimate_columns(estimate, std_error, estimate - half_width, estimate + half_width)


def compute_log_interval(
    estimate: Array, std_error: Array, critical_value: Array | float
) -> dict[str, pl.Series]:
    """Return the columns of positive estimates, with bounds formed on the log scale."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratio = np.exp(np.minimum(critical_value * divide_or_zero(std_error, estimate), 700))
        return build_estimate_columns(estimate, std_error, estimate / ratio, estimate * ratio)


def add_prediction_bounds(
    estimate_columns: dict[str, pl.Series], low: Array, high: Array
) -> dict[str, pl.Series]:
    """Add a count's bounds, widened to include every integer in the interval of its mean."""
    min_count = np.ceil(estimate_columns["conf_low"].to_numpy())
    max_count = np.floor(estimate_columns["conf_high"].to_numpy())
    return estimate_columns | {
        "pred_low": to_float_series(np.where(min_count < low, min_count, low)),
        "pred_high": to_float_series(np.where(max_count > high, max_count, high)),
    }


def to_float_series(values: Array | Sequence[float]) -> pl.Series:
    return pl.Series(np.asarray(values, float), nan_to_null=True)


def build_test_frame(*tests: HypothesisTest) -> pl.DataFrame:
    return pl.DataFrame([test.to_row() for test in tests], TEST_SCHEMA, orient="row").fill_nan(None)
