"""Gamma frailty and Ghosh and Lin's regression beside their peers, from rows to standard errors.

The last case needs `Rscript` with the package mets (Debian's r-cran-mets).
"""

import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from common import create_parser, measure_best_time, print_header, scale_count
from intensity import EFFECTS, build_surpyval_arrays, fit_model, print_result, simulate_ageing_log
from peer_environment import run_peer

simulate_log = partial(simulate_ageing_log, events_per_subject=10, frailty=0.5)


def fit_rate(history, **options):
    fit = history.fit_rate([*EFFECTS], cycle=None, **options)
    return fit.coefficients().select("estimate", "std_error").to_numpy().T


def split_at_events(log):
    """Return counting-process rows with `status` 1 at an event, and else 0 or the exposure's."""
    ends = log.exposure.select("id", "stop", status="status" if "status" in log.exposure else 0)
    rows = pl.concat([log.events.select("id", stop="time", status=1), ends], how="vertical_relaxed")
    rows = rows.sort("id", "stop").with_columns(start=pl.col("stop").shift(fill_value=0).over("id"))
    return rows.join(log.exposure.select("id", *EFFECTS), "id", maintain_order="left")


def compare_semiparametric(name, mode):
    log = simulate_log(scale_count(10_000, mode))
    seconds, actual = measure_best_time(lambda: fit_rate(log.history(), frailty="gamma"))
    arrays = {column.name: column.to_numpy() for column in split_at_events(log)}
    peer_seconds, expected = run_peer("fit_frailty_cox", arrays, terms=[*EFFECTS])
    # The peer's sparse iteration stops short of the maximum.
    np.testing.assert_array_less(np.abs(actual[0] - expected), 0.05 * actual[1])
    print_result(name, "PyPI survival", seconds, peer_seconds)


def compare_with_plain_fit(name, mode):
    log = simulate_log(scale_count(1_000_000, mode))
    seconds, _ = measure_best_time(lambda: fit_rate(log.history(), frailty="gamma"))
    plain_seconds, _ = measure_best_time(lambda: fit_rate(log.history()))
    print_result(name, "our fit without a frailty", seconds, plain_seconds)


def compare_parametric(name, mode):
    log = simulate_log(scale_count(100_000, mode))
    peer_seconds, expected = run_peer("fit_frailty_power_law", build_surpyval_arrays(log))
    for variance in ("model", "auto"):
        call = partial(fit_model, log, frailty="gamma", variance=variance)
        seconds, (_, actual) = measure_best_time(call)
        np.testing.assert_allclose(actual[0, 1:], expected, rtol=2e-3)
        print_result(f'{name}, variance="{variance}"', "SurPyval", seconds, peer_seconds)


def compare_marginal(name, mode):
    log = simulate_log(scale_count(160_000, mode))
    death = np.random.default_rng(2).exponential(700, log.exposure.height)
    exposure = log.exposure.with_columns(
        stop=pl.col("stop").clip(upper_bound=death), status=2 * (pl.col("stop") > death)
    )
    events = (
        log.events.join(exposure, "id").filter(pl.col("time") < pl.col("stop")).select("id", "time")
    )
    history = partial(
        events.cyclic.events,
        id="id",
        time="time",
        exposure=exposure,
        terminal=pl.col("status") == 2,
    )
    seconds, actual = measure_best_time(lambda: fit_rate(history(), estimand="marginal"))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.csv")
        split_at_events(replace(log, events=events, exposure=exposure)).write_csv(path)
        output = subprocess.check_output(["Rscript", Path(__file__).with_name("recreg.R"), path])
    peer_seconds, *expected = map(float, output.split())
    plain_sandwich = fit_rate(history(), estimand="marginal", variance="robust")
    np.testing.assert_allclose([*actual[0], *plain_sandwich[1]], expected, rtol=2e-3)
    print_result(f"{name}, {events.height:,} events", "R mets, recreg", seconds, peer_seconds)


CASES = {
    "gamma frailty, 10k events": compare_semiparametric,
    "gamma frailty, 1M events": compare_with_plain_fit,
    "power law with gamma frailty, 100k events": compare_parametric,
    "Ghosh-Lin regression": compare_marginal,
}


def main():
    options = create_parser(__doc__).parse_args()
    print_header("Frailty and terminal events", "Peer", "Peer's time", "polars_cyclic")
    for name, run_case in CASES.items():
        if re.search(options.pattern, name):
            run_case(name, options.mode)


if __name__ == "__main__":
    main()
