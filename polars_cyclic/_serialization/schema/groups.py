"""Records of fits by group, and the root of a file."""

from polars_cyclic._models.fitted_groups import FittedGroups
from polars_cyclic._serialization.records import Record, bind_state_class
from polars_cyclic._serialization.redaction import redact_groups
from polars_cyclic._serialization.schema.design import Scalar
from polars_cyclic._serialization.schema.glm import FittedGLMRecord
from polars_cyclic._serialization.schema.intensity import (
    FittedIntensityModelRecord,
    FittedRepairModelRecord,
)
from polars_cyclic._serialization.schema.rate import (
    FittedRateModelRecord,
    FittedStratifiedModelRecord,
)

type AnyModelRecord = (
    FittedRateModelRecord
    | FittedStratifiedModelRecord
    | FittedIntensityModelRecord
    | FittedRepairModelRecord
    | FittedGLMRecord
)


@bind_state_class(FittedGroups, transient=["schema"], redact=redact_groups)
class FittedGroupsRecord(Record):
    by: tuple[str, ...]
    keys: tuple[tuple[Scalar, ...], ...]
    models: tuple[AnyModelRecord, ...]
    failures: tuple[tuple[tuple[Scalar, ...], str], ...]
    failure_causes: tuple[tuple[str, str], ...]


RootRecord = AnyModelRecord | FittedGroupsRecord
