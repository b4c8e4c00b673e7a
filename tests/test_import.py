"""The cost and the names of `import polars_cyclic`."""

import subprocess
import sys

import polars_cyclic as cy


def test_import_loads_no_numerical_library():
    program = "import sys, polars_cyclic; print({'numpy', 'scipy', 'altair'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr


def test_every_public_name_resolves():
    assert [getattr(cy, name).__name__ for name in cy.__all__] == cy.__all__
