"""Predictions and residuals for each row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._data.glm_plan import MAX_OFFSET
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import require_choice
from polars_cyclic._frames import get_schema, select_column
from polars_cyclic._inference.matrices import compute_quadratic_forms
from polars_cyclic._inference.tables import (
    ESTIMATE_COLUMNS,
    add_prediction_bounds,
    compute_critical_value,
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

RESIDUAL_KINDS = ("deviance", "pearson", "response")
_LEVEL = "polars_cyclic level"


def predict_rows(source: GLMPredictionInput, level: float) -> Any:
    model, family, family_name = source.model, source.family, source.columns.family
    validate_level(level)
    bound_columns = () if family_name == "binomial" else PREDICTION_BOUND_COLUMNS

    def build_columns(batch: GLMPredictionBatch) -> dict[str, pl.Series]:
        variance = compute_quadratic_forms(batch.x.T, model.estimates.covariance)
        df = model.estimates.compute_df(batch.x.T, variance)
        critical_value = compute_critical_value(level, df)
        columns = compute_response_interval(family, batch.eta, np.sqrt(variance), critical_value)
        if not bound_columns:
            return clear_boundary_bounds(columns, batch.limits)
        slope = family.compute_mean_derivative(batch.eta)
        bounds = compute_prediction_bounds(
            model,
            family_name,
            mean=family.compute_mean(batch.eta),
            variance=variance * slope**2,
            df=df,
            slope_sums=np.array([slope, slope**2, slope**2]),
            duration=np.zeros(len(slope)),
            trials=batch.rows.trials,
            level=level,
        )
        return clear_boundary_bounds(add_prediction_bounds(columns, *bounds), batch.limits)

    return _append_columns(source, ["offset"], [*ESTIMATE_COLUMNS, *bound_columns], build_columns)


def compute_residuals(source: GLMPredictionInput, residual_kind: str) -> Any:
    require_choice("kind", residual_kind, RESIDUAL_KINDS)
    family = source.family

    def build_columns(batch: GLMPredictionBatch) -> dict[str, pl.Series]:
        eta, y, trials = batch.eta, batch.rows.y, batch.rows.trials
        fitted = trials * family.compute_mean(eta)
        residual = y - fitted
        if residual_kind == "pearson":
            std_deviation = np.sqrt(trials * family.compute_variance(eta))
            with np.errstate(divide="ignore", invalid="ignore"):  # the variance of a mean of 0
                residual = np.where(residual == 0, 0, residual / std_deviation)
        elif residual_kind == "deviance":
            deviance = family.compute_deviance(eta, y, trials)
            residual = np.sign(residual) * np.sqrt(deviance.clip(0))
        return {"fitted": to_float_series(fitted), "residual": to_float_series(residual)}

    roles = ["response", "trials", "offset"]
    return _append_columns(source, roles, ["fitted", "residual"], build_columns)


def compute_conditional_residuals(source: GLMPredictionInput, residual_kind: str) -> pl.LazyFrame:
    """Return the residuals of the fitted rows, whose means add up to each stratum's total."""
    columns, schema = source.columns, get_schema(source.data)
    assert columns.strata is not None
    values = columns.build_role_expressions(
        schema, roles=["strata", "response", "weights", "offset"]
    )
    fitted = _append_columns(
        source, ["offset"], [_LEVEL], lambda batch: {_LEVEL: pl.Series(np.exp(batch.eta))}
    )
    weight = values.get("weights", pl.lit(1.0)).cast(pl.Float64)
    observed, expected = (
        (weight * column).sum().over(values["strata"])
        for column in (values["response"].cast(pl.Float64), pl.col(_LEVEL))
    )
    # A stratum with a total of 0 has a level of -inf, which is not a valid offset.
    offset = (observed / expected).fill_nan(0).log() + values.get("offset", 0.0)
    data = fitted.with_columns(offset.clip(-MAX_OFFSET, MAX_OFFSET).alias(_LEVEL)).collect()
    columns = replace(columns, offset=Variable.from_source(_LEVEL))
    table: pl.DataFrame = compute_residuals(
        replace(source, columns=columns, data=data), residual_kind
    )
    return table.drop(_LEVEL).lazy()


def _append_columns(
    source: GLMPredictionInput,
    roles: Sequence[str],
    result_columns: Sequence[str],
    build_columns: Callable[[GLMPredictionBatch], dict[str, pl.Series]],
) -> Any:
    names = get_schema(source.data).names()
    keys = {f"key{index}": select_column(name) for index, name in enumerate(names)}

    def iter_tables() -> Iterator[pl.DataFrame]:
        for batch in source.iter_batches(roles, keys):
            yield pl.DataFrame(batch.keys.to_dict() | build_columns(batch))

    return source.build_result(names, dict.fromkeys(result_columns, pl.Float64()), iter_tables)
