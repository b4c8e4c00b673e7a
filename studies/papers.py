"""Rerun both papers' simulation tables on two cores.

Usage: papers.py REFERENCE [replicates]

REFERENCE holds periodic/viruses.csv and periodic/simulations.json.
Each cell is the library's result, with the printed one in brackets.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def run_study(study):
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name(study[0]), *study[1:], *sys.argv[2:]]
    return subprocess.check_output(command, text=True, env=environment)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    studies = [["su_lin.py", table] for table in "123"]
    studies += [["lusa_ahlin.py", sys.argv[1], table] for table in "2345"]
    with ThreadPoolExecutor(2) as pool:
        print(*pool.map(run_study, studies), sep="\n")
