"""Assign terminal events, such as deaths, to the spells that they end."""

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.event_validation import ExposureRows
from polars_cyclic._data.matching import MergedSpells
from polars_cyclic._data.validation import RowValidator, ValidationReport


def mark_terminal_spells(
    frame: pl.DataFrame,
    rows: ExposureRows,
    spells: MergedSpells,
    unit: Array,
    read_plan: EventReadPlan,
    report: ValidationReport,
) -> Array:
    """Return a mask of the spells that end in a terminal event, which must be a subject's last."""
    validator = RowValidator(frame, read_plan.event_schema.exposure_table_name, report)
    flags = frame.get_column("terminal").to_numpy()
    validator.reject_rows(
        (flags != 0) & (flags != 1),
        "`terminal` is null, or neither 0 nor 1",
        'for status codes, pass a comparison such as terminal=pl.col("status") == 2',
    )
    is_terminal_row = (flags == 1) & ~rows.is_clipped & (rows.is_valid | (rows.stop <= rows.start))
    if read_plan.until is not None:  # a later terminal event is censored
        is_terminal_row &= frame.get_column("stop").to_numpy() <= read_plan.until
    last_spell = spells.unit.searchsorted(unit, "right") - 1
    has_spell = is_terminal_row & (last_spell >= 0)
    has_spell[has_spell] = spells.unit[last_spell[has_spell]] == unit[has_spell]
    last_stop = rows.stop.copy()
    last_stop[has_spell] = spells.stop[last_spell[has_spell]]
    validator.reject_rows(
        is_terminal_row & (last_stop > rows.stop),
        "terminal events that are followed by more exposure or events",
        "`terminal` is true only for a subject's last row; correct it or remove the later rows",
    )
    validator.reject_rows(
        is_terminal_row & (~has_spell | (last_stop < rows.stop)),
        "terminal events of subjects that are not at risk",
        "these rows have no exposure: correct their `start`, or filter them out",
    )
    is_terminal = np.zeros(len(spells.unit), bool)
    is_terminal[last_spell[is_terminal_row & validator.is_valid]] = True
    return is_terminal
