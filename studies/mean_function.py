"""The size of `test_groups` and the coverage of `mean_cumulative`, under gamma frailty.

Usage: python studies/mean_function.py
"""

import numpy as np
import polars as pl

import polars_cyclic as cy

RUN_COUNT, EVENT_RATE, HORIZON = 500, 0.5, 6
# The sizes of the two groups, and the rate of terminal events.
DESIGNS = [(15, 15, 0), (5, 100, 0), (40, 40, 0), (40, 40, 0.1), (15, 15, 0.1), (100, 100, 0.1)]


def simulate_trial(generator, first_size, second_size, death_rate):
    size = first_size + second_size
    frailty = generator.gamma(1, 1, size)
    death = generator.exponential(1 / death_rate, size) if death_rate else np.full(size, np.inf)
    censoring = generator.uniform(4, 10, size)
    stop = np.minimum(censoring, death)
    ids = np.repeat(np.arange(size), generator.poisson(EVENT_RATE * frailty * stop))
    events = pl.DataFrame({"id": ids, "time": generator.random(len(ids)) * stop[ids]})
    exposure = pl.DataFrame({"id": range(size), "stop": stop, "died": death < censoring})
    exposure = exposure.with_columns(treated=pl.col("id") < first_size)
    return cy.Cyclic(events).events(
        id="id", time="time", exposure=exposure, start=0, terminal="died"
    )


def run_study():
    generator = np.random.default_rng(0)
    for design in DESIGNS:
        death_rate = design[2]
        time_alive = -np.expm1(-HORIZON * death_rate) / death_rate if death_rate else HORIZON
        rejected_count = covered_count = 0
        for _ in range(RUN_COUNT):
            history = simulate_trial(generator, *design)
            rejected_count += history.test_groups("treated")["p_value"].item() < 0.05
            low, high = history.mean_cumulative(at=HORIZON).select("conf_low", "conf_high").row(0)
            covered_count += low <= EVENT_RATE * time_alive <= high
        print(
            design,
            f"size {rejected_count / RUN_COUNT:.1%}, coverage {covered_count / RUN_COUNT:.1%}",
        )


if __name__ == "__main__":
    run_study()
