"""SciPy's dogleg trust-region method, for an objective that returns all derivatives at once."""

import math
from collections.abc import Callable

import numpy as np
lazy from scipy import optimize

from polars_cyclic._arrays import Array

_MAX_ITERATIONS = 40


def run_trust_region[Evaluation: tuple[Array, Array, Array]](
    objective: Callable[[Array], Evaluation],
    start: Array,
    initial: Evaluation,
    is_finished: Callable[[Evaluation], bool],
    *,
    max_step: float,
) -> tuple[Array, Evaluation, int]:
    """Maximise a batch of one until `is_finished`. `max_step` bounds each first change.

    Return the estimate, its evaluation, and the number of iterations. The last call of
    `objective` is at the estimate. The method stops early where the objective is not concave.
    """
    evaluations, size = {start[0].tobytes(): initial}, start.shape[1]
    last_key = start[0].tobytes()

    def evaluate_point(x: Array) -> Evaluation:
        nonlocal last_key
        if (key := x.tobytes()) not in evaluations:
            evaluations[key], last_key = objective(x[None]), key
        return evaluations[key]

    def compute_loss(x: Array) -> tuple[float, Array]:
        value, score, information = evaluate_point(x)
        if not np.isfinite(value[0] + score.sum() + information.sum()):
            return math.inf, np.zeros(size)
        return float(initial[0][0] - value[0]), -score[0]

    def compute_hessian(x: Array) -> Array:
        information = evaluate_point(x)[2][0]
        return np.asarray(information if np.isfinite(information).all() else np.eye(size))

    def check_progress(x: Array) -> None:
        current = evaluate_point(x)
        evaluations.clear()
        evaluations[x.tobytes()] = current
        if is_finished(current):
            raise StopIteration

    options = {"initial_trust_radius": max_step * math.sqrt(size), "maxiter": _MAX_ITERATIONS}
    result = optimize.minimize(
        compute_loss,
        start[0],
        method="dogleg",
        jac=True,
        hess=compute_hessian,
        callback=check_progress,
        options=options | {"gtol": 0, "max_trust_radius": math.inf},
    )
    if result.x.tobytes() != last_key:
        evaluations.clear()
    return result.x[None].copy(), evaluate_point(result.x), int(result.nit)
