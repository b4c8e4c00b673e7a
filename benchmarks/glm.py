"""Periodic regression beside scikit-learn's periodic splines with glum.

Both sides go from columns to standard errors on the same spline space, and their results are
compared.
"""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from common import (
    create_parser,
    format_seconds,
    format_speedup,
    measure_best_time,
    print_header,
    print_row,
    scale_count,
)
from peer_environment import run_peer

import polars_cyclic as cy

EDGES = np.linspace(0, 52, 7)
SEASON = cy.PeriodicCS("week", 52, knots=EDGES[1:-1])


def simulate_rows(row_count, *, continuous):
    generator = np.random.default_rng(0)
    if continuous:
        week = generator.uniform(0, 52, row_count)
        first, second = generator.normal(size=(2, row_count))
    else:
        ranges = [(1, 53), (0, 2), (0, 5)]
        week, first, second = (generator.integers(*bounds, row_count) for bounds in ranges)
    eta = -1.5 + 0.8 * np.cos(2 * np.pi * (week - 3) / 52) + 0.4 * first - 0.1 * second
    is_positive = generator.random(row_count) < 1 / (1 + np.exp(-eta))
    return pl.DataFrame({"week": week, "first": first, "second": second, "y": is_positive * 1})


def build_peer_arrays(frame):
    return {"edges": EDGES} | {column.name: column.to_numpy() for column in frame}


def fit_model(frame, season):
    table = frame.cyclic.fit_glm("y", ["first", "second", season]).coefficients()
    return table[1:3].select("estimate", "std_error").to_numpy().T


def print_result(name, seconds, peer_seconds):
    print_row(name, format_seconds(peer_seconds), format_speedup(seconds, peer_seconds))


def compare_fits(name, row_count, *, continuous):
    frame = simulate_rows(row_count, continuous=continuous)
    peer_seconds, expected = run_peer("fit_periodic_logistic", build_peer_arrays(frame))
    seconds, actual = measure_best_time(lambda: fit_model(frame, SEASON))
    # glum stops at a gradient of 1e-4.
    np.testing.assert_allclose(actual, expected, rtol=2e-3)
    print_result(name, seconds, peer_seconds)
    seconds, _ = measure_best_time(lambda: fit_model(frame.lazy(), cy.PeriodicCS("week", 52, 5)))
    print_result("the same from a LazyFrame, with knot placement", seconds, peer_seconds)


def compare_bases(name, row_count):
    frame = simulate_rows(row_count, continuous=True).select("week")
    peer_seconds, expected = run_peer("build_periodic_basis", build_peer_arrays(frame))
    seconds, basis = measure_best_time(lambda: frame.cyclic.with_basis(SEASON))
    columns = np.column_stack([np.ones(1000), basis.drop("week").head(1000).to_numpy()])
    np.testing.assert_allclose(columns @ np.linalg.lstsq(columns, expected)[0], expected, atol=1e-8)
    print_result(name, seconds, peer_seconds)


CASES = {
    "fit: weekly, discrete covariates": partial(compare_fits, continuous=False),
    "fit: all continuous": partial(compare_fits, continuous=True),
    "basis columns": compare_bases,
}


def time_cross_validation(path):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from viruses import build_table_one

    seconds, table = measure_best_time(lambda: build_table_one(path))
    print(f"\nCross-validating Lusa and Ahlin's Table 1 ({table.height} models): {seconds:.1f} s")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--viruses", help="path of viruses.csv, to time examples/viruses.py")
    options = parser.parse_args()
    row_count = scale_count(2_000_000, options.mode)
    print_header(f"GLM, {row_count:,} rows", "scikit-learn and glum", "polars_cyclic")
    for name, compare in CASES.items():
        if re.search(options.pattern, name):
            compare(name, row_count)
    if options.viruses:
        time_cross_validation(options.viruses)


if __name__ == "__main__":
    main()
