"""Blocks as Dask futures. The scheduler spills them, moves them, and recomputes lost ones."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from polars_cyclic._execution.blocks import Blocks, format_step_name, sum_results
from polars_cyclic._execution.dask_session import DaskSession
from polars_cyclic._execution.progress import track_items
from polars_cyclic._execution.spill import SpillDirectory

_REDUCTION_FAN_IN = 4

type _Call = tuple[Callable[..., Any], tuple[Any, ...]]


class DaskBlocks[T](Blocks[T]):
    def __init__(
        self, session: DaskSession, futures: list[Any], spill: SpillDirectory, held: list[Any]
    ) -> None:
        """`held` collects the future lists of all derived blocks, for `release_all`."""
        self._session, self._futures, self.spill, self._held = session, futures, spill, held
        held.append(futures)

    def map[R](self, function: Callable[..., R], *arguments: Any) -> Iterator[R]:
        return self._fetch_in_order(deque(self._submit_calls(function, arguments)), function)

    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        futures = self._submit_calls(function, arguments)
        while len(futures) > 1:
            futures = [
                self._session.submit_task(_add_parts, *group)
                for group in itertools.batched(futures, _REDUCTION_FAN_IN, strict=False)
            ]
        (total,) = self._fetch_in_order(deque(futures), function)
        return total

    def transform[R](
        self, function: Callable[..., R], *arguments: Any, keep: bool = False
    ) -> Blocks[R]:
        futures = self._submit_calls(function, arguments)
        if not keep:
            self._futures.clear()
        return DaskBlocks(self._session, futures, self.spill, self._held)

    def release_all(self) -> None:
        """Free the workers' memory, even if a traceback still refers to some blocks."""
        for futures in self._held:
            futures.clear()

    def _submit_calls(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        call = self._session.share_value((function, arguments))
        return [self._session.submit_task(_apply_call, call, block) for block in self._futures]

    def _fetch_in_order(self, futures: deque[Any], function: Callable[..., Any]) -> Iterator[Any]:
        """Yield one result at a time, so that the client never holds them all."""
        count = len(futures)
        results = (self._session.fetch_value(futures.popleft()) for _ in range(count))
        return track_items(results, count, format_step_name(function))


def _apply_call(call: _Call, block: Any) -> Any:
    function, arguments = call
    return function(block, *arguments)


def _add_parts(*parts: Any) -> Any:
    return sum_results(parts)
