"""How the clusters of each block combine: across blocks, across two variables, and in space."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
lazy from scipy.spatial import KDTree

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks, mark_run_starts, sum_by_index
from polars_cyclic._errors import DataError

_PAIRS_PER_CHUNK = 2_000_000


@dataclass(frozen=True, kw_only=True, eq=False)
class KeyedSums:
    """The last axis of both arrays is clusters."""

    keys: Array
    sums: Array

    def merge_equal_keys(self) -> KeyedSums:
        keys, codes = encode_keys(self.keys)
        return KeyedSums(keys=keys, sums=sum_by_index(codes, self.sums, keys.shape[1]))


def encode_keys(keys: Array) -> tuple[Array, Array]:
    """Return the distinct columns of `keys`, and the index of each column among them."""
    order = np.lexsort(keys)
    is_first, codes = mark_run_starts(*keys[:, order]), np.empty(len(order), np.intp)
    codes[order] = is_first.cumsum() - 1
    return keys[:, order[is_first]], codes


@dataclass(frozen=True, kw_only=True, eq=False)
class Grouping[R]:
    """One partition of the data into clusters, reduced."""

    sign: int
    parts: list[R]
    merged: KeyedSums | None
    """The clusters' sums, if they had to be merged across blocks."""


@dataclass(frozen=True, kw_only=True)
class ClusterLayout:
    """By default each block numbers its own clusters, and no cluster lies in two blocks.

    Otherwise a block's clusters are the distinct combinations of `key_count` keys in it.
    """

    key_count: int = 0
    local_keys: tuple[int, ...] = ()
    """The keys whose clusters never lie in two blocks, such as the subject id."""
    radius: float | None = None
    """If given, the keys are coordinates, and locations closer than this are correlated."""
    time_overlap: float = 0.0
    """The share of the variance of time that lies between clusters: near 1 for time blocks."""

    @property
    def is_two_way(self) -> bool:
        return self.key_count == 2 and self.radius is None

    def _list_groupings(self) -> list[tuple[int, list[int]]]:
        """Return each grouping's sign in the meat, and its keys (Cameron, Gelbach and Miller)."""
        if self.is_two_way:
            return [(1, [0]), (1, [1]), (-1, [0, 1])]
        return [(1, list(range(self.key_count)))]

    def reduce_block[R](
        self, sums: Array, keys: Array | None, reduce: Callable[[Array], R]
    ) -> list[R | KeyedSums]:
        """Reduce one block's `sums` by cluster, as far as is possible without the other blocks."""
        if not self.key_count:
            return [reduce(sums)]
        assert keys is not None
        results: list[R | KeyedSums] = []
        for _, rows in self._list_groupings():
            merged = KeyedSums(keys=keys[rows], sums=sums).merge_equal_keys()
            results.append(reduce(merged.sums) if set(rows) & set(self.local_keys) else merged)
        return results

    def collect_blocks[R](
        self, blocks: Iterable[list[R | KeyedSums]], reduce: Callable[[Array], R]
    ) -> list[Grouping[R]]:
        """Finish the results of `reduce_block`."""
        signs = [sign for sign, _ in self._list_groupings()]
        collected: list[list[Any]] = [[] for _ in signs]
        for block in blocks:
            for parts, part in zip(collected, block, strict=True):
                parts.append(_merge_sums(parts.pop(), part) if _is_keyed(parts) else part)
        return [
            Grouping(sign=sign, parts=[reduce(parts[0].sums)], merged=parts[0])
            if _is_keyed(parts)
            else Grouping(sign=sign, parts=parts, merged=None)
            for sign, parts in zip(signs, collected, strict=True)
        ]

    def reduce_time_moments(self, moments: Array, keys: Array) -> list[Array | KeyedSums]:
        """Reduce one block's sums of 1, t and t² by cluster, for any measure t of time."""
        return self.reduce_block(moments, keys, _summarise_time_moments)

    def measure_clusters(self, blocks: Iterable[list[Array | KeyedSums]]) -> tuple[Self, int]:
        """Return this layout with its `time_overlap`, and the smaller number of clusters."""
        counts, overlaps = [], [0.0]
        for key, grouping in enumerate(self.collect_blocks(blocks, _summarise_time_moments)[:2]):
            count, weight, total, squares, between = np.sum(grouping.parts, axis=0)
            counts.append(int(count))
            if key not in self.local_keys and squares > (1 + 1e-9) * total**2 / weight:
                overlaps.append((between - total**2 / weight) / (squares - total**2 / weight))
        if self.is_two_way and min(counts) < 2:
            raise DataError(
                f"two-way clusters need two or more values of each variable; these have {counts}",
                "give `cluster` only the variable that varies",
            )
        return replace(self, time_overlap=float(np.clip(max(overlaps), 0, 1))), min(counts)

    def sum_meat(self, blocks: Iterable[list[Array | KeyedSums]]) -> Array:
        """Return the sandwich's meat, from `reduce_block(scores, keys, compute_gram_matrix)`."""
        if not self.key_count:
            return np.asarray(sum(np.asarray(block[0]) for block in blocks))
        groupings = self.collect_blocks(blocks, compute_gram_matrix)
        meat = np.asarray(sum(grouping.sign * sum(grouping.parts) for grouping in groupings))
        if self.radius is not None:
            assert groupings[0].merged is not None
            meat = meat + self.sum_neighbour_products(groupings[0].merged)
        return meat

    def sum_neighbour_products(self, locations: KeyedSums, power: int = 1) -> Array:
        """Return Σ K(g, h)^power u_g u_h' over pairs of distinct locations."""
        products = np.zeros((len(locations.sums),) * 2)
        for chunk, kernel in self._iter_kernel_rows(locations.keys.T):
            products += locations.sums[:, chunk] @ (kernel.power(power) @ locations.sums.T)
        return products

    def _iter_kernel_rows(self, points: Array) -> Iterator[tuple[slice, sparse.csr_array]]:
        """Yield rows of Conley's kernel, max(0, 1 - distance / radius), with a zero diagonal."""
        assert self.radius is not None
        tree = KDTree(points)
        pair_count = tree.count_neighbors(tree, self.radius)
        _limits.SPATIAL_PAIRS.check_count(
            pair_count, "use a smaller `radius`, or round the coordinates to merge close locations"
        )
        for chunk in iter_chunks(len(points), _PAIRS_PER_CHUNK * len(points) // pair_count):
            pairs = KDTree(points[chunk]).sparse_distance_matrix(
                tree, self.radius, output_type="ndarray"
            )
            weights = (1 - pairs["v"] / self.radius) * (pairs["i"] + chunk.start != pairs["j"])
            shape = chunk.stop - chunk.start, len(points)
            yield chunk, sparse.csr_array((weights, (pairs["i"], pairs["j"])), shape)


def compute_gram_matrix(sums: Array) -> Array:
    return np.asarray(sums @ sums.T)


def _summarise_time_moments(moments: Array) -> Array:
    between = divide_or_zero(moments[1] ** 2, moments[0]).sum()
    return np.array([np.count_nonzero(moments[0]), *moments.sum(axis=1), between])


def _is_keyed(parts: list[Any]) -> bool:
    return bool(parts) and isinstance(parts[0], KeyedSums)


def _merge_sums(first: KeyedSums, second: Any) -> KeyedSums:
    return KeyedSums(
        keys=np.concatenate([first.keys, second.keys], axis=1),
        sums=np.concatenate([first.sums, second.sums], axis=1),
    ).merge_equal_keys()
