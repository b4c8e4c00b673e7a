"""Effects, seasonal curves and forecasts for recurring events, as `.cyclic` on Polars frames."""

from polars_cyclic._api.expr_namespace import CyclicExpr
from polars_cyclic._api.frame_namespace import Cyclic
from polars_cyclic._errors import ArgumentError, CyclicError, DataError, FitError, LimitError

# These modules import NumPy and SciPy, which would slow down `import polars_cyclic`.
lazy from polars_cyclic._api.compare import compare
lazy from polars_cyclic._api.event_history import EventHistory
lazy from polars_cyclic._api.glm_fit import GLMFit
lazy from polars_cyclic._api.grouped import GroupedFit
lazy from polars_cyclic._api.intensity_fit import IntensityFit
lazy from polars_cyclic._api.loading import load
lazy from polars_cyclic._api.rate_fit import RateFit
lazy from polars_cyclic._api.simulation import Simulation, simulate
lazy from polars_cyclic._data.clustering import Spatial
lazy from polars_cyclic._data.strata import EventNumber
lazy from polars_cyclic._design.basis import Cosinor
lazy from polars_cyclic._design.covariates import Factor, Interaction
lazy from polars_cyclic._design.holidays import Holidays
lazy from polars_cyclic._design.splines import RCS, PeriodicCS, PeriodicRCS
lazy from polars_cyclic._design.steps import Steps
lazy from polars_cyclic._execution.config import Config
lazy from polars_cyclic._time.cycle import Cycle

__all__ = [
    "RCS",
    "ArgumentError",
    "Config",
    "Cosinor",
    "Cycle",
    "Cyclic",
    "CyclicError",
    "CyclicExpr",
    "DataError",
    "EventHistory",
    "EventNumber",
    "Factor",
    "FitError",
    "GLMFit",
    "GroupedFit",
    "Holidays",
    "IntensityFit",
    "Interaction",
    "LimitError",
    "PeriodicCS",
    "PeriodicRCS",
    "RateFit",
    "Simulation",
    "Spatial",
    "Steps",
    "compare",
    "load",
    "simulate",
]
