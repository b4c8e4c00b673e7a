"""Building the objective of one design on an open dataset."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from polars_cyclic import _limits
from polars_cyclic._data.glm_dataset import GLMDataset
from polars_cyclic._data.glm_rows import UniqueRows, concatenate_unique_rows
from polars_cyclic._design.design import Design
from polars_cyclic._design.scaling import ColumnScaling
from polars_cyclic._design.support import LevelState
from polars_cyclic._errors import FitError
from polars_cyclic._execution.blocks import Blocks, LocalBlocks
from polars_cyclic._models.glm import likelihood
from polars_cyclic._models.glm.objective import GLMObjective
from polars_cyclic._models.glm.penalized import apply_penalties, diagonalise_penalties
from polars_cyclic._models.glm.strata import Strata, drop_empty_strata, sum_stratum_totals
from polars_cyclic._models.glm.support import (
    BOUNDARY_STATES,
    DesignSupport,
    drop_boundary_rows,
    find_design_support,
)

# With over four times as many distinct rows, a sample gives the scaling and the initial values.
SAMPLE_ROW_COUNT = 40_000


@contextmanager
def open_glm_objective(
    dataset: GLMDataset,
    design: Design,
    omitted_terms: Collection[str] = (),
    log_smoothing: Mapping[str, float] | None = None,
) -> Iterator[GLMObjective]:
    """Build the design blocks. The coefficients of `omitted_terms` are fixed at 0.

    Penalised terms get the weights `log_smoothing`, by name, or else their REML estimates.
    """
    _limits.COEFFICIENTS.check_count(len(design.column_names), "use fewer terms, levels or knots")
    totals, rows, sample, strata = dataset.totals, dataset.blocks, None, None
    if (stratum_ids := dataset.encoding.stratum_ids) is not None:
        strata = Strata(totals=rows.sum(sum_stratum_totals, len(stratum_ids)))
        rows = rows.transform(drop_empty_strata, strata.totals, keep=True)
    elif totals.unique_row_count > 4 * SAMPLE_ROW_COUNT and len(design.column_names) < 200:
        fraction = SAMPLE_ROW_COUNT / totals.unique_row_count
        sample = concatenate_unique_rows(list(rows.map(_sample_rows, fraction)))
    design, support = _find_support(dataset, rows, design, sample)
    support = DesignSupport(
        terms={n: s for n, s in support.terms.items() if n not in omitted_terms}
    )
    free_columns = support.find_free_columns(design)
    if omitted_terms:
        free_columns &= [term.name not in omitted_terms for term in design.column_terms]
    if support.count_boundary_levels():
        is_shared, sample = rows is dataset.blocks, None
        rows = rows.transform(drop_boundary_rows, design, support, keep=is_shared)
    scaling, sample = _fit_scaling(rows, design, sample)
    scaling, standardization = diagonalise_penalties(design, scaling), None
    if dataset.columns.family == "gaussian":
        low, high = dataset.ranges["response"]
        standardization = (totals.response - totals.offset) / totals.total_weight, (high - low) / 2
    arguments = design, scaling, free_columns, standardization
    blocks = rows.transform(likelihood.build_design_block, *arguments, keep=rows is dataset.blocks)
    response_shift, response_scale = standardization or (0.0, 1.0)
    try:
        objective = GLMObjective(
            dataset=dataset,
            design=design,
            support=support,
            strata=strata,
            is_free=np.append(True, free_columns),
            scaling=scaling,
            blocks=blocks,
            response_shift=response_shift,
            response_scale=response_scale,
            sample=None if sample is None else likelihood.build_design_block(sample, *arguments),
        )
        yield apply_penalties(objective, log_smoothing)
    except FitError:
        release_blocks(blocks)
        raise
    release_blocks(blocks)


def _find_support(
    dataset: GLMDataset, rows: Blocks[UniqueRows], design: Design, sample: UniqueRows | None
) -> tuple[Design, DesignSupport]:
    boundary_states: Collection[LevelState] = (LevelState.ONLY_ZEROS,)
    if dataset.columns.family == "gaussian" or dataset.columns.penalty == "firth":
        boundary_states = ()
    elif dataset.columns.family == "binomial":
        boundary_states = BOUNDARY_STATES
    if sample is not None:
        with suppress(FitError):
            blocks = LocalBlocks[UniqueRows]([sample], dataset.blocks.spill)
            _, support = find_design_support(blocks, design, boundary_states)
            if not support.terms:  # more rows cannot make complete support incomplete
                return design, support
    return find_design_support(rows, design, boundary_states)


def _fit_scaling(
    rows: Blocks[UniqueRows], design: Design, sample: UniqueRows | None
) -> tuple[ColumnScaling, UniqueRows | None]:
    """Return the scaling, and `sample` unless a column is constant in it."""
    if sample is not None:
        moments = likelihood.compute_column_moments(sample, design)
        scaling = ColumnScaling.from_moments(design, moments)
        if np.isfinite(scaling.scale).all():
            return scaling, sample
    moments = [
        part for parts in rows.map(likelihood.compute_column_moments, design) for part in parts
    ]
    if not moments:
        raise FitError(
            "separation: the levels of the categories determine the response",
            'drop a term, merge its levels, or pass penalty="firth"',
            code="infinite_coefficient",
        )
    return ColumnScaling.from_moments(design, moments), None


def release_blocks(blocks: Blocks[Any]) -> None:
    """Delete the spill files of `blocks`, so that the next candidate or fold has the space."""
    blocks.transform(_drop_block)


def _drop_block(block: object) -> None:
    return None


def _sample_rows(unique_rows: UniqueRows, fraction: float) -> UniqueRows:
    row_count = len(unique_rows.y)
    row_indices = np.random.default_rng(row_count).choice(
        row_count, math.ceil(row_count * fraction), replace=False
    )
    return unique_rows.select_rows(np.sort(row_indices))
