"""Selection, by likelihood, of how many days are counted from the end of each month."""

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array
from polars_cyclic._time.alignment import get_default_month_end_days
from polars_cyclic._time.months import split_days

MAX_MONTH_END_DAYS = 14
_MIN_MONTHS = 4
_SIGNIFICANCE_LEVEL = 0.005
# Log-likelihoods that differ by less are equivalent.
_MIN_GAIN = 4.0
_ITERATIONS = 4


def select_month_end_days(months: int, first_day: int, daily_counts: Array) -> int:
    """Return the `month_end_days` under which a day-of-month profile fits the counts best.

    `daily_counts` are the events on consecutive days from `first_day`, and `months` is the period.
    The default is kept unless another value gains in a paired t-test over whole months, so that
    neither overdispersion nor one holiday changes it.
    """
    default = get_default_month_end_days(months)
    month, day_index, month_length = split_days(first_day + np.arange(len(daily_counts)))
    starts = np.flatnonzero(day_index == 0)
    starts = starts[starts + month_length[starts] <= len(daily_counts)]
    starts = starts[np.bincount(month - month[0], daily_counts)[month[starts] - month[0]] > 0]
    if len(starts) < _MIN_MONTHS:
        return default

    log_likelihoods = _compute_log_likelihoods(daily_counts, starts, month_length[starts])
    gains = log_likelihoods - log_likelihoods[default]
    totals = gains.sum(axis=1)
    errors = gains.std(axis=1, ddof=1) * np.sqrt(len(starts))
    critical_value = special.stdtrit(len(starts) - 1, 1 - _SIGNIFICANCE_LEVEL)
    totals[totals < np.maximum(critical_value * errors, _MIN_GAIN)] = 0
    candidates = np.flatnonzero(totals > totals.max() - _MIN_GAIN)
    return int(candidates[np.abs(candidates - default).argmin()])


def _compute_log_likelihoods(daily_counts: Array, starts: Array, lengths: Array) -> Array:
    """Return candidates by months: the Poisson log-likelihood of month level x slot effect."""
    slots = np.arange(31)
    month_end_days = np.arange(MAX_MONTH_END_DAYS + 1)[:, None, None]
    is_from_end = slots >= 31 - month_end_days
    day_index = slots - is_from_end * (31 - lengths[:, None])
    exists = (is_from_end | (slots < lengths[:, None] - month_end_days)).astype(float)
    counts = daily_counts.take(starts[:, None] + day_index, mode="clip") * exists
    month_totals, slot_totals = counts.sum(axis=2, keepdims=True), counts.sum(axis=1, keepdims=True)
    levels = month_totals
    for _ in range(_ITERATIONS):  # iterative proportional fitting
        effects = slot_totals / np.maximum(levels.mT @ exists, 1e-300)
        levels = month_totals / (exists @ effects.mT)
    # The fitted counts sum to each month's total, so that term is equal for all candidates.
    return np.asarray((counts * np.log(np.maximum(levels * effects, 1e-300))).sum(axis=2))
