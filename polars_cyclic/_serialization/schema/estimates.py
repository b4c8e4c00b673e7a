"""Records that the models share: estimates, overdispersion and the fields of every fit."""

from typing import Literal

import msgspec

from polars_cyclic._arrays import Array
from polars_cyclic._data.time_covariates import TimeCovariateSchema
from polars_cyclic._inference.common_shocks import ShockCovariance
from polars_cyclic._inference.degrees_of_freedom import SatterthwaiteInputs
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._inference.satterthwaite_moments import SatterthwaiteMoments
from polars_cyclic._inference.uncertainty import CovarianceUncertainty, LeverageMoments
from polars_cyclic._models.frailty.estimate import FrailtyEstimate
from polars_cyclic._models.frailty.profile import VarianceProfile
from polars_cyclic._models.parameters import ParameterLayout
from polars_cyclic._serialization.records import Record, bind_state_class
from polars_cyclic._serialization.redaction import redact_overdispersion
from polars_cyclic._serialization.schema.design import (
    DesignRecord,
    EventSchemaRecord,
    Scalar,
    TimeAxisRecord,
    VariableRecord,
)
from polars_cyclic._serialization.schema.forecast import ForecastCacheRecord

type VarianceMethod = Literal["corrected", "robust", "model", "jackknife"]


@bind_state_class(LeverageMoments)
class LeverageMomentsRecord(Record):
    max_df: float
    basis: Array
    moments: Array


@bind_state_class(ShockCovariance)
class ShockCovarianceRecord(Record):
    covariance: Array
    uncertainty: Array
    weight: float


@bind_state_class(CovarianceUncertainty)
class CovarianceUncertaintyRecord(Record):
    leverage: tuple[LeverageMomentsRecord, ...]
    shocks: ShockCovarianceRecord | None
    residual_df: float
    coefficient_inverse_df: Array | None


@bind_state_class(CoefficientEstimates)
class CoefficientEstimatesRecord(Record, kw_only=True):
    event_type_indices: tuple[int | None, ...]
    names: tuple[str, ...]
    terms: tuple[str, ...]
    values: Array
    estimable: Array
    covariance: Array
    model_covariance: Array
    method: VarianceMethod
    is_automatic: bool
    cluster_count: int
    dispersion: float
    effective_cluster_count: float
    uncertainty: CovarianceUncertaintyRecord | None = None


@bind_state_class(ParameterLayout)
class ParameterLayoutRecord(Record):
    index: Array
    event_type_indices: tuple[int | None, ...]
    columns: tuple[int, ...]
    free_mask: Array
    estimable: Array
    zero_event_levels: tuple[tuple[tuple[int, int, int], ...], ...]
    substitute_references: tuple[int, ...] = ()


@bind_state_class(SatterthwaiteInputs, is_writable=False)
class SatterthwaiteInputsRecord(Record):
    expected: Array
    centre: Array
    columns: Array
    inverse_information: Array


@bind_state_class(SatterthwaiteMoments)
class SatterthwaiteMomentsRecord(Record):
    centre: Array
    inverse_information: Array
    second_moments: Array
    cumulants: Array
    concentration: float
    constant_df: float | None


@bind_state_class(CycleOverdispersion, redact=redact_overdispersion)
class CycleOverdispersionRecord(Record):
    cycle_length: float
    cycle_starts: Array
    observed: Array
    expected: Array
    scales: Array
    frailty: float
    satterthwaite_inputs: SatterthwaiteInputsRecord | SatterthwaiteMomentsRecord | None


class FittedModelRecord(Record, kw_only=True):
    design: DesignRecord
    event_types: tuple[Scalar, ...] | None
    statistics: tuple[tuple[str, Scalar], ...]
    offset: VariableRecord | None


@bind_state_class(TimeCovariateSchema)
class TimeCovariateSchemaRecord(Record):
    time: str
    on: tuple[str, ...]
    max_gap: float | None
    row_duration: float | None


@bind_state_class(VarianceProfile)
class VarianceProfileRecord(Record):
    shift: float
    positions: Array
    deviances: Array
    slopes: Array


@bind_state_class(FrailtyEstimate, transient=["parameters", "subjects"])
class FrailtyEstimateRecord(Record):
    types: tuple[Scalar, ...] | None
    type_indices: Array
    variances: Array
    std_errors: Array
    design_effects: Array
    likelihood_ratios: Array
    profiles: tuple[VarianceProfileRecord | None, ...]


class FittedEventModelRecord(FittedModelRecord, kw_only=True):
    estimates: CoefficientEstimatesRecord
    event_schema: EventSchemaRecord
    axis: TimeAxisRecord
    cluster: VariableRecord | None
    time_covariate_schema: TimeCovariateSchemaRecord | None = None
    periods_use_origins: bool = False
    frailty: FrailtyEstimateRecord | None = None
    forecast_cache: ForecastCacheRecord = msgspec.field(default_factory=ForecastCacheRecord)
