"""A fit's forecast states, and the forecast of each event type under either `method`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.source import Dataset, open_history
from polars_cyclic._data.time_covariate_table import select_time_covariate_terms
from polars_cyclic._errors import ArgumentError, DataError, FitError
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._prediction.estimation import estimate_state, update_state
from polars_cyclic._prediction.forecast_sums import StateForecast
from polars_cyclic._prediction.level import estimate_level
from polars_cyclic._prediction.model_sums import ModelForecast, require_drift
from polars_cyclic._prediction.state import ForecastState
from polars_cyclic._prediction.survival_sums import SurvivalForecast
from polars_cyclic._prediction.terminal_hazard import TerminalHazard, tabulate_exits
from polars_cyclic._prediction.window_sums import TypeForecast

type Method = Literal["forecast", "model"]
type States = tuple[ForecastState | None, ...]
"""By event type. None stands for a type without events, or for a version 1 file."""


def get_states(model: FittedEventModel, history: EventHistorySpec | None = None) -> States:
    """Return the fit's states, brought up to date with `history` if it is given."""
    if not model.has_forecast_states:
        raise ArgumentError(
            "this call does not support `repair`, under which the rate depends on past failures",
            "use predict() on a single fit without total=, and residuals()",
        )
    if model.is_marginal and history is None:  # A state describes the rate among survivors.
        return (None,) * len(model.event_types or (None,))
    model.reject_marginal("history=")
    cache = model.forecast_cache
    if cache.states is None and model.source is not None:
        with model.open_dataset("predict") as dataset:
            cache.states = estimate_states(model, dataset)
    states: States = cache.states or (None,) * len(model.event_types or (None,))
    if history is None:
        return states
    with open_new_history(model, history, "history") as dataset:
        return estimate_states(model, dataset, states)


def estimate_states(
    model: FittedEventModel, dataset: Dataset, previous: States | None = None
) -> States:
    states: list[ForecastState | None] = []
    if (covariates := dataset.read_plan.model_columns.time_covariates) is not None:
        covariates = covariates.encode_terms(select_time_covariate_terms(model.design))
    for index, event_count in enumerate(dataset.summary.event_counts):
        state = None if previous is None else previous[index]
        if event_count or (state is not None and dataset.blocks.sum(_count_spells, index)):
            base_rate = model.build_base_rate(index, covariates)
            if state is None:
                state = estimate_state(
                    dataset, index, base_rate, model.get_cycle(index), model.frailty
                )
            else:
                state = update_state(dataset, index, base_rate, state)
            state = _add_terminal_events(
                state, dataset, index, None if previous is None else previous[index]
            )
        states.append(state)
    return tuple(states)


def _count_spells(block: EventBlock, event_type_index: int) -> int:
    return len(block.event_types[event_type_index].start)


def _add_terminal_events(
    state: ForecastState, dataset: Dataset, index: int, previous: ForecastState | None
) -> ForecastState:
    """Like the coefficients, the hazard is not refitted to a newer history."""
    hazard, exits = (None, None) if previous is None else (previous.terminal_hazard, previous.exits)
    if hazard is None and dataset.source.reader.history_spec.terminal is not None:
        hazard = TerminalHazard.from_dataset(dataset, index)
    if hazard is None:
        return state
    return replace(state, terminal_hazard=hazard, exits=tabulate_exits(dataset, index, exits))


@contextmanager
def open_new_history(
    model: FittedEventModel,
    history: EventHistorySpec,
    label: str,
    passthrough: Sequence[str] | None = None,
) -> Iterator[Dataset]:
    """Read another history with the fit's terms, levels, event types and time axis."""
    model.reject_marginal("reading another history")
    fitted, schema = model.event_schema, history.event_schema
    if (fitted.id is None) != (schema.id is None):
        raise DataError(
            f"the fit has id={fitted.id!r}, and the history has id={schema.id!r}",
            "describe the new log with the same arguments as the fitted one",
        )
    if history.time_covariates is not None:
        model = model.bind_time_covariates(history.time_covariates.frame)
    prediction_schema = model.build_prediction_schema()
    columns = replace(
        prediction_schema.model_columns,
        weights=None if model.source is None else model.source.model_columns.weights,
        origin=model.get_age_origin(),
        time_covariates=prediction_schema.time_covariates,
        passthrough_columns=None if passthrough is None else tuple(passthrough),
        fitted_axis=model.axis,
        fitted_types=model.event_types,
    )
    history = replace(history, has_dates=model.axis.time_kind == "date")
    with open_history(history, columns, label) as dataset:
        yield dataset


def build_forecasts(
    model: FittedEventModel,
    states: Sequence[ForecastState | None],
    *,
    drift: bool = False,
    usual: bool = False,
    assume_survival: bool = True,
) -> list[TypeForecast]:
    """With `usual`, the variances leave out past outbreaks and outages."""
    forecasts: list[TypeForecast] = []
    for index, state in enumerate(states):
        if state is None:
            predictor = model.build_forecaster(index)
            trend = require_drift(predictor) if drift else None
            forecasts.append(ModelForecast(predictor=predictor, drift=trend))
            continue
        if drift and state.end_position < 2.1 * state.grid.cycle_bins:
            raise FitError("drift=True needs three or more past cycles", "leave it out")
        has_time_terms = len(model.get_row_design().terms) < len(model.design.terms)
        validate = partial(model.require_observed_windows, index)
        forecast = StateForecast(
            base_rate=model.build_base_rate(index, model.time_covariates),
            state=state,
            level=estimate_level(state.level_counts, force_trend=True) if drift else state.level,
            noise=state.usual_noise if usual else state.noise,
            require_observed=validate if has_time_terms or not state.covers_cycle else None,
        )
        if assume_survival or state.terminal_hazard is None:
            forecasts.append(forecast)
        else:
            forecasts.append(SurvivalForecast(survivors=forecast, hazard=state.terminal_hazard))
    return forecasts
