"""A coefficient in bins of time or of the cycle, from scaled Schoenfeld residuals."""

import numpy as np
import polars as pl

from polars_cyclic._design.basis import require_count
from polars_cyclic._errors import ArgumentError, FitError, require_choice
from polars_cyclic._inference.tables import compute_critical_value
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._models.rate.fitted_model import FittedRateModel


def tabulate_effects(
    fit: FittedModel, model: FittedRateModel, *, over: str, bins: int, level: float
) -> pl.DataFrame:
    """Return a row per coefficient and bin. `model` has the data, and `fit` the labels.

    With D events, d of them in the bin, the bin's coefficient is β + (D / d) I⁻¹ Σ r over its
    Schoenfeld residuals r (Grambsch and Therneau). Its variance is D / d times the model-based
    one, plus the excess of the fit's variance over that, which all bins share.
    """
    require_choice("over", over, ("time", "cycle"))
    bins, estimates, cycle = require_count("bins", bins, 2), fit.estimates, model.get_cycle(0)
    if over == "cycle" and (cycle is None or len(set(model.model.spec.cycles)) > 1):
        raise ArgumentError(
            'over="cycle" needs baselines that have one cycle for all event types',
            'use over="time"',
        )
    is_drawn = np.isin(estimates.terms, [term.name for term in fit.design.terms if not term.basis])
    if not (indices := np.flatnonzero(is_drawn & estimates.estimable).tolist()):
        raise FitError("the fit has no covariates to draw", "plot.rate() draws the season")
    rows = model.tabulate_schoenfeld("plot.effects", as_dfbeta=True)
    rows, weight = rows.filter(pl.col("index").is_in(indices)), pl.col("weight")
    if over == "cycle":
        assert cycle is not None
        rows = rows.with_columns(phase=cycle.compute_phase(pl.col("tick")))
        bin_index, position = (
            (pl.col("phase") * bins).floor().clip(0, bins - 1),
            pl.col("phase").mean(),
        )
    else:
        bin_index = ((pl.col("tick").rank("min") - 1).cast(pl.Int64) * bins // pl.len()).over(
            "index"
        )
        position = pl.col("tick").quantile(0.5, "lower").cast(rows.schema["tick"]).alias("time")
    table = (
        rows.with_columns(bin=bin_index, total=weight.sum().over("index"))
        .group_by("index", "bin")
        .agg(position, pl.col("residual").sum(), factor=pl.col("total").first() / weight.sum())
        .sort("index", "bin")
    )
    index, factor = table["index"].to_numpy(), table["factor"].to_numpy()
    model_variance = estimates.model_covariance.diagonal()[index]
    excess = (estimates.covariance.diagonal()[index] - model_variance).clip(0)
    critical_value = compute_critical_value(level, estimates.compute_coefficient_df()[index])
    half_width = critical_value * np.sqrt(model_variance * factor + excess)
    effect = estimates.values[index] + factor * table["residual"].to_numpy()
    columns = {name: values[index] for name, values in fit.build_coefficient_labels().items()}
    if over == "cycle":
        columns["phase"] = table["phase"]
    else:
        columns["time"] = model.axis.to_times(table["time"].to_numpy())
    bounds = {"estimate": effect, "low": effect - half_width, "high": effect + half_width}
    return pl.DataFrame(columns | bounds | {"overall": estimates.values[index]})
