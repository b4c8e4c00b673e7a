"""Coverage of the intensity model's default intervals, and the size and power of its tests.

Run `python -m studies.intensity_levels [runs] [directory] [table ...]`, where a table is `system`,
`fleet` or `checks`. With a directory, an interrupted study resumes.

In a fleet, each subject averages four events a cycle. Half have a covariate with a log rate ratio
of 0.4, the shape is 1.3, and the log season is a cosine of amplitude 0.3.
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import polars as pl
from scipy import integrate, special

import polars_cyclic as cy
from studies.cells import get_cell_path, mark_covered, mark_rejections, print_table, summarise_cell

RATE, EFFECT, SHAPE, AMPLITUDE, SHOCK = 4.0, 0.4, 1.3, 0.3, 0.15
TERMS = ["x", cy.Cosinor("time", 1.0)]
INTERVALS = ["coefficient", "shape", "curve", "expected count"]
INTERVALS += ["fleet", "fleet with shock", "subject", "subject with shock"]
CHECKS = ["Laplace", "MIL-HDBK-189C", "goodness_of_fit"]
TESTS = ["test", "test_seasonality", "test_ageing"]


def compute_season(phase):
    return np.exp(AMPLITUDE * np.cos(2 * np.pi * phase))


TRUTH = {"effects": {"x": EFFECT}, "season": compute_season, "shape": SHAPE}


def simulate_history(subject_count, cycle_count, seed, **truth):
    """Return the history of all cycles but the last, that cycle's rows, and their event counts."""
    rows = pl.DataFrame({"x": np.arange(subject_count) % 2})
    log = cy.simulate(rows, cycles=cycle_count + 1, rate=RATE, seed=seed, **truth)
    is_past = pl.col("time") <= cycle_count
    history = log.events.filter(is_past).cyclic.events(
        id="id", time="time", exposure=log.exposure, until=cycle_count
    )
    next_rows = log.exposure.with_columns(start=pl.lit(float(cycle_count)))
    return history, next_rows, np.bincount(log.events.filter(~is_past)["id"], None, subject_count)


def mark_covered_counts(fit, rows, counts, suffix=""):
    """Return the model's forecast of the total, and the coverage of the counts."""
    total, by_row = (fit.predict(rows, by=by, method="model") for by in ([], None))
    return total, {
        f"fleet{suffix}": mark_covered(total, counts.sum(), "pred_low", "pred_high"),
        f"subject{suffix}": mark_covered(by_row, counts, "pred_low", "pred_high").mean(),
    }


def integrate_next_cycle(cycle_count):
    def compute_rate(time):
        ageing = SHAPE * (time / (cycle_count + 1)) ** (SHAPE - 1)
        return RATE * ageing * compute_season(time) / special.i0(AMPLITUDE)

    return integrate.quad(compute_rate, cycle_count, cycle_count + 1)[0]


def simulate_fleet(subject_count, cycle_count, frailty, seed):
    simulate = partial(simulate_history, subject_count, cycle_count, frailty=frailty)
    history, rows, counts = simulate(3 * seed, **TRUTH)
    shock_history, _, shock_counts = simulate(3 * seed + 1, shock=SHOCK, **TRUTH)
    fit, shock_fit, null_fit = (
        h.fit_intensity(TERMS) for h in (history, shock_history, simulate(3 * seed + 2)[0])
    )
    (total, results), curve = mark_covered_counts(fit, rows, counts), fit.curve(points=8)
    expected = integrate_next_cycle(cycle_count) * np.exp(EFFECT * rows["x"].to_numpy()).sum()
    results |= mark_covered_counts(shock_fit, rows, shock_counts, " with shock")[1] | {
        "coefficient": mark_covered(fit.coefficients().head(1), EFFECT),
        "shape": mark_covered(fit.parameters().head(1), SHAPE),
        "curve": mark_covered(curve, compute_season(curve["phase"].to_numpy())),
        "expected count": mark_covered(total, expected),
    }
    for label, model in (("size", null_fit), ("power", fit)):
        tests = zip(
            TESTS, (model.test("x"), model.test_seasonality(), model.test_ageing()), strict=True
        )
        results |= {f"{name} {label}": mark_rejections(test) for name, test in tests}
    return results


def simulate_checks(subject_count, cycle_count, frailty, seed):
    """`goodness_of_fit` tests a power law without a season, which is true of the null log only."""
    simulate, results = partial(simulate_history, subject_count, cycle_count, frailty=frailty), {}
    for label, (history, _, _) in (
        ("size", simulate(3 * seed + 2)),
        ("power", simulate(3 * seed, **TRUTH)),
    ):
        test = history.fit_intensity("x", variance="model").goodness_of_fit(19, seed=seed)
        p_values = zip(
            CHECKS, [*history.trend_test()["p_value"], test["p_value"].item()], strict=True
        )
        results |= {f"{name} {label}": p_value <= 0.05 for name, p_value in p_values}
    return results


def simulate_system(failure_count, shape, truncation, seed):
    """One system with this many failures, observed to a fixed age or to its last failure."""
    arrivals = np.random.default_rng(seed).exponential(size=failure_count + 1).cumsum()
    # Given their number, the failures before an age are uniform in the cumulative intensity.
    entry = 0.1 if truncation == "time, delayed entry" else 0.0
    times = (entry**shape + (1 - entry**shape) * arrivals[:-1] / arrivals[-1]) ** (1 / shape)
    stop = times[-1] if truncation == "failure" else 1.0
    history = pl.DataFrame({"time": times}).cyclic.events(time="time", start=entry, stop=stop)
    fit = history.fit_intensity()
    bounds, is_rejected = fit.parameters().head(1), mark_rejections(fit.test_ageing())
    return {
        "coverage": mark_covered(bounds, shape),
        "rejections": is_rejected,
        "agreement": is_rejected != mark_covered(bounds, 1),
    }


def run_table(simulate, keys, run_count, output_directory):
    return {
        key: summarise_cell(
            partial(simulate, *key),
            run_count,
            get_cell_path(output_directory, simulate.__name__, *key),
        )
        for key in keys
    }


def main(run_count="1000", output_directory=None, *tables):
    run = partial(run_table, run_count=int(run_count), output_directory=output_directory)
    if "system" in tables or not tables:
        keys = [
            *product((5, 10), (1.0, 2.5), ("time", "failure")),
            (10, 2.5, "time, delayed entry"),
        ]
        names = ["coverage", "rejections", "agreement", "refused"]
        print_table(["failures", "shape", "truncation"], run(simulate_system, keys), names)
    key_names, keys = (
        ["subjects", "cycles", "frailty"],
        [*product((6, 30, 300), (3, 8), (0.0, 0.5))],
    )
    for table, simulate, intervals, tests in (
        ("fleet", simulate_fleet, INTERVALS, TESTS),
        ("checks", simulate_checks, [], CHECKS),
    ):
        if table in tables or not tables:
            rejections = [f"{name} {label}" for name in tests for label in ("size", "power")]
            print_table(key_names, run(simulate, keys), [*intervals, *rejections, "refused"])


if __name__ == "__main__":
    main(*sys.argv[1:])
