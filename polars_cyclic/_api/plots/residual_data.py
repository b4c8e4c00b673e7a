"""Each model's residuals, in the columns that `_plot.binning` aggregates."""

from typing import Any, Literal

import polars as pl

from polars_cyclic._design.variable import Variable
from polars_cyclic._frames import FrameLike, get_schema
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._plot.canvas import filter_event_types

_FITTED, _RESIDUAL = "polars_cyclic fitted", "polars_cyclic residual"


def build_event_residuals(
    model: FittedRateModel | FittedIntensityModel, types: Any
) -> tuple[pl.LazyFrame, str]:
    """Return martingale residuals, and whether they are of "subjects" or of "cycles"."""
    # The residual of a fit's only subject is 0.
    if dict(model.statistics)["subjects"] == 1 and model.get_cycle(0) is not None:
        residual = pl.col("observed") - pl.col("expected")
        table, row_name = model.tabulate_cycles().with_columns(residual=residual), "cycles"
    else:
        table, row_name = model.compute_residuals(), "subjects"
    keys = [] if model.event_types is None else ["type"]
    rows = filter_event_types(table, types).lazy()
    return rows.select(*keys, "expected", "residual", weight=1.0), row_name


def build_row_residuals(
    model: FittedGLM,
    kind: Literal["deviance", "pearson", "response"],
    frame: FrameLike,
    **extra_columns: pl.Expr,
) -> pl.LazyFrame:
    """Return the residual of each row of `frame`, or of each fitted row if it is None.

    `expected`, and a response residual, are per trial. `extra_columns` read the rows' columns.
    """
    if frame is None:
        data = model.require_source("this chart").reader.frame
        residuals = model.scan_fitted_residuals(kind, "this chart")
    else:
        data = model.convert_prediction_rows(frame).lazy()
        residuals = model.compute_residuals(kind, data)
    schema = get_schema(data)
    # Select by index, because an input column named `fitted` or `residual` has been renamed.
    rows = residuals.select(
        pl.nth(index).alias(name) for index, name in enumerate([*schema, _FITTED, _RESIDUAL])
    )

    def read_or_one(variable: Variable | None) -> pl.Expr:
        return pl.lit(1.0) if variable is None else variable.build_numeric_expression(schema)

    trials = read_or_one(model.columns.trials)
    return rows.select(
        expected=pl.col(_FITTED) / trials,
        residual=pl.col(_RESIDUAL) / (trials if kind == "response" else 1),
        weight=trials * read_or_one(model.columns.weights),
        **extra_columns,
    ).filter(pl.col("weight") > 0)
