"""The Python 3.14 environment in which the peers run: survival and glum have no 3.15 build.

Running this file creates the environment; otherwise the first benchmark does. It is in
`$POLARS_CYCLIC_PEERS`, by default `~/.cache/polars-cyclic/peers`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

REQUIREMENTS = Path(__file__).with_name("peer-requirements.txt")


def ensure_environment():
    """Create the environment unless it matches `REQUIREMENTS`, and return its interpreter."""
    directory = Path(
        os.environ.get("POLARS_CYCLIC_PEERS", Path.home() / ".cache" / "polars-cyclic" / "peers")
    )
    python = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed = directory / REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != REQUIREMENTS.read_text():
        base_python = shutil.which("python3.14")
        if base_python is None:
            sys.exit("The peers need Python 3.14, and `python3.14` is not on PATH.")
        # Under pyenv, a directory's .python-version would otherwise hide 3.14.
        environment = {**os.environ, "PYENV_VERSION": "3.14"}
        subprocess.run([base_python, "-m", "venv", directory], check=True, env=environment)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", REQUIREMENTS], check=True)
        shutil.copy(REQUIREMENTS, installed)
    return python


def run_peer(name, arrays, **options):
    """Time `peers.<name>(arrays, **options)`, and return the seconds and its result.

    The time excludes starting Python, imports and passing the arrays.
    """
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "arrays.npz"), **arrays)
        script = Path(__file__).with_name("peers.py")
        command = [ensure_environment(), script, directory, name, json.dumps(options)]
        subprocess.run(command, check=True)
        seconds, result = json.loads(Path(directory, "result.json").read_text())
    return seconds, np.array(result)


if __name__ == "__main__":
    print(ensure_environment())
