"""An event model's residuals: all in one frame, or streamed a block of subjects at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import polars as pl

from polars_cyclic._data.source import DataSource
from polars_cyclic._data.subject_ids import cast_ids_to_common_dtype
from polars_cyclic._frames import create_lazy_source, get_schema
from polars_cyclic._models.fitted_model import create_missing_data_error

MARTINGALE_DTYPES: dict[str, pl.DataType] = dict.fromkeys(
    ["observed", "expected", "residual"], pl.Float64()
)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualTable:
    source: DataSource | None
    iter_rows: Callable[[], Iterator[pl.DataFrame]]
    """Reads the source, and yields the working rows of each block."""
    dtypes: dict[str, pl.DataType]
    """The working columns after `id`."""
    format_rows: Callable[[pl.DataFrame], pl.DataFrame]
    """Sorts and labels the working rows of any set of whole subjects."""

    def collect(self) -> pl.DataFrame:
        return self.format_rows(pl.concat(self.iter_rows()))

    def scan(self) -> pl.LazyFrame:
        columns = (pl.Series(name, dtype=dtype) for name, dtype in self.dtypes.items())
        schema = self.format_rows(self._build_empty_ids().hstack(list(columns))).schema
        residuals: pl.LazyFrame = create_lazy_source(self._iter_tables, schema, pl.LazyFrame())
        return residuals

    def _iter_tables(self) -> Iterator[pl.DataFrame]:
        for rows in self.iter_rows():
            yield self.format_rows(rows)

    def _build_empty_ids(self) -> pl.DataFrame:
        if self.source is None:
            raise create_missing_data_error("scan_residuals")
        spec = self.source.reader.history_spec
        if (name := spec.event_schema.id) is None:
            return pl.DataFrame(schema={"id": pl.Int8})
        dtypes = [get_schema(frame)[name] for frame in (spec.exposure_rows, spec.events)]
        ids = next(cast_ids_to_common_dtype(name, dtypes))
        return pl.DataFrame(schema={name: dtypes[0]}).select(id=ids)
