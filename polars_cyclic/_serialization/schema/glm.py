"""Records of the periodic GLM."""

from typing import Literal

from msgspec import field

from polars_cyclic._arrays import Array
from polars_cyclic._data.model_columns import GLMColumns
from polars_cyclic._models.glm.fitted_model import FittedGLM
from polars_cyclic._models.glm.hypotheses import SeasonalHypothesis
from polars_cyclic._models.glm.inference import CentredGLM, GLMEstimates
from polars_cyclic._models.glm.support import DesignSupport
from polars_cyclic._models.glm.variance_components import VarianceComponents
from polars_cyclic._serialization.records import Record, bind_state_class
from polars_cyclic._serialization.schema.design import (
    DesignRecord,
    KnotCandidateRecord,
    Scalar,
    TermSupportRecord,
    VariableRecord,
)
from polars_cyclic._serialization.schema.estimates import (
    CoefficientEstimatesRecord,
    CycleOverdispersionRecord,
    FittedModelRecord,
)


@bind_state_class(
    GLMColumns,
    transient=[
        "design",
        "origin",
        "time_covariates",
        "time_column_count",
        "passthrough_columns",
        "fitted_axis",
        "fitted_types",
        "report_all_issues",
    ],
)
class GLMColumnsRecord(Record):
    family: Literal["binomial", "poisson", "quasipoisson", "negative_binomial", "gaussian"]
    response: VariableRecord
    trials: VariableRecord | None
    weights: VariableRecord | None
    offset: VariableRecord | None
    cluster: VariableRecord | None
    first_key: VariableRecord | None = None
    second_key: VariableRecord | None = None
    radius: float | None = None
    strata: VariableRecord | None = None
    penalty: Literal["firth"] | None = None


@bind_state_class(GLMEstimates)
class GLMEstimatesRecord(CoefficientEstimatesRecord):
    residual_df: float


@bind_state_class(VarianceComponents)
class VarianceComponentsRecord(Record):
    row: float
    cluster: float
    cluster_df: float
    cycle_term_index: int | None
    cycle_overdispersion: CycleOverdispersionRecord | None


@bind_state_class(DesignSupport)
class DesignSupportRecord(Record):
    terms: dict[str, tuple[TermSupportRecord, ...]]


@bind_state_class(CentredGLM)
class CentredGLMRecord(Record):
    design: DesignRecord
    centre: Array
    estimates: GLMEstimatesRecord
    alpha: float
    variance_components: VarianceComponentsRecord
    support: DesignSupportRecord = field(default_factory=lambda: DesignSupportRecord(terms={}))


@bind_state_class(SeasonalHypothesis)
class SeasonalHypothesisRecord(Record):
    terms: tuple[str, ...]
    compares_groups: bool


type TestResultsRecord = tuple[tuple[Scalar, ...], ...]
"""For each method: its name, statistic, degrees of freedom and p-value."""


@bind_state_class(FittedGLM, transient=["source"])
class FittedGLMRecord(FittedModelRecord):
    estimates: GLMEstimatesRecord
    columns: GLMColumnsRecord
    predictor: CentredGLMRecord
    candidates: tuple[KnotCandidateRecord, ...]
    clusters_are_cycles: bool
    totals: tuple[float, ...]
    test_results: tuple[tuple[SeasonalHypothesisRecord, TestResultsRecord], ...]
