"""`fit.plot` for a rate fit with strata: each baseline is a panel."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import polars as pl

from polars_cyclic._api.plots.fit_plots import FitPlots
from polars_cyclic._errors import ArgumentError
from polars_cyclic._models.rate.stratified_model import FittedStratifiedModel
from polars_cyclic._plot.canvas import Chart, filter_event_types

_BASELINE = "polars_cyclic baseline"


def _draw_by_stratum(method: Callable[..., Chart]) -> Callable[..., Chart]:
    @wraps(method)
    def draw_chart(self: StratifiedPlots, *args: Any, **options: Any) -> Chart:
        model = self._model.get_baseline_model(f"plot.{method.__name__}")
        if (types := options.get("types")) is not None:
            # The inner model's event types are the baselines.
            baselines = pl.DataFrame({"type": model.event_types})
            labels = self._model.label_strata(baselines).with_columns(
                baselines["type"].alias(_BASELINE)
            )
            options["types"] = filter_event_types(labels, types)[_BASELINE].to_list()
        return method(FitPlots(model, None), *args, **options)

    return draw_chart


def _refuse_chart(method: Callable[..., Chart]) -> Callable[..., Chart]:
    @wraps(method)
    def raise_error(self: StratifiedPlots, *args: Any, **options: Any) -> Chart:
        raise ArgumentError(
            f"plot.{method.__name__}() is not available with `strata` or `time_scale`",
            "fit with by= in place of strata=",
        )

    return raise_error


class StratifiedPlots(FitPlots):
    _model: FittedStratifiedModel

    rate = _draw_by_stratum(FitPlots.rate)
    clock = _draw_by_stratum(FitPlots.clock)
    baseline = _draw_by_stratum(FitPlots.baseline)
    cycles = _draw_by_stratum(FitPlots.cycles)
    residuals = _draw_by_stratum(FitPlots.residuals)
    calibration = _draw_by_stratum(FitPlots.calibration)
    forecast = _refuse_chart(FitPlots.forecast)
    anomalies = _refuse_chart(FitPlots.anomalies)
