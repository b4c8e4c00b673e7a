"""Replacing state that reveals subjects by summaries, as it is saved."""

from dataclasses import replace
from typing import Any

from polars_cyclic._inference.degrees_of_freedom import SatterthwaiteInputs
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._inference.satterthwaite_moments import SatterthwaiteMoments
from polars_cyclic._lossy import round_logarithm
from polars_cyclic._models.fitted_groups import FittedGroups
from polars_cyclic._models.rate.cache import RateFitCache
from polars_cyclic._models.rate.fitted_model import FittedRateModel

_LOG_VARIANCE_STEP = 0.04


def redact_rate_model(state: FittedRateModel) -> FittedRateModel:
    """Compress the baseline's covariance, whose exact factor has a row for each cluster."""
    efron_cache = state.efron_cache and _redact_cache(state.select_reported_baseline())
    return replace(state, cache=_redact_cache(state), efron_cache=efron_cache)


def _redact_cache(state: FittedRateModel) -> RateFitCache:
    cache = state.cache
    assert cache.variances is not None
    influences = tuple(map(state.compress_influence, state.event_type_indices))
    # The exact increment of the variance at an event reveals the residual of its subject.
    variances = tuple(round_logarithm(values, _LOG_VARIANCE_STEP) for values in cache.variances)
    return replace(cache, influences=influences, variances=variances)


def redact_overdispersion(state: CycleOverdispersion) -> CycleOverdispersion:
    """Replace each cluster's covariates by their moments."""
    if not isinstance(state.satterthwaite_inputs, SatterthwaiteInputs):
        return state
    moments = SatterthwaiteMoments.from_inputs(state.satterthwaite_inputs, state.frailty)
    return replace(state, satterthwaite_inputs=moments)


def redact_groups(state: FittedGroups[Any]) -> FittedGroups[Any]:
    """Replace each failure's message, which may quote rows, by its summary."""
    pairs = zip(state.failures, state.failure_causes, strict=True)
    return replace(state, failures=tuple((key, summary) for (key, _), (_, summary) in pairs))
