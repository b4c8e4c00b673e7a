"""Estimate a forecast's state from a history, or update one from a newer history."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._models.base_rate import BaseRate
from polars_cyclic._models.frailty.estimate import FrailtyEstimate
from polars_cyclic._prediction.exposure import ExposureGrid
from polars_cyclic._prediction.grid import MAX_HISTORY_BINS, TimeGrid
from polars_cyclic._prediction.history_tables import GridBlockSpec, build_grid_block
from polars_cyclic._prediction.level import estimate_level
from polars_cyclic._prediction.noise import estimate_noise
from polars_cyclic._prediction.series import TotalSeries
from polars_cyclic._prediction.state import ForecastState, SubjectState
from polars_cyclic._prediction.subject_effects import SubjectPosterior, SubjectPrior
from polars_cyclic._prediction.subject_estimation import (
    Panel,
    SubjectEstimator,
    normalize_posterior,
)
from polars_cyclic._prediction.totals import estimate_static_variance, tabulate_totals
from polars_cyclic._time.resolved_cycle import ResolvedCycle


def estimate_state(
    dataset: Dataset,
    event_type_index: int,
    base_rate: BaseRate,
    cycle: ResolvedCycle | None,
    frailty: FrailtyEstimate | None = None,
) -> ForecastState:
    summary = dataset.summary
    grid = TimeGrid.from_span(dataset.read_plan.axis, cycle, summary.first_tick, summary.last_tick)
    fitted = None if frailty is None else frailty.tabulate_subjects(event_type_index)
    history = _read_history(dataset, event_type_index, base_rate, grid, None, fitted)
    series, panel, totals = history.series, history.panel, history.estimator.totals
    concentration = history.concentration
    if series.is_interval_censored:
        prior = SubjectPrior(frailty_variance=estimate_static_variance(totals))
    elif totals.height > 1:
        prior = history.estimator.estimate_prior(panel, concentration)
    else:
        prior = SubjectPrior(dispersion=series.estimate_dispersion())
    if frailty is not None:
        variance = frailty.get_variance(event_type_index)
        prior = replace(prior, frailty_variance=variance, walk_variance=0.0, drift_variance=0.0)
    usual_noise, variance_ratios = estimate_noise(series, panel, prior, concentration, usual=True)
    subjects = history.estimate_subjects(prior, variance_ratios)
    if fitted is not None:  # The model's own expected counts give the exact posterior.
        rows = fitted[find_ids(fitted["id"], subjects.ids)]
        observed, expected = rows["observed"].to_numpy(), rows["expected"].to_numpy()
        posterior = SubjectPosterior.from_totals(prior.frailty_variance, observed, expected)
        subjects = replace(subjects, observed=observed, expected=expected, posterior=posterior)
    return ForecastState(
        **history.build_common_fields(prior),
        gradient_centre=divide_or_zero(history.gradient_sum, series.observed.sum()),
        noise=estimate_noise(series, panel, prior, concentration, usual=False)[0],
        usual_noise=usual_noise,
        prior=prior,
        subjects=subjects,
    )


def update_state(
    dataset: Dataset, event_type_index: int, base_rate: BaseRate, state: ForecastState
) -> ForecastState:
    """Add the part of `dataset` that is later than `state`, and any subjects that it lacks."""
    history = _read_history(dataset, event_type_index, base_rate, state.grid, state)
    _, variance_ratios = estimate_noise(
        history.series, history.panel, state.prior, history.concentration, usual=True
    )
    subjects = history.estimate_subjects(state.prior, variance_ratios)
    if (known := state.subjects) is not None:
        subjects = replace(
            known,
            ids=subjects.ids,
            observed=subjects.observed,
            expected=subjects.expected,
            posterior=subjects.posterior,
        )
    return replace(state, **history.build_common_fields(state.prior), subjects=subjects)


@dataclass(frozen=True, kw_only=True, eq=False)
class _History:
    series: TotalSeries
    estimator: SubjectEstimator
    panel: Panel | None
    last_tick: Any
    gradient_sum: Array
    previous: ForecastState | None

    @property
    def concentration(self) -> float:
        """The sum of the subjects' squared shares of the events."""
        counts = self.estimator.totals["observed"].to_numpy()
        return float((divide_or_zero(counts, counts.sum()) ** 2).sum())

    def build_common_fields(self, prior: SubjectPrior) -> dict[str, Any]:
        """Return the fields of `ForecastState` that describe the total of all subjects."""
        series, level_counts = self.series, self.series.build_level_counts(prior.dispersion)
        return {
            "grid": series.exposure_grid.grid,
            "first_bin": series.exposure_grid.first_bin,
            "last_tick": self.last_tick,
            "end_position": series.end_position,
            "observed": series.observed,
            "exposure": series.exposure,
            "shape": series.shape.components,
            "level_counts": level_counts,
            "level": estimate_level(level_counts),
        }

    def estimate_subjects(self, prior: SubjectPrior, variance_ratios: Array | None) -> SubjectState:
        estimator, panel, previous = self.estimator, self.panel, self.previous
        totals, known = estimator.totals, None if previous is None else previous.subjects
        posterior = estimator.filter_history(
            prior, panel, known, 0 if previous is None else previous.end_position
        )
        is_unchanged = (
            previous is not None and known is not None and self.last_tick == previous.last_tick
        )
        if not (prior.is_static or is_unchanged):
            posterior = normalize_posterior(
                posterior, totals["multiplier"].to_numpy(), estimator.compute_recent_exposure()
            )
        return SubjectState(
            ids=totals["id"],
            observed=(totals["observed"] + totals["past_observed"]).to_numpy(),
            expected=(totals["expected"] + totals["past_expected"]).to_numpy(),
            posterior=posterior,
            panel_ids=totals["id"].clear() if panel is None else panel.ids,
            panel_shape=() if panel is None else panel.shape.components,
            panel_variance_ratios=estimator.estimate_variance_ratios(prior, panel, variance_ratios),
        )


def _read_history(
    dataset: Dataset,
    event_type_index: int,
    base_rate: BaseRate,
    grid: TimeGrid,
    previous: ForecastState | None,
    fitted: pl.DataFrame | None = None,
) -> _History:
    read_plan, known = dataset.read_plan, None if previous is None else previous.subjects
    first_tick, last_tick = dataset.summary.first_tick, dataset.summary.last_tick
    last_tick = last_tick if previous is None else max(last_tick, previous.last_tick)
    first, last = grid.to_positions(np.array([first_tick, last_tick]))
    first_bin = max(math.floor(first), math.ceil(last) - MAX_HISTORY_BINS)
    first_bin = first_bin if previous is None else previous.first_bin
    bin_count = max(math.ceil(last) - first_bin, 1)
    _limits.FORECAST_BINS.check_count(bin_count, "check the history's stop, or fit again")
    exposure_grid = ExposureGrid(
        base_rate=base_rate, grid=grid, first_bin=first_bin, bin_count=bin_count
    )
    spec = GridBlockSpec(
        exposure_grid=exposure_grid,
        event_type_index=event_type_index,
        is_left_closed=read_plan.shifts.event == 1,
        is_interval_censored=read_plan.event_schema.input_format == "counts",
        known_until=None if previous is None else previous.last_tick,
        known_ids=None if known is None else known.ids,
    )
    blocks = dataset.blocks.transform(build_grid_block, spec, keep=True)
    totals = tabulate_totals(blocks, exposure_grid, previous, fitted)
    series = TotalSeries(
        exposure_grid=exposure_grid,
        end_position=last - first_bin,
        observed=totals.observed,
        exposure=totals.exposure,
        is_interval_censored=spec.is_interval_censored,
    )
    estimator = SubjectEstimator(
        blocks=blocks,
        exposure_grid=exposure_grid,
        rates=series.compute_rates(),
        totals=totals.subjects,
        block_edges=series.block_edges,
    )
    panel = None
    if known is None and totals.subjects.height > 1 and not spec.is_interval_censored:
        panel = estimator.fit_panel(
            series.shape.components, totals.subjects["multiplier"].to_numpy()
        )
    return _History(
        series=series,
        estimator=estimator,
        panel=panel,
        last_tick=last_tick,
        gradient_sum=totals.gradient_sum,
        previous=previous,
    )
