"""Maximising the intensity model's likelihood, on a mesh that is refined until it is accurate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.source import Dataset
from polars_cyclic._errors import FitError
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.solver import Solution, maximise_likelihood, require_independent
from polars_cyclic._models.frailty.estimate import Frailty, FrailtyFit
from polars_cyclic._models.intensity.data_summary import EventTotals
from polars_cyclic._models.intensity.frailty import IntensityFrailtyLikelihood
from polars_cyclic._models.intensity.likelihood import build_objective, evaluate_log_likelihood
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.intensity.spell_batches import (
    IntensityBlock,
    LikelihoodContext,
    prepare_blocks,
)
from polars_cyclic._models.intensity.support import find_level_support, find_phase_support

# Below this shape, the quadrature from age 0 loses its accuracy.
_MIN_SHAPE = 0.04


@dataclass(frozen=True, eq=False, kw_only=True)
class IntensitySolution:
    context: LikelihoodContext
    blocks: Blocks[IntensityBlock]
    solution: Solution
    log_likelihood: float
    """With rates per day, whatever the time unit, so that all fits of one history compare."""
    frailty: FrailtyFit | None = None
    """With a frailty, `solution` has its estimate, and the evaluation without it."""

    @property
    def parameter_count(self) -> int:
        variance_count = 0 if self.frailty is None else int(self.frailty.has_events.sum())
        return self.context.spec.parameter_count + variance_count

    @property
    def aic(self) -> float:
        return 2 * (self.parameter_count - self.log_likelihood)


def solve_intensity(
    spec: IntensitySpec, dataset: Dataset, totals: EventTotals, frailty: Frailty = None
) -> IntensitySolution:
    context, blocks = _prepare_supported_blocks(spec, dataset)
    spec = context.spec
    labels, start = spec.build_labels(dataset.read_plan.types), np.zeros(spec.parameter_count)
    level_indices = np.array([spec.get_level_index(index) for index in spec.active_types])
    with np.errstate(all="ignore"):
        start[level_indices] = np.log(totals.events / totals.offset_exposure)[spec.active_types]
    while True:
        solution = _maximise_blocks(context, blocks, start, labels)
        start = solution.estimate[0]
        if not spec.is_too_coarse(context.mesh, start):
            break
        spec = spec.refine_mesh()
        context = LikelihoodContext.from_dataset(spec, dataset)
        blocks = prepare_blocks(dataset, context)
    value, frailty_fit = float(solution.evaluation.value[0]), None
    if frailty is not None:
        likelihood = IntensityFrailtyLikelihood(blocks, len(start))
        frailty_fit = FrailtyFit.from_start(likelihood, start, dataset.summary.subject_count)
        start, value = frailty_fit.solution.parameters, value + frailty_fit.gain
        solution = replace(solution, estimate=start[None])
    if spec.baseline.is_power_law:
        shape = 1 + start[level_indices + 1].min() / spec.baseline.scale
        if shape <= (_MIN_SHAPE if context.mesh else 0):
            raise FitError(
                f"the rate falls faster with age than a power law can (shape {shape:.3g})",
                'check `origin`, or use baseline="log_linear"',
            )
    if context.is_interval_censored:
        value -= totals.log_factorials.sum()
    else:
        value += totals.events.sum() * math.log(dataset.read_plan.axis.ticks_per_day)
    return IntensitySolution(
        context=context,
        blocks=blocks,
        solution=solution,
        log_likelihood=float(value),
        frailty=frailty_fit,
    )


def _prepare_supported_blocks(
    spec: IntensitySpec, dataset: Dataset
) -> tuple[LikelihoodContext, Blocks[IntensityBlock]]:
    """Prepare the blocks, again after each change that the support of the time terms needs."""
    spec, has_fixed_levels = find_phase_support(spec, dataset), False
    while True:
        context = LikelihoodContext.from_dataset(spec, dataset)
        blocks = prepare_blocks(dataset, context)
        if has_fixed_levels or (supported := find_level_support(spec, blocks)) is spec:
            return context, blocks
        spec, has_fixed_levels = supported, supported.design is spec.design


def _maximise_blocks(
    context: LikelihoodContext, blocks: Blocks[IntensityBlock], start: Array, labels: list[str]
) -> Solution:
    initial = blocks.sum(evaluate_log_likelihood, start[None], None, True)
    if not np.isfinite(initial.value[0] + initial.information.sum()):
        raise FitError(
            "the log-likelihood is not finite at the initial values: `weights` or `offset` is too "
            "extreme",
            "`offset` is on the log scale; pass pl.col(...).log() for an exposure",
        )
    require_independent(initial.information[0], labels)
    # With exact times, the observed information equals the expected one.
    if not (context.is_interval_censored or context.integrates_event_days):
        return maximise_likelihood(build_objective(blocks), start, labels, initial)
    solution = maximise_likelihood(build_objective(blocks), start, labels)
    reference = initial.information[0].diagonal()
    require_independent(solution.evaluation.information[0], labels, reference)
    return solution
