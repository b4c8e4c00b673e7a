"""A log-linear trend in observed over expected counts."""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._inference.solver import Evaluation, maximise_batch


@dataclass(frozen=True, kw_only=True, eq=False)
class LogLinearTrend:
    """The log ratio is `estimate @ columns`, whose rows are 1 and (time - centre) / time_range."""

    centre: float
    time_range: float
    columns: Array
    estimate: Array
    information: Array
    fitted: Array


def fit_log_linear_trend(observed: Array, expected: Array, time: Array) -> LogLinearTrend | None:
    """Fit a Poisson regression on `time`. Return None if it has no finite estimate."""
    centre, time_range = float(np.average(time, weights=expected)), float(np.ptp(time))
    columns = np.array([np.ones(len(observed)), (time - centre) / time_range])

    def evaluate_poisson(trend: Array) -> Evaluation:
        mean = expected * np.exp(trend @ columns)
        value = (observed * (trend @ columns) - mean).sum(axis=1)
        return Evaluation(
            value=value,
            score=(observed - mean) @ columns.T,
            information=(columns * mean[:, None]) @ columns.T,
        )

    solution = maximise_batch(evaluate_poisson, np.zeros((1, 2)))
    if not solution.converged[0] or solution.singular[0]:
        return None
    estimate = solution.estimate[0]
    return LogLinearTrend(
        centre=centre,
        time_range=time_range,
        columns=columns,
        estimate=estimate,
        information=solution.evaluation.information[0],
        fitted=expected * np.exp(estimate @ columns),
    )
