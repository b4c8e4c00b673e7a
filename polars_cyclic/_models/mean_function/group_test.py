"""The pseudo-score test of equal mean functions (Cook, Lawless and Nadeau 1996)."""

from collections.abc import Sequence
from copy import replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._data.event_types import remove_type_column
from polars_cyclic._data.history_spec import EventHistorySpec, TimeBound
from polars_cyclic._data.type_column import insert_type_column
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._inference.tables import HypothesisTest, build_chi_squared_test, build_test_frame
from polars_cyclic._limits import TESTED_GROUPS
from polars_cyclic._models.mean_function.curve import MeanCurve, estimate_curves
from polars_cyclic._models.mean_function.samples import GroupedSamples, SampleBlock, open_samples

# In a smaller group, residuals from the group's own curve understate the variance.
MIN_SUBJECTS_FOR_SEPARATE_VARIANCE = 40


def run_group_test(
    history_spec: EventHistorySpec, by: str | Sequence[str], origin: TimeBound | None
) -> pl.DataFrame:
    names = remove_type_column(history_spec, by)
    if not names:
        raise ArgumentError("`by` must name a column of the exposure other than the event type")
    with open_samples(history_spec, names, origin, "test_groups") as samples:
        if samples.group_count < 2:
            raise DataError(f"by={names} has one value, so there are no groups to compare")
        TESTED_GROUPS.check_count(samples.group_count, "merge rare levels, or use fit_rate")
        return pl.concat(
            insert_type_column(
                build_test_frame(_test_event_type(samples, event_type_index)),
                samples.read_plan.types,
                event_type_index,
            )
            for event_type_index in range(samples.type_count)
        )


def _test_event_type(samples: GroupedSamples, event_type_index: int) -> HypothesisTest:
    """Test U_g = Σ_t Y_g (dμ_g - Σ_h Y_h dμ_h / Y), with the subjects' influence as variance."""
    curves = estimate_curves(samples, event_type_index, common_times=True)
    at_risk = np.array([curve.at_risk for curve in curves])
    shares = divide_or_zero(at_risk, at_risk.sum(axis=0))
    weighted_increments = at_risk * [curve.increments for curve in curves]
    score = weighted_increments.sum(axis=1) - shares @ weighted_increments.sum(axis=0)
    group_sizes = [curve.subject_count for curve in curves if curve.subject_count]
    is_pooled = min(group_sizes, default=0) < MIN_SUBJECTS_FOR_SEPARATE_VARIANCE
    if is_pooled:
        pooled = replace(
            curves[0],
            at_risk=at_risk.sum(axis=0),
            events=np.sum([curve.events for curve in curves], axis=0),
            deaths=np.sum([curve.deaths for curve in curves], axis=0),
        )
        curves = [pooled] * len(curves)
    covariance = samples.blocks.sum(_sum_score_products, event_type_index, curves, at_risk)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_informative = eigenvalues > 1e-10 * max(eigenvalues.max(), 1e-6)
    method, df = "pooled_pseudo_score" if is_pooled else "pseudo_score", int(is_informative.sum())
    if not df:
        return HypothesisTest.without_result(method)
    statistic = ((score @ eigenvectors)[is_informative] ** 2 / eigenvalues[is_informative]).sum()
    return build_chi_squared_test(method, statistic, df)._replace(variance="robust")


def _sum_score_products(
    block: SampleBlock, event_type_index: int, curves: Sequence[MeanCurve], at_risk: Array
) -> Array:
    """Return Σ_i U_i U_i', with residuals from `curves`. A subject may change its group."""
    samples = block[event_type_index]
    subject_count = max(int(sample.subject.max(initial=-1)) for sample in samples) + 1
    scores = np.zeros((len(samples), subject_count))
    shares = divide_or_zero(at_risk, at_risk.sum(axis=0))
    for group, (sample, curve) in enumerate(zip(samples, curves, strict=True)):
        contrasts = (np.arange(len(samples)) == group)[:, None] - shares
        event_weights = contrasts * curve.survival
        # A terminal event lowers every later increment of the group's mean.
        score_steps = contrasts * at_risk[group] * curve.increments
        later_scores = score_steps.sum(axis=1, keepdims=True) - score_steps.cumsum(axis=1)
        death_weights = -divide_or_zero(later_scores, at_risk[group])
        compensator = (event_weights * curve.event_rate + death_weights * curve.death_rate).cumsum(
            1
        )
        compensator = np.pad(compensator, ((0, 0), (1, 0)))
        first, end = sample.locate_spells(curve.times)
        spell_scores = compensator[:, first] - compensator[:, end]
        spell_scores[:, sample.is_terminal] += death_weights[:, end[sample.is_terminal] - 1]
        event_scores = event_weights[:, curve.times.searchsorted(sample.event_time)]
        scores += sum_by_index(sample.subject, spell_scores, subject_count)
        scores += sum_by_index(
            sample.event_subject, event_scores * sample.event_count, subject_count
        )
    return np.asarray(scores @ scores.T)
