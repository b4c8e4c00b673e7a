"""The maximum likelihood estimate of the repair factor q, and its profile likelihood."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy import optimize

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._execution.config import get_config
from polars_cyclic._inference.solver import Evaluation, maximise_batch
from polars_cyclic._models.intensity.likelihood import evaluate_log_likelihood
from polars_cyclic._models.intensity.repair.likelihood import (
    RepairLikelihood,
    evaluate_at_factor,
    evaluate_jointly,
)

MIN_FACTOR, MAX_FACTOR = 1e-5, 100.0
"""The range that is searched. An estimate at its lower end is reported as 0."""
_START_GRID = (1.0, 0.4, 0.1, 0.0)
_MAX_ROOT = 5.0
"""The profile is tabulated until the signed root of the likelihood ratio passes this."""
# With a smaller standard error of log q, the profile is quadratic in log q.
_QUADRATIC_ERROR = 0.04


@dataclass(frozen=True, eq=False, kw_only=True)
class RepairProfile:
    q: float
    factors: Array
    roots: Array
    """The signed root of the likelihood ratio of each of the ascending `factors`."""
    renewal_ratio: float
    minimal_repair_ratio: float
    """The likelihood-ratio statistics of q = 0 and of q = 1."""

    def compute_bounds(self, root: float) -> tuple[float, float]:
        """Return the outermost q whose signed root is within ±`root`; NaN if none bounds it."""
        logs = np.log(self.factors.clip(MIN_FACTOR))
        first, last = np.flatnonzero(np.abs(self.roots) <= root)[[0, -1]]
        low, high = 0.0, math.nan
        if first > 0:
            low = math.exp(
                np.interp(-root, self.roots[first - 1 : first + 1], logs[first - 1 : first + 1])
            )
        if last + 1 < len(logs):
            high = math.exp(np.interp(root, self.roots[last : last + 2], logs[last : last + 2]))
        elif self.roots[-1] >= _MAX_ROOT:  # beyond the table, take the root as linear in log q
            centre = math.log(max(self.q, MIN_FACTOR))
            log_high = centre + (logs[-1] - centre) * root / self.roots[-1]
            high = math.exp(log_high) if log_high <= math.log(MAX_FACTOR) else math.nan
        return low, high


@dataclass(eq=False, kw_only=True)
class RepairSearch:
    """Maximises over the other parameters at given q, starting from the nearest known solution."""

    blocks: Blocks[EventBlock]
    likelihood: RepairLikelihood
    start: Array
    is_in_memory: bool
    """Whether this process holds the only block, which is then prepared once for each q."""
    solutions: dict[float, tuple[float, Array]] = field(default_factory=dict)
    """By q: the profile log-likelihood, and the other parameters."""

    def compute_profile(self, q: float) -> float:
        if q not in self.solutions:
            start = self.start
            if known := [k for k, (value, _) in self.solutions.items() if np.isfinite(value)]:
                nearest = min(known, key=lambda k: abs(math.log((k + 0.01) / (q + 0.01))))
                start = self.solutions[nearest][1]
            objective = partial(self.blocks.sum, evaluate_at_factor, self.likelihood, q)
            if self.is_in_memory:
                (block,) = self.blocks.gather()
                prepared = self.likelihood.prepare_block(block, q, get_config().budget / 4)
                objective = partial(evaluate_log_likelihood, prepared)
            solution = maximise_batch(objective, start[None])
            value = float(np.nan_to_num(solution.evaluation.value[0], nan=-np.inf, neginf=-np.inf))
            self.solutions[q] = value, solution.estimate[0]
        return self.solutions[q][0]

    def evaluate_jointly(self, estimate: Array, is_precise: bool = False) -> Evaluation:
        if not math.log(MIN_FACTOR) <= estimate[0, -1] <= math.log(MAX_FACTOR):
            size = estimate.shape[1]
            return Evaluation(np.full(1, -np.inf), np.zeros((1, size)), np.zeros((1, size, size)))
        evaluation: Evaluation = self.blocks.sum(
            evaluate_jointly, self.likelihood, estimate, is_precise
        )
        return evaluation

    def find_maximum(self) -> tuple[RepairProfile, Array | None]:
        """Return the profile, and the joint information unless q is at an end of its range."""
        values = {q: self.compute_profile(q) for q in _START_GRID}
        q = max(_START_GRID[:-1], key=values.__getitem__)
        information = self._run_newton(q)
        if information is None or values[0.0] > self.solutions[self._get_best()][0] - 1e-9:
            information = self._search_range()
        while True:
            q, error = self._get_best(), math.inf
            if information is not None:
                error = math.sqrt(np.linalg.inv(information)[-1, -1])
            if error >= _QUADRATIC_ERROR:
                self._tabulate_tails(q, error)
            if self.solutions[self._get_best()][0] <= self.solutions[q][0] + 1e-6:
                return self._build_profile(q, error), information
            information = self._search_range()  # a tail holds a higher local maximum

    def _get_best(self) -> float:
        return max(self.solutions, key=lambda q: self.solutions[q][0] + 1e-9 * (q == 0))

    def _run_newton(self, q: float) -> Array | None:
        """Maximise jointly from `q`, and return the information if that finds the best maximum."""
        start = np.append(self.solutions[q][1], math.log(q))
        solution = maximise_batch(self.evaluate_jointly, start[None])
        if not solution.converged[0]:
            return None
        (value,), (score,), (information,) = self.evaluate_jointly(
            solution.estimate, is_precise=True
        )
        if (
            not value >= self.solutions[self._get_best()][0] - 1e-7
            or np.linalg.eigvalsh(information)[0] <= 0
        ):
            return None
        estimate = solution.estimate[0] + np.linalg.solve(information, score)
        # Rounding must not let a neighbouring point of the search win.
        self.solutions[math.exp(estimate[-1])] = (
            max(value, self.solutions[self._get_best()][0]) + 2e-9,
            estimate[:-1],
        )
        return np.asarray(information)

    def _search_range(self) -> Array | None:
        """Search around the best point of a grid over the whole range, then polish by Newton."""
        grid = np.geomspace(MIN_FACTOR, MAX_FACTOR, 15).tolist()
        for q in sorted(grid, key=lambda q: abs(math.log(q))):
            self.compute_profile(q)
        if (best := self._get_best()) <= MIN_FACTOR:
            self.solutions[0.0] = self.solutions[best][0], self.solutions[0.0][1]
        if not MIN_FACTOR < best < MAX_FACTOR:
            return None
        bounds = np.log([max(best / 3.2, MIN_FACTOR), min(best * 3.2, MAX_FACTOR)])
        optimize.minimize_scalar(
            lambda log_q: -max(self.compute_profile(math.exp(log_q)), -1e100),
            bounds=bounds,
            method="bounded",
            options={"xatol": 1e-3},
        )
        return self._run_newton(self._get_best())

    def _tabulate_tails(self, q: float, error: float) -> None:
        maximum = self.solutions[q][0]
        for step in np.array([1, -1]) * min(0.7 * error, 0.8):
            factor, root = max(q, MIN_FACTOR), 0.0
            while (
                root < _MAX_ROOT and MIN_FACTOR <= (factor := factor * math.exp(step)) <= MAX_FACTOR
            ):
                previous, root = (
                    root,
                    math.sqrt(max(2 * (maximum - self.compute_profile(factor)), 0)),
                )
                step *= 2 if root - previous < 0.2 and abs(step) < 1 else 1

    def _build_profile(self, q: float, error: float) -> RepairProfile:
        maximum = self.solutions[q][0]
        ratios = {k: max(2 * (maximum - value), 0) for k, (value, _) in self.solutions.items()}
        factors = np.array(sorted(ratios))
        roots = np.sign(factors - q) * np.sqrt([min(ratios[k], 1e6) for k in factors])
        if error < _QUADRATIC_ERROR:
            roots = np.array([-100.0, 0, 100])
            factors = q * np.exp(roots * error)
        return RepairProfile(
            q=q,
            factors=factors,
            roots=roots,
            renewal_ratio=ratios[0.0],
            minimal_repair_ratio=ratios[1.0],
        )
