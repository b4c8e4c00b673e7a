"""The specification and the estimates of a rate model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.cycle_scales import build_cycle_scales
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._design.scaling import ColumnScaling
from polars_cyclic._inference.cluster_covariance import ClusterCovariance
from polars_cyclic._inference.covariance import CovarianceEstimate, VarianceMethod
from polars_cyclic._models.parameters import Level, ParameterLayout
from polars_cyclic._models.rate.column_subset import ColumnSubset
from polars_cyclic._models.rate.spell_parts import TimeCells
from polars_cyclic._time.cycle import Cycle


@dataclass(frozen=True, eq=False, kw_only=True)
class RateSpec:
    """The options of a fit, resolved against its data. `cycles` is indexed by event type."""

    cycles: tuple[Cycle | None, ...]
    ties: Literal["breslow", "efron"]
    risk_sets: Literal["calendar", "pooled"]
    resolution: float | None
    """In ticks."""
    parameters: ParameterLayout
    scaling: ColumnScaling
    offset_centre: float
    time_columns: tuple[int, ...] = ()
    """The design columns of the terms of time."""
    unobserved_levels: tuple[Level, ...] = ()
    """The levels of terms of time that had no exposure, so that their rate is unknown."""
    estimand: Literal["survivors", "marginal"] = "survivors"

    @cached_property
    def row_subset(self) -> ColumnSubset:
        return self._build_subset(np.flatnonzero(~self._is_time_column))

    @cached_property
    def time_subset(self) -> ColumnSubset:
        return self._build_subset(np.flatnonzero(self._is_time_column))

    @cached_property
    def free_columns(self) -> list[Array]:
        """Each event type's free design columns: the row columns, then the columns of time."""
        return [
            columns[self._is_time_column[columns].argsort(kind="stable")]
            for columns, _ in self.parameters.selections
        ]

    @cached_property
    def parameter_indices(self) -> list[Array]:
        """For each event type, the free parameter of each of its `free_columns`."""
        free_indices = self.parameters.free_mask.cumsum() - 1
        pairs = zip(self.parameters.index, self.free_columns, strict=True)
        return [free_indices[parameters[columns]] for parameters, columns in pairs]

    def build_time_scales(self, dataset: Dataset) -> list[TimeScale]:
        """Return the time scale of each event type's baseline."""
        return build_cycle_scales(dataset, self.cycles)

    def scale_reference_row(self, event_type_index: int) -> Array:
        """Return the scaled free columns at covariates 0 and the reference levels."""
        z = self.scaling.scale_columns(self.parameters.build_reference_row(event_type_index))
        return np.asarray(z[self.free_columns[event_type_index], 0])

    def scale_cells(self, event_type_index: int, cells: TimeCells) -> TimeCells:
        """Return `cells` with one event type's scaled free columns, and its weights."""
        z = self.time_subset.scale_free_columns(event_type_index, cells.z)
        is_zero_rate = self.time_subset.mark_zero_event_rows(event_type_index, cells.z)
        return replace(cells, z=z, weight=1.0 - is_zero_rate)

    @cached_property
    def _is_time_column(self) -> Array:
        mask = np.zeros(len(self.scaling.centre), bool)
        mask[list(self.time_columns)] = True
        return mask

    def _build_subset(self, columns: Array) -> ColumnSubset:
        scaling = self.scaling.select_columns(columns)
        return ColumnSubset(columns=columns, scaling=scaling, parameters=self.parameters)


@dataclass(frozen=True, eq=False, kw_only=True)
class RateModel:
    """The free coefficients of the scaled columns, and their covariance."""

    spec: RateSpec
    beta: Array
    inverse_information: Array
    """With a frailty, that of the partial likelihood at the posterior means."""
    covariance: Array
    method: VarianceMethod
    is_auto_variance: bool
    dispersion: float
    variance_floor_rows: Array
    """The result of `compute_variance_floor_rows`, which affects only the coefficients."""
    totals: tuple[float, ...]
    """The weighted event count and the weighted exposure, which identify the data in `compare`."""
    type_totals: Array | None = None
    """By event type, those two and the weighted sum of event times: they identify the risk sets."""
    jackknife_refits: tuple[dict[int, int], Array] | None = None
    """The cluster offsets of the blocks, and the jackknife's estimates in that cluster order."""
    clusters: ClusterCovariance | None = None
    """The corrected sandwich of the coefficients and of each event type's log level."""

    @staticmethod
    def from_estimate(
        spec: RateSpec,
        beta: Array,
        estimate: CovarianceEstimate,
        type_totals: Array,
        cluster_offsets: dict[int, int],
    ) -> RateModel:
        no_rows = np.zeros((0, len(beta)))
        return RateModel(
            spec=spec,
            beta=beta,
            inverse_information=estimate.inverse_information,
            covariance=estimate.covariance,
            method=estimate.method,
            is_auto_variance=estimate.is_automatic,
            dispersion=estimate.dispersion,
            variance_floor_rows=no_rows if estimate.floor_rows is None else estimate.floor_rows,
            totals=tuple(type_totals[:, :2].sum(axis=0).tolist()),
            type_totals=type_totals,
            jackknife_refits=None
            if estimate.refits is None
            else (cluster_offsets, estimate.refits),
            clusters=estimate.clusters,
        )

    def get_parameter_indices(self, event_type_index: int) -> Array:
        return self.spec.parameter_indices[event_type_index]

    def split_coefficients(self, batch: Array | None = None) -> list[Array]:
        """Return each event type's coefficients, with shape (batch, free columns)."""
        beta = self.beta[None] if batch is None else batch
        return [beta[:, indices] for indices in self.spec.parameter_indices]
