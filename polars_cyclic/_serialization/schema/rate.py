"""Records of the rate model."""

from typing import Literal

import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.strata import EventNumber, Stratification
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.baseline_correction import BaselineUncertainty
from polars_cyclic._models.rate.cache import BaselineInfluence, RateFitCache
from polars_cyclic._models.rate.compressed_covariance import CompressedCovariance
from polars_cyclic._models.rate.fitted_model import FittedRateModel
from polars_cyclic._models.rate.leap_covariance import LeapCovariance
from polars_cyclic._models.rate.model import RateModel, RateSpec
from polars_cyclic._models.rate.stratified_model import FittedStratifiedModel
from polars_cyclic._serialization.records import Record, bind_state_class
from polars_cyclic._serialization.redaction import redact_rate_model
from polars_cyclic._serialization.schema.design import (
    ColumnScalingRecord,
    CycleRecord,
    VariableRecord,
)
from polars_cyclic._serialization.schema.estimates import (
    CoefficientEstimatesRecord,
    CovarianceUncertaintyRecord,
    CycleOverdispersionRecord,
    FittedEventModelRecord,
    FittedModelRecord,
    FrailtyEstimateRecord,
    ParameterLayoutRecord,
    VarianceMethod,
)


@bind_state_class(RateSpec)
class RateSpecRecord(Record):
    cycles: tuple[CycleRecord | None, ...]
    ties: Literal["breslow", "efron"]
    risk_sets: Literal["calendar", "pooled"]
    resolution: float | None
    parameters: ParameterLayoutRecord
    scaling: ColumnScalingRecord
    offset_centre: float
    time_columns: tuple[int, ...] = ()
    unobserved_levels: tuple[tuple[int, int, int], ...] = ()
    estimand: Literal["survivors", "marginal"] = "survivors"


@bind_state_class(RateModel, transient=["jackknife_refits", "clusters"])
class RateModelRecord(Record):
    spec: RateSpecRecord
    beta: Array
    inverse_information: Array
    covariance: Array
    method: VarianceMethod
    is_auto_variance: bool
    dispersion: float
    variance_floor_rows: Array
    totals: tuple[float, ...]
    type_totals: Array | None = None


@bind_state_class(RateBaseline)
class RateBaselineRecord(Record):
    gaps: Array
    is_binned: bool
    mean: Array
    poisson_variance: Array
    unobserved_ranges: Array
    imputed_ranges: Array
    exposure_profile: Array
    month_end_days: int | None = None


@bind_state_class(BaselineInfluence, is_writable=False)
class BaselineInfluenceRecord(Record):
    columns: Array
    factor: Array


@bind_state_class(LeapCovariance)
class LeapCovarianceRecord(Record):
    leap_start: int
    first_step: int
    covariances: Array


@bind_state_class(CompressedCovariance)
class CompressedCovarianceRecord(Record):
    columns: Array
    step_variances: Array
    anchor_loadings: Array
    loading_step: float
    loading_codes: Array
    variogram_codes: Array
    stride: int
    lag_factors: Array
    leap_day: LeapCovarianceRecord | None
    bin_dispersion: float


@bind_state_class(BaselineUncertainty)
class BaselineUncertaintyRecord(Record):
    uncertainty: CovarianceUncertaintyRecord
    mean_edges: Array
    column_means: Array
    shock_autocovariance: Array | None


@bind_state_class(
    RateFitCache,
    transient=[
        "automatic",
        "exact_influences",
        "compressed_influences",
        "seasonality_tests",
        "periodicity_tests",
    ],
)
class RateFitCacheRecord(Record):
    baselines: tuple[RateBaselineRecord, ...]
    overdispersions: tuple[CycleOverdispersionRecord, ...]
    variances: tuple[Array, ...]
    influences: tuple[BaselineInfluenceRecord | CompressedCovarianceRecord, ...]
    uncertainties: tuple[BaselineUncertaintyRecord, ...] | None = None


@bind_state_class(
    FittedRateModel, transient=["source", "time_covariates"], redact=redact_rate_model
)
class FittedRateModelRecord(FittedEventModelRecord):
    model: RateModelRecord
    cache: RateFitCacheRecord
    efron_cache: RateFitCacheRecord | None = None


@bind_state_class(EventNumber)
class EventNumberRecord(Record):
    maximum: int | None


@bind_state_class(Stratification)
class StratificationRecord(Record):
    variables: tuple[VariableRecord, ...]
    event_number: EventNumberRecord | None
    time_scale: Literal["calendar", "since_entry", "since_event"]


@bind_state_class(FittedStratifiedModel)
class FittedStratifiedModelRecord(FittedModelRecord):
    estimates: CoefficientEstimatesRecord
    stratification: StratificationRecord
    inner: FittedRateModelRecord | None
    labels: pl.DataFrame | None
    has_small_strata: bool
    has_cycle: bool
    type_column: str | None
    likelihood_kind: str
    totals: tuple[float, ...]
    risk_set_totals: Array
    description: str
    frailty: FrailtyEstimateRecord | None = None
