"""Records of the state from which event models forecast."""

import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._models.fitted_event_model import ForecastCache
from polars_cyclic._prediction.dispersion import Dispersion
from polars_cyclic._prediction.grid import TimeGrid
from polars_cyclic._prediction.level import Level, LevelCounts
from polars_cyclic._prediction.periods import Period
from polars_cyclic._prediction.shape import ShapeComponent
from polars_cyclic._prediction.special_days import SpecialDays
from polars_cyclic._prediction.state import CountNoise, ForecastState, SubjectState
from polars_cyclic._prediction.subject_effects import SubjectPosterior, SubjectPrior
from polars_cyclic._prediction.terminal_hazard import TerminalHazard
from polars_cyclic._serialization.records import Record, bind_state_class
from polars_cyclic._serialization.schema.design import CycleRecord, TimeAxisRecord


@bind_state_class(TimeGrid)
class TimeGridRecord(Record):
    axis: TimeAxisRecord
    cycle: CycleRecord | None
    origin: int | float
    step: int | float
    cycle_bins: float


@bind_state_class(Period)
class PeriodRecord(Record):
    phase_count: int
    length: float
    months: int
    end_days: int


@bind_state_class(SpecialDays)
class SpecialDaysRecord(Record):
    codes: Array
    is_quiet_weekday: Array


@bind_state_class(ShapeComponent)
class ShapeComponentRecord(Record):
    key: PeriodRecord | SpecialDaysRecord
    factors: Array


@bind_state_class(LevelCounts)
class LevelCountsRecord(Record):
    observed: Array
    expected: Array
    times: Array
    lengths: Array
    renewal: float
    cycle_length: float
    dispersion: float


@bind_state_class(Level)
class LevelRecord(Record):
    times: Array
    mean: Array
    persistent_variance: Array
    transient_variance: Array
    transient_memory: float
    block_variance: float


@bind_state_class(Dispersion)
class DispersionRecord(Record):
    lengths: Array
    linear: Array
    quadratic: Array


@bind_state_class(CountNoise)
class CountNoiseRecord(Record):
    own: DispersionRecord
    common: DispersionRecord
    mean_multiplier: float


@bind_state_class(SubjectPrior)
class SubjectPriorRecord(Record):
    frailty_variance: float
    walk_variance: float
    span: float
    drift_variance: float
    drift_memory: float
    dispersion: float
    shock_variance: float
    calibration: float


@bind_state_class(SubjectPosterior)
class SubjectPosteriorRecord(Record):
    permanent: Array
    drifting: Array
    permanent_variance: Array
    drifting_variance: Array
    covariance: Array


@bind_state_class(SubjectState)
class SubjectStateRecord(Record):
    ids: pl.Series
    observed: Array
    expected: Array
    posterior: SubjectPosteriorRecord
    panel_ids: pl.Series
    panel_shape: tuple[ShapeComponentRecord, ...]
    panel_variance_ratios: Array


@bind_state_class(TerminalHazard)
class TerminalHazardRecord(Record):
    centre: Array
    inverse_scale: Array
    coefficients: Array
    error_factor: Array


@bind_state_class(ForecastState, subject_fields=["subjects", "exits"])
class ForecastStateRecord(Record):
    grid: TimeGridRecord
    first_bin: int
    last_tick: int | float
    end_position: float
    observed: Array
    exposure: Array
    gradient_centre: Array
    shape: tuple[ShapeComponentRecord, ...]
    level_counts: LevelCountsRecord
    level: LevelRecord
    noise: CountNoiseRecord
    usual_noise: CountNoiseRecord
    prior: SubjectPriorRecord
    subjects: SubjectStateRecord | None = None
    terminal_hazard: TerminalHazardRecord | None = None
    exits: pl.DataFrame | None = None


@bind_state_class(ForecastCache)
class ForecastCacheRecord(Record):
    states: tuple[ForecastStateRecord | None, ...] | None = None
