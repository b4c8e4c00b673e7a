"""Lusa and Ahlin's (2020) Tables 2 to 5, rerun with the library beside the printed values.

Run `python studies/lusa_ahlin.py path/to/reference [tables] [replicates]`. The directory holds
`viruses.csv` and `simulations.json`, itself or under `periodic`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from scipy import special

import polars_cyclic as cy

GRID = np.arange(1, 40) / 40
TRUE_CURVES = {
    "table3": lambda angle: 0.5 + 0.25 * np.sin(angle),
    "table4": lambda angle: (
        (13 + 3 * np.sin(angle) + np.cos(angle) - 20 * np.sin(angle) * np.cos(angle)) / 25
    ),
    # The printed formula for Table 5 is not periodic; this one gives the printed results.
    "table5": lambda angle: (
        (2.5 - np.sin(2 * angle) * (1 + np.cos(angle)) + 1.1 * np.cos(angle)) / 7 + 0.2
    ),
}


def create_term(model, cycle, knots):
    if model == "rcs":
        return cy.RCS("x", knots)
    if model.startswith("cosinor"):
        return cy.Cosinor("x", cycle, 2 if model == "cosinor_2h" else 1)
    return (cy.PeriodicRCS if model == "periodic_rcs" else cy.PeriodicCS)("x", cycle, knots)


def is_rejected(fit, method):
    """The paper tests the fitted term, even where AIC chose its knots."""
    return fit.test(method=method)["p_value"].item() < 0.05


def run_subsample(generator, patients, term):
    is_training = np.zeros(patients.height, bool)
    is_training[generator.choice(patients.height, 500, replace=False)] = True
    fit = patients.filter(is_training).cyclic.fit_glm("y", [term])
    knots = fit.candidates().filter("chosen")["knots"].max()
    scores = fit.score(patients.filter(~is_training)).row(0, named=True)
    return scores | {"median_k": knots, "power_score": is_rejected(fit, "score")}


def simulate_rows(generator, true_curve, row_count):
    x = generator.random(row_count)
    return pl.DataFrame({"x": x, "y": generator.random(row_count) < true_curve(2 * np.pi * x)})


def run_simulation(generator, true_curve, term, with_size):
    train = simulate_rows(generator, true_curve, 100)
    fit = train.cyclic.fit_glm("y", [term])
    train_scores, test_scores = (
        fit.score(rows).row(0, named=True)
        for rows in (train, simulate_rows(generator, true_curve, 1000))
    )
    curve = fit.predict(pl.DataFrame({"x": GRID}))
    low, high = curve.select("conf_low", "conf_high").to_numpy().clip(1e-15, 1 - 1e-15).T
    probability = true_curve(2 * np.pi * GRID)
    measures_by_name = test_scores | {
        f"power_{method}": is_rejected(fit, method) for method in ("lrt", "score")
    }
    for name, measure in (("brier", "brier"), ("c", "c_index")):
        measures_by_name |= {
            f"{name}_train": train_scores[measure],
            f"{name}_test": test_scores[measure],
        }
    measures_by_name["coverage"] = np.mean((low <= probability) & (probability <= high))
    measures_by_name["ci_half_length"] = np.mean(special.logit(high) - special.logit(low)) / 2
    if with_size:
        flat = simulate_rows(generator, lambda angle: 0.5, 100).cyclic.fit_glm("y", [term])
        measures_by_name |= {
            f"size_{method}": is_rejected(flat, method) for method in ("lrt", "score")
        }
    return measures_by_name


def summarise_replicates(run, arguments, replicates, seed):
    """Return means over the replicates, and the number refused because of separation."""
    generator, results = np.random.default_rng(seed), []
    for _ in range(replicates):
        try:
            results.append(run(generator, *arguments))
        except cy.FitError:
            continue
    table = pl.DataFrame(results, infer_schema_length=None).cast(pl.Float64)
    summary = table.select(pl.exclude("median_k").mean(), pl.col("^median_k$").median())
    return summary.row(0, named=True) | {"refused": replicates - len(results)}


def format_cell(value, printed):
    return "" if printed is None else f"{value:z.3f} ({printed:.3f})".replace(".000", "")


def print_table(title, header, rows):
    print(f"### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    print("".join(f"| {' | '.join(map(str, row))} |\n" for row in rows), flush=True)


def run_table_two(patients, printed, replicates):
    measures, rows = list(printed["RSV"]["rcs"]["paper"]), []
    for virus, models in printed.items():
        tested = patients.select(x="week", y=virus).drop_nulls()
        for model, values in models.items():
            term = create_term(model, cy.Cycle(52, origin=1), "aic")
            measures_by_name = summarise_replicates(
                run_subsample, (tested, term), replicates, [2, len(rows)]
            )
            cells = (
                format_cell(measures_by_name[name], values["paper"].get(name)) for name in measures
            )
            rows.append([virus, model, *cells, measures_by_name["refused"]])
    title = f"Table 2: {replicates} subsamples of 500 patients"
    print_table(title, ["virus", "model", *measures, "refused"], rows)


def run_simulated_table(name, printed, replicates):
    models, table_number = list(zip(printed["models"], printed["k"], strict=True)), int(name[-1])
    results = [
        summarise_replicates(
            run_simulation,
            (TRUE_CURVES[name], create_term(model, 1, knots), "size_lrt" in printed),
            replicates,
            [table_number, index],
        )
        for index, (model, knots) in enumerate(models)
    ]
    rows = [
        [
            measure,
            *map(
                format_cell,
                (measures_by_name[measure] for measures_by_name in results),
                values["paper"],
                strict=False,
            ),
        ]
        for measure, values in printed.items()
        if isinstance(values, dict) and "paper" in values
    ]
    rows.append(["refused", *(measures_by_name["refused"] for measures_by_name in results)])
    header = ["", *(model + (f", k = {knots}" if knots else "") for model, knots in models)]
    print_table(f"Table {table_number}: {replicates} replicates", header, rows)


def main(data_directory, tables="2345", replicates=300):
    data_directory = (
        Path(data_directory, "periodic")
        if Path(data_directory, "periodic").is_dir()
        else Path(data_directory)
    )
    printed = json.loads((data_directory / "simulations.json").read_text())
    for name in (f"table{table_number}" for table_number in tables):
        if name in TRUE_CURVES:
            run_simulated_table(name, printed[name], int(replicates))
        else:
            patients = pl.read_csv(data_directory / "viruses.csv", infer_schema_length=None)
            run_table_two(patients, printed[name], max(int(replicates) // 3, 2))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
