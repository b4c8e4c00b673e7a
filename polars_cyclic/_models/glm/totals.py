"""Predicted totals by group and period, with joint standard errors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import divide_or_zero
from polars_cyclic._data.glm_plan import get_cycle_key
from polars_cyclic._data.validation import reject_spelling_variants
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import DataError
from polars_cyclic._frames import get_schema, require_columns, select_column
from polars_cyclic._inference.matrices import compute_quadratic_forms
from polars_cyclic._inference.tables import (
    ESTIMATE_COLUMNS,
    add_prediction_bounds,
    compute_critical_value,
    compute_log_interval,
    compute_wald_interval,
    to_float_series,
    validate_level,
)
from polars_cyclic._models.glm.intervals import (
    PREDICTION_BOUND_COLUMNS,
    clear_boundary_bounds,
    compute_prediction_bounds,
    compute_response_interval,
)
from polars_cyclic._models.glm.prediction_batches import GLMPredictionBatch, GLMPredictionInput
from polars_cyclic._models.glm.row_times import RowPeriods

MAX_PENDING_TABLES = 16


def predict_totals(
    source: GLMPredictionInput, by: Sequence[str], level: float, periods: RowPeriods | None = None
) -> Any:
    """Sum the rows by the columns `by` and by `periods`, which also gives cumulative totals."""
    validate_level(level)
    schema = get_schema(source.data)
    require_columns(schema, by)
    keys = {f"key{index}": select_column(name) for index, name in enumerate(by)}
    variables = [source.columns.cluster, *[source.columns.second_key] * bool(source.columns.radius)]
    cluster = ["cluster"] if all(_is_readable(variable, schema) for variable in variables) else []
    group_keys, names = ["all", *keys], [*ESTIMATE_COLUMNS, *PREDICTION_BOUND_COLUMNS]
    result_schema: dict[str, pl.DataType] = dict.fromkeys(names, pl.Float64())
    if periods is not None:
        keys["period"] = periods.starts
        cumulative_schema = {f"cumulative_{name}": pl.Float64() for name in names}
        result_schema = {"period": periods.times.axis.dtype} | result_schema | cumulative_schema

    def iter_tables() -> Iterator[pl.DataFrame]:
        cell_keys, cluster_keys = ["all", *keys], ["all", *keys, *cluster]
        tables: list[pl.DataFrame] = []
        for batch in source.iter_batches(["trials", "offset", *cluster], keys):
            tables.append(_sum_contributions(_build_contributions(source, batch), cluster_keys))
            if len(tables) > MAX_PENDING_TABLES:
                tables = [_sum_contributions(pl.concat(tables), cluster_keys)]
        by_cluster, slope = _sum_contributions(pl.concat(tables), cluster_keys), pl.col("slope")
        by_cluster = by_cluster.with_columns(cluster_squares=slope**2)
        if periods is not None:
            periods.times.require_valid(by_cluster["period"])
            running = slope.cum_sum().over(*group_keys, *cluster, order_by="period")
            by_cluster = by_cluster.with_columns(increment=slope * (2 * running - slope))
        sums = _sum_contributions(by_cluster.drop(cluster), cell_keys)
        sums = sums.sort(cell_keys, nulls_last=True)
        reject_spelling_variants(sums.select(**dict(zip(by, keys, strict=False))))
        columns = sums.select(*keys).to_dict() | _summarize_sums(source, sums, level)
        if periods is not None:
            totals = _summarize_sums(source, _accumulate_sums(sums, group_keys), level)
            columns |= {f"cumulative_{name}": values for name, values in totals.items()}
        yield pl.DataFrame(columns)

    return source.build_result(by, result_schema, iter_tables)


def _accumulate_sums(sums: pl.DataFrame, group_keys: list[str]) -> pl.DataFrame:
    """Return running sums over the sorted periods of each group.

    `increment` is each period's addition to the sum over clusters of squared running slopes.
    """
    return sums.with_columns(cluster_squares="increment").with_columns(
        pl.exclude(*group_keys, "period", "first", "last").cum_sum().over(group_keys),
        pl.col("first").cum_min().over(group_keys),
    )


def _is_readable(variable: Variable | None, schema: pl.Schema) -> bool:
    if variable is None:
        return False
    try:
        variable.build_expression(schema, new=True)
    except DataError:
        return False
    return True


def _build_contributions(source: GLMPredictionInput, batch: GLMPredictionBatch) -> pl.DataFrame:
    """Return each row's terms in the sums that a total and its bounds need."""
    trials, term_index = batch.rows.trials, source.model.variance_components.cycle_term_index
    slope = trials * source.family.compute_mean_derivative(batch.eta)
    time = np.zeros(len(slope))
    if term_index is not None:
        time = batch.frame[get_cycle_key(term_index)].to_numpy() + batch.rows.values[term_index]
    columns = {
        "all": np.zeros(len(slope), np.int8),
        **batch.keys.to_dict(),
        **({"cluster": batch.frame["cluster"]} if "cluster" in batch.frame.columns else {}),
        "mean": trials * source.family.compute_mean(batch.eta),
        "trials": np.array(trials),
        "slope": slope,
        "row_squares": slope**2,
        "first": time,
        "last": time,
    }
    gradient = {f"gradient{index}": column * slope for index, column in enumerate(batch.x)}
    return pl.DataFrame(columns | gradient)


def _sum_contributions(frame: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    sums = pl.exclude(*keys, "first", "last").sum()
    return frame.group_by(keys).agg(sums, pl.col("first").min(), pl.col("last").max())


def _summarize_sums(
    source: GLMPredictionInput, sums: pl.DataFrame, level: float
) -> dict[str, pl.Series]:
    mean, trials = sums["mean"].to_numpy(), sums["trials"].to_numpy()
    gradient = sums.select(r"^gradient\d+$").to_numpy()
    variance = compute_quadratic_forms(gradient, source.model.estimates.covariance)
    df = source.model.estimates.compute_df(gradient, variance)
    critical_value = compute_critical_value(level, df)
    std_error, family_name = np.sqrt(variance), source.columns.family
    if family_name == "binomial":
        probability = divide_or_zero(mean, trials)
        per_trial = compute_response_interval(
            source.family,
            special.logit(probability),
            divide_or_zero(std_error, trials * probability * (1 - probability)),
            critical_value,
        )
        columns = {name: values * to_float_series(trials) for name, values in per_trial.items()}
    elif family_name == "gaussian":
        columns = compute_wald_interval(mean, std_error, critical_value)
    else:
        columns = compute_log_interval(mean, std_error, critical_value)
    bounds = compute_prediction_bounds(
        source.model,
        family_name,
        mean=mean,
        variance=variance,
        slope_sums=sums.select("slope", "row_squares", "cluster_squares").to_numpy().T,
        duration=(sums["last"] - sums["first"]).to_numpy(),
        trials=trials,
        df=df,
        level=level,
    )
    # A total without a finite linear predictor in any row is at a bound of its range.
    limits = np.where(sums["slope"].to_numpy() > 0, 0, np.where(mean > 0, np.inf, -np.inf))
    limits[(mean > 0) & (mean < trials)] = 0
    return clear_boundary_bounds(add_prediction_bounds(columns, *bounds), limits)
