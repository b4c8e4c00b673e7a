"""What an event model must give for a forecast: expected counts over windows."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import TimeBound
from polars_cyclic._data.prediction_rows import PredictionRows
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._time.resolved_cycle import ResolvedCycle


class Windows(NamedTuple):
    """Stretches (start, stop] in ticks, each for one row or for several that share it."""

    start: Array
    stop: Array
    risk: Array
    """The rows' total of `Forecaster.risk`, times their offsets."""
    z: Array
    """Unscaled design columns, averaged over the rows by risk."""
    context: Array
    """Rows of what else the rows share: `Forecaster.context`."""
    shifts: Array
    """Two rows: the least steps by which each start and stop must still move (see `Shifts`)."""

    def select_rows(self, rows: Array) -> Windows:
        return Windows(*(array.take(rows, axis=-1) for array in self))

    def extend_to_start(self, other: Windows) -> Windows:
        return self._replace(start=other.start, shifts=np.array([other.shifts[0], self.shifts[1]]))


class ExpectedCounts(NamedTuple):
    mean: Array
    gradient: sparse.csr_array
    """Windows by whatever the model estimates, in the form that `Forecaster.variance` takes."""
    per_event: Array
    """Where the mean is 0, what it would be had one event been seen; NaN if that is unknown."""
    gradient_basis: sparse.csr_array | None = None
    """If given, the gradient is `gradient @ gradient_basis`, whose rows are nearly dense."""


class Predictor(Protocol):
    """One event type of a fitted model."""

    overdispersion: CycleOverdispersion
    resolved_cycle: ResolvedCycle | None
    origin: TimeBound | None
    """The column or value that ages count from, if the model has one."""

    def compute_risk(self, rows: PredictionRows) -> Array:
        """Each row's multiple of the baseline: log-linear in `rows.z`, or 0 in a barred level."""

    def build_context(self, rows: PredictionRows) -> Array:
        """What the baseline depends on besides the window, as an array of such things by rows."""

    def predict_mean(self, windows: Windows) -> ExpectedCounts: ...

    def compute_variance(self, gradient: sparse.csr_array) -> Array: ...

    def compute_df(self, gradient: sparse.csr_array, mean: Array, variance: Array) -> Array:
        """Return the degrees of freedom of each `variance`, or one value for them all."""
