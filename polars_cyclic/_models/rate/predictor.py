"""Equation (9): one type's expected events over any window, past or future."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._errors import DataError, format_count
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._models.predictor import ExpectedCounts, Windows
from polars_cyclic._models.rate.base_rate import CovariateEffects
from polars_cyclic._models.rate.baseline import BaselineWeights, RateBaseline
from polars_cyclic._models.rate.baseline_correction import BaselineUncertainty
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.spell_parts import SpellParts, TimeCells
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.folding import FoldTable, build_fold_table
from polars_cyclic._time.resolved_cycle import ResolvedCycle

type BaselineTerms = list[tuple[Array, Array]]
"""Pairs of gaps and integer weights. Each window's increment is Σ weight × baseline(gap)."""


@dataclass(kw_only=True)
class RateForecaster:
    model: RateModel
    effects: CovariateEffects
    event_type_index: int
    axis: TimeAxis
    baseline: RateBaseline
    overdispersion: CycleOverdispersion
    resolved_cycle: ResolvedCycle | None
    compute_variance: Callable[[sparse.csr_array], Array]
    max_df: float
    uncertainty: BaselineUncertainty | None
    origin: Any = None

    def compute_df(self, gradient: sparse.csr_array, mean: Array, variance: Array) -> Array:
        if self.uncertainty is None:
            return np.asarray(self.overdispersion.compute_df(gradient, mean, self.max_df))
        return self.uncertainty.compute_df(gradient, self.baseline.mean, variance)

    def compute_risk(self, rows: PredictionRows) -> Array:
        return self.effects.compute_relative_risk(rows.z)

    def build_context(self, rows: PredictionRows) -> Array:
        if self.effects.time_terms is None:
            return np.zeros((0, len(rows.start)))
        return self.effects.build_profile_keys(rows)[None]

    def predict_mean(self, windows: Windows) -> ExpectedCounts:
        folding, start, stop = self._compute_positions(windows)
        z = self.model.spec.row_subset.scale_free_columns(self.event_type_index, windows.z)
        if self.effects.time_terms is None or not len(start):
            terms = _build_terms(folding, start, stop)
            self.require_observed(terms)
            return self.integrate_baseline(
                terms, windows.risk, np.pad(z, ((0, len(self.effects.time_beta)), (0, 0)))
            )
        cells, parts = self._split_windows(windows, folding, start, stop)
        multipliers, terms = (
            self.effects.compute_multipliers(cells),
            _build_terms(folding, parts.start, parts.stop),
        )
        by_part = self.integrate_baseline(terms, multipliers[parts.cell], cells.z[:, parts.cell])
        mean = windows.risk * parts.sum_by_spell(by_part.mean)
        per_event = np.zeros(len(mean))
        if not mean.all():
            weighted_length = parts.sum_by_spell(
                multipliers[parts.cell] * (parts.stop - parts.start)
            )
            risk = windows.risk * divide_or_zero(weighted_length, stop - start)
            per_event = self._compute_mean_per_event(_build_terms(folding, start, stop), risk)
        window_ranges, range_parts = parts.factorise_spell_sums()
        window_ranges = sparse.diags_array(windows.risk) @ window_ranges
        return ExpectedCounts(
            mean=mean,
            gradient=sparse.hstack([sparse.csr_array((z * mean).T), window_ranges], "csr"),
            per_event=per_event,
            gradient_basis=sparse.block_diag(
                [sparse.eye_array(len(z)), range_parts @ by_part.gradient], "csr"
            ),
        )

    def require_observed_windows(self, windows: Windows) -> None:
        folding, start, stop = self._compute_positions(windows)
        if self.model.spec.unobserved_levels and len(start):
            self._split_windows(windows, folding, start, stop)
        else:
            self.require_observed(_build_terms(folding, start, stop))

    def _compute_positions(self, windows: Windows) -> tuple[FoldTable | None, Array, Array]:
        """Return a table that covers the windows, and their starts and stops as its positions."""
        pairs = zip((windows.start, windows.stop), windows.shifts, strict=True)
        if self.resolved_cycle is None or not len(windows.start):
            folding = None
            start, stop = (
                np.select([steps > 0, steps < 0], [shift_ticks(t, 1), shift_ticks(t, -1)], t)
                for t, steps in pairs
            )
        else:
            folding = build_fold_table(self.resolved_cycle, windows.start.min(), windows.stop.max())
            start, stop = (folding.to_positions(ticks) + steps for ticks, steps in pairs)
        return folding, start, np.maximum(stop, start)

    def _split_windows(
        self, windows: Windows, folding: FoldTable | None, start: Array, stop: Array
    ) -> tuple[TimeCells, SpellParts]:
        """Return the scaled cells, and the parts of windows that have only observed times."""
        spec, time_terms = self.model.spec, self.effects.time_terms
        assert time_terms is not None
        self.require_observed(_build_terms(folding, start, stop))
        cells = time_terms.build_cells(windows.start.min(), windows.stop.max())
        positions = cells.convert_to_positions(folding)
        parts = SpellParts.from_spells(positions, windows.context[0].astype(np.intp), start, stop)
        used_cells = parts.cell[parts.stop > parts.start]
        for level in spec.unobserved_levels:
            if (
                is_unobserved := spec.time_subset.mark_level_rows((level,), cells.z)[used_cells]
            ).any():
                first, _, total = level
                name = (
                    time_terms.design.column_names[first]
                    if total
                    else time_terms.design.column_terms[first].reference_name
                )
                time = self.axis.to_times(cells.start[used_cells[is_unobserved]]).min()
                raise DataError(
                    f"nobody was ever at risk in {name}, so its rate has no estimate; "
                    f"a window includes it from {time!s}",
                    "leave that level out of the windows",
                )
        return spec.scale_cells(self.event_type_index, cells), parts

    def integrate_baseline(self, terms: BaselineTerms, risk: Array, z: Array) -> ExpectedCounts:
        """Return `risk` times each increment of the baseline. `z` has the scaled free columns."""
        baseline, size = self.baseline, len(risk)
        parts = [baseline.compute_weights(gaps) for gaps, _ in terms]
        steps = BaselineWeights.concatenate(
            *(
                BaselineWeights(
                    np.broadcast_to(part.indices, (len(part.indices), size)), part.weight * weight
                )
                for part, (_, weight) in zip(parts, terms, strict=True)
            )
        )
        increment = steps.evaluate(baseline.mean)
        increment[increment <= 1e-13 * baseline.mean[-1]] = 0
        mean = risk * increment
        data = np.concatenate([z * mean, steps.weight * (risk * (increment > 0))])
        columns = np.concatenate(
            [np.broadcast_to(np.arange(len(z))[:, None], z.shape), steps.indices + len(z)]
        )
        rows = np.arange(size + 1) * len(data)
        gradient = sparse.csr_array(
            (data.T.ravel(), columns.T.ravel(), rows), (size, len(z) + len(baseline.mean))
        )
        per_event = np.zeros(size) if mean.all() else self._compute_mean_per_event(terms, risk)
        return ExpectedCounts(mean=mean, gradient=gradient, per_event=per_event)

    def _compute_mean_per_event(self, terms: BaselineTerms, risk: Array) -> Array:
        baseline = self.baseline
        length = sum(gaps * weight.astype(gaps.dtype) for gaps, weight in terms)
        exposure = np.asarray(
            sum(baseline.interpolate_exposure(gaps) * weight for gaps, weight in terms)
        )
        # A window of several cycles counts the same past exposure once for each of them.
        cycle_counts = np.maximum(divide_or_zero(exposure, baseline.exposure_profile[1, -1]), 1)
        return np.where(risk > 0, risk * divide_or_zero(length * cycle_counts, exposure), np.nan)

    def require_observed(self, terms: BaselineTerms) -> None:
        ranges = self.baseline.unobserved_ranges
        low = 0 if self.resolved_cycle else min(gaps.min(initial=2**62) for gaps, _ in terms)
        high = max(gaps.max(initial=-(2**62)) for gaps, _ in terms)
        for start, stop in ranges[(ranges[:, 1] > low) & (ranges[:, 0] < high)]:
            start, stop = max(start, low), min(stop, high)
            overlap = sum((gaps.clip(start, stop) - start) * weight for gaps, weight in terms)
            if count := np.count_nonzero(np.asarray(overlap) > 0):
                raise DataError(
                    f"nobody was ever at risk {self._describe_range(start, stop)}, so the baseline "
                    f"has no estimate there; it is needed for {format_count(int(count), 'window')}",
                    f"keep to the observed {'gaps' if self.resolved_cycle else 'times'}, or use "
                    "fit_intensity, whose baseline is parametric",
                )

    def _describe_range(self, start: Any, stop: Any) -> str:
        if self.resolved_cycle is None:
            return "from {} to {}".format(*self.axis.to_times(np.array([start, stop])))
        return "at gaps from {} to {}".format(
            *self.axis.to_gaps(np.array([start, stop]) / self.resolved_cycle.steps_per_tick)
        )


def _build_terms(folding: FoldTable | None, start: Array, stop: Array) -> BaselineTerms:
    """Return the terms of the windows (start, stop], which are positions of `folding`."""
    ones = np.ones(len(stop))
    if folding is None:
        return [(stop, ones), (start, -ones)]
    (first, start), (last, stop) = folding.locate_positions(start), folding.locate_positions(stop)
    terms = [(stop, ones), (start, -ones)]
    anchors = zip(folding.anchor_gaps[1:], folding.cumulative_cycle_counts.T[1:], strict=True)
    for anchor, cumulative_counts in anchors:
        if (counts := cumulative_counts.take(last) - cumulative_counts.take(first)).any():
            terms.append((np.array([anchor]), counts))
    return terms
