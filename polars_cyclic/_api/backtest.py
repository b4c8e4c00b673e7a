"""The models that `backtest` compares: the requested one, and the same without a season."""

from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._design.covariates import Covariates, list_covariates
from polars_cyclic._frames import IntoColumn
from polars_cyclic._models.glm.estimate import build_glm_columns
from polars_cyclic._prediction.backtest.data import BacktestModel
from polars_cyclic._prediction.backtest.driver import BacktestOptions, run_backtest
from polars_cyclic._prediction.backtest.event_data import open_event_backtest_data
from polars_cyclic._prediction.backtest.glm_data import read_glm_backtest_data

_NO_SEASON_OPTIONS = ("shared", "cluster", "weights", "offset")


def backtest_history(
    spec: EventHistorySpec,
    covariates: Covariates,
    options: BacktestOptions,
    *,
    fit: Callable[..., Any],
    fit_intensity: Callable[..., Any],
    fit_options: Mapping[str, Any],
    predict_options: Mapping[str, Any],
) -> pl.DataFrame:
    """`fit` and `fit_intensity` are the public methods, as functions of a history's spec."""
    fit_options = {**fit_options, "shared": list_covariates(fit_options.get("shared", ()))}
    model = BacktestModel(
        fit=fit,
        covariates=list_covariates(covariates),
        fit_options=fit_options,
        predict_options=predict_options,
    )
    common_options = {name: fit_options[name] for name in _NO_SEASON_OPTIONS if name in fit_options}
    no_season = BacktestModel(
        fit=fit_intensity,
        covariates=model.covariates,
        fit_options=common_options | {"baseline": "constant"},
        predict_options={"method": "model"},
    )
    time = spec.event_schema.time
    seasons = [t.name for t in model.design.terms if t.basis and t.basis.column == time]
    no_season = no_season.drop_terms(seasons)
    with open_event_backtest_data(spec) as data:
        return run_backtest(data, {"model": model, "no_season": no_season}, options)


def backtest_glm(
    frame: pl.DataFrame | pl.LazyFrame,
    response: IntoColumn,
    covariates: Covariates,
    options: BacktestOptions,
    *,
    time: str | None,
    fit: Callable[..., Any],
    fit_options: Mapping[str, Any],
) -> pl.DataFrame:
    """`fit` is the public `fit_glm` of `response`, as a function of a frame."""
    model = BacktestModel(
        fit=fit, covariates=list_covariates(covariates), fit_options=fit_options, predict_options={}
    )
    roles = ("family", "trials", "weights", "offset")
    columns = build_glm_columns(
        response,
        model.covariates,
        **{role: fit_options[role] for role in roles if role in fit_options},
    )
    no_season = model.drop_terms([t.name for t in model.design.terms if t.basis and t.basis.cycle])
    data = read_glm_backtest_data(frame, columns, time)
    return run_backtest(data, {"model": model, "no_season": no_season}, options)
