"""Run every in-memory benchmark in turn. Nothing else should run on the machine meanwhile."""

import subprocess
import sys
from pathlib import Path

from peer_environment import ensure_environment

if __name__ == "__main__":
    ensure_environment()
    for name in ("rate", "intensity", "frailty", "glm", "forecasts", "methods"):
        script = Path(__file__).with_name(f"{name}.py")
        subprocess.run([sys.executable, script, *sys.argv[1:]], check=True)
