"""One fitted model for each group of the data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from polars_cyclic._data.groups import AnyFrame, GroupKey, split_frame, split_history
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.time_columns import resolve_dates
from polars_cyclic._errors import DataError, ErrorCode, FitError
from polars_cyclic._execution.config import get_config
from polars_cyclic._execution.progress import track_items, track_progress
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._frames import get_schema, normalize_names, require_columns
from polars_cyclic._models.fitted_model import FittedModel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedGroups[Model: FittedModel]:
    """The state of a `GroupedFit`. `models[i]` is the model of the group `keys[i]`."""

    by: tuple[str, ...]
    keys: tuple[GroupKey, ...]
    models: tuple[Model, ...]
    failures: tuple[tuple[GroupKey, str], ...]
    """The key and the error message of each group that has no model."""
    failure_causes: tuple[tuple[ErrorCode, str], ...]
    """The `code` and the `summary` of each of those errors."""
    schema: pl.Schema | None = None
    """The dtypes of the `by` columns."""

    def materialize_cache(self) -> Self:
        return replace(self, models=tuple(model.materialize_cache() for model in self.models))


def fit_history_groups[Model: FittedModel](
    fit_group: Callable[[EventHistorySpec], Model],
    history_spec: EventHistorySpec,
    by: str | Sequence[str],
    fit_batch: Callable[[Sequence[EventHistorySpec]], Mapping[int, Model]] | None = None,
) -> FittedGroups[Model]:
    """Fit each group of a history.

    `fit_batch` fits any subset of the groups at once, and returns their models by group index.
    """
    names = tuple(normalize_names(by))
    with closing(SpillDirectory(get_config())) as spill:
        specs = split_history(resolve_dates(history_spec), names, spill)
        batch_models = fit_batch(list(specs.values())) if fit_batch and specs else {}
        schema = get_schema(history_spec.exposure_rows)
        return _fit_groups(fit_group, specs, by=names, schema=schema, batch_models=batch_models)


def fit_frame_groups[Model: FittedModel](
    fit_group: Callable[[AnyFrame], Model], frame: AnyFrame, by: str | Sequence[str]
) -> FittedGroups[Model]:
    """Fit each group of a frame's rows."""
    names, schema = tuple(normalize_names(by)), get_schema(frame)
    require_columns(schema, names)
    with closing(SpillDirectory(get_config())) as spill:
        groups = dict(split_frame(frame, names, spill))
        return _fit_groups(fit_group, groups, by=names, schema=schema, batch_models={})


def _fit_groups[Data, Model: FittedModel](
    fit_group: Callable[[Data], Model],
    groups: Mapping[GroupKey, Data],
    *,
    by: tuple[str, ...],
    schema: pl.Schema,
    batch_models: Mapping[int, Model],
) -> FittedGroups[Model]:
    models, failures, causes = {}, [], []
    with track_progress("fit"):
        for index, (key, data) in track_items(enumerate(groups.items()), len(groups), "groups"):
            try:
                models[key] = batch_models[index] if index in batch_models else fit_group(data)
            except (DataError, FitError) as error:
                failures.append((key, str(error)))
                causes.append((error.code, error.summary))
    if not models:
        first_failure = "".join(f"; in {key}: {error}" for key, error in failures[:1])
        raise FitError(f"no group could be fitted{first_failure}")
    return FittedGroups(
        by=by,
        keys=tuple(models),
        models=tuple(models.values()),
        failures=tuple(failures),
        failure_causes=tuple(causes),
        schema=pl.Schema({name: schema[name] for name in by}),
    )
