"""Records of time axes, cycles, terms and column scaling."""

from typing import Any, Literal

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import EventSchema
from polars_cyclic._design.basis import Cosinor
from polars_cyclic._design.design import Design, Term
from polars_cyclic._design.holidays import Holidays
from polars_cyclic._design.scaling import ColumnScaling
from polars_cyclic._design.selection import KnotCandidate
from polars_cyclic._design.splines import RCS, PeriodicCS, PeriodicRCS
from polars_cyclic._design.steps import Steps
from polars_cyclic._design.support import TermSupport
from polars_cyclic._design.variable import Variable
from polars_cyclic._serialization.records import Record, bind_state_class
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle

type Scalar = Any
"""Null, a Boolean, a number, a string, a date, a datetime or a duration."""


@bind_state_class(TimeAxis)
class TimeAxisRecord(Record):
    time_kind: Literal["number", "date", "datetime", "duration"]
    unit: Literal["ms", "us", "ns"]
    time_zone: str | None


@bind_state_class(Cycle)
class CycleRecord(Record):
    period: Scalar
    origin: Scalar
    renewals: tuple[Scalar, ...]
    align: Literal["date", "gap"] = "gap"


@bind_state_class(EventSchema)
class EventSchemaRecord(Record):
    input_format: Literal["events", "intervals", "counts"]
    id: str | None
    time: str
    type: str | None
    start: Scalar
    stop: Scalar
    closed: Literal["left", "right", "both", "none"] | None


@bind_state_class(Variable, transient=["expression"])
class VariableRecord(Record):
    name: str
    input_columns: tuple[str, ...]
    text: str | None
    is_row_wise: bool
    digest: str | None


class _BasisRecord(Record, kw_only=True):
    column: str
    cycle: CycleRecord | None
    by: str | None
    name: str
    axis: TimeAxisRecord | None
    row_period: CycleRecord | None = None


@bind_state_class(Cosinor)
class CosinorRecord(_BasisRecord):
    harmonics: int


@bind_state_class(Steps)
class StepsRecord(_BasisRecord):
    steps: int
    closed: Literal["left", "right"] | None = "right"
    is_integer: bool = False
    is_numbered: bool = True
    reference: int = 0


@bind_state_class(Holidays)
class HolidaysRecord(_BasisRecord):
    dates: tuple[Scalar, ...]
    names: tuple[str, ...]
    before: int
    after: int
    observed_codes: tuple[int, ...] | None


class _SplineRecord(_BasisRecord, kw_only=True):
    knots: int | tuple[Scalar, ...] | Literal["aic"]
    knot_positions: tuple[float, ...]
    penalty: Literal["reml"] | None = None


@bind_state_class(RCS)
class RCSRecord(_SplineRecord):
    pass


@bind_state_class(PeriodicRCS)
class PeriodicRCSRecord(_SplineRecord):
    pass


@bind_state_class(PeriodicCS)
class PeriodicCSRecord(_SplineRecord):
    pass


type AnyBasisRecord = (
    CosinorRecord | StepsRecord | HolidaysRecord | RCSRecord | PeriodicRCSRecord | PeriodicCSRecord
)


@bind_state_class(Term)
class TermRecord(Record):
    variable: VariableRecord
    shared: bool
    term_kind: Literal["number", "category", "basis", "interaction"]
    levels: tuple[str, ...]
    basis: AnyBasisRecord | None
    is_time_covariate: bool = False
    is_factor: bool = False
    factor_reference: Scalar = None
    components: tuple[str, ...] = ()
    product_names: tuple[str, ...] = ()
    reference: int = 0


@bind_state_class(Design)
class DesignRecord(Record):
    terms: tuple[TermRecord, ...]


@bind_state_class(TermSupport)
class TermSupportRecord(Record):
    level_states: tuple[int, ...]
    unobserved_arcs: tuple[tuple[float, float], ...]


@bind_state_class(ColumnScaling)
class ColumnScalingRecord(Record):
    centre: Array
    scale: Array
    whitening: tuple[tuple[int, Array], ...]


@bind_state_class(KnotCandidate)
class KnotCandidateRecord(Record):
    term: str
    knots: int
    parameters: int
    aic: float | None
    chosen: bool
