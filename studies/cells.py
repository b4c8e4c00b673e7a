"""Run the cells of a simulation study, keeping each run's results so that a study can resume."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import polars_cyclic as cy


def run_cell(simulate, run_count, path=None):
    """Return each result's values over the runs `simulate(seed)`, and the count of refused runs.

    With `path`, runs that the file already holds are not repeated, and new ones are appended.
    """
    lines = path.read_text().splitlines() if path and path.exists() else []
    runs = [json.loads(line) for line in lines[:run_count]]
    for seed in range(len(runs), run_count):
        try:
            results = {
                name: np.ravel(v).astype(float).tolist() for name, v in simulate(seed).items()
            }
        except cy.CyclicError:
            results = None
        runs.append(results)
        if path:
            with path.open("a") as file:
                print(json.dumps(results), file=file)
    values = defaultdict(list)
    for results in filter(None, runs):
        for name, run_values in results.items():
            values[name] += run_values
    return values, runs.count(None)


def summarise_cell(simulate, run_count, path=None):
    """Return each result's mean in per cent (the median, for a width), and the refused runs."""
    values, refused_count = run_cell(simulate, run_count, path)
    summary = {
        name: 100 * float((np.median if name.endswith("width") else np.mean)(results))
        for name, results in values.items()
    }
    return summary | {"refused": refused_count}


def get_cell_path(output_directory, *key):
    if output_directory is None:
        return None
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    return Path(output_directory, "-".join(map(str, key)) + ".jsonl")


def print_table(key_names, summaries, result_names):
    """Print a Markdown table with a row for each key of `summaries`."""
    names = [*key_names, *result_names]
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}")
    for key, summary in summaries.items():
        values = [
            f"{summary[name]:.{0 if name.endswith(('width', 'power', 'refused')) else 1}f}"
            if name in summary
            else ""
            for name in result_names
        ]
        print(f"| {' | '.join([*map(str, key), *values])} |")


def mark_covered(table, truth, low="conf_low", high="conf_high"):
    return (table[low].to_numpy() <= truth) & (truth <= table[high].to_numpy())


def mark_covered_phases(table, phase):
    """Return whether each row's interval, which may wrap around a cycle of 1, has `phase`."""
    low, high = table["conf_low"].to_numpy(), table["conf_high"].to_numpy()
    return ((phase - low) % 1 <= (high - low) % 1) | (high - low == 1)


def mark_rejections(table):
    return table["p_value"].to_numpy() < 0.05
