"""Groups of spells, from the passthrough columns of a history."""

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.validation import reject_spelling_variants
from polars_cyclic._frames import group_rows


def collect_groups(dataset: Dataset) -> pl.DataFrame:
    """Return the sorted distinct values of the passthrough columns, if there are any."""
    if not (names := dataset.read_plan.model_columns.passthrough_columns):
        return pl.DataFrame()
    groups = group_rows(pl.concat(dataset.blocks.map(_list_groups)))[0]
    _limits.LEVELS.check_count(groups.height, f"is {names[0]!r} an id or a number?")
    groups = groups.rename(dict(zip(groups.columns, names, strict=True)))
    reject_spelling_variants(groups)
    return groups


def encode_groups(block: EventBlock, data: EventTypeData, groups: pl.DataFrame) -> Array:
    """Return each spell's row index in `groups`."""
    if not groups.height:
        return np.zeros(len(data.start), np.intp)
    keys = _select_keys(block, data)
    keys = keys.rename(dict(zip(keys.columns, groups.columns, strict=True)))
    return np.asarray(group_rows(pl.concat([groups, keys]))[1][groups.height :])


def _select_keys(block: EventBlock, data: EventTypeData) -> pl.DataFrame:
    assert block.passthrough is not None
    # A Categorical's codes differ between processes.
    return block.passthrough[np.asarray(data.row)].drop("id").cast({pl.Categorical: pl.String})


def _list_groups(block: EventBlock) -> pl.DataFrame:
    return pl.concat(_select_keys(block, data).unique() for data in block.distinct_exposures)
