"""The fitted intensity model with imperfect repair."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.source import Dataset
from polars_cyclic._errors import ArgumentError
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.tables import (
    build_chi_squared_test,
    build_estimate_columns,
    build_test_frame,
    compute_critical_value,
)
from polars_cyclic._models.intensity.baseline_parameters import (
    BaselineForm,
    compute_baseline_parameters,
)
from polars_cyclic._models.intensity.fitted_model import FittedIntensityModel
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.repair.profile import MIN_FACTOR, RepairProfile
from polars_cyclic._models.intensity.repair.simulation import PathSimulator
from polars_cyclic._models.intensity.repair.virtual_age import (
    RepairKind,
    apply_virtual_ages,
    split_dataset,
)

# Parameter draws keep q within the profile interval of this many standard errors.
_MAX_DRAWN_ROOT = 3.0
# Extreme draws may have unbounded counts. This few lie beyond the usual prediction bounds.
_MAX_DIVERGED_FRACTION = 0.005


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedRepairModel(FittedIntensityModel):
    repair_kind: RepairKind
    profile: RepairProfile
    joint_estimates: CoefficientEstimates
    """The scaled parameters, followed by log q, which has variance 0 at an end of its range."""
    subject_states: pl.DataFrame | None = None
    """See `tabulate_final_states`."""
    has_terminal_events: bool = False

    title: ClassVar[str] = "Imperfect-repair intensity model"
    has_forecast_states: ClassVar[bool] = False

    def tabulate_parameters(
        self, form: BaselineForm | None = None, *, level: float = 0.95
    ) -> pl.DataFrame:
        table, joint, q = (
            super().tabulate_parameters(form, level=level),
            self.joint_estimates,
            self.profile.q,
        )
        df = joint.compute_df(np.eye(len(joint.values))[-1:]) if joint.estimable[-1] else joint.df
        root = float(np.ravel(compute_critical_value(level, df))[0]) * math.sqrt(
            self._design_effect
        )
        error = q * math.sqrt(joint.covariance[-1, -1]) if joint.estimable[-1] else math.nan
        columns = build_estimate_columns(
            *np.array([[q, error, *self.profile.compute_bounds(root)]]).T
        )
        row = pl.DataFrame(
            {**self.build_type_column([0]), "term": ["q"], "role": ["repair"], **columns}
        )
        return pl.concat([table, row])

    def tabulate_covariance(
        self, *, joint: bool = False, form: BaselineForm | None = None
    ) -> pl.DataFrame:
        if not joint and form is None:
            return super().tabulate_covariance()
        parameters, estimates = compute_baseline_parameters(self.model, form), self.estimates
        rows = np.pad(
            np.vstack([parameters.gradient, self.model.spec.unscaling[0]]), ((0, 0), (0, 1))
        )
        rows = np.insert(
            rows, len(parameters.names), np.eye(rows.shape[1])[-1] * self.profile.q, axis=0
        )
        is_estimable = (
            np.isfinite(parameters.values),
            self.joint_estimates.estimable[-1:],
            estimates.estimable,
        )
        joint_estimates = replace(
            estimates,
            event_type_indices=(*parameters.event_type_indices, 0, *estimates.event_type_indices),
            names=(*parameters.names, "q", *estimates.names),
            estimable=np.concatenate(is_estimable),
            covariance=rows @ self.joint_estimates.covariance @ rows.T,
        )
        return replace(self, estimates=joint_estimates).tabulate_covariance()

    def test_repair(self) -> pl.DataFrame:
        renewal, minimal = (
            build_chi_squared_test("lrt", ratio / self._design_effect, 1)
            for ratio in (self.profile.renewal_ratio, self.profile.minimal_repair_ratio)
        )
        # q = 0 is on the boundary, where the statistic is 0 with probability 1/2.
        renewal = renewal._replace(p_value=renewal.p_value / 2 if renewal.statistic else 1.0)
        tests = (
            test._replace(variance=self.estimates.variance_name) for test in (renewal, minimal)
        )
        hypotheses = pl.Series("hypothesis", ["renewal", "minimal_repair"])
        return build_test_frame(*tests).insert_column(0, hypotheses)

    def create_fitted_simulator(self, replicate_count: int) -> PathSimulator:
        return PathSimulator(
            model=self.get_prediction_model(),
            kind=self.repair_kind,
            estimates=np.tile(self.model.estimate, (replicate_count, 1)),
            factors=np.full(replicate_count, self.profile.q),
            relative_factors=np.ones(replicate_count),
        )

    def create_sampled_simulator(
        self, replicate_count: int, rng: np.random.Generator
    ) -> tuple[PathSimulator, Array]:
        """Draw parameters in antithetic pairs. Also return their standard normal scores."""
        joint = self.joint_estimates
        variances, axes = np.linalg.eigh(joint.covariance)
        scores = rng.standard_normal((replicate_count // 2, len(variances)))
        scores = np.vstack([scores, -scores])
        draws = joint.values + (scores * np.sqrt(variances.clip(0))) @ axes.T
        relative_factors = np.ones(len(draws))
        if joint.estimable[-1]:
            low, high = self.profile.compute_bounds(
                _MAX_DRAWN_ROOT * math.sqrt(self._design_effect)
            )
            limits = np.log([max(low, MIN_FACTOR), np.fmin(high, self.profile.factors[-1])])
            # Clipping log q moves the other parameters along their regression on it.
            excess = draws[:, -1] - draws[:, -1].clip(*limits)
            draws -= np.outer(excess, joint.covariance[-1] / joint.covariance[-1, -1])
            relative_factors = np.exp(draws[:, -1]) / self.profile.q
        simulator = PathSimulator(
            model=self.get_prediction_model(),
            kind=self.repair_kind,
            estimates=draws[:, :-1],
            factors=self.profile.q * relative_factors,
            relative_factors=relative_factors,
            max_diverged_count=int(_MAX_DIVERGED_FRACTION * len(draws)),
        )
        return simulator, scores

    def iter_simulated_events(
        self,
        event_type_index: int,
        intervals: TimeIntervals,
        z: Array,
        offset: Array,
        rng: np.random.Generator,
    ) -> Iterator[tuple[Array, Array]]:
        simulator = self.create_fitted_simulator(1)
        yield np.zeros(0, np.intp), intervals.start[:0]
        for _, rows, ends in simulator.iter_events(intervals, None, z, offset, rng):
            yield rows, ends

    def build_notes(self) -> list[str]:
        row = self.tabulate_parameters().fill_null(math.inf).row(-1, named=True)
        note = "Repair factor q: {estimate:.4g} ({conf_low:.4g} to {conf_high:.4g})."
        return [note.format_map(row), *super().build_notes()]

    @contextmanager
    def open_dataset(self, call: str) -> Iterator[Dataset]:
        with super().open_dataset(call) as dataset:
            split = split_dataset(dataset)
            blocks = split.blocks.transform(apply_virtual_ages, self.repair_kind, self.profile.q)
            yield replace(split, blocks=blocks)

    def predict_rate(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _build_unsupported_error("rate()", "use predict(every=), or residuals()")

    def test_goodness_of_fit(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _build_unsupported_error("goodness_of_fit()", 'use residuals("rescaled")')

    def estimate_mean_cumulative(self, points: int = 200) -> NoReturn:
        raise _build_unsupported_error("mean_cumulative()", "use history.mean_cumulative()")

    def estimate_mtbf(self, level: float) -> NoReturn:
        raise _build_unsupported_error("mtbf()", "use predict()")

    @property
    def _design_effect(self) -> float:
        """The variance of log q over its model-based variance; on a boundary, that of the level."""
        joint = self.joint_estimates
        index = -1 if joint.estimable[-1] else self.model.spec.get_level_index(0)
        ratio = joint.covariance[index, index] / joint.model_covariance[index, index]
        return float(ratio * joint.dispersion)


def _build_unsupported_error(call: str, hint: str) -> ArgumentError:
    return ArgumentError(
        f"{call} does not support `repair`, under which the rate depends on a subject's failures",
        hint,
    )
