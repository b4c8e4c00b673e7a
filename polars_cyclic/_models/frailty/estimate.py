"""Fit a gamma frailty from the estimate without one, and report its variance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import polars as pl
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._data.type_column import build_type_series
from polars_cyclic._errors import ArgumentError, FitError, require_choice
from polars_cyclic._inference.cluster_covariance import ScoreReducer
from polars_cyclic._inference.cluster_layout import ClusterLayout, compute_gram_matrix
from polars_cyclic._inference.covariance import CovarianceProblem, Variance
from polars_cyclic._inference.gamma_frailty import compute_posterior_mean
from polars_cyclic._inference.tables import (
    build_estimate_columns,
    compute_critical_value,
    to_float_series,
)
from polars_cyclic._models.frailty.likelihood import (
    FrailtyBlock,
    FrailtyLikelihood,
    FrailtySolution,
    JointInverse,
    compute_cluster_influence,
)
from polars_cyclic._models.frailty.profile import VarianceProfile

type Frailty = Literal["gamma"] | None


def validate_frailty(frailty: Frailty, id_name: str | None, variance: Variance) -> None:
    require_choice("frailty", frailty, (None, "gamma"))
    if frailty is not None and id_name is None:
        raise ArgumentError("a frailty varies between subjects, and the history has no `id`")
    if frailty is not None and variance == "jackknife":
        raise ArgumentError(
            'variance="jackknife" is not available with a frailty', 'use variance="auto"'
        )


def require_frailty(frailty: FrailtyEstimate | None) -> FrailtyEstimate:
    if frailty is None:
        raise ArgumentError("frailty() needs a frailty model", 'fit with frailty="gamma"')
    return frailty


@dataclass(eq=False, kw_only=True)
class FrailtyEstimate:
    """Arrays are indexed by event type. A type without events has no likelihood ratio."""

    types: tuple[Any, ...] | None
    type_indices: Array
    """The event type of each of the model's baselines."""
    variances: Array
    std_errors: Array
    design_effects: Array
    """The variance of θ's estimate over its model-based variance."""
    likelihood_ratios: Array
    profiles: tuple[VarianceProfile | None, ...] | None = None
    """Computed on first use, and before saving."""
    parameters: Array | None = None
    subjects: tuple[pl.DataFrame, ...] = ()
    """The result of `FrailtyUnits.tabulate_subjects`. Neither this nor `parameters` is saved."""

    @property
    def parameter_count(self) -> int:
        return int(np.isfinite(self.likelihood_ratios).sum())

    def get_variance(self, baseline_index: int) -> float:
        return float(self.variances[self.type_indices[baseline_index]])

    def tabulate_subjects(self, baseline_index: int) -> pl.DataFrame | None:
        """Return `subjects` with the posterior mean as `multiplier`; None for a loaded model."""
        if not self.subjects:
            return None
        variance = self.get_variance(baseline_index)
        multiplier = compute_posterior_mean(variance, pl.col("observed"), pl.col("expected"))
        subjects = self.subjects[int(self.type_indices[baseline_index])]
        return subjects.with_columns(multiplier=multiplier)

    def draw_frailties(self, generator: np.random.Generator, count: int) -> Array:
        """Return frailties of new subjects, with shape (event types, `count`)."""
        scale = np.maximum(self.variances[:, None], 1e-300)
        return generator.gamma(1 / scale, scale, (len(scale), count))

    def fill_profiles(self, likelihood: FrailtyLikelihood) -> None:
        assert self.parameters is not None
        best = likelihood.maximise(self.parameters, self.variances)
        self.profiles = tuple(
            VarianceProfile.from_solution(likelihood, best, index, self.design_effects[index])
            if np.isfinite(ratio)
            else None
            for index, ratio in enumerate(self.likelihood_ratios)
        )

    def tabulate_variances(self, level: float) -> pl.DataFrame:
        assert self.profiles is not None
        critical_value = float(compute_critical_value(level))
        low, high = np.transpose(
            [p.compute_bounds(critical_value) if p else (np.nan, np.nan) for p in self.profiles]
        )
        statistic, p_value = self._test_variances()
        columns = build_estimate_columns(self.variances + 0 * statistic, self.std_errors, low, high)
        if self.types is not None:
            columns = {"type": build_type_series(self.types, np.arange(len(low)))} | columns
        return pl.DataFrame(columns).with_columns(
            statistic=to_float_series(statistic), p_value=to_float_series(p_value)
        )

    def build_notes(self) -> list[str]:
        labels = [""] if self.types is None else [f" of {name!r}" for name in self.types]
        rows = zip(labels, self.variances, self.std_errors, self._test_variances()[1], strict=True)
        return [
            f"Gamma frailty variance{label}: {variance:.4g} "
            f"(standard error {error:.2g}, p = {p:.2g})."
            if variance
            else f"Gamma frailty variance{label}: 0; subjects differ no more than by chance."
            for label, variance, error, p in rows
            if np.isfinite(p)
        ]

    def _test_variances(self) -> tuple[Array, Array]:
        """At θ = 0, the likelihood ratio is 0 or χ²(1) with equal probability."""
        statistic = self.likelihood_ratios / self.design_effects
        return statistic, np.where(statistic == 0, 1, special.chdtrc(1, statistic) / 2)

    def condition_dataset(self, dataset: Dataset) -> Dataset:
        """Return the dataset with each subject's log posterior mean added to its offset."""
        subjects = list(map(self.tabulate_subjects, range(len(self.type_indices))))
        blocks = dataset.blocks.transform(_add_offsets, subjects, keep=True)
        return replace(dataset, blocks=blocks)


def _add_offsets(block: EventBlock, subjects: Sequence[pl.DataFrame]) -> EventBlock:
    event_types = []
    for data, table in zip(block.event_types, subjects, strict=True):
        multiplier = table["multiplier"].to_numpy()[find_ids(table["id"], block.ids)]
        event_types.append(replace(data, offset=data.offset + np.log(multiplier)[data.subject]))
    return replace(block, event_types=tuple(event_types))


@dataclass(frozen=True, eq=False, kw_only=True)
class FrailtyFit:
    """A maximised likelihood, whose blocks are open."""

    likelihood: FrailtyLikelihood
    start: Array
    solution: FrailtySolution
    gain: float
    """The log-likelihood less that of the model without a frailty."""

    @staticmethod
    def from_start(likelihood: FrailtyLikelihood, start: Array, subject_count: int) -> FrailtyFit:
        """`start` is the estimate without a frailty."""
        if subject_count < 2:
            raise FitError(
                "a frailty needs two or more subjects, and there is one", "use frailty=None"
            )
        event_term, totals = likelihood.evaluate(start)
        null_value = event_term - sum(total.weight @ total.expected for total in totals)
        solution = likelihood.maximise(start)
        gain = max(solution.value - null_value, 0) if solution.variances.any() else 0.0
        return FrailtyFit(likelihood=likelihood, start=start, solution=solution, gain=float(gain))

    @property
    def has_events(self) -> Array:
        return np.array([totals.observed.any() for totals in self.solution.totals])

    def estimate_uncertainty(
        self,
        problem: CovarianceProblem,
        variance: Variance,
        types: tuple[Any, ...] | None,
        type_indices: Array,
    ) -> tuple[CovarianceProblem, FrailtyEstimate]:
        """Return `problem` with the frailty model's information and scores, and θ's estimate."""
        likelihood, solution, ratios = self.likelihood, self.solution, self._compute_ratios()
        inverse = JointInverse.from_solution(likelihood, solution)
        information = np.linalg.inv(inverse.coefficient_rows[:, : likelihood.coefficient_count])
        directions = inverse.split_directions(information @ inverse.coefficient_rows)
        design_effects = self._compute_design_effects(inverse, problem, variance)
        errors = np.sqrt(inverse.variance_covariance.diagonal() * design_effects)
        estimate = FrailtyEstimate(
            types=types,
            type_indices=type_indices,
            variances=solution.variances,
            std_errors=np.where(solution.variances > 0, errors, np.nan),
            design_effects=design_effects,
            likelihood_ratios=ratios,
            parameters=solution.parameters,
            subjects=tuple(
                map(pl.concat, zip(*likelihood.blocks.map(_list_subjects), strict=True))
            ),
        )
        return replace(
            problem,
            information=(information + information.T) / 2,
            shock_information=likelihood.complete_information,
            score_source=partial(likelihood.blocks.map, _reduce_scores, *directions),
            level_information=likelihood.sum_level_information(),
            build_jackknife=None,
        ), estimate

    def _compute_ratios(self) -> Array:
        """Return each type's likelihood ratio against θ = 0, with the other variances free."""
        likelihood, best = self.likelihood, self.solution
        ratios, indices = np.where(self.has_events, 0.0, np.nan), np.flatnonzero(best.variances)
        if len(ratios) == 1:
            return ratios + 2 * self.gain
        for index in indices.tolist():
            null = likelihood.maximise(best.parameters, best.variances, {index: 0.0})
            ratios[index] = max(2 * (best.value - null.value), 0)
        likelihood.linearise(best.parameters, best.variances)
        return ratios

    def _compute_design_effects(
        self, inverse: JointInverse, problem: CovarianceProblem, variance: Variance
    ) -> Array:
        """Return the sandwich variance of each θ over the model's; under "auto", at least 1."""
        solution, covariance = self.solution, inverse.variance_covariance
        effects = np.ones(len(covariance))
        if variance == "model":
            return effects
        for index in np.flatnonzero(self.has_events):  # Weights are not counts of subjects.
            totals = solution.totals[index]
            information = totals.compute_information(solution.variances[index])
            effects[index] = information @ totals.weight / information.sum()
        if problem.cluster_count < 2 or not solution.variances.any():
            return effects
        directions = inverse.split_directions(
            np.hstack([-covariance @ inverse.regression, covariance])
        )
        meat = problem.layout.sum_meat(
            self.likelihood.blocks.map(_reduce_influence, problem.layout, *directions)
        )
        ratios = divide_or_zero(meat.diagonal(), covariance.diagonal())
        if variance == "auto":
            return np.asarray(np.maximum(effects, ratios / (1 - 1 / problem.cluster_count)))
        return np.where(ratios > 0, ratios, effects)


def _list_subjects(block: FrailtyBlock) -> list[pl.DataFrame]:
    return block.units.tabulate_subjects()


def _reduce_scores(
    block: FrailtyBlock, directions: Any, variance_rows: Array, reduce: ScoreReducer
) -> Any:
    return reduce(block.tabulate_scores(directions, variance_rows), block.units.cluster_keys)


def _reduce_influence(
    block: FrailtyBlock, layout: ClusterLayout, directions: Any, variance_rows: Array
) -> Any:
    influence = compute_cluster_influence(block, directions, variance_rows)
    return layout.reduce_block(influence, block.units.cluster_keys, compute_gram_matrix)
