"""The deduplicated rows of a regression: validated as frames, then converted to arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, search_sorted, sort_unique
from polars_cyclic._data.clustering import KEY_ROLES, read_cluster_keys
from polars_cyclic._data.deduplication import COPIES, merge_equal_rows
from polars_cyclic._data.glm_plan import GLMReadPlan, get_cycle_key
from polars_cyclic._data.glm_timeline import Timeline, get_time_key
from polars_cyclic._data.model_columns import GLMColumns
from polars_cyclic._data.validation import ValidationReport
from polars_cyclic._design.design import Design
from polars_cyclic._frames import hash_rows


@dataclass(frozen=True, kw_only=True)
class GLMTotals:
    row_count: int = 0
    unique_row_count: int = 0
    total_weight: float = 0.0
    """The sum of the case weights. The next three fields are weighted sums."""
    response: float = 0.0
    trials: float = 0.0
    offset: float = 0.0
    """The sum of the offset or, under a log link, of its exponential."""
    fingerprint: int = 0

    def __add__(self, other: GLMTotals) -> GLMTotals:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return GLMTotals(**sums | {"fingerprint": sums["fingerprint"] % 2**64})


@dataclass(frozen=True, kw_only=True)
class GLMBlockSummary:
    """The statistics of one block that are needed before a design matrix can be built."""

    report: ValidationReport
    totals: GLMTotals = GLMTotals()
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The range of the response per trial, the trials, and each periodic term's ticks."""
    distinct_values: dict[str, pl.Series] = field(default_factory=dict)
    """The levels of each category, and the cycle starts of each periodic term."""


@dataclass(frozen=True, kw_only=True)
class ValidatedGLMBlock:
    frame: pl.DataFrame
    summary: GLMBlockSummary


@dataclass(frozen=True, eq=False, kw_only=True)
class UniqueRows:
    """A block's distinct rows. An absent column is a broadcast constant, which takes no memory."""

    values: list[Array]
    """The values of each term."""
    y: Array
    trials: Array
    weight: Array
    offset: Array
    copies: Array
    cluster: Array | None = None
    cycle: Array | None = None
    stratum: Array | None = None
    """Cluster, cycle and stratum indices, from 0."""
    cluster_keys: Array | None = None
    """Shape (2, rows): the keys of two-way clusters, or the coordinates of spatial ones."""
    time: Array | None = None
    """Ticks on the dataset's timeline."""
    held_out_copies: Array | None = None
    """Shape (fits, rows): the copies that each cross-validation fit leaves out."""

    def select_rows(self, rows: Array | slice) -> UniqueRows:
        arrays = {
            name: array[..., rows]
            for name, array in vars(self).items()
            if isinstance(array, np.ndarray)
        }
        return UniqueRows(values=[array[rows] for array in self.values], **arrays)

    @property
    def total_weight(self) -> Array:
        training_copies = (
            self.copies if self.held_out_copies is None else self.copies - self.held_out_copies
        )
        return np.asarray(self.weight * training_copies)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a broadcast constant as a scalar."""
        fields = {
            name: value[0]
            if isinstance(value, np.ndarray) and value.size and value.strides == (0,)
            else value
            for name, value in vars(self).items()
        }
        return _restore_unique_rows, (len(self.y), fields)


def _restore_unique_rows(row_count: int, fields: dict[str, Any]) -> UniqueRows:
    constants: dict[str, Any] = {
        name: np.broadcast_to(fields[name], row_count)
        for name, value in fields.items()
        if np.isscalar(value)
    }
    return UniqueRows(**fields | constants)


def validate_glm_block(
    tables: tuple[pl.DataFrame, ...], read_plan: GLMReadPlan
) -> ValidatedGLMBlock:
    raw = merge_equal_rows(tables[0])
    frame, report = read_plan.derive_columns(raw)
    if report.issues:
        return ValidatedGLMBlock(frame=frame.clear(), summary=GLMBlockSummary(report=report))
    fingerprint = _compute_fingerprint(raw)
    for key in {"weights", "trials"} & {*frame.columns}:
        if not (is_positive := frame[key] > 0).all():  # such rows add nothing to the likelihood
            frame, raw = frame.filter(is_positive), raw.filter(is_positive)
    for role in {"cluster", "strata"} & {*frame.columns}:
        frame = frame.with_columns(frame[role].hash())

    rows, family = build_unique_rows(frame, None), read_plan.columns.family
    total_weight = rows.total_weight

    def sum_weighted(values: Array) -> float:
        return float(np.einsum("i,i", total_weight, values))

    has_log_link = family not in ("binomial", "gaussian")
    totals = GLMTotals(
        row_count=int(rows.copies.sum()),
        unique_row_count=frame.height,
        total_weight=float(total_weight.sum()),
        response=sum_weighted(rows.y),
        trials=sum_weighted(rows.trials),
        offset=sum_weighted(np.exp(rows.offset) if has_log_link else rows.offset),
        fingerprint=fingerprint,
    )
    response = rows.y - rows.offset if family == "gaussian" else rows.y / rows.trials
    range_values, distinct_values = {"response": response, "trials": rows.trials}, {}
    design = read_plan.design
    for term_index, (key, term) in enumerate(zip(design.keys, design.terms, strict=True)):
        if term.term_kind == "category" and not term.levels:
            distinct_values[key] = frame[key].unique().head(20 * _limits.LEVELS.maximum)
        elif term.basis and term.basis.cycle:
            times = raw[key].to_physical() if raw[key].dtype.is_temporal() else raw[key]
            range_values[key] = times.cast(pl.Float64).to_numpy()
            if (cycle_key := get_cycle_key(term_index)) in frame.columns:
                distinct_values[cycle_key] = frame[cycle_key].unique()
    time_keys = map(get_time_key, range(len(design.terms)))
    range_values |= {key: frame[key].to_numpy() for key in time_keys if key in frame.columns}
    ranges = {
        key: (float(values.min()), float(values.max()))
        for key, values in range_values.items()
        if len(values)
    }
    summary = GLMBlockSummary(
        report=report, totals=totals, ranges=ranges, distinct_values=distinct_values
    )
    return ValidatedGLMBlock(frame=frame, summary=summary)


def _compute_fingerprint(raw: pl.DataFrame) -> int:
    """Return a sum of row hashes, which does not depend on order, deduplication or partitions."""
    hashes = hash_rows(raw.drop(COPIES, strict=False)).to_numpy()
    if COPIES in raw.columns:
        hashes = hashes * raw[COPIES].to_numpy().astype(np.uint64)
    return int(hashes.sum())


def build_unique_rows(frame: pl.DataFrame, design: Design | None) -> UniqueRows:
    def get_numbers(key: str, default: float) -> Array:
        if key not in frame.columns:
            return np.broadcast_to(default, frame.height)
        return frame[key].to_numpy().astype(float, copy=False)

    return UniqueRows(
        values=design.extract_values(frame) if design else [],
        y=get_numbers("response", 0.0),
        trials=get_numbers("trials", 1.0),
        weight=get_numbers("weights", 1.0),
        offset=get_numbers("offset", 0.0),
        copies=get_numbers(COPIES, 1.0),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class ClusterEncoding:
    """How blocks map their clusters and cycles to indices."""

    cluster_ids: Array | None
    """The ids of all clusters; None if there are none, or if each block indexes its own."""
    cycle_term_index: int | None
    """The periodic term whose cycles are indexed."""
    cycle_starts: Array
    stratum_ids: Array | None
    clusters_are_cycles: bool
    """Whether cycles stand in for clusters, so that cross-validation keeps them whole."""

    def count_clusters(self, cluster: Array) -> int:
        """Return the size of an array by cluster, for a block with these cluster indices."""
        return (
            int(cluster.max(initial=0)) + 1 if self.cluster_ids is None else len(self.cluster_ids)
        )


def get_cluster_ids(block: ValidatedGLMBlock, role: str = "cluster") -> Array:
    return sort_unique(block.frame[role].to_numpy())


def encode_unique_rows(
    block: ValidatedGLMBlock,
    design: Design,
    encoding: ClusterEncoding,
    timeline: Timeline | None,
    columns: GLMColumns,
) -> UniqueRows:
    frame, cluster, cycle = block.frame, None, None
    if encoding.cycle_term_index is not None:
        starts = frame[get_cycle_key(encoding.cycle_term_index)].to_numpy()
        cycle = search_sorted(encoding.cycle_starts, starts, "left")
    if "cluster" in frame.columns:
        ids = get_cluster_ids(block) if encoding.cluster_ids is None else encoding.cluster_ids
        cluster = search_sorted(ids, frame["cluster"].to_numpy(), "left")
    keys, stratum = None, None
    if encoding.stratum_ids is not None:
        stratum = search_sorted(encoding.stratum_ids, frame["strata"].to_numpy(), "left")
    if KEY_ROLES[0] in frame.columns:
        key_columns = [frame[role] for role in KEY_ROLES]
        keys = read_cluster_keys(key_columns, is_spatial=columns.radius is not None)
    return replace(
        build_unique_rows(frame, design),
        cluster=cycle if encoding.clusters_are_cycles else cluster,
        cycle=cycle,
        stratum=stratum,
        cluster_keys=keys,
        time=frame[get_time_key(timeline.term_index)].to_numpy() if timeline else None,
    )


def concatenate_unique_rows(parts: Sequence[UniqueRows]) -> UniqueRows:
    """Concatenate the rows of several blocks, without their cluster and cycle indices."""
    term_values = zip(*(part.values for part in parts), strict=True)
    arrays = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("y", "trials", "weight", "offset", "copies")
    }
    return UniqueRows(values=[np.concatenate(values) for values in term_values], **arrays)
