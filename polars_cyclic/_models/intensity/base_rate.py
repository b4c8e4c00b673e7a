"""The intensity model's `BaseRate`: risk, time profile and ageing as separate factors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._models.intensity.expected_counts import TimeBins
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.parametric_baseline import AgeIntervals


@dataclass(frozen=True, eq=False, kw_only=True)
class IntensityBaseRate:
    model: IntensityModel
    event_type_index: int

    @property
    def has_ageing(self) -> bool:
        return self._has_events and self.model.spec.baseline.slope_count > 0

    @property
    def parameter_covariance(self) -> Array:
        indices, is_free = self._indices.clip(0), self._indices >= 0
        return np.asarray(
            self.model.covariance[np.ix_(indices, indices)] * np.outer(is_free, is_free)
        )

    def compute_risk(self, rows: EventTypeData | PredictionRows) -> Array:
        risk = np.exp(rows.offset)
        if self._has_events:
            risk *= self.model.compute_risk(self.event_type_index, rows.z) / self._level
        return np.asarray(risk)

    def build_profile_keys(self, rows: EventTypeData | PredictionRows) -> Array:
        time_key = np.zeros(len(rows.start), np.intp) if rows.time_key is None else rows.time_key
        groups = self.model.spec.compute_curve_groups(rows.z)
        return np.asarray(np.ravel_multi_index((*groups, time_key), self._key_shape))

    def integrate_profiles(self, keys: Array, edges: Array) -> Array:
        spec, widths = self.model.spec, np.diff(edges).astype(float)
        if not (self._has_events and spec.time_terms.column_count and widths.any() and len(keys)):
            return np.tile(self._level * widths, (len(keys), 1))
        curve_keys, time_keys = np.divmod(keys, self._key_shape[-1])
        time_keys, key_indices = np.unique(time_keys, return_inverse=True)
        time_terms = spec.time_terms
        if time_terms.covariates is not None:
            covariates = time_terms.covariates.select_keys(time_keys).extend_rows(
                edges[0], edges[-1]
            )
            time_terms = replace(time_terms, covariates=covariates)
        baseline = replace(spec.baseline, baseline_kind="constant")
        profile_spec = replace(spec, baseline=baseline, time_terms=time_terms)
        bins = TimeBins.from_edges(profile_spec, edges, edges[0], edges[-1])
        profiles = np.empty((len(keys), len(widths)))
        for curve_key in np.unique(curve_keys):
            groups = np.array(np.unravel_index(curve_key, (*self._key_shape[:-1], 1)))[:-1]
            indices = spec.get_parameter_indices(self.event_type_index, groups)
            coefficients = self.model.split_coefficients(indices)[1][
                None, spec.baseline.slope_count :
            ]
            if bins.panel_bin is None:
                rule = profile_spec.build_rule(
                    bins.mesh, TimeIntervals.from_ticks(edges[:-1], edges[1:])
                )
                table = rule.compute_integral(coefficients)
            else:
                panel_keys = np.arange(len(time_keys)).repeat(np.diff(bins.mesh.key_offsets))
                by_panel = bins.mesh.compute_weighted_season(coefficients)[0].sum(axis=1)
                cells = panel_keys * len(widths) + bins.panel_bin - 1
                table = sum_by_index(cells, by_panel, len(time_keys) * len(widths))
            is_selected = curve_keys == curve_key
            profiles[is_selected] = table.reshape(-1, len(widths))[key_indices[is_selected]]
        return self._level * profiles

    def average_ageing(self, start_age: Array, stop_age: Array) -> Array:
        if not self.has_ageing:
            return np.ones(np.shape(start_age))
        integral = self._build_intervals(start_age, stop_age).compute_integral(self._slope)
        return divide_or_zero(integral.reshape(np.shape(start_age)), stop_age - start_age)

    def build_log_gradient(self, z: Array, start_age: Array, stop_age: Array) -> Array:
        if not self._has_events:
            return np.zeros((0, z.shape[1]))
        columns = self.model.spec.build_constant_columns(z)
        if not self.has_ageing:
            return columns
        mean_u, _ = self._build_intervals(start_age, stop_age).compute_moments(self._slope)
        return np.vstack([columns, mean_u])

    @property
    def _has_events(self) -> bool:
        return bool(self.model.spec.has_events[self.event_type_index])

    @cached_property
    def _indices(self) -> Array:
        """The parameter indices of the level, the row terms and θ."""
        spec = self.model.spec
        if not self._has_events:
            return np.zeros(0, np.intp)
        first_groups = np.zeros(len(spec.curve_columns), np.intp)
        indices = spec.get_parameter_indices(self.event_type_index, first_groups)
        return indices[: spec.constant_column_count + spec.baseline.slope_count]

    @property
    def _level(self) -> float:
        return float(np.exp(self.model.estimate[self._indices[0]])) if self._has_events else 1.0

    @property
    def _slope(self) -> Array:
        return np.asarray(self.model.estimate[None, self._indices[-1:]])

    @cached_property
    def _key_shape(self) -> tuple[int, ...]:
        """The number of groups of each basis, and then the number of time covariate keys."""
        return (*map(len, self.model.spec.curve_columns), self.model.spec.time_terms.key_count)

    def _build_intervals(self, start_age: Array, stop_age: Array) -> AgeIntervals:
        length = np.ravel(stop_age - start_age).astype(float)
        return self.model.spec.baseline.build_age_intervals(
            np.ravel(start_age).astype(float), length
        )
