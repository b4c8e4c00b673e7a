"""The current mean time between failures of one system, with Crow's exact bounds.

With n failures by age T, the estimate is M̂ = T / (n β̂). The bounds invert its distribution.
"""

import math
from collections.abc import Callable

import numpy as np
import polars as pl
from scipy import optimize, special

from polars_cyclic._arrays import Array
from polars_cyclic._errors import ArgumentError
from polars_cyclic._models.intensity.model import IntensityModel

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


def tabulate_mtbf(
    model: IntensityModel, count: int, truncating_counts: Array | None, level: float
) -> pl.DataFrame:
    """`truncating_counts` is None unless the history is one system with event times."""
    spec, age = model.spec, model.spec.baseline.max_age
    is_plain = spec.baseline.is_power_law and not spec.design.terms and len(spec.has_events) == 1
    if truncating_counts is None or not is_plain or not math.isclose(model.exposure[0], age):
        raise ArgumentError(
            "mtbf() needs a power law for one system with one event type, observed from age 0 "
            "without a break, and no terms, weights or offset",
            "use the reciprocal of rate() at the time of interest",
        )
    # The scaled age u is 0 at the greatest age, so the level is the log rate there.
    estimate = math.exp(-model.estimate[spec.get_level_index(0)]) / model.unit
    low, high = estimate * np.array(_compute_factors(count, bool(truncating_counts[0]), level))
    columns = {"age": age / model.unit, "estimate": estimate, "conf_low": low, "conf_high": high}
    return pl.DataFrame([columns]).fill_nan(None)


def _compute_factors(count: int, is_failure_truncated: bool, level: float) -> tuple[float, float]:
    """Return the multiples of the estimate that bound the current MTBF."""
    tail = (1 - level) / 2
    if is_failure_truncated:
        # n² M̂ / M is the product of independent Gamma(n − 1) and Gamma(n) variables.
        quantiles = np.where(
            _NODES < 0,
            special.gammaincinv(count, special.ndtr(_NODES)),
            special.gammainccinv(count, special.ndtr(-_NODES)),
        )

        def compute_cdf(product: float) -> float:
            return float(
                special.gammainc(count - 1, product / quantiles) @ _WEIGHTS / _WEIGHTS.sum()
            )

        products = [_find_root(compute_cdf, p, count) for p in (1 - tail, tail)]
    else:
        # Given n / β̂, n has the probabilities w^j / ((j − 1)! j!), where w = n² M̂ / M.
        products = [
            _find_root(lambda w: 1 - _compute_count_cdf(count, w), 1 - tail, count),
            _find_root(lambda w: 1 - _compute_count_cdf(count - 1, w), tail, count)
            if count > 1
            else 0,
        ]
    low, high = (count**2 / product if product else math.nan for product in products)
    return low, high


def _compute_count_cdf(count: int, w: float) -> float:
    mode, half_width = math.sqrt(w), 12 * w**0.25 + 20
    j = np.arange(max(int(mode - half_width), 1), int(mode + half_width))
    return float(
        special.softmax(j * math.log(w) - special.gammaln(j) - special.gammaln(j + 1))[
            j <= count
        ].sum()
    )


def _find_root(compute_cdf: Callable[[float], float], probability: float, count: int) -> float:
    """Return the argument, near count², at which an increasing function equals `probability`."""
    centre, half_width = 2 * math.log(count), 40 / math.sqrt(count)
    bounds = centre - half_width, centre + min(half_width, 10)
    return math.exp(
        optimize.brentq(lambda x: compute_cdf(math.exp(x)) - probability, *bounds, xtol=1e-12)
    )
