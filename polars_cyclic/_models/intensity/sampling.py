"""Exact sampling from a fitted model: the baseline by inversion, the time terms by thinning."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.observed_phases import require_observed_intervals
from polars_cyclic._models.intensity.parametric_baseline import AgeIntervals
from polars_cyclic._models.intensity.spec import IntensitySpec

# On an accepted mesh, the log season exceeds its maximum over the nodes by less than this.
LOG_BOUND_MARGIN = 0.2


@dataclass(frozen=True, eq=False, kw_only=True)
class ThinningSampler:
    """A sampler for intervals that share their curves."""

    spec: IntensitySpec
    intervals: TimeIntervals
    age_intervals: AgeIntervals
    coefficients: Array
    """Those of the time-varying columns."""
    log_bound: float
    """An upper bound on the time terms' part of the log rate."""
    proposal_means: Array
    """The expected number of proposals in each interval."""

    @classmethod
    def from_intervals(
        cls,
        spec: IntensitySpec,
        mesh: Mesh | None,
        intervals: TimeIntervals,
        risk: Array,
        coefficients: Array,
    ) -> Self:
        age_intervals = spec.baseline.build_age_intervals(intervals.age, intervals.length)
        log_bound = 0.0
        if mesh is not None:
            log_season = mesh.compute_log_season(coefficients[None, spec.baseline.slope_count :])
            log_bound = log_season.max() + LOG_BOUND_MARGIN
        with np.errstate(over="ignore", invalid="ignore"):
            means = risk * age_intervals.compute_integral(coefficients[None])[0] * np.exp(log_bound)
        _limits.OUTPUT_ROWS.check_count(means.sum(), "simulate fewer rows, or a shorter time")
        return cls(
            spec=spec,
            intervals=intervals,
            age_intervals=age_intervals,
            coefficients=coefficients,
            log_bound=log_bound,
            proposal_means=means,
        )

    def draw_events(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return each event's interval, and the end of its tick."""
        rows = np.repeat(np.arange(len(self.proposal_means)), rng.poisson(self.proposal_means))
        intervals, time_terms = self.intervals.select_rows(rows), self.spec.time_terms
        age_intervals = self.age_intervals.select_rows(rows)
        age = age_intervals.invert_integral(self.coefficients, rng.random(len(rows)))
        if time_terms.axis.time_kind != "number":
            age = np.ceil(age).astype(np.int64)
        time = np.clip(intervals.origin + age, shift_ticks(intervals.start, 1), intervals.stop)
        if not time_terms.column_count:
            return rows, time
        coefficients = self.coefficients[self.spec.baseline.slope_count :]
        log_season = time_terms.compute_log_factor(coefficients, time, intervals.time_key)
        is_accepted = rng.random(len(rows)) < np.exp(log_season - self.log_bound)
        return rows[is_accepted], time[is_accepted]


def iter_simulated_events(
    model: IntensityModel,
    event_type_index: int,
    intervals: TimeIntervals,
    z: Array,
    offset: Array,
    rng: np.random.Generator,
) -> Iterator[tuple[Array, Array]]:
    """Yield batches of each event's row and the end of its tick. The first batch is empty."""
    with np.errstate(over="ignore"):
        risk = model.compute_risk(event_type_index, z) * np.exp(offset)
    spec, rows = model.spec, np.flatnonzero((risk > 0) & (intervals.length > 0))
    require_observed_intervals(spec, event_type_index, intervals, z, rows)
    yield np.zeros(0, np.intp), intervals.start[:0]
    mesh = spec.build_mesh(intervals.start.min(), intervals.stop.max()) if len(rows) else None
    groups = spec.compute_curve_groups(z)
    for batch_rows, coefficients in model.iter_curve_batches(event_type_index, groups, rows, None):
        sampler = ThinningSampler.from_intervals(
            spec, mesh, intervals.select_rows(batch_rows), risk[batch_rows], coefficients
        )
        event_rows, time = sampler.draw_events(rng)
        yield batch_rows[event_rows], time
