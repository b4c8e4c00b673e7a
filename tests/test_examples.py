import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_example(*arguments):
    return subprocess.run(
        [sys.executable, "-X", "utf8", *arguments],
        capture_output=True,
        encoding="utf-8",
        check=True,
        cwd=ROOT,
    ).stdout


def test_flights_forecast_beats_seasonal_naive():
    output = run_example("examples/flights.py")
    model, naive = map(
        float, re.search(r"([\d.]+) for the forecast, ([\d.]+) for", output).groups()
    )
    assert model < naive
    assert int(re.search(r"(\d+) of 35 days", output)[1]) >= 30


def test_blenheim_reproduces_table_5_and_widens_spatial_errors(reference):
    output = " ".join(
        run_example("examples/blenheim.py", reference / "rate" / "completedata.txt")
        .replace("┆", "")
        .split()
    )
    assert "structure hot -0.503 0.216 0.020" in output
    assert "vegetation cigarette -0.452 0.227 0.047" in output
    assert "structure 0.773 0.338 0.093 5.000" in output


def test_importing_loads_nothing_heavy():
    loaded = run_example("-c", "import sys, polars_cyclic; print(*sys.modules)").split()
    assert not {"numpy", "scipy", "altair", "distributed", "tqdm"} & set(loaded)
