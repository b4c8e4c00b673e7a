"""Short runs of studies/intensity_levels.py. The bounds allow for their Monte Carlo error."""

from functools import partial

import numpy as np
import pytest

from studies.cells import summarise_cell
from studies.intensity_levels import TESTS, simulate_fleet, simulate_system


@pytest.mark.parametrize("subject_count", [6, 300])
def test_fleet_intervals_and_tests_hold_their_level(subject_count):
    summary = summarise_cell(partial(simulate_fleet, subject_count, 3, 0.5), 60)
    coverage = [summary[name] for name in ("coefficient", "shape", "curve", "expected count")]
    sizes, powers = ([summary[f"{name} {label}"] for name in TESTS] for label in ("size", "power"))
    assert summary["refused"] == 0
    assert min(coverage) >= 86
    assert 91 <= np.mean(coverage) <= 98.5
    assert max(sizes) <= 14
    assert 1 <= np.mean(sizes) <= 9
    assert subject_count == 6 or min(powers) >= 80


def test_single_system_shape_interval_holds_its_level():
    summary = summarise_cell(partial(simulate_system, 5, 1.0, "failure"), 200)
    assert 92 <= summary["coverage"] <= 98
    assert summary["agreement"] == 100
