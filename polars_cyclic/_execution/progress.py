"""One progress bar for each long call."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

lazy from tqdm.auto import tqdm

from polars_cyclic._execution.config import get_config

DELAY_SECONDS = 2.0


@dataclass(kw_only=True)
class _ProgressState:
    label: str
    start_time: float = field(default_factory=time.monotonic)
    bar: Any = None
    is_tracking: bool = False


_PROGRESS_STATE: ContextVar[_ProgressState | None] = ContextVar(
    "polars_cyclic_progress", default=None
)


@contextmanager
def track_progress(label: str) -> Iterator[None]:
    """Time the enclosed passes together, so that many short passes also show a bar."""
    if _PROGRESS_STATE.get() is not None or not get_config().progress:
        yield
        return
    state = _ProgressState(label=label)
    token = _PROGRESS_STATE.set(state)
    try:
        yield
    finally:
        _PROGRESS_STATE.reset(token)
        if state.bar is not None:
            state.bar.close()


def track_items[T](items: Iterable[T], total: int | None, step: str) -> Iterator[T]:
    """Yield `items`, counting them on the bar of `track_progress`, unless an outer loop does."""
    state = _PROGRESS_STATE.get()
    if state is None or state.is_tracking:
        yield from items
        return
    state.is_tracking, is_displayed = True, False
    try:
        for completed_count, item in enumerate(items, 1):
            yield item
            if time.monotonic() - state.start_time >= DELAY_SECONDS:
                if not is_displayed:
                    _display_bar(state, total, step)
                    is_displayed = True
                state.bar.update(completed_count - getattr(state.bar, "n", 0))
    finally:
        state.is_tracking = False


def _display_bar(state: _ProgressState, total: int | None, step: str) -> None:
    label = f"{state.label}: {step}"
    if state.bar is None:
        state.bar = tqdm(desc=label, total=total, disable=None, leave=False)
    else:
        state.bar.set_description(label, refresh=False)
        state.bar.reset(total)
