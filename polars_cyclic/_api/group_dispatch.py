"""Calling a method of each group's fit, and combining the results."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from polars_cyclic._api.fit import Fit
from polars_cyclic._api.history_argument import GroupHistory, HistoryLike, get_history_spec
from polars_cyclic._data.groups import AnyFrame, GroupKey, split_frame, split_history
from polars_cyclic._errors import ArgumentError, CyclicError, DataError, build_row_error
from polars_cyclic._execution.config import get_config
from polars_cyclic._execution.progress import track_items, track_progress
from polars_cyclic._execution.session import ROW_NUMBER, collect_query, drop_empty_rows
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._frames import (
    FrameLike,
    create_lazy_source,
    get_schema,
    iter_batches,
    make_unique_name,
    require_columns,
    select_column,
    translate_polars_errors,
)
from polars_cyclic._models.fitted_event_model import FittedEventModel
from polars_cyclic._models.fitted_groups import FittedGroups
from polars_cyclic._prediction.driver import Prediction, PredictOptions, predict_total

_BATCH_ROWS = 1_000_000

type RowFunction = Callable[[GroupKey, AnyFrame], AnyFrame]
"""Computes a result from the key of a group and rows of that group."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupDispatcher[F: Fit]:
    groups: FittedGroups[Any]
    fit_class: type[F]
    histories: Mapping[GroupKey, GroupHistory] = field(default_factory=dict)
    """Each group's `history` argument."""

    @cached_property
    def fits(self) -> dict[GroupKey, F]:
        return dict(zip(self.groups.keys, map(self.fit_class, self.groups.models), strict=True))

    def bind_method(self, name: str, *args: Any, **options: Any) -> Callable[..., Any]:
        """Return a function of a key and further options that calls that group's method.

        An option that is None is not passed, so that each model applies its own default. An
        iterator is consumed once, for all groups.
        """
        options = {
            option: list(value) if isinstance(value, Iterator) else value
            for option, value in options.items()
            if value is not None
        }
        class_name = self.fit_class.__name__
        if (method := getattr(self.fit_class, name, None)) is None:
            raise ArgumentError(f"these groups are {class_name}s, which have no {name}()")
        try:
            inspect.signature(method).bind_partial(None, *args, **options)
        except TypeError as error:
            raise ArgumentError(f"{class_name}.{name}(): {error}") from None

        def call_method(key: GroupKey, **group_options: Any) -> Any:
            if key in self.histories:
                group_options["history"] = self.histories[key]
            try:
                return method(self.fits[key], *args, **options | group_options)
            except CyclicError as error:
                error.args = (f"in the group {self.format_key(key)}: {error}",)
                raise

        return call_method

    def bind_history(self, history: HistoryLike) -> Self:
        """Return a dispatcher that passes each group its own part of `history`."""
        self._require_event_models("history")
        with closing(SpillDirectory(get_config())) as spill:
            specs = split_history(get_history_spec(history), self.groups.by, spill)
        if not specs:
            raise DataError("the history has no exposure")
        if unknown := [key for key in specs if key not in self.fits]:
            raise DataError(
                f"the history has the group {self.format_key(unknown[0])}, which has no fit",
                "see failures()",
            )
        return replace(self, histories={key: GroupHistory(spec) for key, spec in specs.items()})

    def predict_total(self, frame: FrameLike, time_covariates: FrameLike, **arguments: Any) -> Any:
        """Sum the groups' forecasts. Without `frame`, each group has one new subject."""
        self._require_event_models("total")
        given = {name: value for name, value in arguments.items() if value is not None}
        options = PredictOptions(total=True, **given)
        if frame is None:
            frame = self.prepend_keys(self.groups.keys, [1] * len(self.fits), pl.DataFrame())
        data = self._convert_rows(frame)

        def build_prediction(key: GroupKey, rows: AnyFrame) -> Prediction:
            history = get_history_spec(self.histories[key]) if key in self.histories else None
            model = self._models[key].bind_time_covariates(time_covariates)
            return Prediction.from_frame(model, rows, replace(options, history=history))

        def produce_batches() -> Iterator[pl.DataFrame]:
            return predict_total([build_prediction(*group) for group in self._split_rows(data)])

        schema = build_prediction(self.groups.keys[0], data).result_schema
        return create_lazy_source(produce_batches, schema, data)

    @cached_property
    def _models(self) -> dict[GroupKey, FittedEventModel]:
        return dict(zip(self.groups.keys, self.groups.models, strict=True))

    def _require_event_models(self, option: str) -> None:
        if not isinstance(self.groups.models[0], FittedEventModel):
            raise ArgumentError(f"`{option}` is for rate and intensity fits without `strata`")

    def stack_results(self, name: str, *args: Any, **options: Any) -> pl.DataFrame:
        """Concatenate every group's result, after the key columns."""
        call_method = self.bind_method(name, *args, **options)
        with track_progress(name):
            keys = track_items(self.fits, len(self.fits), "groups")
            return self.concat_tables({key: call_method(key) for key in keys})

    def chain_scans(self, name: str, *, has_keys: bool, **options: Any) -> pl.LazyFrame:
        """Stream every group's lazy result, after the key columns unless it `has_keys`."""
        scan = self.bind_method(name, **options)

        def add_keys(key: GroupKey, table: pl.DataFrame) -> pl.DataFrame:
            return table if has_keys else self.prepend_keys([key], [table.height], table)

        def produce_batches() -> Iterator[pl.DataFrame]:
            for key in self.fits:
                plan = scan(key)
                yield from (add_keys(key, rows) for rows in iter_batches(plan, plan, _BATCH_ROWS))

        first = self.groups.keys[0]
        schema = add_keys(first, pl.DataFrame(schema=get_schema(scan(first)))).schema
        result: pl.LazyFrame = create_lazy_source(produce_batches, schema, pl.LazyFrame())
        return result

    def stack_row_results(self, compute: RowFunction, frame: FrameLike) -> pl.DataFrame:
        """Concatenate the result for each group's rows of `frame`, after the key columns."""
        groups = self._split_rows(self._convert_rows(frame))
        tables = {key: _collect_table(compute(key, rows)) for key, rows in groups}
        if not tables:
            raise DataError("the frame has no rows")
        return self.concat_tables(tables)

    def map_groups(self, compute: RowFunction, frame: FrameLike) -> Any:
        """Concatenate results that contain the key columns, in key order. Lazy for a LazyFrame."""
        data = self._convert_rows(frame)

        def produce_batches() -> Iterator[pl.DataFrame]:
            return (_collect_table(compute(key, rows)) for key, rows in self._split_rows(data))

        return create_lazy_source(produce_batches, self._get_result_schema(compute, data), data)

    def map_rows(self, compute: RowFunction, frame: FrameLike) -> Any:
        """Combine results that extend their input rows, in input order. Lazy for a LazyFrame."""
        data = self._convert_rows(frame)

        def produce_batches() -> Iterator[pl.DataFrame]:
            rows, _ = drop_empty_rows(data, get_schema(data), self.groups.by[0])
            for batch in iter_batches(rows, data, _BATCH_ROWS):
                groups = self._split_rows(batch.with_row_index(ROW_NUMBER))
                if tables := [
                    _collect_table(compute(key, group_rows)) for key, group_rows in groups
                ]:
                    yield pl.concat(tables).sort(ROW_NUMBER, maintain_order=True).drop(ROW_NUMBER)

        return create_lazy_source(produce_batches, self._get_result_schema(compute, data), data)

    def concat_tables(self, tables: Mapping[GroupKey, pl.DataFrame]) -> pl.DataFrame:
        row_counts = [table.height for table in tables.values()]
        stacked = pl.concat(tables.values(), how="diagonal_relaxed")
        return self.prepend_keys(list(tables), row_counts, stacked)

    def prepend_keys(
        self, keys: Sequence[GroupKey], row_counts: Sequence[int], table: pl.DataFrame
    ) -> pl.DataFrame:
        """Prepend the key columns to `table`, whose next `row_counts[i]` rows are of `keys[i]`."""
        key_indices, columns = np.repeat(np.arange(len(keys)), row_counts), {}
        # The fitted keys determine the dtype where a loaded model has no schema.
        all_keys = keys if self.groups.schema else (*keys, *self.groups.keys)
        for index, name in enumerate(self.groups.by):
            dtype = self.groups.schema[name] if self.groups.schema else None
            values = [key[index] for key in all_keys]
            column = pl.Series(values, dtype=dtype, strict=False).gather(key_indices)
            columns[make_unique_name(name, table.columns)] = column
        return pl.DataFrame(columns | table.to_dict())

    def format_key(self, key: GroupKey) -> str:
        pairs = zip(self.groups.by, key, strict=True)
        return ", ".join(f"{name}={value!r}" for name, value in pairs)

    def _convert_rows(self, frame: FrameLike) -> AnyFrame:
        data: AnyFrame = self.groups.models[0].convert_prediction_rows(frame)
        require_columns(get_schema(data), self.groups.by)
        return data

    def _get_result_schema(self, compute: RowFunction, data: AnyFrame) -> pl.Schema:
        return get_schema(compute(self.groups.keys[0], data.lazy()))

    def _split_rows(self, data: AnyFrame) -> Iterator[tuple[GroupKey, AnyFrame]]:
        with closing(SpillDirectory(get_config())) as spill:
            for key, rows in split_frame(data, self.groups.by, spill):
                if key not in self.fits:
                    keys = collect_query(
                        rows.lazy().select(map(select_column, self.groups.by)), rows
                    )
                    raise build_row_error("there is no fit for this group", keys, "see failures()")
                yield key, rows


def _collect_table(table: AnyFrame) -> pl.DataFrame:
    with translate_polars_errors():
        return table.collect() if isinstance(table, pl.LazyFrame) else table
