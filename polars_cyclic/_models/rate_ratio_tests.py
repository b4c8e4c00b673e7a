"""The tests of `rate_table`'s ratios: those of a constant intensity with a rate for each level."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._design.design import Design
from polars_cyclic._design.term import Term
from polars_cyclic._design.variable import Variable
from polars_cyclic._frames import select_column
from polars_cyclic._inference.covariance import Variance
from polars_cyclic._inference.tables import HypothesisTest, build_test_frame
from polars_cyclic._models.intensity.estimate import fit_intensity

MAX_TESTED_LEVELS = 100
_TERM = "level"


def replace_ratio_tests(
    table: pl.DataFrame, history_spec: EventHistorySpec, by: Sequence[str], variance: Variance
) -> pl.DataFrame:
    """Replace the Poisson tests of `table`, whose first columns are any type and then `by`."""
    label_count = table.columns.index("events")
    has_types, is_tested = label_count > len(by), table["p_value"].is_not_null()
    if variance == "model" or not is_tested.any():
        return table
    dtypes = table.dtypes[has_types:label_count]
    hashes = table.select(_hash_levels(table.columns[has_types:label_count], dtypes)).to_series()
    tests, levels = (
        [HypothesisTest.without_result("wald")] * table.height,
        hashes.unique(maintain_order=True),
    )
    if len(levels) > MAX_TESTED_LEVELS:
        return table.with_columns(build_test_frame(*tests))
    labels = {level: f"level{index:03}" for index, level in enumerate(levels)}
    term = _hash_levels(by, dtypes).replace_strict(
        levels, list(labels.values()), default="level000"
    )
    # `Variable.from_source` would reject columns whose names look like regular expressions.
    variable = Variable(name=_TERM, input_columns=tuple(by), text=_TERM, expression=term)
    columns = ModelColumns(design=Design(terms=(Term(variable=variable, shared=False),)))
    fit = fit_intensity(history_spec, columns, baseline="constant", unit=None, variance=variance)
    estimates = fit.estimates
    reference_rows: dict[object, int] = {}
    names, type_indices = np.array(estimates.names), np.array(estimates.event_type_indices)
    types = table["type"] if has_types else [None] * table.height
    for index, (event_type, level) in enumerate(zip(types, hashes, strict=True)):
        type_index = fit.event_types.index(event_type) if fit.event_types else 0
        # The model's own reference level has no coefficient, and so a row of zeros.
        row = 1.0 * ((names == f"{_TERM}[{labels[level]}]") & (type_indices == type_index))
        reference = reference_rows.setdefault(type_index, row)
        if is_tested[index]:
            tests[index] = estimates.run_wald_test((row - reference)[None])
    return table.with_columns(build_test_frame(*tests))


def _hash_levels(names: Sequence[str], dtypes: Sequence[pl.DataType]) -> pl.Expr:
    """Return one hash for each combination of values, nulls included."""
    values = [
        select_column(name).cast(pl.String if dtype == pl.Categorical else dtype).alias(str(index))
        for index, (name, dtype) in enumerate(zip(names, dtypes, strict=True))
    ]
    return pl.struct(values).hash()
