"""Blocks of rows, and the maps and sums over them that every model is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._execution.progress import track_items
from polars_cyclic._execution.spill import SpillDirectory, SpilledTables, SpilledValue
from polars_cyclic._execution.threads import map_in_threads


@dataclass(frozen=True, eq=False, kw_only=True)
class PartitionPlan:
    """Frames to partition into blocks together. A block is a tuple of a part of each frame."""

    frames: Sequence[pl.DataFrame | pl.LazyFrame]
    key: str | None
    """The column whose equal values share a block. With None, any assignment is valid."""
    row_count: int
    """An upper bound on the rows of all frames."""
    estimated_bytes: float
    """The working memory that processing all rows at once would need."""
    group_column: str | None = None
    """A column of the first frame with one value for each key. Equal values share a block."""
    design_width: int = 0


class Blocks[T](ABC):
    """A sequence of blocks. Functions and their arguments must pickle, and not modify a block."""

    spill: SpillDirectory

    @abstractmethod
    def map[R](self, function: Callable[..., R], *arguments: Any) -> Iterator[R]:
        """Yield `function(block, *arguments)` for each block, in a fixed order."""

    @abstractmethod
    def transform[R](
        self, function: Callable[..., R], *arguments: Any, keep: bool = False
    ) -> Blocks[R]:
        """Return the results of `map` as blocks. Unless `keep`, these blocks are released."""

    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `sum_results` of `map`."""
        return sum_results(self.map(function, *arguments))

    def gather(self) -> list[T]:
        """Return the blocks, in this process's memory."""
        return list(self.iter_blocks())

    def iter_blocks(self) -> Iterator[T]:
        """Yield the blocks one at a time, in this process's memory."""
        return self.map(_return_block)

    def get_resident_block(self) -> T | None:
        """Return the only block, if it is in this process's memory and nothing was spilled."""
        return None


class LocalBlocks[T](Blocks[T]):
    """One block in memory, or several on disk."""

    def __init__(self, items: list[Any], spill: SpillDirectory) -> None:
        self._items = items
        self.spill = spill

    def map[R](self, function: Callable[..., R], *arguments: Any) -> Iterator[R]:
        return self._run_on_blocks(
            lambda index: function(self._load_block(index), *arguments), format_step_name(function)
        )

    def transform[R](
        self, function: Callable[..., R], *arguments: Any, keep: bool = False
    ) -> Blocks[R]:
        def transform_block(index: int) -> Any:
            item, result = self._items[index], function(self._load_block(index), *arguments)
            is_spilled = isinstance(item, SpilledValue | SpilledTables)
            if not keep:
                self._items[index] = None
                if is_spilled:
                    self.spill.remove_file(item.path)
            return self.spill.write_value(result) if is_spilled else result

        items = list(self._run_on_blocks(transform_block, format_step_name(function)))
        return LocalBlocks(items, self.spill)

    def get_resident_block(self) -> T | None:
        return self._items[0] if len(self._items) == 1 and not self.spill.is_used else None

    def _load_block(self, index: int) -> Any:
        item = self._items[index]
        return item.load() if isinstance(item, SpilledValue | SpilledTables) else item

    def _run_on_blocks[R](self, task: Callable[[int], R], step_name: str) -> Iterator[R]:
        count = len(self._items)
        results = map(task, range(count)) if count == 1 else map_in_threads(task, range(count))
        return track_items(results, count, step_name)


@dataclass(frozen=True, eq=False, kw_only=True)
class BinnedSums:
    """One block's sums over many bins: dense, or sparse if it has values in few of them."""

    values: Array
    bins: Array | None
    """The bin of each value; None if `values` has a column for every bin."""

    @staticmethod
    def from_values(bins: Array, values: Array, size: int) -> BinnedSums:
        if size <= 3 * len(bins) + 1_000:
            return BinnedSums(values=sum_by_index(bins, values, size), bins=None)
        return BinnedSums(values=values, bins=bins)

    def add_to(self, sums: Array, sign: int = 1) -> None:
        operation = np.add if sign > 0 else np.subtract
        if self.bins is None:
            operation(sums, self.values, out=sums)
            return
        for row in np.ndindex(sums.shape[:-1]):
            operation.at(sums[row], self.bins, self.values[row])


def sum_results(parts: Iterable[Any]) -> Any:
    """Add values that support `+`, or nested tuples of them element by element."""
    result = None
    for part in parts:
        result = part if result is None else _add_results(result, part)
    return result


def format_step_name(function: Callable[..., Any]) -> str:
    return function.__name__.strip("_").replace("_", " ")


def _add_results(left: Any, right: Any) -> Any:
    if not isinstance(left, tuple):
        return left + right
    sums = [_add_results(*pair) for pair in zip(left, right, strict=True)]
    return left._make(sums) if hasattr(left, "_make") else tuple(sums)


def _return_block[T](block: T) -> T:
    return block
