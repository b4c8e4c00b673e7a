"""Saving and loading a model's state.

Saving converts state to dictionaries, validates them against the schema, and encodes them as
JSON. Loading migrates the JSON to the current version, and then reverses those steps.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import polars as pl

from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.fitted_groups import FittedGroups
from polars_cyclic._models.fitted_model import FittedModel
from polars_cyclic._prediction.methods import get_states
from polars_cyclic._serialization.files import (
    File,
    build_damage_error,
    read_document,
    write_document,
)
from polars_cyclic._serialization.migrations import migrate_model
from polars_cyclic._serialization.records import convert_from_state, convert_to_state
from polars_cyclic._serialization.schema.groups import RootRecord
from polars_cyclic._serialization.values import decode_values, encode_values

type ModelState = FittedModel | FittedGroups[Any]

_CONTENT_ERRORS = (
    msgspec.ValidationError,
    zlib.error,
    pl.exceptions.PolarsError,
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


def save_model(model: ModelState, file: File, *, include_subjects: bool = False) -> None:
    """Write `model`, whose cache must be complete."""
    for member in model.models if isinstance(model, FittedGroups) else [model]:
        if (
            isinstance(forecast_model := member.forecast_model, FittedEventModel)
            and forecast_model.has_forecast_states
        ):
            get_states(forecast_model)
    content = encode_values(convert_from_state(model, include_subjects=include_subjects))
    msgspec.convert(decode_values(content), RootRecord)  # Never write a file that cannot load.
    write_document(content, file)


def load_model(file: File, expressions: Sequence[pl.Expr]) -> ModelState:
    """Read a model, and bind `expressions` to the variables that were fitted with them."""
    document = read_document(file)
    binder = _ExpressionBinder(expressions, is_same_polars=document.get("polars") == pl.__version__)
    try:
        record = msgspec.convert(migrate_model(document["model"], document["version"]), RootRecord)
    except _CONTENT_ERRORS as error:
        raise build_damage_error(file) from error
    model: ModelState = convert_to_state(record, binder.bind_expression)
    binder.require_all_bound()
    return model


class _ExpressionBinder:
    """Matches the expressions that the user gives to the variables in a file."""

    def __init__(self, expressions: Sequence[pl.Expr], *, is_same_polars: bool) -> None:
        self._candidates = [Variable.from_source(expression) for expression in expressions]
        self._bound: set[Variable] = set()
        self._is_same_polars = is_same_polars

    def bind_expression(self, state: Any) -> Any:
        if not isinstance(state, Variable) or state.text is None:
            return state
        same_columns = [
            candidate
            for candidate in self._candidates
            if (candidate.name, candidate.input_columns) == (state.name, state.input_columns)
        ]
        same_text = [candidate for candidate in same_columns if candidate.text == state.text]
        same_digest = [candidate for candidate in same_text if candidate.digest == state.digest]
        # Another Polars version may print and serialise the same expression differently.
        matches = same_digest if self._is_same_polars else same_text or same_columns
        if not matches:
            return state
        self._bound.add(matches[0])
        return replace(state, expression=matches[0].expression, is_row_wise=matches[0].is_row_wise)

    def require_all_bound(self) -> None:
        for candidate in self._candidates:
            if candidate.text is not None and candidate not in self._bound:
                raise ArgumentError(
                    f"the saved model does not use {candidate.text}",
                    "give `expressions` exactly as they were fitted, with lists in place of sets",
                )
