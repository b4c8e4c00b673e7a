"""Records of the intensity model."""

from typing import Literal

import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel, IntensityFitCache
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.nested_tests import NestedStatistics
from polars_cyclic._models.intensity.parametric_baseline import ParametricBaseline
from polars_cyclic._models.intensity.repair.fitted_model import FittedRepairModel
from polars_cyclic._models.intensity.repair.profile import RepairProfile
from polars_cyclic._models.intensity.shape_pivot import ShapePivot
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.intensity.time_terms import TimeTerms
from polars_cyclic._serialization.records import Record, bind_state_class
from polars_cyclic._serialization.schema.design import (
    AnyBasisRecord,
    ColumnScalingRecord,
    DesignRecord,
    KnotCandidateRecord,
    Scalar,
    TermSupportRecord,
    TimeAxisRecord,
)
from polars_cyclic._serialization.schema.estimates import (
    CoefficientEstimatesRecord,
    CovarianceUncertaintyRecord,
    CycleOverdispersionRecord,
    FittedEventModelRecord,
    ParameterLayoutRecord,
)


@bind_state_class(ParametricBaseline)
class ParametricBaselineRecord(Record):
    baseline_kind: Literal["constant", "power_law", "log_linear"]
    max_age: float
    scale: float
    is_virtual: bool = False


@bind_state_class(TimeTerms, transient=["covariates"])
class TimeTermsRecord(Record):
    axis: TimeAxisRecord
    bases: tuple[AnyBasisRecord, ...]
    scaling: ColumnScalingRecord
    refinement: int


@bind_state_class(IntensitySpec)
class IntensitySpecRecord(Record):
    design: DesignRecord
    time_column: str
    baseline: ParametricBaselineRecord
    time_terms: TimeTermsRecord
    scaling: ColumnScalingRecord
    parameters: ParameterLayoutRecord
    has_events: Array
    supports: dict[str, tuple[tuple[TermSupportRecord, ...], ...]] = {}  # noqa: RUF012


@bind_state_class(IntensityModel)
class IntensityModelRecord(Record):
    spec: IntensitySpecRecord
    estimate: Array
    covariance: Array
    unit: float
    origin: Scalar
    exposure: Array
    uncertainty: CovarianceUncertaintyRecord | None = None


@bind_state_class(NestedStatistics)
class NestedStatisticsRecord(Record):
    terms: tuple[str, ...]
    score: float
    likelihood_ratio: float
    boundary_ratio: float = 0.0


@bind_state_class(ShapePivot)
class ShapePivotRecord(Record):
    shape: Array
    shift: Array
    retained_fraction: Array


@bind_state_class(IntensityFitCache)
class IntensityFitCacheRecord(Record):
    overdispersions: tuple[CycleOverdispersionRecord, ...] | None
    nested_statistics: tuple[NestedStatisticsRecord, ...]


@bind_state_class(FittedIntensityModel, transient=["source", "time_covariates"])
class FittedIntensityModelRecord(FittedEventModelRecord):
    model: IntensityModelRecord
    model_covariance: Array
    likelihood_signature: tuple[Scalar, ...]
    candidates: tuple[KnotCandidateRecord, ...]
    fixed_knots_fit: FittedIntensityModelRecord | None
    cache: IntensityFitCacheRecord
    shape_pivot: ShapePivotRecord | None = None
    truncating_counts: Array | None = None


@bind_state_class(RepairProfile)
class RepairProfileRecord(Record):
    q: float
    factors: Array
    roots: Array
    renewal_ratio: float
    minimal_repair_ratio: float


@bind_state_class(
    FittedRepairModel, transient=["source", "time_covariates"], subject_fields=["subject_states"]
)
class FittedRepairModelRecord(FittedIntensityModelRecord, kw_only=True):
    repair_kind: Literal["kijima1", "kijima2"]
    profile: RepairProfileRecord
    joint_estimates: CoefficientEstimatesRecord
    subject_states: pl.DataFrame | None = None
    has_terminal_events: bool = False
