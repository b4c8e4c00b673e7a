"""Simulated failure histories under imperfect repair, for many subjects and parameter draws."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, iter_chunks
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.observed_phases import require_observed_intervals
from polars_cyclic._models.intensity.repair.virtual_age import RepairKind
from polars_cyclic._models.intensity.sampling import LOG_BOUND_MARGIN
from polars_cyclic._models.intensity.spec import select_local_coefficients

_CHUNK_VALUES = 500_000
# A drawn power-law shape is at least this.
_MIN_SHAPE = 0.02
# A path is tested for divergence only after this many steps.
_MIN_DIVERGED_STEPS = 100


@dataclass(frozen=True, eq=False, kw_only=True)
class PathStates:
    """Where each row's simulation starts: the last known time, and the repair before it."""

    time: Array
    repair_time: Array
    repair_age: Array
    elasticity: Array
    """The derivative of log `repair_age` in log q."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PathSimulator:
    """Each replicate has its own scaled parameters and repair factor."""

    model: IntensityModel
    kind: RepairKind
    estimates: Array
    factors: Array
    relative_factors: Array
    """`factors` over the fitted q, at which the states' virtual ages were computed."""
    max_diverged_count: int = 0
    """The number of replicates whose diverging paths may be truncated without an error."""

    def iter_events(
        self,
        windows: TimeIntervals,
        states: PathStates | None,
        z: Array,
        offset: Array,
        rng: np.random.Generator,
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the replicate, row and tick end of events in the windows.

        Without `states`, each row is simulated from new, at its origin.
        """
        spec = self.model.spec
        if states is None:
            zeros = np.zeros(len(offset))
            states = PathStates(
                time=windows.origin, repair_time=windows.origin, repair_age=zeros, elasticity=zeros
            )
        is_active = (windows.length > 0) & ~spec.has_zero_rate(0, z)
        if not len(rows := np.flatnonzero(is_active)):
            return
        require_observed_intervals(spec, 0, replace(windows, start=states.time), z, rows)
        mesh = spec.build_mesh(states.time[rows].min(), windows.stop[rows].max())
        for batch, indices in spec.iter_batches(0, spec.compute_curve_groups(z), rows, None):
            coefficients = select_local_coefficients(self.estimates, indices)
            constant, slope, seasonal = np.hsplit(
                coefficients, spec.constant_column_count + np.arange(2)
            )
            log_bound = self._compute_log_bounds(mesh, seasonal)
            for chunk in iter_chunks(
                len(batch), _CHUNK_VALUES // (len(constant) * (1 + seasonal.shape[1]))
            ):
                chunk_rows = batch[chunk]
                log_risk = (
                    constant @ spec.build_constant_columns(z[:, chunk_rows]) + offset[chunk_rows]
                )
                log_risk += log_bound[:, None]
                replicate, row = (
                    np.repeat(np.arange(len(constant)), len(chunk_rows)),
                    np.tile(chunk_rows, len(constant)),
                )
                yield from self._iter_path_events(
                    windows,
                    states,
                    replicate,
                    row,
                    log_risk.ravel(),
                    (slope[:, 0], seasonal, log_bound),
                    rng,
                )

    def _compute_log_bounds(self, mesh: Mesh | None, seasonal: Array) -> Array:
        if mesh is None:
            return np.zeros(len(seasonal))
        chunks = iter_chunks(len(seasonal), _CHUNK_VALUES // (mesh.panel_count * mesh.panel_order))
        maxima = [mesh.compute_log_season(seasonal[chunk]).max(axis=(1, 2)) for chunk in chunks]
        return np.concatenate(maxima) + LOG_BOUND_MARGIN

    def _iter_path_events(
        self,
        windows: TimeIntervals,
        states: PathStates,
        replicate: Array,
        row: Array,
        log_risk: Array,
        coefficients: tuple[Array, Array, Array],
        rng: np.random.Generator,
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Advance all paths by one proposal per step, and thin the proposals by the time terms."""
        (slope, seasonal, log_bound), time_terms = coefficients, self.model.spec.time_terms
        horizon = (windows.stop - states.time).astype(float)
        # A drawn q also changes the past repairs, which offsets its correlation with the level.
        age_ratio = self.relative_factors[replicate] ** states.elasticity[row]
        repair_age, elapsed = states.repair_age[row] * age_ratio, np.zeros(len(row))
        age, step_count = repair_age + (states.time - states.repair_time)[row], 0
        has_diverged = np.zeros(len(slope), bool)
        while len(row):
            draws = rng.exponential(size=len(row))
            gap = self._compute_gaps(age, slope[replicate], draws * np.exp(-log_risk))
            elapsed += gap
            remaining = horizon[row] - elapsed
            is_kept = remaining >= 0
            if (step_count := step_count + 1) > _MIN_DIVERGED_STEPS:
                # With a rising rate, the remaining time over the mean gap bounds the steps below.
                diverges = is_kept & (slope[replicate] > 0)
                diverges &= remaining * draws > _limits.REPAIR_STEPS.maximum * gap
                has_diverged[replicate[diverges]] = True
                is_kept &= ~diverges
                is_refused = int(has_diverged.sum()) > self.max_diverged_count
                _limits.REPAIR_STEPS.check_count(
                    step_count + is_refused * _limits.REPAIR_STEPS.maximum,
                    "shorten the horizon; with q above 1, the rate can diverge in finite time",
                )
            kept = np.flatnonzero(is_kept)
            replicate, row = replicate.take(kept), row.take(kept)
            log_risk, repair_age, elapsed, age = (
                array.take(kept) for array in (log_risk, repair_age, elapsed, age + gap)
            )
            start = states.time[row]
            ends = start + (
                elapsed if start.dtype.kind == "f" else np.ceil(elapsed).astype(np.int64)
            )
            ends, failed = ends.clip(shift_ticks(start, 1), windows.stop[row]), np.arange(len(row))
            if time_terms.column_count:
                columns = time_terms.build_event_columns(ends, windows.time_key[row])
                log_ratio = (
                    np.einsum("nk,kn->n", seasonal[replicate], columns) - log_bound[replicate]
                )
                failed = np.flatnonzero(rng.random(len(row)) < np.exp(log_ratio))
            base = repair_age[failed] if self.kind == "kijima1" else 0
            with np.errstate(over="ignore"):
                reduced = self.factors[replicate[failed]] * (age[failed] - base)
            age[failed] = repair_age[failed] = base + reduced
            failed = failed[ends[failed] > windows.start[row[failed]]]
            yield replicate[failed], row[failed], ends[failed]

    def _compute_gaps(self, age: Array, slope: Array, increment: Array) -> Array:
        """Return the time in which the cumulative baseline gains `increment`; may be infinite."""
        baseline = self.model.spec.baseline
        with np.errstate(all="ignore"):
            if baseline.is_power_law:
                shape = np.maximum(1 + slope / baseline.scale, _MIN_SHAPE)
                gain = increment * shape / baseline.max_age
                ratio = gain / (age / baseline.max_age) ** shape
                # A difference of two ages would cancel at the large ages of q above 1.
                gap = age * np.expm1(np.log1p(ratio) / shape)
                return np.asarray(
                    np.where(ratio < 1e100, gap, baseline.max_age * gain ** (1 / shape))
                )
            rate = np.where(slope == 0, 1e-100, slope) / baseline.scale
            gap = np.log1p(increment * rate * np.exp(-slope * baseline.scale_age(age))) / rate
            return np.asarray(np.where(np.isnan(gap), np.inf, gap))
