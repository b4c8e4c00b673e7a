"""The coverage of Ghosh and Lin's regression, and of forecasts for subjects that may die.

Usage: python studies/terminal_levels.py [RUN_COUNT]
"""

import sys

import numpy as np
import polars as pl

import polars_cyclic as cy

RATE, EFFECT, HAZARD, END, HORIZON = 2.0, -0.4, 0.2, 4.0, 2.0


def simulate_cohort(generator, size, *, censored):
    """Return the history up to `END`, its exposure, and the events in the next `HORIZON`."""
    treated, death = np.arange(size) % 2, generator.exponential(1 / HAZARD, size)
    rate = RATE * np.exp(EFFECT * treated) * generator.gamma(2, 0.5, size)
    censoring = generator.uniform(1, END, size) if censored else END
    stop = np.minimum(death, censoring)
    ids = np.arange(size).repeat(generator.poisson(rate * stop))
    events = pl.DataFrame({"id": ids, "time": generator.uniform(0, stop[ids])})
    exposure = pl.DataFrame(
        {"id": range(size), "treated": treated, "stop": stop, "died": death < censoring}
    )
    history = cy.Cyclic(events).events(
        id="id", time="time", exposure=exposure, start=0, terminal="died"
    )
    return history, exposure, generator.poisson(rate @ (death - END).clip(0, HORIZON))


def is_covered(table, truth, prefix="conf"):
    return table[f"{prefix}_low"].item() <= truth <= table[f"{prefix}_high"].item()


def run_study(run_count):
    generator, mean = np.random.default_rng(0), RATE * -np.expm1(-HAZARD * HORIZON) / HAZARD
    for size in (40, 200):
        rows = []
        for _ in range(run_count):
            history, *_ = simulate_cohort(generator, size, censored=True)
            fit = history.fit_rate(["treated"], cycle=None, estimand="marginal")
            rows.append(
                [is_covered(fit.coefficients(), EFFECT), is_covered(fit.baseline(HORIZON), mean)]
            )
        print(size, "subjects: β {:.1%}, μ0 {:.1%}".format(*np.mean(rows, axis=0)), flush=True)
    rows = []
    for _ in range(run_count // 2):
        history, exposure, count = simulate_cohort(generator, 200, censored=False)
        fit = history.fit_rate(["treated"], cycle=1.0)
        tables = [
            fit.predict(
                exposure.filter(~pl.col("died")),
                by=[],
                start=END,
                stop=END + HORIZON,
                assume_survival=assumed,
            )
            for assumed in (False, True)
        ]
        rows.append(
            [
                count,
                *(t["estimate"].item() for t in tables),
                *(is_covered(t, count, "pred") for t in tables),
            ]
        )
    count, *results = np.mean(rows, axis=0)
    for name, estimate, coverage in zip(
        ("default", "assume_survival"), results[:2], results[2:], strict=True
    ):
        print(f"{name}: forecast / outcome {estimate / count:.3f}, coverage {coverage:.1%}")


if __name__ == "__main__":
    run_study(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
