"""A history's counts by bin and by subject, at multipliers that are constant over time."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.subject_ids import align_ids, find_ids
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.gamma_frailty import compute_posterior_mean
from polars_cyclic._prediction.exposure import ExposureGrid
from polars_cyclic._prediction.history_tables import (
    GridBlock,
    sum_exposure,
    sum_observed,
    tabulate_subjects,
)
from polars_cyclic._prediction.state import ForecastState
from polars_cyclic._prediction.subject_effects import estimate_frailty_variance
from polars_cyclic._prediction.subject_estimation import sample_subjects

_MAX_ITERATIONS, _EXPOSURE_TOLERANCE = 8, 2e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class HistoryTotals:
    observed: Array
    exposure: Array
    gradient_sum: Array
    subjects: pl.DataFrame
    """`id`, `observed` and `expected` in the new history, `past_*` before it, and `multiplier`."""


def tabulate_totals(
    blocks: Blocks[GridBlock],
    exposure_grid: ExposureGrid,
    previous: ForecastState | None,
    fitted: pl.DataFrame | None = None,
) -> HistoryTotals:
    """Alternate between the common rate and the subjects' multipliers until they agree.

    Otherwise a busy subject that enters or leaves would pass for a change of the level. A frailty
    model's `fitted` subjects fix the multipliers.
    """
    observed, gradient_sum, weight_sums = blocks.sum(sum_observed, exposure_grid.bin_count)
    # Kish's factor gives weighted counts the variance of Poisson ones, whatever the weights' unit.
    scale = float(divide_or_zero(*weight_sums))
    observed, gradient_sum = observed * scale, gradient_sum * scale
    past_exposure, since, variance = np.zeros(len(observed)), 0.0, None
    ids, multipliers, past = None, np.zeros(0), None
    if previous is not None:
        observed[: len(previous.observed)] += previous.observed
        past_exposure[: len(previous.exposure)] = previous.exposure
        since, variance = previous.end_position, previous.prior.total_variance
        if (known := previous.subjects) is not None:
            ids, multipliers = (
                known.ids,
                compute_posterior_mean(variance, known.observed, known.expected),
            )
            past = pl.DataFrame(
                {"id": ids, "past_observed": known.observed, "past_expected": known.expected}
            )
    if fitted is not None:
        ids, multipliers = fitted["id"], fitted["multiplier"].to_numpy()

    def compute_exposure(ids: pl.Series | None, multipliers: Array) -> Array:
        new_exposure = blocks.sum(sum_exposure, exposure_grid, since, ids, multipliers)
        return np.asarray(past_exposure + scale * new_exposure)

    exposure = compute_exposure(ids, multipliers)
    for _ in range(_MAX_ITERATIONS):
        subjects = pl.concat(
            blocks.map(tabulate_subjects, exposure_grid, divide_or_zero(observed, exposure))
        )
        subjects = _join_past(subjects, past)
        if fitted is not None:
            indices = find_ids(fitted["id"], subjects["id"])
            subjects = subjects.with_columns(multiplier=multipliers[indices])
            break
        theta = estimate_static_variance(subjects) if variance is None else variance
        counts, expected = (
            pl.col(name) + pl.col(f"past_{name}") for name in ("observed", "expected")
        )
        subjects = subjects.with_columns(multiplier=compute_posterior_mean(theta, counts, expected))
        if theta * subjects["expected"].to_numpy().max(initial=0) < _EXPOSURE_TOLERANCE:
            break
        ids, multipliers = subjects["id"], subjects["multiplier"].to_numpy()
        old, exposure = exposure, compute_exposure(ids, multipliers)
        if np.abs(exposure - old).sum() < _EXPOSURE_TOLERANCE * old.sum():
            break
    return HistoryTotals(
        observed=observed, exposure=exposure, gradient_sum=gradient_sum, subjects=subjects
    )


def _join_past(subjects: pl.DataFrame, past: pl.DataFrame | None) -> pl.DataFrame:
    if past is None:
        return subjects.sort("id").with_columns(past_observed=0.0, past_expected=0.0)
    new_ids, past_ids = align_ids(subjects["id"], past["id"])
    joined = subjects.with_columns(new_ids).join(
        past.with_columns(past_ids), "id", "full", coalesce=True
    )
    return joined.with_columns(pl.exclude("id").fill_null(0.0)).sort("id")


def estimate_static_variance(subjects: pl.DataFrame) -> float:
    sample = sample_subjects(subjects.height)
    return estimate_frailty_variance(
        *(subjects[name].to_numpy()[sample] for name in ("observed", "expected"))
    )
