"""Clusters that are not sets of whole subjects: two-way, spatial, or changing within a subject.

The models then treat each subject as a cluster, except where they sum scores for the sandwich.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.source import Dataset
from polars_cyclic._inference.cluster_layout import ClusterLayout, KeyedSums, encode_keys


def regroup_spells(
    event_types: Sequence[EventTypeData],
) -> tuple[tuple[EventTypeData, ...], Array | None]:
    """Return the spells with a cluster for each distinct combination of keys, and those keys."""
    spell_keys = [data.cluster_keys for data in event_types if data.cluster_keys is not None]
    if not spell_keys:
        return tuple(event_types), None
    keys, codes = encode_keys(np.hstack(spell_keys))
    by_type = np.split(codes, np.cumsum([len(data.start) for data in event_types[:-1]], dtype=int))
    pairs = zip(event_types, by_type, strict=True)
    return tuple(replace(data, cluster=cluster) for data, cluster in pairs), keys


def find_cluster_layout(dataset: Dataset) -> tuple[ClusterLayout, int]:
    """Return the layout of the clusters, and their number: the smaller one, if two-way."""
    read_plan, summary = dataset.read_plan, dataset.summary
    if not read_plan.key_roles:
        return ClusterLayout(), summary.cluster_count
    columns, subject = read_plan.model_columns, read_plan.event_schema.id
    variables = [columns.role_variables[role] for role in read_plan.key_roles]
    is_subject = [variable.text is None and variable.name == subject for variable in variables]
    layout = ClusterLayout(
        key_count=len(variables),
        local_keys=tuple(np.flatnonzero(is_subject).tolist()) if columns.radius is None else (),
        radius=columns.radius,
    )
    span = summary.first_tick, float(summary.last_tick - summary.first_tick)
    return layout.measure_clusters(dataset.blocks.map(_sum_time_moments, layout, *span))


def _sum_time_moments(
    block: EventBlock, layout: ClusterLayout, first_tick: Any, span: float
) -> list[Array | KeyedSums]:
    """Reduce each cluster's integrals of 1, t and t² over its exposure."""
    event_types, keys = regroup_spells(block.distinct_exposures)
    assert keys is not None
    moments, powers = np.zeros((3, keys.shape[1])), np.arange(1, 4)[:, None]
    for data in event_types:
        start, stop = ((ticks - first_tick) / span for ticks in (data.start, data.stop))
        moments += sum_by_index(data.cluster, (stop**powers - start**powers) / powers, len(keys.T))
    return layout.reduce_time_moments(moments, keys)
