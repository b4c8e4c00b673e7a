"""Keep what a fit read, so that its summaries need no second read."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import polars as pl

from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._execution.config import get_config

MAX_RETAINED_BYTES = 256 << 20
_RETAINED_BUDGET_FRACTION = 1 / 8


def get_retention_limit() -> float:
    """Return the bytes that one call may keep in memory after it returns."""
    return min(MAX_RETAINED_BYTES, get_config().budget * _RETAINED_BUDGET_FRACTION)


def count_array_bytes(root: object) -> int:
    """Return the size of the distinct arrays in nested sequences and records of this package."""
    byte_count, pending, visited = 0, [root], set()
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, np.ndarray):
            byte_count += value.nbytes
        elif isinstance(value, pl.Series | pl.DataFrame):
            byte_count += int(value.estimated_size())
        elif isinstance(value, list | tuple):
            pending += value
        elif type(value).__module__.startswith("polars_cyclic"):
            pending += getattr(value, "__dict__", {}).values()
    return byte_count


@dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot:
    """A dataset whose only block is in memory. It outlives the dataset's context."""

    dataset: Any
    block: Any
    design_width: int
    byte_count: int

    @staticmethod
    def from_dataset(dataset: Any, max_bytes: float) -> Snapshot | None:
        block = dataset.blocks.get_resident_block()
        if block is None or (byte_count := count_array_bytes(block)) > max_bytes:
            return None
        return Snapshot(
            dataset=replace(dataset, blocks=None),
            block=block,
            design_width=dataset.design_width,
            byte_count=byte_count,
        )


@dataclass(eq=False, kw_only=True)
class RetainedRead:
    """One read of a source. It is empty in a pickle.

    Whatever can be computed again is kept only for the most recently used read, so that a list of
    fits does not accumulate it: `derived`, and the snapshot of a source that is not lazy.
    """

    is_lazy: bool
    dataset: Any = None
    """The validated blocks of a lazy source, while they are open."""
    snapshot: Snapshot | None = None
    derived: Any = None
    """A model's intermediate result, which its summaries share."""
    _most_recent: ClassVar[weakref.ref[RetainedRead] | None] = None

    def __reduce__(self) -> tuple[Callable[[], RetainedRead], tuple[()]]:
        return partial(RetainedRead, is_lazy=self.is_lazy), ()

    @property
    def is_available(self) -> bool:
        """Whether the rows can be opened without reading a lazy source."""
        return not self.is_lazy or self.dataset is not None or self.snapshot is not None

    def keep_snapshot(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            self._mark_most_recent()
        self.snapshot = snapshot

    def keep_derived(self, value: object) -> None:
        """Keep `value`, if it is within the limit together with the snapshot."""
        snapshot = self.snapshot
        if snapshot and count_array_bytes((snapshot.block, value)) <= get_retention_limit():
            self._mark_most_recent()
            self.derived = value

    def _mark_most_recent(self) -> None:
        reference = RetainedRead._most_recent
        previous = None if reference is None else reference()
        if previous is not None and previous is not self:
            previous.derived = None
            previous.snapshot = previous.snapshot if previous.is_lazy else None
        RetainedRead._most_recent = weakref.ref(self)


@dataclass(eq=False, kw_only=True)
class RetentionScope:
    """Holds open the last dataset that was opened within `retain_reads`."""

    free_bytes: float
    """The size up to which a snapshot is kept."""
    read: RetainedRead
    stack: ExitStack = field(default_factory=ExitStack)
    is_in_use: bool = False
    read_count: int = 0

    def begin_read(self) -> None:
        """Release the previous read."""
        self.read.dataset = self.read.snapshot = None
        self.stack.close()
        self.read = RetainedRead(is_lazy=self.read.is_lazy)
        self.is_in_use, self.read_count = True, self.read_count + 1

    def retain_dataset(self, dataset: Any) -> Any:
        """Return `dataset` with a source that can open these blocks again."""
        self.read.keep_snapshot(Snapshot.from_dataset(dataset, self.free_bytes))
        dataset = replace(dataset, source=replace(dataset.source, retained=self.read))
        if self.read.is_lazy:
            dataset = self.read.dataset = replace(dataset, blocks=RetainedBlocks(dataset.blocks))
        return dataset


_SCOPE: ContextVar[RetentionScope | None] = ContextVar("retention_scope", default=None)


def get_retention_scope() -> RetentionScope | None:
    """Return the active scope, unless its dataset is in use."""
    scope = _SCOPE.get()
    return None if scope is None or scope.is_in_use else scope


@contextmanager
def retain_reads(free_bytes: float, *, is_lazy: bool) -> Iterator[RetentionScope]:
    """Keep the last opened dataset open until the context exits. Its snapshot outlives it."""
    scope = RetentionScope(free_bytes=free_bytes, read=RetainedRead(is_lazy=is_lazy))
    token = _SCOPE.set(scope)
    try:
        with scope.stack:
            yield scope
    finally:
        scope.read.dataset = None
        _SCOPE.reset(token)


class RetainedBlocks[T](Blocks[T]):
    """Blocks that `transform` does not release."""

    def __init__(self, blocks: Blocks[T]) -> None:
        self._blocks, self.spill = blocks, blocks.spill

    def map[R](self, function: Callable[..., R], *arguments: Any) -> Iterator[R]:
        return self._blocks.map(function, *arguments)

    def transform[R](
        self, function: Callable[..., R], *arguments: Any, keep: bool = False
    ) -> Blocks[R]:
        return self._blocks.transform(function, *arguments, keep=True)

    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._blocks.sum(function, *arguments)
