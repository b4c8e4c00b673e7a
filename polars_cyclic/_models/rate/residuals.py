"""Each subject's residuals under the rate model."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._models.rate.likelihood import (
    CumulativeHazard,
    ResidualTerms,
    compute_score_residuals,
)
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.risk_block import RiskSetBlock

type ResidualKind = Literal["martingale", "score", "dfbeta", "schoenfeld"]


def build_martingale_rows(
    block: RiskSetBlock, hazards: Sequence[CumulativeHazard], betas: Sequence[Array]
) -> pl.DataFrame:
    """Return `id`, the event type's `index`, and weighted `observed`, `expected` and `residual`."""
    tables, size = [], len(block.ids)
    for event_type_index, risks in enumerate(block.iter_risks(betas)):
        data, integrals = risks.data, hazards[event_type_index].integrate(risks.indices)
        observed = sum_by_index(data.subject, data.weight * data.count_events_by_spell(), size)
        expected = sum_by_index(data.subject, risks.compute_expected(integrals)[0], size)
        table = pl.DataFrame(
            {
                "id": block.ids,
                "index": np.full(size, event_type_index),
                "observed": observed,
                "expected": expected,
                "residual": observed - expected,
            }
        )
        tables.append(table.filter(np.bincount(data.subject, minlength=size) > 0))
    return pl.concat(tables)


def build_score_rows(block: RiskSetBlock, terms: ResidualTerms, transform: Array) -> pl.DataFrame:
    """Return `id`, the coefficient's `index`, and `residual`: the scores times `transform`."""
    subjects = np.unique(np.concatenate([data.subject for data in block.event_types]))
    values = compute_score_residuals(block, terms, by_subject=True)[subjects] @ transform
    parameter_count = values.shape[1]
    return pl.DataFrame(
        {
            "id": block.ids.gather(np.repeat(subjects, parameter_count)),
            "index": np.tile(np.arange(parameter_count), len(subjects)),
            "residual": pl.Series(values.ravel(), nan_to_null=True),
        }
    )


def build_score_transform(model: RateModel, *, as_dfbeta: bool) -> Array:
    """Return the matrix from scaled scores to reported scores or dfbetas; NaN if not estimable."""
    parameters = model.spec.parameters
    unscaling = parameters.build_unscaling_matrix(model.spec.scaling.transform)[
        parameters.free_mask
    ]
    transform = np.full((len(model.beta), len(parameters.free_mask)), np.nan)
    transform[:, parameters.free_mask] = (
        model.inverse_information @ unscaling.T if as_dfbeta else np.linalg.inv(unscaling)
    )
    return transform
