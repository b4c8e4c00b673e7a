"""The table of `subject_effects`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import divide_or_zero
from polars_cyclic._data.type_column import insert_type_column
from polars_cyclic._errors import DataError
from polars_cyclic._frames import make_unique_name
from polars_cyclic._inference.tables import (
    build_estimate_columns,
    validate_level,
)
from polars_cyclic._prediction.distribution import compute_gamma_bounds
from polars_cyclic._prediction.state import ForecastState


def tabulate_subject_effects(
    states: Sequence[ForecastState | None],
    id_name: str | None,
    types: Sequence[Any] | None,
    level: float,
    parameter_count: int = 0,
) -> pl.DataFrame:
    """The bounds allow for the error of `parameter_count` estimates in the expected counts."""
    validate_level(level)
    if id_name is None:
        raise DataError("the history has no `id`, so it has no subject effects")
    tables = []
    for index, state in enumerate(states):
        if state is None or (subjects := state.subjects) is None:
            continue
        mean = subjects.posterior.multiplier
        variance = mean**2 * subjects.posterior.relative_variance * (state.prior.total_variance > 0)
        retained = 1 / (1 + state.prior.total_variance * subjects.expected)
        error = divide_or_zero(parameter_count, retained @ subjects.expected)
        bounds = compute_gamma_bounds(mean, variance + (mean * (1 - retained)) ** 2 * error, level)
        estimates = build_estimate_columns(mean, np.sqrt(variance), *bounds)
        table = pl.DataFrame(
            {"observed": subjects.observed, "expected": subjects.expected, **estimates}
        )
        table = insert_type_column(table, types, index)
        tables.append(
            table.insert_column(0, subjects.ids.alias(make_unique_name(id_name, table.columns)))
        )
    if not tables:
        raise DataError(
            "a saved model has no subject effects",
            "pass history=, or save the fit with include_subjects=True",
            code="data_required",
        )
    return pl.concat(tables).sort(pl.first(), maintain_order=True) if len(tables) > 1 else tables[0]
