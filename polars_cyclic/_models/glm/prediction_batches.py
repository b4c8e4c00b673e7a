"""Reading the rows that a GLM predicts for, in batches, and assembling the result frame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.glm_plan import build_glm_read_plan
from polars_cyclic._data.glm_rows import UniqueRows, build_unique_rows
from polars_cyclic._data.model_columns import GLMColumns
from polars_cyclic._errors import DataError, format_count
from polars_cyclic._execution.progress import track_items, track_progress
from polars_cyclic._execution.session import drop_empty_rows
from polars_cyclic._frames import (
    create_lazy_source,
    get_schema,
    iter_batches,
    make_unique_name,
    select_per_row,
)
from polars_cyclic._models.glm.family import LOG_LINK_FAMILIES, Family, create_family
from polars_cyclic._models.glm.inference import CentredGLM
from polars_cyclic._models.glm.support import build_support_error

BATCH_ELEMENT_COUNT = 2_000_000
MAX_BATCH_ROW_COUNT = 250_000
MAX_LOG_MEAN = 36


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMPredictionBatch:
    keys: pl.DataFrame
    """The columns that are passed through or grouped by."""
    frame: pl.DataFrame
    rows: UniqueRows
    x: Array
    """The intercept and the centred design columns, of shape (coefficients, rows)."""
    eta: Array
    limits: Array
    """±inf in the rows of a level whose coefficient is infinite, and otherwise 0."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMPredictionInput:
    """A fitted model and the rows to apply it to."""

    columns: GLMColumns
    model: CentredGLM
    data: pl.DataFrame | pl.LazyFrame
    is_new_data: bool = True

    @property
    def family(self) -> Family:
        return create_family(self.columns.family, self.model.alpha)

    def iter_batches(
        self, roles: Sequence[str], keys: Mapping[str, pl.Expr]
    ) -> Iterator[GLMPredictionBatch]:
        """Yield validated batches with the design columns, the given `roles` and the `keys`."""
        model, schema = self.model, get_schema(self.data)
        read_plan = build_glm_read_plan(
            replace(self.columns, design=model.design),
            self.data,
            schema,
            roles,
            new=self.is_new_data,
        )
        nonempty_rows, row_count = drop_empty_rows(self.data, schema, read_plan.required_column)
        selection = {"row": pl.lit(0, pl.Int8), **read_plan.raw_columns, **keys}
        batch_size = min(BATCH_ELEMENT_COUNT // (len(model.centre) + 1), MAX_BATCH_ROW_COUNT)
        batches = iter_batches(select_per_row(nonempty_rows, selection), self.data, batch_size)
        for raw in track_items(batches, -(-row_count // batch_size), "rows"):
            frame, report = read_plan.derive_columns(raw.drop(*keys))
            read_plan.require_valid([report])
            rows = build_unique_rows(frame, model.design)
            x = np.ones((len(model.centre) + 1, frame.height))
            x[1:] = model.design.build_matrix(rows.values, frame.height) - model.centre[:, None]
            x = x[int(not model.has_intercept) :]
            limits = model.support.compute_limits(model.design, rows)
            if np.isnan(limits).any():
                raise build_support_error(model.design, raw.filter(np.isnan(limits)))
            eta = model.estimates.values @ x + rows.offset + limits
            if self.columns.family in LOG_LINK_FAMILIES and (eta > MAX_LOG_MEAN).any():
                overflow_count = format_count(int((eta > MAX_LOG_MEAN).sum()), "row")
                raise DataError(
                    f"the predicted count exceeds 10^15 in {overflow_count}",
                    "their covariates or offset lie far outside those of the fit",
                )
            yield GLMPredictionBatch(
                keys=raw.select(*keys), frame=frame, rows=rows, x=x, eta=eta, limits=limits
            )

    def build_result(
        self,
        names: Sequence[str],
        result_schema: Mapping[str, pl.DataType],
        iter_tables: Callable[[], Iterator[pl.DataFrame]],
    ) -> Any:
        """Return the input columns `names` followed by the results; lazy if the input is.

        An input column with the name of a result gets a trailing underscore.
        """
        schema = get_schema(self.data)
        taken = [*result_schema, *schema]
        passthrough_schema = {
            make_unique_name(name, taken) if name in result_schema else name: schema[name]
            for name in names
        }
        output_schema = pl.Schema(passthrough_schema | dict(result_schema))

        def iter_renamed_tables() -> Iterator[pl.DataFrame]:
            with track_progress("predict"):
                for table in iter_tables():
                    yield pl.DataFrame(dict(zip(output_schema, table.get_columns(), strict=True)))

        return create_lazy_source(iter_renamed_tables, output_schema, self.data)
