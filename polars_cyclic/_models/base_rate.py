"""What a forecast needs of an event model: its rate without the level and the free-form season."""

from typing import Protocol

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._data.prediction_rows import PredictionRows


class BaseRate(Protocol):
    """One event type's rate as risk(row) × profile(key, time) × ageing(age), up to a constant.

    It is sent to the workers, so it holds parameters and time covariates but no rows.
    """

    @property
    def has_ageing(self) -> bool: ...

    def compute_risk(self, rows: EventTypeData | PredictionRows) -> Array:
        """Return exp(β'z + offset), or 0 in a level without events. Case weights are left out."""

    def build_profile_keys(self, rows: EventTypeData | PredictionRows) -> Array:
        """Return an integer that is equal for rows with the same profile."""

    def integrate_profiles(self, keys: Array, edges: Array) -> Array:
        """Return the integral of each key's profile over (edges[i], edges[i + 1]], in ticks.

        The shape is (keys, bins). Bins may be empty, and may reach beyond the time covariates,
        whose nearest row then applies.
        """

    def average_ageing(self, start_age: Array, stop_age: Array) -> Array:
        """Return the mean of the ageing factor between two ages in ticks."""

    def build_log_gradient(self, z: Array, start_age: Array, stop_age: Array) -> Array:
        """Return the derivatives of log(risk × mean ageing), with shape (parameters, rows)."""

    @property
    def parameter_covariance(self) -> Array:
        """The covariance of the parameters of `build_log_gradient`."""
