"""Su and Lin's Tables 1-3, beside the printed values. Usage: su_lin.py [tables] [replicates]"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import polars_cyclic as cy

RATES, EFFECTS = {1: 0.3, 2: 0.4}, {1: -0.3, 2: -0.2}  # per cycle of length 2
PRINTED = Path(__file__).with_name("su_lin_printed.csv")


def simulate_log(subject_count, eta, seed):
    return cy.simulate(
        subject_count,
        cycle=2,
        cycles=11,
        rate=RATES,
        effects={"z": EFFECTS},
        frailty=eta,
        censoring=1.0,
        seed=seed,
    )


def fit_model(events, exposure, cycle):
    history = cy.Cyclic(events).events(id="id", time="time", type="type", exposure=exposure)
    return history.fit_rate(["z"], cycle=cycle, variance="robust")


def compute_errors(table, truth):
    """Return each type's estimation error and standard error."""
    return np.column_stack([table["estimate"] - np.array(list(truth.values())), table["std_error"]])


def measure_coefficients(log):
    return {"beta": compute_errors(fit_model(log.events, log.exposure, 2).coefficients(), EFFECTS)}


def measure_baselines(log):
    return {
        name: compute_errors(fit_model(log.events, log.exposure, cycle).baseline(2), RATES)
        for name, cycle in (("cyclic", 2), ("calendar", None))
    }


def measure_predictions(log):
    """Return each type's held-out bias, held-out squared error and training squared error."""
    half = log.exposure.height // 2
    training, results = log.exposure.filter(pl.col("id") < half), {}
    observed = np.zeros((2 * half, 2))
    np.add.at(observed, (log.events["id"], log.events["type"] - 1), 1)
    for name, cycle in (("cyclic", 2), ("calendar", None)):
        fitted = fit_model(log.events.filter(pl.col("id") < half), training, cycle)
        # The calendar baseline ends with the training data; the paper holds it flat from there.
        rows = log.exposure.with_columns(
            pl.col("stop").clip(None, 22 if cycle else training["stop"].max())
        )
        error = (
            fitted.predict(rows, method="model")["estimate"].to_numpy().reshape(-1, 2) - observed
        )
        results[name] = np.column_stack(
            [error[half:].mean(0), (error[half:] ** 2).mean(0), (error[:half] ** 2).mean(0)]
        )
    return results


def summarise_runs(table, runs):
    if table == 3:
        return dict(zip(("bias", "pmse", "mse"), runs.mean(axis=0), strict=True))
    error, std_error = runs.T
    return {
        "bias": error.mean(),
        "sd": error.std(ddof=1),
        "se": std_error.mean(),
        "cr": np.mean(abs(error) < 1.96 * std_error),
    }


def main(tables="123", replicates=300):
    printed = pl.read_csv(PRINTED, schema_overrides={"eta": pl.Float64})
    for table in map(int, tables):
        measure = (measure_coefficients, measure_baselines, measure_predictions)[table - 1]
        table_rows = printed.filter(table=table)
        measures = table_rows["measure"].unique(maintain_order=True).to_list()
        print(f"\n### Table {table}: rerun (printed), types 1 and 2\n")
        print(f"| n | η | estimator | {' | '.join(map(str.upper, measures))} |")
        print("|" + "---|" * (3 + len(measures)))
        for cell, ((subject_count, eta), rows) in enumerate(
            table_rows.group_by("n", "eta", maintain_order=True)
        ):
            runs = [
                measure(simulate_log(subject_count, eta, 10**4 * cell + run))
                for run in range(int(replicates))
            ]
            paper = {
                row[:2]: row[2] for row in rows.select("quantity", "measure", "printed").rows()
            }
            for name in runs[0]:
                summaries = [
                    summarise_runs(table, np.array([run[name][event_type_index] for run in runs]))
                    for event_type_index in (0, 1)
                ]
                cells = [
                    ", ".join(
                        f"{summaries[index][measure_name]:.3f} "
                        f"({paper[f'{name} {index + 1}', measure_name]:.3f})"
                        for index in (0, 1)
                    )
                    for measure_name in measures
                ]
                print(f"| {subject_count} | {eta:g} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
