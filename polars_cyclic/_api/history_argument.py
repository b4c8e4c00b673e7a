"""`history=` arguments of fits, which cannot import the class that creates them."""

from dataclasses import dataclass
from typing import Protocol

from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._errors import ArgumentError


class HistoryLike(Protocol):
    """An `EventHistory`."""

    @property
    def _spec(self) -> EventHistorySpec: ...


@dataclass(frozen=True, eq=False)
class GroupHistory:
    """One group's part of a history."""

    _spec: EventHistorySpec


def get_history_spec(history: HistoryLike) -> EventHistorySpec:
    if not isinstance(spec := getattr(history, "_spec", None), EventHistorySpec):
        raise ArgumentError(
            f"`history` must be an EventHistory, not a {type(history).__name__}",
            "describe the log with .cyclic.events(...), as for the fit",
        )
    return spec
