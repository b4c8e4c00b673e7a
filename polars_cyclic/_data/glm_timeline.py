"""The column that puts the rows of a regression in time order, for the shocks that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import polars as pl

from polars_cyclic._data.row_order import RowOrder, detect_row_order
from polars_cyclic._design.design import Design

# Week 53 of a cycle of 52, and day 366 of a cycle of 365, are still within one cycle.
MAX_PHASE_SPAN = 1.02


@dataclass(frozen=True, kw_only=True)
class Timeline:
    term_index: int
    """A term that is built on the time column."""
    name: str
    span: tuple[float, float]
    cycle_lengths: tuple[float, ...]
    """Of the periodic terms on this column, ascending. Like `span`, they are in ticks."""
    row_order: RowOrder | None = None
    """None unless the column holds phases."""

    @property
    def has_wraps(self) -> bool:
        return self.row_order in ("ascending", "descending")


def get_time_key(term_index: int) -> str:
    return f"time{term_index}"


def list_time_terms(design: Design) -> list[int]:
    """Return the index of one term for each column that may hold times."""
    indices = {
        term.basis.column: index
        for index, term in enumerate(design.terms)
        if (basis := term.basis) and (basis.cycle or (basis.axis and basis.axis.is_calendar))
    }
    return list(indices.values())


def select_timeline(
    frame: pl.DataFrame | pl.LazyFrame, design: Design, ranges: Mapping[str, tuple[float, float]]
) -> Timeline | None:
    """Prefer dates and datetimes, then numbers that span several cycles, and then phases."""
    candidates = []
    for index in list_time_terms(design):
        basis, (first, last) = design.terms[index].basis, ranges[get_time_key(index)]
        assert basis is not None
        assert basis.axis is not None
        bases = (term.basis for term in design.terms if term.basis and term.basis.cycle)
        lengths = sorted(
            {float(b.resolved_cycle.length) for b in bases if b.column == basis.column}
        )
        timeline = Timeline(
            term_index=index, name=basis.column, span=(first, last), cycle_lengths=tuple(lengths)
        )
        if basis.axis.is_calendar:
            candidates.append((0, timeline))
        elif last - first > MAX_PHASE_SPAN * lengths[-1]:
            candidates.append((1, timeline))
        elif basis.axis.time_kind == "number":
            order = detect_row_order(frame, basis.column)
            candidates.append(
                (3 if order == "unordered" else 2, replace(timeline, row_order=order))
            )
    varying = [pair for pair in candidates if pair[1].span[0] < pair[1].span[1]]
    return min(varying, key=lambda pair: pair[0])[1] if varying else None
