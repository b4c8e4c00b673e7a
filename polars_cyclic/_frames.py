"""Convert user frames to Polars, select columns by exact name, and hash rows."""

import contextvars
import difflib
import math
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from polars_cyclic._categoricals import convert_arrow_table, convert_pandas_frame
from polars_cyclic._errors import ArgumentError, DataError, LimitError
lazy from polars_cyclic._plans import pickle_portably

type FrameLike = Any
"""A Polars frame, a list of LazyFrames, a PyArrow table or dataset, or a pandas frame."""
type IntoColumn = str | pl.Expr

_FULL_PRECISION_COLUMNS = ("id", "time", "start", "stop")


def convert_to_polars(frame: FrameLike, *, dates: bool = False) -> pl.DataFrame | pl.LazyFrame:
    """Return a Polars frame. With `dates`, pandas columns of midnights become Date columns."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame
    if isinstance(frame, list | tuple) and {type(item) for item in frame} == {pl.LazyFrame}:
        partitions: list[pl.LazyFrame] = list(frame)
        return pl.concat(partitions) if len(partitions) > 1 else partitions[0]
    if type(frame).__module__.startswith("pyarrow") and hasattr(frame, "scanner"):
        return pl.scan_pyarrow_dataset(frame, allow_pyarrow_filter=False)
    if hasattr(frame, "__arrow_c_stream__"):
        try:
            with translate_polars_errors():
                data = _convert_arrow_stream(frame)
        except (TypeError, ValueError) as error:
            hint = "select the columns that are needed, each with its own name and one type"
            raise DataError(f"Polars could not convert the frame: {error}", hint) from error
        return convert_midnight_columns(data) if dates and is_pandas(frame) else data
    raise ArgumentError(
        f"expected a Polars, PyArrow or pandas frame, not a {type(frame).__name__}",
        "open a file with pl.scan_parquet or pl.scan_csv, or build a pl.DataFrame",
    )


def _convert_arrow_stream(frame: FrameLike) -> pl.DataFrame:
    if is_pandas(frame) and frame.ndim == 2:
        return convert_pandas_frame(frame)
    if type(frame).__module__.startswith("pyarrow") and hasattr(frame, "schema"):
        return convert_arrow_table(frame)
    return pl.DataFrame(frame)


def is_pandas(frame: FrameLike) -> bool:
    return type(frame).__module__.startswith("pandas")


def convert_midnight_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(map(convert_midnights_to_dates, frame))


def convert_midnights_to_dates(times: pl.Series) -> pl.Series:
    is_datetime = isinstance(times.dtype, pl.Datetime)
    return times.dt.date() if is_datetime and (times.dt.time().to_physical() == 0).all() else times


def collect_if_eager(result: pl.LazyFrame, source: object) -> Any:
    """Return `result` if `source` is a LazyFrame, and otherwise collect it."""
    if isinstance(source, pl.LazyFrame):
        return result
    with translate_polars_errors():
        return result.collect(engine="in-memory")


def select_column(name: str) -> pl.Expr:
    """Select the column `name`, even if `pl.col` would read it as a wildcard or a regex."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$")
    return pl.col(name)


def normalize_names(names: str | Sequence[str] | None) -> list[str]:
    if names is not None and not isinstance(names, Iterable):
        raise ArgumentError(f"expected column names, not {names}", "add it with with_columns first")
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def get_schema(frame: pl.DataFrame | pl.LazyFrame) -> pl.Schema:
    with translate_polars_errors():
        return frame.collect_schema()


def require_columns(
    schema: pl.Schema,
    names: Iterable[str],
    table: str = "the frame",
    default_hint: str | None = None,
) -> None:
    """Raise for a missing column. `default_hint` applies if the schema suggests no cause."""
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"expected a column name, not {name!r}")
        if name not in schema:
            available_names = ", ".join(map(repr, schema.names()[:20]))
            raise DataError(
                f"{table} has no column {name!r}; it has {available_names}",
                _suggest_column(name, schema) or default_hint or "check the column name",
            )


def diagnose_separators(schema: pl.Schema) -> str | None:
    """Return a hint if the column names show that a CSV file was split at the wrong characters."""
    for name in schema:
        if "\r" in name:
            return r'lines end in a carriage return: pl.scan_csv(..., eol_char="\r")'
        if separator := re.search(r"[;\t|]", name):
            return f"the file has another separator: pl.scan_csv(..., separator={separator[0]!r})"
    return None


def _suggest_column(name: str, schema: pl.Schema) -> str | None:
    if hint := diagnose_separators(schema):
        return hint
    normalized_names = {candidate.strip().casefold(): candidate for candidate in schema}
    # Among short names, one changed letter usually makes another word: "start" and "state".
    cutoff = 0.85 if len(name) < 6 else 0.75
    if matches := difflib.get_close_matches(name.casefold(), normalized_names, n=1, cutoff=cutoff):
        return f"did you mean {normalized_names[matches[0]]!r}?"
    first_name, *other_names = schema.names() or [""]
    is_untitled = [re.fullmatch(r"|_duplicated_\d+|Unnamed: \d+", other) for other in other_names]
    has_title = all(is_untitled) and (other_names or not first_name.isidentifier())
    if has_title or sum(map(bool, is_untitled)) > 1:
        return "if the file has a title above its header, use pl.scan_csv(..., skip_rows=1)"
    return None


def make_unique_name(name: str, used_names: Iterable[str]) -> str:
    """Append underscores to `name` until it is not in `used_names`."""
    used_names = set(used_names)
    while name in used_names:
        name += "_"
    return name


@contextmanager
def translate_polars_errors() -> Iterator[None]:
    """Raise Polars and I/O errors as `DataError`."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        if re.search(r"polars\[rt64\]|from `u128` to `u32` failed in column '_POLARS", str(error)):
            raise LimitError(
                "the data have more than 4,294,967,295 rows, the limit of Polars' default runtime",
                'install the 64-bit runtime: pip install "polars[rt64]"',
            ) from error
        raise DataError(f"Polars could not read the data: {error}") from error


def estimate_row_bytes(schema: pl.Schema) -> int:
    return sum(24 if dtype == pl.String else 8 for dtype in schema.dtypes())


def select_per_row(frame: pl.LazyFrame, columns: Mapping[str, pl.Expr]) -> pl.LazyFrame:
    """Select `columns`, keeping the row count even if every expression is a literal."""
    temporary_columns = {f"polars_cyclic {name}": values for name, values in columns.items()}
    return frame.with_columns(**temporary_columns).select(
        **dict(zip(columns, temporary_columns, strict=True))
    )


def iter_batches(
    plan: pl.LazyFrame, source: pl.DataFrame | pl.LazyFrame, batch_size: int
) -> Iterator[pl.DataFrame]:
    """Yield the result of `plan` over `source` in ordered batches, at least one."""
    with translate_polars_errors():
        if isinstance(source, pl.DataFrame):
            batches = plan.collect(engine="in-memory").iter_slices(batch_size)
        else:
            batches = iter(plan.collect_batches(chunk_size=batch_size))
        yield next(batches, pl.DataFrame(schema=plan.collect_schema()))
        yield from batches


def create_lazy_source(
    produce_batches: Callable[[], Iterable[pl.DataFrame]], schema: pl.Schema, source: object
) -> Any:
    """Return the batches as a streaming LazyFrame if `source` is lazy, else as a DataFrame."""
    if not isinstance(source, pl.LazyFrame):
        return pl.concat([pl.DataFrame(schema=schema), *produce_batches()])
    return register_io_source(_BatchScanner(produce_batches), schema=schema)


class _BatchScanner:
    """A Polars I/O source. Polars calls it on its own threads, so it restores the context."""

    def __init__(self, produce_batches: Callable[[], Iterable[pl.DataFrame]]) -> None:
        self._produce_batches, self._context = produce_batches, contextvars.copy_context()

    def __call__(
        self, names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        context, remaining_rows = self._context.copy(), math.inf if limit is None else limit
        batches = iter(context.run(self._produce_batches))
        try:
            while remaining_rows > 0 and (batch := context.run(next, batches, None)) is not None:
                batch = batch if batch.height <= remaining_rows else batch.head(int(remaining_rows))
                remaining_rows -= batch.height
                batch = batch if predicate is None else batch.filter(predicate)
                yield batch if names is None else batch.select(map(select_column, names))
        finally:
            context.run(getattr(batches, "close", tuple))

    def __getstate__(self) -> bytes:
        return pickle_portably(self._produce_batches)

    def __setstate__(self, state: bytes) -> None:
        # A context cannot be pickled, so the receiver's applies.
        self._produce_batches, self._context = pickle.loads(state), contextvars.copy_context()


def group_rows(keys: pl.DataFrame) -> tuple[pl.DataFrame, Any]:
    """Return the sorted distinct rows, and an array of each row's index among them."""
    distinct = keys.unique().sort(keys.columns, nulls_last=True)
    indexed_groups = distinct.with_row_index("polars_cyclic index")
    joined = keys.join(
        indexed_groups, keys.columns, "left", nulls_equal=True, maintain_order="left"
    )
    return distinct, joined["polars_cyclic index"].cast(pl.Int64).to_numpy()


def hash_rows(rows: pl.DataFrame) -> pl.Series:
    """Return row hashes that are stable across reads and processes.

    A float aggregate may differ in its last digits between reads, and a Categorical in its codes.
    """
    stable_dtypes = {
        name: pl.String if dtype == pl.Categorical else pl.Float32
        for name, dtype in rows.schema.items()
        if dtype == pl.Categorical or (dtype == pl.Float64 and name not in _FULL_PRECISION_COLUMNS)
    }
    stable_columns = (series.cast(stable_dtypes.get(series.name, series.dtype)) for series in rows)
    return pl.DataFrame(list(stable_columns)).hash_rows() if stable_dtypes else rows.hash_rows()


def compute_fingerprint(tables: Iterable[pl.DataFrame]) -> int:
    """Return an order-independent hash of the rows, additive over blocks modulo 2**64."""
    return sum(int(hash_rows(table).to_numpy().sum()) for table in tables) % 2**64
