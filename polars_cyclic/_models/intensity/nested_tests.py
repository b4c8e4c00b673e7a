"""Score and likelihood-ratio tests that periodic terms are flat."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.source import Dataset
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.restricted import maximise_in_subspace
from polars_cyclic._inference.solver import Evaluation
from polars_cyclic._models.intensity.likelihood import build_objective, evaluate_log_likelihood
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.spell_batches import (
    IntensityBlock,
    LikelihoodContext,
    prepare_blocks,
)


@dataclass(frozen=True, kw_only=True)
class NestedStatistics:
    terms: tuple[str, ...]
    score: float
    likelihood_ratio: float
    """Both are for the finite coefficients, with the steps that have no events at a rate of 0."""
    boundary_ratio: float = 0.0
    """Twice the log-likelihood that the null model loses by having a rate in those steps too."""


def compute_nested_statistics(
    model: IntensityModel, dataset: Dataset, hypotheses: Iterable[tuple[str, ...]]
) -> Iterator[NestedStatistics]:
    """Test each hypothesis, which names the terms whose coefficients are all 0."""
    spec = model.spec
    context = LikelihoodContext.from_dataset(spec, dataset)
    blocks = prepare_blocks(dataset, context)
    full_value = build_objective(blocks)(model.estimate[None]).value[0]
    for names in hypotheses:
        is_tested = np.zeros(spec.parameter_count, bool)
        terms = (spec.design.column_terms[column] for column in spec.parameters.columns)
        is_tested[: spec.free_count] = np.array([t.name in names for t in terms])[
            spec.parameters.free_mask
        ]
        null = _maximise_under_null(blocks, model.estimate, is_tested)
        boundary_ratio = 0.0
        if any(len(spec.find_zero_rate_coefficients(name)) for name in names):
            supports = {name: table for name, table in spec.supports.items() if name not in names}
            flat_blocks = prepare_blocks(
                dataset, replace(context, spec=replace(spec, supports=supports))
            )
            flat = _maximise_under_null(flat_blocks, model.estimate, is_tested)
            boundary_ratio = 2 * float(null.value[0] - flat.value[0])
        yield NestedStatistics(
            terms=names,
            score=float(null.score[0] @ np.linalg.solve(null.information[0], null.score[0])),
            likelihood_ratio=2 * float(full_value - null.value[0]),
            boundary_ratio=boundary_ratio,
        )


def _maximise_under_null(
    blocks: Blocks[IntensityBlock], start: Array, is_tested: Array
) -> Evaluation:
    """Return the full evaluation, with the expected information, at the restricted maximum."""
    subspace = np.eye(len(start))[:, ~is_tested]
    estimate, _ = maximise_in_subspace(build_objective(blocks), start * ~is_tested, subspace)
    null: Evaluation = blocks.sum(evaluate_log_likelihood, estimate[None], None, True)
    return null
