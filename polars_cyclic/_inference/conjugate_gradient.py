"""Linear systems whose matrix is known only through its products with vectors."""

from collections.abc import Callable

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._errors import FitError

_MAX_ITERATIONS = 2_000


def solve_conjugate_gradient(
    multiply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    targets: Array,
    tolerance: float,
) -> Array:
    """Solve a positive definite system for each row of `targets`, to a relative `tolerance`.

    All rows share each product, which SciPy's solver cannot do; a product is a pass over the data.
    """
    solution, residual = np.zeros(targets.shape), targets.copy()
    direction = precondition(residual)
    norm = np.vecdot(residual, direction)
    threshold = tolerance**2 * norm
    for _ in range(_MAX_ITERATIONS):
        if not (is_active := norm > threshold).any():
            return solution
        product = multiply(direction)
        step = (is_active * divide_or_zero(norm, np.vecdot(direction, product)))[:, None]
        solution += step * direction
        residual -= step * product
        preconditioned = precondition(residual)
        norm, previous_norm = np.vecdot(residual, preconditioned), norm
        direction = (
            preconditioned + (is_active * divide_or_zero(norm, previous_norm))[:, None] * direction
        )
    raise FitError(
        f"the information matrix could not be inverted in {_MAX_ITERATIONS:,} iterations",
        "look for extreme covariates, weights or offsets",
        code="no_convergence",
    )
